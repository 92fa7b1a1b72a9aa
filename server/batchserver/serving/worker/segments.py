"""Writes batches into the trainer's shared memory. Only the workers of a `LocalLoader` do this.

`batchproto.segments` defines the exchange.
"""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.decoding import pixels_of
from batchproto.segments import Offer, bytes_needed, map_whole, places

# Smaller buffers are streamed. That is cheap, and a trainer that keeps its labels then keeps no segment
# alive.
_SHARED_FROM_BYTES = 128 << 10
_FLOAT32_BYTES = 4


class SegmentWriter:
    """Thread-safe. It keeps segments mapped for as long as the trainer has them."""

    def __init__(self) -> None:
        self._mappings: dict[Offer, mmap.mmap] = {}

    def write(self, offer: Offer, header: pb.Header, buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Write the large buffers into the segment.

        Returns the buffers to stream: the others, and a last one that lists the size of each in the segment.
        """
        to_widen = {}
        if offer.widens:
            to_widen = {spec.buffer: spec for spec in _arrays(header.batch) if _are_float32_pixels(spec)}
        sizes = []
        for number, buffer in enumerate(buffers):
            size = buffer.nbytes * _FLOAT32_BYTES if number in to_widen else buffer.nbytes
            sizes.append(size if size >= _SHARED_FROM_BYTES else 0)
        self.forget_dropped()
        memory = self._memory(offer, bytes_needed(sizes)) if any(sizes) else None
        streamed = list(buffers)
        if memory is None:
            return [*streamed, np.zeros(len(sizes), np.uint64).view(np.uint8)]
        for number, place in enumerate(places(memory, sizes)):
            if not len(place):
                continue
            if spec := to_widen.get(number):
                pixels_of(spec, buffers[number]).widen(place.view(np.float32).reshape(tuple(spec.shape)))
                spec.ClearField("pixels")
            else:
                np.copyto(place, buffers[number])
            streamed[number] = np.empty(0, np.uint8)
        return [*streamed, np.array(sizes, np.uint64).view(np.uint8)]

    def forget_dropped(self) -> None:
        """Unmap the segments that the trainer no longer has, which frees their memory."""
        for offer in list(self._mappings):
            if not _leads_to(offer.path, offer.name):
                self._mappings.pop(offer, None)

    def _memory(self, offer: Offer, size: int) -> np.ndarray | None:
        """Map the segment, or return None if that fails, as when the trainer has already dropped it."""
        mapping = self._mappings.get(offer)
        if mapping is None or len(mapping) < size:
            try:
                mapping = _map(offer, size)
            except OSError:
                return None
            self._mappings[offer] = mapping
        return np.frombuffer(mapping, np.uint8)


def _map(offer: Offer, size: int) -> mmap.mmap:
    # The trainer may have reused the descriptor. O_PATH pins its file without opening it, so it can be
    # checked.
    handle = os.open(offer.path, os.O_PATH)
    try:
        path = f"/proc/self/fd/{handle}"
        if not _leads_to(path, offer.name):
            raise FileNotFoundError(offer.name)
        with open(path, "r+b", buffering=0) as file:
            # Unlike truncation, this never shrinks the file, and a lack of memory raises here, not SIGBUS
            # later.
            os.posix_fallocate(file.fileno(), 0, size)
            return map_whole(file.fileno())
    finally:
        os.close(handle)


def _leads_to(path: str, name: str) -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(path).startswith(f"/memfd:{name} ")
    return False


def _are_float32_pixels(spec: pb.Array) -> bool:
    return spec.HasField("pixels") and spec.dtype == "float32"


def _arrays(value: pb.Value) -> Iterator[pb.Array]:
    kind = value.WhichOneof("kind")
    content = getattr(value, kind) if kind else None
    if isinstance(content, pb.Array):
        yield content
    elif isinstance(content, pb.Items):
        for item in content.values:
            yield from _arrays(item)
