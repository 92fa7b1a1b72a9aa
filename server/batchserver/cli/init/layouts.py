"""Recognising the layout of some data. Files that describe others are tried before those others."""

import contextlib
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from batchserver.cli.init.finding import Finding
from batchserver.cli.init.folders import in_natural_order, kinds_of_fields, recognise_folder
from batchserver.core.errors import ConfigError
from batchserver.core.records import IMAGE_FIELDS, VIDEO_FIELDS, Needs, ignore_report
from batchserver.formats.tables.lists import is_latent
from batchserver.formats.tables.rows import TABLE_SUFFIXES, Row
from batchserver.sources.base import Found, Source
from batchserver.sources.columnar import layouts as columnar
from batchserver.sources.columns import Kind, column_fields
from batchserver.sources.files.sidecars import VIDEO_EXTENSIONS, holds_a_sample, is_readme
from batchserver.sources.files.splits import split_of
from batchserver.sources.folders.edm import EDM_LABELS
from batchserver.sources.folders.stems import split_extension
from batchserver.sources.folders.trees import open_tree
from batchserver.sources.folders.trees.base import EVERY_BRANCH, Place, Tree
from batchserver.sources.folders.trees.zip import ZipTree
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.jsonl import JsonLines
from batchserver.sources.tables.layout import BY_EXTENSION, NUMBER, Layout
from batchserver.sources.tables.table import Table
from batchserver.sources.webdataset.source import WebDataset
from batchserver.storage import is_remote, open_store
from batchserver.storage.named_files import full_name, open_folder_of

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_RECORDS_LOOKED_AT = 200
_TABLES_TRIED = 20


def recognise(path: str) -> Finding:
    location = full_name(path)
    store, name = open_folder_of(location, None)
    if not location.lower().endswith(".zip") and store.stat(name):
        return _recognise_file(location)
    if not is_remote(location) and ".zip" not in location.lower() and not os.path.isdir(location):
        raise ConfigError(f"there is no file or folder {location}; correct the path, or mount it")
    tree = open_tree(location, "PATH", {})
    files = _all_files(tree)
    complaints: list[ConfigError] = []
    finding = None if isinstance(tree, ZipTree) else _in_containers(location, files, complaints)
    finding = finding or recognise_folder(location, tree, files)
    if finding:
        finding.assumptions += [f"A table was passed over: {complaint}." for complaint in complaints[:1]]
        return finding
    zips = [name for name in files if name.lower().endswith(".zip")]
    if len(zips) == 1 and not isinstance(tree, ZipTree):
        return recognise(posixpath.join(location, zips[0]))
    if complaints:
        raise complaints[0]
    raise _nothing_recognised(location, sorted(files)[:3])


def _all_files(tree: Tree) -> dict[str, Place]:
    """Shards and videos may be larger than a record that is read whole."""
    return tree.files(EVERY_BRANCH, ignore_report, too_large=lambda name, size: None)


def _nothing_recognised(location: str, examples: list[str]) -> ConfigError:
    seen = f" Its files are such as {', '.join(examples):.200}." if examples else ""
    return ConfigError(
        f"recognised no data in {location}.{seen} Name a folder or one zip of images or videos, a table or "
        "list of their paths, Parquet or Arrow files, tar shards, or JSON lines of tokens"
    )


def _recognise_file(location: str) -> Finding:
    lowered = location.lower()
    finding = None
    if lowered.endswith((*_TAR_SUFFIXES, ".pkl")):
        finding = _shards(location)
    elif lowered.endswith((".parquet", ".arrow")):
        finding = _columnar(location)
    if finding is None and lowered.endswith(TABLE_SUFFIXES):
        finding = _listing_file(location, None)
    if finding is None:
        raise _nothing_recognised(location, [])
    return finding


def _in_containers(location: str, files: Collection[str], complaints: list[ConfigError]) -> Finding | None:
    """Tables, lists, shards and columnar files. `complaints` gets why each table was of no use."""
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
    if has_columnar and (finding := _columnar(location)):
        return finding
    for name in islice(_possible_tables(files), _TABLES_TRIED):
        try:
            finding = _listing_file(posixpath.join(location, name), [f"{location}/{file}" for file in files])
        except ConfigError as complaint:
            # img2dataset writes the URLs of the folder 00000 to 00000.parquet.
            is_download_log = f"{split_extension(name)[0]}_stats.json" in files
            if not is_download_log and not name.lower().endswith((".txt", ".json")):
                complaints.append(complaint)
            continue
        finding.assumptions.append(f"The samples are those that {name} lists.")
        return finding
    return None


