"""The files that shard patterns stand for, at one listing a folder."""

import fnmatch
import glob
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from batchserver.errors import ConfigError
from batchserver.sources.base import Part
from batchserver.sources.shard_patterns import Pattern, Roots, expand_braces, names_a_shard
from batchserver.storage.base import FileInfo, Store

_WILDCARD = re.compile(r"[*?\[]")
# Up to this many files of one folder are asked for by name: the folder may hold a million others.
_FEW = 4
_CONCURRENT_LOOKUPS = 32

_File = tuple[str, str]
"""A pattern's folder, and a path in it."""


def list_shards(patterns: Sequence[Pattern], roots: Roots, store_at: Callable[[str], Store]) -> list[Part]:
    """In the order of the patterns and of their braces; what a wildcard or a folder gives is sorted."""
    files: list[_File] = []
    infos: dict[_File, FileInfo] = {}
    for folder, rest in patterns:
        store = store_at(folder)
        for path in expand_braces(rest):
            if _WILDCARD.search(path) and not (store.local_path(path) and store.stat(path)):
                matches = _matching(store, path)
                problem = "matches no file; correct the pattern"
            elif not path or not (path.endswith(".tar") or names_a_shard(store.url(path))):
                matches = _tars_in(store, path)
                problem = (
                    "is missing or holds no .tar file; correct it, or add a pattern such as /**/*.tar.gz"
                )
            else:
                files.append((folder, path))
                continue
            if not matches:
                raise ConfigError(f"shards: {store.url(path)} {problem}")
            for info in sorted(matches, key=lambda info: info.name):
                files.append((folder, info.name))
                infos[folder, info.name] = info

    infos.update(_look_up([file for file in files if file not in infos], store_at))
    if missing := [file for file in files if file not in infos]:
        folder, path = missing[0]
        others = f" (nor do {len(missing) - 1} more of the {len(files)} shards)" if missing[1:] else ""
        raise ConfigError(f"shards: {store_at(folder).url(path)} does not exist{others}; correct the path")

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

    return list(store.list(folder, keep=is_tar))


def _matching(store: Store, pattern: str) -> list[FileInfo]:
    parts = pattern.split("/")
    fixed = next(count for count, part in enumerate(parts) if _WILDCARD.search(part))
    deep = fixed < len(parts) - 1 or parts[-1] == "**"
    if deep and (root := store.local_path("")):  # enters only the folders that can match
        paths = set(glob.iglob(pattern, root_dir=root, recursive=True))
        return [info for path in paths if (info := store.stat(path))]
    return list(store.list("/".join(parts[:fixed]), deep, lambda path: _matches(path.split("/"), parts)))


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """As `glob` does it: `**` is any number of folders, and no wildcard matches a leading dot."""
    if not path or not pattern:
        return not path and not pattern
    if path[0].startswith(".") and not pattern[0].startswith("."):
        return pattern[0] == "**" and _matches(path, pattern[1:])
    if pattern[0] == "**":
        return _matches(path, pattern[1:] or ["*"]) or _matches(path[1:], pattern)
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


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
