"""Drafts the source for a table or a list that names files, or for JSON lines of tokens."""

import contextlib
import posixpath
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from batchserver.cli.init.draft import Draft
from batchserver.cli.init.folders import (
    all_files,
    in_natural_order,
)
from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs, ignore_report
from batchserver.formats.tables.lists import is_latent
from batchserver.formats.tables.rows import TABLE_SUFFIXES, Row
from batchserver.sources.base import Found, Source
from batchserver.sources.columns import Kind
from batchserver.sources.families import scan_start
from batchserver.sources.files.sidecars import VIDEO_EXTENSIONS
from batchserver.sources.folders.stems import split_extension
from batchserver.sources.folders.trees import open_tree
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.jsonl import JsonLines
from batchserver.sources.tables.layout import BY_EXTENSION, NUMBER, TableLayout
from batchserver.sources.tables.table import Table
from batchserver.storage import open_store

_RECORDS_LOOKED_AT = 200


def recognise_listing_file(location: str, neighbours: list[str] | None) -> Draft:
    """Draft a source for a table or a list. `neighbours` are the files in its folder, if already listed."""
    if location.lower().endswith((".jsonl", ".ndjson")):
        lines = _first_records(JsonLines.parse({"path": location}, "source"), Needs())
        if lines and all(key in lines[0].metadata["json"] for key in ("class_id", "tokens")):
            return Draft(
                "JSON lines of tokens",
                {"type": "jsonl", "path": location},
                preset="pretokenized",
                tables=[location],
            )
    try:
        return recognise_table(location, neighbours)
    except ConfigError:
        with contextlib.suppress(ConfigError):
            return _datalist(location, neighbours)
        raise


def _datalist(location: str, neighbours: list[str] | None) -> Draft:
    keys = {"root": posixpath.dirname(location), "list_file": location}
    records = _first_records(DataList.parse(keys, "source"), Needs())
    keys["root"] = _root_of([record.name.replace("\\", "/") for record in records], location, neighbours)
    draft = Draft("a list of paths and labels", {"type": "datalist", **keys}, tables=[location])
    if is_latent(records[0].name):
        draft.preset = "class_conditional"
    else:
        draft.kinds = {kind.value: kind for kind in _kinds_of_paths(record.name for record in records)}
        draft.default_fields = {field: field for field in (*draft.kinds, "cls")}
    return draft


def _kinds_of_paths(paths: Iterable[Any]) -> set[Kind]:
    return {Kind.VIDEO if str(path).lower().endswith(VIDEO_EXTENSIONS) else Kind.IMAGE for path in paths}


def recognise_table(files: str, neighbours: list[str] | None) -> Draft:
    draft = Draft("a table of paths", {"type": "table", "files": files})
    source = Table.parse({"files": files}, "source")
    listed = source.parts_by_split()
    splits = sorted({split for split in listed.values() if split})
    if len(splits) > 1:
        draft.source["split"] = draft.choose_split(splits)
    parts = [part for part, split in listed.items() if draft.source.get("split") in (None, split)]
    first_chunk = next(source.chunks(parts[0], Needs(), ignore_report), None)
    if first_chunk is None:
        raise ConfigError(f"{files} has no rows")
    layout, rows = first_chunk
    draft.columns = layout.columns
    draft.naming_columns = layout.path_columns[:1]
    draft.tables = (
        [files] if files.lower().endswith(TABLE_SUFFIXES) else [f"{files}/{part.name}" for part in parts]
    )
    _take_columns(draft, layout, [row for _, row in rows])

    if len(listed) == 1:
        cells = [row.get(layout.path_columns[0]) for _, row in rows[:_RECORDS_LOOKED_AT]]
        paths = [str(cell[0] if isinstance(cell, list) else cell) for cell in cells if cell]
        root = _root_of([path.strip().replace("\\", "/") for path in paths], files, neighbours)
        if root != posixpath.dirname(files):
            draft.source["root"] = root
    if column := draft.default_fields.get("cls"):
        chunks = (chunk for part in parts for _, chunk in source.chunks(part, Needs(), ignore_report))
        take_labels(draft, (row[column] for chunk in chunks for _, row in chunk if column in row))
    return draft


def _take_columns(draft: Draft, layout: TableLayout, rows: list[Row]) -> None:
    for field, column in layout.fields(Needs()).items():
        if column == BY_EXTENSION:
            main = str(layout.main_column)
            if Kind(field) in _kinds_of_paths(row[main] for row in rows if row.get(main)):
                draft.default_fields[field] = main
        elif column in layout.file_fields:
            # A file has several field names, and the first of them is the name of its column.
            place = layout.file_fields[column]
            draft.default_fields[field] = next(
                name for name, other in layout.file_fields.items() if other == place
            )
        else:
            draft.default_fields[field] = column
    draft.kinds = {name: kind for name, kind in layout.kinds.items() if draft.default_fields[name] == name}


def take_labels(draft: Draft, labels: Iterator[Any]) -> None:
    """If the labels are names and not numbers, read all of them, since `classes` must list every name."""
    first = list(islice(labels, _RECORDS_LOOKED_AT))
    if all(not isinstance(label, str) or NUMBER.fullmatch(label.strip()) for label in first):
        return
    names = {str(label).strip() for some in (first, labels) for label in some}
    draft.source["classes"] = in_natural_order(names)
    draft.notes.append("A label is the index of its name in `classes`.")


def _root_of(paths: list[str], listing_file: str, neighbours: list[str] | None) -> str:
    """Find the folder that the listed paths are relative to."""
    folder = posixpath.dirname(listing_file)
    paths = [posixpath.normpath(path) for path in paths if len(path) < 256 and "\0" not in path]
    for root in (folder, posixpath.dirname(folder)):
        if any(map(open_store(root).stat, paths)):
            return root
    if neighbours is None:
        neighbours = [f"{folder}/{name}" for name in all_files(open_tree(folder, "PATH", {}))]
    for path in paths[:10]:
        roots = [name.removesuffix(f"/{path}") for name in neighbours if name.endswith(f"/{path}")]
        if roots:
            # Several splits may have the same file names, so prefer the folder that the table is named after.
            stem = split_extension(posixpath.basename(listing_file))[0]
            return min(roots, key=lambda root: (posixpath.basename(root) not in stem, root))
    example = f", such as {paths[0]!r:.80}," if paths else ""
    raise ConfigError(f"the files that {listing_file} names{example} are not in its folder or below it")


def _first_records(source: Source, needs: Needs) -> list[Found]:
    [part, *_] = source.parts({})
    return list(islice(scan_start(source, part, needs), _RECORDS_LOOKED_AT))
