"""The `webdataset` source: tar shards, read in place by byte ranges.

A part is a shard. `shards.py` lists the shards, `scanning.py` finds the samples in one, `reading.py` reads
them back, and `fields.py` has the rules that turn member names into fields.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, BinaryIO, ClassVar

from batchserver.core.errors import BadRecord, ReadError
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, ScanReporter, ignore_report
from batchserver.formats.archives.compression import unpacked
from batchserver.sources.base import Found, IndexEntry, Part, SourceTraits
from batchserver.sources.families import ShardedSource
from batchserver.sources.files.file_set import FilePatterns
from batchserver.sources.files.joined_reads import JoinedRead, fetch, plan_reads
from batchserver.sources.files.patterns import absolute
from batchserver.sources.files.ranges import left_in_storage
from batchserver.sources.files.sidecars import SIDECAR
from batchserver.sources.files.spool import too_large
from batchserver.sources.webdataset.reading import (
    JOIN_POLICY,
    IndexedMember,
    MemberRequest,
    RecordRequest,
    deliver,
    finish_records,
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
from batchserver.sources.webdataset.shards import TarShards
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import changed_file

_RUNS_AT_START = 100


class WebDataset(ShardedSource):
    stored_name: ClassVar[str] = "WebDataset"
    traits = SourceTraits(
        scan_rules=4,
        harmless_reasons={KEY_AGAIN, NO_KEY, NOT_JSON, SIDECAR},
        unreadable_file_reasons=UNREADABLE_SHARD,
        scans_in_processes=True,
    )

    shards: FilePatterns
    """A file, folder or pattern, or a list of them."""
    local_root_path: str | None = None
    """The folder that the paths in a wdinfo file start from. The default is that file's own folder."""

    @cached_property
    def _files(self) -> TarShards:
        return TarShards(self.shards, self.storage_options, self.local_root_path)

    def location(self) -> Any:
        root = self.local_root_path and absolute(self.local_root_path)
        return {"shards": self._files.locations(), "local_root_path": root}

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        return self._scan(part, needs, report, max_runs=None)

    def scan_start(self, part: Part, needs: Needs) -> Iterator[Found]:
        """In an unsorted shard, these records may lack fields that are stored further on."""
        return self._scan(part, needs, ignore_report, max_runs=_RUNS_AT_START)

    def _scan(self, part: Part, needs: Needs, report: ScanReporter, max_runs: int | None) -> Iterator[Found]:
        store, path = self._files.locate(part)
        require_listed_file(store, path, part)
        try:
            with _open_for_scan(store, path, part, needs) as file:
                content = unpacked(file)
                yield from ShardScan(part.name, content or file, needs, report).samples(max_runs)
        except OSError as error:
            raise ReadError(f"cannot read {store.url(path)}: {error}; check its mount") from error
        if content is not None and content.tell() > self.spool_size:
            raise too_large(store.url(path), self.spool_size)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        requests = [RecordRequest(entry, needs) for entry in entries]
        by_shard: dict[tuple[Part, bool], list[MemberRequest]] = defaultdict(list)
        for entry, request in zip(entries, requests, strict=True):
            is_compressed = entry.locator[0]
            by_shard[entry.part, is_compressed] += request.members

        in_place: list[JoinedRead[MemberRequest]] = []
        for (part, is_compressed), members in by_shard.items():
            store, path = self._files.locate(part)
            reads = plan_reads(store, path, part, members, JOIN_POLICY, spooled=is_compressed)
            if not is_compressed:
                in_place += reads
                continue
            ranges = [(read.start, read.end) for read in reads]
            for read, data in zip(reads, read_unpacked(self._spool, store, path, part, ranges), strict=True):
                deliver(read, data)
        fetch(in_place, deliver)
        return finish_records(requests, self._left_in_storage)

    def _left_in_storage(self, entry: IndexEntry, member: IndexedMember, head: bytes) -> RangedBytes:
        part = entry.part
        store, path = self._files.locate(part)
        data_start = member.end - member.size
        is_compressed = entry.locator[0]
        if not is_compressed:
            return left_in_storage(store, Span(path, data_start, member.size, part.size, part.stamp), head)

        def read_range(start: int, end: int) -> bytes:
            [data] = read_unpacked(self._spool, store, path, part, [(data_start + start, data_start + end)])
            if len(data) < end - start:
                raise changed_file(store.url(path), f"has changed: {entry.name} is not as it was indexed")
            return data

        # It counts as remote, because the shard may have to be unpacked again by the time it is read.
        return RangedBytes(member.size, head, read_range, is_remote=True)


def _open_for_scan(store: Store, path: str, part: Part, needs: Needs) -> BinaryIO:
    """Avoid a remote store's read-ahead if there are ranged fields: it would fetch most of every video."""
    if needs.ranged and store.local_path("") is None:
        return left_in_storage(store, Span(path, file_size=part.size), b"").open()
    return store.open(path)
