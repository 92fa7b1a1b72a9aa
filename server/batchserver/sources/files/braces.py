"""Brace patterns such as `train-{000..099}.tar`, as bash and the `webdataset` library expand them."""

import re

from braceexpand import braceexpand

from batchserver.core.errors import ConfigError

MAX_SHARDS = 5_000_000
MAX_BRACE_DEPTH = 16

# A range of numbers, a range of letters, or one character of the syntax.
_TOKEN = re.compile(
    r"\{(?P<first>-?\d+)\.\.(?P<last>-?\d+)(?:\.\.-?(?P<step>\d+))?\}"
    r"|(?P<letters>\{[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d{1,100})?\})"
    r"|[{,}]"
)
# Python refuses to read very long numbers.
_MAX_RANGE_CHARS = 100


def expand_braces(text: str) -> list[str]:
    if "{" not in text:
        return [text]
    # The library builds whole ranges before it gives the first name, so the names are counted beforehand.
    if _count_names(text) > MAX_SHARDS:
        raise ConfigError(f"shards: {text!r:.200} stands for more than {MAX_SHARDS:,} files; check its range")
    return list(braceexpand(text, escape=False))


def _count_names(text: str) -> int:
    """Pieces that follow each other multiply, and the alternatives within braces add up."""
    names = 1  # of the alternative that is being read
    in_earlier_alternatives = 0
    outer: list[tuple[int, int]] = []  # those two numbers, for each brace that is open
    for token in _TOKEN.finditer(text):
        if token["first"]:
            if len(token[0]) > _MAX_RANGE_CHARS:
                return MAX_SHARDS + 1
            step = int(token["step"] or 1) or 1
            names *= abs(int(token["last"]) - int(token["first"])) // step + 1
        elif token["letters"]:
            names *= len(list(braceexpand(token[0])))
        elif token[0] == "{":
            outer.append((names, in_earlier_alternatives))
            if len(outer) > MAX_BRACE_DEPTH:
                raise ConfigError(
                    f"shards: the braces of {text!r:.60} are nested more than {MAX_BRACE_DEPTH} deep; "
                    "write a list of patterns"
                )
            names = 1
            in_earlier_alternatives = 0
        elif token[0] == "}":
            if not outer:
                raise _unbalanced(text)
            within = in_earlier_alternatives + names
            names, in_earlier_alternatives = outer.pop()
            names *= within
        elif outer:  # a comma outside braces is a part of the name
            in_earlier_alternatives += names
            names = 1
    if outer:
        raise _unbalanced(text)
    return names


def _unbalanced(text: str) -> ConfigError:
    return ConfigError(f"shards: the braces of {text!r:.200} do not pair up; write {{000..099}}")
