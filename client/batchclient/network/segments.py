"""The trainer's side of `batchproto.segments`: which segment a request may name.

Tensors use a segment in place, so nothing may write to it while they live. A segment is therefore offered
again only if its request was answered, all of its tensors are gone, and the trainer has not forked meanwhile.
Any other is dropped: a worker may be late with a cancelled batch, and a fork may hold tensors. The system
frees a segment with the last process that has it, however that ends.

A segment comes back in a finaliser, in any thread at any moment, so nothing here takes a lock.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.segments import Offer, bytes_needed, map_whole, places

# Each takes two of the process's descriptors. Beyond so many, as when batches are kept, requests name none.
_MAX_SEGMENTS = 96
_MAX_FREE_SEGMENTS = 8
# Enough for a loop over batches of any size: one in use, the one before it, and two on their way.
_MIN_SEGMENTS = 4
_MFD_CLOEXEC = 1

_forks = 0
_live_segments: "weakref.WeakSet[Segment]" = weakref.WeakSet()


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def _memfd_create(name: str) -> int:
    """conda-forge's Python is built for an old C library, and lacks this call where the system has it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    fd = create(name.encode(), _MFD_CLOEXEC) if create else -1
    if fd < 0:
        raise OSError(ctypes.get_errno() or errno.ENOSYS, "cannot create shared memory")
    return fd


class Segment:
    def __init__(self, widens: bool) -> None:
        name = f"batchserver-{os.urandom(8).hex()}"
        self._fd = _memfd_create(name)
        weakref.finalize(self, os.close, self._fd).atexit = False
        self.offer = Offer(f"{os.path.realpath('/proc/self')}/fd/{self._fd}", name, widens)
        self.forks_before_offer = _forks
        self._mapping: mmap.mmap | None = None
        _live_segments.add(self)

    @property
    def nbytes(self) -> int:
        return len(self._mapping) if self._mapping else 0

    def memory(self, size: int) -> np.ndarray:
        """A new array each time, which lives as long as any view of it."""
        if self._mapping is None or len(self._mapping) < size:
            self._mapping = map_whole(self._fd)
        return np.frombuffer(self._mapping, np.uint8, size)


class SegmentPool:
    def __init__(self, is_for_device: bool, prefetch_bytes: int) -> None:
        """Batches for a device are copied out of their segments, to memory that the device can read."""
        self._is_for_device = is_for_device
        self._max_free_bytes = prefetch_bytes // 4
        self._max_bytes = 2 * prefetch_bytes
        self._sizes: dict[Offer, int] = {}
        """Of all its segments that live, whoever has them."""
        self._free: deque[Segment] = deque(maxlen=_MAX_FREE_SEGMENTS)

    def close(self) -> None:
        self._free = deque(maxlen=0)

    def take(self) -> Segment | None:
        """One for a request, or None if the batch must be streamed.

        Unless it is passed to `collect`, it is never used again.
        """
        with contextlib.suppress(IndexError):
            segment = self._free.pop()
            segment.forks_before_offer = _forks
            return segment
        if len(_live_segments) >= _MAX_SEGMENTS or self._holds_too_much():
            return None
        try:
            # A device widens pixels faster, and so is sent fewer bytes.
            segment = Segment(widens=not self._is_for_device)
        except OSError:
            return None
        weakref.finalize(segment, self._sizes.pop, segment.offer, None).atexit = False
        return segment

    def collect(
        self,
        segment: Segment,
        header: pb.Header,
        streamed: Sequence[np.ndarray],
        allocate: Callable[[int], np.ndarray],
        expect: Callable[[int], None],
    ) -> list[np.ndarray]:
        """All the batch's buffers. `expect` hears of the bytes that are used in place."""
        *buffers, receipt = streamed
        sizes = receipt.view(np.uint64).tolist()
        if any(sizes):
            memory = segment.memory(bytes_needed(sizes))
            self._sizes[segment.offer] = segment.nbytes
            weakref.finalize(memory, self._take_back, segment).atexit = False
            for number, place in enumerate(places(memory, sizes)):
                if len(place) and self._is_for_device:
                    buffers[number] = allocate(len(place))
                    np.copyto(buffers[number], place)
                elif len(place):
                    expect(len(place))
                    buffers[number] = place
        else:
            self._take_back(segment)
        header.buffer_sizes[:] = [len(buffer) for buffer in buffers]
        return buffers

    def _holds_too_much(self) -> bool:
        """A trainer that keeps one tensor of each batch keeps each whole segment, unless it is streamed."""
        sizes = self._sizes.copy()
        return len(sizes) >= _MIN_SEGMENTS and sum(sizes.values()) >= self._max_bytes

    def _take_back(self, segment: Segment) -> None:
        free = self._free
        free_bytes = sum(each.nbytes for each in list(free))
        # One is always kept, however large, or each batch would need fresh pages.
        has_room = not free or segment.nbytes + free_bytes <= self._max_free_bytes
        if has_room and segment.forks_before_offer == _forks:
            free.append(segment)
