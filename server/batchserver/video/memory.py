"""Allocates the arrays of clips from a pool, which reuses the memory of earlier clips.

malloc gets arrays this large directly from the operating system. New pages must be zeroed, and a virtual
machine may have to fetch them from its host, which can cost as much as decoding the clip.
"""

import math

import numpy as np

from batchproto.buffers import BufferPool
from batchserver.core.errors import raise_if_out_of_memory

MAX_POOL_BYTES = 512 << 20

_pool = BufferPool(0)


def empty_clip(shape: tuple[int, ...]) -> np.ndarray:
    """Like `np.empty(shape, np.uint8)`. The memory returns to the pool when no view of it remains."""
    size = math.prod(shape)
    # Keep room for two arrays: a batch is built while the previous one is sent, or while its samples are
    # held.
    _pool.max_bytes = min(max(_pool.max_bytes, 2 * size), MAX_POOL_BYTES)
    try:
        return _pool.allocate(size).reshape(shape)
    except OSError as error:
        raise_if_out_of_memory(error)
        raise
