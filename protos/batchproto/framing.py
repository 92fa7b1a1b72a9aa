"""Writes and reads a header and its buffers as a checksummed stream of `Chunk` messages.

batch.proto defines the format, at `GetBatch`. The chunks are serialised here and not by protobuf, which would
copy every byte twice more on each side.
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
    """Return what protobuf writes before `Chunk.data`: the field's tag, and the length as a varint."""
    prefix = bytearray(_DATA_TAG)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])


def write_chunks(request: bytes, header: pb.Header, buffers: Sequence[np.ndarray]) -> Iterator[bytes]:
    """Yield serialised `Chunk` messages. `request` is the serialised request that they answer."""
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


class _ChunkReader:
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
            # Hashing and copying both release the GIL, so the trainer's thread can run meanwhile.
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
        # The usual chunk is a prefix of 2 to 5 bytes followed by its data, and is read without a copy.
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
    """Read what `write_chunks` wrote, into buffers that `allocate` returns for each size."""
    return read_chunks_into(request, chunks, lambda header: map(allocate, header.buffer_sizes))


def read_chunks_into(
    request: bytes, chunks: Iterable[bytes], buffers_for: Callable[[pb.Header], Iterable[np.ndarray]]
) -> tuple[pb.Header, list[np.ndarray]]:
    """Read what `write_chunks` wrote. `buffers_for` is called once the header has been verified."""
    reader = _ChunkReader(chunks)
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
    buffers = [reader.fill(buffer) for buffer in buffers_for(header)]
    computed = _CHECKSUM.pack(reader.running.intdigest())
    if reader.read(_CHECKSUM.size) != computed or len(reader.rest):
        raise Malformed("the batch fails its checksum")
    return header, buffers
