"""Runs a function that waits for storage on many items at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Iterable[T], threads: int = 32) -> Iterator[R]:
    """Like `map`, but runs up to `threads` calls at once. Results keep the order of `items`.

    Unlike `Executor.map`, it takes only a few items ahead of the consumer, so `items` may be very long.
    Each call sees the caller's context variables, such as the collector of data warnings. If a call raises
    or the consumer stops early, the calls that have not started are cancelled.
    """
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) == 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
