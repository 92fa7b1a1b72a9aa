"""Detects that a file differs from the one that was indexed, and builds the errors that report it.

A read fails with `SourceChanged` in these cases, so that no batch mixes two versions of the data:

- The file is missing, is too short for the span, or does not have the span's `file_size`.
- The span has a stamp, and the file has a different one. Shards and columnar files are read this way.
- The span has no stamp, and the file was written after the time given to `unchanged_since`. Files that hold a
  single record are read this way.

The last rule does not apply to a span that has a `length` but no `file_size`. Zips and `jsonl` files are read
with such spans, because they are allowed to grow and the index has a checksum of each member or line.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from batchserver.core.errors import SourceChanged
from batchserver.storage.base import Span

_FIX = "restore it, or index the source again (`batchserver index --force`) and restart the server"

_since_ns: ContextVar[int | None] = ContextVar("unchanged since", default=None)


@contextmanager
def unchanged_since(time_ns: int | None) -> Iterator[None]:
    """Make this thread's reads fail, inside the block, for files that were written after `time_ns`."""
    token = _since_ns.set(time_ns)
    try:
        yield
    finally:
        _since_ns.reset(token)


def latest_write_allowed() -> int | None:
    """Return the time given to the enclosing `unchanged_since`. A store must pass it to its own threads."""
    return _since_ns.get()


def require_size(url: str, span: Span, size: int) -> None:
    """Raise `SourceChanged` unless a file of `size` bytes contains the span and has its `file_size`."""
    if span.file_size not in (None, size):
        raise resized_file(url, size, span.file_size)
    if not 0 <= (span.length or 0) <= size - span.start:
        raise resized_file(url, size, None)


def require_unchanged(url: str, span: Span, stamp: str, written_ns: int, since_ns: int | None) -> None:
    """Raise `SourceChanged` if a file with this stamp and write time is not the version to be read."""
    if span.stamp is not None:
        if span.stamp != stamp:
            raise rewritten_file(url)
    elif since_ns is not None and written_ns > since_ns and (span.length is None or span.file_size):
        raise rewritten_file(url)


def changed_file(url: str, what: str) -> SourceChanged:
    """Return the error for a changed file. `what` continues the sentence that starts with the URL."""
    return SourceChanged(f"{url} {what}; {_FIX}")


def missing_file(url: str) -> SourceChanged:
    return changed_file(url, "is missing")


def resized_file(url: str, size: int, expected: int | None) -> SourceChanged:
    before = "fewer than" if expected is None else f"not the {expected} that it had"
    return changed_file(url, f"has {size} bytes, {before} when it was indexed")


def rewritten_file(url: str) -> SourceChanged:
    return SourceChanged(
        f"{url} has changed since the server started: it has another modification time or ETag; "
        "restart the server, or create the LocalLoader again, to read the file as it is now"
    )
