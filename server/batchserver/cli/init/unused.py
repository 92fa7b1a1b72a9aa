"""Names the files and columns that a finished draft does not read, so that none is overlooked."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from batchserver.cli.init.choosing import fields_read
from batchserver.cli.init.draft import Draft
from batchserver.cli.init.sampling import all_found, source_of
from batchserver.core.records import IMAGE_FIELDS, VIDEO_FIELDS, Needs
from batchserver.sources.base import Found
from batchserver.sources.columns import listed_columns
from batchserver.sources.families import ShardedSource
from batchserver.sources.files.walking import printable
from batchserver.sources.folders.frames import stored_files
from batchserver.sources.folders.label_files import EDM_LABELS
from batchserver.sources.folders.pairs import ANY_STEM
from batchserver.sources.folders.stems import offered_fields, split_extension
from batchserver.sources.folders.trees.base import TOP, branch_of
from batchserver.sources.renaming import Renaming
from batchserver.sources.tables.layout import folded

_FILES_NAMED = 10
_KINDS_NAMED = 15


def note_unused(draft: Draft) -> None:
    needs = fields_read(draft)
    stored = Renaming(draft.source.get("fields", {}), needs).stored_needs
    used = {draft.default_fields.get(field, field) for field in stored.asked()}
    used.update(draft.source.get("time_range", ()), draft.naming_columns)
    used.update(VIDEO_FIELDS if "video" in used else ())
    used.update(IMAGE_FIELDS if "image" in stored.asked() and draft.source["type"] == "webdataset" else ())
    # A column of lists gives the fields `name.0`, `name.1` and so on.
    used = {folded(name) for field in used for name in (field, field.rstrip("0123456789").removesuffix("."))}
    if columns := [column for column in draft.columns if folded(column) not in used]:
        what = "these members of each sample" if draft.source["type"] == "webdataset" else "the columns"
        draft.notes.append(f"The config does not use {what} {listed_columns(columns)}.")
    if draft.files:
        read = set(_files_read(draft, needs))
        # A zip counts as used if one of its members is.
        read.update({path[: path.lower().index(".zip/") + 4] for path in read if ".zip/" in path.lower()})
        start = len(draft.top.rstrip("/")) + 1
        if names := sorted(printable(path[start:]) for path in draft.files if path not in read):
            draft.notes.append(f"The config does not use {_summary(names)}.")


def _summary(names: list[str]) -> str:
    """Name a few files, or else each kind of file: those with one extension under one top-level folder."""
    if len(names) <= _FILES_NAMED:
        return ", ".join(names)
    for by_folder in (True, False):
        kinds = defaultdict(list)
        for name in names:
            kinds[branch_of(name) if by_folder else TOP, split_extension(name)[1]].append(name)
        if len(kinds) <= _KINDS_NAMED:
            break
    ranked = sorted(kinds.items(), key=lambda item: -len(item[1]))
    phrases = [
        ", ".join(files)
        if len(files) < 3
        else f"{len(files):,} {f'.{extension} ' if extension else ''}files such as {files[0]}"
        for (_, extension), files in ranked[:_KINDS_NAMED]
    ]
    if rest := ranked[_KINDS_NAMED:]:
        extensions = listed_columns([f".{extension}" for (_, extension), _ in rest])
        phrases.append(f"{sum(len(files) for _, files in rest):,} files that end in {extensions}")
    return "; ".join(phrases)


def _files_read(draft: Draft, needs: Needs) -> Iterator[str]:
    keys = draft.source
    yield from draft.tables
    if files := keys.get("join", {}).get("files"):
        yield from files.values() if isinstance(files, dict) else [files]
    if keys["type"] == "folder" and "cls" in needs.asked():
        yield f"{keys['root']}/{EDM_LABELS}"
    source = source_of(keys)
    if isinstance(source, ShardedSource):
        yield from (store.url(name) for store, name in map(source.part_file, source.parts({})))
    elif keys["type"] != "jsonl":
        renaming = Renaming(source.fields, needs)
        for part, found in all_found(keys, needs):
            if needs.missing(renaming.offered(found.fields)):
                continue
            if keys["type"] == "folder":
                yield from _files_in_folder(keys, found, renaming.stored_needs.wanted(found.fields))
            else:
                for store, name, _ in source.entry_files(found.entry(part)):
                    url = store.url(name)
                    yield url if "://" in url else posixpath.normpath(url)


def _files_in_folder(keys: dict[str, Any], found: Found, wanted: Collection[str]) -> Iterator[str]:
    """A folder's locator has all of a record's files, including those that the pipeline does not read."""
    files = found.locator["files"]
    for field, stored in offered_fields(files).items():
        if field in wanted:
            folder = keys.get("paired", {}).get(stored, keys["root"]).partition(ANY_STEM)[0]
            if (end := f"{folder}/".lower().find(".zip/")) >= 0 and len(stored_files(files[stored])[0]) > 2:
                folder = folder[: end + len(".zip")]  # A member is named from the top of its zip.
            yield from (f"{folder}/{file[0]}" for file in stored_files(files[stored]))
