"""Loads pickles and `torch.save` files without running code that they name, and with limits on their size.

A pickle is a program that can import and call anything. `_Unpickler` resolves only the names in `_ALLOWED`,
plus torch's dtypes, and replaces most of them with restricted stand-ins. So `torch.load` is never called,
`numpy.ndarray` cannot be called on a buffer, and state can be set only on arrays and dtypes. Only the `trust`
argument of `load_pickle` lifts these restrictions.

A `torch.save` file is a pickle in which tensors refer by key to *storages*, flat buffers that are stored
outside the pickle. The current format is a zip with the pickle in `data.pkl` and each storage in `data/KEY`.
The legacy format is a sequence of pickles, followed by the storages.

No size that a pickle claims is allocated before its bytes have been seen. A small pickle can still describe a
huge value, by referring to one list many times or by giving a tensor a stride of 0, and batching would expand
that value. So the *expanded size* of a value is limited in proportion to the size of the file.

Whether a pickle is a bad record depends only on its bytes. Errors caused by the machine, such as a lack of
memory or a missing module, are passed on.
"""

import collections
import contextlib
import functools
import io
import itertools
import math
import operator
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from batchproto.dtypes import BFLOAT16
from batchserver.core.errors import BadRecord, raise_if_out_of_memory
from batchserver.formats.archives.zip import SUPPORTED_COMPRESSION, ZIP_SIGNATURE

MAX_UNPACKED_BYTES = 2**31
MAX_DEPTH = 100
# The limit on a value's expanded size is the base, plus this multiple of the file's size.
_BASE_LIMIT_BYTES = 16 << 20
_MAX_EXPANSION = 16
_BYTES_PER_VALUE = 16

_NUMBERS = frozenset({int, float, bool, complex, type(None)})
# The start of torch's legacy format, which it still uses for a tensor inside a plain pickle.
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
_ARRAY_DTYPES = frozenset({*_STORAGE_DTYPES.values(), "uint16", "uint32", "uint64"})


class _NeedsTrust(Exception):
    """The pickle may be valid, but is loaded only if trusted. The message continues "its pickle ..."."""


def _not_allowed(what: str) -> _NeedsTrust:
    return _NeedsTrust(f"holds {what:.200}, but only arrays, tensors and plain containers are loaded")


def load_pickle(data: bytes, trust: bool = False) -> Any:
    """Return the value in a pickle or `torch.save` file, with tensors on the CPU.

    With `trust`, a file that the allow-list or the limits reject is loaded without them.
    """
    with _as_bad_record("its pickle", "set `trust_pickles: true` if you trust whoever wrote the data"):
        try:
            return _load_allowed(data, as_arrays=False)
        except _NeedsTrust:
            if not trust:
                raise
        return _load_anything(data)


def load_pickled_arrays(data: bytes, what: str, archive: zipfile.ZipFile | None = None) -> Any:
    """Like `load_pickle`, but return NumPy arrays instead of tensors, and never import torch.

    Error messages start with `what`. If `data` is a zip that the caller has opened, pass that as `archive`.
    """
    with _as_bad_record(what, "save only the tensors, or a dict of them"):
        return _load_allowed(data, as_arrays=True, archive=archive)


