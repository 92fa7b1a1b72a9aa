"""Turns a received header and its buffers into the batch that the trainer gets.

The work has two phases. `stage` may run ahead of time in any thread, and does everything that needs only the
CPU. `hand_over` runs in the trainer's thread, and is the only phase that uses the device. Neither takes a
lock, because a KeyboardInterrupt could leave it held.

The assembler also caches constants: arrays that many batches share. A request lists the cached ones, and the
server then leaves their bytes out.
"""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from batchclient.tensors.cached import with_constant
from batchclient.tensors.constants import MappedConstant
from batchclient.tensors.device import CudaMover, Mover, pinned_block
from batchclient.tensors.mappings import SharedMapping
from batchclient.tensors.widening import FLOAT_BYTES, widen_into
from batchproto import batch_pb2 as pb
from batchproto.buffers import BufferPool, PinnedPool
from batchproto.decoding import decode, elements, pixels_of, plain_tensor

_FLOAT_ENCODINGS = {torch.bfloat16: pb.ENCODING_BFLOAT16, torch.float16: pb.ENCODING_FLOAT16}
_DEFAULT_POOL_BYTES = 1 << 30


@dataclass
class Arrival:
    """A received batch on its way through the two phases."""

    header: pb.Header
    buffers: Sequence[np.ndarray]
    constants: Mapping[bytes, np.ndarray]
    """The cached constants that the request listed, by digest."""
    mapping: SharedMapping | None = None
    """The shared memory that holds the large buffers, if any does."""
    batch: Any = None
    """The decoded batch, after staging. It is not used if the batch goes to a device."""
    memory_bytes: int = 0
    """The host memory that the batch holds, after staging."""
    pooled: "list[weakref.ref[np.ndarray]]" = field(default_factory=list)
    """Weak references to the batch's buffers. Those that staging no longer needs have been freed."""

    @property
    def wire_bytes(self) -> int:
        return sum(self.header.buffer_sizes)


class Assembler:
    def __init__(self, device: torch.device | None, float_dtype: torch.dtype | None) -> None:
        self.encodings = [pb.ENCODING_PIXELS]
        if float_dtype in _FLOAT_ENCODINGS:
            self.encodings.append(_FLOAT_ENCODINGS[float_dtype])
        self._constants: dict[bytes, np.ndarray] = {}
        """The cached constants by digest, least recently used first. The dict is replaced, never changed."""
        self._mapped: dict[int, MappedConstant] = {}
        """The `MappedConstant` of each large constant, by the id of its cached array."""

        self._pool = BufferPool(_DEFAULT_POOL_BYTES)
        self._mover: Mover | None = None
        if device is not None and device.type == "cuda":
            self._pool = PinnedPool(_DEFAULT_POOL_BYTES, pinned_block)
            self._mover = CudaMover(device, self._pool)
        elif device is not None and device.type != "cpu":
            self._mover = Mover(device)

    def limit_memory(self, max_bytes: int) -> None:
        """Keep free buffers for reuse only while they and the prefetched batches fit in `max_bytes`."""
        self._pool.max_bytes = max_bytes

    @property
    def has_device(self) -> bool:
        return self._mover is not None

    def allocate(self, size: int) -> np.ndarray:
        return self._pool.allocate(size)

    def held_constants(self) -> dict[bytes, np.ndarray]:
        return self._constants

    def stage(self, arrival: Arrival) -> Arrival:
        """Decode and check the batch. Raises `Malformed` if the header and the buffers disagree."""
        arrival.pooled = [weakref.ref(buffer) for buffer in arrival.buffers]

        def make_tensor(spec: pb.Array, buffer: np.ndarray | None) -> torch.Tensor | None:
            if spec.constant:
                buffer = self._keep_constant(spec, arrival.constants.get(spec.constant, buffer))
            if self._mover:
                elements(spec, buffer)  # Validated now, so that `hand_over` cannot fail on it.
                return None
            tensor = self._cpu_tensor(spec, buffer, arrival)
            arrival.memory_bytes += tensor.nbytes
            return tensor

        arrival.batch = decode(arrival.header.batch, arrival.buffers, make_tensor)
        received = sum(map(self._pool.block_size, arrival.header.buffer_sizes))
        arrival.memory_bytes = max(arrival.memory_bytes, received)
        if not self._mover:
            arrival.buffers = ()
            arrival.mapping = None
        return arrival

    def hand_over(self, arrival: Arrival) -> Any:
        """Return the finished batch. Its memory no longer counts as prefetched."""
        for reference in arrival.pooled:
            if (buffer := reference()) is not None:
                self._pool.hand_over(buffer)
        if self._mover:
            return self._mover.move(arrival.header.batch, arrival.buffers, arrival.constants, arrival.mapping)
        return arrival.batch

    def close(self) -> None:
        """Free the memory now. A transport has reference cycles, so garbage collection may come late."""
        if self._mover:
            self._mover.close()
        self._pool.release()
        self._constants = {}

    def _keep_constant(self, spec: pb.Array, buffer: np.ndarray | None) -> np.ndarray:
        received = elements(spec, buffer).reshape(-1).view(np.uint8)
        self._constants, constant = with_constant(
            self._constants, spec.constant, lambda: self._own_copy(received)
        )
        return constant

    def _own_copy(self, received: np.ndarray) -> np.ndarray:
        """Copy a constant out of the pool, where it would count as prefetched for ever."""
        if not self._mover and MappedConstant.is_worthwhile(received):
            with contextlib.suppress(OSError):
                mapped = MappedConstant(received)
                constant = mapped.new_mapping()
                self._mapped[id(constant)] = mapped
                weakref.finalize(constant, self._mapped.pop, id(constant)).atexit = False
                return constant
        return received.copy()

    def _cpu_tensor(self, spec: pb.Array, buffer: np.ndarray | None, arrival: Arrival) -> torch.Tensor:
        if spec.HasField("pixels"):
            pixels = pixels_of(spec, buffer)
            buffer = self._allocate_for(arrival, pixels.data.size * FLOAT_BYTES[spec.dtype])
            widen_into(buffer, pixels, spec.dtype)
            spec = pb.Array(form=spec.form, dtype=spec.dtype, shape=spec.shape)
        if spec.constant and buffer is not None:
            buffer = self._trainers_copy(buffer, arrival)
        tensor: torch.Tensor = plain_tensor(spec, buffer)
        return tensor

    def _trainers_copy(self, constant: np.ndarray, arrival: Arrival) -> np.ndarray:
        """Return a private copy of a constant, because the trainer may change its tensor in place."""
        mapped = self._mapped.get(id(constant))
        buffer = mapped.lend() if mapped else None
        if buffer is None:
            buffer = self._allocate_for(arrival, len(constant))
            np.copyto(buffer, constant)
        return buffer

    def _allocate_for(self, arrival: Arrival, size: int) -> np.ndarray:
        buffer = self.allocate(size)
        arrival.pooled.append(weakref.ref(buffer))
        return buffer
