"""Matches wildcards, with the same meaning on a file system and in object storage.

The rules are those of Python's `glob`: `**` matches any number of folders, and no wildcard matches a leading
dot.
"""

import glob
import re
from collections.abc import Callable
from functools import lru_cache

from batchserver.core.errors import ConfigError
from batchserver.core.runtime.activity import note_activity
from batchserver.storage.base import FileInfo, Store

_WILDCARD = re.compile(r"[*?\[]")


class NoMatch(ConfigError):
    """A pattern matches no file."""


def has_wildcard(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def is_glob(store: Store, path: str) -> bool:
    """Whether `path` is a pattern. It is not if a local file has that exact name, such as `a[1].tar`."""
    return has_wildcard(path) and (store.local_path(path) is None or store.stat(path) is None)


@lru_cache(256)
def glob_matcher(pattern: str) -> Callable[[str], bool]:
    """Return a function that tells whether a path matches `pattern`."""
    from wcmatch import glob as wcglob  # The import is slow, and workers do not need it.

    # wcmatch would take a backslash for an escape, and `[^` for a negation.
    escaped = pattern.replace("\\", "\\\\").replace("[^", "[\\^")
    return wcglob.compile(escaped, flags=wcglob.GLOBSTAR | wcglob.FORCEUNIX).match


def matching_files(store: Store, pattern: str, key: str) -> list[FileInfo]:
    """Return the files that match, sorted by name. Raise `NoMatch`, naming the config `key`, if none does."""
    steps = pattern.split("/")
    first_wild = next(number for number, step in enumerate(steps) if has_wildcard(step))
    recursive = first_wild < len(steps) - 1 or steps[-1] == "**"
    if recursive and (root := store.local_path("")):
        found = _find_on_disk(store, root, pattern)
    else:
        found = set(store.list("/".join(steps[:first_wild]), recursive, glob_matcher(pattern)))
    if not found:
        raise NoMatch(f"{key}: {store.url(pattern)} matches no file; correct the pattern")
    return sorted(found, key=lambda info: info.name)


def _find_on_disk(store: Store, root: str, pattern: str) -> set[FileInfo]:
    """Use `glob`, which unlike a recursive listing enters only the folders that can match."""
    found = set()
    for path in glob.iglob(pattern, root_dir=root, recursive=True):
        note_activity()
        if info := store.stat(path):
            found.add(info)
    return found
