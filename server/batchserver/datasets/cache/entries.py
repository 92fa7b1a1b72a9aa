"""Defines the bytes of one cache entry: the result of `Pipeline.prepare` for a record, and its origin.

An entry has a *head*, which is always read, and then the rows of its pictures, of which a crop needs only
some. Prepared copies hold these bytes too, so the format is frozen. All numbers are little-endian.

    head:  u64 checksum | u64 length of the head | u32 length of the JSON | u32 length of the header
           | origin (three u64) | JSON | header | for each band of each picture, u64 checksum
           | the header's buffers, each at a multiple of 64 bytes
    rows:  each picture as uint8 `[H, W, 3]`, at a multiple of 64 bytes

The first checksum covers the rest of the head, and is seeded by the entry's key. A picture is divided into
bands of rows. So a reader that has verified the head can verify and use some rows without touching the
others. All checksums are XXH3-64.

The JSON is `[content, tuples, others, pictures, jpegs]`, and `content` is `[name, metadata, value]`. It is
used because it parses several times faster than protobuf. What JSON cannot hold is listed by its *path*, the
keys and indices that lead to it in `content`:

- `tuples` has the paths of the lists that stand for tuples, inner ones first.
- `others` has the paths of values such as arrays, which `content` holds as null. The header encodes the list
  of those values as a batch is encoded on the wire, with its buffers.
- `pictures` has `[key, width, height, rows in a band]` for each picture of `value` that is stored as rows.
- `jpegs` has `[key, width, height]` for each one that is stored as a JPEG, whose bytes are in `others`.

The header also holds the data warnings from `prepare`, so that a hit reports the same warnings as a miss. It
is empty if there are no warnings and no other values.

Rows on disk are copied and then verified. Another process may overwrite or truncate the file at any time, so
only a copy is still what was verified when it is used. Rows in a sealed file in memory are used in place.
"""

import errno
import functools
import json
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning
from batchproto.decoding import decode, elements, pixels_of, plain_tensor
from batchproto.encoding import encode
from batchproto.errors import Unsendable
from batchproto.values import Constant
from batchserver.datasets.cache.file import ALIGNMENT, Readable, read_from
from batchserver.pipelines.base import Deferred

if TYPE_CHECKING:
    from batchserver.imaging.picture import Box, Picture

BAND_BYTES = 32 << 10
"""A band has the fewest rows that make it at least this long."""
_CHECKSUM_BYTES = 8
_FIXED = struct.Struct("<8sQIIQQQ")
_FIRST_READ_BYTES = 2048  # Most heads are shorter.
_LAZY_FROM_BYTES = 64 << 10  # A second read of a smaller entry would cost more than it saves.
_JSON_DEPTH = 8
_ONLY_FROM_MEMORY = getattr(os, "RWF_NOWAIT", 0)
_parse_json = json.JSONDecoder().raw_decode

Path = list[str | int]


class DamagedEntry(BaseException):
    """The rows of a picture that was read lazily are damaged or gone, so its record must be loaded again.

    It is not an `Exception`, so that a user's step cannot catch it by accident and serve something else.
    """


@dataclass(slots=True)
class Prepared:
    """The content of a cache entry. `value` is the result of `Pipeline.prepare`."""

    name: str
    metadata: dict[str, Any]
    value: Any
    warnings: tuple[DataWarning, ...] = ()
    """For a cache hit, the data warnings that `prepare` noted when the entry was made."""
    cached_bytes: int = 0
    """For a cache hit, the number of bytes that it takes in memory."""


class Origin(NamedTuple):
    """Digests of what an entry was made from. Each is 0 where there is nothing to record."""

    code: int = 0
    """A digest of the user's code."""
    files: int = 0
    """A digest of the sizes, and the times or ETags, of the record's files."""
    listing: int = 0
    """A digest of a startup listing that covers those files. If it matches, they need not be examined."""


