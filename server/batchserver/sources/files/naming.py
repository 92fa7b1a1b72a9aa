"""The names that shards have in an index, and the way back from a name to the file.

A name holds no mount point: it is relative to the outermost folder that a pattern starts in. With several
such *roots* it begins with a *label*: the last parts of its root's path, as few as tell the roots apart.
Names enter fingerprints, so this is frozen.

Roots change when a folder is added under `*/wdinfo.pkl` or to the config, and the labels change with them.
An older snapshot then holds names that today's roots would not give. Each is still some label and a path, so
the file is looked for under every label that a folder could have had, and known by its size and stamp.
"""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from batchserver.core.errors import SourceChanged
from batchserver.core.runtime.threads import map_in_threads
from batchserver.sources.base import Part
from batchserver.sources.files.braces import expand_braces
from batchserver.sources.files.globs import has_wildcard, stands_for
from batchserver.sources.files.patterns import Pattern
from batchserver.storage.base import FileInfo, Store


class ShardFile(NamedTuple):
    folder: str
    path: str
    """Within the folder."""


class ShardNames:
    """Thread-safe."""

    def __init__(self, patterns: Sequence[Pattern], store_at: Callable[[str], Store]) -> None:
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
        self._found: dict[Part, ShardFile] = {}

    def name(self, file: ShardFile) -> str:
        """`file.folder` is that of a pattern."""
        root = self._root_of[file.folder]
        within = file.folder[len(root) :].strip("/")
        return self._label_of[root] + posixpath.join(within, file.path)

    def locate(self, part: Part) -> ShardFile:
        """Storage is asked only if the name may have meant another file."""
        label, path = _split_label(part.name, self._label_depth)
        root = self._root_with_label.get(label)
        today = None if root is None else ShardFile(root, path)
        if today is not None and (not self._has_wdinfo or self._is_unmistakable(part.name)):
            return today
        if part not in self._found:
            self._found[part] = self._search(part, today)
        return self._found[part]

    def is_named(self, file: ShardFile) -> bool:
        """Whether a pattern stands for the file. Nothing is listed, so other shards may be missing."""
        location = posixpath.join(*file)
        for folder, rest, _ in self.patterns:
            prefix = posixpath.join(folder, "")
            if location.startswith(prefix):
                path = location.removeprefix(prefix)
                if any(stands_for(spelling, path) for spelling in expand_braces(rest)):
                    return True
        return False

    def file_of(self, name: str) -> ShardFile:
        """The file that has this name under today's patterns. It need not exist."""
        label, path = _split_label(name, self._label_depth)
        return ShardFile(self._root_with_label.get(label, ""), path)

    def wildcard_of(self, name: str) -> str | None:
        """The wildcard or folder that matches the file of this name. None if there is none."""
        location = posixpath.join(*self.file_of(name))
        for prefix, spelling in self._wildcards:
            if location.startswith(prefix) and stands_for(spelling, location.removeprefix(prefix)):
                return prefix + spelling
        return None

    @cached_property
    def _wildcards(self) -> list[tuple[str, str]]:
        """The spellings that are not a file's name, each with its pattern's folder."""
        return [
            (posixpath.join(folder, ""), spelling)
            for folder, rest, _ in self.patterns
            for spelling in expand_braces(rest)
            if has_wildcard(spelling) or not posixpath.splitext(spelling)[1]
        ]

    def _is_unmistakable(self, name: str) -> bool:
        """Whether a wdinfo file lists the file of this name, and no other path that ends like it."""
        depth = name.count("/") + 1
        if depth not in self._endings:
            paths = (f"{pattern.folder}/{pattern.rest}" for pattern in self.patterns)
            self._endings[depth] = Counter(_label(path, depth) for path in paths)
        return name in self._listed_names and self._endings[depth][_label(name, depth)] == 1

    @cached_property
    def _listed_names(self) -> set[str]:
        return {self.name(ShardFile(pattern.folder, pattern.rest)) for pattern in self.patterns}

    def _search(self, part: Part, today: ShardFile | None) -> ShardFile:
        if today is not None and self._stat(today) == FileInfo(today.path, part.size, part.stamp):
            return today
        candidates = {self._url(file): file for file in self._earlier_meanings(part.name)}
        infos = dict(zip(candidates, map_in_threads(self._stat, candidates.values()), strict=True))
        same_size = {url: info for url, info in infos.items() if info and info.size == part.size}
        # A copy of the data has other stamps, so they only decide between files of one size.
        best = [url for url, info in same_size.items() if info.stamp == part.stamp] or list(same_size)
        if today is not None and (not best or self._url(today) in best):
            return today  # if it is not the indexed file, the read says how it differs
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

    def _earlier_meanings(self, name: str) -> Iterator[ShardFile]:
        for depth in range(name.count("/") + 1):
            label, path = _split_label(name, depth)
            for folder in self._root_of:
                if _label(folder, depth) == label:
                    yield ShardFile(folder, path)

    def _stat(self, file: ShardFile) -> FileInfo | None:
        return self._store_at(file.folder).stat(file.path)

    def _url(self, file: ShardFile) -> str:
        return self._store_at(file.folder).url(file.path)


def _outermost(folders: Iterable[str]) -> dict[str, str]:
    """For each folder, the outermost of `folders` that holds it, which may be itself."""
    root_of = {}
    root = None
    # In this order, a folder is followed by all that lie in it.
    for folder in sorted(set(folders), key=lambda folder: folder.split("/")):
        if root is None or not folder.startswith(posixpath.join(root, "")):
            root = folder
        root_of[folder] = root
    return root_of


def _distinct_labels(roots: Sequence[str]) -> list[str]:
    deepest = max((len(_path_parts(root)) for root in roots), default=0)
    for depth in range(deepest + 1):
        labels = [_label(root, depth) for root in roots]
        if len(set(labels)) == len(roots):
            return labels
    # The roots differ only in what a label leaves out, such as a colon.
    return ["_/" * deepest + f"{number}/" for number in range(len(roots))]


def _label(folder: str, depth: int) -> str:
    """The last `depth` parts of the folder's path. A short path is padded, so all labels have as many."""
    parts = ["_"] * depth + _path_parts(folder)
    return "".join(f"{part}/" for part in parts[len(parts) - depth :])


def _path_parts(folder: str) -> list[str]:
    return [part for part in folder.replace(":", "").split("/") if part]


def _split_label(name: str, depth: int) -> tuple[str, str]:
    path = name.split("/", depth)[-1]
    return name[: len(name) - len(path)], path
