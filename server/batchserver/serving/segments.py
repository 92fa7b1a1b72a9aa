"""A worker's side of `batchproto.segments`. Only the workers of a `LocalLoader` have one."""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.decoding import pixels_of
from batchproto.segments import Offer, bytes_needed, map_whole, places

# A smaller buffer is cheap to stream, and a trainer that keeps its labels must not keep their segment.
_SHARED_FROM_BYTES = 128 << 10
_FLOAT32_BYTES = 4


class SegmentWriter:
    """Thread-safe. It keeps segments mapped for as long as the trainer has them."""

    def __init__(self) -> None:
        self._mappings: dict[Offer, mmap.mmap] = {}

    def write(self, offer: Offer, header: pb.Header, buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Put the large buffers into the segment. Returns what is left to stream, with the receipt."""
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
        """None if it cannot be had, as when the trainer has cancelled the request and dropped it."""
        mapping = self._mappings.get(offer)
        if mapping is None or len(mapping) < size:
            try:
                mapping = _map(offer, size)
            except OSError:
                return None
            self._mappings[offer] = mapping
        return np.frombuffer(mapping, np.uint8)


def _map(offer: Offer, size: int) -> mmap.mmap:
    # This holds on to whatever has that number now, without opening it.
    handle = os.open(offer.path, os.O_PATH)
    try:
        path = f"/proc/self/fd/{handle}"
        if not _leads_to(path, offer.name):
            raise FileNotFoundError(offer.name)
        with open(path, "r+b", buffering=0) as file:
            # It only grows, and memory that is short is an error here rather than a signal later.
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