@contextlib.contextmanager
def _as_bad_record(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except _NeedsTrust as refused:
        raise BadRecord(f"{what} {refused}; {fix}") from None
    except Exception as error:  # Damaged pickles raise almost every type of exception.
        raise_if_out_of_memory(error)
        if isinstance(error, ImportError) or getattr(error, "errno", None):
            raise
        raise BadRecord(f"{what} cannot be read: {error!r:.200}") from error


class _SizeLimit:
    """The limit on the expanded size of the value in a file of `stored` bytes."""

    def __init__(self, stored: int) -> None:
        self._stored = stored
        self._max_bytes = min(_BASE_LIMIT_BYTES + _MAX_EXPANSION * stored, MAX_UNPACKED_BYTES)
        self._reused = 0

    def check(self, size: int) -> None:
        if size > self._max_bytes:
            raise _NeedsTrust(
                f"of {self._stored:,} bytes unpacks to more than its limit of {self._max_bytes:,} "
                f"({_BASE_LIMIT_BYTES >> 20} MiB plus {_MAX_EXPANSION} times its size, "
                f"and {MAX_UNPACKED_BYTES >> 30} GiB at most)"
            )

    def count_reuse(self, value: Any) -> None:
        """Count a repeated reference to `value` while loading, which may copy or hash it each time."""
        self._reused += _expanded_size(value, {})
        self.check(self._reused)


def _expanded_size(value: Any, sizes: dict[int, int], depth: int = 0) -> int:
    """Estimate the bytes of a copy of `value` that shares nothing. `sizes` caches results by `id`."""
    if isinstance(value, str | bytes | bytearray):
        return _BYTES_PER_VALUE + len(value)
    if not isinstance(value, list | tuple | dict | set | frozenset):
        array_bytes = 0 if isinstance(value, type) else getattr(value, "nbytes", 0)
        return _BYTES_PER_VALUE + array_bytes
    if id(value) not in sizes:
        if depth >= MAX_DEPTH:
            raise _NeedsTrust(f"holds itself, or is nested more than {MAX_DEPTH} deep")
        size = _BYTES_PER_VALUE
        items = itertools.chain(value, value.values()) if isinstance(value, dict) else value
        for item in items:
            size += _BYTES_PER_VALUE if type(item) in _NUMBERS else _expanded_size(item, sizes, depth + 1)
        sizes[id(value)] = size
    return sizes[id(value)]


def _is_legacy_torch(data: bytes) -> bool:
    return _LEGACY_MAGIC in data[:24]


def _load_anything(data: bytes) -> Any:
    if data.startswith(ZIP_SIGNATURE) or _is_legacy_torch(data):
        import torch

        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    return pickle.loads(data)


def _load_allowed(data: bytes, as_arrays: bool, archive: zipfile.ZipFile | None = None) -> Any:
    limit = _SizeLimit(len(data))
    if data.startswith(ZIP_SIGNATURE):
        value = _load_torch_zip(archive or zipfile.ZipFile(io.BytesIO(data)), limit, as_arrays)
    elif _is_legacy_torch(data):
        value = _load_torch_legacy(data, limit, as_arrays)
    else:
        value = _Unpickler(io.BytesIO(data), limit, as_arrays).load()
    limit.check(_expanded_size(value, {}))
    return value


def _load_torch_zip(archive: zipfile.ZipFile, limit: _SizeLimit, as_arrays: bool) -> Any:
    limit.check(sum(member.file_size for member in archive.infolist()))
    names = archive.namelist()
    folder = names[0].partition("/")[0]

    def read(name: str) -> bytes:
        member = archive.getinfo(f"{folder}/{name}")
        if member.compress_type not in SUPPORTED_COMPRESSION:
            raise ValueError("it is compressed in a way that torch does not read")
        with archive.open(member) as file:
            # Without a size argument, `read` would inflate all the data before checking the stated size.
            return file.read(member.file_size)

    if f"{folder}/byteorder" in names and read("byteorder") != b"little":
        raise _not_allowed("big-endian tensors")
    storages: dict[str, Any] = {}

    def storage(dtype: Any, key: str, _count: int) -> Any:
        if key not in storages:
            storages[key] = _flat_tensor(bytearray(read(f"data/{key}")), dtype)
        return storages[key]

    return _Unpickler(io.BytesIO(read("data.pkl")), limit, as_arrays, storage).load()


def _load_torch_legacy(data: bytes, limit: _SizeLimit, as_arrays: bool) -> Any:
    """Load five pickles (magic, version, system, value, storage keys), then each storage's length and data.

    Tensors are created over empty buffers while the value is unpickled, and the buffers are filled
    afterwards.
    """
    file = io.BytesIO(data)
    storages: dict[str, Any] = {}
    buffers: dict[str, bytearray] = {}
    bytes_left = len(data)

    def storage(dtype: Any, key: str, count: int) -> Any:
        nonlocal bytes_left
        if key not in storages:
            bytes_left -= count * dtype.itemsize
            if bytes_left < 0:
                raise EOFError("its tensors are cut short")
            buffers[key] = bytearray(count * dtype.itemsize)
            storages[key] = _flat_tensor(buffers[key], dtype)
        return storages[key]

    *_, value, keys = [_Unpickler(file, limit, as_arrays, storage).load() for _ in range(5)]
    if set(_sequence(keys)) != set(storages):
        raise ValueError("it lists other storages than its tensors use")
    for key in keys:
        file.seek(8, io.SEEK_CUR)
        if file.readinto(buffers[key]) != len(buffers[key]):
            raise EOFError("its tensors are cut short")
    return value


def _flat_tensor(buffer: bytearray, dtype: Any) -> Any:
    """Wrap `buffer` as a 1-D NumPy array or torch tensor, depending on the library that `dtype` is from."""
    if isinstance(dtype, np.dtype):
        return np.frombuffer(buffer, dtype)
    import torch

    if not buffer:  # `frombuffer` rejects an empty buffer.
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype)


