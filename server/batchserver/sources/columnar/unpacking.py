"""The slow path, for cells that the index can neither hold nor locate: pyarrow unpacks them into the spool.

A spooled file holds one field of one `GroupRange`, in this layout:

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
from batchserver.sources.columnar.files import ColumnarFile, GroupRange, UnreadableColumns
from batchserver.sources.columnar.partitions import partitions_of
from batchserver.sources.columnar.schema import Column
from batchserver.sources.columns import JSON_FIELD, Kind
from batchserver.sources.files.spool import Spool, SpooledFile
from batchserver.storage.changes import changed_file

# This version is part of the spool's keys. Increase it when the bytes of a cell change.
_FORMAT = 1
_SLOT = struct.Struct("<qq")
_COUNT = struct.Struct("<q")
_NULL = -1
_CACHED_FIELD_INFOS = 8192


class _FieldInfo(NamedTuple):
    """Cached facts about one field of a file, so that the footer is not read for every batch."""

    url: str
    column: Column | None
    """None for the `json` field that is made from the row's small columns."""
    group_ranges: list[GroupRange]


class Unpacker:
    """Reads cells through the spool. It is thread-safe."""

    def __init__(self, spool: Spool, open_file: Callable[[Part], ColumnarFile]) -> None:
        self._spool = spool
        self._open_file = open_file
        self._field_info = lru_cache(_CACHED_FIELD_INFOS)(self._read_field_info)

    def cells(self, part: Part, field: str, rows: Sequence[int]) -> dict[int, bytes | BadRecord | None]:
        """Return each row's bytes by row number, with None for a row that lacks the field."""
        try:
            info = self._field_info(part, field)
        except UnreadableColumns as damage:
            return dict.fromkeys(rows, BadRecord(str(damage)))
        if info is None:
            return dict.fromkeys(rows)
        by_range: dict[GroupRange, list[int]] = defaultdict(list)
        for row in rows:
            number = bisect_right(info.group_ranges, row, key=lambda each: each.first_row) - 1
            by_range[info.group_ranges[number]].append(row)
        found: dict[int, bytes | BadRecord | None] = {}
        for group_range, its_rows in by_range.items():
            try:
                found.update(self._from_spool(part, info, group_range, its_rows))
            except UnreadableColumns as damage:
                found.update(dict.fromkeys(its_rows, BadRecord(str(damage))))
        return found

    def _read_field_info(self, part: Part, field: str) -> _FieldInfo | None:
        file = self._open_file(part)
        column = file.schema.column_of(field)
        if column is None and field != JSON_FIELD:
            return None
        return _FieldInfo(
            file.file.url, column, file.group_ranges(column is None or column.kind is Kind.SMALL)
        )

    def _from_spool(
        self, part: Part, info: _FieldInfo, group_range: GroupRange, rows: list[int]
    ) -> dict[int, bytes | None]:
        column = info.column and (info.column.name, info.column.item)
        partitions = partitions_of(part.name).items()
        key = digest_of(
            [_FORMAT, info.url, part.size, part.stamp, column, group_range.first_row, *partitions]
        )
        content = partial(self._pieces, part, info.column, group_range)

        def read_cells(file: SpooledFile) -> dict[int, bytes | None]:
            count_start = file.length - _COUNT.size
            [count] = _COUNT.unpack(file.read(count_start, file.length))
            found: dict[int, bytes | None] = {}
            for row in rows:
                slots_to_the_end = count - (row - group_range.first_row)
                if slots_to_the_end <= 0:
                    raise changed_file(info.url, f"has no row {row}")
                slot_start = count_start - slots_to_the_end * _SLOT.size
                start, length = _SLOT.unpack(file.read(slot_start, slot_start + _SLOT.size))
                found[row] = None if length == _NULL else file.read(start, start + length)
            return found

        return self._spool.read(key, info.url, content, read_cells)

    def _pieces(self, part: Part, column: Column | None, group_range: GroupRange) -> Iterator[bytes]:
        """Yield the content of the spooled file."""
        file = self._open_file(part)
        columns = [column] if column else file.schema.small_columns
        slots = bytearray()
        written = 0
        for batch in file.row_batches(columns, groups=group_range.groups):
            with file.reporting_damage(batch.group):
                if column and column.is_partition:
                    cells = values.partition_cells(column, batch.row_count)
                elif column:
                    cells = values.cells(column, batch.arrays[column.name])
                else:
                    cells = values.small_rows(columns, batch.arrays, batch.row_count)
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
