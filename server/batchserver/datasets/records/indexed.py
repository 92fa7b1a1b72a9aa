"""A source together with one snapshot of it: a fixed number of records, read by number."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from batchproto.doubts import Doubt
from batchserver.config.schema import WeightedSource
from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record
from batchserver.datasets.orders import Buckets
from batchserver.datasets.records.source_files import SourceFiles
from batchserver.index import Rescanner, Snapshot
from batchserver.pipelines.base import Pipeline
from batchserver.sources.base import IndexEntry, Part
from batchserver.sources.renaming import Renaming


class IndexedSource(Protocol):
    """Its methods are thread-safe."""

    name: str
    """Empty outside a mixture."""
    weight: int
    fingerprint: str
    count: int
    buckets: Buckets | None
    snapshot: Snapshot | None
    """None for the items of a pipeline that needs no source."""
    files: SourceFiles | None
    """None for those items too."""

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        """What the index knows of these records, such as their names. It reads no record."""

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]: ...


def qualified(source: str, record: str) -> str:
    """A record's name within its dataset. In a mixture, that begins with its source's name."""
    return f"{source}:{record}" if source else record


def scan_doubts(source: IndexedSource) -> list[Doubt]:
    """What the index found doubtful in it."""
    if source.snapshot is None:
        return []
    return [
        dataclasses.replace(doubt, names=tuple(qualified(source.name, name) for name in doubt.names))
        for doubt in source.snapshot.doubts
    ]


class StoredRecords:
    def __init__(
        self, configured: WeightedSource, snapshot: Snapshot, pipeline: Pipeline | None = None
    ) -> None:
        self.name = configured.name
        self.weight = configured.weight
        self.fingerprint = snapshot.fingerprint
        self.count = len(snapshot)
        self.buckets = Buckets(snapshot.bucket_sizes) if snapshot.buckets else None
        self.snapshot: Snapshot | None = snapshot
        self._snapshot = snapshot
        self._source = configured.source
        rescanner = None
        if pipeline is not None:
            rescanner = Rescanner(snapshot, self._source, pipeline)
            snapshot.repair = rescanner.repair
        self._files = SourceFiles(self._source, snapshot, rescanner)
        self.files: SourceFiles | None = self._files

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        return self._snapshot.entries(numbers)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        entries = self._files.restamped(entries)
        with self._files.reading():
            return self._read(entries, needs)

    def _read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        if not self._source.fields:
            return self._source.read(entries, needs)
        renaming = Renaming(self._source.fields, needs)
        records = self._source.read(entries, renaming.stored_needs)
        return [renaming.record(record) if isinstance(record, Record) else record for record in records]


class NumberedItems:
    """The items of a pipeline that needs no source. An item's locator is its number."""

    _PART = Part("items", 0, "")

    def __init__(self, pipeline: Pipeline, count: int) -> None:
        self.name = ""
        self.weight = 0
        self.fingerprint = digest_of(["items", count, pipeline.selection_identity()])
        self.count = count
        self.buckets: Buckets | None = None
        self.snapshot: Snapshot | None = None
        self.files: SourceFiles | None = None

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        return [IndexEntry(self._PART, 0, str(number), number) for number in numbers]

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        return [Record(item.name, metadata={"key": item.name, "index": item.locator}) for item in entries]
