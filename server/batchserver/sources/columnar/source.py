"""The `parquet` and `arrow` sources.

The index holds a row's short fields, and the byte range or the page of each embedded file (`locators`). So a
row costs one read of what is wanted, in any order. What cannot be had that way is unpacked into the spool.
The modules that import pyarrow are themselves imported late, so that most workers never load it.
"""

import contextlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ByteSize, Field

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, ScanReporter, alternatives, json_metadata
from batchserver.core.runtime.threads import map_in_threads
from batchserver.core.settings import Size
from batchserver.sources.base import Contents, EntryFile, Found, IndexEntry, Part, SourceTraits
from batchserver.sources.columnar import locators
from batchserver.sources.columnar.locators import Cell
from batchserver.sources.columnar.ranges import head_cell, ranged_cell
from batchserver.sources.columnar.reading import Wanted, read_cells
from batchserver.sources.columnar.saved import ArrowFiles
from batchserver.sources.columns import JSON_FIELD
from batchserver.sources.families import ShardedSource, restamped
from batchserver.sources.files.file_sets import check_file_set
from batchserver.sources.files.shard_files import FilePatterns
from batchserver.sources.files.splits import SplitFiles
from batchserver.sources.files.spool import DEFAULT_SPOOL_SIZE, Spool
from batchserver.sources.labelled import LabelledSource
from batchserver.storage import StorageOptions
from batchserver.storage.base import Store

if TYPE_CHECKING:
    from batchserver.sources.columnar.files import ColumnarFile, StoredFile
    from batchserver.sources.columnar.schema import Schema
    from batchserver.sources.columnar.unpacking import Unpacker

Content = bytes | BadRecord | None


class ColumnarSource(ShardedSource, LabelledSource):
    scan_applies_classes: ClassVar[bool] = False
    traits = SourceTraits(scan_rules=2, scans_in_processes=True, names_are_row_numbers=True)
    stores_fields_in_index: ClassVar[bool] = True
    suffix: ClassVar[str]

    files: FilePatterns
    """Folders, files, globs or brace patterns."""
    split: str | None = None
    """One of Hugging Face's splits, or several joined by `+`."""
    storage_options: StorageOptions = Field(default_factory=dict)
    spool_dir: str | None = None
    """Where columns are unpacked that cannot be read in place."""
    spool_size: Size = ByteSize(DEFAULT_SPOOL_SIZE)

    @abstractmethod
    def _opened(self, file: "StoredFile") -> "ColumnarFile": ...

    @cached_property
    def _files(self) -> SplitFiles:
        return SplitFiles(self.files, self.storage_options, self.suffix, self.split)

    @cached_property
    def _unpacker(self) -> "Unpacker":
        from batchserver.sources.columnar.unpacking import Unpacker

        return Unpacker(Spool.at(self.spool_dir, self.spool_size), self._open)

    def _open(self, part: Part) -> "ColumnarFile":
        from batchserver.sources.columnar.files import StoredFile

        return self._opened(StoredFile(*self._files.locate(part), part))

    # Listing

    def location(self) -> Any:
        return {"files": self._files.locations(), "split": self._files.chosen_splits}

    def parts_by_split(self, known: Mapping[str, Part]) -> dict[Part, str | None]:
        """The split of each file, chosen or not."""
        return {part: self._files.split_of(part) for part in self._files.parts(known)}

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        parts = self._files.chosen(self.parts_by_split(known))
        unchanged = [part for part in parts if known.get(part.name) == part]
        if len(unchanged) < len(parts):
            # The unchanged files agree with each other, so one speaks for them all.
            self._require_same_columns(
                unchanged[:1] + [part for part in parts if known.get(part.name) != part]
            )
        return parts

    def missing_parts(self, parts: Sequence[Part]) -> list[str]:
        return check_file_set(self._files, parts, "files", len(self._files.chosen_splits) or 1)

    def is_spot_checked(self) -> bool:
        return True

    def schema_of(self, part: Part) -> "Schema":
        with _refusing_damage():
            return self._open(part).schema

    def _require_same_columns(self, parts: Sequence[Part]) -> None:
        first, *others = parts
        schema = self.schema_of(first)
        differences = map_in_threads(lambda part: schema.difference(self.schema_of(part)), others)
        for part, difference in zip(others, differences, strict=True):
            if difference:
                raise ConfigError(
                    f"{self._files.url(first)} and {self._files.url(part)} are not of one dataset: "
                    f"{difference}; narrow `files`, or make each kind a source of a mixture"
                )

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        return (self._files.is_named(entry.part) and self._has_file(entry.part) for entry in entries)

    def _has_file(self, part: Part) -> bool:
        """A read may not tell, since the index holds short fields itself."""
        store, path = self._files.locate(part)
        info = store.stat(path)
        return info is not None and info.size == part.size

    def part_file(self, part: Part) -> tuple[Store, str]:
        return self._files.locate(part)

    def entry_files(self, entry: IndexEntry) -> list[EntryFile]:
        return [(*self._files.locate(entry.part), None)]

    # Scanning

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        from batchserver.sources.columnar.scanning import FileScan

        with _refusing_damage():
            file = self._open(part)
            read = partial(self._read_located, part)
            yield from FileScan(part.name, file, needs, self.fields, report, read).rows()

    def _read_located(self, part: Part, group: int, cells: Sequence[Cell]) -> list[Content]:
        wanted = [Wanted(group, cell) for cell in cells if isinstance(cell, list)]
        read_cells([(*self._files.locate(part), part, wanted)])
        return [one.content for one in wanted]

    def _schema_of_snapshot(self, stored: Contents) -> "Schema":
        return self.schema_of(restamped(self, stored.parts()[0]))

    def corrections(self, stored: Contents, needs: Needs) -> list[str]:
        schema = self._schema_of_snapshot(stored)
        columns = filter(None, map(schema.column_of, needs.asked()))
        return ["fixed-shape tensors have their shape"] if any(column.tensor for column in columns) else []

    def class_labels(self, stored: Contents) -> dict[str, int]:
        classes = self._schema_of_snapshot(stored).classes(self.fields.get("cls", "cls"))
        return {name: label for label, name in enumerate(classes)} or self._numbered_classes(stored)

    def label_of(self, entry: IndexEntry) -> Any:
        _, cells = entry.locator
        cell = cells.get(self.fields.get("cls", "cls"), cells.get("label"))
        return int(cell) if isinstance(cell, str) and cell.removeprefix("-").isdecimal() else None

    # Reading

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        asked = [alternatives(need) for need in (*needs.fields, *needs.optional)]
        wanted = [*asked, (JSON_FIELD,)] if needs.json else asked
        contents: list[dict[str, Content | RangedBytes]] = [{} for _ in entries]
        located: dict[Part, list[Wanted]] = defaultdict(list)
        destinations: list[tuple[dict[str, Content | RangedBytes], str, Wanted]] = []
        heads: list[tuple[int, str, Wanted]] = []
        unpacked: dict[tuple[Part, str], list[int]] = defaultdict(list)
        for number, entry in enumerate(entries):
            group, cells = entry.locator
            for field in _fields_to_read(cells, wanted):
                cell = cells.get(field, [locators.UNPACKED])
                if isinstance(cell, str):
                    contents[number][field] = cell.encode()
                elif cell[0] == locators.UNPACKED:
                    unpacked[entry.part, field].append(number)
                elif field in needs.ranged and (head := head_cell(cell)):
                    located[entry.part].append(one := Wanted(group, head))
                    heads.append((number, field, one))
                else:
                    located[entry.part].append(one := Wanted(group, cell))
                    destinations.append((contents[number], field, one))

        read_cells([(*self._files.locate(part), part, cells) for part, cells in located.items()])
        for content, field, one in destinations:
            content[field] = one.content
        for number, field, one in heads:
            part = entries[number].part
            _, cells = entries[number].locator
            assert isinstance(one.content, bytes)
            contents[number][field] = ranged_cell(*self._files.locate(part), part, cells[field], one.content)
        for (part, field), numbers in unpacked.items():
            rows = [locators.row_of(entries[number].name) for number in numbers]
            found = self._unpacker.cells(part, field, rows)
            for number, row in zip(numbers, rows, strict=True):
                contents[number][field] = found[row]
        return [_record(entry.name, content, needs) for entry, content in zip(entries, contents, strict=True)]


