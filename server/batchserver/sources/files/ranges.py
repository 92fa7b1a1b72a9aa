"""Leaves large fields, such as videos, in storage for the pipeline to read by range.

The *head* of such a field is read with the rest of the batch. That read verifies that the file is the one
that was indexed, and often covers the whole header of a video container.
"""

from collections.abc import Sequence
from functools import partial

from batchserver.core.ranged import RangedBytes
from batchserver.storage.base import Span, Store

HEAD_BYTES = 32 << 10
WHOLE_UP_TO_BYTES = 2 << 20
"""A field up to this size is read whole, because more requests would cost more than they save."""


def read_span_range(store: Store, span: Span, start: int, end: int) -> bytes:
    """Read a range of a span. `start` and `end` are relative to the start of the span."""
    return store.read([Span(span.name, span.start + start, end - start, span.file_size, span.stamp)])[0]


def left_in_storage(store: Store, span: Span, head: bytes) -> RangedBytes:
    """Return the content of `span` as a `RangedBytes`, given its first bytes in `head`."""
    is_remote = store.local_path("") is None
    return RangedBytes(_length(span), head, partial(read_span_range, store, span), is_remote=is_remote)


def read_ranged(store: Store, spans: Sequence[Span]) -> list[RangedBytes]:
    """Like `Store.read`, but read only the heads of large spans. Each needs a `length` or a `file_size`."""
    heads = store.read([_head_of(span) for span in spans])
    return [left_in_storage(store, span, head) for span, head in zip(spans, heads, strict=True)]


def _head_of(span: Span) -> Span:
    if _length(span) <= WHOLE_UP_TO_BYTES:
        return span
    return Span(span.name, span.start, HEAD_BYTES, span.file_size, span.stamp)


def _length(span: Span) -> int:
    if span.length is not None:
        return span.length
    assert span.file_size is not None
    return span.file_size - span.start
