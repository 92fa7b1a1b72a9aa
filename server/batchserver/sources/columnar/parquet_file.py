"""Reads a Parquet file. pyarrow reads the footer and small columns, and embedded files are only located."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import pyarrow as pa

from batchserver.formats.parquet.chunks import (
    ColumnChunk,
    InRange,
    LeafColumn,
    ValueLocation,
    read_row_groups,
)
from batchserver.formats.parquet.pages import Unsupported
from batchserver.formats.parquet.thrift import ParquetDamage, Struct
from batchserver.formats.tables.arrow import ParquetReader
from batchserver.sources.columnar import locators
from batchserver.sources.columnar.files import ColumnarFile, GroupRange, RowBatch, StoredFile
from batchserver.sources.columnar.locators import Cell
from batchserver.sources.columnar.schema import CellForm, Column, FileSchema, is_list, leaf_types, stored_type
from batchserver.sources.columns import Kind

_SMALL_BATCH_ROWS = 4096
_LARGE_BATCH_ROWS = 128
_SMALL_RANGE_ROWS = 1 << 14
_LARGE_RANGE_BYTES = 32 << 20


class ParquetFile(ColumnarFile):
    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        with self.reporting_damage():
            self._reader = ParquetReader(file)
            self._parquet = self._reader.parquet
            self.schema = FileSchema(self._parquet.schema_arrow, file.url, file.partitions)
            metadata = self._parquet.metadata
            self._groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
            if sum(group.num_rows for group in self._groups) != metadata.num_rows:
                raise ParquetDamage("its row groups do not add up to its number of rows")

    def row_batches(
        self, read: Sequence[Column], located: Sequence[Column] = (), groups: range | None = None
    ) -> Iterator[RowBatch]:
        for group in groups or range(len(self._groups)):
            if self._groups[group].num_rows:
                with self.reporting_damage(group):
                    yield from self._row_batches_of(group, read, located)

    def _row_batches_of(
        self, group: int, read: Sequence[Column], located: Sequence[Column]
    ) -> Iterator[RowBatch]:
        places = {column: found for column in located if (found := self._places(group, column))}
        read = [*read, *(column for column in located if column not in places)]
        row_count = self._groups[group].num_rows
        start = 0
        for count, arrays in self._read_arrays(group, read):
            if start + count > row_count:
                break
            batch_cells: dict[Column, Sequence[Cell]] = {
                column: list(map(_cell, found[start : start + count])) for column, found in places.items()
            }
            yield RowBatch(group, count, arrays, batch_cells)
            start += count
        if start != row_count:
            raise ParquetDamage("a column has another length than its row group")

    def _read_arrays(
        self, group: int, columns: Sequence[Column]
    ) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        names = list(dict.fromkeys(column.name for column in columns if not column.is_partition))
        if not names:
            row_count = self._groups[group].num_rows
            for start in range(0, row_count, _SMALL_BATCH_ROWS):
                yield min(_SMALL_BATCH_ROWS, row_count - start), {}
            return
        is_small = all(column.kind is Kind.SMALL for column in columns)
        batch_size = _SMALL_BATCH_ROWS if is_small else _LARGE_BATCH_ROWS
        for batch in self._reader.batches(group, names, batch_size):
            batch.validate(full=True)
            yield batch.num_rows, {name: batch.column(name) for name in names}

    @cached_property
    def _row_groups(self) -> list[Struct]:
        return read_row_groups(self.file)

    def _places(self, group: int, column: Column) -> list[ValueLocation | None] | None:
        """Locate each row's value in a row group. Return None if pyarrow must read the column instead."""
        if column.form is not CellForm.FILE:
            return None
        number = self._leaf_number(column)
        stored = self._parquet.schema.column(number)
        leaf = LeafColumn(number, stored.max_definition_level, stored.max_repetition_level)
        if len(self._row_groups) != len(self._groups):
            raise ParquetDamage("its footer is damaged")
        try:
            places = ColumnChunk(self.file, self._row_groups[group], leaf).places(column.item or 0)
        except Unsupported:
            return None
        if len(places) != self._groups[group].num_rows:
            raise ParquetDamage("a column has another length than its row group")
        return places

    def _leaf_number(self, column: Column) -> int:
        """Find the leaf column that has the bytes by counting, since names with dots are ambiguous."""
        columns = list(self.schema.columns.values())
        earlier = [other.type for other in columns[: list(self.schema.columns).index(column.name)]]
        file_type = stored_type(column.type.value_type) if is_list(column.type) else column.type
        if pa.types.is_struct(file_type):
            earlier += [file_type.field(number).type for number in range(file_type.get_field_index("bytes"))]
        return sum(1 for data_type in earlier for _ in leaf_types(data_type))

    def group_ranges(self, is_small: bool) -> list[GroupRange]:
        first_rows = [0, *accumulate(group.num_rows for group in self._groups)]
        enough = _SMALL_RANGE_ROWS if is_small else _LARGE_RANGE_BYTES
        group_ranges = []
        first = 0
        size = 0
        for end, group in enumerate(self._groups, 1):
            size += group.num_rows if is_small else group.total_byte_size
            if size >= enough or end == len(self._groups):
                group_ranges.append(GroupRange(first_rows[first], range(first, end)))
                first = end
                size = 0
        return group_ranges


def _cell(place: ValueLocation | None) -> Cell:
    if place is None:
        return None
    return [locators.PREFIXED if isinstance(place, InRange) else locators.PAGE, *place]