def _possible_tables(files: Collection[str]) -> Iterator[str]:
    """Those that are no sample's caption, with one for training first."""
    stems = {
        spelling for name in files if holds_a_sample(name) for spelling in (name, split_extension(name)[0])
    }
    tables = [name for name in files if name.lower().endswith(TABLE_SUFFIXES) and not is_readme(name)]
    for name in sorted(tables, key=lambda name: ("train" not in name.lower(), name.count("/"), name)):
        if split_extension(name)[0] not in stems and name != EDM_LABELS:
            yield name


def _first_records(source: Source, needs: Needs) -> list[Found]:
    [part, *_] = source.parts({})
    return list(islice(source.glance(part, needs, ignore_report), _RECORDS_LOOKED_AT))


# Shards and columnar files


def _shards_in(location: str, tars: list[str]) -> Finding:
    notes = Finding("", {})
    split_by_tar = {name: split_of(name, name) for name in tars}
    splits = sorted({split for split in split_by_tar.values() if split})
    chosen = tars
    if len(splits) > 1:
        split = notes.choose_split(splits)
        chosen = [name for name in tars if split_by_tar[name] == split]
    shards: str | list[str] = [posixpath.join(location, name) for name in chosen]
    # Not the whole of what the names share, since later shards may have other digits.
    start = os.path.commonprefix(chosen).rstrip("0123456789")  # noqa: RUF071
    suffix = next(suffix for suffix in _TAR_SUFFIXES if chosen[0].lower().endswith(suffix))
    depths = {name.count("/") - start.count("/") for name in chosen}
    pattern = start + "*/" * min(depths) + f"*{suffix}"
    if (
        len(chosen) > 1
        and len(depths) == 1
        and [name for name in tars if fnmatchcase(name, pattern)] == chosen
    ):
        shards = posixpath.join(location, pattern)
    finding = _shards(shards)
    finding.assumptions += notes.assumptions
    return finding


def _shards(shards: str | list[str]) -> Finding:
    source = WebDataset.parse({"shards": shards}, "source")
    parts = source.parts({})
    # Images and videos often have shards of their own.
    ends = dict.fromkeys((parts[0], parts[-1]))
    records = [record for part in ends for record in source.glance(part, Needs(), ignore_report)]
    kinds = kinds_of_fields([[name for name in each.fields if name not in VIDEO_FIELDS] for each in records])
    finding = Finding("tar shards", {"type": "webdataset", "shards": shards}, kinds)
    finding.usual = {field: field for field in ("video", "txt", "cls") if field in kinds}
    if images := [field for field in IMAGE_FIELDS if field in kinds]:
        finding.usual["image"] = images[0]
        # Some records have a `jpg` and others a `png`, which is no pair.
        for field in images[1:]:
            if not all(field in record.fields for record in records):
                del kinds[field]
    elif "token.npy" in kinds:
        finding.preset = "pretokenized"
    elif "pickle" in kinds:
        finding.preset = "precached"
    return finding


def _columnar(location: str) -> Finding | None:
    layout = columnar.recognise(location)
    if layout is None or set(layout.columns.values()) == {Kind.SMALL}:
        return None
    usual = column_fields(layout.columns, Needs(), location)
    finding = Finding(f"{layout.source['type'].title()} files", layout.source, layout.columns, usual)
    if len(layout.splits) > 1:
        finding.source["split"] = finding.choose_split(layout.splits)
    return finding


# Tables and lists


def _listing_file(location: str, neighbours: list[str] | None) -> Finding:
    """`neighbours` are the files among which to look for those that it names, if they are known."""
    if location.lower().endswith((".jsonl", ".ndjson")):
        lines = _first_records(JsonLines.parse({"path": location}, "source"), Needs())
        if lines and all(key in lines[0].metadata["json"] for key in ("class_id", "tokens")):
            return Finding("JSON lines of tokens", {"type": "jsonl", "path": location}, preset="pretokenized")
    try:
        return _table(location, neighbours)
    except ConfigError:
        with contextlib.suppress(ConfigError):
            return _datalist(location, neighbours)
        raise


