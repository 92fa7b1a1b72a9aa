"""One part's records, in a file that is read a block at a time.

    prefix | u32 header length | header | directory | blocks            (integers are little-endian)

The header is JSON: `[bucket, count]` pairs, sorted. A block is the zlib-compressed JSON of up to
`BLOCK_RECORDS` rows of one bucket: `[name, locator]`, then its videos if the record has any. The directory
has a slot for each block, bucket by bucket: its offset among the blocks, its length and a check. The check
also covers the table's name, the bucket and the block's number, so a block is believed only in its own place.
"""

import hashlib
import os
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from batchserver.core.digests import canonical_json, digest_of
from batchserver.core.files import ScratchFile
from batchserver.core.text import load_json
from batchserver.index.files import COPY_BYTES, PREFIX, IndexFiles, Unusable, check_prefix

Bucket = tuple[int, ...] | None
Counts = list[tuple[Bucket, int]]
BlockId = tuple[Bucket, int]
"""A block's bucket, and its number among that bucket's blocks."""

BLOCK_RECORDS = 32
_HEAD = struct.Struct(f"<{len(PREFIX)}sI")
_SLOT = struct.Struct("<QII")


def table_name(digest: str) -> str:
    return f"tables/{digest[:2]}/{digest}"


def bucket_from_json(bucket: list[int] | None) -> Bucket:
    return None if bucket is None else tuple(bucket)


def bucket_order(bucket: Bucket) -> tuple[int, ...]:
    """The key by which buckets are sorted, in tables and manifests alike."""
    return bucket or ()


def counts_from_json(pairs: list[Any]) -> Counts:
    return [(bucket_from_json(bucket), count) for bucket, count in pairs]


def _block_numbers(record_count: int) -> range:
    return range((record_count + BLOCK_RECORDS - 1) // BLOCK_RECORDS)


def _check(digest: str, bucket: Bucket, number: int, block_crc: int) -> int:
    return zlib.crc32(f"{digest} {bucket} {number}".encode(), block_crc)


class _Column:
    """The records of one bucket, while they are written."""

    def __init__(self) -> None:
        self.count = 0
        self.waiting: list[tuple[Any, ...]] = []
        self.hash = hashlib.sha256()
        self.slots = array("Q")  # offset, length and CRC of each block


class TableWriter:
    """Takes a part's records in the source's order. Call `finish`, and then `pieces` for the file's bytes."""

    def __init__(self) -> None:
        self._columns: dict[Bucket, _Column] = {}
        self._blocks = ScratchFile()

    def add(self, bucket: Bucket, *row: Any) -> None:
        column = self._columns.get(bucket)
        if column is None:
            column = self._columns[bucket] = _Column()
        column.waiting.append(row)
        if len(column.waiting) == BLOCK_RECORDS:
            self._flush(column)

    def _flush(self, column: _Column) -> None:
        text = canonical_json(column.waiting).encode()
        # Each record is hashed with a comma after it, so the digest does not depend on where blocks end.
        column.hash.update(text[1:-1] + b",")
        block = zlib.compress(text, 1)
        column.slots.extend((self._blocks.tell(), len(block), zlib.crc32(block)))
        self._blocks.write(block)
        column.count += len(column.waiting)
        column.waiting.clear()

    def finish(self) -> tuple[str, Counts]:
        """The digest of the records, and their counts."""
        self._columns = dict(sorted(self._columns.items(), key=lambda item: bucket_order(item[0])))
        for column in self._columns.values():
            if column.waiting:
                self._flush(column)
        columns = self._columns.items()
        digest = digest_of([(bucket, column.hash.hexdigest()) for bucket, column in columns])
        return digest, [(bucket, column.count) for bucket, column in columns]

    def pieces(self, digest: str, counts: Counts) -> Iterator[bytes]:
        header = canonical_json(counts).encode()
        yield _HEAD.pack(PREFIX, len(header)) + header
        for bucket, column in self._columns.items():
            slots = zip(column.slots[0::3], column.slots[1::3], column.slots[2::3], strict=True)
            yield b"".join(
                _SLOT.pack(offset, length, _check(digest, bucket, number, crc))
                for number, (offset, length, crc) in enumerate(slots)
            )
        self._blocks.seek(0)
        yield from iter(lambda: self._blocks.read(COPY_BYTES), b"")

    def close(self) -> None:
        self._blocks.close()


class Table:
    """A stored table. It keeps no file open, so any number fit in a process. Thread-safe."""

    def __init__(self, files: IndexFiles, digest: str, *, fresh: bool = False) -> None:
        self._digest = digest
        self._directories: dict[Bucket, int] = {}
        descriptor = files.open(table_name(digest), fresh=fresh)
        try:
            self._size = os.fstat(descriptor).st_size
            prefix, header_length = _HEAD.unpack(self._read(descriptor, 0, _HEAD.size))
            check_prefix(prefix)
            position = _HEAD.size + header_length
            header = self._read(descriptor, _HEAD.size, header_length)
            for bucket, count in counts_from_json(load_json(header)):
                self._directories[bucket] = position
                position += len(_block_numbers(count)) * _SLOT.size
        except (ValueError, TypeError):
            raise Unusable("is damaged") from None
        finally:
            os.close(descriptor)
        self._blocks_start = position
        self._path = files.path(table_name(digest))

    def _read(self, descriptor: int, start: int, length: int) -> bytes:
        if start + length > self._size:  # A damaged length could ask for gigabytes.
            raise Unusable("is damaged")
        data = os.pread(descriptor, length, start)
        if len(data) != length:
            raise Unusable("is damaged")
        return data

    def blocks(self, ids: Iterable[BlockId]) -> Iterator[list[Any]]:
        """The rows of each block."""
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            for bucket, number in ids:
                if bucket not in self._directories:
                    raise Unusable("is damaged")
                slot = self._read(descriptor, self._directories[bucket] + number * _SLOT.size, _SLOT.size)
                offset, length, check = _SLOT.unpack(slot)
                block = self._read(descriptor, self._blocks_start + offset, length)
                if _check(self._digest, bucket, number, zlib.crc32(block)) != check:
                    raise Unusable("is damaged")
                yield load_json(zlib.decompress(block))
        finally:
            os.close(descriptor)

    def records(self, counts: Counts) -> Iterator[tuple[Any, ...]]:
        """Each row, after its bucket."""
        for bucket, count in counts:
            for block in self.blocks((bucket, number) for number in _block_numbers(count)):
                for row in block:
                    yield bucket, *row


def table_problem(files: IndexFiles, digest: str, counts: Counts) -> Unusable | None:
    """What is wrong with the stored table, after reading all of it."""
    try:
        for _ in Table(files, digest, fresh=True).records(counts):
            pass
    except Unusable as problem:
        return problem
    return None
