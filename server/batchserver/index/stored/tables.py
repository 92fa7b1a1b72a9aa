"""The table: one part's records, in a file that is read one block at a time.

    prefix | u32 header length | header | directory | blocks            (integers are little-endian)

The header is a sorted JSON list of `[bucket, count]` pairs. A block is the zlib-compressed JSON of up to
`BLOCK_RECORDS` rows of one bucket. A row is `[name, locator]`, followed by the record's video headers if it
has any. The directory has a slot for each block, bucket by bucket, with the block's offset from the first
block, its length and its checksum. The checksum also covers the table's digest, the bucket and the block's
number, so an intact block in the wrong place is detected too.
"""

import hashlib
import json
import os
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from batchserver.core.digests import canonical_json, digest_of
from batchserver.core.files import ScratchFile
from batchserver.core.text import load_json
from batchserver.index.stored.files import COPY_BYTES, PREFIX, IndexFiles, UnusableFile, check_prefix

Bucket = tuple[int, ...] | None
Counts = list[tuple[Bucket, int]]
"""The number of records in each bucket that has any."""
BlockId = tuple[Bucket, int]
"""A block's bucket, and its number among that bucket's blocks."""

BLOCK_RECORDS = 32
_HEAD = struct.Struct(f"<{len(PREFIX)}sI")
_SLOT = struct.Struct("<QII")
_BETWEEN_ROWS = b'],["'
_MAX_KEPT_BYTES = 16 << 20
_BYTES_AROUND_A_ROW = 48

_Content = list[bytes] | bytes
"""The JSON of each row of a block, without its `["` and `]`. Or else that of the whole block."""


class _KeptBlocks(dict[tuple["PartTable", BlockId], _Content]):
    """The blocks that this process has read, from all tables. It is emptied whenever it is full."""

    _bytes = 0  # Racing threads may lose an update, which only moves the next emptying a little.

    def keep(self, table: "PartTable", block: BlockId, content: _Content, size: int) -> None:
        size += _BYTES_AROUND_A_ROW * BLOCK_RECORDS
        if size > _MAX_KEPT_BYTES:
            return
        if self._bytes + size > _MAX_KEPT_BYTES:
            self.clear()
            self._bytes = 0
        self[table, block] = content
        self._bytes += size


_kept_blocks = _KeptBlocks()


def table_name(digest: str) -> str:
    return f"tables/{digest[:2]}/{digest}"


def bucket_from_json(bucket: list[int] | None) -> Bucket:
    return None if bucket is None else tuple(bucket)


def bucket_order(bucket: Bucket) -> tuple[int, ...]:
    """Return the key by which tables and manifests sort their buckets."""
    return bucket or ()


def counts_from_json(pairs: list[Any]) -> Counts:
    return [(bucket_from_json(bucket), count) for bucket, count in pairs]


