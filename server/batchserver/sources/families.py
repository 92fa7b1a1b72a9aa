"""Optional base classes for sources, one for each way in which records commonly lie in files.

Each adds the methods that the index and the cache need for that layout. A source may also subclass `Source`
directly, as `jsonl` does. `labelled.py` has a further base class, for sources whose classes have names.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from pydantic import ByteSize, Field

from batchserver.core.json_columns import Column
from batchserver.core.records import Needs, ScanReporter, ignore_report
from batchserver.core.settings import Size
from batchserver.sources.base import Found, IndexEntry, Part, Source
from batchserver.sources.files.completeness import missing_files
from batchserver.sources.files.file_set import FileSet
from batchserver.sources.files.spool import DEFAULT_SPOOL_SIZE, Spool
from batchserver.storage import StorageOptions
from batchserver.storage.base import Store


class ShardedSource(Source):
    """Each part is one file that holds many records, and `read` requires it to have the part's stamp.

    A subclass provides `_files`, `location`, `scan` and `read`. The cache follows `part_file`, so
    `entry_files` is not required.
    """

    stores_fields_in_index: ClassVar[bool] = False
    """Whether `read` combines values from the index with bytes from the file. A file that has a new stamp is
    then scanned again before it is read, since a rewritten file could pair the values with other bytes."""

    storage_options: StorageOptions = Field(default_factory=dict)
    """Credentials and other settings for object storage."""
    spool_dir: str | None = None
    """The folder for data that must be unpacked before it is read. The default is
    `~/.cache/batchserver/spool`.
    """
    spool_size: Size = ByteSize(DEFAULT_SPOOL_SIZE)
    """The size limit of that folder. When it is full, the least recently used file is removed."""

    @cached_property
    @abstractmethod
    def _files(self) -> FileSet:
        """The files that the config names."""

    @cached_property
    def _spool(self) -> Spool:
        return Spool.at(self.spool_dir, self.spool_size)

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        return self._files.parts()

    def part_file(self, part: Part) -> tuple[Store, str]:
        """Return the store and the name of the part's file."""
        return self._files.locate(part)

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        return (self._files.is_named(entry.part) for entry in entries)

    def missing_parts(self, parts: Sequence[Part]) -> list[str]:
        return missing_files(self._files, parts)

    def scan_start(self, part: Part, needs: Needs) -> Iterator[Found]:
        """Yield the first records of a part. Override it if `scan` yields nothing before the file's end."""
        return self.scan(part, needs, ignore_report)


class Alike(NamedTuple):
    """Records that have the same fields, and no metadata but their names."""

    names: Column
    fields: Collection[str]
    locator: Any
    """The locator of all of them, with a `Column` in place of each value that differs."""


class Run(NamedTuple):
    """Neighbouring records of a scan. Use either of the two forms."""

    records: Iterable[Found]
    alike: Callable[[], Alike | None] = lambda: None
    """Returns the same records at a third of the cost, if they are alike and `records` would report none."""


class ListedSource(Source):
    """A list or table names each record's files, so a part's stamp says nothing about those files.

    The index therefore checks at every start that some of them exist, and servers compare a digest of a few.
    """

    @abstractmethod
    def file_sizes(self, part: Part, names: Collection[str]) -> dict[str, int | None]:
        """Return the current sizes of files that the part lists, with None for a missing file.

        The index remembers the files that were missing or damaged, and scans the part again when one of them
        has appeared or changed its size.
        """

    def scan_runs(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Run]:
        """Yield the records of `scan` in runs."""
        yield Run(self.scan(part, needs, report))


class TreeSource(Source):
    """The records are the files in a tree of folders."""

    @abstractmethod
    def check_index_dir(self, path: str) -> None:
        """Raise `ConfigError` if an index in the local folder `path` would be mistaken for data."""

    def stamp_covers_files(self, part: Part) -> bool:
        """Whether the part's stamp changes whenever one of its files does. The cache then skips `stat`."""
        return False


def restamped(source: Source, part: Part) -> Part:
    """Return a stored snapshot's part with its file's current stamp, which differs if the data was copied."""
    if not isinstance(source, ShardedSource):
        return part
    store, name = source.part_file(part)
    info = store.stat(name)
    return replace(part, stamp=info.stamp) if info else part


def scan_start(source: Source, part: Part, needs: Needs) -> Iterator[Found]:
    """Scan a part for a caller that wants only its first records, and wants them soon."""
    if isinstance(source, ShardedSource):
        return source.scan_start(part, needs)
    return source.scan(part, needs, ignore_report)
