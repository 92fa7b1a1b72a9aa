"""The `table` source: CSV, TSV, JSON lines, JSON or Parquet files whose rows name other files.

Each table is a part, and each row is a record. The index stores the row itself, so the table is never parsed
while serving, and a snapshot keeps its captions and labels if the table is edited later.

A scan takes a few thousand rows at a time, however long the table is. For each such chunk, `TableLayout` says
which columns name files, `FileSizes` looks those files up, and `RowConverter` makes the records.

Rules for unusual rows:

- A row never gets a file with another extension than the one written, or a file that another row names
  exactly. The record has the file's own name, even if the row spells it differently.
- A row is lost if it has more cells than the header, or a text of over 1 MiB.
- A row that names no file is kept if each entry that reads a file has a `default`. It is named after its
  table and a digest of its cells, as in `rows.json#1f0c5a9be2d74c36`.
- In `json`, a decimal comma makes a number, unless it could be a thousands separator. Those are dropped
  if the column's decimal mark is known.
- `width` and `height` columns are checked against at least 64 images of each chunk, and against all of them
  if a row states the stored size of an image that EXIF rotates. In a recipe, a record that a wrong size put
  into the wrong bucket is bad.
"""

import contextlib
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, ClassVar

import xxhash
from pydantic import Field, field_validator

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.json_columns import Column
from batchserver.core.records import Needs, Record, ScanReporter, ignore_report
from batchserver.core.runtime.activity import note_activity
from batchserver.core.text import MAX_CAPTION_BYTES
from batchserver.formats.tables.rows import (
    ABOVE_THE_HEADER,
    TABLE_SUFFIXES,
    UNREADABLE_FILE_REASONS,
    Row,
    TableFile,
)
from batchserver.sources.base import MISSING_FILE, Contents, EntryFile, Found, IndexEntry, Part, SourceTraits
from batchserver.sources.columns import cell_bytes
from batchserver.sources.conditions import parse_condition
from batchserver.sources.families import Alike, ListedSource, Run
from batchserver.sources.files.completeness import missing_files
from batchserver.sources.files.file_set import FilePatterns
from batchserver.sources.files.patterns import FolderPattern, of_type
from batchserver.sources.files.reader import FieldRequest, FileReader, read_fields
from batchserver.sources.files.splits import SplitFiles
from batchserver.sources.files.walking import require_folder
from batchserver.sources.labelled import NOT_IN_CLASSES, LabelledSource
from batchserver.sources.tables.layout import (
    NoPathColumn,
    TableLayout,
    folded,
    is_usual_path_column,
    spellings,
)
from batchserver.sources.tables.locators import (
    RowConverter,
    cell_field,
    fields_of,
    label_of_cell,
    metadata_of,
)
from batchserver.sources.tables.names import FileFinder, loose_name
from batchserver.sources.tables.sizes import FileSizes, measure_images, sizes_now
from batchserver.storage import StorageOptions, is_remote, open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.named_files import full_name, refuse_hub_name

_HASHED_AT_ONCE = 1 << 20


class _Tables(SplitFiles):
    """The tables that `files` names. A folder means Hugging Face's `metadata.*` files at any depth in it."""

    def _patterns(self, strict: bool) -> list[FolderPattern]:
        patterns = []
        for location in self.locations():
            suffix = posixpath.splitext(location)[1].lower()
            pattern = of_type(location, suffix if suffix in TABLE_SUFFIXES else ".csv")
            is_folder = pattern.folder == location
            patterns.append(FolderPattern(location, "**/metadata.*") if is_folder else pattern)
        return patterns

    def with_digest(self, part: Part) -> Part:
        """Add a digest of a local table's content to its stamp. In object storage, the ETag is enough.

        An edit may keep the file's size, and copying it or building a container image may keep its time.
        """
        store, path = self.locate(part)
        if store.local_path(path) is None:
            return part
        digest = xxhash.xxh3_128()
        for start in range(0, part.size, _HASHED_AT_ONCE):
            note_activity()
            [piece] = store.read([Span(path, start, min(_HASHED_AT_ONCE, part.size - start))])
            digest.update(piece)
        return Part(part.name, part.size, f"{part.stamp} {digest.hexdigest()}")


