"""Recognises how a dataset is stored, and drafts its source.

A folder often holds several candidates, such as images and a table that lists them. They are tried in this
order: Hugging Face's metadata files, tar shards, Parquet or Arrow files, other tables and lists, loose files
(see `folders`), and a single zip. A table comes before the files that it lists, because it says more.
"""

import contextlib
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from batchserver.cli.init.choosing import LABEL
from batchserver.cli.init.draft import Draft
from batchserver.cli.init.folders import in_natural_order, kinds_of_fields, recognise_folder
from batchserver.core.errors import ConfigError
from batchserver.core.records import IMAGE_FIELDS, VIDEO_FIELDS, Needs, ignore_report
from batchserver.formats.tables.lists import is_latent
from batchserver.formats.tables.rows import TABLE_SUFFIXES, Row
from batchserver.sources.base import Found, Source
from batchserver.sources.columnar import source as columnar
from batchserver.sources.columns import Kind, column_fields, listed_columns
from batchserver.sources.families import scan_start
from batchserver.sources.files.reader import FileRef
from batchserver.sources.files.sidecars import VIDEO_EXTENSIONS, holds_a_sample, is_readme, likely_plugin
from batchserver.sources.files.splits import split_of
from batchserver.sources.folders.label_files import EDM_LABELS
from batchserver.sources.folders.stems import split_extension
from batchserver.sources.folders.trees import open_tree
from batchserver.sources.folders.trees.base import EVERY_BRANCH, Tree
from batchserver.sources.folders.trees.zip import ZipTree
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.jsonl import JsonLines
from batchserver.sources.tables.layout import BY_EXTENSION, NUMBER, TableLayout
from batchserver.sources.tables.table import Table
from batchserver.sources.webdataset.source import WebDataset
from batchserver.storage import is_remote, open_store
from batchserver.storage.named_files import full_name, open_folder_of

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_RECORDS_LOOKED_AT = 200
_TABLES_TRIED = 20


def recognise(path: str) -> Draft:
    """Draft a source for a folder, a file or a URL. Raises `ConfigError` if no layout matches."""
    location = full_name(path)
    store, name = open_folder_of(location, None)
    if not location.lower().endswith(".zip") and store.stat(name):
        return _recognise_file(location)
    if not is_remote(location) and ".zip" not in location.lower() and not os.path.isdir(location):
        raise ConfigError(f"there is no file or folder {location}; correct the path, or mount it")
    tree = open_tree(location, "PATH", {})
    guess = tree.adopt_likely_encoding() if isinstance(tree, ZipTree) else None
    files = _all_files(tree)
    table_errors: list[ConfigError] = []
    draft = None if isinstance(tree, ZipTree) else _in_containers(location, files, table_errors)
    draft = draft or recognise_folder(location, tree, files)
    if draft:
        _note_missing_plugins(draft, files)
        if guess:
            draft.source["zip_encoding"], example = guess
            draft.notes.append(
                f"`zip_encoding` is a guess. Correct it unless the zip holds {example!r:.100}."
            )
        draft.notes += [f"A table was ignored: {error}." for error in table_errors[:1]]
        return draft
    zips = [name for name in files if name.lower().endswith(".zip")]
    if len(zips) == 1 and not isinstance(tree, ZipTree):
        return recognise(posixpath.join(location, zips[0]))
    if table_errors:
        raise table_errors[0]
    raise _nothing_recognised(location, sorted(files)[:3])


def _note_missing_plugins(draft: Draft, names: Iterable[str]) -> None:
    plugins = filter(None, dict.fromkeys(map(likely_plugin, names)))
    draft.notes += [f"{plugin.advice}." for plugin in plugins if not plugin.is_installed]


def _all_files(tree: Tree) -> dict[str, FileRef]:
    """List the tree without the size limit for records, which shards and videos may exceed."""
    return tree.files(EVERY_BRANCH, ignore_report, too_large=lambda name, size: None)


def _nothing_recognised(location: str, examples: list[str]) -> ConfigError:
    seen = f" Its files are such as {', '.join(examples):.200}." if examples else ""
    return ConfigError(
        f"recognised no data in {location}.{seen} Name a folder or one zip of images or videos, a table or "
        "list of their paths, Parquet or Arrow files, tar shards, or JSON lines of tokens"
    )


