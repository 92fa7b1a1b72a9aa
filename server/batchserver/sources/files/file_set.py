"""`FileSet`: the files that a config key such as `shards` or `files` names, as the parts of a source.

A config value passes through these stages:

1. `locations` splits it at `::` and makes each piece absolute. This identifies the stored index.
2. `_patterns` splits each location into a folder and a pattern (`patterns.py`).
3. `parts` expands braces and wildcards, looks the files up (`lookup.py`) and names them (`naming.py`).

`locate` goes the other way, from the name of a stored part to its file. It lists nothing, so a snapshot stays
readable while other files come and go.
"""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.formats.junk import is_junk, is_unfinished
from batchserver.sources.base import Part
from batchserver.sources.files.braces import MAX_FILES, expand_braces
from batchserver.sources.files.globs import glob_matcher, has_wildcard, is_glob, matching_files
from batchserver.sources.files.lookup import FileInfos, look_up_files
from batchserver.sources.files.naming import FileInFolder, PartNames
from batchserver.sources.files.patterns import FolderPattern, absolute
from batchserver.storage import open_store
from batchserver.storage.base import FileInfo, Store

_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:.]*\])")  # The lookahead skips `::` in an IPv6 address.


def split_locations(joined: str) -> list[str]:
    return [piece.strip() for piece in _SEPARATOR.split(joined)]


def _one_or_many(patterns: Any) -> Any:
    listed = patterns if isinstance(patterns, list | tuple) else [patterns]
    return [os.fspath(pattern) if isinstance(pattern, os.PathLike) else pattern for pattern in listed]


FilePatterns = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
"""The type of a config key whose value is passed to a `FileSet`: one pattern, or a list of them."""


class FileSet(ABC):
    """The files that some patterns match. It is thread-safe."""

    key: ClassVar[str]
    """The config key that holds the patterns. Error messages start with it."""
    chosen_splits: Sequence[str] = ()
    """The splits that the config selects, if the files have splits."""

    def __init__(self, written: Sequence[str], options: Mapping[str, str], suffix: str) -> None:
        """`written` are the patterns as the config has them, and `suffix` is the files' usual extension."""
        self.suffix = suffix
        self._written = written
        self._options = options
        self._stores: dict[str, Store] = {}
        self._names: PartNames | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the open stores when a source is pickled for the processes that scan it."""
        return {**vars(self), "_stores": {}, "_names": None}

    def locations(self) -> list[str]:
        """Return each pattern as an absolute path or URL, without accessing storage."""
        found = []
        for text in (piece for joined in self._written for piece in split_locations(joined)):
            if text.startswith("pipe:"):
                raise ConfigError(
                    f"{self.key}: `pipe:` commands cannot be read by range; give the file's path or URL"
                )
            expanded = expand_braces(text, self.key) if self._expands_early(text) else [text]
            found += [absolute(each) for each in expanded if each]
        if not found:
            raise ConfigError(
                f"{self.key}: is empty; name a folder, or files as in /data/train-*{self.suffix}"
            )
        return found

    def parts(self) -> list[Part]:
        """List the files in the order of the patterns and their braces. A wildcard's matches are sorted."""
        patterns = self._patterns(strict=True)
        self._names = None
        files, infos = self._expand(patterns)
        infos |= look_up_files([file for file in files if file not in infos], self._store_at)
        names = PartNames(patterns, self._store_at)
        parts: dict[str, Part] = {}
        for file in files:
            info = infos.get(file)
            if info is None:
                raise self._missing_error(files, infos, patterns)
            name = names.name(file)
            if name in parts:
                raise ConfigError(f"{self.key}: {names.url(file)} is named twice; remove one")
            parts[name] = Part(name, info.size, info.stamp)
        return list(parts.values())

    def locate(self, part: Part) -> tuple[Store, str]:
        """Return the store and the path of a part's file. The part may come from an older snapshot."""
        try:
            folder, path = self.names().locate(part)
        except SourceChanged:
            self._names = None  # A missing wdinfo file may be back by the next request.
            raise
        return self._store_at(folder), path

    def url(self, part: Part) -> str:
        store, path = self.locate(part)
        return store.url(path)

    def is_named(self, part: Part) -> bool:
        """Whether one of the patterns matches a part's file. The file does not have to exist."""
        try:
            names = self.names()
            location = posixpath.join(*names.locate(part))
            return any(
                self.matches(folder, pattern, location)
                for folder, rest, _ in names.patterns
                if location.startswith(folder)
                for pattern in expand_braces(rest, self.key)
            )
        except (ConfigError, SourceChanged):
            return False

    def matches(self, folder: str, pattern: str, location: str) -> bool:
        """Whether a pattern without braces, relative to `folder`, matches the file at `location`."""
        prefix = posixpath.join(folder, "")
        return location.startswith(prefix) and self._matches_path(pattern, location.removeprefix(prefix))

    def names(self) -> PartNames:
        names = self._names
        if names is None:
            names = self._names = PartNames(self._patterns(strict=False), self._store_at)
        return names

    # The next four methods are for subclasses to override.

    @abstractmethod
    def _patterns(self, strict: bool) -> list[FolderPattern]:
        """Turn `locations` into patterns. `strict` is true for a listing, and false for reading."""

    def _expands_early(self, text: str) -> bool:
        """Whether `locations` expands the braces. It must if they choose the root or the bucket."""
        return text.startswith("{") or re.match(r"\w+://[^/]*\{", text) is not None

    def _matches_path(self, pattern: str, path: str) -> bool:
        return pattern == path or (has_wildcard(pattern) and glob_matcher(pattern)(path))

    def _list_matches(self, store: Store, pattern: str) -> list[FileInfo] | None:
        """Return the files that a pattern without braces matches, or None if it is the name of one file."""
        return matching_files(store, pattern, self.key) if is_glob(store, pattern) else None

    def _expand(self, patterns: Sequence[FolderPattern]) -> tuple[list[FileInFolder], FileInfos]:
        """Return every file that the patterns name, and the metadata of those that a listing found."""
        files: list[FileInFolder] = []
        infos: FileInfos = {}
        for folder, rest, _ in patterns:
            store = self._store_at(folder)
            for pattern in expand_braces(rest, self.key):
                matches = self._list_matches(store, pattern)
                if matches is None:
                    files.append(FileInFolder(folder, pattern))
                    continue
                for info in matches:
                    if not is_junk(info.name) and not is_unfinished(info.name, pattern):
                        files.append(FileInFolder(folder, info.name))
                        infos[files[-1]] = info
            if len(files) > MAX_FILES:
                raise ConfigError(f"{self.key}: stands for more than {MAX_FILES:,} files; check its ranges")
        return files, infos

    def _missing_error(
        self, files: Sequence[FileInFolder], infos: FileInfos, patterns: Sequence[FolderPattern]
    ) -> ConfigError:
        first, *others = [file for file in files if file in infos and infos[file] is None]
        problem = f"{self.key}: {self._store_at(first.folder).url(first.path)} does not exist"
        if others:
            at_least = "" if all(file in infos for file in files) else "at least "
            problem += f" (nor do {at_least}{len(others)} more of the {len(files)} {self.key})"
        for pattern in patterns:
            if pattern.wdinfo and (pattern.folder, pattern.rest) == first:
                return ConfigError(f"{problem}; {pattern.wdinfo} lists it, so check local_root_path")
        return ConfigError(f"{problem}; correct the path")

    def _store_at(self, folder: str) -> Store:
        if folder not in self._stores:
            self._stores[folder] = open_store(folder, self._options)
        return self._stores[folder]
