"""Keeps Python's garbage collector from slowing the start of a process."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS_PER_COLLECTION = 50_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage rarely in this block, which makes many objects that are not garbage.

    Imports create hundreds of thousands of them. By default, the collector would traverse them many times.
    """
    thresholds = gc.get_threshold()
    # Another block may be running, in any thread, or the program may have turned collection off.
    if not 0 < thresholds[0] < _ALLOCATIONS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def long_lived_objects() -> Iterator[None]:
    """Like `rare_collections`, and all that exists at the block's end is excluded from later collections.

    Use this only in a process that is our own, not a trainer.
    """
    with rare_collections():
        yield
        gc.freeze()