def _recognise_file(location: str) -> Draft:
    lowered = location.lower()
    draft = None
    if lowered.endswith((*_TAR_SUFFIXES, ".pkl")):
        draft = _shards(location, Draft("tar shards", {}))
    elif lowered.endswith((".parquet", ".arrow")):
        draft = _columnar(location)
    if draft is None and lowered.endswith(TABLE_SUFFIXES):
        draft = _listing_file(location, None)
    if draft is None:
        raise _nothing_recognised(location, [])
    return draft


def _in_containers(location: str, files: Collection[str], table_errors: list[ConfigError]) -> Draft | None:
    """Look for tables, lists, shards and columnar files. An unusable table adds to `table_errors`."""
    metadata = sorted(name for name in files if posixpath.basename(name) in _METADATA_FILES)
    has_samples = any(map(holds_a_sample, files))
    if metadata and has_samples:
        return _table(posixpath.join(location, metadata[0]) if len(metadata) == 1 else location, None)
    # img2dataset writes a Parquet file of URLs beside each shard, so shards come first.
    tars = sorted(name for name in files if name.lower().endswith(_TAR_SUFFIXES))
    # One tar among loose images is probably the archive that they came in.
    if len(tars) > int(has_samples):
        return _shards_in(location, tars)
    has_columnar = any(name.lower().endswith((".parquet", ".arrow")) for name in files)
    if has_columnar and (draft := _columnar(location)):
        return draft
    for name in islice(_possible_tables(files), _TABLES_TRIED):
        try:
            draft = _listing_file(posixpath.join(location, name), [f"{location}/{file}" for file in files])
        except ConfigError as error:
            # img2dataset writes the URLs of the folder 00000 to 00000.parquet.
            is_download_log = f"{split_extension(name)[0]}_stats.json" in files
            if not is_download_log and not name.lower().endswith((".txt", ".json")):
                table_errors.append(error)
            continue
        draft.notes.append(f"The samples are those that {name} lists.")
        return draft
    return None


def _possible_tables(files: Collection[str]) -> Iterator[str]:
    """Yield the files that may be tables, skipping samples' sidecars. Names with `train` come first."""
    stems = {
        spelling for name in files if holds_a_sample(name) for spelling in (name, split_extension(name)[0])
    }
    tables = [name for name in files if name.lower().endswith(TABLE_SUFFIXES) and not is_readme(name)]
    for name in sorted(tables, key=lambda name: ("train" not in name.lower(), name.count("/"), name)):
        if split_extension(name)[0] not in stems and name != EDM_LABELS:
            yield name


def _first_records(source: Source, needs: Needs) -> list[Found]:
    [part, *_] = source.parts({})
    return list(islice(scan_start(source, part, needs), _RECORDS_LOOKED_AT))


# Shards and columnar files


def _shards_in(location: str, tars: list[str]) -> Draft:
    """Draft a source for the training shards among `tars`, with a pattern if one matches exactly those."""
    draft = Draft("tar shards", {})
    split_by_tar = {name: split_of(name, name) for name in tars}
    splits = sorted({split for split in split_by_tar.values() if split})
    chosen = tars
    if len(splits) > 1:
        split = draft.choose_split(splits)
        chosen = [name for name in tars if split_by_tar[name] == split]
    shards: str | list[str] = [posixpath.join(location, name) for name in chosen]
    # Drop the prefix's trailing digits, so that the pattern also matches shards that are added later.
    start = os.path.commonprefix(chosen).rstrip("0123456789")  # noqa: RUF071
    suffix = next(suffix for suffix in _TAR_SUFFIXES if chosen[0].lower().endswith(suffix))
    depths = {name.count("/") - start.count("/") for name in chosen}
    pattern = start + "*/" * min(depths) + f"*{suffix}"
    matched = [name for name in tars if fnmatchcase(name, pattern)]
    if len(chosen) > 1 and len(depths) == 1 and matched == chosen:
        shards = posixpath.join(location, pattern)
    return _shards(shards, draft)


def _shards(shards: str | list[str], draft: Draft) -> Draft:
    """Complete the draft of a `webdataset` source from the first records of its shards."""
    source = WebDataset.parse({"shards": shards}, "source")
    parts = source.parts({})
    # Images and videos are often in separate shards, so look at both the first shard and the last.
    ends = dict.fromkeys((parts[0], parts[-1]))
    records = [record for part in ends for record in scan_start(source, part, Needs())]
    kinds = kinds_of_fields([[name for name in each.fields if name not in VIDEO_FIELDS] for each in records])
    draft.source = {"type": "webdataset", "shards": shards}
    draft.kinds = kinds
    _note_missing_plugins(draft, (f".{field}" for each in records for field in each.fields))
    draft.default_fields = {field: field for field in ("video", "txt", "cls") if field in kinds}
    if images := [field for field in IMAGE_FIELDS if field in kinds]:
        draft.default_fields["image"] = images[0]
        # If some records have a `jpg` and others a `png`, these are formats of one image and not a pair.
        for field in images[1:]:
            if not all(field in record.fields for record in records):
                del kinds[field]
    elif "token.npy" in kinds:
        draft.preset = "pretokenized"
    elif "pickle" in kinds:
        draft.preset = "precached"
    return draft


