"""The stored form of a joined table: a hash table on disk, which is read a few bytes at a time.

    magic | rows | slots | directory | summary | u32 length of the summary | XXH3-64 of all before it

A row is the JSON `[key, cells, sizes]`, a line break, and its large cells, whose lengths `sizes` has by
column. Rows are in the table's order. Each has a slot, with the hash of its key's loose name, its place and
its CRC. Slots are sorted by that hash, and rows with one hash keep their order. The directory has an item for
each value of the hash's top bits, with the range of those slots and their CRC. So a lookup takes three small
reads, and verifies all that it uses. Integers are little-endian.
"""

import json
import os
import struct
import weakref
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash
from pydantic_core import PydanticSerializationError, to_json

from batchserver.core.checked_files import DamagedFile
from batchserver.core.errors import ConfigError
from batchserver.core.records import MAX_RECORD_BYTES
from batchserver.core.runtime.activity import note_activity
from batchserver.core.text import MAX_CAPTION_BYTES, load_json
from batchserver.formats.tables.rows import Row
from batchserver.sources.columns import JSON_FIELD, TEXT_TOO_LARGE, cell_bytes, row_json
from batchserver.sources.tables.layout import is_long_list
from batchserver.sources.tables.names import loose_name

MAGIC = b"BSJOIN\x00\x01"
"""It is in the file's name too, so change it if the same table would now give other rows."""

_SLOT = struct.Struct("<QQII")
_SLOT_TYPE = np.dtype([("hash", "<u8"), ("start", "<u8"), ("length", "<u4"), ("crc", "<u4")])
_ITEM = struct.Struct("<QII")
_END = struct.Struct("<I8s")
_SLOTS_AN_ITEM = 8
_ITEMS_AT_ONCE = 1 << 14
_PIECE_BYTES = 1 << 20
_SCALARS = (int, float, bool)


class TableSummary(NamedTuple):
    """What is known of a table without reading its rows. No digest depends on the order of the columns."""

    rows: int
    slots_start: int
    bits: int
    """The number of the hash's bits that choose an item of the directory."""
    depths: list[int]
    """The numbers of slashes that occur in keys."""
    example: str
    """The first key, for messages."""
    keys: str
    """A digest of the keys, and of the order of rows that share one. Other rows may be in any order."""
    columns: dict[str, list[int]]
    """For each column, a digest of the keys that have a value in it, and a digest of those values."""


class JoinState(NamedTuple):
    """One join, as a server found it at startup. It holds only JSON values."""

    file: str
    summary: list[Any]
    """The items of its `TableSummary`."""
    names: dict[str, str]
    aliases: dict[str, str]
    """See `JoinedTable` for these two."""
    digest: str
    """A digest of all that the join gives records. It is in the signature and the cache's key."""
    scanned: str
    """A digest of all that a scan uses. Parts are scanned again when it changes."""
    selecting: str
    """A digest of the values that choose records and buckets. A snapshot made with others is not served."""
    texts: Sequence[str] = ()
    """The columns that the pipeline reads as text. Storing the table again needs them."""


class StoredRow(NamedTuple):
    number: int
    """Unique in the table, and less than its number of rows."""
    key: str
    cells: Row
    """Large cells, which are arrays and binary values, are bytes."""


def _hash(loose: str) -> int:
    return xxhash.xxh3_64_intdigest(loose.encode(errors="surrogatepass"))


def encode_table(rows: Iterable[tuple[str, Row]], columns: Iterable[str]) -> Iterator[bytes]:
    """Yield the pieces of the file. `columns` is read after `rows`. This holds 32 bytes a row in memory."""
    digest = xxhash.xxh3_64()
    for piece in _pieces(rows, columns):
        note_activity()
        digest.update(piece)
        yield piece
    yield digest.digest()


