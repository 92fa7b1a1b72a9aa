"""Shared memory for a batch's large buffers, between a trainer and the workers that it has started.

A segment is an anonymous file of the trainer's. A request names one in its metadata, and the worker opens it
through /proc. The answer is the usual stream, in which each buffer that lies in the segment is empty. One
more buffer follows, the receipt: for each of the others, its bytes in the segment as a uint64, or 0.
"""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

KEY = "batchserver-segment"
_ALIGNMENT = 64


class Offer(NamedTuple):
    """What a request says of its segment."""

    path: str
    """A descriptor under /proc. Its number may stand for another file by the time that it is opened."""
    name: str
    """The segment's own, which is random."""
    widens: bool
    """Whether the worker should write `Pixels` as the float32 that they stand for."""

    def to_text(self) -> str:
        return f"{self.path} {self.name} {self.widens:d}"

    @classmethod
    def from_text(cls, text: str) -> "Offer":
        path, name, widens = text.split()
        return cls(path, name, widens == "1")


def bytes_needed(sizes: Sequence[int]) -> int:
    return sum(map(_padded, sizes))


def places(memory: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Where buffers of these sizes lie in a segment's memory."""
    found = []
    start = 0
    for size in sizes:
        found.append(memory[start : start + size])
        start += _padded(size)
    return found


def map_whole(fd: int) -> mmap.mmap:
    # Setting up all pages at once is far cheaper than a fault for each.
    return mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
