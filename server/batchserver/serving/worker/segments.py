"""Writes batches into the trainer's shared memory. Only the workers of a `LocalLoader` do this.

`batchproto.segments` defines the exchange.
"""

import mmap
import os
from collections.abc import Sequence

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.decoding import pixels_of
from batchproto.segments import (
    SHARED_FROM_BYTES,
    Offer,
    arrays_in,
    bytes_needed,
    leads_to,
    open_segment,
    places,
)
from batchserver.core.outgoing import address_of

_FLOAT32_BYTES = 4


class SegmentWriter:
    """Thread-safe. It keeps segments mapped for as long as the trainer has them."""

    def __init__(self) -> None:
        self._mappings: dict[Offer, mmap.mmap] = {}

    def write(
        self, offer: Offer, header: pb.Header, buffers: Sequence[np.ndarray], lent: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """Write the large buffers into the segment, unless they are in their places already.

        `lent` has the parts of the segment that the buffers may lie in.
        Returns the buffers to stream: the others, and a last one that lists the size of each in the segment.
        """
        to_widen = {}
        if offer.widens:
            to_widen = {spec.buffer: spec for spec in arrays_in(header.batch) if _are_float32_pixels(spec)}
        sizes = []
        for number, buffer in enumerate(buffers):
            size = buffer.nbytes * _FLOAT32_BYTES if number in to_widen else buffer.nbytes
            sizes.append(size if size >= SHARED_FROM_BYTES else 0)
        memory = None
        if any(sizes):
            self.forget_dropped()
            memory = self.memory(offer, bytes_needed(sizes), may_enlarge=True)
        streamed = list(buffers)
        if memory is None:
            return [*streamed, np.zeros(len(sizes), np.uint64).view(np.uint8)]
        to_write = {}
        for number, (buffer, place) in enumerate(zip(buffers, places(memory, sizes), strict=True)):
            if len(place) != len(buffer) or address_of(place) != address_of(buffer):
                # A buffer that lies elsewhere in the segment is copied out before anything can overwrite it.
                is_misplaced = any(np.may_share_memory(buffer, each) for each in lent)
                streamed[number] = buffer.copy() if is_misplaced else buffer
                if len(place):
                    to_write[number] = (streamed[number], place)
            if len(place):
                streamed[number] = np.empty(0, np.uint8)
        for number, (buffer, place) in to_write.items():
            if spec := to_widen.get(number):
                # Imported late, so that a worker without images does not load the kernel compiler.
                from batchserver.serving.worker.widening import widen

                widen(pixels_of(spec, buffer), place.view(np.float32))
                spec.ClearField("pixels")
            else:
                np.copyto(place, buffer)
        return [*streamed, np.array(sizes, np.uint64).view(np.uint8)]

    def forget_dropped(self) -> None:
        """Unmap the segments that the trainer no longer has, which frees their memory."""
        for offer in list(self._mappings):
            if not leads_to(offer.path, offer.name):
                self._mappings.pop(offer, None)

    def memory(self, offer: Offer, size: int, may_enlarge: bool) -> np.ndarray | None:
        """Map the segment. Returns None if it stays too small, or if the trainer has already dropped it."""
        mapping = self._mappings.get(offer)
        if mapping is None or len(mapping) < size:
            try:
                mapping = _map(offer, size, may_enlarge)
            except OSError:
                return None
            self._mappings[offer] = mapping
        return np.frombuffer(mapping, np.uint8)


class OfferedSegment:
    """The segment that one request offers. The batch's large arrays can be built in it."""

    def __init__(self, writer: SegmentWriter, offer: Offer) -> None:
        self._writer = writer
        self._offer = offer
        self._lent: list[np.ndarray] = []

    def allocate(self, size: int, is_pixels: bool) -> np.ndarray | None:
        """Return the place of the next large buffer. This is an `Allocator` for `outgoing_array`.

        It never enlarges the segment, so the first batch in each segment is copied there.
        """
        if size < SHARED_FROM_BYTES or (is_pixels and self._offer.widens):
            return None
        sizes = [*map(len, self._lent), size]
        memory = self._writer.memory(self._offer, bytes_needed(sizes), may_enlarge=False)
        if memory is None:
            return None
        self._lent.append(places(memory, sizes)[-1])
        return self._lent[-1]

    def write(self, header: pb.Header, buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._writer.write(self._offer, header, buffers, self._lent)


def _map(offer: Offer, size: int, may_enlarge: bool) -> mmap.mmap:
    with open_segment(offer) as fd:
        if not may_enlarge and os.fstat(fd).st_size < size:
            raise OSError("the segment is too small")
        # Unlike truncation, this never shrinks the file, and a lack of memory raises here, not SIGBUS later.
        os.posix_fallocate(fd, 0, size)
        return mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)


def _are_float32_pixels(spec: pb.Array) -> bool:
    return spec.HasField("pixels") and spec.dtype == "float32"
