"""Values with a meaning of their own in a batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from batchproto import tree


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
        """Move the tensors in place, as a tokenizer's output does.

        Lightning and Accelerate look no further into a value that has this method, so it reaches every depth.
        """
        device = args[0] if args else kwargs.get("device")

        def moved(value: Any) -> Any:
            if hasattr(value, "to"):
                return fit_for_device(value, device).to(*args, **kwargs)
            return tree.map_children(moved, value)

        self.update({key: moved(value) for key, value in self.items()})
        return self


def fit_for_device(tensor: Any, device: Any) -> Any:
    """`tensor` in a type that `device` can hold: Apple's GPUs have no double precision."""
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
        shape = [1] * self.data.ndim
        shape[self.channel_axis] = len(values)
        return np.array(values, np.float32).reshape(shape)

    def widen(self, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty(self.data.shape, np.float32)
        mean = np.broadcast_to(self.per_channel(self.mean), out.shape)
        std = np.broadcast_to(self.per_channel(self.std), out.shape)
        subtract = any(self.mean)
        divide = set(self.std) != {1.0}
        # Image by image, so that the later passes find their input in the CPU's cache.
        for i in range(len(out)):
            image = out[i : i + 1]
            np.copyto(image, self.data[i : i + 1])
            np.divide(image, np.float32(255), out=image)
            if subtract:
                np.subtract(image, mean[i : i + 1], out=image)
            if divide:
                np.divide(image, std[i : i + 1], out=image)
        return out


@dataclass(frozen=True, eq=False)
class Constant(tree.Leaf):
    """A tensor that many batches share, so that it crosses the network once.

    Keep the instance and put the same one in each batch: its digest is computed once. Never change `data`.
    """

    data: np.ndarray

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(np.ascontiguousarray(self.data).data)
