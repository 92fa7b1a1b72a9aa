"""Allocates a batch's large arrays in the memory from which they are sent.

A `LocalLoader`'s worker hands batches over in shared memory. If a kernel writes its result there, the batch
is never copied. Everywhere else, `outgoing_array` returns ordinary memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE = 64

Allocator = Callable[[int, bool], np.ndarray | None]
"""Takes a size and `is_pixels`. Returns that many bytes, aligned to a cache line, or None to decline."""

_allocator: ContextVar[Allocator | None] = ContextVar("outgoing allocator", default=None)


@contextmanager
def outgoing_from(allocator: Allocator | None) -> Iterator[None]:
    """Make this thread's `outgoing_array` ask `allocator` first, inside the block."""
    token = _allocator.set(allocator)
    try:
        yield
    finally:
        _allocator.reset(token)


def outgoing_array(shape: Sequence[int], dtype: DTypeLike, *, is_pixels: bool = False) -> np.ndarray:
    """Like `np.empty`, for an array of the batch that is being built. It starts on a cache line.

    The array must not be used once the batch has been sent. It is sent without a copy if the batch's large
    arrays were allocated in the order in which the batch holds them. Set `is_pixels` for the data of
    `Pixels`, which may have to be converted to floats before it is sent.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    allocator = _allocator.get()
    if allocator and (memory := allocator(size, is_pixels)) is not None:
        return np.ndarray(shape, dtype, memory)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-address_of(memory) % _CACHE_LINE)


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])
