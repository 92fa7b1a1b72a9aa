"""Recognises how a dataset is stored, and drafts its source.

A folder often holds several candidates, such as images and a table that lists them. They are tried in this
order: Hugging Face's metadata files, tar shards, Parquet or Arrow files, other tables and lists, and then
loose files or a zip, with any metadata that can be joined to them. A table comes before the files that it
lists, because it says more.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import filterfalse, islice
from typing import Any

from batchserver.cli.init.draft import Draft
from batchserver.cli.init.endings import recognise_endings
from batchserver.cli.init.folders import all_files, note_missing_plugins, recognise_folder
from batchserver.cli.init.frames import are_described_as_videos, possible_videos
from batchserver.cli.init.metadata import Tables, add_join, is_coco, matching_metadata, parallel_lists
from batchserver.cli.init.shards import (
    TAR_SUFFIXES,
    recognise_columnar,
    recognise_shards,
    recognise_shards_in,
)
from batchserver.cli.init.tables import recognise_listing_file, recognise_table
from batchserver.cli.init.videos import FPS
from batchserver.core.errors import ConfigError
from batchserver.formats.tables.rows import TABLE_SUFFIXES
from batchserver.sources.files.patterns import split_pattern
from batchserver.sources.files.sidecars import holds_a_sample, is_readme
from batchserver.sources.folders.class_names import look_like_splits, training_split
from batchserver.sources.folders.frames import with_frame_folders
from batchserver.sources.folders.label_files import EDM_LABELS
from batchserver.sources.folders.stems import split_extension
from batchserver.sources.folders.trees import open_tree
from batchserver.sources.folders.trees.zip import ZipTree
from batchserver.storage import is_remote, open_store
from batchserver.storage.named_files import full_name, open_folder_of

_METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TABLES_TRIED = 20
_MAX_PREVIEWS = 3
"""This many loose images beside a zip that has more are only illustrations."""


def recognise(paths: list[str], wants_videos: bool = False) -> Draft:
    """Draft a source for a folder, a file, a URL or a pattern. Raises `ConfigError` if no layout matches.

    Several `paths` are files that a shell has expanded from a pattern. With `wants_videos`, any folder of
    numbered images is a video.
    """
    location = "::".join(map(full_name, paths))
    if len(paths) > 1 or re.search(r"[{*?\[]", split_pattern(location).rest):
        return _recognise_file(location)
    store, name = open_folder_of(location, None)
    if not location.lower().endswith(".zip") and store.stat(name):
        if is_coco(name) and posixpath.basename(posixpath.dirname(location)) == "annotations":
            return _recognise_tree(
                posixpath.dirname(posixpath.dirname(location)), wants_videos, only_table=location
            )
        return _recognise_file(location)
    if not is_remote(location) and ".zip" not in location.lower() and not os.path.isdir(location):
        raise ConfigError(f"there is no file or folder {location}; correct the path, or mount it")
    return _recognise_tree(location, wants_videos)


def _recognise_file(location: str) -> Draft:
    lowered = location.lower()
    draft = None
    if lowered.endswith((*TAR_SUFFIXES, ".pkl")):
        draft = recognise_shards(location, Draft("tar shards", {}))
    elif lowered.endswith((".parquet", ".arrow")):
        draft = recognise_columnar(location)
    if draft is None and lowered.endswith(TABLE_SUFFIXES):
        draft = recognise_listing_file(location, None)
    if draft is None:
        raise _nothing_recognised(location, [])
    return draft


class _Listing:
    """The files of a folder or a zip."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.tree = open_tree(location, "PATH", {})
        self.zip_encoding = self.tree.adopt_likely_encoding() if isinstance(self.tree, ZipTree) else None
        self.files = all_files(self.tree)
        self.paths = [f"{location}/{name}" for name in self.files]
        self.sample_count = sum(map(holds_a_sample, self.files))

    def tables(self) -> Tables:
        names = _possible_tables(self.files)
        return {f"{self.location}/{name}": partial(self.tree.open, self.files[name]) for name in names}


def _recognise_tree(location: str, wants_videos: bool, only_table: str | None = None) -> Draft:
    listings = [_Listing(location)]
    data = outer = listings[0]
    table_errors: list[ConfigError] = []
    is_zip = isinstance(outer.tree, ZipTree)
    draft = None if is_zip or only_table else _in_containers(location, outer.files, table_errors)
    if draft is None:
        if not is_zip and outer.sample_count <= _MAX_PREVIEWS:
            listings += (_Listing(f"{location}/{name}") for name in _zips_to_open(outer.files))
            data = max(listings, key=lambda listing: listing.sample_count)
        tables = data.tables() | {path: table for each in listings for path, table in each.tables().items()}
        if location.lower().endswith(".zip"):
            tables |= _tables_beside(location)
        if only_table:
            tables = {path: table for path, table in tables.items() if path == only_table}
        draft = _loose_files(data, tables, wants_videos)
    if draft is None:
        raise table_errors[0] if table_errors else _nothing_recognised(location, sorted(outer.files)[:3])
    note_missing_plugins(draft, data.files)
    if data.zip_encoding:
        draft.source["zip_encoding"], example = data.zip_encoding
        draft.notes.append(f"`zip_encoding` is a guess. Correct it unless the zip holds {example!r:.100}.")
    if "join" not in draft.source:
        draft.notes += [f"A table was ignored: {error}." for error in table_errors[:1]]
    draft.top = location
    draft.files = [path for each in dict.fromkeys((outer, data)) for path in each.paths]
    return draft


