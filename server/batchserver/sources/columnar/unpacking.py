"""The long way, for cells that the index can neither hold nor point to: pyarrow reads them into the spool.

A spooled file has one field of one stretch of row groups:

    the cells' bytes | for each row, its cell's start and length (-1 for null) | the number of rows
"""

import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord
from batchserver.sources.base import Part
from batchserver.sources.columnar import values
from batchserver.sources.columnar.files import ColumnarFile, Damaged, Stretch
from batchserver.sources.columnar.schema import Column
from batchserver.sources.columns import JSON_FIELD, Kind
from batchserver.sources.files.spool import Spool, SpooledFile
from batchserver.storage.changes import changed_file

# It is part of the spool's keys. Raise it when the bytes of a cell change.
_FORMAT = 1
_SLOT = struct.Struct("<qq")
_COUNT = struct.Struct("<q")
_NULL = -1
_CACHED_OUTLINES = 8192


class _Outline(NamedTuple):
    """What is remembered of a field of a file, so that its footer is not read for every batch."""

    url: str
    column: Column | None
    """None for the row's small columns."""
    stretches: list[Stretch]


class Unpacker:
    """Thread-safe."""

    def __init__(self, spool: Spool, open_file: Callable[[Part], ColumnarFile]) -> None:
        self._spool = spool
        self._open_file = open_file
        self._outline = lru_cache(_CACHED_OUTLINES)(self._read_outline)

    def cells(self, part: Part, field: str, rows: Sequence[int]) -> dict[int, bytes | BadRecord | None]:
        """By row. None where it lacks the field."""
        try:
            outline = self._outline(part, field)
        except Damaged as damage:
            return dict.fromkeys(rows, BadRecord(str(damage)))
        if outline is None:
            return dict.fromkeys(rows)
        by_stretch: dict[Stretch, list[int]] = defaultdict(list)
        for row in rows:
            number = bisect_right(outline.stretches, row, key=lambda stretch: stretch.first_row) - 1
            by_stretch[outline.stretches[number]].append(row)
        found: dict[int, bytes | BadRecord | None] = {}
        for stretch, its_rows in by_stretch.items():
            try:
                found.update(self._from_spool(part, outline, stretch, its_rows))
            except Damaged as damage:
                found.update(dict.fromkeys(its_rows, BadRecord(str(damage))))
        return found

    def _read_outline(self, part: Part, field: str) -> _Outline | None:
        file = self._open_file(part)
        column = file.schema.column_of(field)
        if column is None and field != JSON_FIELD:
            return None
        return _Outline(file.file.url, column, file.stretches(column is None or column.kind is Kind.SMALL))

    def _from_spool(
        self, part: Part, outline: _Outline, stretch: Stretch, rows: list[int]
    ) -> dict[int, bytes | None]:
        column = outline.column and (outline.column.name, outline.column.item)
        key = digest_of([_FORMAT, outline.url, part.size, part.stamp, column, stretch.first_row])
        content = partial(self._pieces, part, outline.column, stretch)

        def read_cells(file: SpooledFile) -> dict[int, bytes | None]:
            count_start = file.length - _COUNT.size
            [count] = _COUNT.unpack(file.read(count_start, file.length))
            found: dict[int, bytes | None] = {}
            for row in rows:
                slots_to_the_end = count - (row - stretch.first_row)
                if slots_to_the_end <= 0:
                    raise changed_file(outline.url, f"has no row {row}")
                slot_start = count_start - slots_to_the_end * _SLOT.size
                start, length = _SLOT.unpack(file.read(slot_start, slot_start + _SLOT.size))
                found[row] = None if length == _NULL else file.read(start, start + length)
            return found

        return self._spool.read(key, outline.url, content, read_cells)

    def _pieces(self, part: Part, column: Column | None, stretch: Stretch) -> Iterator[bytes]:
        file = self._open_file(part)
        columns = [column] if column else file.schema.small_columns
        slots = bytearray()
        written = 0
        for run in file.runs(columns, groups=stretch.groups):
            with file.naming_damage(run.group):
                if column:
                    cells = values.cells(column, run.arrays[column.name])
                else:
                    cells = values.small_rows(columns, run.arrays, run.row_count)
            pieces = []
            for cell in cells:
                if cell is None:
                    slots += _SLOT.pack(written, _NULL)
                    continue
                pieces.append(values.field_bytes(cell))
                slots += _SLOT.pack(written, len(pieces[-1]))
                written += len(pieces[-1])
            yield b"".join(pieces)
        yield bytes(slots) + _COUNT.pack(len(slots) // _SLOT.size)
