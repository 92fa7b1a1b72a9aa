"""One rank's place in the run, and how each event of a training loop moves it. No I/O.

A cursor never changes: each event returns a new one. A loader therefore moves by one assignment, which
another thread or a KeyboardInterrupt sees whole or not at all. The place counts batches handed to the
training loop, never those prefetched, so ranks that have taken equally many steps have equal places.

Beside its place, a cursor has two small state machines. `StepState` says how it came to that place, and
`PassState` what the next pass will do. Their tables are below; an event that a row lacks changes nothing.
These are the events' effects on the place:

    set_epoch(e)   The start of `e`. If JUMPED, and `e` is an epoch that the jump reached or passed over,
                   the place that it reached.
    load, seek     The place given.
    skip(n)        `n` steps on, into later epochs if need be.
    start_pass     If EPOCH_SET, the place stays, so the pass is empty if that epoch is over. Otherwise a
                   finished epoch gives way to the next, and an unfinished one goes on. A loader that
                   `restarts` goes to the start of the same epoch, unless it has JUMPED to within it.
    handed_over    One step on. The epoch is finished with its last batch, not when the pass ends.

A rank that OWES_A_STEP takes it before any other event. A cursor whose plan has a successor moves to it as
it enters a later epoch, by whichever event.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from batchclient.errors import CursorMismatch
from batchproto import batch_pb2 as pb
from batchproto.rpc import VERSION
from batchproto.stream.addresses import address_of
from batchproto.stream.checkpoint import Checkpoint, EarlierSettings, Pairs
from batchproto.stream.history import MAX_SEGMENTS, History, Segment, with_step
from batchproto.stream.resuming import resume
from batchproto.stream.schedule import Layout, Place
from batchproto.stream.settings import kept_settings
from batchproto.stream.streams import Stream


class Event(Enum):
    SET_EPOCH = auto()
    LOAD = auto()
    SKIP = auto()
    START_PASS = auto()
    END_PASS = auto()
    STEP = auto()
    RUN_OUT = auto()
    """This rank has no batch in the epoch's last step, since a kept tail is too short to reach it."""


class StepState(Enum):
    STEPPING = auto()
    JUMPED = auto()
    """A load or a skip has put the cursor somewhere, and no batch has been handed over since."""
    OWES_A_STEP = auto()
    """This rank has had its last batch, while others have one more. Until it goes on, it stays with them."""


class PassState(Enum):
    IDLE = auto()
    EPOCH_SET = auto()
    """`set_epoch` has said which epoch the next pass is."""
    RUNNING = auto()


STEP_TRANSITIONS = {
    StepState.STEPPING: {
        Event.LOAD: StepState.JUMPED,
        Event.SKIP: StepState.JUMPED,
        Event.RUN_OUT: StepState.OWES_A_STEP,
    },
    StepState.JUMPED: {
        Event.STEP: StepState.STEPPING,
        Event.RUN_OUT: StepState.OWES_A_STEP,
    },
    StepState.OWES_A_STEP: {
        Event.LOAD: StepState.JUMPED,
        Event.STEP: StepState.STEPPING,
    },
}

PASS_TRANSITIONS = {
    PassState.IDLE: {
        Event.SET_EPOCH: PassState.EPOCH_SET,
        Event.START_PASS: PassState.RUNNING,
    },
    PassState.EPOCH_SET: {
        Event.LOAD: PassState.IDLE,
        Event.START_PASS: PassState.RUNNING,
    },
    PassState.RUNNING: {
        Event.SET_EPOCH: PassState.EPOCH_SET,
        Event.LOAD: PassState.IDLE,
        Event.END_PASS: PassState.IDLE,
    },
}


@dataclass(frozen=True)
class Plan:
    """What epochs are made of: a dataset as a server described it, read as this stream in these steps."""

    description: pb.Description
    stream: Stream
    layout: Layout
    successor: "Plan | None" = None
    """Takes over from the next epoch, after a resume with on_mismatch="finish_epoch"."""
    refusal: str = ""
    """Why the run must not move to this plan, if so."""

    @cached_property
    def settings(self) -> Pairs:
        return tuple(kept_settings(self.description).items())


