"""Reads many byte ranges of large files in few requests. Tar shards, zips and columnar files all use it.

`plan_reads` joins the wanted ranges of one file wherever one read is cheaper than two. `fetch` then makes the
reads of a whole batch, and passes each result to the caller, which cuts its ranges out and verifies them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

from batchserver.core.runtime.threads import map_in_threads
from batchserver.sources.base import Part
from batchserver.storage.base import Span, Store

_MAX_DISK_GAP = 16 << 10
_MAX_NETWORK_GAP = 1 << 20
_MAX_NETWORK_READ = 32 << 20


class ByteRange(Protocol):
    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


R = TypeVar("R", bound=ByteRange)


@dataclass(frozen=True)
class JoinPolicy:
    """The limits within which ranges are joined."""

    waste_share: float
    """The largest ratio of wasted to useful bytes in one read."""
    max_disk_read: int = 256 << 10
    """On a disk, cutting a range out of a longer read than this costs more than a second read."""
    waste_between: Callable[[Any, Any], int] | None = None
    """Counts the wasted bytes between two consecutive ranges. By default, the whole gap is waste."""


@dataclass(slots=True)
class JoinedRead(Generic[R]):
    """One request, from `start` to `end` of a file, that covers all of `ranges`."""

    store: Store
    path: str
    part: Part | None
    """If it is given, the file must have this part's size and stamp."""
    start: int
    end: int
    ranges: list[R]
    waste: int = 0


def plan_reads(
    store: Store, path: str, part: Part | None, ranges: Iterable[R], policy: JoinPolicy, spooled: bool = False
) -> list[JoinedRead[R]]:
    """Group the ranges of one file into reads. `spooled` means that a local copy of the file will be read."""
    on_disk = spooled or store.local_path("")
    max_gap = _MAX_DISK_GAP if on_disk else _MAX_NETWORK_GAP
    max_length = policy.max_disk_read if on_disk else _MAX_NETWORK_READ
    reads: list[JoinedRead[R]] = []
    for each in sorted(ranges, key=attrgetter("start")):
        if reads:
            last = reads[-1]
            if each.end <= last.end:  # For example, two values are in one Parquet page.
                last.ranges.append(each)
                continue
            gap = each.start - last.end
            length = each.end - last.start
            waste = policy.waste_between(last.ranges[-1], each) if policy.waste_between else gap
            waste = last.waste + waste if waste > 0 else last.waste
            if gap <= max_gap and length <= max_length and waste <= policy.waste_share * (length - waste):
                last.end = each.end
                last.waste = waste
                last.ranges.append(each)
                continue
        reads.append(JoinedRead(store, path, part, each.start, each.end, [each]))
    return reads


def fetch(
    reads: Iterable[JoinedRead[R]],
    deliver: Callable[[JoinedRead[R], bytes], None],
    bytes_per_round: float = math.inf,
) -> None:
    """Make the reads, and call `deliver` with each read and its bytes, possibly from several threads.

    A store is asked for about `bytes_per_round` at once, which bounds the memory that the reads hold.
    """
    by_store: dict[Store, list[JoinedRead[R]]] = defaultdict(list)
    for read in reads:
        by_store[read.store].append(read)

    def fetch_from(store: Store) -> None:
        for some, spans in _rounds(by_store[store], bytes_per_round):
            for read, data in zip(some, store.read(spans), strict=True):
                deliver(read, data)

    # A store overlaps its own requests, so threads are needed only to overlap those of several stores.
    remote_stores = sum(store.local_path("") is None for store in by_store)
    list(map_in_threads(fetch_from, by_store) if remote_stores > 1 else map(fetch_from, by_store))


def _rounds(reads: list[JoinedRead[R]], max_bytes: float) -> Iterator[tuple[list[JoinedRead[R]], list[Span]]]:
    first = 0
    spans: list[Span] = []
    size = 0
    for count, read in enumerate(reads, 1):
        expected = (read.part.size, read.part.stamp) if read.part else (None, None)
        spans.append(Span(read.path, read.start, read.end - read.start, *expected))
        size += read.end - read.start
        if size >= max_bytes or read is reads[-1]:
            yield reads[first:count], spans
            first, spans, size = count, [], 0
