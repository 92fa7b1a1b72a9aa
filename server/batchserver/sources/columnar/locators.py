"""What the index keeps of a row: `[row group, {field: cell}]`. It enters fingerprints, so it is frozen.

The fields are those that the scan was asked for. A cell is one of:

    null                                        the row lacks the field
    text                                        the field itself, if it is short
    [BYTES, start, length]                      a range of the file
    [PREFIXED, start, length]                   a range that begins with the length of its rest
    [ARRAY, start, length, dtype, shape]        a range that holds numbers
    [PAGE, start, length, codec, sections of levels, values in the page, this one's number]
    [UNPACKED]                                  pyarrow must read the column, into the spool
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


def place_name(url: str, group: int) -> str:
    """For messages. Arrow calls its row groups record batches."""
    return f"{url}, row group {group}"
