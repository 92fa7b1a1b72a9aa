"""Large fields, such as videos, that stay in storage and are read by byte range while a pipeline uses them.

`RangedBytes` is such a field. It reads ahead and keeps recent ranges, so that a decoder's many small reads
become a few requests.

A decoder may mistake a failed read for the end of its file or for damage, and then return a wrong result or
report a bad record. Code that runs a decoder must therefore do so inside `ranged_reads`, which raises the
read's own error even if the decoder swallowed it. The ranges that were kept are freed when that block ends.
"""

import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import BinaryIO

from batchserver.core.files import open_ranges

MAX_KEPT_BYTES = 16 << 20
"""How much of one field is kept in memory while its record is processed."""

_SMALLEST_READ = 32 << 10
_LARGEST_FIRST_READ = 1 << 20
_LARGEST_READ = 8 << 20
# The first read after a seek fetches this share of the file, so a short clip takes only a few requests.
_FIRST_READ_SHARE = 1 / 256

Waiting = Callable[[], AbstractContextManager[object]]
"""Returns a context manager that is entered around each read from remote storage."""


@dataclass
class _Block:
    """The state of one `ranged_reads` block."""

    waiting: Waiting = nullcontext
    advanced: Callable[[], object] | None = None
    used: set["RangedBytes"] = field(default_factory=set)
    failure: Exception | None = None


_block: ContextVar[_Block | None] = ContextVar("ranged reads", default=None)


@contextmanager
def ranged_reads(
    waiting: Waiting = nullcontext, advanced: Callable[[], object] | None = None
) -> Iterator[None]:
    """Raise the error of any ranged read that fails in this thread, however the code in the block ends.

    `advanced` is called at each read, so that reading through a long file is not mistaken for a hang.
    """
    block = _Block(waiting, advanced)
    token = _block.set(block)
    try:
        yield
    except Exception:
        if block.failure is None:
            raise
    finally:
        _block.reset(token)
        for used in block.used:
            used.forget()
    if block.failure is not None:
        raise block.failure


def raise_if_a_read_failed() -> None:
    """Raise a failed read's error now. Call this before caching a result inside a `ranged_reads` block."""
    block = _block.get()
    if block and block.failure:
        raise block.failure


class RangedBytes:
    """A field of `size` bytes that is read on demand. It is not thread-safe.

    `head` is the start of the field, which is already in memory. `fetch(start, end)` reads any other range.
    """

    def __init__(
        self, size: int, head: bytes, fetch: Callable[[int, int], bytes], *, is_remote: bool = False
    ) -> None:
        self.size = size
        self.head = head
        self._fetch = fetch
        self._is_remote = is_remote
        self._kept: deque[tuple[int, bytes]] = deque()
        """The fetched pieces with their offsets, newest first."""
        self._run = range(len(head))
        """The range covered by the current run of sequential fetches."""

    @classmethod
    def of(cls, data: bytes) -> "RangedBytes":
        return cls(len(data), data, lambda start, end: data[start:end])

    def open(self) -> BinaryIO:
        if len(self.head) == self.size:
            return io.BytesIO(self.head)
        return open_ranges(self.size, self.read_range)

    def forget(self) -> None:
        self._kept.clear()

    def read_range(self, start: int, end: int) -> bytes:
        pieces = []
        while start < end:
            piece_start, piece = self._kept_piece(start) or self._new_piece(start, end)
            pieces.append(piece[start - piece_start : end - piece_start])
            start += len(pieces[-1])
        return b"".join(pieces)

    def _kept_piece(self, position: int) -> tuple[int, bytes] | None:
        for start, piece in ((0, self.head), *self._kept):
            if start <= position < start + len(piece):
                return start, piece
        return None

    def _new_piece(self, start: int, end: int) -> tuple[int, bytes]:
        """Fetch a piece that begins at `start`, with read-ahead.

        A sequential fetch takes half as much as its run has covered, so at most a third of a run is wasted.
        """
        first_read = min(max(int(self.size * _FIRST_READ_SHARE), _SMALLEST_READ), _LARGEST_FIRST_READ)
        is_sequential = self._run.stop <= start <= self._run.stop + first_read
        run_start = self._run.start if is_sequential else start
        length = max(end - start, first_read, (start - run_start) // 2)
        end = min(start + min(length, _LARGEST_READ), self.size)
        self._run = range(run_start, end)
        self._kept.appendleft((start, self._watched_fetch(start, end)))
        while sum(len(piece) for _, piece in self._kept) > MAX_KEPT_BYTES:
            self._kept.pop()
        return self._kept[0]

    def _watched_fetch(self, start: int, end: int) -> bytes:
        # A decoder may go on reading after a failure, and each attempt could take as long as the first.
        raise_if_a_read_failed()
        block = _block.get() or _Block()
        block.used.add(self)
        if block.advanced:
            block.advanced()
        try:
            with block.waiting() if self._is_remote else nullcontext():
                return self._fetch(start, end)
        except Exception as error:
            block.failure = error
            raise
