"""Functions compiled by Numba, once per machine.

Kernels check no bounds and allocate nothing: each has a Python caller that sizes its arrays. Numba notices
an edit to a kernel's own file only, so after editing `vectors.py`, delete the `__pycache__` folders.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import numba
from numba import types

logger = logging.getLogger(__name__)
_KERNELS: list["Kernel"] = []


def reads(dtype: str, dimensions: int, layout: str = "C") -> Any:
    """The type of an array argument. Layout "A" takes any strides, but kernels need the last to be dense."""
    return types.Array(getattr(types, dtype), dimensions, layout, readonly=True)


def writes(dtype: str, dimensions: int, layout: str = "C") -> Any:
    return types.Array(getattr(types, dtype), dimensions, layout)


class Kernel:
    """A function for fixed argument types, compiled or read from the disk cache at its first use."""

    def __init__(self, function: Callable[..., Any], signatures: tuple[tuple[Any, ...], ...]) -> None:
        self._function = function
        self._signatures = signatures
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.load())(*arguments)

    def load(self) -> Any:
        if self._compiled is None:
            compiled = numba.njit(nogil=True, error_model="numpy")(self._function)
            try:
                compiled.enable_caching()
            except RuntimeError:
                if self is _KERNELS[0]:
                    logger.info("compiling at each start; set NUMBA_CACHE_DIR to a writable folder")
            for signature in self._signatures:
                # A full disk fails the saving of a kernel, which by then is ready for use.
                with contextlib.suppress(OSError):
                    compiled.compile(signature)
                compiled.compile(signature)
            compiled.disable_compile()
            self._compiled = compiled
        return self._compiled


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
