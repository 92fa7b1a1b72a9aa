"""The files that shard patterns stand for, at one listing a folder."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from batchserver.core.errors import ConfigError
from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.threads import map_in_threads
from batchserver.formats.junk import is_junk, is_unfinished
from batchserver.sources.base import Part
from batchserver.sources.files.braces import MAX_SHARDS, expand_braces
from batchserver.sources.files.globs import is_glob, is_shard_of_folder, matching
from batchserver.sources.files.naming import ShardFile, ShardNames
from batchserver.sources.files.patterns import Pattern, names_a_shard
from batchserver.storage.base import CannotList, FileInfo, Store

# Up to this many files of one folder are asked for by name: the folder may hold a million others.
_FEW = 4
# Asking by name stops after a round in which a file is missing, since a wrong range may name millions.
_LOOKUPS_A_ROUND = 512

StoreAt = Callable[[str], Store]


def list_shards(
    patterns: Sequence[Pattern], store_at: StoreAt, known: Container[str], suffix: str
) -> list[Part]:
    """In the order of the patterns and of their braces; what a wildcard or a folder gives is sorted.

    Junk and unfinished files that a wildcard matches are skipped.
    """
    names = ShardNames(patterns, store_at)
    files: list[ShardFile] = []
    infos: dict[ShardFile, FileInfo | None] = {}
    for folder, rest, _ in patterns:
        store = store_at(folder)
        for path in expand_braces(rest):
            matches = _matches(store, path, suffix)
            if matches is None:
                files.append(ShardFile(folder, path))
                continue
            for info in matches:
                file = ShardFile(folder, info.name)
                if not is_junk(info.name) and not is_unfinished(info.name, path):
                    files.append(file)
                    infos[file] = info
        if len(files) > MAX_SHARDS:
            raise ConfigError(f"shards: stands for more than {MAX_SHARDS:,} files; check its ranges")

    infos.update(_listed([file for file in files if file not in infos], store_at))
    infos.update(_asked_by_name([file for file in files if file not in infos], store_at))

    parts: dict[str, Part] = {}
    for file in files:
        found = infos.get(file)
        if found is None:
            raise _missing(files, infos, patterns, store_at)
        name = names.name(file)
        if name in parts:
            raise ConfigError(f"shards: {store_at(file.folder).url(file.path)} is named twice; remove one")
        parts[name] = Part(name, found.size, found.stamp)
    return list(parts.values())


def _matches(store: Store, path: str, suffix: str) -> list[FileInfo] | None:
    """The files of a wildcard or a folder. None if `path` names one file."""
    if is_glob(store, path):
        return matching(store, path)
    # The suffix is tried first, because it spares millions of names a look at the disk.
    if path.endswith(suffix) or (path and names_a_shard(store.url(path))):
        return None
    return _tars_in(store, path)


def _tars_in(store: Store, folder: str) -> list[FileInfo]:
    found = sorted(store.list(folder, keep=is_shard_of_folder), key=lambda info: info.name)
    if not found:
        raise ConfigError(
            f"shards: {store.url(folder)} is missing or holds no .tar file; "
            "correct it, or add a pattern such as /**/*.tar.gz"
        )
    return found


def _listed(files: Sequence[ShardFile], store_at: StoreAt) -> dict[ShardFile, FileInfo | None]:
    """What listings say of the files, in the folders where one is allowed and worth its while."""
    by_parent: dict[ShardFile, set[str]] = defaultdict(set)
    for folder, path in files:
        by_parent[ShardFile(folder, path.rpartition("/")[0])].add(path)

    def list_parent(parent: ShardFile) -> dict[ShardFile, FileInfo | None]:
        paths = by_parent[parent]
        with contextlib.suppress(CannotList):
            listing = store_at(parent.folder).list(parent.path, keep=paths.__contains__)
            found = {info.name: info for info in listing}
            return {ShardFile(parent.folder, path): found.get(path) for path in paths}
        return {}

    parents = [
        parent
        for parent, paths in by_parent.items()
        if len(paths) > _FEW and store_at(parent.folder).can_list
    ]
    infos: dict[ShardFile, FileInfo | None] = {}
    for answer in _map_for(parents, store_at)(list_parent, parents):
        infos |= answer
    return infos


def _asked_by_name(files: Sequence[ShardFile], store_at: StoreAt) -> dict[ShardFile, FileInfo | None]:
    def stat(file: ShardFile) -> FileInfo | None:
        note_activity()
        return store_at(file.folder).stat(file.path)

    infos: dict[ShardFile, FileInfo | None] = {}
    mapper = _map_for(files, store_at)
    for start in range(0, len(files), _LOOKUPS_A_ROUND):
        asked = files[start : start + _LOOKUPS_A_ROUND]
        answers = list(mapper(stat, asked))
        infos.update(zip(asked, answers, strict=True))
        if None in answers:
            break
    return infos


def _map_for(files: Sequence[ShardFile], store_at: StoreAt) -> Callable[..., Iterator[Any]]:
    """Return a `map` that overlaps requests over a network. On a file system, threads would gain nothing."""
    is_local = all(store_at(folder).local_path("") for folder in {file.folder for file in files})
    return map if is_local else map_in_threads


def _missing(
    files: Sequence[ShardFile],
    infos: dict[ShardFile, FileInfo | None],
    patterns: Sequence[Pattern],
    store_at: StoreAt,
) -> ConfigError:
    first, *others = [file for file in files if file in infos and infos[file] is None]
    complaint = f"shards: {store_at(first.folder).url(first.path)} does not exist"
    if others:
        at_least = "" if all(file in infos for file in files) else "at least "
        complaint += f" (nor do {at_least}{len(others)} more of the {len(files)} shards)"
    for pattern in patterns:
        if pattern.wdinfo and (pattern.folder, pattern.rest) == first:
            return ConfigError(f"{complaint}; {pattern.wdinfo} lists it, so check local_root_path")
    return ConfigError(f"{complaint}; correct the path")
