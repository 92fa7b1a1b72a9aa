"""Turns a table's row into a record's name and locator, and a locator back into fields.

A record is named by the row's first path. A locator enters the fingerprint, so its form is frozen:

- `row` has the cells by column.
- `files` has the path and size of each file that the pipeline reads, by field.
- `names` has the column behind each field whose name differs from that of its column.
- `typed` lists the columns of a CSV or TSV file that are numbers or booleans in the `json` field.
- `arrays`, if the table has columns of long lists, has the cells of those that the pipeline reads. Such
  columns are left out of `row`.
- `label`, if present, is the row's integer label.
"""

import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from operator import itemgetter, length_hint
from typing import Any, NamedTuple

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord
from batchserver.core.json_columns import Column
from batchserver.core.records import Needs, ScanReporter
from batchserver.core.text import MAX_CAPTION_BYTES
from batchserver.formats.junk import JUNK, is_junk
from batchserver.formats.tables.rows import Row
from batchserver.sources.base import Found
from batchserver.sources.columns import JSON_FIELD, TEXT_TOO_LARGE, cell_bytes, row_json, stated_size
from batchserver.sources.families import Alike, Run
from batchserver.sources.files.sidecars import VIDEO_EXTENSIONS, count_endings
from batchserver.sources.tables.layout import BY_EXTENSION, URL, TableLayout, typed_value, urls_refused
from batchserver.sources.tables.names import FileFinder
from batchserver.sources.tables.sizes import FileSizes

MAX_PATH_CHARS = 4096
# Pandas writes 3 as 3.0 if the column has empty cells. 3.000 is not accepted, since it may mean 3000.
WHOLE_NUMBER = re.compile(r"\s*([-+]?[0-9]{1,18})(\.0{1,2})?\s*")
_MAX_NAME_BYTES = 255
# A character takes at most four bytes, so text up to these lengths need not be encoded to check its size.
_SURELY_SHORT_CHARS = _MAX_NAME_BYTES // 4
_SURELY_SHORT_TEXT = MAX_CAPTION_BYTES // 4
_NOT_NORMAL = ("//", "/./", "/../", "\\", "\0")

Paths = tuple[str, dict[str, str]]
"""The path that names a row, which is empty if it has none, and the path of each field that is read."""


class _FileField(NamedTuple):
    name: str
    column: str
    position: int
    """The path's index in the cell, if the cell is a list."""
    by_extension: bool
    """Whether a row has this field only if its file is of the right kind, image or video."""


