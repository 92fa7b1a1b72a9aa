"""The load stage of a dataset that is served from its prepared copy.

A record's number leads to its row, and the row to its entry, so the index is not read. Neighbouring entries
of a remote copy are fetched in one request. A damaged entry fails the request, and is never substituted.
"""

import contextlib
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from batchproto.data_warnings import DataWarnings
from batchserver.config.schema import DatasetConfig
from batchserver.core.errors import BadRecord, SourceChanged
from batchserver.datasets.addressing import Pick
from batchserver.datasets.batches.loading import Denied, Loaded
from batchserver.datasets.batches.observer import Observer
from batchserver.datasets.cache.entries import Prepared, read_entry, unpack
from batchserver.datasets.cache.file import CacheFile, read_from
from batchserver.datasets.checks.deny import denied_names
from batchserver.datasets.prepared.files import BAD, SKIPPED, CopyFiles, data_name
from batchserver.datasets.prepared.opening import Copy
from batchserver.datasets.records.indexed import IndexedSource, qualified
from batchserver.pipelines.hooks import renders_late
from batchserver.sources.files.joined_reads import JoinedRead, JoinPolicy, fetch, plan_reads

_JOINING = JoinPolicy(waste_share=0.25)
# With more files open than this, entries are read whole, so that their files can be closed at once.
_MAX_OPEN_FILES = 256
_cache_lock = threading.Lock()


class StoredEntry(NamedTuple):
    """The columns of a row that reading needs, as Python integers."""

    file: int
    start: int
    end: int
    kind: int
    checksum: int
    seed: int

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> list["StoredEntry"]:
        columns = (
            rows["file"],
            rows["offset"],
            rows["offset"] + rows["length"],
            rows["kind"],
            rows["checksum"],
        )
        return list(map(cls, *(column.tolist() for column in (*columns, rows["key"][:, 0]))))

    def unpack(self, blob: np.ndarray) -> Prepared | None:
        """Return the content, or None if these bytes are not this entry's."""
        found = unpack(self.seed, blob, 0) if checksum_of(blob.data) == self.checksum else None
        return found and found[0]

    def read_lazily(self, fd: int) -> Prepared | None:
        found = read_entry(self.seed, fd, self.start, self.end - self.start, 0, lazily=True)
        return found[0] if found and checksum_of(os.pread(fd, 8, self.start)) == self.checksum else None


def checksum_of(entry: bytes | memoryview) -> int:
    return int.from_bytes(entry[:8], "little")


class _OpenFile:
    """A local data file, which is closed when the last record that may still read from it is dropped."""

    def __init__(self, files: CopyFiles, name: str) -> None:
        self.fd = os.open(files.store.url(name), os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd)
        _open_files.add(self)


_open_files: weakref.WeakSet[_OpenFile] = weakref.WeakSet()


def read_entries(
    files: CopyFiles,
    entries: Sequence[StoredEntry],
    *,
    cache: CacheFile | None = None,
    held: list[object] | None = None,
) -> list[Prepared]:
    """Read and verify entries, and add them to `cache`. Raise `SourceChanged` if a file is unusable.

    If `held` is given, the rows of local pictures may be read only when they are rendered. Their files are
    added to that list, and stay open for as long as it exists.
    """
    slots_by_file: dict[int, list[int]] = defaultdict(list)
    for slot, entry in enumerate(entries):
        slots_by_file[entry.file].append(slot)
    blobs = _fetch_remote(files, entries, slots_by_file) if files.is_remote else {}
    found: dict[int, Prepared] = {}
    for digest, slots in slots_by_file.items():
        name = data_name(digest)
        try:
            file = None if blobs else _OpenFile(files, name)
            lazily = held is not None and not cache and len(_open_files) < _MAX_OPEN_FILES
            for slot in slots:
                entry = entries[slot]
                if file and lazily:
                    prepared = entry.read_lazily(file.fd)
                else:
                    blob = read_from(file.fd, entry.start, entry.end - entry.start) if file else blobs[slot]
                    if (prepared := entry.unpack(blob)) and cache:
                        _keep(cache, entry, blob)
                if prepared is None:
                    raise files.problem(name, "is damaged")
                found[slot] = prepared
            if lazily and held is not None:
                held.append(file)
        except FileNotFoundError:
            raise files.problem(name, "is missing") from None
        except OSError as error:
            raise files.read_error(name, error) from error
    return [found[slot] for slot in range(len(entries))]


