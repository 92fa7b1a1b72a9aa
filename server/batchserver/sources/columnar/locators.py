"""The locator of a row, which is `[row group, {field: cell}]`. It is part of fingerprints, so it is frozen.

It has the fields that the scan was asked for. A cell is one of:

    null                                        the row lacks the field
    text                                        the value itself, if it is short
    [BYTES, start, length]                      a range of the file
    [PREFIXED, start, length]                   a range that starts with the length of the value that follows
    [ARRAY, start, length, dtype, shape]        a range that holds the numbers of an array
    [PAGE, start, length, codec, level sections, number of values, index of this value]    a Parquet page
    [UNPACKED]                                  pyarrow must unpack the column into the spool
"""

from typing import Any

Cell = str | list[Any] | None

BYTES = 0
PREFIXED = 1
ARRAY = 2
PAGE = 3
UNPACKED = 4

MAX_INLINE_BYTES = 4096


def row_name(file: str, row: int) -> str:
    return f"{file}:{row}"


def row_of(name: str) -> int:
    return int(name.rpartition(":")[2])


def describe_group(url: str, group: int) -> str:
    """Name a row group in an error message. Arrow's record batches count as row groups."""
    return f"{url}, row group {group}"
