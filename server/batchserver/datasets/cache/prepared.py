"""What `Pipeline.prepare` gave for each record, kept in memory or on disk.

A hit must give the bytes that a miss would. A cache in memory ends with its server, so its entries are always
used. An entry on disk is used only if its `Origin` is still true, and is replaced otherwise:

- The digest of the user's code is compared at every hit.
- The record's files are compared at the entry's first hit after a server's start. The startup listing settles
  that where it can; otherwise storage is asked. The slot then notes the time of that start, which tells all
  workers, and all servers that started earlier, that they need not ask again.

Files are examined before they are read, so an entry never claims a later version than it was made from.
"""

import errno
import logging
import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from batchproto.doubts import Doubts
from batchproto.errors import Unsendable
from batchserver.config.schema import CacheSettings
from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord
from batchserver.core.files import anonymous_file
from batchserver.datasets.addressing import Pick
from batchserver.datasets.cache.entries import Origin, Rendered, pack, unpack
from batchserver.datasets.cache.entries import Prepared as Prepared
from batchserver.datasets.cache.file import CacheFile, Slot
from batchserver.datasets.cache.folder import CacheFolder
from batchserver.datasets.cache.format_1 import Format1Cache
from batchserver.datasets.cache.user_code import CodeVersion
from batchserver.datasets.records.source_files import FileVersions, SourceFiles
from batchserver.formats.arrays import require_finite
from batchserver.sources.base import IndexEntry

logger = logging.getLogger(__name__)

FORMAT = 2


class Hit(NamedTuple):
    prepared: Prepared
    is_verified: bool
    """If not, it may be used only if `PreparedCache.verify` agrees."""
    slot: Slot | None = None
    """None for an entry of format 1."""
    origin: Origin = Origin()


