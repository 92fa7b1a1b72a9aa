"""One pass over a loader.

A `next()` either returns a batch and moves the cursor past it, or raises and leaves the cursor at that
batch. This holds for a KeyboardInterrupt at any line, after which the same pass or a new one goes on.
"""

import time
from typing import TYPE_CHECKING, Any

from batchclient.guards import refuse_second_sharding

if TYPE_CHECKING:
    from batchclient.loader import Loader


class Pass:
    """It reads the cursor at its first `next()`, and ends when anything else takes the cursor over."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader
        self._token = object()
        self._has_started = False
        self._handed_over_at: float | None = None

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        loader = self._loader
        loader._refuse_other_process()
        if not self._has_started:
            self._start()
        cursor = loader._cursor
        if not cursor or not cursor.is_running(self._token):
            raise StopIteration
        if loader._options.endless and not cursor.has_batch:
            cursor = cursor.start_pass(self._token)
            loader._cursor = cursor
        if not cursor.has_batch:
            loader._cursor = cursor.exhausted()
            raise StopIteration

        batch, info = loader._take_batch(cursor, self._seconds_since_last_batch())
        moved = cursor.handed_over()
        self._handed_over_at = time.monotonic()
        last_batch = loader.last_batch
        try:
            loader.last_batch = info
            loader._cursor = moved
            return batch
        except BaseException:
            # Interrupted on the way out: the trainer has not got the batch.
            loader._cursor = cursor
            loader.last_batch = last_batch
            raise

    def _start(self) -> None:
        cursor = self._loader._ready_cursor()
        if cursor.layout.world_size > 1:
            refuse_second_sharding()
        # It runs already if an earlier call was interrupted just before the last line.
        if not cursor.is_running(self._token):
            self._loader._cursor = cursor.start_pass(self._token)
        self._has_started = True

    def _seconds_since_last_batch(self) -> float | None:
        if self._handed_over_at is None:
            return None
        return time.monotonic() - self._handed_over_at
