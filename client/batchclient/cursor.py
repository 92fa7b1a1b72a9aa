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

from batchclient.errors import CursorMismatch
from batchclient.ranks import Ranks
from batchproto import batch_pb2 as pb
from batchproto.rpc import VERSION
from batchproto.stream.addresses import address_of
from batchproto.stream.checkpoint import Checkpoint, EarlierSettings, Pairs
from batchproto.stream.history import MAX_SEGMENTS, History, Segment, with_step
from batchproto.stream.resuming import resume
from batchproto.stream.schedule import Layout, Place
from batchproto.stream.settings import kept_settings
from batchproto.stream.streams import Stream


class PassState(Enum):
    IDLE = auto()
    EPOCH_SET = auto()
    """`set_epoch` has said which epoch the next pass is."""
    RUNNING = auto()


@dataclass(frozen=True)
class EpochPlan:
    """What epochs are made of: a dataset as a server described it, read as this stream in these steps."""

    description: pb.Description
    stream: Stream
    layout: Layout
    successor: "EpochPlan | None" = None
    """Takes over from the next epoch, after a resume with on_mismatch="finish_epoch"."""
    refusal: str = ""
    """Why the run must not move to this plan, if so."""

    @cached_property
    def settings(self) -> Pairs:
        return tuple(kept_settings(self.description).items())


@dataclass(frozen=True)
class Jump:
    """Where a load or a skip has put the cursor."""

    plan: EpochPlan
    place: Place
    first_epoch: int
    """The epoch in which a skip began. Passes over it, and over those up to the place's own, are empty."""


@dataclass(frozen=True)
class Cursor:
    plan: EpochPlan
    rank: int
    restarts: bool
    """Each pass starts its epoch afresh, as an unshuffled loader's does."""
    place: Place = field(default_factory=Place)
    history: History = ()
    earlier_settings: EarlierSettings = ()

    owes_a_step: bool = False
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
    def ranks(self) -> Ranks:
        return Ranks(self.rank, self.layout.world_size)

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
        return replace(cursor, pass_state=PassState.EPOCH_SET, pass_epoch=epoch, epochs_are_set=True)

    def load(
        self, plan: EpochPlan, place: Place, history: History, earlier_settings: EarlierSettings = ()
    ) -> "Cursor":
        jump = Jump(plan, place, first_epoch=place.epoch)
        loaded = replace(self, plan=plan, place=place, history=history, earlier_settings=earlier_settings)
        return replace(loaded, jump=jump, owes_a_step=False, pass_state=PassState.IDLE)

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
        if cursor.jump and cursor._is_at_jump:
            first_epoch = cursor.jump.first_epoch
        else:
            first_epoch = cursor.layout.next_step(cursor.place).epoch
        cursor = cursor._advanced(steps)
        return replace(cursor, jump=Jump(cursor.plan, cursor.place, first_epoch))

    def start_pass(self, token: object) -> "Cursor":
        cursor = replace(self._owed_step_taken(), pass_state=PassState.RUNNING, pass_token=token)
        is_finished = not cursor._steps_left
        if self.pass_state is PassState.EPOCH_SET and (is_finished or self.pass_epoch != cursor.place.epoch):
            return cursor

        if not cursor.restarts:
            if is_finished:
                cursor = cursor._at_start_of(cursor.place.epoch + 1)
        elif is_finished:
            # Its epoch's number stays, but the new pass is as good as a new epoch.
            cursor = cursor._moved_to_successor()._at_start_of(cursor.place.epoch)
        elif not cursor._is_at_jump:
            cursor = cursor._at_start_of(cursor.place.epoch)
        return replace(cursor, pass_epoch=cursor.place.epoch)

    def handed_over(self) -> "Cursor":
        return self._stepped()._with_owed_step()

    def exhausted(self) -> "Cursor":
        """The pass has found no batch. Its epoch is then finished on this rank, as on the others."""
        if self.place.epoch != self.pass_epoch:
            return self
        return self._with_owed_step()._owed_step_taken()

    def end_pass(self) -> "Cursor":
        if self.pass_state is not PassState.RUNNING:
            return replace(self, pass_token=None)
        return replace(self, pass_state=PassState.IDLE, pass_token=None)

    # What the events are made of

    @property
    def _steps_left(self) -> int:
        return self.layout.steps_left(self.place)

    @property
    def _batches_left(self) -> int:
        return self.layout.batches_left(self.place, self.rank)

    @property
    def _is_at_jump(self) -> bool:
        return self.jump is not None and self.jump.place == self.place

    def _stepped(self) -> "Cursor":
        return replace(self._advanced(1), jump=None, owes_a_step=False)

    def _with_owed_step(self) -> "Cursor":
        if not self._batches_left and self._steps_left:
            return replace(self, jump=None, owes_a_step=True)
        return self

    def _owed_step_taken(self) -> "Cursor":
        return self._stepped() if self.owes_a_step else self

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