@dataclass(frozen=True)
class Jump:
    """Where a load or a skip has put the cursor."""

    plan: Plan
    place: Place
    first_epoch: int
    """The epoch in which a skip began. Passes over it, and over those up to the place's own, are empty."""


@dataclass(frozen=True)
class Cursor:
    plan: Plan
    rank: int
    restarts: bool
    """Each pass starts its epoch afresh, as an unshuffled loader's does."""
    place: Place = field(default_factory=Place)
    history: History = ()
    earlier_settings: EarlierSettings = ()

    step_state: StepState = StepState.STEPPING
    jump: Jump | None = None
    """Set while JUMPED, and only then."""
    pass_state: PassState = PassState.IDLE
    pass_epoch: int = 0
    """The epoch of the pass that is set or running."""
    pass_token: object = None
    """Identifies the pass that is running."""
    epochs_are_set: bool = False
    """Whether the trainer has ever called `set_epoch`. It only guides prefetching."""

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def has_batch(self) -> bool:
        """Whether the running pass goes on."""
        # A pass does not follow `skip` into a later epoch, which the next `set_epoch` would then repeat.
        return self.place.epoch == self.pass_epoch and self._batches_left > 0

    def is_running(self, token: object) -> bool:
        return self.pass_state is PassState.RUNNING and self.pass_token is token

    def checkpoint(self, dataset: str) -> Checkpoint:
        plan = self.plan
        next_snapshots = plan.successor.stream.snapshots if plan.successor else {}
        return Checkpoint(
            dataset=dataset,
            stream=plan.stream,
            place=self.place,
            history=self.history,
            settings=plan.settings,
            next_snapshots=tuple(next_snapshots.items()),
            earlier_settings=self.earlier_settings,
            release=VERSION,
        )

    def addresses(self) -> Iterator[pb.Address]:
        """Of the batch at this place, then of those that will probably follow, on through later epochs."""
        plan = self.plan
        layout = plan.layout
        place = self.place
        repeats_its_epoch = self.restarts and not self.epochs_are_set
        while layout.batches_left(place, self.rank):
            address = address_of(plan.stream, layout, place, self.rank, plan.description.order)
            if plan.description.evaluation:
                # All its epochs are equal, so what is prefetched fits whichever comes next.
                address.epoch = 0
            yield address
            place = layout.after(place, 1)
            if not layout.batches_left(place, self.rank) and not plan.successor:
                place = layout.start_of(place, place.epoch if repeats_its_epoch else place.epoch + 1)

    # Events

    def set_epoch(self, epoch: int) -> "Cursor":
        cursor = self._owed_step_taken()
        jump = cursor.jump
        if jump:
            cursor = replace(cursor, plan=jump.plan, place=jump.place)
        keeps_the_jump = jump and jump.first_epoch <= epoch <= jump.place.epoch
        if not keeps_the_jump:
            cursor = cursor._at_start_of(epoch)
        return cursor._after(Event.SET_EPOCH, pass_epoch=epoch, epochs_are_set=True)

    def load(
        self, plan: Plan, place: Place, history: History, earlier_settings: EarlierSettings = ()
    ) -> "Cursor":
        jump = Jump(plan, place, first_epoch=place.epoch)
        return self._after(
            Event.LOAD, plan=plan, place=place, history=history, earlier_settings=earlier_settings, jump=jump
        )

    def seek(self, samples: int) -> "Cursor":
        """Stand where a run in this layout stands after so many samples over all ranks and epochs."""
        layout = self.layout
        epoch, position = divmod(samples, layout.positions_per_epoch)
        position -= position % self.plan.stream.unit
        step = epoch * layout.steps_per_epoch + position // layout.stride
        origin = epoch * layout.positions_per_epoch
        return self.load(self.plan, Place(step, epoch, position, origin=origin, drawn=origin + position), ())

    def skip(self, steps: int) -> "Cursor":
        cursor = self._owed_step_taken()
        if not steps:
            return cursor
        if cursor.jump and cursor._stands_where_it_jumped:
            first_epoch = cursor.jump.first_epoch
        else:
            first_epoch = cursor.layout.next_step(cursor.place).epoch
        cursor = cursor._advanced(steps)
        return cursor._after(Event.SKIP, jump=Jump(cursor.plan, cursor.place, first_epoch))

    def start_pass(self, token: object) -> "Cursor":
        cursor = self._owed_step_taken()
        is_finished = not cursor._steps_left
        if cursor.pass_state is PassState.EPOCH_SET:
            set_epoch_is_over = is_finished or cursor.pass_epoch != cursor.place.epoch
            if set_epoch_is_over:
                return cursor._after(Event.START_PASS, pass_token=token)

        if not cursor.restarts:
            if is_finished:
                cursor = cursor._at_start_of(cursor.place.epoch + 1)
        elif is_finished:
            # Its epoch's number stays, but the new pass is as good as a new epoch.
            cursor = cursor._moved_to_successor()._at_start_of(cursor.place.epoch)
        elif not cursor._stands_where_it_jumped:
            cursor = cursor._at_start_of(cursor.place.epoch)
        return cursor._after(Event.START_PASS, pass_epoch=cursor.place.epoch, pass_token=token)

    def handed_over(self) -> "Cursor":
        return self._stepped()._run_out_noted()

    def exhausted(self) -> "Cursor":
        """The pass has found no batch. Its epoch is then finished on this rank, as on the others."""
        if self.place.epoch != self.pass_epoch:
            return self
        return self._run_out_noted()._owed_step_taken()

    def end_pass(self) -> "Cursor":
        return self._after(Event.END_PASS, pass_token=None)

    # What the events are made of

    def _after(self, event: Event, **changes: Any) -> "Cursor":
        step_state = STEP_TRANSITIONS[self.step_state].get(event, self.step_state)
        pass_state = PASS_TRANSITIONS[self.pass_state].get(event, self.pass_state)
        if step_state is not StepState.JUMPED:
            changes["jump"] = None
        return replace(self, step_state=step_state, pass_state=pass_state, **changes)

    @property
    def _steps_left(self) -> int:
        return self.layout.steps_left(self.place)

    @property
    def _batches_left(self) -> int:
        return self.layout.batches_left(self.place, self.rank)

    @property
    def _stands_where_it_jumped(self) -> bool:
        return self.jump is not None and self.jump.place == self.place

    def _stepped(self) -> "Cursor":
        return self._advanced(1)._after(Event.STEP)

    def _run_out_noted(self) -> "Cursor":
        if not self._batches_left and self._steps_left:
            return self._after(Event.RUN_OUT)
        return self

    def _owed_step_taken(self) -> "Cursor":
        return self._stepped() if self.step_state is StepState.OWES_A_STEP else self

    def _advanced(self, steps: int) -> "Cursor":
        """So many steps on, which the history records."""
        if not steps:
            return self
        if self.plan.successor and steps > self._steps_left:
            at_the_end = self._advanced(self._steps_left)
            return at_the_end._moved_to_successor()._advanced(steps - self._steps_left)
        first = Segment(self.layout.next_step(self.place), self.layout, self.plan.stream)
        # Each evaluation pass would add a segment, and all of them hold the same batches.
        limit = 1 if self.plan.description.evaluation else MAX_SEGMENTS
        history = with_step(self.history, first, limit)
        return replace(self, place=self.layout.after(self.place, steps), history=history)

    def _at_start_of(self, epoch: int) -> "Cursor":
        cursor = self._moved_to_successor() if epoch > self.place.epoch else self
        return replace(cursor, place=cursor.layout.start_of(cursor.place, epoch))

    def _moved_to_successor(self) -> "Cursor":
        """At the end of this epoch in the successor's stream, where on_mismatch="next_epoch" would put it."""
        successor = self.plan.successor
        if successor is None:
            return self
        if successor.refusal:
            raise CursorMismatch(successor.refusal)
        stream, place = resume(self.plan.stream, self.place, successor.stream)
        return replace(self, plan=replace(successor, stream=stream), place=place)
