"""Tracks which version of its files a source is read from. Both reads and the disk cache depend on this.

A server serves the files as they were when it opened the snapshot. The stores enforce that on each read (see
`storage/changes.py`), and this module tells them what to expect. A file's *stamp* is its modification time or
its ETag.

- A shard or a columnar file must keep the stamp that it had in the startup listing. A pinned or older
  snapshot has no such listing, and copied data has different stamps from those in the index. In that case
  each file is examined at its first use, and is accepted if it was written before the server started.
- Any other file must not have been written since the server started.

A cache entry outlives the server, so it records the `FileVersions` of its record.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import NamedTuple

import xxhash

from batchserver.index import Rescanner, Snapshot
from batchserver.sources.base import IndexEntry, Part, Source
from batchserver.sources.families import ShardedSource, TreeSource
from batchserver.storage.base import FileInfo, Store
from batchserver.storage.changes import (
    changed_file,
    missing_file,
    resized_file,
    rewritten_file,
    unchanged_since,
)

_REMEMBERED_LISTINGS = 4096

File = tuple[Store, str]


class FileVersions(NamedTuple):
    """The combined version of all the files of one record."""

    digest: int
    """A digest of the files' sizes, and of their times or ETags."""
    modified_ns: int | None
    """When the newest file was written, or None if a file is missing."""


class SourceFiles:
    """The files of one snapshot of a source. It is thread-safe."""

    def __init__(self, source: Source, snapshot: Snapshot, rescanner: Rescanner | None) -> None:
        self.opened_ns = snapshot.summary.opened_ns
        self._source = source
        self._is_listed = snapshot.is_listed
        self._rescanner = rescanner
        self._sharded = source if isinstance(source, ShardedSource) else None
        self._accepted: dict[int, Part] = {}
        """Each part whose stamp has been examined, by its number."""
        self._part_infos: dict[int, FileInfo] = {}
        self.listing_digest = lru_cache(_REMEMBERED_LISTINGS)(self._listing_digest)

    def reading(self) -> AbstractContextManager[None]:
        """Return the context manager that must surround each read of records."""
        return unchanged_since(None if self._sharded is not None else self.opened_ns)

    def restamped(self, entries: Sequence[IndexEntry]) -> Sequence[IndexEntry]:
        """Return the entries with the stamps that their parts' files had when the server started."""
        if self._is_listed or self._sharded is None:
            return entries
        new = {entry.part_number: entry.part for entry in entries if entry.part_number not in self._accepted}
        for number, info in self._stat_parts(new).items():
            self._accepted[number] = self._accept(number, new[number], info)
        return [
            entry if entry.part == part else dataclasses.replace(entry, part=part)
            for entry, part in ((entry, self._accepted[entry.part_number]) for entry in entries)
        ]

    def _accept(self, number: int, part: Part, info: FileInfo) -> Part:
        if info.stamp == part.stamp:
            return part
        store, name = self._file_of(part)
        if info.size != part.size:
            raise resized_file(store.url(name), info.size, part.size)
        if info.changed_ns > self.opened_ns:
            raise rewritten_file(store.url(name))
        current = dataclasses.replace(part, stamp=info.stamp)
        must_match = self._sharded and self._sharded.stores_fields_in_index and self._rescanner
        if must_match and not must_match.gives_same_records(number, current):
            raise changed_file(store.url(name), "has changed: its rows are not those that were indexed")
        return current

    def _listing_digest(self, part: Part) -> int:
        """Return a digest of the part in the startup listing, or 0 if that could miss a changed file."""
        if not self._is_listed:
            return 0
        # A local shard is cheap to examine, and its change time shows an edit that kept its stamp.
        is_remote_file = self._sharded is not None and self._file_of(part)[0].local_path("") is None
        is_covered = is_remote_file or (
            isinstance(self._source, TreeSource) and self._source.stamp_covers_files(part)
        )
        return _digest((part.size, part.stamp)) if is_covered else 0

    def versions(self, entries: Sequence[IndexEntry]) -> list[FileVersions]:
        """Return each record's version. A shard is examined only once, and other files at every call."""
        if self._sharded is not None:
            entries = self.restamped(entries)
            infos = self._stat_parts({entry.part_number: entry.part for entry in entries})
            # The expected stamp is included, since the spool may still hold the content that had it.
            return [_versions([infos[entry.part_number]], entry.part.stamp) for entry in entries]
        files = [[file[:2] for file in self._source.entry_files(entry)] for entry in entries]
        found = _stat(file for of_record in files for file in of_record)
        return [_versions([found[file] for file in of_record]) for of_record in files]

    def _stat_parts(self, parts: dict[int, Part]) -> dict[int, FileInfo]:
        files = {
            number: self._file_of(part) for number, part in parts.items() if number not in self._part_infos
        }
        found = _stat(files.values())
        for number, (store, name) in files.items():
            info = found[store, name]
            if info is None:
                raise missing_file(store.url(name))
            self._part_infos[number] = info
        return {number: self._part_infos[number] for number in parts}

    def _file_of(self, part: Part) -> File:
        assert self._sharded is not None
        return self._sharded.part_file(part)


def _stat(files: Iterable[File]) -> dict[File, FileInfo | None]:
    by_store: dict[Store, list[str]] = defaultdict(list)
    for store, name in dict.fromkeys(files):
        by_store[store].append(name)
    return {
        (store, name): info
        for store, names in by_store.items()
        for name, info in zip(names, store.stat_all(names), strict=True)
    }


def _versions(infos: Sequence[FileInfo | None], expected_stamp: str = "") -> FileVersions:
    present = [info for info in infos if info]
    if len(present) < len(infos):
        return FileVersions(0, None)
    digest = _digest([expected_stamp, [(info.size, info.stamp, info.changed_ns) for info in present]])
    return FileVersions(digest, max((info.modified_ns for info in present), default=0))


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode()) or 1