def _block_numbers(record_count: int) -> range:
    return range((record_count + BLOCK_RECORDS - 1) // BLOCK_RECORDS)


def block_ids(counts: Counts) -> list[BlockId]:
    """List the blocks of a table that has these counts, in the order of its records."""
    return [(bucket, number) for bucket, count in counts for number in _block_numbers(count)]


def _block_checksum(digest: str, bucket: Bucket, number: int, block_crc: int) -> int:
    return zlib.crc32(f"{digest} {bucket} {number}".encode(), block_crc)


class _BucketBlocks:
    """The state of one bucket while a table is being written."""

    def __init__(self) -> None:
        self.count = 0
        self.waiting: list[tuple[Any, ...]] = []
        self.hash = hashlib.sha256()
        self.slots = array("Q")  # offset, length and CRC of each block


class PartTableWriter:
    """Encodes a table. `add` the records in the source's order, call `finish`, and then write `pieces`."""

    def __init__(self) -> None:
        self._buckets: dict[Bucket, _BucketBlocks] = {}
        self._scratch = ScratchFile()

    def add(self, bucket: Bucket, *row: Any) -> None:
        blocks = self._buckets.get(bucket)
        if blocks is None:
            blocks = self._buckets[bucket] = _BucketBlocks()
        blocks.waiting.append(row)
        if len(blocks.waiting) == BLOCK_RECORDS:
            self._flush(blocks)

    def add_encoded(self, bucket: Bucket, rows: list[str]) -> None:
        """Add rows that are given as their canonical JSON."""
        blocks = self._buckets.setdefault(bucket, _BucketBlocks())
        rows = [*map(canonical_json, blocks.waiting), *rows]
        whole = len(rows) - len(rows) % BLOCK_RECORDS
        for start in range(0, whole, BLOCK_RECORDS):
            self._write(blocks, f"[{','.join(rows[start : start + BLOCK_RECORDS])}]".encode(), BLOCK_RECORDS)
        blocks.waiting = list(map(json.loads, rows[whole:]))

    def _flush(self, blocks: _BucketBlocks) -> None:
        self._write(blocks, canonical_json(blocks.waiting).encode(), len(blocks.waiting))
        blocks.waiting.clear()

    def _write(self, blocks: _BucketBlocks, text: bytes, count: int) -> None:
        # Each record is hashed with a comma after it, so the digest does not depend on where blocks end.
        blocks.hash.update(text[1:-1] + b",")
        block = zlib.compress(text, 1)
        blocks.slots.extend((self._scratch.tell(), len(block), zlib.crc32(block)))
        self._scratch.write(block)
        blocks.count += count

    def finish(self) -> tuple[str, Counts]:
        """Return the records' digest and counts. The digest is frozen, since fingerprints include it."""
        self._buckets = dict(sorted(self._buckets.items(), key=lambda item: bucket_order(item[0])))
        for blocks in self._buckets.values():
            if blocks.waiting:
                self._flush(blocks)
        buckets = self._buckets.items()
        digest = digest_of([(bucket, blocks.hash.hexdigest()) for bucket, blocks in buckets])
        return digest, [(bucket, blocks.count) for bucket, blocks in buckets]

    def pieces(self, digest: str, counts: Counts) -> Iterator[bytes]:
        header = canonical_json(counts).encode()
        yield _HEAD.pack(PREFIX, len(header)) + header
        for bucket, blocks in self._buckets.items():
            slots = zip(blocks.slots[0::3], blocks.slots[1::3], blocks.slots[2::3], strict=True)
            yield b"".join(
                _SLOT.pack(offset, length, _block_checksum(digest, bucket, number, crc))
                for number, (offset, length, crc) in enumerate(slots)
            )
        self._scratch.seek(0)
        yield from iter(lambda: self._scratch.read(COPY_BYTES), b"")

    def close(self) -> None:
        self._scratch.close()


class PartTable:
    """Reads a stored table. It is thread-safe and keeps no file open, so a process can hold thousands."""

    def __init__(self, files: IndexFiles, digest: str, *, fresh: bool = False) -> None:
        self._digest = digest
        self._directories: dict[Bucket, int] = {}
        self._counts: dict[Bucket, int] = {}
        descriptor = files.open(table_name(digest), fresh=fresh)
        try:
            self._size = os.fstat(descriptor).st_size
            prefix, header_length = _HEAD.unpack(self._read(descriptor, 0, _HEAD.size))
            check_prefix(prefix)
            position = _HEAD.size + header_length
            header = self._read(descriptor, _HEAD.size, header_length)
            for bucket, count in counts_from_json(load_json(header)):
                self._directories[bucket] = position
                self._counts[bucket] = count
                position += len(_block_numbers(count)) * _SLOT.size
        except (ValueError, TypeError):
            raise UnusableFile("is damaged") from None
        finally:
            os.close(descriptor)
        self._blocks_start = position
        self._path = files.path(table_name(digest))

    def _read(self, descriptor: int, start: int, length: int) -> bytes:
        if start + length > self._size:  # A damaged length could ask for gigabytes.
            raise UnusableFile("is damaged")
        data = os.pread(descriptor, length, start)
        if len(data) != length:
            raise UnusableFile("is damaged")
        return data

    def rows(self, wanted: Mapping[BlockId, Sequence[int]]) -> Iterator[list[Any]]:
        """Yield the rows with these numbers in these blocks, in that order."""
        blocks = {block: _kept_blocks.get((self, block), b"") for block in wanted}
        if unread := [block for block, content in blocks.items() if not content]:
            for block, text in zip(unread, self.texts(unread), strict=True):
                blocks[block] = self._split(block, text)
                _kept_blocks.keep(self, block, blocks[block], len(text))
        for content, numbers in zip(blocks.values(), wanted.values(), strict=True):
            if isinstance(content, bytes):
                yield from map(load_json(content).__getitem__, numbers)
            else:
                # A shuffled batch takes one row of each block, so the others are not parsed.
                for number in numbers:
                    yield load_json(b'["%b]' % content[number])

    def _split(self, block: BlockId, text: bytes) -> _Content:
        bucket, number = block
        rows = text[3:-2].split(_BETWEEN_ROWS)
        # The separator can also occur inside a row, and then there are too many pieces.
        count = min(self._counts[bucket] - number * BLOCK_RECORDS, BLOCK_RECORDS)
        return rows if len(rows) == count else text

    def texts(self, ids: Iterable[BlockId]) -> Iterator[bytes]:
        """Yield the JSON of each of these blocks."""
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            for bucket, number in ids:
                if bucket not in self._directories:
                    raise UnusableFile("is damaged")
                slot = self._read(descriptor, self._directories[bucket] + number * _SLOT.size, _SLOT.size)
                offset, length, checksum = _SLOT.unpack(slot)
                block = self._read(descriptor, self._blocks_start + offset, length)
                if _block_checksum(self._digest, bucket, number, zlib.crc32(block)) != checksum:
                    raise UnusableFile("is damaged")
                yield zlib.decompress(block)
        finally:
            os.close(descriptor)

    def records(self, counts: Counts) -> Iterator[tuple[Any, ...]]:
        """Yield each record as its bucket followed by the items of its row."""
        ids = block_ids(counts)
        for (bucket, _), text in zip(ids, self.texts(ids), strict=True):
            for row in load_json(text):
                yield bucket, *row


def table_problem(files: IndexFiles, digest: str, counts: Counts) -> UnusableFile | None:
    """Read the whole table, and return what is wrong with it, if anything."""
    try:
        for _ in PartTable(files, digest, fresh=True).records(counts):
            pass
    except UnusableFile as problem:
        return problem
    return None
