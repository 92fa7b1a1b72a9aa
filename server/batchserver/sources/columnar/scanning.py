"""Scans one columnar file for each row's locator and the metadata that filters need.

For Parquet, a scan reads the footer, the page headers, the small columns that are needed, and four bytes of
each uncompressed image. It reads the images too if the pipeline filters or buckets by size, and a compressed
column if that has nulls or lists. For Arrow, it reads the file once. Rows are decoded about 32 MiB at a time,
but a single Parquet page or Arrow record batch is always held whole.

A file of over 1 GiB in a cell, or a text of over 1 MiB in a column that is read, makes a lost record. Over
256 MiB of text in one Parquet page is an error.
"""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchserver.core.errors import ConfigError
from batchserver.core.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Needs,
    ScanReporter,
    alternatives,
    json_metadata,
)
from batchserver.core.text import MAX_CAPTION_BYTES
from batchserver.formats.images.headers import probe_image
from batchserver.sources.base import Found
from batchserver.sources.columnar import locators, values
from batchserver.sources.columnar.files import ColumnarFile, RowBatch, UnreadableColumns
from batchserver.sources.columnar.locators import Cell
from batchserver.sources.columnar.schema import Column
from batchserver.sources.columns import JSON_FIELD, TEXT_TOO_LARGE, Kind

ReadCells = Callable[[int, Sequence[Cell]], Sequence[object]]
"""Reads cells of one row group, and returns their bytes or a `BadRecord` for each."""

_IMAGES_AT_ONCE = 128
_OVER_THE_TEXT_LIMIT: Cell = [locators.UNPACKED]
"""A marker that is compared by identity. A row with this cell is left out."""


