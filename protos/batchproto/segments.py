"""The protocol for passing a batch's large buffers through shared memory, from private workers to a trainer.

A segment is an anonymous file that the trainer has created. A request offers one in its metadata, and the
worker opens it through /proc. The worker answers with the usual stream of chunks, in which each buffer that
it has written to the segment is empty. It appends one extra buffer, the receipt. The receipt has a uint64 for
each other buffer: its size in the segment, or 0 if it was streamed.
"""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

KEY = "batchserver-segment"
_ALIGNMENT = 64


class Offer(NamedTuple):
    """The metadata with which a request offers a segment."""

    path: str
    """The path of the trainer's descriptor under /proc.

    It may refer to another file by the time it is opened.
    """
    name: str
    """The segment's random name, by which the worker checks that it has opened the right file."""
    widens: bool
    """Whether the worker should convert `Pixels` to float32 as it writes them."""

    def to_text(self) -> str:
        return f"{self.path} {self.name} {self.widens:d}"

    @classmethod
    def from_text(cls, text: str) -> "Offer":
        path, name, widens = text.split()
        return cls(path, name, widens == "1")


def bytes_needed(sizes: Sequence[int]) -> int:
    return sum(map(_padded, sizes))


def places(memory: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Return the aligned slices of a segment's memory that hold buffers of these sizes."""
    found = []
    start = 0
    for size in sizes:
        found.append(memory[start : start + size])
        start += _padded(size)
    return found


def map_whole(fd: int) -> mmap.mmap:
    # Mapping all pages at once is much cheaper than a page fault for each.
    return mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
