"""Rebuilds a batch from its protobuf tree and its buffers. The sender cannot make this import or run code."""

import collections
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.dtypes import NUMERIC, storage_dtype
from batchproto.errors import Malformed
from batchproto.rpc import bytes_text
from batchproto.values import AttrDict, Pixels

MakeTensor = Callable[[pb.Array, np.ndarray | None], Any]
"""Creates a tensor from its description and its flat uint8 buffer, which is None for a cached constant."""


def elements(spec: pb.Array, buffer: np.ndarray | None) -> np.ndarray:
    """Return `buffer` with the shape and storage type of `spec`. Raise `Malformed` if they disagree."""
    dtype = storage_dtype("uint8" if spec.HasField("pixels") else spec.dtype)
    if dtype is None or (spec.form == pb.Array.FORM_TENSOR and spec.dtype not in NUMERIC):
        raise Malformed(f"unknown element type {spec.dtype!r}")
    if buffer is None:
        raise Malformed("its bytes are missing")
    if math.prod(spec.shape) * dtype.itemsize != buffer.nbytes:
        raise Malformed(f"{spec.dtype} of shape {list(spec.shape)} does not fill {buffer.nbytes} bytes")
    return buffer.view(dtype).reshape(tuple(spec.shape))


def pixels_of(spec: pb.Array, buffer: np.ndarray | None) -> Pixels:
    scale = spec.pixels
    return Pixels(elements(spec, buffer), tuple(scale.mean), tuple(scale.std), scale.channel_axis)


def plain_tensor(spec: pb.Array, buffer: np.ndarray | None) -> Any:
    """Return a CPU tensor that shares the memory of `buffer`."""
    import torch

    array = elements(spec, buffer)
    if spec.dtype == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def decode(value: pb.Value, buffers: Sequence[np.ndarray], make_tensor: MakeTensor = plain_tensor) -> Any:
    return _BatchDecoder(buffers, make_tensor).value(value, "batch")


class _BatchDecoder:
    def __init__(self, buffers: Sequence[np.ndarray], make_tensor: MakeTensor) -> None:
        self._buffers = buffers
        self._make_tensor = make_tensor

    def value(self, node: pb.Value, path: str) -> Any:
        kind = node.WhichOneof("kind")
        if kind is None:
            return None
        content = getattr(node, kind)
        if isinstance(content, pb.Items):
            return self._container(kind, content, path)
        try:
            if kind == "text":
                return bytes_text(content)
            if kind == "array":
                return self._array(content)
            if kind == "bytes_buffer":
                return self._buffer(content).tobytes()
            return int(content, 16) if kind == "big_integer" else content
        except ValueError as error:
            raise Malformed(f"{path}: {error}") from None

    def _container(self, kind: str, items: pb.Items, path: str) -> Any:
        if kind in ("list", "tuple"):
            values = [self.value(item, f"{path}[{index}]") for index, item in enumerate(items.values)]
            return values if kind == "list" else tuple(values)
        if len(items.keys) != len(items.values):
            raise Malformed(f"{path}: {len(items.keys)} keys for {len(items.values)} values")
        pairs = zip([self.value(key, path) for key in items.keys], items.values, strict=True)
        entries = {key: self.value(item, f"{path}[{key!r}]") for key, item in pairs}
        if kind == "named_tuple":
            return _named_tuple(items.type_name, entries)
        if kind == "dataclass":
            return _dataclass(items.type_name, entries)
        return entries if kind == "dict" else AttrDict(entries)

    def _array(self, spec: pb.Array) -> Any:
        buffer = self._buffer(spec.buffer) if spec.HasField("buffer") else None
        if spec.form == pb.Array.FORM_TENSOR:
            return self._make_tensor(spec, buffer)
        array = elements(spec, buffer)
        return array[()] if spec.form == pb.Array.FORM_NUMPY_SCALAR else array

    def _buffer(self, index: int) -> np.ndarray:
        if index >= len(self._buffers):
            raise Malformed(f"there is no buffer {index}")
        return self._buffers[index]


def _loaded_class(type_name: str) -> Any:
    """Return the named class if its module is already imported, or None. The lookup runs no module code."""
    module, _, path = type_name.partition(":")
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else None


@functools.lru_cache(maxsize=256)
def _stand_in_class(type_name: str, fields: tuple[str, ...], named_tuple: bool) -> Any:
    """Create a class with the same name and fields as one that the trainer has not imported."""
    name = type_name.replace(":", ".").rpartition(".")[2]
    try:
        if named_tuple:
            return collections.namedtuple(name, fields, rename=True)
        return dataclasses.make_dataclass(name, fields)
    except (TypeError, ValueError) as error:
        raise Malformed(f"{type_name}: {error}") from None


def _named_tuple(type_name: str, entries: dict[str, Any]) -> Any:
    kind = _loaded_class(type_name)
    if getattr(kind, "_fields", None) != tuple(entries) or not issubclass(kind, tuple):
        kind = _stand_in_class(type_name, tuple(entries), True)
    return tuple.__new__(kind, entries.values())


def _dataclass(type_name: str, entries: dict[str, Any]) -> Any:
    kind: Any = _loaded_class(type_name)
    if not dataclasses.is_dataclass(kind) or [f.name for f in dataclasses.fields(kind)] != list(entries):
        kind = _stand_in_class(type_name, tuple(entries), False)
    instance = object.__new__(kind)
    for name, entry in entries.items():
        object.__setattr__(instance, name, entry)
    return instance
