"""Compiles kernels with Numba, and caches their machine code so that each machine compiles them only once.

Machine code is read from any of three folders, and written to the first that is writable: `NUMBA_CACHE_DIR`,
this package's `__pycache__` and the user's cache folder. So a read-only installation can bring its kernels.

Each file holds one kernel for one signature. Its name is a digest of all that the code depends on, and it
starts with a checksum. Any number of processes, releases and kinds of CPU can therefore share a folder.
Numba's own cache would not do: it notices changes only in a kernel's own file, numbers its files without a
lock, runs damaged code, and ignores a folder that it cannot write to.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import xxhash
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature

from batchserver.core.files import cache_home, write_atomically

logger = logging.getLogger(__name__)
Signature = Sequence[str]

_CHECKSUM_BYTES = 16


class _DiskCache(NullCache):
    """The stored code of one kernel. Numba calls these methods before and after it would compile."""

    def __init__(self, function: Callable[..., Any], source_digest: str) -> None:
        self._function = function
        self._source_digest = source_digest

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._file_name(signature)
        for folder in _folders():
            with contextlib.suppress(OSError):
                stored = (folder / name).read_bytes()
                code = stored[_CHECKSUM_BYTES:]
                if stored[:_CHECKSUM_BYTES] == _checksum(name, code):
                    # Machine code needs only Numba's runtime. Preparing the compiler takes half a second.
                    rtsys.initialize(context)
                    return CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # The code holds addresses of this process.
            raise TypeError(f"the kernel {self._function.__name__} must take its large arrays as arguments")
        name = self._file_name(signature)
        code = dumps(compiled._reduce())
        for folder, is_private in _folders().items():
            with contextlib.suppress(OSError):
                write_atomically(folder / name, [_checksum(name, code), code], private=is_private)
                return
        _warn_of_no_folder()

    def _file_name(self, signature: Any) -> str:
        versions = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__)
        target = (cpu_target.target_context.codegen().magic_tuple(), numba.config.BOUNDSCHECK)
        kernel = (self._source_digest, self._function.__code__.co_firstlineno, signature)
        digest = hashlib.sha256(repr((versions, target, kernel)).encode()).hexdigest()
        return f"{self._function.__name__}-{digest[:24]}.kernel"


def _folders() -> dict[Path, bool]:
    """Return the folders in order of preference, and whether each is private to this user."""
    folders = {}
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        folders[Path(chosen)] = False
    folders[Path(__file__).parent / "__pycache__"] = False
    with contextlib.suppress(RuntimeError):  # The user has no home folder.
        folders[cache_home() / "kernels"] = True
    return folders


def _checksum(name: str, code: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + code)


@functools.cache
def _warn_of_no_folder() -> None:
    logger.warning("kernels are compiled at each start; set NUMBA_CACHE_DIR to a writable folder")


def kernel(function: Callable[..., Any], signatures: Sequence[Signature], source_digest: str) -> Any:
    """Load or compile a function for these types only. Other types then fail, instead of stalling a batch."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    dispatcher._cache = _DiskCache(function, source_digest)
    for signature in signatures:
        dispatcher.compile(_argument_types(signature))
    dispatcher.disable_compile()
    return dispatcher


def subroutine(function: Callable[..., Any], signature: Signature | None) -> Any:
    """Return a function for kernels to call. Their arguments are converted to `signature`, if it is given."""
    dispatcher = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    if signature is None:
        return dispatcher
    template_for = dispatcher.get_call_template

    def call_template(arguments: Any, keywords: Any) -> tuple[Any, ...]:
        template, python_signature, _, _ = template_for(_argument_types(signature), {})
        return template, python_signature, arguments, keywords

    dispatcher.get_call_template = call_template
    return dispatcher


def type_of(function: Any) -> Any:
    """Return Numba's type of a subroutine or an intrinsic, even one that was made during this compilation."""
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)


def _argument_types(signature: Signature) -> tuple[Any, ...]:
    arguments, _ = normalize_signature(f"({', '.join(signature)},)")
    return tuple(arguments)
