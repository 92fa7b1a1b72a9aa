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
import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from batchclient.tensors.mappings import SharedMapping
from batchproto import batch_pb2 as pb
from batchproto.memfd import memfd_create
from batchproto.segments import Offer, bytes_needed, places

# Each segment takes a file descriptor. Beyond this many, as when the trainer keeps its batches, batches are
# copied.
_MAX_SEGMENTS = 96
_MAX_FREE_SEGMENTS = 16
# This many are allowed whatever their size: the current batch, the previous one, and two in flight.
_MIN_SEGMENTS = 4

_live_segments: "weakref.WeakSet[Segment]" = weakref.WeakSet()


class Segment:
    """One anonymous file in memory. The process that writes a batch into it sets its size."""

    def __init__(self, widens: bool = False) -> None:
        name = f"batchserver-{os.urandom(8).hex()}"
        self.fd = memfd_create(name)
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.offer = Offer(f"{os.path.realpath('/proc/self')}/fd/{self.fd}", name, widens)
        self.mapping: SharedMapping | None = None
        """The trainer's mapping of a segment that it has created."""
        _live_segments.add(self)

    @property
    def nbytes(self) -> int:
        return self.mapping.size if self.mapping else 0


def holds_too_much(sizes: Collection[int], prefetch_bytes: int) -> bool:
    """Return whether a loader whose segments have these sizes must copy further batches instead.

    A trainer that keeps one tensor of each batch would otherwise keep every segment.
    """
    if len(sizes) < _MIN_SEGMENTS:
        return False
    return len(sizes) >= _MAX_SEGMENTS or sum(sizes) >= 2 * prefetch_bytes


class SegmentPool:
    def __init__(self, is_for_device: bool, prefetch_bytes: int) -> None:
        """If `is_for_device`, workers leave pixels as bytes."""
        self._is_for_device = is_for_device
        self._max_free_bytes = prefetch_bytes // 4
        self._prefetch_bytes = prefetch_bytes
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
            return self._free.pop()
        sizes = self._sizes.copy().values()
        if len(_live_segments) >= _MAX_SEGMENTS or holds_too_much(sizes, self._prefetch_bytes):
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
        expect: Callable[[int], None],
    ) -> tuple[list[np.ndarray], SharedMapping | None]:
        """Return all buffers of a batch, both streamed and in the segment, and the segment's mapping.

        `expect` is called with the size of the buffers in the segment, so that the caller can count them.
        """
        *buffers, receipt = streamed
        sizes = receipt.view(np.uint64).tolist()
        mapping = None
        if needed := bytes_needed(sizes):
            if segment.mapping is None or segment.mapping.size < needed:
                segment.mapping = SharedMapping(segment.fd)
            mapping = segment.mapping
            self._sizes[segment.offer] = mapping.size
            memory = mapping.lend(partial(self._take_back, segment))
            expect(sum(sizes))
            for number, place in enumerate(places(memory, sizes)):
                if len(place):
                    buffers[number] = place
        else:
            self._take_back(segment, is_reusable=True)
        header.buffer_sizes[:] = [len(buffer) for buffer in buffers]
        return buffers, mapping

    def _take_back(self, segment: Segment, is_reusable: bool) -> None:
        free = self._free
        free_bytes = sum(each.nbytes for each in list(free))
        # Always keep one segment, however large. Otherwise every batch would need fresh pages.
        has_room = not free or segment.nbytes + free_bytes <= self._max_free_bytes
        if has_room and is_reusable:
            free.append(segment)
