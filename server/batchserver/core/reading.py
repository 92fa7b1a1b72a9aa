"""How storage says which file a thread is waiting for, so that a read that hangs can be named."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
