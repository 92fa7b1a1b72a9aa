"""Hands a script's `DataLoader` to the code that serves it, which a config can only name by an import path.

A config names `FACTORY`. Without workers, that function returns the script's own objects. With workers, it
unpickles them from a nameless file that each worker inherits. Nothing here crosses the network, and a server
never runs it unless its own config says so.

A forked `DataLoader` worker inherits all of the script's state, whereas ours are new interpreters. To come
close to a fork, the pickle also holds the classes and functions of the user's own modules, with the global
variables that they read, and the few process-wide settings that change a dataset's items.
"""

import contextlib
import marshal
import mmap
import os
import pickle
import struct
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
import xxhash
from PIL import Image, ImageFile
from torch.utils.data import DataLoader

from batchclient import LoaderError
from batchserver.core.files import anonymous_file
from batchserver.core.loaded_code import is_users_module

FACTORY = f"{__name__}:data_loader"

_LEAST_SHARED_BYTES = 1 << 16
"""The workers share one copy of each array of at least this size, and have their own copies of the rest."""
_ALIGNMENT = 64
_LENGTH = struct.Struct("<Q")
_NOT_THE_USERS = {"site-packages", "dist-packages", "batchclient", "batchproto"}

_in_this_process: weakref.WeakValueDictionary[int, DataLoader[Any]] = weakref.WeakValueDictionary()


class SeenEpoch(int):
    """Replaces a sampler's `epoch` once a loader has read it, so that the next assignment can be noticed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class Handover:
    """One `DataLoader`, made available to `FACTORY` for as long as this object lives."""

    def __init__(self, given: DataLoader[Any], to_workers: bool) -> None:
        self._given = given
        self.fds: tuple[int, ...] = ()
        """The descriptors that the workers must inherit."""
        if not to_workers:
            _in_this_process[id(given)] = given
            self.kwargs = {"key": id(given)}
            """The arguments of `FACTORY`."""
            self._digest = _sampler_digest(given)
            return
        fd = anonymous_file()
        weakref.finalize(self, os.close, fd)
        with open(fd, "wb", closefd=False) as file:
            self._digest = _write(given, file)
        self.fds = (fd,)
        self.kwargs = {"fd": fd}

    def holds(self, given: DataLoader[Any]) -> bool:
        """Return whether what was handed over equals `given` as it is now."""
        if self.fds:
            return _write(given, None) == self._digest
        # This process reads the dataset itself, but keeps what it has learnt from the sampler.
        return given.collate_fn is self._given.collate_fn and _sampler_digest(given) == self._digest


def data_loader(key: int | None = None, fd: int | None = None) -> DataLoader[Any]:
    """Return the `DataLoader` of the `Handover` that has these `kwargs`."""
    if fd is None:
        assert key is not None
        return _in_this_process[key]
    # The mapping is copy-on-write, so that a dataset may change its arrays, as it may in a fork.
    stored = memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY))
    (count,) = _LENGTH.unpack(stored[-_LENGTH.size :])
    spans = np.frombuffer(stored[-_LENGTH.size - 16 * count : -_LENGTH.size], "<u8").reshape(count, 2)
    buffers = [stored[start : start + size] for start, size in spans.tolist()]
    loaded: DataLoader[Any]
    loaded, (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, dtype) = pickle.loads(
        stored, buffers=buffers
    )
    torch.set_default_dtype(dtype)
    return loaded


def _write(given: DataLoader[Any], file: IO[bytes] | None) -> int:
    """Write the pickle, the large arrays, and a table of those. Return a digest of all three."""
    settings = (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, torch.get_default_dtype())
    # A module's global may be impossible to pickle, such as a lock. Workers must then import the module.
    with contextlib.suppress(Exception), _pickled_by_value(_users_modules()):
        return _Writer(file).write_all((given, settings))
    try:
        return _Writer(file).write_all((given, settings))
    except Exception as error:
        raise LoaderError(
            f"the dataset, sampler or collate_fn cannot be pickled for the workers ({type(error).__name__}: "
            f"{error}); open files and connections at the first `__getitem__` and leave them out of "
            "`__getstate__`, or pass workers=0"
        ) from error


def _sampler_digest(given: DataLoader[Any]) -> int:
    """Digest the samplers without the dataset, or return 0 if they cannot be pickled."""
    try:
        return _Writer(None, left_out=given.dataset).write_all((given.sampler, given.batch_sampler))
    except Exception:
        return 0


class _Writer:
    def __init__(self, file: IO[bytes] | None, left_out: object = None) -> None:
        self.left_out = left_out
        self._file = file
        self._hash = xxhash.xxh3_128()
        self._size = 0
        self._shared: list[memoryview] = []
        if file:
            file.seek(0)
            file.truncate()

    def write_all(self, value: Any) -> int:
        _Pickler(self, protocol=5, buffer_callback=self._keeps_in_pickle).dump(value)
        spans = []
        for buffer in self._shared:
            self.write(bytes(-self._size % _ALIGNMENT))
            spans.append((self._size, buffer.nbytes))
            self.write(buffer)
        self.write(np.array(spans, "<u8").tobytes() + _LENGTH.pack(len(spans)))
        return self._hash.intdigest()

    def write(self, data: Any) -> None:
        self._hash.update(data)
        self._size += memoryview(data).nbytes
        if self._file:
            self._file.write(data)

    def _keeps_in_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _LEAST_SHARED_BYTES:
            return True
        self._shared.append(raw)
        return False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: _Writer, **options: Any) -> None:
        super().__init__(file, **options)
        self._left_out = file.left_out

    def reducer_override(self, value: Any) -> Any:
        if type(value) is SeenEpoch:
            return int, ()  # Workers set the epoch themselves, so a new one is not a change.
        if value is self._left_out:
            return tuple, ()
        if type(value) is CodeType:
            # cloudpickle would drop the file's name, which tracebacks need. Later versions of the format
            # depend on reference counts, and so would change the digest.
            return marshal.loads, (marshal.dumps(value, 2),)
        if type(value) is torch.Tensor and not vars(value):
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot represent every tensor.
                return torch.from_numpy, (value.numpy(),)
        if isinstance(value, np.ndarray) and (mapped := _reopening(value)):
            return mapped
        return super().reducer_override(value)


def _reopening(array: np.ndarray[Any, Any]) -> tuple[Any, ...] | None:
    """Pickle a view of a `np.memmap` as its place in the file. NumPy would copy all of its data."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or whole.mode == "c" or not os.path.isfile(whole.filename or ""):
        return None
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return _reopened, (whole.filename, array.shape, array.dtype, start, array.strides)


def _reopened(path: str, shape: tuple[int, ...], dtype: Any, start: int, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)


def _users_modules() -> list[ModuleType]:
    """Return the single modules that are not installed, and the packages beside the script."""
    beside_script = {Path.cwd(), Path(sys.path[0]).resolve()}
    found = []
    for name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType) or not is_users_module(name) or name == "__main__":
            continue
        file = vars(module).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or module.__name__ != name:
            continue
        if not _NOT_THE_USERS.isdisjoint(file.split(os.sep)):
            continue
        is_single = "." not in name and "__path__" not in vars(module)
        if is_single or not beside_script.isdisjoint(Path(file).parents):
            found.append(module)
    return found


@contextlib.contextmanager
def _pickled_by_value(modules: list[ModuleType]) -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
