"""Memory for received batches."""

import threading
import weakref
from collections import deque

import numpy as np
import torch

_POOLED_FROM_BYTES = 128 << 10
_LARGE_BLOCK_BYTES = 16 << 20
_MAX_FREE_BLOCKS = 64
_MAX_FREE_BYTES = 1 << 30


class BufferPool:
    """Hands memory out again once no tensor refers to it: fresh pages cost more than the copy into them."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=_MAX_FREE_BLOCKS)
        self._lock = threading.Lock()
        # glibc keeps freed memory up to the size of the largest block that it has seen freed. Until it has
        # seen one like this, grpcio's every chunk comes from fresh pages, which can double our CPU time.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)

    def allocate(self, size: int) -> np.ndarray:
        if not _POOLED_FROM_BYTES <= size <= _MAX_FREE_BYTES // 4:
            return np.empty(size, np.uint8)
        block = self._take(size)
        # Through a memoryview, so that every view of the lease keeps the lease alive, not just the block.
        lease = np.frombuffer(block.data, np.uint8, size)
        # A finaliser may run in any thread at any time, so it takes no lock.
        weakref.finalize(lease, self._give_back, block).atexit = False
        return lease

    def release(self) -> None:
        """Give up the free blocks now, and the others when their tensors go."""
        # No lock: the garbage collector may close a loader in a thread that holds it.
        self._free = deque(maxlen=0)

    def _give_back(self, block: np.ndarray) -> None:
        """Looks `_free` up anew, so that a lease does not keep a released pool's blocks alive."""
        self._free.append(block)

    def _take(self, size: int) -> np.ndarray:
        with self._lock:
            free, found, kept, kept_bytes = self._free, None, [], 0
            while free:
                block = free.pop()
                if found is None and size <= len(block) <= size * 1.25:
                    found = block
                elif kept_bytes + len(block) <= _MAX_FREE_BYTES:
                    kept.append(block)
                    kept_bytes += len(block)
            free.extendleft(kept[: _MAX_FREE_BLOCKS - 1])
        return np.empty(size, np.uint8) if found is None else found


def pinned_buffer(size: int) -> np.ndarray:
    """Page-locked memory, which torch pools itself."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
