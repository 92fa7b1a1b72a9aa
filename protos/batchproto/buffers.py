"""A pool of memory for the batches that a trainer receives, and for the clips that a server decodes.

Faulting in fresh pages costs more than copying data into them, so memory is reused. The pool owns "blocks",
and `allocate` returns a "buffer", which is a view of a block. The block becomes free when the last array or
tensor that refers to the buffer is gone. Free blocks are kept only while they and the prefetched buffers
together fit in `max_bytes`. Buffers that have been handed to the trainer do not count.

Nothing here takes a lock, because a block is returned by a finaliser, which may run in any thread at any
time, and because the trainer's thread may be interrupted at any line. Each change is one atomic dict
operation.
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
    _pooled_from_bytes = _POOLED_FROM_BYTES
    _spare_blocks = 0
    """How many blocks stay free for the next allocation even if they exceed the limit."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._free: dict[int, np.ndarray] = {}
        """The free blocks by id, least recently used first."""
        self._prefetched: dict[int, int] = {}
        """The block size of each buffer that has not been handed to the trainer, by the buffer's id."""
        # Allocating and freeing one large array raises glibc's threshold for keeping freed memory. Without
        # this, every chunk that grpcio receives gets fresh pages, which can double the CPU time.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)

    def allocate(self, size: int) -> np.ndarray:
        if size < self._pooled_from_bytes:
            return np.empty(size, np.uint8)
        block = self._take_free(size)
        if block is None:
            return self._allocate_new(size)
        return self._lend(block, size, is_reusable=True)

    def block_size(self, size: int) -> int:
        """Return how much memory a buffer of this size takes."""
        return size

    def hand_over(self, buffer: np.ndarray) -> None:
        """Stop counting `buffer` as prefetched. Its block still returns when the trainer frees it."""
        self._prefetched.pop(id(buffer), None)

    def release(self) -> None:
        """Drop the free blocks now, and the others when their tensors are freed."""
        self.max_bytes = 0
        self._free.clear()

    def _allocate_new(self, size: int) -> np.ndarray:
        self._trim(room=size)
        return self._lend(_new_block(size), size, is_reusable=True)

    def _largest_block_for(self, size: int) -> float:
        return self.block_size(size) * _MAX_OVERSIZE

    def _take_free(self, size: int) -> np.ndarray | None:
        largest = self._largest_block_for(size)
        for key, block in reversed(self._free.copy().items()):
            # Another thread may have taken it since the copy.
            if size <= len(block) <= largest and self._free.pop(key, None) is not None:
                return block
        return None

    def _lend(self, block: np.ndarray, size: int, is_reusable: bool) -> np.ndarray:
        # Going through a memoryview makes every view keep `buffer` alive, and not only the block.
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
        self._trim(spare=self._spare_blocks if self.max_bytes else 0)

    def _drop(self, block: np.ndarray) -> None:
        """Called for a free block that leaves the pool to make room."""

    def _trim(self, room: int = 0, spare: int = 0) -> None:
        """Drop the least recently used free blocks until `room` more bytes fit under the limit."""
        free = self._free.copy()
        held = sum(self._prefetched.copy().values()) + sum(map(len, free.values()))
        blocks = len(free)
        for key, block in free.items():
            if blocks <= spare or (held + room <= self.max_bytes and blocks <= _MAX_FREE_BLOCKS):
                break
            if self._free.pop(key, None) is not None:
                self._drop(block)
            held -= len(block)
            blocks -= 1


class PinnedPool(BufferPool):
    """A pool of page-locked blocks, from which a GPU can copy asynchronously.

    Allocating or freeing such a block is a CUDA call, and a CUDA call from another thread would break the
    trainer's capture of a CUDA graph. So only `restock` does either. If `allocate` finds no free block, it
    returns ordinary memory, and the next `restock` adds a block of that size.
    """

    def __init__(self, max_bytes: int, pin: Callable[[int], np.ndarray]) -> None:
        super().__init__(max_bytes)
        self._pin = pin
        self._missed_sizes: deque[int] = deque(maxlen=_MAX_FREE_BLOCKS)

    def block_size(self, size: int) -> int:
        """torch rounds pinned allocations up to a power of two, all of which counts against the limit."""
        return size if size < _POOLED_FROM_BYTES else 1 << (size - 1).bit_length()

    def restock(self) -> None:
        """Allocate the blocks that were missing, and free any surplus. Call this in the trainer's thread."""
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
    # A mapping returns to the operating system when it is freed. malloc would keep the memory in each
    # thread's arena.
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages are not always available.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