@functools.cache
def _picture_class() -> type["Picture"]:
    # Imported late, so that a server without a cache loads no image code.
    from batchserver.imaging import Picture

    return Picture


@dataclass(slots=True)
class Rendered:
    """The result of `prepare`, with each lazy `Picture` or `Deferred` replaced by its pixels or its JPEG."""

    value: Any
    pictures: dict[Any, tuple[int, int]]
    """The width and height of each picture, by its key."""

    @classmethod
    def of(cls, value: Any) -> "Rendered":
        if type(value) is not dict:
            return cls(value, {})
        pictures = {key: item for key, item in value.items() if isinstance(item, _picture_class())}
        rendered = {key: item.jpeg_bytes() or item.pixels() for key, item in pictures.items()}
        deferred = {key: item.lazy.pixels() for key, item in value.items() if isinstance(item, Deferred)}
        sizes = {key: (item.width, item.height) for key, item in pictures.items()}
        return cls({**value, **rendered, **deferred}, sizes)

    def with_pictures(self) -> Any:
        """Return the value as `Pipeline.sample` expects it, with those pixels wrapped in pictures again."""
        if not self.pictures:
            return self.value
        kind = _picture_class()
        value = dict(self.value)
        for key, size in self.pictures.items():
            item = value[key]
            value[key] = kind.of_jpeg(*size, item) if isinstance(item, bytes) else kind.of(item)
        return value


class _JsonSplitter:
    """Divides a value into what JSON restores exactly, and the rest."""

    def __init__(self) -> None:
        self.tuples: list[Path] = []
        self.paths: list[Path] = []
        self.others: list[Any] = []

    def plain(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float) or (kind is int and abs(value) < 1 << 63):
            return value
        if kind is str and _is_plain_text(value):
            return value
        if len(path) < _JSON_DEPTH:
            if kind is dict and all(map(_is_plain_text, value)):
                return {key: self.plain(item, [*path, key]) for key, item in value.items()}
            if kind in (list, tuple):
                items = [self.plain(item, [*path, index]) for index, item in enumerate(value)]
                if kind is tuple:
                    self.tuples.append(path)
                return items
        self.paths.append(path)
        self.others.append(value)
        return None


def _is_plain_text(value: Any) -> bool:
    # JSON would join two neighbouring surrogates into one character.
    return type(value) is str and (value.isascii() or json.loads(json.dumps(value)) == value)


