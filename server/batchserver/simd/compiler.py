"""Functions compiled by Numba, once per machine.

Kernels check no bounds and allocate nothing: each has a Python caller that sizes its arrays. Machine code is
kept in the first writable one of `NUMBA_CACHE_DIR`, the package's `__pycache__` and the user's cache folder.
"""

import functools
import hashlib
import logging
import math
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target

logger = logging.getLogger(__name__)
_KERNELS: list["Kernel"] = []
_CACHE_LINE = 64
_LOADING = threading.Lock()
_SHARED_SOURCES = ("../imaging/filters.py", "compiler.py", "vectors.py")


def reads(dtype: str, dimensions: int, layout: str = "C") -> Any:
    """The type of an array argument. Layout "A" takes any strides, but kernels need the last to be dense."""
    return types.Array(getattr(types, dtype), dimensions, layout, readonly=True)


def writes(dtype: str, dimensions: int, layout: str = "C") -> Any:
    return types.Array(getattr(types, dtype), dimensions, layout)


def aligned(shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    """Like `np.empty`, but starting on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, room, -room.__array_interface__["data"][0] % _CACHE_LINE)


class Kernel:
    """A function for fixed argument types, compiled or read from the disk cache at its first use."""

    def __init__(self, function: Callable[..., Any], signatures: tuple[tuple[Any, ...], ...]) -> None:
        self._function = function
        self._signatures = signatures
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.load())(*arguments)

    def load(self) -> Any:
        with _LOADING:
            if self._compiled is None:
                self._compiled = self._compile()
        return self._compiled

    def _compile(self) -> Any:
        self._function.__qualname__ = f"{self._function.__name__}_{_build_name()}"  # names its cache files
        compiled = numba.njit(nogil=True, error_model="numpy")(self._function)
        try:
            compiled.enable_caching()
            try:
                return self._with_signatures(compiled)
            except (EOFError, pickle.UnpicklingError):
                compiled.recompile()  # drops the damaged files
                return self._with_signatures(compiled)
        except (OSError, RuntimeError) as error:  # a full disk, or no writable folder
            if not any(declared._compiled for declared in _KERNELS):
                logger.warning(
                    "compiling at each start (%s); set NUMBA_CACHE_DIR to a writable folder", error
                )
            return self._with_signatures(numba.njit(nogil=True, error_model="numpy")(self._function))

    def _with_signatures(self, compiled: Any) -> Any:
        for signature in self._signatures:
            compiled.compile(signature)
        compiled.disable_compile()
        return compiled


@functools.cache
def _build_name() -> str:
    """A digest of what else a kernel's machine code depends on.

    Numba notices changes to a kernel's own file only. It also numbers one kernel's files without a lock, so
    different CPUs that share a home folder could load each other's.
    """
    digest = hashlib.sha256(
        repr((numba.__version__, cpu_target.target_context.codegen().magic_tuple())).encode()
    )
    for name in _SHARED_SOURCES:
        digest.update((Path(__file__).parent / name).read_bytes())
    return digest.hexdigest()[:12]


def kernel(*signatures: tuple[Any, ...]) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a function that Python calls, with each tuple of argument types that it takes."""

    def declare(function: Callable[..., Any]) -> Kernel:
        _KERNELS.append(Kernel(function, signatures))
        return _KERNELS[-1]

    return declare


def subroutine(function: Callable[..., Any]) -> Any:
    """Declare a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def load_kernels() -> None:
    """Make ready the kernels of every module imported so far."""
    for declared in _KERNELS:
        declared.load()
