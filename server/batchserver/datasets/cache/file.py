"""A bounded table of blobs in one file, shared by processes that may be killed at any moment.

    u64 end of the data | slots | blobs

A slot is three u64: key, offset, length. A blob ends in the XXH3-64 of its bytes, seeded by its key, so a
torn or stale one is a miss. The table fills once and never evicts: every epoch visits each record once, in a
new order, so no policy could hit more often.

A key takes the first empty slot of its windows, which are short runs of slots. Slots are never emptied, so a
search ends at the first empty one. Release 0.1.0 knows only the first window, and misses the other entries.
"""

import fcntl
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import xxhash

logger = logging.getLogger(__name__)

_U64 = struct.Struct("<Q")
_SLOT = struct.Struct("<QQQ")
_PROBES = 16
# In a table that is half full, about one window in a hundred is full.
_WINDOWS = 8
_SLOTS_PER_RECORD = 2
_BYTES_PER_SLOT = 1024
_SLOTS_PER_READ = 1 << 16
_NEARLY_FULL_SHARE = 0.9
_OUTSIZE_BYTES = 4 << 20


class _Slot(NamedTuple):
    at: int
    """Its own place in the file."""
    key: int
    offset: int
    length: int


class Usage(NamedTuple):
    entries: int
    bytes: int


class CacheFile:
    """Owns the descriptor `fd`. Keys are positive. `get` is thread-safe."""

    def __init__(self, fd: int, size: int, records: int) -> None:
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self._fd = fd
        self._size = size
        self._slots = max(1, min(_SLOTS_PER_RECORD * records, size // _BYTES_PER_SLOT))
        self._data_start = _U64.size + (self._slots + _PROBES) * _SLOT.size
        self.has_room = True
        self.failure: str | None = None
        """Why it takes no more entries, unless that is only because it is full."""

    def close(self) -> None:
        self._file.close()

    def get(self, key: int) -> np.ndarray | None:
        try:
            if (slot := self._slot_of(key)) and slot.key:
                return self._read(key, slot.offset, slot.length)
        except OSError as error:
            self.give_up(error)
        return None

    def holds(self, key: int) -> bool:
        """Without reading the blob, so it may be damaged."""
        slot = self._slot_of(key)
        return slot is not None and slot.key == key

    def usage(self) -> Usage:
        entries = 0
        step = _SLOTS_PER_READ * _SLOT.size
        for start in range(_U64.size, self._data_start, step):
            table = os.pread(self._fd, min(step, self._data_start - start), start)
            keys = np.frombuffer(table, "<u8", len(table) // _U64.size)[::3]
            entries += int(np.count_nonzero(keys))
        return Usage(entries, self._end_of_data())

    def size_for(self, records: int) -> int:
        """The size that would hold so many entries like those that it has, of which there must be some."""
        entries, used = self.usage()
        blobs = (used - self._data_start) * records // entries
        slots = _SLOTS_PER_RECORD * records
        return max(blobs + slots * _SLOT.size, slots * _BYTES_PER_SLOT)

    def give_up(self, error: Exception) -> None:
        if not self.failure:
            logger.warning("the cache takes no more records: %s", error)
        self.failure = str(error)
        self.has_room = False

    def put(self, key: int, data: bytes) -> None:
        """Reserve room, write the blob with no lock held, and only then point a slot at it."""
        length = len(data) + _U64.size
        try:
            with self._locked():
                offset = self._end_of_data()
                if offset + length > self._size or self._slot_of(key) is None:
                    # One outsize record does not close a cache that is still mostly empty.
                    is_nearly_full = offset >= self._size * _NEARLY_FULL_SHARE
                    fits_an_ordinary_record = offset + min(length, _OUTSIZE_BYTES) < self._size
                    self.has_room = fits_an_ordinary_record and not is_nearly_full
                    return
                os.pwrite(self._fd, _U64.pack(offset + length), 0)
            if os.pwritev(self._fd, [data, _checksum(key, data)], offset) < length:
                raise OSError("the disk is full")
            with self._locked():
                if slot := self._slot_of(key):
                    os.pwrite(self._fd, _SLOT.pack(key, offset, length), slot.at)
        except OSError as error:
            self.give_up(error)

    def _end_of_data(self) -> int:
        stored = os.pread(self._fd, _U64.size, 0).ljust(_U64.size, b"\0")
        return max(int(_U64.unpack(stored)[0]), self._data_start)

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

    def _slot_of(self, key: int) -> _Slot | None:
        """The slot that holds `key`, or else the empty one that it would take. None if there is neither."""
        window_bytes = _PROBES * _SLOT.size
        spread = key
        for _ in range(_WINDOWS):
            start = _U64.size + spread % self._slots * _SLOT.size
            window = os.pread(self._fd, window_bytes, start).ljust(window_bytes, b"\0")
            for number, (held, offset, length) in enumerate(_SLOT.iter_unpack(window)):
                if held in (0, key):
                    return _Slot(start + number * _SLOT.size, held, offset, length)
            spread = xxhash.xxh3_64_intdigest(_U64.pack(spread))
        return None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)


def _checksum(key: int, data: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(data, seed=key)
