"""Creates a batch's tensors on the trainer's device. Everything here runs in the trainer's thread."""

import contextlib
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchclient.tensors.mappings import Pages, SharedMapping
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

    def move(
        self, batch: pb.Value, buffers: Sequence[np.ndarray], held: Constants, mapping: SharedMapping | None
    ) -> Any:
        """Decode a batch onto the device.

        `held` has the constants that the request listed, and `mapping` is the segment of the large buffers.
        """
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
        self._pinned = _PinnedSegments()
        self._side_stream: Any = None
        self._copying: deque[tuple[Any, Sequence[np.ndarray]]] = deque()
        """The buffers of recent batches, each kept until the CUDA event that marks the end of its copy."""

    def move(
        self, batch: pb.Value, buffers: Sequence[np.ndarray], held: Constants, mapping: SharedMapping | None
    ) -> Any:
        # The device is chosen only now, because trainers often call `len(loader)` before they select their
        # GPU.
        if self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        # Switching streams and pinning memory use the current device, and would create a CUDA context on it.
        with torch.cuda.device(self._device):
            self._pinned.release_unused()
            if mapping:
                self._pinned.add(mapping)
            return self._move_on_side_stream(batch, buffers, held)

    def _move_on_side_stream(self, batch: pb.Value, buffers: Sequence[np.ndarray], held: Constants) -> Any:
        if self._side_stream is None:
            self._side_stream = torch.cuda.Stream(self._device)
        training_stream = torch.cuda.current_stream(self._device)
        try:
            with torch.cuda.stream(self._side_stream):
                moved = super().move(batch, buffers, held, None)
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
        if self._side_stream is not None:
            with torch.cuda.device(self._device):
                self._pinned.release_all()
        super().close()


class _PinnedSegments:
    """Registers each shared memory segment with CUDA once, so that the GPU copies straight from it.

    A segment may be dropped in any thread, but must be unregistered in the trainer's, and before it is
    unmapped. So its pages are kept here until a later call. A copy in progress keeps its mapping alive.
    """

    def __init__(self) -> None:
        self._registered: dict[Pages, weakref.ref[SharedMapping]] = {}
        self._is_supported = True

    def add(self, mapping: SharedMapping) -> None:
        pages = mapping.pages
        if pages in self._registered or not self._is_supported:
            return
        # The entry comes first, so that an interrupt cannot cause a second registration, which would fail.
        self._registered[pages] = weakref.ref(mapping)
        if not _succeeded(torch.cuda.cudart().cudaHostRegister(pages.address, pages.size, 0)):
            # Copies from memory that is not pinned are slower, but correct.
            self._is_supported = False
            del self._registered[pages]

    def release_unused(self) -> None:
        for pages in [pages for pages, mapping in self._registered.items() if mapping() is None]:
            self._release(pages)

    def release_all(self) -> None:
        for pages in list(self._registered):
            self._release(pages)

    def _release(self, pages: Pages) -> None:
        _succeeded(torch.cuda.cudart().cudaHostUnregister(pages.address))
        del self._registered[pages]


def _succeeded(status: Any) -> bool:
    """Check a status of the CUDA runtime."""
    if not int(status):
        return True
    # The runtime remembers the error, and torch would raise it after the trainer's next kernel. This kernel
    # takes it instead.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")
    return False


def pinned_block(size: int) -> np.ndarray:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def widen_tensor(data: torch.Tensor, pixels: Pixels) -> torch.Tensor:
    """Compute `Pixels.widen` for `data` on any device, with bit-identical results."""

    def operand(values: tuple[float, ...]) -> torch.Tensor:
        # The operand must be a tensor. CUDA divides by a Python number through its reciprocal, which rounds
        # differently.
        return torch.from_numpy(pixels.per_channel(values)).to(data.device, non_blocking=data.is_cuda)

    return data.float().div_(operand((255.0,))).sub_(operand(pixels.mean)).div_(operand(pixels.std))