def _columnar(location: str) -> Draft | None:
    layout = columnar.recognise(location)
    if layout is None or set(layout.columns.values()) == {Kind.SMALL}:
        return None
    usual = column_fields(layout.columns, Needs(), location)
    draft = Draft(f"{layout.source['type'].title()} files", layout.source, layout.columns, usual)
    if len(layout.splits) > 1:
        draft.source["split"] = draft.choose_split(layout.splits)
    if layout.uneven_columns:
        draft.notes.append(
            f"Only some files have {listed_columns(layout.uneven_columns)}, which are not read."
        )
    label = usual.get("cls") or next(filter(LABEL.fullmatch, layout.columns), None)
    if label in layout.named_partitions:
        draft.source["classes"] = in_natural_order(layout.named_partitions[label])
        draft.notes.append("A label is the index of its partition's name in `classes`.")
    return draft


# Tables and lists


def _listing_file(location: str, neighbours: list[str] | None) -> Draft:
    """Draft a source for a table or a list. `neighbours` are the files in its folder, if already listed."""
    if location.lower().endswith((".jsonl", ".ndjson")):
        lines = _first_records(JsonLines.parse({"path": location}, "source"), Needs())
        if lines and all(key in lines[0].metadata["json"] for key in ("class_id", "tokens")):
            return Draft("JSON lines of tokens", {"type": "jsonl", "path": location}, preset="pretokenized")
    try:
        return _table(location, neighbours)
    except ConfigError:
        with contextlib.suppress(ConfigError):
            return _datalist(location, neighbours)
        raise


def _datalist(location: str, neighbours: list[str] | None) -> Draft:
    keys = {"root": posixpath.dirname(location), "list_file": location}
    records = _first_records(DataList.parse(keys, "source"), Needs())
    keys["root"] = _root_of([record.name.replace("\\", "/") for record in records], location, neighbours)
    draft = Draft("a list of paths and labels", {"type": "datalist", **keys})
    if is_latent(records[0].name):
        draft.preset = "class_conditional"
    else:
        draft.kinds = {kind.value: kind for kind in _kinds_of_paths(record.name for record in records)}
        draft.default_fields = {field: field for field in (*draft.kinds, "cls")}
    return draft


def _kinds_of_paths(paths: Iterable[Any]) -> set[Kind]:
    return {Kind.VIDEO if str(path).lower().endswith(VIDEO_EXTENSIONS) else Kind.IMAGE for path in paths}


def _table(files: str, neighbours: list[str] | None) -> Draft:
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
    _take_columns(draft, layout, [row for _, row in rows])

    if len(listed) == 1:
        cells = [row.get(layout.path_columns[0]) for _, row in rows[:_RECORDS_LOOKED_AT]]
        paths = [str(cell[0] if isinstance(cell, list) else cell) for cell in cells if cell]
        root = _root_of([path.strip().replace("\\", "/") for path in paths], files, neighbours)
        if root != posixpath.dirname(files):
            draft.source["root"] = root
    if column := draft.default_fields.get("cls"):
        chunks = (chunk for part in parts for _, chunk in source.chunks(part, Needs(), ignore_report))
        _take_labels(draft, (row[column] for chunk in chunks for _, row in chunk if column in row))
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


def _take_labels(draft: Draft, labels: Iterator[Any]) -> None:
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
        neighbours = [f"{folder}/{name}" for name in _all_files(open_tree(folder, "PATH", {}))]
    for path in paths[:10]:
        roots = [name.removesuffix(f"/{path}") for name in neighbours if name.endswith(f"/{path}")]
        if roots:
            # Several splits may have the same file names, so prefer the folder that the table is named after.
            stem = split_extension(posixpath.basename(listing_file))[0]
            return min(roots, key=lambda root: (posixpath.basename(root) not in stem, root))
    example = f", such as {paths[0]!r:.80}," if paths else ""
    raise ConfigError(f"the files that {listing_file} names{example} are not in its folder or below it")