def _tensor(
    storage: Any, offset: int, size: Any, stride: Any, _grad: bool, _hooks: Any, flags: Any = None
) -> Any:
    if flags:
        raise _not_allowed("a conjugated or negated view of a tensor")
    if isinstance(storage, np.ndarray):
        return _strided_array(storage, offset, size, stride)
    return storage.as_strided(size, stride, offset)  # This checks the bounds.


def _strided_array(storage: np.ndarray, offset: int, size: Any, stride: Any) -> np.ndarray:
    """Like `Tensor.as_strided`. Bounds are checked with Python's integers, which cannot overflow."""
    shape = [operator.index(length) for length in _sequence(size)]
    steps = [operator.index(step) for step in _sequence(stride)]
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    last = offset + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
    if min([offset, *shape, *steps]) < 0 or last >= storage.size:
        raise ValueError("a tensor reaches outside its storage")
    width = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * width, [step * width for step in steps])


def _array_stand_in(name: str) -> Any:
    """Return NumPy's equivalent of a name in torch, or None if there is none.

    Each call creates a new dtype, because a pickle can modify a dtype by setting its state.
    """
    name = _STORAGE_DTYPES.get(name, name)
    if name == "Size":
        return lambda sizes=(): tuple(_sequence(sizes))
    if name not in _ARRAY_DTYPES:
        return None
    return np.dtype(BFLOAT16 if name == "bfloat16" else name).newbyteorder("<")


def _retyped_tensor(
    storage: Any, offset: int, size: Any, stride: Any, grad: bool, hooks: Any, dtype: Any, flags: Any = None
) -> Any:
    return _tensor(storage.view(dtype), offset, size, stride, grad, hooks, flags)


def _dtype(code: str, *_: Any) -> np.dtype[Any]:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufcSUmM":
        raise _not_allowed(f"an array of dtype {dtype}")
    return dtype


def _array_from_buffer(buffer: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> Any:
    flat = np.frombuffer(buffer, dtype)
    if axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order="F" if order == "F" else "C")


def _scalar(dtype: Any, raw: bytes) -> Any:
    if not raw:  # An empty string has no bytes.
        return dtype.type()
    return np.frombuffer(raw, dtype)[0]


def _sequence(items: Any) -> Any:
    """Require a list or tuple.

    Iterating over anything else, such as a zero-stride tensor, might never end.
    """
    if not isinstance(items, list | tuple):
        raise TypeError(f"a {type(items).__name__} was found where a list was expected")
    return items


