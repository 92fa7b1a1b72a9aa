"""The values that a record's fields hold. Whatever cannot be read is a bad record."""

import io
import math
import re
import sys
import tokenize
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchserver.core.doubts import note_doubt
from batchserver.core.errors import BadRecord
from batchserver.core.records import Record
from batchserver.core.text import decode_text
from batchserver.formats.pickles import load_pickle

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# NumPy parses a header as Python. The parser's MemoryError means that it nests too deeply, and is no luck.
_HEADER_ERRORS = (ValueError, TypeError, MemoryError, RecursionError, SyntaxError, tokenize.TokenError)


def read_text(record: Record, field: str) -> str:
    try:
        return decode_text(record.first(field))
    except ValueError as error:
        raise BadRecord(f"its {field} field: {error}") from None


def read_integer(record: Record, field: str) -> int:
    text = read_text(record, field).strip()
    if not _INTEGER.fullmatch(text):
        raise BadRecord(f"its {field} field is {text!r:.40}, not a whole number such as 17")
    return int(text)


def read_label(record: Record) -> int:
    label = read_integer(record, "cls")
    note_if_unlabelled(label)
    return label


def note_if_unlabelled(label: int) -> None:
    """Datasets write -1 where there is no label, and indexing with it silently takes the last class."""
    if label < 0:
        note_doubt(
            "records with a negative label, which usually means that they have none",
            "label them, or leave them out with `source.exclude`",
        )


def read_decimal(record: Record, field: str) -> float:
    text = read_text(record, field).strip()
    if not _DECIMAL.fullmatch(text) or abs(float(text)) > _LARGEST_FLOAT32:
        raise BadRecord(f"its {field} field is {text!r:.40}, not a number such as 5.25")
    return float(text)


def read_npy(record: Record, field: str) -> np.ndarray:
    """Not `np.load`, which allocates whatever the header claims before it looks at the bytes."""
    data = record.first(field)
    file = io.BytesIO(data)
    unreadable = f"its {field} field is not a readable .npy file"
    try:
        shape, fortran_order, dtype = _npy_header(file)
    except _HEADER_ERRORS as error:
        raise BadRecord(f"{unreadable}: {error}") from None
    if dtype.kind not in "biuf":
        raise BadRecord(f"its {field} field holds {dtype}, not numbers")
    try:
        values = np.frombuffer(data, dtype, count=math.prod(shape), offset=file.tell())
        array = values.reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, TypeError, OverflowError):
        raise BadRecord(f"{unreadable}: it does not hold the {shape} values of its header") from None
    return array.astype(dtype.newbyteorder("="), order="C")


def _npy_header(file: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        header = np.lib.format.read_array_header_1_0(file)
    elif version in ((2, 0), (3, 0)):  # They differ only in the encoding of field names.
        header = np.lib.format.read_array_header_2_0(file)
    else:
        raise ValueError(f"its format's version is {version}")
    shape = header[0]
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return header


def read_pickled_dict(record: Record, field: str, trust: bool) -> dict[Any, Any]:
    entries = load_pickle(record.first(field), trust=trust)
    if not isinstance(entries, Mapping):
        raise BadRecord(f"its {field} field holds a {type(entries).__name__}, not a dict")
    return dict(entries)


def array_entry(entries: Mapping[Any, Any], name: str) -> Any:
    """An entry of a pickled dict that must be an array of numbers or a tensor."""
    if name not in entries:
        raise BadRecord(f"its pickled dict has no {name!r}, only {list(entries)!r:.200}")
    value = entries[name]
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.detach()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise BadRecord(f"its {name!r} is a {type(value).__name__}, not an array of numbers or a tensor")
    return value
