"""Defines the bytes of one cache entry: the result of `Pipeline.prepare` for a record, and its origin.

The value is encoded as a batch is on the wire, as a protobuf header and a list of buffers:

    head:  u64 checksum | u32 length of the head | u32 length of the header | origin (three u64)
           | header | for each buffer, u64 bytes in a band | for each band of each buffer, u64 checksum
    buffers, each at a multiple of 64 bytes

The first checksum covers the rest of the head, and is seeded by the entry's key. A buffer is divided into
bands, each of a whole number of an image's rows. So a reader that has verified the head can verify and use
some rows without touching the others. All checksums are XXH3-64.

The header also holds the data warnings from `prepare`, so that a hit reports the same warnings as a miss.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning, DataWarnings
from batchproto.decoding import decode, elements, pixels_of, plain_tensor
from batchproto.encoding import encode
from batchproto.values import Constant
from batchserver.datasets.cache.file import ALIGNMENT
from batchserver.pipelines.base import Deferred

BAND_ROWS = 32
"""A band's height is the smallest multiple of this that makes it at least `_SMALLEST_BAND_BYTES` long."""
_SMALLEST_BAND_BYTES = 16 << 10
_CHECKSUM_BYTES = 8
_FIXED = struct.Struct("<8sIIQQQ")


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


@dataclass(slots=True)
class Rendered:
    """The result of `prepare`, with each lazy `Picture` or `Deferred` replaced by its pixels."""

    value: Any
    pictures: list[Any]
    """The keys that held pictures."""

    @classmethod
    def of(cls, value: Any) -> "Rendered":
        # Imported late, so that a server without a cache loads no image code.
        from batchserver.imaging import Picture

        if type(value) is not dict:
            return cls(value, [])
        rendered = {key: item.pixels() for key, item in value.items() if isinstance(item, Picture)}
        deferred = {key: item.lazy.pixels() for key, item in value.items() if isinstance(item, Deferred)}
        return cls({**value, **rendered, **deferred}, list(rendered))

    def with_pictures(self) -> Any:
        """Return the value as `Pipeline.sample` expects it, with those pixels wrapped in pictures again."""
        if not self.pictures:
            return self.value
        from batchserver.imaging import Picture

        return {**self.value, **{key: Picture.of(self.value[key]) for key in self.pictures}}


def pack(key: int, origin: Origin, prepared: Prepared, rendered: Rendered, warnings: DataWarnings) -> bytes:
    """Return the entry's bytes. Raises `Unsendable` if the value cannot be stored."""
    header = pb.Header(doubts=[warning.to_message() for warning in warnings])
    content = (prepared.name, prepared.metadata, rendered.value, rendered.pictures)
    buffers = encode(content, header.batch, encodings=[pb.ENCODING_PIXELS], path="what `prepare` gave")
    header.buffer_sizes[:] = [buffer.nbytes for buffer in buffers]
    shapes = {array.buffer: array.shape for array in _arrays(header.batch)}
    bands = [_band_bytes(buffer.nbytes, shapes.get(number, ())) for number, buffer in enumerate(buffers)]
    serialized = header.SerializeToString()
    rest = serialized + struct.pack(f"<{len(bands)}Q", *bands)
    rest += b"".join(_band_checksums(buffer.data, band) for buffer, band in zip(buffers, bands, strict=True))
    checked = _FIXED.pack(b"", _FIXED.size + len(rest), len(serialized), *origin)[_CHECKSUM_BYTES:] + rest
    pieces: list[bytes | memoryview] = []
    for piece in (memoryview(xxh3_64_digest(checked, key) + checked), *(buffer.data for buffer in buffers)):
        pieces += [piece, bytes(-len(piece) % ALIGNMENT)]
    return b"".join(pieces)


def unpack(key: int, blob: np.ndarray, code: int) -> tuple[Prepared, Origin] | None:
    """Decode an entry. Returns None if it is damaged, or if the digest of its code is not `code`."""
    view = blob.data
    if len(view) < _FIXED.size:
        return None
    checksum, end, header_length, *origin = _FIXED.unpack_from(view)
    if xxh3_64_digest(view[_CHECKSUM_BYTES:end], key) != checksum or origin[0] != code:
        return None
    header_end = _FIXED.size + header_length
    header = pb.Header.FromString(bytes(view[_FIXED.size : header_end]))
    buffers = buffers_in(blob, header, end, ALIGNMENT)
    bands = struct.unpack_from(f"<{len(buffers)}Q", view, header_end)
    checksums = [_band_checksums(buffer.data, band) for buffer, band in zip(buffers, bands, strict=True)]
    if b"".join(checksums) != bytes(view[header_end + 8 * len(bands) : end]):
        return None
    return decoded(header, buffers, blob.nbytes), Origin(*origin)


def buffers_in(blob: np.ndarray, header: pb.Header, end: int, alignment: int) -> list[np.ndarray]:
    """Return views of the buffers, the first of which follows the offset `end`."""
    buffers = []
    for size in header.buffer_sizes:
        start = end + -end % alignment
        end = start + size
        buffers.append(blob[start:end])
    return buffers


def decoded(header: pb.Header, buffers: Sequence[np.ndarray], cached_bytes: int) -> Prepared:
    name, metadata, value, pictures = decode(header.batch, buffers, _as_prepared)
    warnings = tuple(map(DataWarning.from_message, header.doubts))
    return Prepared(name, metadata, Rendered(value, pictures).with_pictures(), warnings, cached_bytes)


def _as_prepared(spec: pb.Array, buffer: np.ndarray | None) -> Any:
    if spec.HasField("pixels"):
        return pixels_of(spec, buffer)
    return Constant(elements(spec, buffer)) if spec.constant else plain_tensor(spec, buffer)


def _arrays(value: pb.Value) -> Iterator[pb.Array]:
    kind = value.WhichOneof("kind")
    if kind == "array":
        yield value.array
    elif kind and isinstance(items := getattr(value, kind), pb.Items):
        for item in items.values:
            yield from _arrays(item)


def _band_bytes(size: int, shape: Sequence[int]) -> int:
    """Images are `[H, W]`, `[H, W, C]` or `[T, H, W, C]`. Any other buffer is one band."""
    if len(shape) < 2 or not size:
        return max(size, 1)
    rows = math.prod(shape[: max(1, len(shape) - 2)])
    step = BAND_ROWS * (size // rows)
    return step * -(-_SMALLEST_BAND_BYTES // step)


def _band_checksums(buffer: memoryview, band_bytes: int) -> bytes:
    return b"".join(
        [xxh3_64_digest(buffer[at : at + band_bytes]) for at in range(0, len(buffer), band_bytes)]
    )
