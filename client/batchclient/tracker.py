"""The mutable state behind a loader: which `Cursor` is current.

A cursor is immutable, and the loader moves by assigning another. So `state_dict()` is consistent in any
thread, and an interrupted `next()` is undone by assigning the old cursor again. Only the first use takes a
lock, because any thread may be the first.

The first cursor needs a description from the servers, so it is created at the first use. If
`torch.distributed` starts after that, the cursor is planned again for the new ranks.
"""

import copy
import threading
from dataclasses import replace
from typing import Any

from batchclient.batch_info import BatchInfo
from batchclient.cursor import Cursor, EpochPlan
from batchclient.errors import LoaderError
from batchclient.options import Options
from batchclient.ranks import Ranks
from batchclient.session import Session
from batchproto.stream.checkpoint import Checkpoint
from batchproto.stream.streams import described_snapshots, with_replicas


class CursorTracker:
    """The state that a `Loader` shares with its passes and with the framework adapters."""

    def __init__(self, options: Options, session: Session) -> None:
        self.options = options
        self.session = session
        self.cursor: Cursor | None = None
        """None until the first use."""
        self.before_held_batch: Cursor | None = None
        """The cursor before a batch that a framework has read ahead, and not yet given to the loop."""
        self.last_batch: BatchInfo | None = None
        self.first_epoch: int | None = None
        """The epoch that `set_epoch` chose before the first use."""
        self._ranks_are_final = False
        self._first_use = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        cursor = self.trained_cursor()
        copied = {"cursor": cursor and cursor.end_pass(), "session": copy.copy(self.session)}
        return {**vars(self), **copied, "before_held_batch": None, "_first_use": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _first_use=threading.RLock())

    def ready_cursor(self) -> Cursor:
        """Return the current cursor. This waits for the servers if it must be created or planned again."""
        self.session.refuse_other_process()
        if self.cursor and self._ranks_are_final:
            return self.cursor
        ranks = self.options.ranks()
        if not self._has_cursor_for(ranks):
            with self._first_use:
                if not self.cursor:
                    self.cursor = self._first_cursor(ranks)
                elif not self._has_cursor_for(ranks):
                    self.cursor = self._replanned(self.cursor, ranks)
        self._ranks_are_final = not ranks.is_fallback
        assert self.cursor
        return self.cursor

    def trained_cursor(self) -> Cursor | None:
        """Return the cursor after the training loop's last batch, ignoring a batch that was read ahead."""
        cursor = self.cursor
        earlier = self.before_held_batch
        if cursor and earlier and cursor.is_running(earlier.pass_token):
            return earlier
        return cursor

    def checkpoint(self) -> Checkpoint:
        """Return what `state_dict()` would save. This is cheap, whereas the dict grows with the history."""
        self.session.refuse_other_process()
        cursor = self.trained_cursor()
        # After the first step, the saved state no longer depends on whether more ranks appear.
        if not cursor or not cursor.place.step:
            ready = self.ready_cursor()
            cursor = self.trained_cursor() or ready
        return cursor.checkpoint(self.options.dataset)

    def set_epoch(self, epoch: int) -> None:
        if not self.cursor:
            with self._first_use:
                self.first_epoch = epoch
        if cursor := self.trained_cursor():
            self.cursor = cursor.set_epoch(epoch)

    def end_pass(self) -> None:
        if cursor := self.trained_cursor():
            self.cursor = cursor.end_pass()

    def change_options(self, **options: Any) -> None:
        """Change options that affect the layout, such as `pad` or `rank`, and keep the place."""
        cursor = self.ready_cursor()
        vars(self.options).update(options)
        self.cursor = self._replanned(cursor, self.options.ranks())

    def _has_cursor_for(self, ranks: Ranks) -> bool:
        return self.cursor is not None and self.cursor.layout.world_size == ranks.world_size

    def _first_cursor(self, ranks: Ranks) -> Cursor:
        plan = self.session.ask_for_plan(ranks, snapshots={})
        restarts = not plan.description.order.shuffle and not self.options.endless
        cursor = Cursor(plan, ranks.rank, restarts)
        return cursor if self.first_epoch is None else cursor.set_epoch(self.first_epoch)

    def _replanned(self, cursor: Cursor, ranks: Ranks) -> Cursor:
        """Return a cursor at the same place, in the layout that these ranks and the current options give."""

        def replanned(plan: EpochPlan) -> EpochPlan:
            successor = plan.successor and replanned(plan.successor)
            snapshots = described_snapshots(plan.description)
            if not cursor.place.step:  # A run that has not begun runs a sampler for the new ranks.
                snapshots = {name: with_replicas(fingerprint, 0) for name, fingerprint in snapshots.items()}
            new = self.session.ask_for_plan(ranks, snapshots)
            stream = plan.stream.in_order_of(new.stream)
            if stream != plan.stream and cursor.place.step:
                raise LoaderError(
                    "the order depends on the world size; call torch.distributed.init_process_group() "
                    "before the loader's first use, or pass rank and world_size"
                )
            return replace(new, stream=stream, successor=successor, refusal=plan.refusal)

        plan = replanned(cursor.plan)
        jump = cursor.jump
        if jump:
            jump = replace(jump, plan=plan if jump.plan is cursor.plan else replanned(jump.plan))
        return replace(cursor.end_pass(), plan=plan, jump=jump, rank=ranks.rank)
