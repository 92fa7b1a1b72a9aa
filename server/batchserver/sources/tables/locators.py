"""What the index keeps of a table's row, and the fields that come from it.

A locator enters fingerprints, so it is frozen. It has:

- `row`: the cells, with `typed` for the columns of a delimited file that hold numbers, and `arrays` apart;
- `files`: the path and size of each file that the pipeline reads, by field;
- `names`: the column behind a field that has another name, and `label` if that is not the cell's own text.
"""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs
from batchserver.core.text import MAX_CAPTION_BYTES
from batchserver.formats.junk import JUNK, is_junk
from batchserver.formats.tables.rows import Row
from batchserver.sources.base import Found
from batchserver.sources.columns import JSON_FIELD, TEXT_TOO_LARGE, cell_bytes, row_json, stated_size
from batchserver.sources.files.sidecars import VIDEO_EXTENSIONS
from batchserver.sources.tables.layout import BY_EXTENSION, URL, TableLayout, typed_value, urls_refused

MAX_PATH_CHARS = 4096
# Pandas writes the labels of a column with a gap as 3.0, while 3.000 may be in thousands.
WHOLE_NUMBER = re.compile(r"\s*([-+]?[0-9]{1,18})(\.0{1,2})?\s*")
_MAX_NAME_BYTES = 255
_SURELY_SHORT_CHARS = _MAX_NAME_BYTES // 4
_SURELY_SHORT_TEXT = MAX_CAPTION_BYTES // 4

Paths = tuple[str, dict[str, str]]
"""The path that names a row (empty if it has none), and by field each path that the pipeline reads."""


class _FileField(NamedTuple):
    name: str
    column: str
    place: int
    """In the cell, if that is a list."""
    by_extension: bool


class Locating:
    """Turns rows of one layout into records, in two steps, between which their files are looked for.

    The paths of thousands of rows wait for that. They are plain text, which the garbage collector passes
    over; whole records would have it run all the time.
    """

    def __init__(
        self, layout: TableLayout, fields: Mapping[str, str], needs: Needs, root: str, folder: str, table: str
    ) -> None:
        """Paths start from the URL `root`. Names begin with `folder`, or without a path with `table`."""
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
                path_column, place = layout.file_fields[column]
                files.append(_FileField(field, path_column, place or 0, by_extension=False))
            elif field != column:
                self._names[field] = column
        self._files = [file for file in files if file.name in asked]
        file_names = {file.name for file in files}
        others = [*(field for field in fields if field not in file_names), JSON_FIELD]
        self._needs_a_file = needs.missing(others) is not None
        self._asked_arrays = layout.arrays & asked

    def paths(self, row: Row) -> Paths:
        """Tidies the row. Raises `BadRecord` with the reason to leave it out."""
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
        for field, column, place, by_extension in self._files:
            is_first = column == first_column and place == 0
            path = first_path if is_first else self._path(row, column, place)
            if not path:
                continue
            if not by_extension or path.lower().endswith(VIDEO_EXTENSIONS) == (field == "video"):
                by_field[field] = path
        return first_path, by_field

    def name(self, row: Row, first_path: str) -> str:
        if not first_path:
            # Unlike its number, a row's content keeps it in one `portion` when other rows are deleted.
            return f"{self._table}#{digest_of(row_json(dict(sorted(row.items()))).decode())[:16]}"
        return posixpath.join(self._folder, first_path) if self._folder else first_path

    def found(self, row: Row, paths: Paths, sizes: Mapping[str, int | None]) -> Found:
        layout = self._layout
        first_path, by_field = paths
        name = self.name(row, first_path)
        files = {field: [path, sizes[path]] for field, path in by_field.items()}
        locator: dict[str, Any] = {"row": row, "files": files, "names": self._names, "typed": layout.typed}
        if layout.arrays:
            locator["row"] = {column: cell for column, cell in row.items() if column not in layout.arrays}
            locator["arrays"] = {column: row[column] for column in self._asked_arrays if column in row}
        fields = [field for field in fields_of(locator) if field in files or field not in layout.file_fields]
        metadata = metadata_of(name, locator, self._needs)
        if self._sized_fields and self._sized_path(by_field) == first_path:
            metadata |= _stated_size(row) or {}
        return Found(name, fields, locator, metadata)

    def _sized_path(self, by_field: Mapping[str, str]) -> str | None:
        return next((by_field[field] for field in self._sized_fields if field in by_field), None)

    def _path(self, row: Row, column: str, place: int) -> str | None:
        """In one spelling, and relative to the root unless it is absolute."""
        value = row.get(column)
        items = value if isinstance(value, list) else [value]
        value = items[place] if place < len(items) else None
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


def fields_of(locator: Mapping[str, Any]) -> list[str]:
    row = locator["row"]
    renamed = [field for field, column in locator["names"].items() if column in row]
    return [*locator["files"], *renamed, *row, *locator.get("arrays", ()), JSON_FIELD]


def cell_field(locator: Mapping[str, Any], field: str) -> bytes:
    """A field that is no file."""
    column = locator["names"].get(field, field)
    for cells in (locator["row"], locator.get("arrays", {})):
        if column in cells:
            return cell_bytes(cells[column])
    return row_json(_typed_row(locator))


def metadata_of(name: str, locator: Mapping[str, Any], needs: Needs) -> dict[str, Any]:
    return {"key": name, "json": _typed_row(locator)} if needs.json else {"key": name}


def _typed_row(locator: Mapping[str, Any]) -> Row:
    """Sorted, so that it does not depend on the order of the columns."""
    row = dict(sorted(locator["row"].items()))
    return row | {column: typed_value(row[column]) for column in locator["typed"] if column in row}
