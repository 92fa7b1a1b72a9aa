"""Keeps Python's garbage collector from slowing the start of a process."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS_PER_COLLECTION = 20_000


@contextlib.contextmanager
def long_lived_objects() -> Iterator[None]:
    """Collect garbage rarely in this block, and exclude all that exists at its end from later collections.

    Imports create hundreds of thousands of objects that live until the process ends. By default, the
    collector would traverse them many times. Use this only in a process that is our own, not a trainer.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
        gc.freeze()
    finally:
        gc.set_threshold(*thresholds)
