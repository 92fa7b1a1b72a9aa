"""Finds which Arrow files in a folder of the `datasets` library are data, and their splits."""

import json
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from batchserver.core.errors import ConfigError
from batchserver.sources.base import Part
from batchserver.sources.files.globs import NoMatch
from batchserver.sources.files.splits import SplitFiles
from batchserver.storage.base import Span, Store

# `Dataset.map` and `filter` leave their results beside the dataset's own files.
_DERIVED = re.compile(r"cache-[0-9a-f]{16}(?:_[0-9]{5}_of_[0-9]{5})?\.arrow")
# The library's cache has NAME-SPLIT.arrow or NAME-SPLIT-00000-of-00005.arrow. A split's name has no dash.
_NUMBERS = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=\.arrow$)")


class _FolderManifest(NamedTuple):
    """What the library's JSON files say about one folder."""

    saved_files: frozenset[str] | None = None
    """The files that `save_to_disk` last wrote. Files from earlier saves may still be in the folder."""
    cached_splits: frozenset[str] = frozenset()
    """The splits that `load_dataset` wrote, if the folder is in the library's cache."""

    def cached_split(self, file: str) -> str | None:
        split = _NUMBERS.sub("", file).removesuffix(".arrow").rpartition("-")[2]
        return split if split in self.cached_splits and "-" in file else None

    def owns(self, file: str) -> bool:
        if self.saved_files is not None:
            return file in self.saved_files
        # A download of a `save_to_disk` folder may lack state.json, and its files are called data-*.arrow.
        if self.cached_splits and _NUMBERS.sub("", file) != "data.arrow":
            return self.cached_split(file) is not None
        return not _DERIVED.fullmatch(file)


class ArrowFiles(SplitFiles):
    """A folder or a wildcard matches only the files that the library would load."""

    def __init__(self, written: Sequence[str], options: Mapping[str, str], split: str | None) -> None:
        super().__init__(written, options, ".arrow", split)
        self._folders: dict[str, _FolderManifest] = {}

    def parts(self) -> list[Part]:
        self._folders = {}
        named = set(self.locations())
        listed = super().parts()
        parts = [
            part
            for part in listed
            if self.url(part) in named or self._folder_of(part).owns(posixpath.basename(part.name))
        ]
        if not parts:
            raise NoMatch(
                f"files: it matches only files that `datasets` does not load with their folder, such as "
                f"{self.url(listed[0])}; to read them, list them by name in `files`"
            )
        return parts

    def split_of(self, part: Part) -> str | None:
        cached = self._folder_of(part).cached_split(posixpath.basename(part.name))
        return cached or super().split_of(part)

    def _folder_of(self, part: Part) -> _FolderManifest:
        store, path = self.locate(part)
        folder = posixpath.dirname(path)
        url = store.url(folder)
        if url not in self._folders:
            saved = _read_names(store, posixpath.join(folder, "state.json"), _saved_files)
            # `save_to_disk` copies dataset_info.json, whose splits then describe the original dataset.
            info = posixpath.join(folder, "dataset_info.json")
            splits = _read_names(store, info, _splits) if saved is None else None
            self._folders[url] = _FolderManifest(saved, splits or frozenset())
        return self._folders[url]


def _saved_files(state: Any) -> frozenset[str]:
    return frozenset(file["filename"] for file in state["_data_files"])


def _splits(info: Any) -> frozenset[str]:
    return frozenset(info.get("splits") or ())


def _read_names(store: Store, path: str, names_in: Callable[[Any], frozenset[str]]) -> frozenset[str] | None:
    """Read the names from one of the library's JSON files. Return None if the file does not exist."""
    if store.stat(path) is None:
        return None
    try:
        return names_in(json.loads(store.read([Span(path)])[0]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ConfigError(
            f"{store.url(path)} does not list the dataset's files; save the dataset again, or remove it"
        ) from None
