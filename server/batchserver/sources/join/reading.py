"""Finds the files of a join, and reads their rows in one form whatever the format."""

import io
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import BinaryIO, NamedTuple

import xxhash

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import ignore_report
from batchserver.core.runtime.activity import note_activity
from batchserver.core.text import text_lines
from batchserver.formats.tables.rows import (
    ABOVE_THE_HEADER,
    DELIMITED_SUFFIXES,
    TABLE_SUFFIXES,
    Row,
    TableFile,
)
from batchserver.sources.columns import listed_columns
from batchserver.sources.files.completeness import missing_files
from batchserver.sources.files.file_set import split_locations
from batchserver.sources.files.patterns import split_pattern
from batchserver.sources.files.splits import SplitFiles
from batchserver.sources.folders.trees import open_tree
from batchserver.sources.folders.trees.base import EVERY_BRANCH
from batchserver.sources.join_keys import Join
from batchserver.sources.tables.layout import CAPTION_COLUMNS, CellTypes, folded, typed_value
from batchserver.sources.tables.names import plain_path
from batchserver.storage.named_files import full_name

_HASHED_AT_ONCE = 1 << 20
_ROUNDED_ID = re.compile(r"[1-9](?:[.,][0-9]+)?E\+[0-9]+")


class _File(NamedTuple):
    name: str
    """Relative to the pattern's folder."""
    url: str
    version: str
    """A digest of the content, or the ETag in object storage."""
    open: Callable[[], BinaryIO]


class JoinFiles:
    """The files of one join, as they are now."""

    def __init__(self, join: Join, options: Mapping[str, str]) -> None:
        self._join = join
        self._files = [
            file
            for written in join.locations
            for location in split_locations(written)
            for file in _in_zip(location, options) or _matching(location, options)
        ]
        self.version = digest_of([(_own_folder(file), file.version) for file in self._files])
        """It changes whenever the rows may have, and is the same for a copy of local files."""
        self.has_delimited_files = any(file.url.lower().endswith(DELIMITED_SUFFIXES) for file in self._files)
        self.columns: set[str] = set()
        """The joined columns that `rows` has seen, including those whose cells are all empty."""

    def rows(self, texts: Sequence[str] = ()) -> Iterator[tuple[str, Row]]:
        """Yield each row's key and other cells. A CSV's numbers are parsed, but not captions or `texts`."""
        if isinstance(self._join.files, dict):
            yield from self._parallel_rows(list(self._join.files))
            return
        unseen = {folded(name): name for name in self._join.columns}
        columns: dict[str, None] = {}
        for file in self._files:
            with file.open() as opened:
                table = TableFile(opened, file.name, file.url, _refuse_row, self._is_key, is_joined=True)
                yield from self._table_rows(table, file, {*CAPTION_COLUMNS, *map(folded, texts)})
            columns |= table.columns
        if absent := unseen.keys() - set(map(folded, columns)):
            raise ConfigError(
                f"columns: there is no column {unseen[min(absent)]!r:.60}; "
                f"the columns are {listed_columns(list(columns))}"
            )

    def _is_key(self, column: str) -> bool:
        return folded(column) == folded(self._join.key_column)

    def _key_column(self, columns: Mapping[str, None], fallback: str | None, url: str) -> str:
        wanted = self._join.key_column
        column = wanted if wanted in columns else next(filter(self._is_key, columns), fallback)
        if column is None:
            raise ConfigError(
                f"by: {url} has no column {wanted!r:.60}; its columns are {listed_columns(list(columns))}"
            )
        return column

    def _table_rows(self, table: TableFile, file: _File, texts: set[str]) -> Iterator[tuple[str, Row]]:
        chosen = set(map(folded, self._join.columns))
        folder = "" if self._join.key_field else _own_folder(file)
        types = None
        for chunk in table.chunks():
            note_activity()
            key_column = self._key_column(table.columns, table.index_column, file.url)
            columns = sorted(name for name in table.columns if not chosen or folded(name) in chosen)
            if types is None:
                untyped = [name for name in table.columns if folded(name) in texts]
                types = CellTypes(list(table.columns), [row for _, row in chunk], file.url, untyped)
                if table.separator == ";":
                    types.refuse_thousands([name for name in columns if name != key_column])
            self.columns.update(name for name in columns if name != key_column)
            typed = [name for name in types.typed if name in columns and name != key_column]
            for number, row in chunk:
                key = row.pop(key_column, "")
                if type(key) in (list, dict):
                    raise ConfigError(f"by: in {file.url}:{number}, {key_column!r:.60} is not a single value")
                if type(key) is str and "E+" in key and _ROUNDED_ID.fullmatch(key.strip()):
                    raise ConfigError(
                        f"by: in {file.url}:{number}, a spreadsheet has rounded the id to {key!r}; "
                        f"import {key_column!r:.60} into it as text, and save the table again"
                    )
                types.tidy(row)
                cells = {name: row[name] for name in columns if name in row}
                for name in typed:
                    if name in cells:
                        cells[name] = typed_value(cells[name])
                # No record can have a row without a key, such as a spreadsheet's row of totals.
                if key := key_text(key):
                    yield plain_path(f"{folder}/{key}") if folder else key, cells

    def _parallel_rows(self, columns: list[str]) -> Iterator[tuple[str, Row]]:
        if len(self._files) != len(columns):
            raise ConfigError("files: give each column exactly one file")
        lists = {}
        for column, file in zip(columns, self._files, strict=True):
            with file.open() as opened:
                lists[column] = [line.strip() for line in text_lines(opened.read(), file.url)]
        keys = lists.pop(self._key_column(dict.fromkeys(columns), None, "`files`"))
        self.columns.update(lists)
        while keys and not keys[-1]:
            keys.pop()
        for column, lines in lists.items():
            # Blank lines at the end are empty values, apart from what follows the last line break.
            if any(lines[len(keys) :]) or len(lines) - (lines[-1:] == [""]) < len(keys):
                raise ConfigError(
                    f"files: {self._files[columns.index(column)].url} does not have one line for each of the "
                    f"{len(keys):,} lines of the list in `by`; correct the lists"
                )
        for number, (key, *values) in enumerate(zip_longest(keys, *lists.values()), 1):
            cells = {column: value for column, value in sorted(zip(lists, values, strict=True)) if value}
            if key:
                yield key_text(key), cells
            elif cells:
                raise ConfigError(f"files: line {number} of the list in `by` is blank; correct the lists")