def _fields_to_read(cells: Mapping[str, Cell], wanted: Iterable[tuple[str, ...]]) -> Iterator[str]:
    """The first that the row has of each set of choices. All, of a set that the scan was not asked for."""
    for choices in wanted:
        scanned = [name for name in choices if name in cells]
        if not scanned:
            yield from choices
        for name in scanned:
            if cells[name] is not None:
                yield name
                break


def _record(name: str, contents: Mapping[str, Content | RangedBytes], needs: Needs) -> Record | BadRecord:
    fields = {}
    for field, content in contents.items():
        if isinstance(content, BadRecord):
            return content
        if content is not None:
            fields[field] = content
    metadata = {"key": name}
    if needs.json and isinstance(document := fields.get(JSON_FIELD), bytes):
        metadata.update(json_metadata(document))
    return Record.of(name, {field: fields[field] for field in needs.wanted(fields)}, metadata)


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    from batchserver.sources.columnar.files import Damaged

    try:
        yield
    except Damaged as damage:
        raise ConfigError(f"{damage}; fetch or write the file again, or take it out of `files`") from None


class Parquet(ColumnarSource):
    stored_name: ClassVar[str] = "Parquet"
    suffix: ClassVar[str] = ".parquet"

    def _opened(self, file: "StoredFile") -> "ColumnarFile":
        from batchserver.sources.columnar.parquet_file import ParquetFile

        return ParquetFile(file)


class Arrow(ColumnarSource):
    stored_name: ClassVar[str] = "Arrow"
    suffix: ClassVar[str] = ".arrow"

    def _opened(self, file: "StoredFile") -> "ColumnarFile":
        from batchserver.sources.columnar.arrow_file import ArrowFile

        return ArrowFile(file)

    @cached_property
    def _files(self) -> SplitFiles:
        return ArrowFiles(self.files, self.storage_options, self.split)