def _zips_to_open(names: Iterable[str]) -> list[str]:
    """Return the zip that holds the training data, if the names show which, and any that hold annotations."""
    zips = sorted(name for name in names if name.lower().endswith(".zip"))
    annotations = [name for name in zips if "annotation" in name.lower()]
    others = [name for name in zips if name not in annotations]
    if look_like_splits([split_extension(name)[0] for name in others]):
        others = [training_split(others)]
    return others + annotations if len(others) == 1 else []


def _tables_beside(archive: str) -> Tables:
    """Return the tables beside a zip that have its name, or one such as `metadata.csv`."""
    folder, name = posixpath.split(archive)
    store = open_store(folder)
    stems = (split_extension(name)[0], "metadata", "captions", "labels")
    names = [stem + suffix for stem in stems for suffix in TABLE_SUFFIXES]
    return {f"{folder}/{name}": partial(store.open, name) for name in names if store.stat(name)}


def _loose_files(data: _Listing, tables: Tables, wants_videos: bool) -> Draft | None:
    """Draft a `folder` source, with a join if one of the `tables` describes its records."""
    location, files = data.location, data.files
    if draft := recognise_endings(location, files):
        return draft
    folders = possible_videos(files)
    are_videos = bool(folders) and (
        wants_videos
        or are_described_as_videos(location, folders, files)
        or any(each.caption or "vid" in each.by.lower() for each in matching_metadata(tables, folders))
    )
    keys: dict[str, Any] = {}
    if are_videos:
        files = with_frame_folders(files, FPS)
        keys["frame_folders"] = {"fps": FPS}
    if data.zip_encoding:
        keys["zip_encoding"] = data.zip_encoding[0]

    def drafted(names: Iterable[str]) -> Draft | None:
        draft = recognise_folder(location, data.tree, {name: files[name] for name in names})
        if draft:
            draft.source |= keys
        if draft and are_videos:
            draft.notes.append(
                f"Each folder of numbered images is a video. `frame_folders` assumes {FPS} fps."
            )
        return draft

    samples = [split_extension(name)[0] if are_videos else name for name in files if holds_a_sample(name)]
    for metadata in matching_metadata(tables, samples):
        if (draft := drafted(metadata.own_files(files))) and add_join(draft, metadata):
            return draft
    draft = drafted(files)
    if draft and folders and not are_videos:
        draft.notes.append("If each folder holds the frames of one video, run this again with --preset wan.")
    return draft


def _nothing_recognised(location: str, examples: list[str]) -> ConfigError:
    seen = f" Its files are such as {', '.join(examples):.200}." if examples else ""
    return ConfigError(
        f"recognised no data in {location}.{seen} Name a folder or one zip of images or videos, a table or "
        "list of their paths, Parquet or Arrow files, tar shards, or JSON lines of tokens"
    )


def _in_containers(location: str, files: Collection[str], table_errors: list[ConfigError]) -> Draft | None:
    """Look for tables, lists, shards and columnar files. An unusable table adds to `table_errors`."""
    metadata = sorted(name for name in files if posixpath.basename(name) in _METADATA_FILES)
    has_samples = any(map(holds_a_sample, files))
    if metadata and has_samples:
        try:
            return recognise_table(
                posixpath.join(location, metadata[0]) if len(metadata) == 1 else location, None
            )
        except ConfigError as error:
            table_errors.append(error)
            return None
    # img2dataset writes a Parquet file of URLs beside each shard, so shards come first.
    tars = sorted(name for name in files if name.lower().endswith(TAR_SUFFIXES))
    # One tar among loose images is probably the archive that they came in.
    if len(tars) > int(has_samples):
        return recognise_shards_in(location, tars)
    has_columnar = any(name.lower().endswith((".parquet", ".arrow")) for name in files)
    if has_columnar and (draft := recognise_columnar(location)):
        return draft
    if parallel_lists(files):
        return None
    for name in islice(filterfalse(is_coco, _possible_tables(files)), _TABLES_TRIED):
        try:
            draft = recognise_listing_file(
                posixpath.join(location, name), [f"{location}/{file}" for file in files]
            )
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
    tables = [name for name in files if name.lower().endswith(TABLE_SUFFIXES) and not is_readme(name)]
    samples = filter(holds_a_sample, files if tables else ())
    stems = {spelling for name in samples for spelling in (name, split_extension(name)[0])}
    for name in sorted(tables, key=lambda name: ("train" not in name.lower(), name.count("/"), name)):
        if split_extension(name)[0] not in stems and name != EDM_LABELS:
            yield name
