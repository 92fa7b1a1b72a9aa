"""The trainer's side of `batchproto.segments`: creates shared memory segments, and decides when to reuse
them.

Tensors use a segment's memory in place, so no worker may write to it while they exist. A segment is therefore
reused only if its request was answered, all its tensors have been freed, and the trainer has not forked in
the meantime. Any other segment is dropped, because a worker may still be writing a cancelled batch, or a
forked child may hold the tensors. The operating system frees a segment when the last process that has it open
ends or closes it.

A segment returns to the pool from a finaliser, which may run in any thread at any time, so nothing here takes
a lock.
"""

import contextlib
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.memfd import memfd_create
from batchproto.segments import Offer, bytes_needed, map_whole, places

# Each segment takes two file descriptors. Beyond this many, as when the trainer keeps its batches, batches
# are streamed.
_MAX_SEGMENTS = 96
_MAX_FREE_SEGMENTS = 8
# This many are allowed whatever their size: the current batch, the previous one, and two in flight.
_MIN_SEGMENTS = 4

_forks = 0
_live_segments: "weakref.WeakSet[Segment]" = weakref.WeakSet()


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class Segment:
    """One anonymous file in memory. The worker that writes a batch into it sets its size."""

    def __init__(self, widens: bool) -> None:
        name = f"batchserver-{os.urandom(8).hex()}"
        self._fd = memfd_create(name)
        weakref.finalize(self, os.close, self._fd).atexit = False
        self.offer = Offer(f"{os.path.realpath('/proc/self')}/fd/{self._fd}", name, widens)
        self.forks_before_offer = _forks
        self._mapping: mmap.mmap | None = None
        _live_segments.add(self)

    @property
    def nbytes(self) -> int:
        return len(self._mapping) if self._mapping else 0

    def memory(self, size: int) -> np.ndarray:
        """Return a new array over the first `size` bytes. Every view of the array keeps it alive."""
        if self._mapping is None or len(self._mapping) < size:
            self._mapping = map_whole(self._fd)
        return np.frombuffer(self._mapping, np.uint8, size)


class SegmentPool:
    def __init__(self, is_for_device: bool, prefetch_bytes: int) -> None:
        """If `is_for_device`, batches are copied out of their segments into the assembler's memory."""
        self._is_for_device = is_for_device
        self._max_free_bytes = prefetch_bytes // 4
        self._max_bytes = 2 * prefetch_bytes
        self._sizes: dict[Offer, int] = {}
        """The size of each of this pool's segments that still exists, whether free or in use."""
        self._free: deque[Segment] = deque(maxlen=_MAX_FREE_SEGMENTS)

    def close(self) -> None:
        self._free = deque(maxlen=0)

    def take(self) -> Segment | None:
        """Return a segment to offer with a request, or None if the batch must be streamed.

        The segment is reused only if it is later passed to `collect`.
        """
        with contextlib.suppress(IndexError):
            segment = self._free.pop()
            segment.forks_before_offer = _forks
            return segment
        if len(_live_segments) >= _MAX_SEGMENTS or self._holds_too_much():
            return None
        try:
            # A device converts pixels to floats faster than the worker would, and fewer bytes are copied to
            # it.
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
        """Return all buffers of a batch, both streamed and in the segment.

        `expect` is called with the size of each buffer that is used in place, so that the caller can count
        its memory.
        """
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
        """A trainer that keeps one tensor of each batch would keep every segment, so cap their total."""
        sizes = self._sizes.copy()
        return len(sizes) >= _MIN_SEGMENTS and sum(sizes.values()) >= self._max_bytes

    def _take_back(self, segment: Segment) -> None:
        free = self._free
        free_bytes = sum(each.nbytes for each in list(free))
        # Always keep one segment, however large. Otherwise every batch would need fresh pages.
        has_room = not free or segment.nbytes + free_bytes <= self._max_free_bytes
        if has_room and segment.forks_before_offer == _forks:
            free.append(segment)