def pack(
    key: int, origin: Origin, prepared: Prepared, rendered: Rendered, warnings: Iterable[DataWarning]
) -> bytes:
    """Return the entry's bytes. Raises `Unsendable` if the value cannot be stored."""
    value = dict(rendered.value) if rendered.pictures else rendered.value
    pictures, jpegs, rows, checksums = [], [], [], []
    for name, (width, height) in rendered.pictures.items():
        if type(name) not in (str, int):
            raise Unsendable(f"`prepare` gave a picture under the key {name!r:.60}; use a string as the key")
        if isinstance(value[name], bytes):
            jpegs.append([name, width, height])
            continue
        band_rows = -(-BAND_BYTES // (3 * width))
        pictures.append([name, width, height, band_rows])
        rows.append(value[name].reshape(-1).data)
        checksums.append(_band_checksums(rows[-1], 3 * width * band_rows))
        value[name] = None
    splitter = _JsonSplitter()
    content = splitter.plain([prepared.name, prepared.metadata, value], [])
    text = json.dumps([content, splitter.tuples, splitter.paths, pictures, jpegs], separators=(",", ":"))

    header = pb.Header(doubts=[warning.to_message() for warning in warnings])
    buffers = []
    if splitter.others:
        buffers = _encode_others(splitter, header.batch)
        header.buffer_sizes[:] = [buffer.nbytes for buffer in buffers]
    serialized = header.SerializeToString()
    described = b"".join([bytes(_FIXED.size), text.encode(), serialized, *checksums])
    head = bytearray(_aligned_pieces([memoryview(described), *(buffer.data for buffer in buffers)]))
    _FIXED.pack_into(head, 0, b"", len(head), len(text), len(serialized), *origin)
    head[:_CHECKSUM_BYTES] = xxh3_64_digest(memoryview(head)[_CHECKSUM_BYTES:], key)
    return _aligned_pieces([memoryview(head), *rows])


def _encode_others(splitter: _JsonSplitter, into: pb.Value) -> list[np.ndarray]:
    try:
        return encode(splitter.others, into, encodings=[pb.ENCODING_PIXELS])
    except Unsendable:
        for path, value in zip(splitter.paths, splitter.others, strict=True):  # Name the value by its path.
            name = "what `prepare` gave" + "".join(f"[{part!r}]" for part in path[1:])
            encode(value, pb.Value(), encodings=[pb.ENCODING_PIXELS], path=name)
        raise


def _aligned_pieces(pieces: Iterable[memoryview]) -> bytes:
    return b"".join([part for piece in pieces for part in (piece, bytes(-len(piece) % ALIGNMENT))])


def read_entry(
    key: int, fd: Readable, offset: int, length: int, code: int, lazily: bool
) -> tuple[Prepared, Origin] | None:
    """Read an entry from a file, and decode it as `unpack` does.

    With `lazily`, a picture may read and verify its rows only when it is rendered, and raise `DamagedEntry`
    then. `fd` must stay open until that time. An entry that is not in the page cache is always read at once,
    so that rendering does not wait for a disk.
    """
    if isinstance(fd, np.ndarray):
        blob = fd[offset : offset + length]
        return _unpack(key, blob.data, code, fd, offset) if lazily else unpack(key, blob.copy(), code)
    if lazily and length >= _LAZY_FROM_BYTES:
        head = bytearray(_FIRST_READ_BYTES)
        flags = 0 if fd in _cannot_tell else _ONLY_FROM_MEMORY
        try:
            is_in_memory = os.preadv(fd, (head,), offset, flags) == _FIRST_READ_BYTES
        except OSError as error:  # The read below reports it, unless it concerns the flag.
            is_in_memory = False
            if error.errno in (errno.EOPNOTSUPP, errno.EINVAL):
                _cannot_tell.add(fd)
        if is_in_memory:
            head_length = _FIXED.unpack_from(head)[1]
            if head_length <= _FIRST_READ_BYTES:
                return _unpack(key, memoryview(head), code, fd, offset)
            return _unpack(key, read_from(fd, offset, min(head_length, length)).data, code, fd, offset)
    return unpack(key, read_from(fd, offset, length), code)


_cannot_tell: set[int] = set()
"""The descriptors whose file system cannot say what is in the page cache, such as tmpfs. It is a hint."""


def unpack(key: int, blob: np.ndarray, code: int) -> tuple[Prepared, Origin] | None:
    """Decode an entry. Returns None if it is damaged, or if the digest of its code is not `code`."""
    try:
        return _unpack(key, blob.data, code, None, 0)
    except DamagedEntry:
        return None


def _unpack(
    key: int, view: memoryview, code: int, fd: Readable | None, offset: int
) -> tuple[Prepared, Origin] | None:
    """`view` holds the head of the entry at `offset` in the file, or without `fd` the whole entry."""
    if len(view) < _FIXED.size:
        return None
    checksum, end, text_length, header_length, made_by, files, listing = _FIXED.unpack_from(view)
    if xxh3_64_digest(view[_CHECKSUM_BYTES:end], key) != checksum or made_by != code:
        return None
    size_in_memory = len(view) if fd is None else end
    header_start = _FIXED.size + text_length
    content, tuples, others, pictures, jpegs = _parse_json(str(view[_FIXED.size : header_start], "ascii"))[0]

    at = header_start + header_length
    made = {}
    for picture_key, width, height, band_rows in pictures:
        checksums = bytes(view[at : at + _CHECKSUM_BYTES * -(-height // band_rows)])
        at += len(checksums)
        size = 3 * width * height
        if fd is None:
            rows = _verified(np.asarray(view[end : end + size]), size, width, band_rows, checksums)
            made[picture_key] = _picture_class().of(rows)
        else:
            source = _StoredRows(fd, offset + end, width, height, band_rows, checksums)
            made[picture_key] = _picture_class()(width, height, source)
        end += size + -size % ALIGNMENT

    warnings: tuple[DataWarning, ...] = ()
    if header_length:
        header = pb.Header.FromString(bytes(view[header_start : header_start + header_length]))
        warnings = tuple(map(DataWarning.from_message, header.doubts))
        # A pipeline may change its arrays, so they must not be views of a mapping.
        head = np.require(np.asarray(view[:size_in_memory]), requirements="W")
        values = decoded(header, buffers_in(head, header, at, ALIGNMENT)) or ()
        for path, value in zip(others, values, strict=True):
            _holder(content, path)[path[-1]] = value
    for path in tuples:
        holder = _holder(content, path)
        holder[path[-1]] = tuple(holder[path[-1]])
    name, metadata, value = content
    if made:
        value.update(made)
    for picture_key, width, height in jpegs:
        value[picture_key] = _picture_class().of_jpeg(width, height, value[picture_key])
    return Prepared(name, metadata, value, warnings, size_in_memory), Origin(code, files, listing)


def _holder(content: Any, path: Path) -> Any:
    """Return the list or dict that holds the value at `path`."""
    for part in path[:-1]:
        content = content[part]
    return content


@dataclass(slots=True)
class _StoredRows:
    """The source of a picture that reads and verifies only the bands under the box that is asked for."""

    fd: Readable
    start: int
    width: int
    height: int
    band_rows: int
    checksums: bytes

    def __call__(self, box: "Box") -> np.ndarray:
        left, top, width, height = box
        band_rows = self.band_rows
        first = top // band_rows
        end = -(-(top + height) // band_rows)
        first_row = first * band_rows
        size = 3 * self.width * (min(end * band_rows, self.height) - first_row)
        try:
            data = read_from(self.fd, self.start + 3 * self.width * first_row, size)
        except OSError:
            raise DamagedEntry from None
        checksums = self.checksums[_CHECKSUM_BYTES * first : _CHECKSUM_BYTES * end]
        rows = _verified(data, size, self.width, band_rows, checksums)
        return rows[top - first_row : top - first_row + height, left : left + width]


def _verified(data: np.ndarray, size: int, width: int, band_rows: int, checksums: bytes) -> np.ndarray:
    """Return whole bands as `[H, W, 3]`. Raises `DamagedEntry` if their size or checksums differ."""
    if len(data) != size or _band_checksums(data.data, 3 * width * band_rows) != checksums:
        raise DamagedEntry
    return data.reshape(-1, width, 3)


def buffers_in(blob: np.ndarray, header: pb.Header, end: int, alignment: int) -> list[np.ndarray]:
    """Return views of the buffers, the first of which follows the offset `end`."""
    buffers = []
    for size in header.buffer_sizes:
        start = end + -end % alignment
        end = start + size
        buffers.append(blob[start:end])
    return buffers


def decoded(header: pb.Header, buffers: Sequence[np.ndarray]) -> Any:
    """Return the values that a header encodes."""
    return decode(header.batch, buffers, _as_prepared)


def _as_prepared(spec: pb.Array, buffer: np.ndarray | None) -> Any:
    if spec.HasField("pixels"):
        return pixels_of(spec, buffer)
    return Constant(elements(spec, buffer)) if spec.constant else plain_tensor(spec, buffer)


def _band_checksums(buffer: memoryview, band_bytes: int) -> bytes:
    return b"".join(
        [xxh3_64_digest(buffer[at : at + band_bytes]) for at in range(0, len(buffer), band_bytes)]
    )