class PreparedCache:
    """Thread-safe, except that calls of `keep` must not overlap."""

    def __init__(
        self, name: str, settings: CacheSettings, recipe: Any, records: int, fd: int | None, code: CodeVersion
    ) -> None:
        """`recipe` is the records and settings that decide the content. `fd` is memory shared by workers."""
        self.folder = CacheFolder(settings.dir, name) if settings.dir else None
        self.failure: str | None = None
        """Why it takes no more entries, unless that is only because it is full."""
        self.stored = 0
        """The number of entries that this process has written."""
        self._code = code.digest
        self._format_1: Format1Cache | None = None
        self._verified_in_format_1: dict[str, bytearray] = {}
        """For each snapshot of each source, a flag for each record."""
        if self.folder:
            old, new = (digest_of([version, recipe, records, settings.size]) for version in (1, FORMAT))
            fd = self.folder.open(new, os.O_RDWR | os.O_CREAT)
            old_path = self.folder.path_of(old)
            if os.access(old_path, os.R_OK) and code.modified_ns <= old_path.stat().st_mtime_ns:
                self._format_1 = Format1Cache(self.folder.open(old, os.O_RDONLY), settings.size, records)
        self.file = CacheFile(anonymous_file() if fd is None else fd, settings.size, records)

    def close(self) -> None:
        self.file.close()
        if self._format_1:
            self._format_1.close()

    def get(self, pick: Pick) -> Hit | None:
        key = _key(pick)
        try:
            if slot := self.file.find(key):
                if found := unpack(key, self.file.read(slot), self._code):
                    files = pick.source.files if self.folder else None
                    is_verified = files is None or files.opened_ns <= slot.verified_ns <= time.time_ns()
                    return Hit(found[0], is_verified, slot, found[1])
            elif self._format_1 and (prepared := self._format_1.get(key)):
                return Hit(prepared, pick.source.files is None or self._flags_of(pick)[pick.number] == 1)
        except OSError as error:
            self._give_up(error)
        return None

    def has_entry(self, pick: Pick) -> bool:
        """Without verifying it, so it may be out of date or damaged."""
        key = _key(pick)
        return bool(self.file.find(key) or (self._format_1 and self._format_1.get(key)))

    def verify(
        self, files: SourceFiles | None, entries: Mapping[Pick, IndexEntry], hits: Mapping[Pick, Hit | None]
    ) -> dict[Pick, Prepared]:
        """The content of each unverified hit whose files are unchanged. All are records of one source."""
        if files is None:
            return {}
        valid: dict[Pick, Hit] = {}
        unlisted: dict[Pick, Hit] = {}
        for pick, entry in entries.items():
            if hit := hits[pick]:
                listing = hit.origin.listing
                (valid if listing and listing == files.listing_digest(entry.part) else unlisted)[pick] = hit
        versions = files.versions([entries[pick] for pick in unlisted])
        for (pick, hit), version in zip(unlisted.items(), versions, strict=True):
            if self._was_made_from(hit, version):
                valid[pick] = hit
        for pick, hit in valid.items():
            self._mark_verified(pick, hit, files.opened_ns)
        return {pick: hit.prepared for pick, hit in valid.items()}

    def _was_made_from(self, hit: Hit, version: FileVersions) -> bool:
        if version.modified_ns is None:
            return False
        if hit.slot:
            return version.digest == hit.origin.files
        try:
            require_finite(hit.prepared.value, "it")  # Earlier releases cached what is now a bad record.
        except BadRecord:
            return False
        return self._format_1 is not None and version.modified_ns <= self._format_1.modified_ns

    def _mark_verified(self, pick: Pick, hit: Hit, opened_ns: int) -> None:
        if hit.slot is None:
            self._flags_of(pick)[pick.number] = 1
            return
        try:
            self.file.mark_verified(hit.slot, opened_ns)
        except OSError as error:
            self._give_up(error)

    def _flags_of(self, pick: Pick) -> bytearray:
        name = pick.source.name + pick.source.fingerprint
        if name not in self._verified_in_format_1:
            self._verified_in_format_1[name] = bytearray(pick.source.count)
        return self._verified_in_format_1[name]

    def origins(self, files: SourceFiles | None, misses: Mapping[Pick, IndexEntry]) -> dict[Pick, Origin]:
        """Of each record that is about to be read, if the cache may take it. All are of one source."""
        if self.failure:
            return {}
        if not self.file.has_room:
            misses = {pick: entry for pick, entry in misses.items() if self._can_replace(pick)}
        if files is None or not self.folder:
            return dict.fromkeys(misses, Origin(self._code))
        versions = files.versions(list(misses.values()))
        return {
            pick: Origin(self._code, version.digest, files.listing_digest(entry.part))
            for (pick, entry), version in zip(misses.items(), versions, strict=True)
        }

    def _can_replace(self, pick: Pick) -> bool:
        try:
            return self.file.find(_key(pick)) is not None
        except OSError as error:
            self._give_up(error)
            return False

    def keep(self, pick: Pick, origin: Origin, prepared: Prepared, doubts: Doubts) -> Prepared:
        """Store it if there is room. Returns what to go on with, so that pictures are rendered only once.

        `doubts` is the record's tally, which rendering may still add to.
        """
        if self.failure:
            return prepared
        key = _key(pick)
        rendered = Rendered.of(prepared.value)
        verified_ns = pick.source.files.opened_ns if pick.source.files else 0
        try:
            self.stored += self.file.put(key, pack(key, origin, prepared, rendered, doubts), verified_ns)
        except (Unsendable, OSError) as error:
            self._give_up(error)
        return Prepared(prepared.name, prepared.metadata, rendered.with_pictures())

    def _give_up(self, error: Exception) -> None:
        if self.failure:
            return
        self.failure = str(error)
        is_out_of_room = isinstance(error, OSError) and error.errno in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
        )
        if is_out_of_room and self.folder:
            self.failure += f"; {self.folder.describe_unused() or 'free some space, or lower cache.size'}"
        logger.warning("the cache takes no more records: %s", self.failure)


def _key(pick: Pick) -> int:
    # Two sources of a mixture may have one fingerprint: a list of files has the same under any root.
    text = f"{pick.source.name}{pick.source.fingerprint}/{pick.number}"
    return xxhash.xxh3_64_intdigest(text.encode()) or 1  # 0 marks an empty slot
