"""A bounded table of blobs in one file, shared by processes that may be killed at any moment.

    u64 end of the data | slots | blobs

A slot is three u64: key, offset, length. A blob ends in the XXH3-64 of its bytes, seeded by its key, so a
torn or stale one is a miss. The table fills once and never evicts: every epoch visits each record once, in a
new order, so no policy could hit more often.
"""

import fcntl
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import xxhash

logger = logging.getLogger(__name__)

_U64 = struct.Struct("<Q")
_SLOT = struct.Struct("<QQQ")
_PROBES = 16
_BYTES_PER_SLOT = 1024
_NEARLY_FULL_SHARE = 0.9
_OUTSIZE_BYTES = 4 << 20


class CacheFile:
    """Owns the descriptor `fd`. Keys are positive. `get` is thread-safe."""

    def __init__(self, fd: int, size: int, records: int) -> None:
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self._fd = fd
        self._size = size
        self._slots = max(1, min(2 * records, size // _BYTES_PER_SLOT))
        self._data_start = _U64.size + (self._slots + _PROBES) * _SLOT.size
        self.has_room = True

    def close(self) -> None:
        self._file.close()

    def get(self, key: int) -> np.ndarray | None:
        try:
            for _, (held, offset, length) in self._probe(key):
                if held == key:
                    return self._read(key, offset, length)
        except OSError as error:
            self._give_up(error)
        return None

    def put(self, key: int, data: bytes) -> None:
        """Reserve room, write the blob with no lock held, and only then point a slot at it."""
        length = len(data) + _U64.size
        try:
            with self._locked():
                stored = os.pread(self._fd, _U64.size, 0).ljust(_U64.size, b"\0")
                offset = max(_U64.unpack(stored)[0], self._data_start)
                if offset + length > self._size or self._free_slot(key) is None:
                    # One outsize record does not close a cache that is still mostly empty.
                    is_nearly_full = offset >= self._size * _NEARLY_FULL_SHARE
                    fits_an_ordinary_record = offset + min(length, _OUTSIZE_BYTES) < self._size
                    self.has_room = fits_an_ordinary_record and not is_nearly_full
                    return
                os.pwrite(self._fd, _U64.pack(offset + length), 0)
            if os.pwritev(self._fd, [data, _checksum(key, data)], offset) < length:
                raise OSError("the disk is full")
            with self._locked():
                if (slot := self._free_slot(key)) is not None:
                    os.pwrite(self._fd, _SLOT.pack(key, offset, length), slot)
        except OSError as error:
            self._give_up(error)

    def _read(self, key: int, offset: int, length: int) -> np.ndarray | None:
        """None if the slot or its blob is damaged."""
        if not _U64.size <= length <= self._size - offset:
            return None
        blob = np.empty(length, np.uint8)
        if os.preadv(self._fd, [blob.data], offset) != length:
            return None
        data = blob[: -_U64.size]
        is_whole = _checksum(key, data.data) == blob[-_U64.size :].tobytes()
        return data if is_whole else None

    def _probe(self, key: int) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The slots that may hold `key`, each with its offset in the file."""
        start = _U64.size + key % self._slots * _SLOT.size
        length = _PROBES * _SLOT.size
        slots = _SLOT.iter_unpack(os.pread(self._fd, length, start).ljust(length, b"\0"))
        return zip(range(start, start + length, _SLOT.size), slots, strict=True)

    def _free_slot(self, key: int) -> int | None:
        for slot, (held, _, _) in self._probe(key):
            if held in (0, key):
                return slot
        return None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _give_up(self, error: OSError) -> None:
        if self.has_room:
            logger.warning("the cache takes no more records: %s", error)
        self.has_room = False


def _checksum(key: int, data: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(data, seed=key)
