"""A header and its buffers as a checksummed stream of `Chunk` messages.

Chunks are framed by hand: through protobuf, each side would copy every byte twice more.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import xxhash
from google.protobuf.message import DecodeError

from batchproto import batch_pb2 as pb
from batchproto.errors import Malformed, Unsendable

CHUNK_BYTES = 1 << 20
MAX_HEADER_BYTES = 256 << 20
_PREAMBLE = struct.Struct("<IQ")
_CHECKSUM = struct.Struct("<Q")
_DATA_TAG = b"\x0a"


def _chunk_prefix(length: int) -> bytes:
    """What protobuf writes before the bytes of `Chunk.data`: the field's tag, and the length as a varint."""
    prefix = bytearray(_DATA_TAG)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])


def write_chunks(request: bytes, header: pb.Header, buffers: Sequence[np.ndarray]) -> Iterator[bytes]:
    """Serialised `Chunk` messages. `request` is the serialised request that they answer."""
    header.buffer_sizes[:] = [buffer.nbytes for buffer in buffers]
    head = header.SerializeToString()
    if len(head) > MAX_HEADER_BYTES:
        raise Unsendable(f"the batch's lists and strings pass {MAX_HEADER_BYTES >> 20} MiB; use arrays")
    preamble = _PREAMBLE.pack(len(head), xxhash.xxh3_64_intdigest(request + head))
    running = xxhash.xxh3_64()

    def pieces() -> Iterator[memoryview]:
        yield memoryview(preamble + head)
        yield from (buffer.data for buffer in buffers)
        yield memoryview(_CHECKSUM.pack(running.intdigest()))

    held: list[memoryview] = []
    room = CHUNK_BYTES
    for piece in pieces():
        while piece:
            part = piece[:room]
            piece = piece[room:]
            running.update(part)
            held.append(part)
            room -= len(part)
            if not room:
                yield b"".join([_chunk_prefix(CHUNK_BYTES), *held])
                held = []
                room = CHUNK_BYTES
    if held:
        yield b"".join([_chunk_prefix(CHUNK_BYTES - room), *held])


class _Reader:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self.running = xxhash.xxh3_64()
        self._chunks = iter(chunks)
        self.rest = np.empty(0, np.uint8)

    def fill(self, target: np.ndarray) -> np.ndarray:
        filled = 0
        while filled < len(target):
            if not len(self.rest):
                self.rest = self._next_data()
            part = self.rest[: len(target) - filled]
            # Both release the GIL, so the trainer's thread runs meanwhile.
            self.running.update(part.data)
            target[filled : filled + len(part)] = part
            self.rest = self.rest[len(part) :]
            filled += len(part)
        return target

    def read(self, length: int) -> bytes:
        return self.fill(np.empty(length, np.uint8)).tobytes()

    def _next_data(self) -> np.ndarray:
        chunk = next(self._chunks, None)
        if chunk is None:
            raise Malformed("the stream ended early")
        # A chunk that holds its data and nothing else, after a prefix of 2 to 5 bytes, is read in place.
        for start in range(2, 6):
            if len(chunk) >= start and chunk.startswith(_chunk_prefix(len(chunk) - start)):
                return np.frombuffer(chunk, np.uint8, offset=start)
        try:
            return np.frombuffer(pb.Chunk.FromString(chunk).data, np.uint8)
        except DecodeError:
            raise Malformed("a chunk is damaged") from None


def read_chunks(
    request: bytes, chunks: Iterable[bytes], allocate: Callable[[int], np.ndarray]
) -> tuple[pb.Header, list[np.ndarray]]:
    """The inverse of `write_chunks`. Nothing is allocated for buffers before the header has been checked."""
    reader = _Reader(chunks)
    length, expected = _PREAMBLE.unpack(reader.read(_PREAMBLE.size))
    if length > MAX_HEADER_BYTES:
        raise Malformed(f"the header claims {length} bytes")
    head = reader.read(length)
    if xxhash.xxh3_64_intdigest(request + head) != expected:
        raise Malformed("the header fails its checksum")
    try:
        header = pb.Header.FromString(head)
    except DecodeError:
        raise Malformed("the header cannot be parsed") from None
    buffers = [reader.fill(allocate(size)) for size in header.buffer_sizes]
    computed = _CHECKSUM.pack(reader.running.intdigest())
    if reader.read(_CHECKSUM.size) != computed or len(reader.rest):
        raise Malformed("the batch fails its checksum")
    return header, buffers
