"""Runs a function that waits for storage on many items at once."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import ParamSpec, TypeVar

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# The process is waiting for storage if it uses the CPU for less than this share of a period this long.
_WATCHED_SECONDS = 0.05
_LEAST_BUSY_SHARE = 0.7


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


def in_turns(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` so that threads call it one at a time while it keeps the CPU busy.

    It is for work that makes many small system calls. If the storage answers those from memory, threads only
    pass the GIL back and forth, which doubles the time. Once the process has been idle during a call, the
    storage counts as slow, and all further calls run in parallel.
    """
    lock = threading.Lock()
    has_waited = threading.Event()

    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        while not has_waited.is_set():
            started, cpu_before = time.monotonic(), time.process_time()
            if lock.acquire(timeout=_WATCHED_SECONDS):
                try:
                    return function(*arguments, **keywords)
                finally:
                    lock.release()
            if time.process_time() - cpu_before < _LEAST_BUSY_SHARE * (time.monotonic() - started):
                has_waited.set()
        return function(*arguments, **keywords)

    return call