class RowConverter:
    """Turns rows that have the same layout into records."""

    def __init__(
        self, layout: TableLayout, fields: Mapping[str, str], needs: Needs, root: str, folder: str, table: str
    ) -> None:
        """`fields` comes from `TableLayout.fields`, and `root` is the URL that paths are relative to.

        A record's name begins with `folder`, or with `table`, the table's name, if its row has no path.
        """
        self._layout = layout
        self._needs = needs
        self._root = f"{root.rstrip('/')}/"
        self._folder = folder
        self._table = table
        self._sized_fields = needs.sized_fields() if needs.image_size else ()
        asked = {*needs.asked(), *self._sized_fields}
        files = []
        self._names = {}
        for field, column in fields.items():
            if column == BY_EXTENSION:
                files.append(_FileField(field, str(layout.main_column), 0, by_extension=True))
            elif column in layout.file_fields:
                path_column, position = layout.file_fields[column]
                files.append(_FileField(field, path_column, position or 0, by_extension=False))
            elif field != column:
                self._names[field] = column
        self._files = [file for file in files if file.name in asked]
        file_names = {file.name for file in files}
        others = [*(field for field in fields if field not in file_names), JSON_FIELD]
        self._needs_a_file = needs.missing(others) is not None
        self._asked_arrays = layout.arrays & asked
        self._fields_by_cells: dict[tuple[str | None, ...], tuple[str, ...]] = {}

    def run(
        self,
        chunk: Sequence[tuple[int, Row]],
        file_sizes: FileSizes,
        finder: FileFinder,
        report: ScanReporter,
    ) -> Run:
        """Return a record for each valid row. A missing file has the size None in the record's locator."""
        # The files of the whole chunk are looked up at once. Until then, only their paths are kept.
        paths: dict[int, Paths] = {}
        rows = [row for _, row in chunk]
        if plain := self._plain_paths(rows):
            sizes = file_sizes.of(dict.fromkeys(plain))
            field = self._files[0].name
            plain_paths = ((path, {field: path}) for path in plain)
            if None not in sizes.values():
                records = map(self._record, rows, plain_paths, repeat(sizes))
                return Run(records, partial(self._alike, rows, plain, sizes))
            paths = dict(zip((number for number, _ in chunk), plain_paths, strict=True))
        else:
            for number, row in chunk:
                try:
                    paths[number] = self.paths(row)
                except BadRecord as bad:
                    report(str(bad), f"{self._table}:{number}")
            sizes = file_sizes.of({path for _, by_field in paths.values() for path in by_field.values()})
        absent = [path for path, size in sizes.items() if size is None]
        if any(file.by_extension for file in self._files):
            # Only the file can show whether a path without an extension is an image or a video.
            absent += [first for first, files in paths.values() if not files and "." not in first[-5:]]
        if real_paths := finder.find(filter(None, absent)):
            paths = {number: self.paths(row, real_paths) for number, row in chunk if number in paths}
            sizes |= file_sizes.of(
                {path for _, files in paths.values() for path in files.values()} - {*sizes}
            )
        return Run(self._record(row, paths[number], sizes) for number, row in chunk if number in paths)

    def _plain_paths(self, rows: Sequence[Row]) -> list[str]:
        """Return the path of each row if all rows are of the usual kind, and otherwise nothing.

        Each such row names one file, by a path in normal form. A few searches of the whole chunk show that.
        """
        layout = self._layout
        if len(layout.path_columns) != 1 or len(self._files) != 1 or layout.formatted:
            return []
        [(field, column, position, by_extension)] = self._files
        cells: list[Any] = [row.get(column) for row in rows]
        if position or set(map(type, cells)) != {str} or max(map(len, cells)) > _MAX_NAME_BYTES:
            return []
        text = f"/{'/'.join(cells)}/"
        is_plain = text.isascii() or max(map(len, cells)) <= _SURELY_SHORT_CHARS
        if not is_plain or any(piece in text for piece in _NOT_NORMAL) or is_junk(text):
            return []
        if cells != list(map(str.strip, cells)):
            return []
        # A string's hint is its length, and a number's is 0.
        if max(map(length_hint, chain.from_iterable(map(dict.values, rows)))) > _SURELY_SHORT_TEXT:
            return []
        if by_extension and count_endings(cells, VIDEO_EXTENSIONS) != (len(cells) if field == "video" else 0):
            return []
        return cells

    def _alike(self, rows: Sequence[Row], paths: list[str], sizes: Mapping[str, int | None]) -> Alike | None:
        """Return the records of rows that have `_plain_paths`, if all have cells in the same columns."""
        if self._sized_fields or self._needs.json or len(set(map(len, rows))) > 1:
            return None
        try:
            cells = {column: Column(list(map(itemgetter(column), rows))) for column in rows[0]}
        except KeyError:
            return None
        [(field, column, _, _)] = self._files
        locator, fields = self._locator(cells, {field: [cells[column], Column([sizes[at] for at in paths])]})
        names = Column(list(map(self.name, rows, paths))) if self._folder else cells[column]
        return Alike(names, fields, locator)

    def paths(self, row: Row, real_paths: Mapping[str, str] = {}) -> Paths:
        """Tidy the row in place and return its paths. Raises `BadRecord` with a reason to leave it out.

        `real_paths` has the files that the table spells in another way.
        """
        for column, cell in row.items():
            is_long = type(cell) is str and len(cell) > _SURELY_SHORT_TEXT and column != JSON_FIELD
            if is_long and len(cell_bytes(cell)) > MAX_CAPTION_BYTES:
                raise BadRecord(TEXT_TOO_LARGE)
        self._layout.tidy(row)
        for first_column in self._layout.path_columns:
            if first_path := self._path(row, first_column, 0):
                break
        else:
            if self._needs_a_file:
                raise BadRecord("it names no file")
            for column in self._layout.path_columns:
                row.pop(column, None)  # It may hold an empty list.
            return "", {}
        if is_junk(first_path):
            raise BadRecord(JUNK)

        by_field = {}
        for field, column, position, by_extension in self._files:
            is_first = column == first_column and position == 0
            path = first_path if is_first else self._path(row, column, position)
            if not path:
                continue
            path = real_paths.get(path, path)
            if not by_extension or path.lower().endswith(VIDEO_EXTENSIONS) == (field == "video"):
                by_field[field] = path
        return real_paths.get(first_path, first_path), by_field

    def name(self, row: Row, first_path: str) -> str:
        if not first_path:
            # Name the row by its content and not its number, so that deleting other rows does not move it
            # to another `portion`.
            return f"{self._table}#{digest_of(row_json(dict(sorted(row.items()))).decode())[:16]}"
        return posixpath.join(self._folder, first_path) if self._folder else first_path

    def _record(self, row: Row, paths: Paths, sizes: Mapping[str, int | None]) -> Found:
        first_path, by_field = paths
        name = self.name(row, first_path) if self._folder or not first_path else first_path
        files = {}
        for field, path in by_field.items():
            files[field] = [path, sizes[path]]
        locator, fields = self._locator(row, files)
        metadata = metadata_of(name, locator, self._needs)
        if self._sized_fields and self._sized_path(by_field) == first_path:
            metadata |= _stated_size(row) or {}
        return Found(name, fields, locator, metadata)

    def _locator(self, row: Row, files: dict[str, list[Any]]) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Return a record's locator and its fields."""
        layout = self._layout
        locator: dict[str, Any] = {"row": row, "files": files, "names": self._names, "typed": layout.typed}
        if layout.arrays:
            locator["row"] = {column: cell for column, cell in row.items() if column not in layout.arrays}
            locator["arrays"] = {column: row[column] for column in self._asked_arrays if column in row}
        present = (*row, None, *files)
        fields = self._fields_by_cells.get(present)
        if fields is None:
            fields = self._fields_by_cells[present] = tuple(
                field for field in fields_of(locator) if field in files or field not in layout.file_fields
            )
        return locator, fields

    def _sized_path(self, by_field: Mapping[str, str]) -> str | None:
        return next((by_field[field] for field in self._sized_fields if field in by_field), None)

    def _path(self, row: Row, column: str, position: int) -> str | None:
        """Return a cell's path in normal form. It is relative to the root, unless it is absolute."""
        value = row.get(column)
        if isinstance(value, list):
            value = value[position] if position < len(value) else None
        elif position:
            return None
        if value is None or not (path := str(value).strip()):
            return None
        if "://" in path and URL.match(path):
            if not path.startswith(self._root):
                if path.startswith(("http://", "https://")):
                    raise BadRecord(urls_refused(column))
                raise BadRecord("its file is a URL outside `root`")
            path = path.removeprefix(self._root)
        if "\0" in path or (len(path) > _SURELY_SHORT_CHARS and _is_too_long(path)):
            raise BadRecord(f"its {column:.60} is no file's name")
        return posixpath.normpath(path.replace("\\", "/"))


