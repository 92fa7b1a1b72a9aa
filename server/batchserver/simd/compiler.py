"""Compiles kernels with Numba, and caches their machine code so that each machine compiles them only once.

A *kernel* is a compiled function that Python calls, with fixed argument types. A *subroutine* is a compiled
function that only kernels call. Kernels do not check bounds, so the Python caller must size every array.

Machine code is stored in the first writable folder among `NUMBA_CACHE_DIR`, the package's `__pycache__` and
the user's cache folder. It is reused only by the same version of Numba on the same kind of CPU, and only
while the kernel's module, and every module of this package that it imports, are unchanged.
"""

import ast
import functools
import hashlib
import importlib.util
import logging
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

logger = logging.getLogger(__name__)
_KERNELS: list["Kernel"] = []
_CACHE_LINE = 64
_LOADING = threading.Lock()
_PACKAGE = __name__.partition(".")[0]


def reads(dtype: str, dimensions: int, layout: str = "C") -> Any:
    """Return the type of a read-only array argument.

    Layout "C" is contiguous. Layout "A" accepts any strides, but kernels assume that the last axis is
    contiguous.
    """
    return types.Array(getattr(types, dtype), dimensions, layout, readonly=True)


def writes(dtype: str, dimensions: int, layout: str = "C") -> Any:
    """Return the type of a writable array argument. See `reads` for the layouts."""
    return types.Array(getattr(types, dtype), dimensions, layout)


class _MachineCodeCache(FunctionCache):
    """Numba's disk cache, which here loads machine code without first preparing the compiler.

    Numba would import its implementations of all of Python and NumPy, and SciPy if it is installed, which
    takes half a second. Machine code needs only Numba's runtime. A compilation does these imports itself.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        return self._load_overload(signature, context)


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
        # Numba names the cache files after the function.
        self._function.__qualname__ = (
            f"{self._function.__name__}_{_dependency_digest(self._function.__module__)}"
        )
        try:
            return self._compile_with_cache()
        except (OSError, RuntimeError) as error:  # The disk is full, or no folder is writable.
            is_first = not any(declared._compiled for declared in _KERNELS)
            if is_first:
                logger.warning(
                    "compiling at each start (%s); set NUMBA_CACHE_DIR to a writable folder", error
                )
            return self._with_signatures(self._dispatcher())

    def _compile_with_cache(self) -> Any:
        dispatcher = self._dispatcher()
        dispatcher._cache = _MachineCodeCache(self._function)
        try:
            return self._with_signatures(dispatcher)
        except (EOFError, pickle.UnpicklingError):
            dispatcher.recompile()  # This discards the damaged cache files.
            return self._with_signatures(dispatcher)

    def _dispatcher(self) -> Any:
        return numba.njit(nogil=True, error_model="numpy")(self._function)

    def _with_signatures(self, dispatcher: Any) -> Any:
        """Compile for the declared types only. Other types then fail, instead of stalling a batch."""
        for signature in self._signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher


@functools.cache
def _dependency_digest(module: str) -> str:
    """Return a digest of everything that the machine code of a module's kernels depends on.

    The digest becomes part of the names of Numba's cache files, for two reasons. Numba notices changes only
    in a kernel's own file, although it inlines constants and functions from other files. It also numbers a
    kernel's cache files without a lock, so machines with different CPUs that share a home folder could load
    each other's code.
    """
    cpu = cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr((numba.__version__, cpu)).encode())
    modules = [module]
    for name in modules:  # The list grows as imports are found.
        source, imports = _source_and_imports(name)
        digest.update(source)
        modules.extend(imported for imported in imports if imported not in modules)
    return digest.hexdigest()[:12]


@functools.cache
def _source_and_imports(name: str) -> tuple[bytes, list[str]]:
    """Return a module's source, and the modules of this package that it imports at its top level."""
    module = sys.modules[name]
    source = Path(str(module.__file__)).read_bytes()
    imports = _imported_modules(ast.parse(source), module.__package__)
    return source, [imported for imported in imports if imported.partition(".")[0] == _PACKAGE]


def _imported_modules(tree: ast.Module, package: str | None) -> Iterator[str]:
    for statement in tree.body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            for alias in statement.names:
                submodule = f"{parent}.{alias.name}"
                yield submodule if submodule in sys.modules else parent


def kernel(*signatures: tuple[Any, ...]) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a function that Python calls. Each signature is a tuple of argument types that it accepts."""

    def declare(function: Callable[..., Any]) -> Kernel:
        declared = Kernel(function, signatures)
        _KERNELS.append(declared)
        return declared

    return declare


def subroutine(function: Callable[..., Any]) -> Any:
    """Declare a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def subroutine_of(*signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Declare a subroutine with fixed argument types, to which its callers' arguments are converted.

    A plain subroutine is compiled again for each layout of its arrays, which is slow if it is large.
    """

    def declare(function: Callable[..., Any]) -> Any:
        dispatcher = subroutine(function)
        template_for = dispatcher.get_call_template

        def call_template(arguments: Any, keywords: Any) -> tuple[Any, ...]:
            template, python_signature, _, _ = template_for(signature, {})
            return template, python_signature, arguments, keywords

        dispatcher.get_call_template = call_template
        return dispatcher

    return declare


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
