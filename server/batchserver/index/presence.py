"""Checks a stored snapshot against the source's files when no scan has just done so.

A scan is what a stored snapshot is meant to save, so most of these checks look at a few evenly spaced
records. They catch an empty mount, a wrong path, or the snapshot of another split.

Startup fails if none of eight files is there. A pinned snapshot belongs to another source if five names and
the contents of eight files do not match. An older snapshot that a loader names is served only if most of five
of its records are still in the source (for a `table`, at least one).
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress, islice

from batchserver.core.digests import digest_of
from batchserver.core.errors import BatchServerError, ConfigError, ReadError, SourceChanged
from batchserver.core.records import Needs
from batchserver.index.scanning.scanner import Scanner
from batchserver.index.snapshot import Snapshot
from batchserver.sources.base import IndexEntry, Source
from batchserver.sources.families import ListedSource, ShardedSource, TreeSource, restamped
from batchserver.sources.folders.trees.disk import MAX_FILES_CHECKED_AT_STARTUP
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import missing_file

# Spot checks are stored and compared, so these two numbers, `_spread` and `main_files` are frozen.
_FILE_PROBES = 8
_SPOT_CHECKED_BYTES = 64 << 10

_OWNERSHIP_PROBES = 5


def _spread(snapshot: Snapshot, count: int) -> Iterator[IndexEntry]:
    """Yield up to `count` entries, evenly spaced from the first to the last. They are read one at a time."""
    last = len(snapshot) - 1
    for number in sorted({last * probe // (count - 1) for probe in range(count)}):
        yield snapshot.entries([number])[0]


def main_files(source: Source, entries: Iterable[IndexEntry]) -> Iterator[tuple[Store, str]]:
    """Yield each record's first file, or all of its files if a list or table names them."""
    if type(source).entry_files is Source.entry_files:
        return  # The source names no files, so no table needs to be read for the entries.
    count = None if isinstance(source, ListedSource) else 1
    for entry in entries:
        for store, name, _ in islice(source.entry_files(entry), count):
            yield store, name


def require_some_file(source: Source, snapshot: Snapshot) -> None:
    """Raise `ConfigError` if none of a few files exists. One lost file does not stop a server."""
    missing = []
    for store, name in main_files(source, _spread(snapshot, _FILE_PROBES)):
        if store.stat(name):
            return
        missing.append(store.url(name))
    if missing:
        pinned = "" if source.snapshot == "auto" else ", or its `snapshot`"
        raise ConfigError(
            f"the source's files are not there, such as {missing[0]}; mount them, or correct its path{pinned}"
        )


def has_resized_file(source: Source, snapshot: Snapshot) -> bool:
    """Whether a file no longer has its indexed size. Only a small source on a file system is examined.

    Overwriting a file changes neither the time of its folder nor the list that names it.
    """
    if not isinstance(source, ListedSource | TreeSource) or len(snapshot) > MAX_FILES_CHECKED_AT_STARTUP:
        return False
    every_entry = snapshot.entries_of(snapshot.manifest.filled_parts())
    for entry in snapshot.some_entries() if snapshot.files.is_remote else every_entry:
        for store, name, size in source.entry_files(entry):
            path = store.local_path(name)
            if path is None or size is None:
                return False
            try:
                if os.stat(path).st_size != size:
                    return True
            except OSError:
                continue  # A missing file fails only the requests that need it.
    return False


def can_read_most(source: Source, needs: Needs, snapshot: Snapshot) -> bool:
    """Whether the source selects and can read most of a few records, as it can if they are its own.

    The location at which a snapshot was built cannot show that, since a new mount point or shard changes it.
    """
    entries = list(_spread(snapshot, _OWNERSHIP_PROBES))
    selected = compress(entries, source.selects(entries, needs))
    return _is_majority((_can_read(source, entry, needs) for entry in selected), snapshot)


def pin_is_of_source(scanner: Scanner, snapshot: Snapshot) -> bool:
    """Whether a pinned snapshot is the source's own. Unlike `can_read_most`, this tolerates lost files."""
    source = scanner.source
    if _selects_most(source, scanner.selection.stored_needs, snapshot) and _has_same_files(scanner, snapshot):
        return True
    if isinstance(source, ShardedSource):
        source.part_file(snapshot.manifest.part(0)[0])  # This raises a clearer error for an ambiguous name.
    return False


def _is_majority(verdicts: Iterable[bool], snapshot: Snapshot) -> bool:
    """Whether most of the probed records passed. It stops as soon as they have, since each costs a read."""
    majority = min(len(snapshot), _OWNERSHIP_PROBES) // 2 + 1
    return sum(islice(filter(None, verdicts), majority)) == majority


def _can_read(source: Source, entry: IndexEntry, needs: Needs) -> bool:
    try:
        source.read([replace(entry, part=restamped(source, entry.part))], needs)
    except (ReadError, MemoryError):
        raise
    except Exception:  # A locator of another type of source can fail in any way.
        return False
    return True


def _selects_most(source: Source, needs: Needs, snapshot: Snapshot) -> bool:
    verdicts = (any(source.selects([entry], needs)) for entry in _spread(snapshot, _OWNERSHIP_PROBES))
    try:
        return _is_majority(verdicts, snapshot)
    except BatchServerError:
        return True  # A pinned snapshot is served even without the list that it was built from.


def _has_same_files(scanner: Scanner, snapshot: Snapshot) -> bool:
    """Splits may share their file names, so compare contents unless the snapshot was built right here."""
    source = scanner.source
    build = scanner.builds.latest_if_intact()
    if build and build.fingerprint == snapshot.fingerprint:
        return True
    findings = scanner.selection_documents(snapshot.fingerprint).findings()
    if findings is None or not findings.spot_check:
        return True
    if not isinstance(source, ListedSource) and not source.is_spot_checked():
        return True
    return spot_check(source, snapshot) in ("", findings.spot_check)


def spot_check(source: Source, snapshot: Snapshot) -> str:
    """Return a digest of the sizes and first bytes of a few files.

    It is empty if one of them cannot be read, and an empty digest agrees with any other. A lost file should
    fail only the requests that need it, and not make a server seem to have different data.
    """
    try:
        files = main_files(source, _spread(snapshot, _FILE_PROBES))
        return digest_of([_size_and_head(store, name) for store, name in files])
    except (ReadError, SourceChanged):
        return ""


def _size_and_head(store: Store, name: str) -> tuple[int, str]:
    """The size alone is not enough, since all latents of one shape have the same size."""
    info = store.stat(name)
    if info is None:
        raise missing_file(store.url(name))
    [head] = store.read([Span(name, 0, min(info.size, _SPOT_CHECKED_BYTES))])
    return info.size, hashlib.sha256(head).hexdigest()
