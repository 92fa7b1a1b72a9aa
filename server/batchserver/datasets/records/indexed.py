"""Joins a source with one of its snapshots, which gives it a fixed list of numbered records."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise, starmap

from batchproto.data_warnings import DataWarning
from batchserver.config.schema import WeightedSource
from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record
from batchserver.datasets.orders import BucketRanges
from batchserver.datasets.records.source_files import SourceFiles
from batchserver.index import Rescanner, Snapshot
from batchserver.index.joins import joined_source
from batchserver.pipelines.base import Pipeline
from batchserver.sources.base import IndexEntry, Part
from batchserver.sources.renaming import Renaming


class IndexedSource(ABC):
    """Records that are numbered from 0 to `count - 1`. All methods are thread-safe."""

    fingerprint: str
    count: int
    name = ""
    """The source's name in a mixture. Any other source has an empty name."""
    weight = 0
    buckets: BucketRanges | None = None
    snapshot: Snapshot | None = None
    """None for the items of a pipeline that needs no source. The same is true of `files`."""
    files: SourceFiles | None = None

    @abstractmethod
    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        """Look up these records' names and locations in the index. No record is read."""

    @abstractmethod
    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]: ...

    def numbers_by_bucket(self) -> dict[tuple[int, ...], range]:
        """Return the numbers of the records in each bucket. Without buckets, the only key is `()`."""
        if self.snapshot is None or self.buckets is None:
            return {(): range(self.count)}
        return dict(zip(self.snapshot.buckets, starmap(range, pairwise(self.buckets.starts)), strict=True))


def qualified(source: str, record: str) -> str:
    """Return a record's name within its dataset. In a mixture, it begins with the source's name."""
    return f"{source}:{record}" if source else record


def scan_warnings(source: IndexedSource) -> list[DataWarning]:
    """Return the data warnings from the source's scan."""
    if source.snapshot is None:
        return []
    return [
        dataclasses.replace(warning, names=tuple(qualified(source.name, name) for name in warning.names))
        for warning in source.snapshot.warnings
    ]


class SnapshotRecords(IndexedSource):
    """The records of a snapshot, without access to their source. This is all that a prepared copy needs."""

    snapshot: Snapshot

    def __init__(self, configured: WeightedSource, snapshot: Snapshot) -> None:
        self.name = configured.name
        self.weight = configured.weight
        self.fingerprint = snapshot.fingerprint
        self.count = len(snapshot)
        self.buckets = BucketRanges(snapshot.bucket_sizes) if snapshot.buckets else None
        self.snapshot = snapshot

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        return self.snapshot.entries(numbers)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        raise NotImplementedError("a prepared copy holds no source records")


class StoredRecords(SnapshotRecords):
    """The records of a configured source."""

    files: SourceFiles

    def __init__(
        self, configured: WeightedSource, snapshot: Snapshot, pipeline: Pipeline | None = None
    ) -> None:
        """With `pipeline`, a part whose table is damaged, or whose file was copied, can be scanned again."""
        super().__init__(configured, snapshot)
        self._source = snapshot.local(configured.source)
        self._joined = joined_source(snapshot.files, self._source, snapshot.joins)
        rescanner = None
        if pipeline is not None:
            rescanner = Rescanner(snapshot, self._source, pipeline)
            snapshot.repair = rescanner.repair
        self.files = SourceFiles(self._source, snapshot, rescanner)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        entries = self.files.restamped(entries)
        with self.files.reading():
            return self._read(entries, needs)

    def _read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        if not self._source.fields:
            return self._joined.read(entries, needs)
        renaming = Renaming(self._source.fields, needs)
        records = self._joined.read(entries, renaming.stored_needs)
        return [renaming.record(record) if isinstance(record, Record) else record for record in records]


class NumberedItems(IndexedSource):
    """The items of a pipeline that needs no source. An item's locator is its number."""

    _PART = Part("items", 0, "")

    def __init__(self, pipeline: Pipeline, count: int) -> None:
        self.fingerprint = digest_of(["items", count, pipeline.selection_identity()])
        self.count = count

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        return [IndexEntry(self._PART, 0, str(number), number) for number in numbers]

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        return [Record(item.name, metadata={"key": item.name, "index": item.locator}) for item in entries]
