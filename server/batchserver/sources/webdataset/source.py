"""Tar shards in the WebDataset layout, read where they lie."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, BinaryIO, ClassVar

from pydantic import ByteSize, Field

from batchserver.core.errors import BadRecord, ReadError
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, ScanReporter, ignore_report
from batchserver.core.runtime.threads import map_in_threads
from batchserver.core.settings import Size
from batchserver.formats.archives.compression import unpacked
from batchserver.sources.base import Found, IndexEntry, Part, SourceTraits
from batchserver.sources.families import ShardedSource
from batchserver.sources.files import patterns as shard_patterns
from batchserver.sources.files.file_sets import check_file_set
from batchserver.sources.files.ranges import left_in_storage
from batchserver.sources.files.shard_files import FilePatterns, ShardFiles
from batchserver.sources.files.sidecars import SIDECAR
from batchserver.sources.files.spool import DEFAULT_SPOOL_SIZE, Spool, too_large
from batchserver.sources.webdataset.reading import (
    ON_DISK,
    OVER_NETWORK,
    RangeRead,
    StoredField,
    WantedRecord,
    finish_records,
    plan_reads,
    read_unpacked,
    require_listed_file,
)
from batchserver.sources.webdataset.scanning import (
    KEY_AGAIN,
    NO_KEY,
    NOT_JSON,
    UNREADABLE_SHARD,
    ShardScan,
)
from batchserver.storage import StorageOptions
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import changed_file

_RUNS_AT_A_GLANCE = 100


class WebDataset(ShardedSource):
    stored_name: ClassVar[str] = "WebDataset"
    traits = SourceTraits(
        scan_rules=3,
        harmless_reasons={KEY_AGAIN, NO_KEY, NOT_JSON, SIDECAR},
        unreadable_file_reasons=UNREADABLE_SHARD,
        scans_in_processes=True,
    )

    shards: FilePatterns
    """Brace patterns (`::` joins them), globs, folders, files, or NeMo's wdinfo `.pkl` files."""
    local_root_path: str | None = None
    """What the paths in a wdinfo file are relative to; by default its own folder."""
    storage_options: StorageOptions = Field(default_factory=dict)
    spool_dir: str | None = None
    """Where compressed shards are unpacked."""
    spool_size: Size = ByteSize(DEFAULT_SPOOL_SIZE)

    @cached_property
    def _files(self) -> ShardFiles:
        return ShardFiles(self.shards, self.storage_options, self.local_root_path)

    @cached_property
    def _spool(self) -> Spool:
        return Spool.at(self.spool_dir, self.spool_size)

    def location(self) -> Any:
        root = self.local_root_path and shard_patterns.absolute(self.local_root_path)
        return {"shards": self._files.locations(), "local_root_path": root}

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        return self._files.parts(known)

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        return self._scan(part, needs, report, most_runs=None)

    def glance(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        """A scan gives nothing before the shard's end. In an unsorted shard, these may lack fields."""
        return self._scan(part, needs, report, most_runs=_RUNS_AT_A_GLANCE)

    def scan_start(self, part: Part, needs: Needs) -> Iterator[Found]:
        return self.glance(part, needs, ignore_report)

    def _scan(self, part: Part, needs: Needs, report: ScanReporter, most_runs: int | None) -> Iterator[Found]:
        store, path = self._files.locate(part)
        require_listed_file(store, path, part)
        try:
            with _open_for_scan(store, path, part, needs) as file:
                content = unpacked(file)
                yield from ShardScan(part.name, content or file, needs, report).samples(most_runs)
        except OSError as error:
            raise ReadError(f"cannot read {store.url(path)}: {error}; check its mount") from error
        if content is not None and content.tell() > self.spool_size:
            raise too_large(store.url(path), self.spool_size)

    def missing_parts(self, parts: Sequence[Part]) -> list[str]:
        return check_file_set(self._files, parts, "shards")

    def part_file(self, part: Part) -> tuple[Store, str]:
        return self._files.locate(part)

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        return (self._files.is_named(entry.part) for entry in entries)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        wanted = [WantedRecord(entry, needs) for entry in entries]
        by_shard: dict[tuple[Part, int], list[WantedRecord]] = defaultdict(list)
        for entry, record in zip(entries, wanted, strict=True):
            compressed = entry.locator[0]
            by_shard[entry.part, compressed].append(record)

        by_store: dict[Store, list[tuple[Span, RangeRead]]] = defaultdict(list)
        for (part, compressed), records in by_shard.items():
            store, path = self._files.locate(part)
            if compressed:
                self._read_spooled(store, path, part, plan_reads(records, ON_DISK))
                continue
            joining = ON_DISK if store.local_path("") else OVER_NETWORK
            for read in plan_reads(records, joining):
                span = Span(path, read.start, read.end - read.start, part.size, part.stamp)
                by_store[store].append((span, read))
        # A store overlaps its own requests, but those of several stores must be overlapped here.
        remote_stores = sum(store.local_path("") is None for store in by_store)
        if remote_stores > 1:
            list(map_in_threads(lambda store: _read_ranges(store, by_store[store]), by_store))
        else:
            for store, reads in by_store.items():
                _read_ranges(store, reads)
        return finish_records(wanted, self._left_in_storage)

    def _left_in_storage(self, entry: IndexEntry, member: StoredField, head: bytes) -> RangedBytes:
        part = entry.part
        store, path = self._files.locate(part)
        data_start = member.end - member.size
        compressed = entry.locator[0]
        if not compressed:
            return left_in_storage(store, Span(path, data_start, member.size, part.size, part.stamp), head)

        def fetch(start: int, end: int) -> bytes:
            [data] = read_unpacked(self._spool, store, path, part, [(data_start + start, data_start + end)])
            if len(data) < end - start:
                raise changed_file(store.url(path), f"has changed: {entry.name} is not as it was indexed")
            return data

        # It may have left the spool by then, and unpacking it again is a long wait.
        return RangedBytes(member.size, head, fetch, is_remote=True)

    def _read_spooled(self, store: Store, path: str, part: Part, reads: Sequence[RangeRead]) -> None:
        contents = read_unpacked(self._spool, store, path, part, [(read.start, read.end) for read in reads])
        for read, data in zip(reads, contents, strict=True):
            read.deliver(data, store.url(path))


def _open_for_scan(store: Store, path: str, part: Part, needs: Needs) -> BinaryIO:
    """A store reads far ahead, which suits small members, but would fetch most of every video."""
    if needs.ranged and store.local_path("") is None:
        return left_in_storage(store, Span(path, file_size=part.size), b"").open()
    return store.open(path)


def _read_ranges(store: Store, reads: Sequence[tuple[Span, RangeRead]]) -> None:
    for (span, read), data in zip(reads, store.read([span for span, _ in reads]), strict=True):
        read.deliver(data, store.url(span.name))
