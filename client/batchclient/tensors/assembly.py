"""From a received header and its buffers to the batch that the trainer gets, on the trainer's device."""

import threading
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchclient.tensors.buffers import BufferPool, pinned_buffer
from batchproto import batch_pb2 as pb
from batchproto.decoding import decode, elements, pixels_of, plain_tensor
from batchproto.values import Pixels

_FLOAT_ENCODINGS = {torch.bfloat16: pb.ENCODING_BFLOAT16, torch.float16: pb.ENCODING_FLOAT16}
_MAX_CONSTANTS = 64
_MAX_CONSTANT_BYTES = 512 << 20


@dataclass
class Arrival:
    header: pb.Header
    buffers: Sequence[np.ndarray]
    constants: Mapping[bytes, np.ndarray]
    """Those that the request listed."""
    batch: Any = None
    memory_bytes: int = 0

    @property
    def wire_bytes(self) -> int:
        return sum(self.header.buffer_sizes)


class Assembler:
    """`stage` may run in any thread, ahead of time; `hand_over` runs in the trainer's."""

    def __init__(self, device: torch.device | None, float_dtype: torch.dtype | None) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        self._is_cuda = device is not None and device.type == "cuda"
        if device is not None and self._is_cuda and device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._pool = BufferPool()
        self.encodings = [pb.ENCODING_PIXELS]
        if float_dtype in _FLOAT_ENCODINGS:
            self.encodings.append(_FLOAT_ENCODINGS[float_dtype])
        self._constants: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()
        self._device_constants: dict[bytes, torch.Tensor] = {}
        self._side_stream: Any = None
        self._copying: deque[tuple[Any, Arrival]] = deque()

    def allocate(self, size: int) -> np.ndarray:
        if not self._is_cuda:
            return self._pool.allocate(size)
        # A new thread would otherwise open a context on the first GPU.
        with torch.cuda.device(self._device):
            return pinned_buffer(size)

    def held_constants(self) -> dict[bytes, np.ndarray]:
        with self._lock:
            return dict(self._constants)

    def stage(self, arrival: Arrival) -> Arrival:
        def make_tensor(spec: pb.Array, buffer: np.ndarray | None) -> Any:
            if spec.constant:
                constant = self._constant(spec, buffer, arrival)
                if self._device:
                    return None
                # The trainer may change its tensor in place.
                buffer = self.allocate(constant.nbytes)
                np.copyto(buffer, constant)
            tensor = None if self._device else self._cpu_tensor(spec, buffer)
            arrival.memory_bytes += (buffer if tensor is None else tensor).nbytes  # type: ignore[union-attr]
            return tensor

        arrival.batch = decode(arrival.header.batch, arrival.buffers, make_tensor)
        arrival.memory_bytes = max(arrival.memory_bytes, arrival.wire_bytes)
        if not self._device:
            arrival.buffers = ()
        return arrival

    def hand_over(self, arrival: Arrival) -> Any:
        if not self._device:
            return arrival.batch
        made: list[torch.Tensor] = []

        def make_tensor(spec: pb.Array, buffer: np.ndarray | None) -> torch.Tensor:
            made.append(self._device_tensor(spec, buffer, arrival))
            return made[-1]

        if not self._is_cuda:
            return decode(arrival.header.batch, arrival.buffers, make_tensor)
        # The host runs ahead of the GPU, so this copy overlaps the step that the GPU is still computing.
        self._side_stream = self._side_stream or torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._side_stream):
            batch = decode(arrival.header.batch, arrival.buffers, make_tensor)
        copied, training = self._side_stream.record_event(), torch.cuda.current_stream(self._device)
        training.wait_event(copied)
        for tensor in made:
            tensor.record_stream(training)
        # Pinned buffers must outlive the copies out of them.
        self._copying.append((copied, arrival))
        while self._copying and self._copying[0][0].query():
            self._copying.popleft()
        return batch

    def close(self) -> None:
        while self._copying:
            self._copying.popleft()[0].synchronize()
        # The transport refers to itself, so this object may wait long for the garbage collector.
        self._pool.release()
        self._constants, self._device_constants = OrderedDict(), {}

    def _constant(self, spec: pb.Array, sent: np.ndarray | None, arrival: Arrival) -> np.ndarray:
        buffer = elements(spec, arrival.constants.get(spec.constant, sent)).reshape(-1).view(np.uint8)
        with self._lock:
            buffer = self._constants.setdefault(spec.constant, buffer)
            self._constants.move_to_end(spec.constant)
            while len(self._constants) > _MAX_CONSTANTS or (
                sum(held.nbytes for held in self._constants.values()) > _MAX_CONSTANT_BYTES
            ):
                self._constants.popitem(last=False)
        return buffer

    def _cpu_tensor(self, spec: pb.Array, buffer: np.ndarray | None) -> torch.Tensor:
        if not spec.HasField("pixels"):
            tensor: torch.Tensor = plain_tensor(spec, buffer)
            return tensor
        pixels, dtype = pixels_of(spec, buffer), getattr(torch, spec.dtype)
        out = self.allocate(pixels.data.size * dtype.itemsize)
        if dtype == torch.float32:
            return torch.from_numpy(pixels.widen(out.view(np.float32).reshape(pixels.data.shape)))
        narrowed = out.view(np.int16).reshape(pixels.data.shape)
        _widen_by_table(pixels, dtype, narrowed)
        return torch.from_numpy(narrowed).view(dtype)

    def _device_tensor(self, spec: pb.Array, buffer: np.ndarray | None, arrival: Arrival) -> torch.Tensor:
        if spec.constant:
            key = spec.constant + f"{spec.dtype}{list(spec.shape)}".encode()
            if key not in self._device_constants:
                held = self.held_constants()
                self._device_constants = {k: v for k, v in self._device_constants.items() if k[:16] in held}
                constant = self._constant(spec, buffer, arrival)
                self._device_constants[key] = plain_tensor(spec, constant).to(self._device)
            return self._device_constants[key].clone()
        if not spec.HasField("pixels"):
            tensor: torch.Tensor = plain_tensor(spec, buffer).to(self._device, non_blocking=self._is_cuda)
            return tensor
        pixels = pixels_of(spec, buffer)
        data = torch.from_numpy(pixels.data).to(self._device, non_blocking=self._is_cuda)
        return widen_tensor(data, pixels).to(getattr(torch, spec.dtype))


