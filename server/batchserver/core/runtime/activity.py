"""A counter that long-running work, such as a scan, increases, so that slow work can be told from a hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# On a busy machine, even an import can run for several seconds without any activity.
LEAST_START_PATIENCE_SECONDS = 10

_count = 0


def note_activity() -> None:
    """Record that work has advanced. This is cheap enough to call for every record."""
    global _count
    # Racing threads may lose an increment. That is harmless, because readers only look for a change.
    _count += 1


def activity() -> int:
    """Return a number that changes whenever work in this process has advanced."""
    return _count


_listener: ContextVar[Callable[[str], object] | None] = ContextVar("reading", default=None)


def note_reading(name: str) -> None:
    """This thread is about to read the file `name` of a source."""
    if listener := _listener.get():
        listener(name)


@contextmanager
def watching_reads(listener: Callable[[str], object]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
