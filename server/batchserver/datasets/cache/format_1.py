"""Reads the disk caches of releases 0.1.0 and 0.2.0. They are never written.

    u64 end of the data | slots of three u64: key, offset, length | blobs

A blob is `u64 length of the header | header | buffers | checksum`, with the header and each buffer padded to
16 bytes. The checksum is the XXH3-64 of the rest, seeded by the key. An entry does not say what it was made
from, so it is taken to be as old as the file.
"""

import os
import struct

import numpy as np
import xxhash

from batchproto import batch_pb2 as pb
from batchserver.datasets.cache.entries import Prepared, buffers_in, decoded
from batchserver.datasets.cache.file import PROBES, slot_count, windows

_U64 = struct.Struct("<Q")
_SLOT = struct.Struct("<QQQ")
_ALIGNMENT = 16


class Format1Cache:
    """Owns the descriptor `fd`. Thread-safe."""

    def __init__(self, fd: int, size: int, records: int) -> None:
        self._file = os.fdopen(fd, "rb", buffering=0)
        self._fd = fd
        self._size = size
        self._slots = slot_count(size, records)
        self.modified_ns = os.fstat(fd).st_mtime_ns

    def close(self) -> None:
        self._file.close()

    def get(self, key: int) -> Prepared | None:
        offset, length = self._place_of(key)
        if not 2 * _U64.size <= length <= self._size - offset:
            return None
        blob = np.empty(length, np.uint8)
        if os.preadv(self._fd, [blob.data], offset) != length:
            return None
        if xxhash.xxh3_64_digest(blob.data[: -_U64.size], key) != blob[-_U64.size :].tobytes():
            return None
        end = _U64.size + _U64.unpack_from(blob.data)[0]
        header = pb.Header.FromString(blob[_U64.size : end].tobytes())
        header.ClearField("doubts")  # They describe the behaviour of those releases.
        return decoded(header, buffers_in(blob, header, end, _ALIGNMENT), length)

    def _place_of(self, key: int) -> tuple[int, int]:
        window_bytes = PROBES * _SLOT.size
        for first in windows(key, self._slots):
            window = os.pread(self._fd, window_bytes, _U64.size + first * _SLOT.size)
            for held, offset, length in _SLOT.iter_unpack(window.ljust(window_bytes, b"\0")):
                if held in (0, key):
                    return offset, length if held else 0
        return 0, 0
