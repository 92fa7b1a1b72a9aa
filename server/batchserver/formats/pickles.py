"""Pickles and `torch.save` files, read without running code that they name.

No global that a pickle asks for is handed over as it is if it could reach further: `torch.load` is never
called, `numpy.ndarray` cannot be called on a buffer, and state is set only on arrays, dtypes and dicts.
"""

import collections
import io
import pickle
import zipfile
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from batchserver.core.errors import BadRecord

MAX_UNPACKED_BYTES = 2**31
"""The most that the members of a `torch.save` file may hold together."""

_ZIP_START = b"PK\x03\x04"
# What `torch.save` wrote first before it wrote zip files, and still writes for a tensor inside a pickle.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "UntypedStorage": "uint8",
}


class _Refused(Exception):
    """The pickle holds something outside the allow-list; the message says what."""


def load_pickle(data: bytes, trust: bool = False) -> Any:
    """The value in a pickle or `torch.save` file, with tensors on the CPU. `trust` lifts the allow-list."""
    try:
        try:
            return _load_allowed(data)
        except _Refused:
            if not trust:
                raise
        return _load_anything(data)
    except _Refused as refused:
        raise BadRecord(
            f"its pickle holds {refused!s:.200}, but only arrays, tensors and plain containers are "
            "loaded; set `trust_pickles: true` if you trust whoever wrote the data"
        ) from None
    except Exception as error:  # damaged pickles raise nearly every type
        raise BadRecord(f"its pickle cannot be read: {error!r:.200}") from error


def _is_legacy_torch(data: bytes) -> bool:
    return _LEGACY_MAGIC in data[:24]


def _load_anything(data: bytes) -> Any:
    if data.startswith(_ZIP_START) or _is_legacy_torch(data):
        import torch

        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    return pickle.loads(data)


def _load_allowed(data: bytes) -> Any:
    if data.startswith(_ZIP_START):
        return _load_torch_zip(data)
    if _is_legacy_torch(data):
        return _load_torch_legacy(data)
    return _Unpickler(io.BytesIO(data)).load()


def _load_torch_zip(data: bytes) -> Any:
    import torch

    archive = zipfile.ZipFile(io.BytesIO(data))
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes")
    names = archive.namelist()
    folder = names[0].partition("/")[0]
    if f"{folder}/byteorder" in names and archive.read(f"{folder}/byteorder") != b"little":
        raise _Refused("big-endian tensors")
    storages: dict[str, Any] = {}

    def storage(dtype: Any, key: str, _count: int) -> Any:
        if key not in storages:
            raw = bytearray(archive.read(f"{folder}/data/{key}"))
            storages[key] = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        return storages[key]

    return _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl")), storage).load()


def _load_torch_legacy(data: bytes) -> Any:
    """Five pickles (magic, version, system, value, storage keys), then each storage's count and bytes."""
    import torch

    file = io.BytesIO(data)
    storages: dict[str, Any] = {}
    unclaimed = len(data)

    def storage(dtype: Any, key: str, count: int) -> Any:
        nonlocal unclaimed
        if key not in storages:
            unclaimed -= count * dtype.itemsize
            if unclaimed < 0:
                raise EOFError("its tensors are cut short")
            storages[key] = torch.empty(count, dtype=dtype)
        return storages[key]

    *_, value, keys = [_Unpickler(file, storage).load() for _ in range(5)]
    if set(keys) != set(storages):
        raise ValueError("it lists other storages than its tensors use")
    for key in keys:
        file.seek(8, io.SEEK_CUR)
        if storages[key].numel():
            raw = storages[key].view(torch.uint8).numpy()
            if file.readinto(raw) != raw.size:
                raise EOFError("its tensors are cut short")
    return value


def _tensor(
    storage: Any, offset: int, size: Any, stride: Any, _grad: bool, _hooks: Any, flags: Any = None
) -> Any:
    if flags:
        raise _Refused("a conjugated or negated view of a tensor")
    tensor = storage.as_strided(size, stride, offset)  # checks the bounds
    if tensor.nbytes > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes")
    return tensor


def _retyped_tensor(
    storage: Any, offset: int, size: Any, stride: Any, grad: bool, hooks: Any, dtype: Any, flags: Any = None
) -> Any:
    return _tensor(storage.view(dtype), offset, size, stride, grad, hooks, flags)


def _dtype(code: str, *_: Any) -> np.dtype[Any]:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufcSUmM":
        raise _Refused(f"an array of dtype {dtype}")
    return dtype


def _array_from_buffer(buffer: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> Any:
    flat = np.frombuffer(buffer, dtype)
    if axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order="F" if order == "F" else "C")


def _scalar(dtype: Any, raw: bytes) -> Any:
    return np.frombuffer(raw, dtype)[0] if raw else dtype.type()


def _latin1(text: str, _encoding: str) -> bytes:
    return text.encode("latin-1")


_ALLOWED: dict[str, Any] = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda raw=b"": bytearray(memoryview(raw)),
    "_codecs.encode": _latin1,
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.dtype": _dtype,
    "numpy.ndarray": None,  # only ever an argument of `_reconstruct`
    "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array_from_buffer,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _retyped_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.storage._load_from_bytes": _load_torch_legacy,
}


# The Python unpickler, because the one in C has no hook on setting an object's state.
class _Unpickler(pickle._Unpickler):
    stack: list[Any]

    def __init__(self, file: io.BytesIO, storage: Callable[[Any, str, int], Any] | None = None) -> None:
        super().__init__(file)
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        current = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if f"{current}.{name}" in _ALLOWED:
            return _ALLOWED[f"{current}.{name}"]
        if module in ("torch", "torch.storage"):
            import torch

            found = vars(torch).get(_STORAGE_DTYPES.get(name, name))
            if isinstance(found, torch.dtype) or found is torch.Size:
                return found
        raise _Refused(repr(f"{module}.{name}"))

    def persistent_load(self, pid: Any) -> Any:
        if self._storage is None:
            raise pickle.UnpicklingError("it refers to data outside itself")
        _, dtype, key, _device, count, *view = pid
        if any(view):
            raise _Refused("a view of a storage")
        return self._storage(dtype, key, count)

    def _set_state(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, np.dtype):
            # NumPy believes the sizes and flags in a state, so only those that it would write itself pass.
            own: Any = target.__reduce__()[2]
            if tuple(state[2:8]) != own[2:8]:
                raise _Refused("an array of an unusual dtype")
            target.__setstate__(state)  # type: ignore[attr-defined]
        elif isinstance(target, np.ndarray) and target.size == 0:
            target.__setstate__(state)
        elif not isinstance(target, collections.OrderedDict):  # a state dict's `_metadata` is left behind
            raise _Refused(f"attributes for a {type(target).__name__}")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _set_state,
    }
