"""The files that shard patterns stand for, at one listing a folder."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from batchserver.core.errors import ConfigError
from batchserver.sources.base import Part
from batchserver.sources.webdataset.globs import is_glob, matching
from batchserver.sources.webdataset.patterns import Pattern, Roots, expand_braces, names_a_shard
from batchserver.storage.base import FileInfo, Store

# Up to this many files of one folder are asked for by name: the folder may hold a million others.
_FEW = 4
_CONCURRENT_LOOKUPS = 32

_File = tuple[str, str]
"""A pattern's folder, and a path in it."""


def list_shards(patterns: Sequence[Pattern], roots: Roots, store_at: Callable[[str], Store]) -> list[Part]:
    """In the order of the patterns and of their braces; what a wildcard or a folder gives is sorted."""
    files: list[_File] = []
    infos: dict[_File, FileInfo] = {}
    for folder, rest, _ in patterns:
        store = store_at(folder)
        for path in expand_braces(rest):
            if is_glob(store, path):
                matches = matching(store, path)
            elif not path or not (path.endswith(".tar") or names_a_shard(store.url(path))):
                matches = _tars_in(store, path)
            else:
                files.append((folder, path))
                continue
            for info in matches:
                files.append((folder, info.name))
                infos[folder, info.name] = info

    infos.update(_look_up([file for file in files if file not in infos], store_at))
    if missing := [file for file in files if file not in infos]:
        folder, path = missing[0]
        others = f" (nor do {len(missing) - 1} more of the {len(files)} shards)" if missing[1:] else ""
        wdinfo = next((one.wdinfo for one in patterns if (one.folder, one.rest) == missing[0]), None)
        fix = f"{wdinfo} lists it, so check local_root_path" if wdinfo else "correct the path"
        raise ConfigError(f"shards: {store_at(folder).url(path)} does not exist{others}; {fix}")

    prefixes = {folder: roots.prefix(folder) for folder in {pattern.folder for pattern in patterns}}
    parts: dict[str, Part] = {}
    for folder, path in files:
        name, info = prefixes[folder] + path, infos[folder, path]
        if name in parts:
            raise ConfigError(f"shards: {store_at(folder).url(path)} is named twice; remove one")
        parts[name] = Part(name, info.size, info.stamp)
    return list(parts.values())


def _tars_in(store: Store, folder: str) -> list[FileInfo]:
    def is_tar(path: str) -> bool:
        return path[-4:].lower() == ".tar" and not path.rpartition("/")[2].startswith(".")

    found = sorted(store.list(folder, keep=is_tar), key=lambda info: info.name)
    if not found:
        raise ConfigError(
            f"shards: {store.url(folder)} is missing or holds no .tar file; "
            "correct it, or add a pattern such as /**/*.tar.gz"
        )
    return found


def _look_up(files: Sequence[_File], store_at: Callable[[str], Store]) -> dict[_File, FileInfo]:
    by_parent: dict[_File, set[str]] = defaultdict(set)
    for folder, path in files:
        by_parent[folder, path.rpartition("/")[0]].add(path)
    lookups: list[tuple[str, str, set[str]]] = []
    for (folder, parent), paths in by_parent.items():
        if len(paths) > _FEW and store_at(folder).can_list:
            lookups.append((folder, parent, paths))
        else:
            lookups += [(folder, parent, {path}) for path in paths]

    def look_up(folder: str, parent: str, paths: set[str]) -> list[tuple[_File, FileInfo]]:
        store = store_at(folder)
        found = store.list(parent, keep=paths.__contains__) if len(paths) > 1 else map(store.stat, paths)
        return [((folder, info.name), info) for info in found if info]

    remote = [lookup for lookup in lookups if store_at(lookup[0]).local_path("") is None]
    # On a file system, threads would only fight over the GIL.
    local = [look_up(*lookup) for lookup in lookups if store_at(lookup[0]).local_path("") is not None]
    with ThreadPoolExecutor(_CONCURRENT_LOOKUPS) as threads:
        answers = [*local, *threads.map(lambda lookup: look_up(*lookup), remote)]
    return {file: info for answer in answers for file, info in answer}
