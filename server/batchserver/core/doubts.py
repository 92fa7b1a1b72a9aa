"""The one way in which sources, decoders and pipelines report doubtful data.

They call `note_doubt` wherever they notice something. Whoever runs them collects: the index around a scan,
and a dataset around each record. A doubt never changes what is served.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from batchproto.doubts import Doubt, Doubts

_collector: ContextVar[tuple[Doubts, str] | None] = ContextVar("doubts", default=None)


def note_doubt(what: str, fix: str, name: str | None = None) -> None:
    """Count one culprit. Without `name`, it is the record that is being worked on."""
    if collector := _collector.get():
        doubts, record = collector
        culprit = name or record
        doubts.add(Doubt(what, fix, names=(culprit,) if culprit else ()))


@contextmanager
def collecting(doubts: Doubts, record: str = "") -> Iterator[None]:
    """What this thread notes inside the block goes into `doubts`."""
    token = _collector.set((doubts, record))
    try:
        yield
    finally:
        _collector.reset(token)
