"""Creates a batch's tensors on the trainer's device. Everything here runs in the trainer's thread."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchproto import batch_pb2 as pb
from batchproto.buffers import PinnedPool
from batchproto.decoding import decode, pixels_of, plain_tensor
from batchproto.tree import leaves
from batchproto.values import Pixels, fit_for_device

Constants = Mapping[bytes, np.ndarray]


class Mover:
    """Copies batches to a device. Pixels are copied as bytes, and converted to floats there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._constants: dict[tuple[bytes, str, tuple[int, ...]], torch.Tensor] = {}
        """The constants that are already on the device, by digest, dtype and shape."""

    def move(self, batch: pb.Value, buffers: Sequence[np.ndarray], held: Constants) -> Any:
        """Decode a batch onto the device. `held` has the constants that the request listed."""
        self._constants = {key: tensor for key, tensor in self._constants.items() if key[0] in held}

        def make_tensor(spec: pb.Array, buffer: np.ndarray | None) -> torch.Tensor:
            if spec.constant:
                # The trainer may change its tensor in place.
                return self._constant(spec, held.get(spec.constant, buffer)).clone()
            if spec.HasField("pixels"):
                pixels = pixels_of(spec, buffer)
                data = self._copy(torch.from_numpy(pixels.data))
                return widen_tensor(data, pixels).to(getattr(torch, spec.dtype))
            return self._copy(plain_tensor(spec, buffer))

        return decode(batch, buffers, make_tensor)

    def close(self) -> None:
        self._constants = {}

    def _constant(self, spec: pb.Array, buffer: np.ndarray | None) -> torch.Tensor:
        key = (spec.constant, spec.dtype, tuple(spec.shape))
        if key not in self._constants:
            self._constants[key] = self._copy(plain_tensor(spec, buffer))
        return self._constants[key]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = fit_for_device(tensor, self._device)
        return tensor.to(self._device, non_blocking=self._device.type == "cuda")


class CudaMover(Mover):
    """Copies on a side stream. The host runs ahead of the GPU, so the copies overlap the previous step."""

    def __init__(self, device: torch.device, pool: PinnedPool) -> None:
        super().__init__(device)
        self._pool = pool
        self._side_stream: Any = None
        self._copying: deque[tuple[Any, Sequence[np.ndarray]]] = deque()
        """The buffers of recent batches, each kept until the CUDA event that marks the end of its copy."""

    def move(self, batch: pb.Value, buffers: Sequence[np.ndarray], held: Constants) -> Any:
        # The device is chosen only now, because trainers often call `len(loader)` before they select their
        # GPU.
        if self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        # Switching streams and pinning memory use the current device, and would create a CUDA context on it.
        with torch.cuda.device(self._device):
            return self._move_on_side_stream(batch, buffers, held)

    def _move_on_side_stream(self, batch: pb.Value, buffers: Sequence[np.ndarray], held: Constants) -> Any:
        if self._side_stream is None:
            self._side_stream = torch.cuda.Stream(self._device)
        training_stream = torch.cuda.current_stream(self._device)
        try:
            with torch.cuda.stream(self._side_stream):
                moved = super().move(batch, buffers, held)
        finally:
            # This must also happen after an interrupt, because copies in progress still read the buffers.
            copied = self._side_stream.record_event()
            self._copying.append((copied, buffers))

        training_stream.wait_event(copied)
        for _, leaf in leaves(moved):
            if isinstance(leaf, torch.Tensor):
                leaf.record_stream(training_stream)
        while self._copying and self._copying[0][0].query():
            self._copying.popleft()
        self._pool.restock()
        return moved

    def close(self) -> None:
        while self._copying:
            copied, _ = self._copying.popleft()
            copied.synchronize()
        super().close()


def pinned_block(size: int) -> np.ndarray:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def widen_tensor(data: torch.Tensor, pixels: Pixels) -> torch.Tensor:
    """Compute `Pixels.widen` for `data` on any device, with bit-identical results."""

    def operand(values: tuple[float, ...]) -> torch.Tensor:
        # The operand must be a tensor. CUDA divides by a Python number through its reciprocal, which rounds
        # differently.
        return torch.from_numpy(pixels.per_channel(values)).to(data.device, non_blocking=data.is_cuda)

    return data.float().div_(operand((255.0,))).sub_(operand(pixels.mean)).div_(operand(pixels.std))
