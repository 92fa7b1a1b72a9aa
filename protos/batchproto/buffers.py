"""Memory for the batches that a trainer receives, and for the clips that a server decodes.

Fresh pages cost more than the copy into them, so a block is used again once no tensor refers to it. Free
blocks are kept only in the room that prefetched batches leave under the pool's limit. What the trainer has
been handed is its own, and does not count.

Nothing here takes a lock. A block comes back in a finaliser, which may run in any thread at any moment, and
the trainer's thread may be interrupted at any line. Each change is one atomic operation on a dict instead.
"""

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

_POOLED_FROM_BYTES = 128 << 10
_MAPPED_FROM_BYTES = 1 << 20
_LARGE_BLOCK_BYTES = 16 << 20
_MAX_FREE_BLOCKS = 64
_MAX_OVERSIZE = 1.125


class BufferPool:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._free: dict[int, np.ndarray] = {}
        """Blocks by their ids, the longest unused first."""
        self._prefetched: dict[int, int] = {}
        """The bytes of each buffer that the trainer has not been handed, by the buffer's id."""
        # glibc keeps freed memory up to the size of the largest block that it has seen freed. Until it has
        # seen one like this, grpcio's every chunk comes from fresh pages, which can double our CPU time.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)

    def allocate(self, size: int) -> np.ndarray:
        if size < _POOLED_FROM_BYTES:
            return np.empty(size, np.uint8)
        block = self._take_free(size)
        if block is None:
            return self._allocate_new(size)
        return self._lend(block, size, is_reusable=True)

    def block_size(self, size: int) -> int:
        """The memory that a buffer of this size takes."""
        return size

    def hand_over(self, buffer: np.ndarray) -> None:
        """From now on `buffer` is the trainer's. It still comes back when the trainer lets go of it."""
        self._prefetched.pop(id(buffer), None)

    def release(self) -> None:
        """Give up the free blocks now, and the others when their tensors go."""
        self.max_bytes = 0
        self._free.clear()

    def _allocate_new(self, size: int) -> np.ndarray:
        self._trim(room=size)
        return self._lend(_new_block(size), size, is_reusable=True)

    def _take_free(self, size: int) -> np.ndarray | None:
        largest = self.block_size(size) * _MAX_OVERSIZE
        for key, block in reversed(self._free.copy().items()):
            # Another thread may have taken it since the copy.
            if size <= len(block) <= largest and self._free.pop(key, None) is not None:
                return block
        return None

    def _lend(self, block: np.ndarray, size: int, is_reusable: bool) -> np.ndarray:
        # Through a memoryview, so that every view of the buffer keeps the buffer alive, not just the block.
        buffer = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(buffer, self._take_back, id(buffer), block if is_reusable else None).atexit = False
        self._prefetched[id(buffer)] = len(block)
        return buffer

    def _take_back(self, buffer_id: int, block: np.ndarray | None) -> None:
        self._prefetched.pop(buffer_id, None)
        if block is not None:
            self._keep(block)

    def _keep(self, block: np.ndarray) -> None:
        self._free[id(block)] = block
        self._trim()

    def _trim(self, room: int = 0) -> None:
        """Let go of the longest unused blocks, until `room` more bytes fit under the limit."""
        free = self._free.copy()
        held = sum(self._prefetched.copy().values()) + sum(map(len, free.values()))
        blocks = len(free)
        for key, block in free.items():
            if held + room <= self.max_bytes and blocks <= _MAX_FREE_BLOCKS:
                break
            self._free.pop(key, None)
            held -= len(block)
            blocks -= 1


class PinnedPool(BufferPool):
    """Page-locked blocks, which a GPU reads while the host goes on.

    Making or freeing one is a CUDA call, and one from another thread would break the trainer's capture of a
    CUDA graph. So only `restock` does either. A thread that finds no block gets ordinary memory this once.
    """

    def __init__(self, max_bytes: int, pin: Callable[[int], np.ndarray]) -> None:
        super().__init__(max_bytes)
        self._pin = pin
        self._missed_sizes: deque[int] = deque(maxlen=_MAX_FREE_BLOCKS)

    def block_size(self, size: int) -> int:
        """torch rounds pinned memory up to a power of two, and all of that counts against the limit."""
        return size if size < _POOLED_FROM_BYTES else 1 << (size - 1).bit_length()

    def restock(self) -> None:
        """Call it in the trainer's thread."""
        while self._missed_sizes:
            size = self._missed_sizes.popleft()
            self._trim(room=size)
            if sum(self._prefetched.copy().values()) + size <= self.max_bytes:
                self._keep(self._pin(size))
        self._trim()

    def _allocate_new(self, size: int) -> np.ndarray:
        self._missed_sizes.append(self.block_size(size))
        return self._lend(_new_block(size), size, is_reusable=False)

    def _keep(self, block: np.ndarray) -> None:
        self._free[id(block)] = block


def _new_block(size: int) -> np.ndarray:
    if size < _MAPPED_FROM_BYTES:
        return np.empty(size, np.uint8)
    # Straight from the system, to which it returns when freed. malloc would keep it, for each thread apart.
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
