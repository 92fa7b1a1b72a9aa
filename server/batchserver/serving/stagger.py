"""Reads begin one after another, and overlap only if they are slow.

Reads from the page cache are work for the CPU. Dozens at once fight for the interpreter's lock, which costs
CPU and makes each look slow. A client then takes the storage for slow, and sends still more requests.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# A longer read is probably waiting for storage. A quick one may wait 5 ms for the interpreter's lock alone.
_HEAD_START_SECONDS = 0.01


class Stagger:
    """Thread-safe."""

    def __init__(self, head_start: float = _HEAD_START_SECONDS) -> None:
        self._head_start = head_start
        self._line = threading.Lock()
        self._last_has_ended = threading.Event()
        self._head_start_ends_at = 0.0

    @contextmanager
    def read(self) -> Iterator[None]:
        """Enters once the read before it has ended or has had its head start."""
        has_ended = threading.Event()
        with self._line:
            self._last_has_ended.wait(self._head_start_ends_at - time.monotonic())
            self._last_has_ended = has_ended
            self._head_start_ends_at = time.monotonic() + self._head_start
        try:
            yield
        finally:
            has_ended.set()
