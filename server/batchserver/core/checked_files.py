"""Files with a checksum for each block, so that any range can be verified without reading the rest.

    content | u64 checksum of each 16 KiB of it | u64 length of the content

A checksum is the XXH3-64 of its block, seeded by the file's key plus the block's number. A file that was
truncated, or stored under another key, therefore fails too.
"""

import os
import struct
from collections.abc import Iterable, Iterator

import xxhash

BLOCK_BYTES = 16 << 10
_U64 = struct.Struct("<Q")


class DamagedFile(Exception):
    """The file's size or checksums do not match its content."""


def stored_size(length: int) -> int:
    """Return the size of the file that holds `length` bytes of content."""
    return length + _U64.size * (-(-length // BLOCK_BYTES) + 1)


def with_checksums(key: str, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the pieces of content, followed by the checksums and the length that complete the file."""
    checksums = bytearray()
    length = 0
    unhashed = b""
    for piece in pieces:
        length += len(piece)
        data = memoryview(unhashed + piece)
        whole = len(data) - len(data) % BLOCK_BYTES
        checksums += _checksums(key, len(checksums) // _U64.size, data[:whole])
        unhashed = bytes(data[whole:])
        yield piece
    checksums += _checksums(key, len(checksums) // _U64.size, memoryview(unhashed))
    yield bytes(checksums) + _U64.pack(length)


def content_length(descriptor: int) -> int:
    """Return the length of the content. Raises `DamagedFile` if the file's size does not agree with it."""
    size = os.fstat(descriptor).st_size
    length = int.from_bytes(os.pread(descriptor, _U64.size, max(0, size - _U64.size)), "little")
    if stored_size(length) != size:
        raise DamagedFile
    return length


def read_checked(descriptor: int, key: str, length: int, start: int, end: int) -> bytes:
    """Read and verify a range. `length` is the length of the whole content, and `end` is clamped to it."""
    end = min(end, length)
    if end <= start:
        return b""
    first = start // BLOCK_BYTES
    count = -(-end // BLOCK_BYTES) - first
    base = first * BLOCK_BYTES
    data = os.pread(descriptor, min(count * BLOCK_BYTES, length - base), base)
    stored = os.pread(descriptor, count * _U64.size, length + first * _U64.size)
    if len(data) < end - base or _checksums(key, first, memoryview(data)) != stored:
        raise DamagedFile
    return data[start - base : end - base]


def _checksums(key: str, first_block: int, data: memoryview) -> bytes:
    seed = (xxhash.xxh3_64_intdigest(key.encode()) >> 1) + first_block
    starts = range(0, len(data), BLOCK_BYTES)
    return b"".join(
        [xxhash.xxh3_64_digest(data[at : at + BLOCK_BYTES], seed + block) for block, at in enumerate(starts)]
    )