# The globals that a pickle may name, and what it gets for each.
_ALLOWED: dict[str, Any] = {
    "builtins.set": lambda items=(): set(_sequence(items)),
    "builtins.frozenset": lambda items=(): frozenset(_sequence(items)),
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda raw=b"": bytearray(memoryview(raw)),
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),
    "collections.OrderedDict": lambda pairs=(): collections.OrderedDict(map(_sequence, _sequence(pairs))),
    "numpy.dtype": _dtype,
    "numpy.ndarray": None,  # Valid pickles only pass it to `_reconstruct`.
    "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array_from_buffer,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _retyped_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}


def _counting_reuse(opcode: bytes) -> Callable[["_Unpickler"], None]:
    """Return a handler for an opcode that refers to an earlier value, which also counts that value's size."""
    fetch: Any = pickle._Unpickler.dispatch[opcode[0]]

    def fetch_and_count(unpickler: "_Unpickler") -> None:
        fetch(unpickler)
        unpickler.limit.count_reuse(unpickler.stack[-1])

    return fetch_and_count


class _Unpickler(pickle._Unpickler):
    """A restricted unpickler. It extends the Python implementation, because the C one has no opcode hooks.

    `storage` returns the storage for a dtype, key and length. Without it, references to storages are errors.
    """

    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(
        self,
        file: io.BytesIO,
        limit: _SizeLimit,
        as_arrays: bool,
        storage: Callable[[Any, str, int], Any] | None = None,
    ) -> None:
        super().__init__(file)
        self.limit = limit
        self._as_arrays = as_arrays
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        # NumPy 1 and Python 2 had other names for these modules.
        current = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if f"{current}.{name}" in _ALLOWED:
            return _ALLOWED[f"{current}.{name}"]
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return functools.partial(_load_torch_legacy, limit=self.limit, as_arrays=self._as_arrays)
        is_torch_module = module in ("torch", "torch.storage")
        if is_torch_module and self._as_arrays:
            if (stand_in := _array_stand_in(name)) is not None:
                return stand_in
        elif is_torch_module:
            import torch

            found = vars(torch).get(_STORAGE_DTYPES.get(name, name))
            if isinstance(found, torch.dtype):
                return found
            if found is torch.Size:
                return lambda sizes=(): torch.Size(_sequence(sizes))
        raise _not_allowed(repr(f"{module}.{name}"))

    def persistent_load(self, pid: Any) -> Any:
        if self._storage is None:
            raise pickle.UnpicklingError("it refers to data outside itself")
        _, dtype, key, _device, count, *view = _sequence(pid)
        if any(view):
            raise _not_allowed("a view of a storage")
        return self._storage(dtype, key, count)

    def _set_state(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, np.dtype):
            # NumPy trusts the sizes and flags in a state, so accept only those that it would write itself.
            own: Any = target.__reduce__()[2]
            if tuple(state[2:8]) != own[2:8]:
                raise _not_allowed("an array of an unusual dtype")
            target.__setstate__(state)  # type: ignore[attr-defined]
        elif isinstance(target, np.ndarray) and target.size == 0:
            # NumPy raises MemoryError for a huge shape, but that error must mean that memory is short.
            shape, dtype, _is_fortran, raw = state[-4:]
            if math.prod(map(operator.index, _sequence(shape))) * dtype.itemsize != len(raw):
                raise ValueError(f"an array's shape does not fit the {len(raw):,} bytes that it has")
            target.__setstate__(state)
        elif not isinstance(target, collections.OrderedDict):  # A state dict's `_metadata` is dropped.
            raise _not_allowed(f"attributes for a {type(target).__name__}")

    def _load_bytearray(self) -> None:
        """Replace Python's handler, which allocates the claimed size before reading."""
        (claimed,) = struct.unpack("<Q", self.read(8))
        data = self.read(claimed)
        if len(data) < claimed:
            raise EOFError(f"it claims {claimed:,} bytes, and is limited to the {len(data):,} that follow")
        self.stack.append(bytearray(data))

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _set_state,
        pickle.BYTEARRAY8[0]: _load_bytearray,
        **{op[0]: _counting_reuse(op) for op in (pickle.GET, pickle.BINGET, pickle.LONG_BINGET, pickle.DUP)},
    }
