"""A bounded table of blobs in one file, shared by processes that may be killed at any moment.

    u64 end of the data | u64 its checksum | slots | blobs

A slot is five u64: key, offset, length, a checksum of those three, and the time at which the blob was last
found to be up to date. Blobs begin at multiples of 64 bytes, so arrays in them can be used from a mapping.

A key takes the first free slot of its windows, which are short runs of slots. The table fills once and never
evicts. Every epoch visits each record once in a new order, so no eviction policy would give more hits.

A blob is overwritten in place if its replacement fits. A reader may therefore see a partly written blob, and
must verify it, as `entries.py` does. Damage to the table itself is repaired by `put`.

A process that reads a mapping dies if the file has been cut short. So only a file in memory is mapped, which
Linux can seal against that. A file on disk is read with `pread`.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

ALIGNMENT = 64
PROBES = 16
_U64 = struct.Struct("<Q")
_HEAD = struct.Struct("<QQ")
_CHECKED_FIELDS = struct.Struct("<QQQ")
_SLOT = struct.Struct("<QQQQQ")
_WINDOW_BYTES = PROBES * _SLOT.size
# In a table that is half full, about one window in a hundred is full.
_WINDOWS = 8
_SLOTS_PER_RECORD = 2
_BYTES_PER_SLOT = 1024
_SLOTS_PER_READ = 1 << 16
_NEARLY_FULL_SHARE = 0.9
_OUTSIZE_BYTES = 4 << 20


@dataclass(slots=True)
class Slot:
    at: int
    """The offset of the slot itself. `offset` and `length` are those of its blob."""
    offset: int = 0
    length: int = 0
    """The length is 0 if the slot is free."""
    verified_ns: int = 0


Readable = int | np.ndarray
"""A file's descriptor, or a read-only uint8 mapping of a file that cannot shrink."""


class Usage(NamedTuple):
    entries: int
    bytes: int
    lost_bytes: int
    """The size of the blobs that were replaced, and that no slot points to any more."""


def windows(key: int, slots: int) -> Iterator[int]:
    """Yield the number of the first slot of each window that may hold `key`."""
    for _ in range(_WINDOWS):
        yield key % slots
        key = xxhash.xxh3_64_intdigest(_U64.pack(key))


