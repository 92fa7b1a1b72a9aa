"""One pass over a loader.

A `next()` either returns a batch and moves the cursor past it, or raises and leaves the cursor at that
batch. This holds for a KeyboardInterrupt at any line, after which the same pass or a new one goes on.

Some frameworks hold each batch until they have the next. Under them the loader also keeps the cursor from
before the held batch: that is what it saves, and where it returns to if the pass is abandoned.
"""

import time
from typing import TYPE_CHECKING, Any

from batchclient.batch_info import BatchInfo
from batchclient.guards import caller_reads_ahead, refuse_unprepared_under_accelerate

if TYPE_CHECKING:
    from batchclient.cursor import Cursor
    from batchclient.loader import Loader


class Pass:
    """It reads the cursor at its first `next()`, and ends when anything else takes the cursor over."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader
        self._token = object()
        self._has_started = False
        self._reader_holds_a_batch = False
        self._held_batch: BatchInfo | None = None
        self._handed_over_at: float | None = None

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        loader = self._loader
        loader._refuse_other_process()
        if not self._has_started:
            self.start()
        cursor = loader._cursor
        if not cursor or not cursor.is_running(self._token):
            raise StopIteration
        before = cursor
        if loader._options.endless and not cursor.has_batch:
            cursor = cursor.start_pass(self._token)
            loader._cursor = cursor
        if not cursor.has_batch:
            loader._cursor = cursor.exhausted()
            if self._reader_holds_a_batch:
                self._release_held_batch(None, None)
            raise StopIteration

        batch, info = loader._take_batch(cursor, self._seconds_since_last_batch())
        moved = cursor.handed_over()
        self._handed_over_at = time.monotonic()
        last_batch = loader.last_batch
        held_batch = self._held_batch
        before_held_batch = loader._before_held_batch
        try:
            if self._reader_holds_a_batch:
                self._release_held_batch(info, before)
            else:
                loader.last_batch = info
            loader._cursor = moved
            return batch
        except BaseException:
            # Interrupted on the way out: the trainer has not got the batch.
            loader._cursor = cursor
            loader.last_batch = last_batch
            self._held_batch = held_batch
            loader._before_held_batch = before_held_batch
            raise

    def start(self) -> None:
        cursor = self._loader._ready_cursor()
        refuse_unprepared_under_accelerate(cursor)
        self._reader_holds_a_batch = caller_reads_ahead()
        if self._loader._options.pad is not False:
            self._loader._report.of_layout(cursor.layout, cursor.place, cursor.plan.description)
        # It runs already if an earlier call was interrupted just before the last line.
        if not cursor.is_running(self._token):
            self._loader._cursor = cursor.start_pass(self._token)
        self._has_started = True

    def _release_held_batch(self, next_held: BatchInfo | None, cursor_before_it: "Cursor | None") -> None:
        """The reader has asked for more, so the batch that it held is now the training loop's."""
        if self._held_batch:
            self._loader.last_batch = self._held_batch
        self._held_batch = next_held
        self._loader._before_held_batch = cursor_before_it

    def _seconds_since_last_batch(self) -> float | None:
        if self._handed_over_at is None:
            return None
        return time.monotonic() - self._handed_over_at
