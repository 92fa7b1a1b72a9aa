"""How a source leaves a large field in storage.

The field's head is read with the rest of the batch. That shows that the file is the one indexed, and often
holds all of a container's header.
"""

from collections.abc import Sequence
from functools import partial

from batchserver.core.ranged import RangedBytes
from batchserver.storage.base import Span, Store

HEAD_BYTES = 32 << 10
WHOLE_UP_TO_BYTES = 2 << 20
"""A smaller field is read whole, since further requests would cost more than the bytes that they spare."""


def read_span_range(store: Store, span: Span, start: int, end: int) -> bytes:
    """`start` and `end` count from the span's start."""
    return store.read([Span(span.name, span.start + start, end - start, span.file_size, span.stamp)])[0]


def left_in_storage(store: Store, span: Span, head: bytes) -> RangedBytes:
    """The bytes of `span`, which begin with `head`."""
    is_remote = store.local_path("") is None
    return RangedBytes(_length(span), head, partial(read_span_range, store, span), is_remote=is_remote)


def read_ranged(store: Store, spans: Sequence[Span]) -> list[RangedBytes]:
    """Like `Store.read`, for spans that state their length or their file's size."""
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
