"""One pass over a loader: what `iter(loader)` returns.

`next()` either returns a batch and moves the cursor past it, or raises and leaves the cursor at that batch.
This also holds for a KeyboardInterrupt at any line, after which the same pass or a new one can continue.

Some frameworks read ahead: they hold each batch until they have the next one. In that case the tracker also
keeps the cursor from before the held batch. The loader saves that cursor, and returns to it if the pass is
abandoned.
"""

import time
from typing import Any

from batchclient.batch_info import BatchInfo
from batchclient.cursor import Cursor
from batchclient.guards import caller_reads_ahead, refuse_unprepared_under_accelerate
from batchclient.tracker import CursorTracker


class Pass:
    """The iterator of one pass.

    It reads the cursor at its first `next()`. It ends early if something else takes over the cursor: a newer
    pass, `set_epoch`, `load_state_dict` or `close`.
    """

    def __init__(self, tracker: CursorTracker) -> None:
        self._tracker = tracker
        self._token = object()
        self._has_started = False
        self._caller_reads_ahead = False
        self._held_batch: BatchInfo | None = None
        self._returned_at: float | None = None

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        tracker = self._tracker
        tracker.session.refuse_other_process()
        if not self._has_started:
            self.start()
        cursor = tracker.cursor
        if not cursor or not cursor.is_running(self._token):
            raise StopIteration
        before = cursor
        if tracker.options.endless and not cursor.has_batch:
            cursor = cursor.start_pass(self._token)
            tracker.cursor = cursor
        if not cursor.has_batch:
            tracker.cursor = cursor.exhausted()
            if self._caller_reads_ahead:
                self._release_held_batch(None, None)
            raise StopIteration

        trained_seconds = None if self._returned_at is None else time.monotonic() - self._returned_at
        batch, info = tracker.session.take_batch(cursor, trained_seconds)
        moved = cursor.handed_over()
        self._returned_at = time.monotonic()
        undo = (cursor, tracker.last_batch, tracker.before_held_batch, self._held_batch)
        try:
            if self._caller_reads_ahead:
                self._release_held_batch(info, before)
            else:
                tracker.last_batch = info
            tracker.cursor = moved
            return batch
        except BaseException:
            # A KeyboardInterrupt came before the return, so the trainer has not received the batch.
            tracker.cursor, tracker.last_batch, tracker.before_held_batch, self._held_batch = undo
            raise

    def start(self) -> None:
        """Take over the cursor. The first `next()` does this, unless the caller has done it."""
        tracker = self._tracker
        cursor = tracker.ready_cursor()
        refuse_unprepared_under_accelerate(cursor, tracker.options.is_sharded)
        self._caller_reads_ahead = caller_reads_ahead()
        if tracker.options.pad is not False:
            tracker.session.log.check_layout(cursor.layout, cursor.place, cursor.plan.description)
        # The pass is already running if an earlier call was interrupted just before its last line.
        if not cursor.is_running(self._token):
            tracker.cursor = cursor.start_pass(self._token)
        self._has_started = True

    def _release_held_batch(self, next_held: BatchInfo | None, cursor_before_it: Cursor | None) -> None:
        """Record that the training loop now has the held batch, because the framework has asked for more."""
        if self._held_batch:
            self._tracker.last_batch = self._held_batch
        self._held_batch = next_held
        self._tracker.before_held_batch = cursor_before_it