def key_text(value: object) -> str:
    """Return a row's key, or the value of a record's field, as text."""
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", "backslashreplace")
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return plain_path(str(value))


def _refuse_row(reason: str, name: str) -> None:
    """A skipped row would go unnoticed if `on_missing` or `on_duplicate` is set."""
    if reason != ABOVE_THE_HEADER:
        raise ConfigError(f"files: {name} cannot be read, because {reason}; correct it")


def _own_folder(file: _File) -> str:
    """The paths in a Hugging Face `metadata.*` file are relative to that file's folder."""
    folder, name = posixpath.split(file.name)
    return folder if name.startswith("metadata.") else ""


def _matching(location: str, options: Mapping[str, str]) -> Iterator[_File]:
    # A folder means its Parquet files, which is how Spark and pyarrow write a table.
    suffix = posixpath.splitext(location)[1].lower()
    tables = SplitFiles([location], options, suffix if suffix in TABLE_SUFFIXES else ".parquet", None)
    parts = tables.parts()
    is_pattern = split_pattern(tables.locations()[0]).rest != parts[0].name
    if is_pattern and (gaps := missing_files(tables, parts)):
        raise ConfigError(f"files: {gaps[0]} is missing from a numbered set; fetch it, or list the others")
    for part in parts:
        store, path = tables.locate(part)
        version = f"{part.size} {part.stamp}"
        if store.local_path(path):
            # An edit may keep a file's size and time, and a copy changes the time.
            digest = xxhash.xxh3_128()
            with store.open(path) as file:
                while piece := file.read(_HASHED_AT_ONCE):
                    note_activity()
                    digest.update(piece)
            version = digest.hexdigest()
        yield _File(part.name, store.url(path), version, partial(store.open, path))


def _in_zip(location: str, options: Mapping[str, str]) -> list[_File]:
    """Return the table that a location such as `images.zip/metadata.jsonl` names, if it is in a zip."""
    if ".zip/" not in location.lower():
        return []
    url = full_name(location)
    folder, name = posixpath.split(url)
    tree = open_tree(folder, "files", options)
    if EVERY_BRANCH not in tree.survey({}):
        return []  # It is a folder whose name ends in .zip.
    member = tree.files(EVERY_BRANCH, ignore_report).get(name)
    if member is None:
        raise ConfigError(f"files: {url} does not exist or is too large; correct the path, or unpack it")

    def open_member() -> BinaryIO:
        [data] = tree.read([member])
        if isinstance(data, BadRecord):
            raise ConfigError(f"files: {url} cannot be read, because {data}; fetch the zip again")
        return io.BytesIO(data)

    return [_File(name, url, digest_of(list(member)), open_member)]
