"""Compares the name that a table gives a file with the name that the file has.

The two often differ. People list ids without extensions, macOS stores names in another Unicode form, Windows
ignores letter case, and a spreadsheet turns `0007` into `7` or `7.0`. Names that differ only in these ways
have the same *loose name*. Several files may share one, so `closest` then prefers the nearest spelling.
"""

import contextlib
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

from batchserver.sources.files.sidecars import (
    ARRAY_EXTENSIONS,
    PICTURE_EXTENSIONS,
    UNDECODED_IMAGE_EXTENSIONS,
)
from batchserver.storage.base import CannotList, Store

_EXTENSIONS = frozenset((*PICTURE_EXTENSIONS, *UNDECODED_IMAGE_EXTENSIONS, *ARRAY_EXTENSIONS))
# 3.000 is not accepted as 3, since it may mean 3000.
_WHOLE_NUMBER = re.compile(r"([0-9]+)(?:[.,]0{1,2})?")


def plain_path(text: str) -> str:
    """Return a path without padding, backslashes, a leading slash, or steps such as `./`."""
    text = text.strip()
    if "/" not in text and "\\" not in text:
        return text
    return posixpath.normpath(text.replace("\\", "/")).lstrip("/")


def without_extension(path: str) -> str:
    """Remove the extensions of images, videos and arrays. Any other dot may be a part of an id."""
    while (dot := path.rfind(".")) > 0 and path[dot:].lower() in _EXTENSIONS:
        path = path[:dot]
    return path


def loose_name(path: str) -> str:
    stem = without_extension(path)
    stem = stem.lower() if stem.isascii() else _folded(stem)
    folder, slash, base = stem.rpartition("/")
    if number := _WHOLE_NUMBER.fullmatch(base):
        return f"{folder}{slash}{number[1].lstrip('0') or '0'}"
    return stem


def closest(name: str, candidates: Sequence[str]) -> list[int]:
    """Return the positions of the candidates that are nearest to `name`. All have its loose name."""
    if len(candidates) > 1:
        for form in (str, _composed, _composed_stem, _folded, _folded_stem):
            wanted = form(name)
            if same := [at for at, candidate in enumerate(candidates) if form(candidate) == wanted]:
                return same
    return list(range(len(candidates)))


class FileFinder:
    """Finds the files that a table's paths mean, when no file has such a path exactly.

    It keeps the names in each folder that it has listed, so use each instance for one scan. `listed` returns
    all of the table's paths. A file that one row names is never taken for the missing file of another.
    """

    def __init__(self, store: Store, listed: Callable[[], Container[str]] = frozenset) -> None:
        self._store = store
        self._listed = listed
        self._folders: dict[str, dict[str, list[str]]] = {}

    def find(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the file of each path that fits exactly one."""
        return {path: file for path in paths if (file := self._find(path))}

    def _find(self, path: str) -> str | None:
        folder, name = posixpath.split(path)
        if folder not in self._folders:
            self._folders[folder] = self._by_loose_name(folder)
        files = self._folders[folder].get(loose_name(name), [])
        # `a.png` is not the missing `a.jpg`, and may be its mask.
        if not (same := [file for file in files if _folded(file) == _folded(path)]):
            samples = [file for file in files if without_extension(file) != file]
            pictures = [file for file in samples if not file.lower().endswith(ARRAY_EXTENSIONS)]
            same = (pictures or samples) if without_extension(path) == path else []
        nearest = closest(path, same)
        if len(nearest) != 1:
            return None
        file = same[nearest[0]]
        stem = without_extension(file)
        return file if stem == path or (file not in self._listed() and stem not in self._listed()) else None

    def _by_loose_name(self, folder: str) -> dict[str, list[str]]:
        files: dict[str, list[str]] = defaultdict(list)

        def note(path: str) -> bool:
            files[loose_name(posixpath.basename(path))].append(path)
            return False  # This saves a `stat`.

        for spelling in self._spellings(folder) if self._store.can_list else ():
            with contextlib.suppress(CannotList):
                list(self._store.list(spelling, keep=note))
            if files:
                break
        return files

    def _spellings(self, folder: str) -> list[str]:
        """Return the names that a folder may have. Object storage lists no folders, so it gets guesses."""
        path = self._store.local_path(folder)
        if path is None:
            return list(
                dict.fromkeys(
                    [folder, _composed(folder), unicodedata.normalize("NFD", folder), folder.lower()]
                )
            )
        parent, name = posixpath.split(folder)
        if not name or os.path.isdir(path):
            return [folder]
        found = []
        for spelling in self._spellings(parent):
            with contextlib.suppress(OSError):
                names = os.listdir(self._store.local_path(spelling))
                found += [posixpath.join(spelling, each) for each in names if _folded(each) == _folded(name)]
        return found if len(found) == 1 else []


def _folded(text: str) -> str:
    return _composed(_composed(text).casefold())


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _composed_stem(path: str) -> str:
    return _composed(without_extension(path))


def _folded_stem(path: str) -> str:
    return _folded(without_extension(path))
