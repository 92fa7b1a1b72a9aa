"""The files that a config's patterns name: listing them, and finding a stored snapshot's again."""

import contextlib
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.sources.base import Part
from batchserver.sources.files import patterns as shard_patterns
from batchserver.sources.files.listing import list_shards
from batchserver.sources.files.naming import ShardNames
from batchserver.sources.files.patterns import Pattern
from batchserver.storage import open_store
from batchserver.storage.base import Store
from batchserver.storage.named_files import refuse_hub_name


def _one_or_many(patterns: Any) -> Any:
    listed = patterns if isinstance(patterns, list | tuple) else [patterns]
    return [os.fspath(pattern) if isinstance(pattern, os.PathLike) else pattern for pattern in listed]


FilePatterns = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
"""The type of a key that names files as `shards` does."""


class ShardFiles:
    """Tar shards. Thread-safe."""

    suffix = ".tar"

    def __init__(
        self, spellings: Sequence[str], options: Mapping[str, str], wdinfo_root: str | None = None
    ) -> None:
        self._spellings = spellings
        self._options = options
        self._wdinfo_root = wdinfo_root
        self._stores: dict[str, Store] = {}
        self._names: ShardNames | None = None

    def locations(self) -> list[str]:
        return shard_patterns.locations(self._spellings)

    def parts(self, known: Container[str]) -> list[Part]:
        patterns = self._patterns(strict=True)
        self._names = None
        return list_shards(patterns, self._store_at, known, self.suffix)

    def locate(self, part: Part) -> tuple[Store, str]:
        try:
            folder, path = self.names().locate(part)
        except SourceChanged:
            self._names = None  # a wdinfo file may be back by the next request
            raise
        return self._store_at(folder), path

    def is_named(self, part: Part) -> bool:
        """Files for training and validation often share a folder, so one that is there proves nothing."""
        try:
            names = self.names()
            return names.is_named(names.locate(part))
        except (ConfigError, SourceChanged):
            return False

    def _patterns(self, strict: bool) -> list[Pattern]:
        return shard_patterns.patterns(self._spellings, self._wdinfo_root, self._options, strict=strict)

    def names(self) -> ShardNames:
        names = self._names
        if names is None:
            names = self._names = ShardNames(self._patterns(strict=False), self._store_at)
        return names

    def _store_at(self, folder: str) -> Store:
        if folder not in self._stores:
            self._stores[folder] = open_store(folder, self._options)
        return self._stores[folder]

    def __getstate__(self) -> dict[str, Any]:
        """A source travels to the processes that scan it, and open stores cannot."""
        return {**vars(self), "_stores": {}, "_names": None}


class FilesOfType(ShardFiles):
    """What a `files` key names. A folder stands for the files with one suffix, at any depth."""

    def __init__(self, spellings: Sequence[str], options: Mapping[str, str], suffix: str) -> None:
        super().__init__(spellings, options)
        self.suffix = suffix

    def locations(self) -> list[str]:
        for spelling in self._spellings:
            try:
                refuse_hub_name(spelling)
            except ValueError as error:
                raise ConfigError(f"files: {error}") from None
        if not any(spelling.strip() for spelling in self._spellings):
            raise ConfigError(f"files: is empty; name a folder, or files as in /data/train-*{self.suffix}")
        with _under_the_files_key():
            return super().locations()

    def parts(self, known: Container[str]) -> list[Part]:
        with _under_the_files_key():
            return super().parts(known)

    def _patterns(self, strict: bool) -> list[Pattern]:
        return [shard_patterns.of_type(location, self.suffix) for location in self.locations()]


@contextlib.contextmanager
def _under_the_files_key() -> Iterator[None]:
    """A complaint about a pattern begins with the config's key."""
    try:
        yield
    except ConfigError as error:
        key, _, complaint = str(error).partition(": ")
        if key != "shards":
            raise
        raise type(error)(f"files: {complaint}") from None
