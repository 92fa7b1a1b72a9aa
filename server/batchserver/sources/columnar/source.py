"""The `parquet` and `arrow` sources.

A part is a file, and a record is a row. Each field of a row is stored in one of three ways (`locators.py`):

- A short value is in the index itself.
- An embedded file is located by its byte range or its Parquet page, so rows can be read in any order at the
  cost of one read each (`reading.py`).
- Any other column is unpacked by pyarrow into the spool (`unpacking.py`).

`scanning.py` makes the locators from the row batches of a `ColumnarFile` (`files.py`), which has one subclass
for each format. The modules that import pyarrow are imported late, so that most workers never load it.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, ScanReporter
from batchserver.core.runtime.threads import map_in_threads
from batchserver.sources.base import Contents, EntryFile, Found, IndexEntry, Part, SourceTraits
from batchserver.sources.columnar.arrow_folders import ArrowFiles
from batchserver.sources.columnar.locators import Cell
from batchserver.sources.columnar.partitions import named_partitions
from batchserver.sources.columnar.reading import CellContent, CellRequest, read_cells, read_records
from batchserver.sources.columns import Kind
from batchserver.sources.conditions import parse_condition
from batchserver.sources.families import ShardedSource, restamped
from batchserver.sources.files.file_set import FilePatterns
from batchserver.sources.files.globs import NoMatch
from batchserver.sources.files.splits import SplitFiles
from batchserver.sources.labelled import LabelledSource, classes_line, labels_in_order

if TYPE_CHECKING:
    from batchserver.sources.columnar.files import ColumnarFile, StoredFile
    from batchserver.sources.columnar.schema import FileSchema
    from batchserver.sources.columnar.unpacking import Unpacker


class ColumnarSource(ShardedSource, LabelledSource):
    scan_applies_classes: ClassVar[bool] = False
    traits = SourceTraits(scan_rules=3, scans_in_processes=True, names_are_row_numbers=True)
    stores_fields_in_index: ClassVar[bool] = True
    suffix: ClassVar[str]

    files: FilePatterns
    """Files or patterns, as for tar shards. A folder means every `.parquet` or `.arrow` file under it."""
    split: str | None = None
    """The split to read, or several, as in `train+validation`. Required if there are several."""

    @abstractmethod
    def _parse(self, file: "StoredFile") -> "ColumnarFile":
        """Open the file in this source's format."""

    @cached_property
    def _files(self) -> SplitFiles:
        return SplitFiles(self.files, self.storage_options, self.suffix, self.split)

    @cached_property
    def _unpacker(self) -> "Unpacker":
        from batchserver.sources.columnar.unpacking import Unpacker

        return Unpacker(self._spool, self._open)

    def _open(self, part: Part) -> "ColumnarFile":
        from batchserver.sources.columnar.files import StoredFile

        return self._parse(StoredFile(*self._files.locate(part), part))

    # Listing

    def location(self) -> Any:
        return self._with_classes({"files": self._files.locations(), "split": self._files.chosen_splits})

    def parts_by_split(self) -> dict[Part, str | None]:
        """Return the split of every file, including the files of splits that are not chosen."""
        return {part: self._files.split_of(part) for part in self._files.parts()}

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        return self._files.chosen(self.parts_by_split())

    def is_spot_checked(self) -> bool:
        return True

    def schema_of(self, part: Part) -> "FileSchema":
        with _refusing_damage():
            return self._open(part).schema

    def check_parts(self, parts: Sequence[Part], needs: Needs) -> None:
        """The files must agree in the columns that are read. Others, such as pandas' index, may differ."""
        first, *others = parts
        paths = [parse_condition(text).path for text in self.where] + [*filter(None, [self.portion_field])]
        schema = self.schema_of(first)
        read = schema.columns_read(needs, self.fields, paths)
        self._require_classes(schema, needs)

        def compare(part: Part) -> str | None:
            other = self.schema_of(part)
            return schema.difference(other, read) or schema.difference(
                other, other.columns_read(needs, self.fields, paths)
            )

        for part, difference in zip(others, map_in_threads(compare, others), strict=True):
            if difference:
                raise ConfigError(
                    f"{self._files.url(first)} and {self._files.url(part)} are not of one dataset: "
                    f"{difference}; narrow `files`, or make each kind a source of a mixture"
                )

    @property
    def _label_field(self) -> str:
        return self.fields.get("cls", "cls")

    def _named_labels(self, schema: "FileSchema") -> dict[str, int]:
        """Return the labels of `classes` if the label column holds their names, which the scan replaces."""
        labels = self.written_labels()
        column = schema.column_of(self._label_field) if not all(map(str.isdecimal, labels)) else None
        return labels if column and column.is_text and not column.classes else {}

    def _require_classes(self, schema: "FileSchema", needs: Needs) -> None:
        """Refuse labels that are partitions with names, unless `classes` numbers them."""
        column = schema.column_of(self._label_field) if self._label_field in needs.asked() else None
        if column and self._named_labels(schema) and [*self.fields.values()].count(self._label_field) > 1:
            raise ConfigError(
                f"`classes` turns the column {column.name!r:.60} into labels, so `fields` cannot give it "
                f"to another field; read its text with `{{text: json, key: {column.name}}}`"
            )
        if not column or not column.is_partition or self.classes:
            return
        if names := named_partitions(part.name for part in self.parts({})).get(column.name):
            line = classes_line(labels_in_order(names))
            raise ConfigError(f"the partitions of {column.name!r:.60} have names; to number them, add {line}")

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        return (self._files.is_named(entry.part) and self._has_file(entry.part) for entry in entries)

    def _has_file(self, part: Part) -> bool:
        """Check the file directly: reading a record may succeed without it, from values in the index."""
        store, path = self._files.locate(part)
        info = store.stat(path)
        return info is not None and info.size == part.size

    def entry_files(self, entry: IndexEntry) -> list[EntryFile]:
        return [(*self._files.locate(entry.part), None)]

    # Scanning

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        from batchserver.sources.columnar.scanning import FileScan

        with _refusing_damage():
            file = self._open(part)
            read = partial(self._read_cells, part)
            labels = self._named_labels(file.schema)
            by_field = {self._label_field: labels} if labels else {}
            yield from FileScan(part.name, file, needs, self.fields, report, read, by_field).rows()

    def _read_cells(self, part: Part, group: int, cells: Sequence[Cell]) -> list[CellContent]:
        requests = [
            CellRequest(group, cell, cell[1], cell[1] + cell[2]) for cell in cells if isinstance(cell, list)
        ]
        read_cells(self._files, {part: requests})
        return [request.content for request in requests]

    def _schema_of_snapshot(self, stored: Contents) -> "FileSchema":
        return self.schema_of(restamped(self, stored.parts()[0]))

    def corrections(self, stored: Contents, needs: Needs) -> list[str]:
        schema = self._schema_of_snapshot(stored)
        columns = filter(None, map(schema.column_of, needs.asked()))
        return ["fixed-shape tensors have their shape"] if any(column.tensor for column in columns) else []

    def class_labels(self, stored: Contents) -> dict[str, int]:
        schema = self._schema_of_snapshot(stored)
        named = labels_in_order(schema.classes(self._label_field)) or self._named_labels(schema)
        return named or self._numbered_classes(stored)

    def label_of(self, entry: IndexEntry) -> Any:
        _, cells = entry.locator
        cell = cells.get(self._label_field, cells.get("label"))
        return int(cell) if isinstance(cell, str) and cell.removeprefix("-").isdecimal() else None

    # Reading

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        return read_records(self._files, entries, needs, self._unpack)

    def _unpack(self, part: Part, field: str, rows: Sequence[int]) -> Mapping[int, CellContent]:
        return self._unpacker.cells(part, field, rows)


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    """Turn a damaged file into a `ConfigError`, for listing and scanning."""
    from batchserver.sources.columnar.files import UnreadableColumns

    try:
        yield
    except UnreadableColumns as damage:
        raise ConfigError(f"{damage}; fetch or write the file again, or take it out of `files`") from None


