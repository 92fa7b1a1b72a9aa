"""Arrays for clips, in memory that earlier clips have left.

malloc takes anything this large straight from the system. Fresh pages must be cleared, and in a virtual
machine may have to be fetched from the host, which can cost as much as the decoding.
"""

import math

import numpy as np

from batchproto.buffers import BufferPool
from batchserver.core.errors import raise_if_out_of_memory

MAX_POOL_BYTES = 512 << 20

_pool = BufferPool(0)


def empty_clip(shape: tuple[int, ...]) -> np.ndarray:
    """Like `np.empty(shape, np.uint8)`. Its memory is used again once no view of it is left."""
    size = math.prod(shape)
    # A batch is built while the one before is sent, or while its own samples are still held.
    _pool.max_bytes = min(max(_pool.max_bytes, 2 * size), MAX_POOL_BYTES)
    try:
        return _pool.allocate(size).reshape(shape)
    except OSError as error:
        raise_if_out_of_memory(error)
        raise