class _Range(NamedTuple):
    start: int
    end: int
    slot: int


def _fetch_remote(
    files: CopyFiles,
    entries: Sequence[StoredEntry],
    slots_by_file: dict[int, list[int]],
) -> dict[int, np.ndarray]:
    """Return each entry's bytes in an array of its own, since a pipeline may change what it is given."""
    blobs = {}

    def deliver(read: JoinedRead[_Range], data: bytes) -> None:
        for start, end, slot in read.ranges:
            blobs[slot] = np.frombuffer(data, np.uint8, end - start, start - read.start).copy()

    reads = []
    for file, slots in slots_by_file.items():
        ranges = [_Range(entries[slot].start, entries[slot].end, slot) for slot in slots]
        reads += plan_reads(files.store, data_name(file), None, ranges, _JOINING)
    try:
        fetch(reads, deliver)
    except SourceChanged as error:
        name = next((read.path for read in reads if read.path in str(error)), "data")
        raise files.problem(name, "is missing or truncated") from None
    return blobs


class CopyLoader:
    """Takes the place of `RecordLoader`. It is thread-safe.

    A dataset's `cache` keeps the entries that have been read, under their checksums, so none is ever stale.
    """

    def __init__(
        self, config: DatasetConfig, copy: Copy, sources: Sequence[IndexedSource], cache: CacheFile | None
    ) -> None:
        self.needs = config.pipeline.needs()
        self._files = copy.files
        self._pages = {source: copy.source_document(source).pages for source in sources}
        self._deny = denied_names(config.settings.deny)
        self._cache = cache
        self._renders_late = renders_late(config.pipeline)

    def load(
        self, picks: Sequence[Pick], warnings: DataWarnings, observer: Observer, *, lazily: bool = False
    ) -> list[Loaded]:
        """As `RecordLoader.load`. The records' data warnings are in their entries."""
        observer.before_lookup()
        by_source: dict[IndexedSource, list[Pick]] = defaultdict(list)
        for pick in picks:
            by_source[pick.source].append(pick)
        loaded: dict[Pick, Loaded] = {}
        to_read: dict[Pick, StoredEntry] = {}
        for source, its_picks in by_source.items():
            rows = self._files.rows(self._pages[source], [pick.number for pick in its_picks])
            for pick, entry in zip(its_picks, StoredEntry.of_rows(rows), strict=True):
                if entry.kind == SKIPPED:  # Startup has made sure that the config denies it.
                    loaded[pick] = Loaded(pick, source.entries([pick.number])[0].name, _denied())
                elif self._cache and (cached := _cached(self._cache, entry)):
                    loaded[pick] = self._loaded(pick, entry, cached)
                else:
                    to_read[pick] = entry
        held: list[object] | None = [] if lazily and self._renders_late else None
        contents = read_entries(self._files, list(to_read.values()), cache=self._cache, held=held)
        reload = partial(self._reload, held)
        for (pick, entry), prepared in zip(to_read.items(), contents, strict=True):
            loaded[pick] = self._loaded(pick, entry, prepared)
            loaded[pick].reload = reload
        return [loaded[pick] for pick in picks]

    def _reload(
        self, held: object, picks: Sequence[Pick], warnings: DataWarnings, observer: Observer
    ) -> list[Loaded]:
        """A record refers to this method together with `held`, which keeps its file open."""
        return self.load(picks, warnings, observer)

    def _loaded(self, pick: Pick, entry: StoredEntry, prepared: Prepared) -> Loaded:
        name = prepared.name
        if self._deny and (name in self._deny or qualified(pick.source.name, name) in self._deny):
            return Loaded(pick, name, _denied())
        return Loaded(pick, name, BadRecord(prepared.value) if entry.kind == BAD else prepared)


def _denied() -> Denied:
    return Denied("it is on the deny list")


def _keep(cache: CacheFile, entry: StoredEntry, blob: np.ndarray) -> None:
    if cache.has_room:
        with _cache_lock, contextlib.suppress(OSError):
            cache.put(entry.checksum or 1, blob.tobytes())


def _cached(cache: CacheFile, entry: StoredEntry) -> Prepared | None:
    """An error in the cache never fails a batch."""
    try:
        slot = cache.find(entry.checksum or 1)
        return entry.unpack(cache.read(slot)) if slot else None
    except OSError:
        return None