class Table(ListedSource, LabelledSource):
    stored_name: ClassVar[str] = "Table"
    traits = SourceTraits(
        scan_rules=3,
        harmless_reasons={ABOVE_THE_HEADER, NOT_IN_CLASSES},
        unreadable_file_reasons=UNREADABLE_FILE_REASONS,
        scans_in_processes=True,
        converts_numbers=True,
    )

    files: FilePatterns
    """CSV, TSV, JSON, JSON lines or Parquet files, or patterns. A folder means all `metadata.*` files under
    it.

    The extensions are `.csv`, `.tsv`, `.txt`, `.jsonl`, `.ndjson`, `.json` and `.parquet`.
    """
    root: str | None = None
    """The folder or URL that relative paths start from. The default is each table's own folder."""
    path_columns: tuple[str, ...] = ()
    """The columns that name files, if they are not detected. The first one names the record."""
    split: str | None = None
    """The split to read, such as `train` for `train/metadata.csv`. Required if there are several."""
    storage_options: StorageOptions = Field(default_factory=dict)
    """Credentials and other settings for object storage."""

    @field_validator("root")
    @classmethod
    def _check_root(cls, root: str | None) -> str | None:
        return refuse_hub_name(root) if root else None

    @field_validator("path_columns", mode="before")
    @classmethod
    def _one_column_stands_for_a_list(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @cached_property
    def _tables(self) -> _Tables:
        return _Tables(self.files, self.storage_options, suffix="", split=self.split)

    @cached_property
    def _stores(self) -> dict[str | Part, Store]:
        """The open stores by folder. Each is also kept under the tables that use it, for a faster lookup."""
        return {}

    def __getstate__(self) -> dict[Any, Any]:
        """Drop the open stores, which cannot be pickled for the processes that scan."""
        state = super().__getstate__()
        return {**state, "__dict__": {**state["__dict__"], "_stores": {}}}

    def _root_of(self, part: Part) -> Store:
        stores = self._stores
        if part not in stores:
            folder = self.root or posixpath.dirname(self._tables.url(part))
            if folder not in stores:
                stores[folder] = open_store(folder, self.storage_options)
            stores[part] = stores[folder]
        return stores[part]

    # Listing

    def location(self) -> Any:
        root = self.root and full_name(self.root)
        tables = self._tables
        return self._with_classes([tables.locations(), root, self.path_columns, tables.chosen_splits])

    def parts_by_split(self) -> dict[Part, str | None]:
        """Return every table with the name of its split, including the splits that are not selected."""
        listed = self._tables.parts()
        tables = [part for part in listed if part.name.lower().endswith(TABLE_SUFFIXES)]
        for part in listed:
            is_other_metadata = tables and posixpath.basename(part.name).startswith("metadata.")
            if not part.name.lower().endswith(TABLE_SUFFIXES) and not is_other_metadata:
                raise ConfigError(
                    f"files: {self._tables.url(part)} is not a table; "
                    f"save it as one of {', '.join(TABLE_SUFFIXES)}"
                )
        return {part: self._tables.split_of(part) for part in tables}

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        if self.root and not is_remote(self.root):
            require_folder(self.root)
        return list(map(self._tables.with_digest, self._tables.chosen(self.parts_by_split())))

    def missing_parts(self, parts: Sequence[Part]) -> list[str]:
        return missing_files(self._tables, parts)

    def is_spot_checked(self) -> bool:
        return True

    # Scanning

    def chunks(
        self, part: Part, needs: Needs, report: ScanReporter
    ) -> Iterator[tuple[TableLayout, list[tuple[int, Row]]]]:
        """Yield a table's rows and their numbers in chunks, each with the layout of the columns.

        Columns are renamed to the spelling that the config uses, so that `File Name` becomes `file_name`.
        """
        store, path = self._tables.locate(part)
        url = store.url(path)
        conditions = (parse_condition(text).path for text in self.where)
        configured = [*needs.asked(), *conditions, *self.path_columns]
        if self.portion_by:
            configured.append(self.portion_by)
        path_columns = set(map(folded, self.path_columns))

        def is_path_column(name: str) -> bool:
            return folded(name) in path_columns if path_columns else is_usual_path_column(name)

        def respelled_chunks(report: ScanReporter) -> Iterator[tuple[list[str], list[tuple[int, Row]]]]:
            with store.open(path) as file:
                table = TableFile(file, part.name, url, report, is_path_column)
                for chunk in table.chunks():
                    if names := spellings(list(table.columns), configured):
                        chunk = [(at, {names.get(key, key): row[key] for key in row}) for at, row in chunk]
                    yield [names.get(column, column) for column in table.columns], chunk

        layout_of = partial(
            TableLayout,
            url=url,
            path_columns=self.path_columns,
            txt=self.fields.get("txt"),
            texts=needs.texts,
        )

        def first_layout(columns: list[str], rows: list[Row]) -> tuple[TableLayout, list[Row]]:
            """Return the layout, and the rows that it was inferred from.

            If files are optional, the first chunk may name none, so later chunks are tried too.
            """
            try:
                return layout_of(columns, rows), rows
            except NoPathColumn:
                if not needs.optional:
                    raise
                for later_columns, later in islice(respelled_chunks(ignore_report), 1, None):
                    both = [*rows, *(row for _, row in later)]
                    with contextlib.suppress(NoPathColumn):
                        return layout_of(later_columns, both), both
                raise

        layout = None
        for columns, chunk in respelled_chunks(report):
            if layout is None:
                layout, first_rows = first_layout(columns, [row for _, row in chunk])
            elif len(layout.columns) < len(columns):  # In JSON, a column may first appear in a late row.
                layout = layout_of(columns, [*first_rows, *(row for _, row in chunk)])
            yield layout, chunk

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        for run in self.scan_runs(part, needs, report):
            yield from run.records

    def scan_runs(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Run]:
        root = self._root_of(part)
        file_sizes = FileSizes(root)
        finder = FileFinder(root, cache(partial(self._listed_paths, part, needs)))
        for layout, chunk in self.chunks(part, needs, report):
            converter = self._converter(part, layout, layout.fields(needs, self.fields), needs)
            run = converter.run(chunk, file_sizes, finder, report)
            records: Iterable[Found] = self._usable(run.records, part, needs, report)
            if needs.image_size:
                records = list(records)
                measure_images(root, needs, records)
                yield Run(records)
            else:
                yield Run(records, partial(self._all_usable, run, needs))

    def _listed_paths(self, part: Part, needs: Needs) -> set[str]:
        listed = set()
        for layout, chunk in self.chunks(part, needs, ignore_report):
            converter = self._converter(part, layout, layout.fields(needs, self.fields), needs)
            for _, row in chunk:
                with contextlib.suppress(BadRecord):
                    first_path, by_field = converter.paths(row)
                    listed |= {first_path, *by_field.values()}
        return listed

    def _converter(
        self, part: Part, layout: TableLayout, fields: Mapping[str, str], needs: Needs
    ) -> RowConverter:
        # Tables in several folders may list the same paths, so a name begins with its table's folder.
        folder = "" if self.root else posixpath.dirname(part.name)
        return RowConverter(layout, fields, needs, self._root_of(part).url(""), folder, part.name)

    @cached_property
    def _label_field(self) -> str:
        return self.fields.get("cls", "cls")

    def _takes_labels(self, needs: Needs) -> bool:
        # Without `classes`, a column that `fields` maps to `cls` is served as it is, even if it is text.
        return self._label_field in needs.asked() and bool(self.classes or "cls" not in self.fields)

    def _label_cell(self, locator: Mapping[str, Any]) -> Any:
        return locator["row"].get(locator["names"].get(self._label_field, self._label_field))

    def _all_usable(self, run: Run, needs: Needs) -> Alike | None:
        """Return the run's records with their labels, if `_usable` would keep and label all of them."""
        alike = run.alike()
        if alike is None:
            return None
        [(field, (_, sizes))] = alike.locator["files"].items()
        if needs.too_large(max(sizes.values), field):
            return None
        if self._takes_labels(needs) and (cells := self._label_cell(alike.locator)):
            if set(map(type, cells.values)) not in ({str}, {int}):
                return None
            labels = {cell: label_of_cell(str(cell).strip(), self._fixed_labels) for cell in {*cells.values}}
            if None in labels.values():
                return None
            alike.locator["label"] = Column(list(map(labels.get, cells.values)))
        return alike

    def _usable(
        self, records: Iterable[Found], part: Part, needs: Needs, report: ScanReporter
    ) -> Iterator[Found]:
        """Put each row's label into its locator. Leave out rows of other classes or without their files."""
        takes_labels = self._takes_labels(needs)
        labels: dict[str, int | None] = {}
        for found in records:
            locator = found.locator
            cell = self._label_cell(locator) if takes_labels else None
            if type(cell) in (str, int, float):
                text = str(cell)
                if text not in labels:
                    labels[text] = self._label(text.strip(), found, part)
                if labels[text] is None:
                    report(NOT_IN_CLASSES, found.name)
                    continue
                locator["label"] = labels[text]
            for field, (path, size) in locator["files"].items():
                is_small = size is not None and size <= MAX_CAPTION_BYTES
                if not is_small and (
                    reason := MISSING_FILE if size is None else needs.too_large(size, field)
                ):
                    report(reason, path)
                    break
            else:
                yield found

    def _label(self, name: str, found: Found, part: Part) -> int | None:
        label = label_of_cell(name, self._fixed_labels)
        if label is None and not self.classes:
            raise ConfigError(
                f"{self._tables.url(part)}: the label of {found.name} is {name!r:.60}, not a whole number; "
                "list the labels' names in `classes`, as `batchserver init` does"
            )
        return label

    def label_of(self, entry: IndexEntry) -> Any:
        return entry.locator.get("label")

    def class_labels(self, stored: Contents) -> dict[str, int]:
        return dict(self._fixed_labels) or self._numbered_classes(stored, key="label")

    # Reading

    def entry_files(self, entry: IndexEntry) -> list[EntryFile]:
        root = self._root_of(entry.part)
        return [(root, path, size) for _, (path, size) in sorted(entry.locator["files"].items())]

    def file_sizes(self, part: Part, names: Collection[str]) -> dict[str, int | None]:
        root = self._root_of(part)
        sizes = sizes_now(root, names)
        real_paths = FileFinder(root).find(name for name, size in sizes.items() if size is None)
        real_sizes = sizes_now(root, real_paths.values())
        return sizes | {name: real_sizes[path] for name, path in real_paths.items()}

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        """Select the entries of tables that `files` names, if those tables still list at least one of them.

        The part's name is not enough, because `train/rows.csv` and `val/rows.csv` are both named `rows.csv`.
        Requiring every entry would be too strict, because rows may have been deleted since the snapshot.
        """
        own_parts = list(filter(self._tables.is_named, dict.fromkeys(entry.part for entry in entries)))
        names = {loose_name(entry.name) for entry in entries}
        listed = (name for part in own_parts for name in self._listed_names(part, needs))
        is_listed = any(loose_name(name) in names for name in listed)
        for entry in entries:
            yield is_listed and entry.part in own_parts

    def _listed_names(self, part: Part, needs: Needs) -> Iterator[str]:
        """Yield the names of the records that the table lists now, as far as it can be read."""
        store, path = self._tables.locate(part)
        if store.stat(path) is None:
            return
        with contextlib.suppress(ConfigError):
            for layout, chunk in self.chunks(part, needs, ignore_report):
                converter = self._converter(part, layout, {}, Needs())
                for _, row in chunk:
                    with contextlib.suppress(BadRecord):
                        first_path, _ = converter.paths(row)
                        yield converter.name(row, first_path)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        roots = {part: self._root_of(part) for part in {entry.part for entry in entries}}
        readers = {root: FileReader(root) for root in roots.values()}
        records: list[Record | BadRecord] = []
        requests: list[FieldRequest] = []
        for position, entry in enumerate(entries):
            locator = entry.locator
            fields = {}
            for field in needs.wanted(fields_of(locator)):
                if field in locator["files"]:
                    requests.append((position, field, readers[roots[entry.part]], locator["files"][field]))
                elif field == self._label_field and "label" in locator:
                    fields[field] = cell_bytes(locator["label"])
                else:
                    fields[field] = cell_field(locator, field)
            records.append(Record(entry.name, fields, metadata_of(entry.name, locator, needs)))
        read_fields(records, requests, needs.ranged)
        return records