def _pieces(rows: Iterable[tuple[str, Row]], columns: Iterable[str]) -> Iterator[bytes]:
    hashes, starts, crcs = array("Q"), array("Q", [len(MAGIC)]), array("I")
    sums: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    depths = set()
    example = ""
    waiting = bytearray(MAGIC)
    for key, cells in rows:
        key_hash = _hash(loose_name(key))
        large = {}
        for column, cell in cells.items():
            if type(cell) is str:
                content = cell.encode(errors="surrogatepass")
                if len(content) > MAX_CAPTION_BYTES and column != JSON_FIELD:
                    raise ConfigError(f"files: the row of {key:.200} cannot be joined: {TEXT_TOO_LARGE}")
            elif type(cell) not in _SCALARS and (isinstance(cell, bytes | np.ndarray) or is_long_list(cell)):
                content = large[column] = cell_bytes(cell)
            else:
                content = b"\xff" + ascii(cell).encode()  # No text begins so, so 1 and "1" differ.
            of_column = sums[column]
            of_column[0] += key_hash
            of_column[1] += xxhash.xxh3_64_intdigest(content, key_hash)
        row = _encode_row(key, cells, large)
        hashes.append(key_hash)
        starts.append(starts[-1] + len(row))
        crcs.append(zlib.crc32(row))
        depths.add(key.count("/"))
        example = example or key
        waiting += row
        if len(waiting) >= _PIECE_BYTES:
            yield bytes(waiting)
            waiting.clear()
    if not sums:
        raise ConfigError("files: the table has no rows, or no values besides those of the column in `by`")
    yield bytes(waiting)
    sums = {column: sums[column] for column in sorted(columns)}

    bits = (len(hashes) // _SLOTS_AN_ITEM).bit_length()
    keys = xxhash.xxh3_128()
    yield from _slots_and_directory(np.asarray(hashes), np.asarray(starts), np.asarray(crcs), bits, keys)
    summary = TableSummary(len(hashes), starts[-1], bits, sorted(depths), example, keys.hexdigest(), sums)
    text = json.dumps(summary).encode()
    yield text + struct.pack("<I", len(text))


def _encode_row(key: str, cells: Row, large: dict[str, bytes]) -> bytes:
    if large:
        cells = {column: cell for column, cell in cells.items() if column not in large}
    sizes = {column: len(content) for column, content in large.items()}
    try:
        head = to_json((key, cells, sizes))
    except PydanticSerializationError:  # Lone surrogates, as in a file name that is not UTF-8.
        head = row_json((key, cells, sizes))
    if len(head) + sum(sizes.values()) > MAX_RECORD_BYTES:
        raise ConfigError(
            f"files: the row of {key:.200} is over {MAX_RECORD_BYTES >> 30} GiB; make it smaller"
        )
    return b"".join((head, b"\n", *large.values()))


def _slots_and_directory(
    hashes: np.ndarray, starts: np.ndarray, crcs: np.ndarray, bits: int, keys: xxhash.xxh3_128
) -> Iterator[bytes]:
    """Yield these two sections, and update `keys` to the digest of that name in `TableSummary`."""
    order = np.argsort(hashes, kind="stable")
    hashes.sort()
    firsts = np.array([item << (64 - bits) for item in range(1 << bits)], np.uint64)
    bounds = np.append(np.searchsorted(hashes, firsts), len(hashes))
    directory = bytearray()
    for first_item in range(0, 1 << bits, _ITEMS_AT_ONCE):
        edges = bounds[first_item : first_item + _ITEMS_AT_ONCE + 1].tolist()
        rows = order[edges[0] : edges[-1]]
        slots = np.empty(len(rows), _SLOT_TYPE)
        slots["hash"], slots["crc"] = hashes[edges[0] : edges[-1]], crcs[rows]
        slots["start"], slots["length"] = starts[rows], starts[rows + 1] - starts[rows]
        is_repeat = slots["hash"][1:] == slots["hash"][:-1]
        keys.update(slots["hash"].tobytes())
        keys.update(slots["crc"][1:][is_repeat].tobytes() + slots["crc"][:-1][is_repeat].tobytes())
        data = slots.tobytes()
        for item, (start, end) in enumerate(pairwise(edges), first_item):
            own = data[(start - edges[0]) * _SLOT.size : (end - edges[0]) * _SLOT.size]
            directory += _ITEM.pack(start, end - start, zlib.crc32(own, item + 1))
        yield data
    yield bytes(directory)


class StoredTable:
    """An open file. It is thread-safe, and raises `DamagedFile` for anything that fails its checksum."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size

    def _read(self, start: int, length: int) -> bytes:
        if not 0 <= start <= self._size - length:  # A damaged length could ask for gigabytes.
            raise DamagedFile
        data = os.pread(self._descriptor, length, start)
        if len(data) != length:
            raise DamagedFile
        return data

    def verified_summary(self) -> TableSummary:
        """Verify the whole file, and return its summary."""
        length, checksum = _END.unpack(self._read(self._size - _END.size, _END.size))
        digest = xxhash.xxh3_64()
        end = self._size - len(checksum)
        for start in range(0, end, _PIECE_BYTES):
            note_activity()
            digest.update(self._read(start, min(_PIECE_BYTES, end - start)))
        if digest.digest() != checksum:
            raise DamagedFile
        return TableSummary(*json.loads(self._read(self._size - _END.size - length, length)))

    def rows(self, summary: TableSummary, loose: str) -> list[StoredRow]:
        """Return the rows whose keys have this loose name, in the table's order."""
        wanted = _hash(loose)
        item = wanted >> (64 - summary.bits)
        directory_start = summary.slots_start + summary.rows * _SLOT.size
        first, count, crc = _ITEM.unpack(self._read(directory_start + item * _ITEM.size, _ITEM.size))
        slots = self._read(summary.slots_start + first * _SLOT.size, count * _SLOT.size)
        if zlib.crc32(slots, item + 1) != crc:
            raise DamagedFile
        rows = []
        for number, (key_hash, start, length, crc) in enumerate(_SLOT.iter_unpack(slots), first):
            if key_hash == wanted:
                data = self._read(start, length)
                if zlib.crc32(data) != crc:
                    raise DamagedFile
                key, cells = _decode_row(data)
                if key == loose or loose_name(key) == loose:  # Two names may have one hash.
                    rows.append(StoredRow(number, key, cells))
        return rows


def _decode_row(data: bytes) -> tuple[str, dict[str, Any]]:
    position = data.index(b"\n") + 1
    key, cells, sizes = load_json(data[:position])
    for column, size in sizes.items():
        cells[column] = data[position : position + size]
        position += size
    return key, cells
