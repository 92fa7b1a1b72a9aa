"""Passes a batch's buffers to a trainer through shared memory.

A segment is an anonymous file that holds one batch's buffers in a row. One process creates it, and the other
opens it through /proc. The writer is the child process of a `RemoteLoader`, or a worker of a `LocalLoader`.

For a worker, the trainer creates the segment, and offers it in the request's metadata. The worker answers
with the usual stream of chunks, in which each buffer that it has written to the segment is empty. It appends
one extra buffer, the receipt. The receipt has a uint64 for each other buffer: its size in the segment, or 0
if it was streamed.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchproto import batch_pb2 as pb

KEY = "batchserver-segment"
SHARED_FROM_BYTES = 128 << 10
"""The trainer gets a copy of any smaller buffer, so that it can keep its labels without their segment."""
_ALIGNMENT = 64


class Offer(NamedTuple):
    """Tells another process how to open a segment."""

    path: str
    """The path of its creator's descriptor under /proc.

    It may refer to another file by the time it is opened.
    """
    name: str
    """The segment's random name, by which the other process checks that it has opened the right file."""
    widens: bool
    """Whether the worker should convert `Pixels` to float32 as it writes them."""

    def to_text(self) -> str:
        return f"{self.path} {self.name} {self.widens:d}"

    @classmethod
    def from_text(cls, text: str) -> "Offer":
        path, name, widens = text.split()
        return cls(path, name, widens == "1")


@contextlib.contextmanager
def open_segment(offer: Offer) -> Iterator[int]:
    """Yield a descriptor of another process's segment. Raises FileNotFoundError if it has been dropped."""
    # Its creator may have reused the descriptor. O_PATH pins the file without opening it, so it can be
    # checked.
    handle = os.open(offer.path, os.O_PATH)
    try:
        path = f"/proc/self/fd/{handle}"
        if not leads_to(path, offer.name):
            raise FileNotFoundError(offer.name)
        with open(path, "r+b", buffering=0) as file:
            yield file.fileno()
    finally:
        os.close(handle)


def leads_to(path: str, name: str) -> bool:
    """Return whether a descriptor's path under /proc refers to the segment of this name."""
    with contextlib.suppress(OSError):
        return os.readlink(path).startswith(f"/memfd:{name} ")
    return False


def arrays_in(value: pb.Value) -> Iterator[pb.Array]:
    kind = value.WhichOneof("kind")
    content = getattr(value, kind) if kind else None
    if isinstance(content, pb.Array):
        yield content
    elif isinstance(content, pb.Items):
        for item in content.values:
            yield from arrays_in(item)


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


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
