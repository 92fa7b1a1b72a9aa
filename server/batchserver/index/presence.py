"""Whether the files that a snapshot names are there, and are its own, where no scan has shown it."""

import hashlib
from collections.abc import Iterator
from itertools import islice

from batchserver.core.digests import digest_of
from batchserver.core.errors import BatchServerError, ConfigError, ReadError, SourceChanged
from batchserver.core.records import Needs
from batchserver.core.runtime.threads import map_in_threads
from batchserver.index.comparing import MAX_LINES_PER_PART
from batchserver.index.snapshot import Snapshot
from batchserver.sources.base import IndexEntry, Source
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import missing_file

# Servers compare their spot checks, so these two numbers and `_spread` are frozen.
_PROBES = 8
_SPOT_CHECKED_BYTES = 64 << 10

_OWNERSHIP_PROBES = 5
_CHECKED_AT_ONCE = 1024


def _spread(snapshot: Snapshot, count: int) -> Iterator[IndexEntry]:
    """Up to `count` entries, evenly spaced from the first to the last, each read only when it is taken."""
    last = len(snapshot) - 1
    for number in sorted({last * probe // (count - 1) for probe in range(count)}):
        yield snapshot.entries([number])[0]


def require_some_file(source: Source, snapshot: Snapshot) -> None:
    """A wrong path or an empty mount stops a server before it is ready. One lost file does not."""
    missing = []
    for store, name in source.files_of(_spread(snapshot, _PROBES)):
        if store.stat(name):
            return
        missing.append(store.url(name))
    if missing:
        pinned = "" if source.snapshot == "auto" else ", or its `snapshot`"
        raise ConfigError(
            f"the source's files are not there, such as {missing[0]}; mount them, or correct its path{pinned}"
        )


def is_of_source(source: Source, needs: Needs, snapshot: Snapshot) -> bool:
    """Whether most of a few records are this source's, as those of the validation set are not of `train`.

    The location that a snapshot was made at cannot tell: it changes with a mount point or one more shard.
    """
    entries = list(_spread(snapshot, _OWNERSHIP_PROBES))
    majority = len(entries) // 2 + 1
    held = filter(None, source.holds(entries, needs))
    return len(list(islice(held, majority))) == majority


def selects_most(source: Source, needs: Needs, snapshot: Snapshot) -> bool:
    """Whether the source's other keys name most of a few records. Unlike `is_of_source`, it reads none."""
    majority = min(len(snapshot), _OWNERSHIP_PROBES) // 2 + 1
    # One at a time, since each may need its part's table from storage.
    verdicts = (any(source.selects([entry], needs)) for entry in _spread(snapshot, _OWNERSHIP_PROBES))
    try:
        return len(list(islice(filter(None, verdicts), majority))) == majority
    except BatchServerError:
        return True  # A pinned snapshot is served even without the list that it was made from.


def spot_check(source: Source, snapshot: Snapshot) -> str:
    """A digest of a few listed files, which tells apart servers with one list and different files.

    It is empty if one cannot be read: a lost file fails its own requests, and must not split a fleet.
    """
    if not source.lists_unchecked_files and not source.is_spot_checked():
        return ""
    try:
        files = source.files_of(_spread(snapshot, _PROBES))
        return digest_of([_size_and_head(store, name) for store, name in files])
    except (ReadError, SourceChanged):
        return ""


def _size_and_head(store: Store, name: str) -> tuple[int, str]:
    """The size alone would not do, since latents of one shape all have the same."""
    info = store.stat(name)
    if info is None:
        raise missing_file(store.url(name))
    [head] = store.read([Span(name, 0, min(info.size, _SPOT_CHECKED_BYTES))])
    return info.size, hashlib.sha256(head).hexdigest()


def missing_files(source: Source, snapshot: Snapshot) -> Iterator[str]:
    """A line for each record whose file is not there."""
    missing = _missing(source, snapshot)
    yield from (f"{url}: is missing" for url in islice(missing, MAX_LINES_PER_PART))
    if more := sum(1 for _ in missing):
        yield f"{more} more files are missing"


def _missing(source: Source, snapshot: Snapshot) -> Iterator[str]:
    numbers = range(len(snapshot))
    for start in numbers[::_CHECKED_AT_ONCE]:
        files = source.files_of(snapshot.entries(numbers[start : start + _CHECKED_AT_ONCE]))
        yield from filter(None, map_in_threads(_url_if_missing, files))


def _url_if_missing(file: tuple[Store, str]) -> str | None:
    store, name = file
    return None if store.stat(name) else store.url(name)
