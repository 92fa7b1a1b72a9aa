"""Encodes a batch as a protobuf tree and a list of buffers. Contiguous arrays are not copied."""

import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto import tree
from batchproto.dtypes import BFLOAT16, NUMERIC, narrow, storage_dtype
from batchproto.errors import Unsendable
from batchproto.rpc import text_bytes
from batchproto.values import Constant, Pixels

_INT64 = range(-(1 << 63), 1 << 63)
_NARROW_FLOATS = {pb.ENCODING_BFLOAT16: "bfloat16", pb.ENCODING_FLOAT16: "float16"}


def encode(
    batch: Any,
    into: pb.Value,
    *,
    arrays_as_tensors: bool = False,
    encodings: Collection[int] = (),
    held_constants: Collection[bytes] = (),
    path: str = "batch",
) -> list[np.ndarray]:
    """Describe `batch` in `into`, and return its buffers as flat uint8 arrays."""
    encoder = _BatchEncoder(arrays_as_tensors, encodings, held_constants)
    encoder.value(batch, into, path, 0)
    return encoder.buffers


class _BatchEncoder:
    def __init__(self, arrays_as_tensors: bool, encodings: Collection[int], held: Collection[bytes]) -> None:
        self.buffers: list[np.ndarray] = []
        self._arrays_as_tensors = arrays_as_tensors
        self._pixels_accepted = pb.ENCODING_PIXELS in encodings
        self._floats = next((name for code, name in _NARROW_FLOATS.items() if code in encodings), "float32")
        self._held = held

    def value(self, value: Any, out: pb.Value, path: str, depth: int) -> None:
        torch = sys.modules.get("torch")
        if depth > tree.MAX_DEPTH:
            raise Unsendable(f"{path} is nested more than {tree.MAX_DEPTH} deep; flatten it")
        if value is None:
            out.SetInParent()
        elif isinstance(value, str):
            out.text = text_bytes(value)
        elif isinstance(value, bytes | bytearray):
            out.bytes_buffer = self._add(np.frombuffer(value, np.uint8))
        elif isinstance(value, np.generic):
            self._numpy(np.asarray(value), out.array, path, pb.Array.FORM_NUMPY_SCALAR)
        elif isinstance(value, bool):
            out.boolean = value
        elif isinstance(value, int):
            if int(value) in _INT64:
                out.integer = int(value)
            else:
                out.big_integer = f"{value:x}"
        elif isinstance(value, float):
            out.real = value
        elif isinstance(value, np.ndarray) and value.dtype.kind == "V" and value.dtype == BFLOAT16:
            self._array(value.view(np.uint16), "bfloat16", out.array, pb.Array.FORM_TENSOR)
        elif isinstance(value, np.ndarray):
            as_tensor = self._arrays_as_tensors and _name_of(value.dtype) in NUMERIC
            self._numpy(value, out.array, path, pb.Array.FORM_TENSOR if as_tensor else pb.Array.FORM_NUMPY)
        elif torch is not None and isinstance(value, torch.Tensor):
            self._tensor(torch, value, out.array, path)
        elif isinstance(value, Pixels):
            self._pixels(value, out.array, path)
        elif isinstance(value, Constant):
            out.array.constant = value.digest
            self._numpy(value.data, out.array, path, pb.Array.FORM_TENSOR)
        else:
            self._container(value, out, path, depth + 1)

    def _container(self, value: Any, out: pb.Value, path: str, depth: int) -> None:
        kind = tree.kind_of(value)
        cls = type(value)
        if kind is None:
            raise _unsendable(path, f"a {cls.__module__}.{cls.__qualname__}")
        items: pb.Items = getattr(out, kind)
        items.SetInParent()  # Otherwise an empty container would be decoded as None.
        if kind in ("named_tuple", "dataclass"):
            items.type_name = f"{cls.__module__}:{cls.__qualname__}"
        has_keys = kind not in ("list", "tuple")
        if not has_keys and depth <= tree.MAX_DEPTH and _add_plain_items(value, items):
            return
        for key, item in tree.children(value) or ():
            if has_keys:
                self.value(key, items.keys.add(), f"a key of {path}", depth)
            self.value(item, items.values.add(), f"{path}[{key!r}]", depth)

    def _numpy(self, array: np.ndarray, out: pb.Array, path: str, form: "pb.Array.Form") -> None:
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        name = _name_of(array.dtype)
        if storage_dtype(name) is None:
            raise _unsendable(path, f"an array of {array.dtype}")
        self._array(array, name, out, form)

    def _tensor(self, torch: Any, tensor: Any, out: pb.Array, path: str) -> None:
        name = str(tensor.dtype).removeprefix("torch.")
        if name not in NUMERIC or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise _unsendable(path, f"a sparse, nested, meta or quantised tensor ({name})")
        stored = tensor.detach().view(torch.int16) if name == "bfloat16" else tensor
        self._array(stored.numpy(force=True), name, out, pb.Array.FORM_TENSOR)

    def _pixels(self, pixels: Pixels, out: pb.Array, path: str) -> None:
        if pixels.data.dtype != np.uint8:
            raise Unsendable(f"{path} is Pixels of {pixels.data.dtype}; give it uint8 data")
        if not self._pixels_accepted:
            self._array(pixels.widen(), "float32", out, pb.Array.FORM_TENSOR)
            return
        out.pixels.mean.extend(pixels.mean)
        out.pixels.std.extend(pixels.std)
        out.pixels.channel_axis = pixels.channel_axis % pixels.data.ndim
        self._array(pixels.data, self._floats, out, pb.Array.FORM_TENSOR)

    def _array(self, array: np.ndarray, name: str, out: pb.Array, form: "pb.Array.Form") -> None:
        out.form = form
        out.shape.extend(array.shape)
        # Vectors, such as timesteps, and constants, such as rotary tables, keep their full precision.
        may_narrow = form == pb.Array.FORM_TENSOR and array.ndim >= 2 and not out.constant
        if may_narrow and name == "float32" and self._floats != "float32":
            name = self._floats
            array = narrow(np.ascontiguousarray(array), name)
        out.dtype = name
        if not out.constant or out.constant not in self._held:
            out.buffer = self._add(array)

    def _add(self, array: np.ndarray) -> int:
        # An array of one element is copied, because NumPy calls it contiguous whatever its stride, and `view`
        # would then fail.
        flat = np.ascontiguousarray(array).reshape(-1)
        self.buffers.append((flat if flat.size > 1 else flat.copy()).view(np.uint8))
        return len(self.buffers) - 1


def _add_plain_items(values: Sequence[Any], items: pb.Items) -> bool:
    """Add labels or captions, several times as fast as other values. Returns False if they are neither."""
    types = set(map(type, values))
    add = items.values.add
    if types == {str}:
        for text in values:
            add().text = text_bytes(text)
    elif types == {int} and min(values) in _INT64 and max(values) in _INT64:
        for number in values:
            add().integer = number
    else:
        return False
    return True


@functools.lru_cache(256)  # NumPy takes several microseconds to name a dtype.
def _name_of(dtype: np.dtype) -> str:
    return dtype.str if dtype.kind in "US" else dtype.name


def _unsendable(path: str, what: str) -> Unsendable:
    return Unsendable(
        f"{path} is {what}, which cannot be sent; convert it to a tensor, array, number, string or bytes"
    )