def _datalist(location: str, neighbours: list[str] | None) -> Finding:
    keys = {"root": posixpath.dirname(location), "list_file": location}
    records = _first_records(DataList.parse(keys, "source"), Needs())
    keys["root"] = _root_of([record.name.replace("\\", "/") for record in records], location, neighbours)
    finding = Finding("a list of paths and labels", {"type": "datalist", **keys})
    if is_latent(records[0].name):
        finding.preset = "class_conditional"
    else:
        finding.kinds = {kind.value: kind for kind in _kinds_of_paths(record.name for record in records)}
        finding.usual = {field: field for field in (*finding.kinds, "cls")}
    return finding


def _kinds_of_paths(paths: Iterable[Any]) -> set[Kind]:
    return {Kind.VIDEO if str(path).lower().endswith(VIDEO_EXTENSIONS) else Kind.IMAGE for path in paths}


def _table(files: str, neighbours: list[str] | None) -> Finding:
    finding = Finding("a table of paths", {"type": "table", "files": files})
    source = Table.parse({"files": files}, "source")
    listed = source.parts_by_split({})
    splits = sorted({split for split in listed.values() if split})
    if len(splits) > 1:
        finding.source["split"] = finding.choose_split(splits)
    parts = [part for part, split in listed.items() if finding.source.get("split") in (None, split)]
    first_chunk = next(source.chunks(parts[0], Needs(), ignore_report), None)
    if first_chunk is None:
        raise ConfigError(f"{files} has no rows")
    layout, rows = first_chunk
    _take_columns(finding, layout, [row for _, row in rows])

    if len(listed) == 1:
        cells = [row.get(layout.path_columns[0]) for _, row in rows[:_RECORDS_LOOKED_AT]]
        paths = [str(cell[0] if isinstance(cell, list) else cell) for cell in cells if cell]
        root = _root_of([path.strip().replace("\\", "/") for path in paths], files, neighbours)
        if root != posixpath.dirname(files):
            finding.source["root"] = root
    if column := finding.usual.get("cls"):
        chunks = (chunk for part in parts for _, chunk in source.chunks(part, Needs(), ignore_report))
        _take_labels(finding, (row[column] for chunk in chunks for _, row in chunk if column in row))
    return finding


def _take_columns(finding: Finding, layout: Layout, rows: list[Row]) -> None:
    for field, column in layout.fields(Needs()).items():
        if column == BY_EXTENSION:
            main = str(layout.main_column)
            if Kind(field) in _kinds_of_paths(row[main] for row in rows if row.get(main)):
                finding.usual[field] = main
        elif column in layout.file_fields:
            # The first name of a file is its column's own.
            place = layout.file_fields[column]
            finding.usual[field] = next(name for name, other in layout.file_fields.items() if other == place)
        else:
            finding.usual[field] = column
    finding.kinds = {name: kind for name, kind in layout.kinds.items() if finding.usual[name] == name}


def _take_labels(finding: Finding, labels: Iterator[Any]) -> None:
    """Labels that are names are all read, since `classes` must list each."""
    first = list(islice(labels, _RECORDS_LOOKED_AT))
    if all(not isinstance(label, str) or NUMBER.fullmatch(label.strip()) for label in first):
        return
    names = {str(label).strip() for some in (first, labels) for label in some}
    finding.source["classes"] = in_natural_order(names)
    finding.assumptions.append("A label is its name's place in `classes`.")


def _root_of(paths: list[str], listing_file: str, neighbours: list[str] | None) -> str:
    """The folder from which the listed paths lead to files."""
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
            # Splits may have files of the same names, and then the table's name tells which is meant.
            stem = split_extension(posixpath.basename(listing_file))[0]
            return min(roots, key=lambda root: (posixpath.basename(root) not in stem, root))
    example = f", such as {paths[0]!r:.80}," if paths else ""
    raise ConfigError(f"the files that {listing_file} names{example} are not in its folder or below it")