def widen_tensor(data: torch.Tensor, pixels: Pixels) -> torch.Tensor:
    """`Pixels.widen` for `data` on any device, to the same bits."""

    def operand(values: tuple[float, ...]) -> torch.Tensor:
        # Never a Python number: CUDA divides by one through its reciprocal, which rounds differently.
        return torch.from_numpy(pixels.per_channel(values)).to(data.device, non_blocking=data.is_cuda)

    return data.float().div_(operand((255.0,))).sub_(operand(pixels.mean)).div_(operand(pixels.std))


def _widen_by_table(pixels: Pixels, dtype: torch.dtype, out: np.ndarray) -> None:
    """A byte has 256 values, so each channel's 16-bit floats are looked up."""
    channels = max(len(pixels.mean), len(pixels.std))
    ramps = np.tile(np.arange(256, dtype=np.uint8), (1, channels, 1))
    tables = torch.from_numpy(Pixels(ramps, pixels.mean, pixels.std).widen()[0]).to(dtype).view(torch.int16)
    for channel, table in enumerate(tables.numpy()):
        where = (slice(None),) * pixels.channel_axis + (slice(channel, channel + 1),) if channels > 1 else ()
        for image, target in zip(pixels.data[where], out[where], strict=True):
            np.take(table, image, out=target, mode="wrap")
