"""The special values that a batch may contain: `AttrDict`, `Pixels` and `Constant`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from batchproto import tree

_BLOCK_ELEMENTS = 160_000


class AttrDict(dict[str, Any]):
    """A dict whose entries can also be read and set as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def to(self, *args: Any, **kwargs: Any) -> "AttrDict":
        """Move the tensors in place, as the `to` method of a tokenizer's output does.

        Lightning and Accelerate do not look inside a value that has this method, so it must handle nested
        values itself.
        """
        device = args[0] if args else kwargs.get("device")

        def moved(value: Any) -> Any:
            if hasattr(value, "to"):
                return fit_for_device(value, device).to(*args, **kwargs)
            return tree.map_children(moved, value)

        self.update({key: moved(value) for key, value in self.items()})
        return self


def fit_for_device(tensor: Any, device: Any) -> Any:
    """Convert `tensor` to a dtype that `device` supports. Apple's GPUs have no double precision."""
    if not str(device).startswith("mps"):
        return tensor
    dtype = str(getattr(tensor, "dtype", None))
    if dtype == "torch.float64":
        return tensor.float()
    if dtype == "torch.complex128":
        return tensor.cfloat()
    return tensor


@dataclass(frozen=True)
class Pixels(tree.Leaf):
    """8-bit images that the trainer receives as the float32 tensor `(data / 255 - mean) / std`.

    They cross the network as bytes. `mean` and `std` hold one entry, or one per index of `channel_axis`.
    """

    data: np.ndarray
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channel_axis: int = 1

    def per_channel(self, values: tuple[float, ...]) -> np.ndarray:
        """Return `values` as a float32 array that broadcasts along the channel axis."""
        shape = [1] * self.data.ndim
        shape[self.channel_axis] = len(values)
        return np.array(values, np.float32).reshape(shape)

    def widen(self, out: np.ndarray | None = None) -> np.ndarray:
        """Return the normalised float32 values, in `out` if it is given."""
        if out is None:
            out = np.empty(self.data.shape, np.float32)
        divisor = np.float32(255)
        mean = self.per_channel(self.mean)
        std = self.per_channel(self.std)
        if set(self.std) == {0.5}:
            # Doubling is exact, so this common normalisation can skip the last division and give the same
            # bits.
            divisor = divisor / 2
            mean = mean * 2
            std = std * 2
        subtract = bool(mean.any())
        divide = bool((std != 1).any())
        mean = _across(mean, out.shape)
        std = _across(std, out.shape)
        for block in blocks_of(out.shape):
            values = out[block]
            np.divide(self.data[block], divisor, out=values, dtype=np.float32)
            if subtract:
                np.subtract(values, mean[block], out=values)
            if divide:
                np.divide(values, std[block], out=values)
        return out


def _across(by_channel: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast to `shape`. Channels-last values are repeated along a row, as short inner loops are slow."""
    if len(shape) > 2 and by_channel.shape[-1] > 1:
        by_channel = np.repeat(by_channel, shape[-2], axis=-2)
    return np.broadcast_to(by_channel, shape)


def blocks_of(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Yield indices that cut an array of this shape into blocks which fit in the CPU's cache."""
    axis = 0
    while math.prod(shape[axis + 1 :]) > _BLOCK_ELEMENTS:
        axis += 1
    step = _BLOCK_ELEMENTS // max(math.prod(shape[axis + 1 :]), 1)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


@dataclass(frozen=True, eq=False)
class Constant(tree.Leaf):
    """A tensor that many batches share, so that it crosses the network once.

    Keep the instance and put the same one in each batch: its digest is computed once. Never change `data`.
    """

    data: np.ndarray

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(np.ascontiguousarray(self.data).data)
