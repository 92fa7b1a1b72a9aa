"""The records of one source, by number."""

from collections.abc import Sequence
from typing import Protocol

from batchserver.config.schema import WeightedSource
from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record
from batchserver.datasets.orders import Buckets
from batchserver.index import Snapshot
from batchserver.pipelines.base import Pipeline


class Shelf(Protocol):
    name: str
    """Empty outside a mixture."""
    weight: int
    fingerprint: str
    count: int
    buckets: Buckets | None

    def read(self, numbers: Sequence[int], needs: Needs) -> list[tuple[str, Record | BadRecord]]:
        """Each record with its name. Thread-safe."""


class StoredShelf:
    def __init__(self, entry: WeightedSource, snapshot: Snapshot) -> None:
        self.name, self.weight = entry.name, entry.weight
        self.fingerprint, self.count = snapshot.fingerprint, len(snapshot)
        self.buckets = Buckets(snapshot.bucket_sizes) if snapshot.buckets else None
        self._source, self._snapshot = entry.source, snapshot

    def read(self, numbers: Sequence[int], needs: Needs) -> list[tuple[str, Record | BadRecord]]:
        entries = self._snapshot.entries(numbers)
        records = self._source.read(entries, needs)
        return [(entry.name, record) for entry, record in zip(entries, records, strict=True)]


class NumberedShelf:
    """The items of a pipeline that needs no source."""

    def __init__(self, pipeline: Pipeline, count: int) -> None:
        self.name, self.weight, self.count = "", 0, count
        self.fingerprint = digest_of(["items", count, pipeline.selection_identity()])
        self.buckets: Buckets | None = None

    def read(self, numbers: Sequence[int], needs: Needs) -> list[tuple[str, Record | BadRecord]]:
        return [(str(i), Record(str(i), metadata={"key": str(i), "index": i})) for i in numbers]
