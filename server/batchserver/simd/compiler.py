"""Declares the functions that Numba compiles. `machine_code.py` compiles them, and caches the result.

A *kernel* is a compiled function that Python calls, with fixed argument types. A *subroutine* is a compiled
function that only kernels call. Kernels do not check bounds, so the Python caller must size every array.

Declaring a function does not import Numba, whose import is slow. So a process that only reads a config or
builds an index starts without it.
"""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from batchserver.simd.source_digest import source_digest

_KERNELS: list["Kernel"] = []
_CACHE_LINE = 64
_LOADING = threading.Lock()


def reads(dtype: str, dimensions: int, layout: str = "C") -> str:
    """Return the type of a read-only array argument. `simd/types.py` has the types of scalars.

    Layout "C" is contiguous. Layout "A" accepts any strides, but kernels assume that the last axis is
    contiguous.
    """
    return f"Array({dtype}, {dimensions}, {layout!r}, readonly=True)"


def writes(dtype: str, dimensions: int, layout: str = "C") -> str:
    """Return the type of a writable array argument. See `reads` for the layouts."""
    return f"Array({dtype}, {dimensions}, {layout!r})"


class Kernel:
    """A function for fixed argument types, compiled or read from the disk cache at its first use."""

    def __init__(self, function: Callable[..., Any], signatures: tuple[tuple[str, ...], ...]) -> None:
        if function.__closure__:
            raise TypeError(f"the kernel {function.__name__} is a closure, whose values the cache would miss")
        self._function = function
        self._signatures = signatures
        self._source_digest = source_digest(function.__code__.co_filename)
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.load())(*arguments)

    def load(self) -> Any:
        with _LOADING:
            if self._compiled is None:
                self._compiled = self._compile()
        return self._compiled

    def _compile(self) -> Any:
        from batchserver.simd import machine_code

        return machine_code.kernel(self._function, self._signatures, self._source_digest)


class _Deferred:
    """Stands for a function of Numba's, which is made when a kernel that calls it is first compiled."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @cached_property
    def _numba_type_(self) -> Any:
        from batchserver.simd import machine_code

        self._function = self._make()  # Its type holds only a weak reference to it.
        return machine_code.type_of(self._function)


def deferred(make: Callable[[], Any]) -> Any:
    """Declare a function that only kernels call. `make` may import Numba, and returns Numba's own object."""
    return _Deferred(make)


def kernel(*signatures: tuple[str, ...]) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a function that Python calls. Each signature is a tuple of argument types that it accepts."""

    def declare(function: Callable[..., Any]) -> Kernel:
        declared = Kernel(function, signatures)
        _KERNELS.append(declared)
        return declared

    return declare


def subroutine(function: Callable[..., Any], signature: tuple[str, ...] | None = None) -> Any:
    """Declare a function that only kernels call."""

    def make() -> Any:
        from batchserver.simd import machine_code

        return machine_code.subroutine(function, signature)

    return deferred(make)


def subroutine_of(*signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Declare a subroutine with fixed argument types, to which its callers' arguments are converted.

    A plain subroutine is compiled again for each layout of its arrays, which is slow if it is large.
    """
    return lambda function: subroutine(function, signature)


@deferred
def trailing_zeros() -> Any:
    """Count the zero bits below an integer's lowest set bit."""
    from numba.cpython.unsafe import numbers

    return numbers.trailing_zeros


@subroutine
def scratch_rows(rows: int, row_bytes: int) -> np.ndarray:
    """Return uint8 `[rows, row_bytes]` that starts on a cache line, so that no vector spans two lines."""
    buffer = np.empty(rows * row_bytes + _CACHE_LINE, np.uint8)
    start = -np.int64(buffer.ctypes.data) % _CACHE_LINE
    return buffer[start : start + rows * row_bytes].reshape(rows, row_bytes)


def load_kernels() -> None:
    """Compile or load every kernel that has been declared so far, so that no batch has to wait for one."""
    for declared in _KERNELS:
        declared.load()