class Parquet(ColumnarSource):
    stored_name: ClassVar[str] = "Parquet"
    suffix: ClassVar[str] = ".parquet"

    def _parse(self, file: "StoredFile") -> "ColumnarFile":
        from batchserver.sources.columnar.parquet_file import ParquetFile

        return ParquetFile(file)


class Arrow(ColumnarSource):
    stored_name: ClassVar[str] = "Arrow"
    suffix: ClassVar[str] = ".arrow"

    def _parse(self, file: "StoredFile") -> "ColumnarFile":
        from batchserver.sources.columnar.arrow_file import ArrowFile

        return ArrowFile(file)

    @cached_property
    def _files(self) -> SplitFiles:
        return ArrowFiles(self.files, self.storage_options, self.split)


class ColumnarDataset(NamedTuple):
    """What `recognise` finds at a location."""

    source: dict[str, Any]
    """The source's keys for a config. If there are several splits, they choose `train`, or else the first."""
    splits: list[str]
    columns: dict[str, Kind]
    """The columns that all files of the chosen split have, by the field names that select them."""
    classes: tuple[str, ...]
    """The names of the labels in `cls`."""
    uneven_columns: list[str]
    """The columns that only some of the files have."""
    named_partitions: dict[str, list[str]]
    """The values of each Hive partition whose values are not all numbers."""


def recognise(location: str, storage_options: Mapping[str, str] | None = None) -> ColumnarDataset | None:
    """Describe the Parquet or Arrow files at a location for `batchserver init`, or return None.

    Raises `ConfigError` if there are such files but they cannot be read. A Parquet file that has no column of
    the kinds `IMAGE`, `VIDEO`, `BYTES` or `ARRAY` may be a table of paths.
    """
    for type_name, source_class in (("parquet", Parquet), ("arrow", Arrow)):
        source = source_class.parse({"files": location, "storage_options": storage_options}, "source")
        try:
            listed = source.parts_by_split()
        except NoMatch:
            continue
        if not listed or not all(part.name.lower().endswith(source.suffix) for part in listed):
            continue
        keys = {"type": type_name, "files": location}
        splits = sorted({split for split in listed.values() if split is not None})
        if len(splits) > 1:
            keys["split"] = "train" if "train" in splits else splits[0]
        first, *others = [part for part, split in listed.items() if keys.get("split") in (None, split)]
        schema = source.schema_of(first)
        columns = schema.kinds()
        uneven: set[str] = set()
        for other in map_in_threads(source.schema_of, others):
            uneven |= columns.keys() ^ other.kinds().keys()
        common = {name: kind for name, kind in columns.items() if name not in uneven}
        # Files with no samples in common are not one dataset, which indexing them will report.
        if set(common.values()) - {Kind.SMALL}:
            columns = common
        partitions = named_partitions(part.name for part in (first, *others))
        return ColumnarDataset(keys, splits, columns, schema.classes("cls"), sorted(uneven), partitions)
    return None
