"""Wildcards, with the same meaning on a file system and in object storage."""

import fnmatch
import glob
import re
from collections.abc import Sequence

from batchserver.core.errors import ConfigError
from batchserver.core.runtime.activity import note_activity
from batchserver.storage.base import FileInfo, Store

_WILDCARD = re.compile(r"[*?\[]")


class NoMatch(ConfigError):
    """A wildcard matches no file."""


def has_wildcard(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def is_glob(store: Store, path: str) -> bool:
    """A local file that is really called `a[1].tar` is none."""
    if not has_wildcard(path):
        return False
    return store.local_path(path) is None or store.stat(path) is None


def matching(store: Store, pattern: str) -> list[FileInfo]:
    """The files that match, by name. There must be one."""
    found = sorted(_find(store, pattern), key=lambda info: info.name)
    if not found:
        raise NoMatch(f"shards: {store.url(pattern)} matches no file; correct the pattern")
    return found


def is_shard_of_folder(path: str) -> bool:
    """Whether the file is one of those that its folder stands for."""
    name = path.rpartition("/")[2]
    return name.lower().endswith(".tar") and not name.startswith(".")


def stands_for(spelling: str, path: str) -> bool:
    """Whether a file's name, a folder or a wildcard takes in the file at `path`."""
    if spelling == path:
        return True
    if spelling == path.rpartition("/")[0]:
        return is_shard_of_folder(path)
    return _WILDCARD.search(spelling) is not None and _matches(path.split("/"), spelling.split("/"))


def _find(store: Store, pattern: str) -> list[FileInfo]:
    parts = pattern.split("/")
    first_wild = next(number for number, part in enumerate(parts) if _WILDCARD.search(part))
    recursive = first_wild < len(parts) - 1 or parts[-1] == "**"
    if recursive and (root := store.local_path("")):
        return _find_on_disk(store, root, pattern)
    folder = "/".join(parts[:first_wild])
    return list(store.list(folder, recursive, lambda path: _matches(path.split("/"), parts)))


def _find_on_disk(store: Store, root: str, pattern: str) -> list[FileInfo]:
    """Unlike a recursive listing, `glob` enters only the folders that can match."""
    found = set()
    for path in glob.iglob(pattern, root_dir=root, recursive=True):
        note_activity()
        if info := store.stat(path):
            found.add(info)
    return list(found)


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """As `glob` does it: `**` is any number of folders, and no wildcard matches a leading dot."""
    if not path or not pattern:
        return not path and not pattern
    if path[0].startswith(".") and not pattern[0].startswith("."):
        return pattern[0] == "**" and _matches(path, pattern[1:])
    if pattern[0] == "**":
        return _matches(path, pattern[1:] or ["*"]) or _matches(path[1:], pattern)
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])
