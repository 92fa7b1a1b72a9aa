"""How every store tells that a file is not the one that was indexed, and how it says so.

A read fails with `SourceChanged` in these cases, so that no batch mixes two versions of the data:

- The file is missing, or its size is not the `file_size` of its span.
- The span has a stamp, and the file has another. This is how shards and columnar files are read.
- The index has no stamp for the file, and the file was written after the time given to `unchanged_since`.
  This is how the files of single records are read.

A range of a file whose size is not stated is exempt from the last rule. Zips and `jsonl` files are read that
way, because they may grow and the index has a checksum of each member or line.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from batchserver.core.errors import SourceChanged
from batchserver.storage.base import Span

_FIX = "restore it, or index the source again (`batchserver index`) and restart the server"

_since_ns: ContextVar[int | None] = ContextVar("unchanged since", default=None)


@contextmanager
def unchanged_since(time_ns: int | None) -> Iterator[None]:
    """Inside the block, this thread cannot read a file that was written after `time_ns`."""
    token = _since_ns.set(time_ns)
    try:
        yield
    finally:
        _since_ns.reset(token)


def latest_write_allowed() -> int | None:
    """The time of the enclosing `unchanged_since`. A store passes it on to its own threads."""
    return _since_ns.get()


def require_unchanged(url: str, span: Span, stamp: str, written_ns: int, since_ns: int | None) -> None:
    """`stamp` and `written_ns` are those of the file that is being read."""
    if span.stamp is not None:
        if span.stamp != stamp:
            raise rewritten_file(url)
    elif since_ns is not None and written_ns > since_ns and (span.length is None or span.file_size):
        raise rewritten_file(url)


def changed_file(url: str, what: str) -> SourceChanged:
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