class CacheFile:
    """Owns the descriptor `fd`. Keys are positive. Calls of `put` must not overlap within a process."""

    def __init__(self, fd: int, size: int, records: int) -> None:
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self._fd = fd
        self.size = size
        self.slots = max(1, min(_SLOTS_PER_RECORD * records, size // _BYTES_PER_SLOT))
        self._table_end = _HEAD.size + (self.slots + PROBES) * _SLOT.size
        self._data_start = _aligned(self._table_end)
        self._is_sealed = _seal(fd)
        self.readable: Readable = _mapped(fd, size) if self._is_sealed else fd
        self.has_room = True
        """Becomes false once the file is too full for new blobs. Existing blobs can still be replaced."""

    def close(self) -> None:
        self.readable = self._fd  # The mapping ends with its last view.
        self._file.close()

    def find(self, key: int) -> Slot | None:
        slot = self._slot_of(key)
        return slot if slot and slot.length else None

    def read(self, slot: Slot) -> np.ndarray:
        """Return the blob with its padding, or only its start if the file was truncated."""
        return read_from(self._fd, slot.offset, slot.length)

    def mark_verified(self, slot: Slot, time_ns: int) -> None:
        os.pwrite(self._fd, _U64.pack(time_ns), slot.at + _SLOT.size - _U64.size)

    def put(self, key: int, data: bytes, verified_ns: int = 0) -> bool:
        """Store a blob, and return whether there was room for it.

        The blob is written with no lock held, and its slot points to it only once it is complete.
        """
        with self._locked():
            room = self._reserve(key, _aligned(len(data)))
        if room is None:
            return False
        written = 0
        while written < len(data):  # After a short write, the next call raises the error.
            written += os.pwrite(self._fd, memoryview(data)[written:], room[0] + written)
        with self._locked():
            if slot := self._slot_of(key):
                os.pwrite(self._fd, _SLOT.pack(key, *room, _checksum(key, *room), verified_ns), slot.at)
        return slot is not None

    def clear(self) -> None:
        with self._locked():
            os.ftruncate(self._fd, 0)
        self.has_room = True

    def usage(self) -> Usage:
        lengths = [length for _, length in self._blobs()]
        end = self._stored_end() or self._data_start + sum(lengths)
        return Usage(len(lengths), end, max(0, end - self._data_start - sum(lengths)))

    def size_for(self, records: int) -> int:
        """Estimate the size that this many entries need, from the existing ones. There must be some."""
        entries, used, lost = self.usage()
        blobs = (used - lost - self._data_start) * records // entries
        slots = _SLOTS_PER_RECORD * records
        return max(blobs + slots * _SLOT.size, slots * _BYTES_PER_SLOT)

    def _reserve(self, key: int, length: int) -> tuple[int, int] | None:
        """Return the offset and length at which to write a blob, or None if there is no room."""
        end = self._stored_end() or self._repair_end()
        slot = self._slot_of(key)
        if slot and slot.length >= length:
            return slot.offset, slot.length
        if slot is None or end + length > self.size:
            # One very large record must not stop a cache that is mostly empty from taking others.
            is_nearly_full = end >= self.size * _NEARLY_FULL_SHARE
            self.has_room = end + min(length, _OUTSIZE_BYTES) < self.size and not is_nearly_full
            return None
        self._set_end(end + length)
        return end, length

    def _stored_end(self) -> int | None:
        """Return the end of the data, or None if the file is new, damaged or truncated."""
        end, checksum = _HEAD.unpack(os.pread(self._fd, _HEAD.size, 0).ljust(_HEAD.size, b"\0"))
        return end if checksum == _checksum(0, end, 0) and end <= os.fstat(self._fd).st_size else None

    def _repair_end(self) -> int:
        end = max((offset + length for offset, length in self._blobs()), default=self._data_start)
        if end <= self.size:  # A very small cache may not even have room for its slots.
            self._set_end(end)
        return end

    def _set_end(self, end: int) -> None:
        # The file grows first, so one that is shorter than its stated end has been truncated.
        if not self._is_sealed or end > os.fstat(self._fd).st_size:
            os.ftruncate(self._fd, end)
        os.pwrite(self._fd, _HEAD.pack(end, _checksum(0, end, 0)), 0)

    def _blobs(self) -> Iterator[tuple[int, int]]:
        """Yield the offset and length of each blob."""
        step = _SLOTS_PER_READ * _SLOT.size
        for start in range(_HEAD.size, self._table_end, step):
            table = os.pread(self._fd, min(step, self._table_end - start), start)
            for key, offset, length, checksum, _ in _SLOT.iter_unpack(
                table[: len(table) - len(table) % _SLOT.size]
            ):
                if key and checksum == _checksum(key, offset, length):
                    yield offset, length

    def _slot_of(self, key: int) -> Slot | None:
        """Return the slot of `key`, or else the free one that it would take. A damaged slot is free."""
        for first in windows(key, self.slots):
            at = _HEAD.size + first * _SLOT.size
            window = os.pread(self._fd, _WINDOW_BYTES, at).ljust(_WINDOW_BYTES, b"\0")
            for held, offset, length, checksum, verified_ns in _SLOT.iter_unpack(window):
                if not held or checksum != _checksum(held, offset, length):
                    return Slot(at)
                if held == key:
                    return Slot(at, offset, length, verified_ns)
                at += _SLOT.size
        return None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)


def _seal(fd: int) -> bool:
    """Forbid the file to shrink, and return whether that worked. It needs a file in memory, on Linux."""
    try:
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    except (AttributeError, OSError):
        return False
    return True


def _mapped(fd: int, size: int) -> Readable:
    try:
        os.ftruncate(fd, size)  # This takes no memory until it is written.
        mapping = mmap.mmap(fd, size, prot=mmap.PROT_READ)
        mapping.madvise(mmap.MADV_DONTDUMP)
    except (OSError, OverflowError, ValueError):  # The process's address space or file size is limited.
        return fd
    return np.frombuffer(mapping, np.uint8)


def read_from(fd: Readable, offset: int, length: int) -> np.ndarray:
    """Return uint8 `[length]`, or fewer bytes if the file ends before them. A mapping gives a view."""
    if isinstance(fd, np.ndarray):
        return fd[offset : offset + length]
    data = np.empty(length, np.uint8)
    count = os.preadv(fd, [data.data], offset)
    while count < length and (more := os.preadv(fd, [data.data[count:]], offset + count)):
        count += more
    return data if count == length else data[:count]


def _aligned(length: int) -> int:
    return length + -length % ALIGNMENT


def _checksum(key: int, offset: int, length: int) -> int:
    return xxhash.xxh3_64_intdigest(_CHECKED_FIELDS.pack(key, offset, length))
