"""Gives each file of a `FileSet` its name as a part, and finds the file again from that name.

A name must not contain a mount point, so it is relative to a *root*: the outermost folder in which a pattern
starts. If there are several roots, the name begins with a *label*, which is the shortest ending of the root's
path that tells the roots apart. For example, /mnt/a/0.tar and /mnt/b/0.tar are named a/0.tar and b/0.tar.
Names are part of fingerprints, so these rules are frozen.

The roots and their labels change when a folder is added to the config, or under a pattern like
`*/wdinfo.pkl`. An older snapshot then has names that the current roots would not give. `locate` searches for
such a file under every label that a folder could have had, and recognizes it by its size and stamp.
"""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from batchserver.core.errors import SourceChanged
from batchserver.core.runtime.threads import map_in_threads
from batchserver.sources.base import Part
from batchserver.sources.files.patterns import FolderPattern
from batchserver.storage.base import FileInfo, Store


class FileInFolder(NamedTuple):
    folder: str
    path: str
    """Relative to the folder."""


class PartNames:
    """The names of the files under some patterns. It is thread-safe."""

    def __init__(self, patterns: Sequence[FolderPattern], store_at: Callable[[str], Store]) -> None:
        self.patterns = patterns
        self._store_at = store_at
        self._root_of = _outermost(pattern.folder for pattern in patterns)
        roots = list(dict.fromkeys(self._root_of.values()))
        labels = _distinct_labels(roots)
        self._label_depth = labels[0].count("/") if labels else 0
        self._label_of = dict(zip(roots, labels, strict=True))
        self._root_with_label = dict(zip(labels, roots, strict=True))
        self._has_wdinfo = any(pattern.wdinfo for pattern in patterns)
        self._endings: dict[int, Counter[str]] = {}
        self._found: dict[Part, FileInFolder] = {}

    def name(self, file: FileInFolder) -> str:
        """Return the name of a file whose `folder` is the folder of one of the patterns."""
        root = self._root_of[file.folder]
        within = file.folder[len(root) :].strip("/")
        return self._label_of[root] + posixpath.join(within, file.path)

    def locate(self, part: Part) -> FileInFolder:
        """Return a part's file. This accesses storage only if the name may once have meant another file."""
        label, path = _split_label(part.name, self._label_depth)
        root = self._root_with_label.get(label)
        current = None if root is None else FileInFolder(root, path)
        if current is not None and (not self._has_wdinfo or self._is_unambiguous(part.name)):
            return current
        if part not in self._found:
            self._found[part] = self._search(part, current)
        return self._found[part]

    def file_of(self, name: str) -> FileInFolder:
        """Return the file that has this name under the current patterns, whether or not it exists."""
        label, path = _split_label(name, self._label_depth)
        return FileInFolder(self._root_with_label.get(label, ""), path)

    def url(self, file: FileInFolder) -> str:
        return self._store_at(file.folder).url(file.path)

    def _is_unambiguous(self, name: str) -> bool:
        """Whether a wdinfo file lists the file of this name, and no other path with the same ending."""
        depth = name.count("/") + 1
        if depth not in self._endings:
            paths = (f"{pattern.folder}/{pattern.rest}" for pattern in self.patterns)
            self._endings[depth] = Counter(_label(path, depth) for path in paths)
        return name in self._listed_names and self._endings[depth][_label(name, depth)] == 1

    @cached_property
    def _listed_names(self) -> set[str]:
        return {self.name(FileInFolder(pattern.folder, pattern.rest)) for pattern in self.patterns}

    def _search(self, part: Part, current: FileInFolder | None) -> FileInFolder:
        if current is not None and self._stat(current) == FileInfo(current.path, part.size, part.stamp):
            return current
        candidates = {self.url(file): file for file in self._earlier_meanings(part.name)}
        infos = dict(zip(candidates, map_in_threads(self._stat, candidates.values()), strict=True))
        same_size = {url: info for url, info in infos.items() if info and info.size == part.size}
        # A copy of the data has other stamps, so stamps only break ties between files of the same size.
        best = [url for url, info in same_size.items() if info.stamp == part.stamp] or list(same_size)
        if current is not None and (not best or self.url(current) in best):
            return current  # If this is the wrong file, the read will report how it differs.
        if len(best) == 1:
            return candidates[best[0]]
        if best:
            raise SourceChanged(
                f"the index holds {part.name}, which may be {best[0]} or {best[1]}; "
                "name in `shards` only the wdinfo files that it was made from"
            )
        raise SourceChanged(
            f"the index holds {part.name} of {part.size} bytes, which no folder of `shards` has; "
            "restore it, or index the source again"
        )

    def _earlier_meanings(self, name: str) -> Iterator[FileInFolder]:
        """Yield each file that could have had this name, under a label of any length."""
        for depth in range(name.count("/") + 1):
            label, path = _split_label(name, depth)
            for folder in self._root_of:
                if _label(folder, depth) == label:
                    yield FileInFolder(folder, path)

    def _stat(self, file: FileInFolder) -> FileInfo | None:
        return self._store_at(file.folder).stat(file.path)


def _outermost(folders: Iterable[str]) -> dict[str, str]:
    """Map each folder to the outermost of `folders` that contains it, which may be the folder itself."""
    root_of = {}
    root = None
    # In this order, a folder is directly followed by its sub-folders.
    for folder in sorted(set(folders), key=lambda folder: folder.split("/")):
        if root is None or not folder.startswith(posixpath.join(root, "")):
            root = folder
        root_of[folder] = root
    return root_of


def _distinct_labels(roots: Sequence[str]) -> list[str]:
    deepest = max((len(_components(root)) for root in roots), default=0)
    for depth in range(deepest + 1):
        labels = [_label(root, depth) for root in roots]
        if len(set(labels)) == len(roots):
            return labels
    # The roots differ only in what a label leaves out, such as a colon.
    return ["_/" * deepest + f"{number}/" for number in range(len(roots))]


def _label(folder: str, depth: int) -> str:
    """Return the last `depth` components of a path. A short path is padded, to keep labels equally deep."""
    steps = ["_"] * depth + _components(folder)
    return "".join(f"{step}/" for step in steps[len(steps) - depth :])


def _components(folder: str) -> list[str]:
    return [step for step in folder.replace(":", "").split("/") if step]


def _split_label(name: str, depth: int) -> tuple[str, str]:
    path = name.split("/", depth)[-1]
    return name[: len(name) - len(path)], path
