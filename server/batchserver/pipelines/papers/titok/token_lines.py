"""Parses a batch of JSON lines with `class_id` and `tokens`, without making a Python object for each token.

Only ordinary lines are handled here: `tokens` is their only array, and holds equally many non-negative
integers in each. `Pretokenized.prepare` handles any other line, and decides which are bad.
"""

from collections.abc import Sequence

import numpy as np
from pydantic_core import from_json

from batchserver.simd.compiler import kernel, reads, writes

_SPACE, _COMMA, _END, _ZERO, _NINE = b" ,]09"
_MAX_DIGITS = 18  # Any number of this length fits in an int64.


def parse_token_lines(lines: Sequence[bytes]) -> tuple[list[int], np.ndarray] | None:
    """Return the labels and the tokens as int64 `[lines, length]`, or None unless all lines are ordinary."""
    labels = []
    arrays = []
    for line in lines:
        before, _, rest = line.partition(b"[")
        array, is_closed, after = rest.partition(b"]")
        if not is_closed or after.find(b"[") >= 0:
            return None
        try:
            emptied = from_json(before + b"[]" + after)
            label, tokens = emptied["class_id"], emptied["tokens"]
        except (ValueError, TypeError, KeyError):
            return None
        if tokens != [] or type(label) is not int or not 0 <= label < 1 << 63:
            return None
        labels.append(label)
        arrays.append(array)
    tokens = np.empty((len(arrays), arrays[0].count(b",") + 1), np.int64)
    text = np.frombuffer(b"]".join([*arrays, b""]), np.uint8)
    return (labels, tokens) if _parse_rows(text, tokens) else None


@kernel((reads("uint8", 1), writes("int64", 2)))
def _parse_rows(text: np.ndarray, out: np.ndarray) -> bool:
    """Return whether `text` is rows such as `1, 20, 3]` that fill `out`. It must have a `]` for each row."""
    # An unsigned index avoids the test for a negative one.
    at = np.uint64(0)
    one = np.uint64(1)
    rows, length = out.shape
    for row in range(rows):
        for column in range(length):
            while text[at] == _SPACE:
                at += one
            start = at
            value = np.int64(0)
            while text[at] >= _ZERO and text[at] <= _NINE:
                value = 10 * value + (np.int64(text[at]) - _ZERO)
                at += one
            digits = np.int64(at - start)
            if not 1 <= digits <= _MAX_DIGITS or (digits > 1 and text[start] == _ZERO):
                return False
            if text[at] != (_COMMA if column < length - 1 else _END):
                return False
            at += one
            out[row, column] = value
    return True
