"""Fields that stay in storage, and are read by range while a pipeline works on them.

A decoder may take a failed read for the end of its file, or for damage, and then give a wrong result or call
the record bad. So whoever runs one does it inside `ranged_reads`, which raises the failure whatever became
of it. What has been read is kept until that block ends, so a second look at a header costs no request.
"""

import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import BinaryIO

from batchserver.core.files import SeekableReader

MAX_KEPT_BYTES = 16 << 20
"""Of one field, while its record is worked on."""

_SMALLEST_READ = 32 << 10
_LARGEST_FIRST_READ = 1 << 20
_LARGEST_READ = 8 << 20
# After a seek, this share of the file is read. A few seconds of a long video then take a few requests.
_FIRST_READ_SHARE = 1 / 256

Waiting = Callable[[], AbstractContextManager[object]]
"""Entered around each read that crosses a network."""


@dataclass
class _Block:
    waiting: Waiting = nullcontext
    advanced: Callable[[], object] | None = None
    used: set["RangedBytes"] = field(default_factory=set)
    failure: Exception | None = None


_block: ContextVar[_Block | None] = ContextVar("ranged reads", default=None)


@contextmanager
def ranged_reads(
    waiting: Waiting = nullcontext, advanced: Callable[[], object] | None = None
) -> Iterator[None]:
    """If a ranged read of this thread fails inside, the block ends with that failure.

    `advanced` is called at each read, so that a pass over a long file can be told from a hang.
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
    """For a result that would outlive the block, as in a cache."""
    block = _block.get()
    if block and block.failure:
        raise block.failure


class RangedBytes:
    """`size` bytes, of which `head` are at hand and `fetch(start, end)` gives others. For one thread."""

    def __init__(
        self, size: int, head: bytes, fetch: Callable[[int, int], bytes], *, is_remote: bool = False
    ) -> None:
        self.size = size
        self.head = head
        self._fetch = fetch
        self._is_remote = is_remote
        self._kept: deque[tuple[int, bytes]] = deque()
        """Pieces with their starts, the latest first."""
        self._run = range(len(head))
        """The latest stretch that was fetched from front to back."""

    @classmethod
    def of(cls, data: bytes) -> "RangedBytes":
        return cls(len(data), data, lambda start, end: data[start:end])

    def open(self) -> BinaryIO:
        if len(self.head) == self.size:
            return io.BytesIO(self.head)
        return io.BufferedReader(_File(self))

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
        """Reads grow by half while they follow one another, so at most a third of a long run is wasted."""
        first_read = min(max(int(self.size * _FIRST_READ_SHARE), _SMALLEST_READ), _LARGEST_FIRST_READ)
        goes_on = self._run.stop <= start <= self._run.stop + first_read
        run_start = self._run.start if goes_on else start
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


class _File(SeekableReader):
    def __init__(self, content: RangedBytes) -> None:
        super().__init__(content.size)
        self._content = content

    def read_range(self, start: int, end: int) -> bytes:
        return self._content.read_range(start, end)
