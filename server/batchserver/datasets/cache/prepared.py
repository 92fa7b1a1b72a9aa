"""Caches the result of `Pipeline.prepare` for each record, in memory or on disk.

A hit must give the same bytes as a miss. A cache in memory ends with its server, so its entries are always
valid. A cache on disk outlives its server, so each entry records its `Origin`: the versions of the user's
code and of the record's files. An entry whose origin is out of date is a miss, and is replaced.

- The user's code is compared at every hit.
- The files are compared only at an entry's first hit after the server starts. Until then the hit is
  *unverified*. The listing that was made at startup is used where possible, and otherwise storage is asked.
  The entry's slot then stores the server's start time. That tells all its workers, and all servers that
  started earlier, that they need not compare the files again.

The load stage calls `get`, then `verify` for the unverified hits, and then `origins` for the misses. The
prepare stage calls `keep`. Origins are taken before the files are read, so an entry never claims a later
version than the one it was made from.

An error in the cache never fails a batch. The cache logs a warning, and stores no more entries.
"""

import errno
import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from batchproto.data_warnings import DataWarning
from batchproto.errors import Unsendable
from batchserver.datasets.addressing import Pick
from batchserver.datasets.cache.entries import Origin, Prepared, Rendered, pack, read_entry
from batchserver.datasets.cache.file import CacheFile, Slot
from batchserver.datasets.cache.folder import CacheFolder
from batchserver.datasets.records.source_files import FileVersions, SourceFiles
from batchserver.sources.base import IndexEntry

logger = logging.getLogger(__name__)

FORMAT = 2
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(slots=True)
class Hit:
    prepared: Prepared
    is_verified: bool
    """If this is false, the hit may be used only after `PreparedCache.verify` has accepted it."""
    origin: Origin
    slot: Slot | None
    """None if a subclass found the entry outside the cache's file."""


class PreparedCache:
    """One dataset's cache. It is thread-safe, except that calls of `keep` must not overlap."""

    def __init__(self, file: CacheFile, folder: CacheFolder | None, code: int) -> None:
        """`folder` is None for a cache in memory. `code` is the digest of the user's code."""
        self.file = file
        self.folder = folder
        self.failure: str | None = None
        """The error after which the cache stopped storing entries. Being full is not an error."""
        self.stored = 0
        """The number of entries that this process has written."""
        self._code = code

    def close(self) -> None:
        self.file.close()

    def get(self, pick: Pick, lazily: bool = False) -> Hit | None:
        """Look for a record's entry. `read_entry` describes `lazily`."""
        key = entry_key(pick)
        try:
            slot = self.file.find(key)
            if slot is None:
                return self._get_elsewhere(pick, key)
            found = read_entry(key, self.file.readable, slot.offset, slot.length, self._code, lazily)
        except OSError as error:
            self._stop_storing(error)
            return None
        if found is None:
            return None
        prepared, origin = found
        files = pick.source.files if self.folder else None
        is_verified = files is None or files.opened_ns <= slot.verified_ns <= time.time_ns()
        return Hit(prepared, is_verified, origin, slot)

    def _get_elsewhere(self, pick: Pick, key: int) -> Hit | None:
        """Look for an entry that the file lacks. A subclass looks in the cache of an older release."""
        return None

    def has_entry(self, pick: Pick) -> bool:
        """Return whether the record has an entry. The entry may be out of date or damaged."""
        key = entry_key(pick)
        return bool(self.file.find(key) or self._get_elsewhere(pick, key))

    def verify(
        self, files: SourceFiles | None, entries: Mapping[Pick, IndexEntry], hits: Mapping[Pick, Hit | None]
    ) -> dict[Pick, Prepared]:
        """Return the unverified hits whose files are unchanged. All the records must be of one source."""
        if files is None:
            return {}
        valid: dict[Pick, Hit] = {}
        # The hits that the startup listing cannot confirm, so that storage must be asked about their files.
        to_examine: dict[Pick, Hit] = {}
        for pick, entry in entries.items():
            if hit := hits[pick]:
                listing = hit.origin.listing
                (valid if listing and listing == files.listing_digest(entry.part) else to_examine)[pick] = hit
        versions = files.versions([entries[pick] for pick in to_examine])
        for (pick, hit), version in zip(to_examine.items(), versions, strict=True):
            if self._was_made_from(hit, version):
                valid[pick] = hit
        for pick, hit in valid.items():
            self._mark_verified(pick, hit, files.opened_ns)
        return {pick: hit.prepared for pick, hit in valid.items()}

    def _was_made_from(self, hit: Hit, version: FileVersions) -> bool:
        # `modified_ns` is None if one of the record's files is missing.
        return version.modified_ns is not None and version.digest == hit.origin.files

    def _mark_verified(self, pick: Pick, hit: Hit, opened_ns: int) -> None:
        assert hit.slot
        try:
            self.file.mark_verified(hit.slot, opened_ns)
        except OSError as error:
            self._stop_storing(error)

    def origins(self, files: SourceFiles | None, misses: Mapping[Pick, IndexEntry]) -> dict[Pick, Origin]:
        """Return the origin of each miss that the cache may store. All the records must be of one source."""
        if self.failure:
            return {}
        if not self.file.has_room:
            # A full cache takes no new records, but may still replace the entries that are out of date.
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
            return self.file.find(entry_key(pick)) is not None
        except OSError as error:
            self._stop_storing(error)
            return False

    def keep(self, pick: Pick, origin: Origin, prepared: Prepared, warnings: Iterable[DataWarning]) -> Any:
        """Store the entry if there is room, and return the value that the next stage must use.

        Storing renders the value's lazy pictures. The result holds those pixels, so that they are rendered
        only once. `warnings` holds the record's data warnings, to which rendering may add.
        """
        if self.failure:
            return prepared.value
        key = entry_key(pick)
        rendered = Rendered.of(prepared.value)
        verified_ns = pick.source.files.opened_ns if pick.source.files else 0
        try:
            self.stored += self.file.put(key, pack(key, origin, prepared, rendered, warnings), verified_ns)
        except (Unsendable, OSError) as error:
            self._stop_storing(error)
        return rendered.with_pictures()

    def _stop_storing(self, error: Exception) -> None:
        if self.failure:
            return
        self.failure = str(error)
        if isinstance(error, OSError) and error.errno in _OUT_OF_SPACE and self.folder:
            self.failure += f"; {self.folder.describe_unused() or 'free some space, or lower cache.size'}"
        logger.warning("the cache takes no more records: %s", self.failure)


def entry_key(pick: Pick) -> int:
    # The name is included because a list of files has the same fingerprint under any root, so two sources of
    # a mixture may share one.
    text = f"{pick.source.name}{pick.source.fingerprint}/{pick.number}"
    return xxhash.xxh3_64_intdigest(text.encode()) or 1  # The key 0 marks a free slot.