class FileScan:
    """One pass over the part called `name`. `renamed` is the source's `fields` key.

    `labels` maps a field that holds the names of classes to the label of each name.
    """

    def __init__(
        self,
        name: str,
        file: ColumnarFile,
        needs: Needs,
        renamed: Mapping[str, str],
        report: ScanReporter,
        read: ReadCells,
        labels: Mapping[str, Mapping[str, int]],
    ) -> None:
        self._name = name
        self._file = file
        self._needs = needs
        self._report = report
        self._read_cells = read
        self._labels = labels
        self._fields = file.schema.fields(needs, renamed)
        self._absent: dict[str, Cell] = {
            alternatives(need)[0]: None
            for need in needs.optional
            if self._fields.keys().isdisjoint(alternatives(need))
        }
        """Optional fields that the file lacks. Locators list them, so that a read need not look for them."""
        self._json_column = file.schema.columns.get(JSON_FIELD)
        self._document_columns = (JSON_FIELD, renamed.get(JSON_FIELD))
        """These columns hold JSON documents, to which the limit for text does not apply."""
        self._makes_json = self._json_column is None and (needs.json or JSON_FIELD in self._fields)
        sized = needs.sized_fields() if needs.image_size else ()
        self._image_fields = [name for name in dict.fromkeys(sized) if name in self._fields]

    def rows(self) -> Iterator[Found]:
        asked = [column for column in self._fields.values() if column]
        read = [column for column in asked if column.kind is Kind.SMALL]
        if self._makes_json:
            read += self._file.schema.small_columns
        elif self._needs.json and self._json_column:
            read.append(self._json_column)
        located = [column for column in asked if column not in read]

        row = 0
        for batch in self._file.row_batches(read, located):
            with self._file.reporting_damage(batch.group):
                cells, metadata = self._cells_and_metadata(batch)
            for row_cells, row_metadata in zip(cells, metadata, strict=True):
                name = locators.row_name(self._name, row)
                row += 1
                if found := self._found(name, batch.group, row_cells, row_metadata):
                    yield found

    def _found(self, name: str, group: int, cells: dict[str, Cell], metadata: dict[str, Any]) -> Found | None:
        present = [field for field, cell in cells.items() if cell is not None]
        for cell in cells.values():
            if cell is _OVER_THE_TEXT_LIMIT:
                self._report(TEXT_TOO_LARGE, name)
                return None
            if type(cell) is list and len(cell) > 2 and cell[2] > MAX_RECORD_BYTES:
                self._report(TOO_LARGE, name)
                return None
        metadata["key"] = name
        return Found(name, present, [group, cells | self._absent], metadata)

    def _cells_and_metadata(self, batch: RowBatch) -> tuple[list[dict[str, Cell]], list[dict[str, Any]]]:
        count = batch.row_count
        small_rows = []
        if self._makes_json:
            small_rows = values.small_rows(self._file.schema.small_columns, batch.arrays, count)

        contents: dict[str, list[Any]] = {}
        by_field: dict[str, Sequence[Cell]] = {}
        for field, column in self._fields.items():
            if column in batch.located:
                by_field[field] = batch.located[column]
                continue
            contents[field] = self._contents(column, batch) if column else small_rows
            if column and field in self._labels:
                names = [column.partition_text] * count if column.is_partition else contents[field]
                contents[field] = [self._label(self._labels[field], name) for name in names]
            by_field[field] = [self._cell(column, content) for content in contents[field]]
        cells = [{field: found[row] for field, found in by_field.items()} for row in range(count)]

        metadata: list[dict[str, Any]] = [{} for _ in range(count)]
        if self._needs.json:
            for row_metadata, document in zip(metadata, self._documents(batch, small_rows), strict=True):
                if document is not None:
                    row_metadata.update(json_metadata(values.field_bytes(document)))
        for field in self._image_fields:
            # A row is measured by the first of these fields that it has.
            earlier = self._image_fields[: self._image_fields.index(field)]
            rows = [
                row
                for row in range(count)
                if cells[row][field] is not None and all(cells[row][other] is None for other in earlier)
            ]
            images = self._images(batch, rows, by_field[field], contents.get(field))
            for row, image in zip(rows, images, strict=True):
                metadata[row].update(probe_image(io.BytesIO(image)) or {})
        return cells, metadata

    def _label(self, labels: Mapping[str, int], name: str | None) -> int | None:
        if name is not None and name not in labels:
            raise ConfigError(f"`classes` lacks {name!r:.60}, which {self._file.file.url} names; add it")
        return None if name is None else labels[name]

    def _contents(self, column: Column, batch: RowBatch) -> list[Any]:
        if column.is_partition:
            return values.partition_cells(column, batch.row_count)
        array = batch.arrays[column.name]
        is_text = array.type in (pa.string(), pa.large_string())
        if is_text and array.nbytes > MAX_CAPTION_BYTES:
            # Only the length of an overlong text matters, so cut it to just over the limit.
            array = pc.utf8_slice_codeunits(array, 0, MAX_CAPTION_BYTES + 1)
        return values.cells(column, array)

    def _documents(self, batch: RowBatch, small_rows: list[Any]) -> list[Any]:
        """Return each row's `json` field. The caller encodes and parses it, as `map` will see it."""
        if self._json_column is None:
            return small_rows
        if self._json_column.is_partition:
            return values.partition_cells(self._json_column, batch.row_count)
        return values.cells(self._json_column, batch.arrays[JSON_FIELD])

    def _cell(self, column: Column | None, content: Any) -> Cell:
        if content is None:
            return None
        if column is not None and column.kind is not Kind.SMALL:
            return self._file.locate_cell(content) or [locators.UNPACKED]
        if isinstance(content, bytes):  # A binary value of fixed size, such as a hash.
            return [locators.UNPACKED]
        data = values.field_bytes(content)
        if len(data) <= locators.MAX_INLINE_BYTES:
            return data.decode()
        is_text = isinstance(content, str) and column and column.name not in self._document_columns
        return _OVER_THE_TEXT_LIMIT if is_text and len(data) > MAX_CAPTION_BYTES else [locators.UNPACKED]

    def _images(
        self, batch: RowBatch, rows: list[int], cells: Sequence[Cell], contents: list[Any] | None
    ) -> Iterator[bytes]:
        if contents is not None:
            yield from (values.field_bytes(contents[row]) for row in rows)
            return
        for start in range(0, len(rows), _IMAGES_AT_ONCE):
            wanted = [cells[row] for row in rows[start : start + _IMAGES_AT_ONCE]]
            for image in self._read_cells(batch.group, wanted):
                if not isinstance(image, bytes):
                    raise UnreadableColumns(str(image))
                yield image