def _is_too_long(path: str) -> bool:
    names = path.encode(errors="replace").split(b"/")
    return len(path) > MAX_PATH_CHARS or max(map(len, names)) > _MAX_NAME_BYTES


def _stated_size(row: Row) -> dict[str, Any] | None:
    sides = {side: WHOLE_NUMBER.fullmatch(str(row.get(side))) for side in ("width", "height")}
    return stated_size({side: int(number[1]) for side, number in sides.items() if number})


def label_of_cell(text: str, classes: Mapping[str, int]) -> int | None:
    """Return the label of the class that a cell names or, if there are no `classes`, its whole number."""
    number = WHOLE_NUMBER.fullmatch(text)
    if classes:
        return classes.get(number[1] if number and text not in classes else text)
    return int(number[1]) if number else None


def fields_of(locator: Mapping[str, Any]) -> list[str]:
    row = locator["row"]
    renamed = [field for field, column in locator["names"].items() if column in row]
    return [*locator["files"], *renamed, *row, *locator.get("arrays", ()), JSON_FIELD]


def cell_field(locator: Mapping[str, Any], field: str) -> bytes:
    """Return a field that the locator holds itself: a cell, or else the whole row as `json`."""
    column = locator["names"].get(field, field)
    for cells in (locator["row"], locator.get("arrays", {})):
        if column in cells:
            return cell_bytes(cells[column])
    return row_json(_typed_row(locator))


def metadata_of(name: str, locator: Mapping[str, Any], needs: Needs) -> dict[str, Any]:
    return {"key": name, "json": _typed_row(locator)} if needs.json else {"key": name}


def _typed_row(locator: Mapping[str, Any]) -> Row:
    """Return the row for the `json` field. It is sorted, so that the order of the columns has no effect."""
    row = dict(sorted(locator["row"].items()))
    return row | {column: typed_value(row[column]) for column in locator["typed"] if column in row}
