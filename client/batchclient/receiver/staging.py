"""Receives batches straight into shared memory segments, in the receiver."""

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from batchclient.network.fetching import Call
from batchclient.network.policy.messages import Delivery
from batchclient.network.segments import Segment
from batchclient.tensors.cached import with_constant
from batchclient.tensors.mappings import shared_pages
from batchclient.tensors.widening import FLOAT_BYTES, widen_into
from batchproto import batch_pb2 as pb
from batchproto.buffers import BufferPool
from batchproto.decoding import pixels_of
from batchproto.errors import Malformed
from batchproto.segments import arrays_in, bytes_needed, places

_MIN_BLOCK_BYTES = 16 << 10


class _Block(np.ndarray):
    """The bytes of a whole segment."""

    segment: Segment
    is_reusable: bool


def _new_block(size: int) -> _Block:
    segment = Segment()
    # Unlike truncation, this makes a lack of memory raise here, and not SIGBUS later.
    os.posix_fallocate(segment.fd, 0, size)
    block = np.asarray(shared_pages(segment.fd, size)).view(_Block)
    block.segment = segment
    block.is_reusable = True
    return block


def block_of(buffer: np.ndarray) -> _Block:
    """Return the block from which a `SharedPool` has allocated `buffer`."""
    block: _Block = buffer.base.obj  # type: ignore[union-attr]
    return block


class SharedPool(BufferPool):
    """A pool whose blocks are segments. Fresh shared pages cost far more than receiving into them."""

    _pooled_from_bytes = 0
    _spare_blocks = 1

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self.dropped: deque[str] = deque()
        """The names of freed segments, which the trainer should unmap."""

    def block_size(self, size: int) -> int:
        """Round up by at most 1/32, because headers make even batches of one shape differ in size."""
        step = 1 << max(0, size.bit_length() - 6)
        return max(_MIN_BLOCK_BYTES, size + -size % step)

    def _largest_block_for(self, size: int) -> float:
        # While memory is plentiful, batches of varying size can all use the same blocks.
        room = self.max_bytes // 2 - sum(self._prefetched.copy().values())
        return max(super()._largest_block_for(size), min(4 * size, room))

    def _allocate_new(self, size: int) -> np.ndarray:
        block_size = self.block_size(size)
        self._trim(room=block_size)
        return self._lend(_new_block(block_size), size, is_reusable=True)

    def _keep(self, block: np.ndarray) -> None:
        assert isinstance(block, _Block)
        # After `release`, the trainer may still use a segment that it has not returned.
        if block.is_reusable and self.max_bytes:
            super()._keep(block)
        else:
            self.dropped.append(block.segment.offer.name)

    def _drop(self, block: np.ndarray) -> None:
        assert isinstance(block, _Block)
        # This frees the memory now, although the trainer and its forks still have the segment mapped.
        os.ftruncate(block.segment.fd, 0)
        self.dropped.append(block.segment.offer.name)


@dataclass(frozen=True)
class SharedConstant:
    segment: Segment
    size: int

    def __len__(self) -> int:
        return self.size


def _shared_constant(buffer: np.ndarray) -> SharedConstant:
    segment = Segment()
    with open(segment.fd, "wb", closefd=False) as file:
        file.write(buffer.data if len(buffer) else b"\0")  # An empty file cannot be mapped.
    return SharedConstant(segment, len(buffer))


@dataclass
class SharedBatch:
    """A batch in its segment, as `messages.Ready` describes it. The segment is reused when this is freed."""

    memory: np.ndarray = field(init=False)
    head_bytes: int = 0
    buffer_bytes: int = 0
    constants: dict[bytes, SharedConstant] = field(default_factory=dict)


class SegmentStager:
    """Implements `network.fetching.Stager`."""

    def __init__(self, encodings: list[pb.Encoding], widens: bool, prefetch_bytes: int) -> None:
        self.encodings = encodings
        self.pool = SharedPool(prefetch_bytes)
        self._widens = widens
        self._constants: dict[bytes, SharedConstant] = {}

    def receive(self, call: Call, expect: Callable[[int], None]) -> Delivery:
        held = self._constants
        batch = SharedBatch()
        finishing: list[Callable[[], None]] = []
        header, _ = call(held, None, partial(self._lay_out, batch, held, finishing))
        for finish in finishing:
            finish()
        return Delivery(header, batch.buffer_bytes, batch)

    def _lay_out(
        self,
        batch: SharedBatch,
        held: dict[bytes, SharedConstant],
        finishing: list[Callable[[], None]],
        header: pb.Header,
    ) -> Iterable[np.ndarray]:
        """Allocate the batch's segment, and return the buffers to receive into.

        The work that needs the received bytes is appended to `finishing`.
        """
        wire_sizes = list(header.buffer_sizes)
        sizes = wire_sizes.copy()
        apart: dict[int, np.ndarray] = {}
        to_widen: dict[int, pb.Array] = {}
        for spec in arrays_in(header.batch):
            number = spec.buffer
            is_sent = spec.HasField("buffer") and number < len(sizes)
            if spec.constant:
                if is_sent:
                    # A constant has a segment of its own, which serves later batches too.
                    apart[number] = np.empty(wire_sizes[number], np.uint8)
                    sizes[number] = 0
                received = apart[number] if is_sent else None
                finishing.append(partial(self._add_constant, batch, spec.constant, held, received))
            elif self._widens and is_sent and spec.HasField("pixels") and spec.dtype in FLOAT_BYTES:
                to_widen[number] = pb.Array()
                to_widen[number].CopyFrom(spec)
                spec.ClearField("pixels")
                sizes[number] = wire_sizes[number] * FLOAT_BYTES[spec.dtype]

        head = pickle.dumps((header.SerializeToString(), sizes))
        batch.head_bytes = len(head)
        batch.buffer_bytes = sum(sizes)
        batch.memory = self.pool.allocate(bytes_needed([len(head), *sizes]))
        head_place, *buffers = places(batch.memory, [len(head), *sizes])
        head_place.data[:] = head
        for number, spec in to_widen.items():
            # Pixels are received into the end of their floats' place, so they need no memory of their own.
            floats = buffers[number]
            buffers[number] = floats[len(floats) - wire_sizes[number] :]
            finishing.append(partial(_widen, floats, spec, buffers[number]))
        for number, buffer in apart.items():
            buffers[number] = buffer
        return buffers

    def _add_constant(
        self,
        batch: SharedBatch,
        digest: bytes,
        held: dict[bytes, SharedConstant],
        received: np.ndarray | None,
    ) -> None:
        def create() -> SharedConstant:
            if digest in held:
                return held[digest]
            if received is None:
                raise Malformed("the bytes of a constant are missing")
            return _shared_constant(received)

        self._constants, batch.constants[digest] = with_constant(self._constants, digest, create)


def _widen(floats: np.ndarray, spec: pb.Array, received: np.ndarray) -> None:
    widen_into(floats, pixels_of(spec, received), spec.dtype)
