"""One rank's place in the run, and how each event of a training loop moves it. This module does no I/O.

A cursor is immutable, and each event returns a new one. A loader therefore moves by a single assignment,
which neither another thread nor a KeyboardInterrupt can observe half done. The place counts the batches that
the training loop has received, never prefetched ones. So ranks that have taken the same number of steps have
the same place.

The events move the place as follows:

    set_epoch(e)   Go to the start of epoch `e`. But after a jump that reached or skipped over `e`, stay
                   where the jump landed, so that the usual `set_epoch` call does not undo a resume.
    load, seek     Jump to the given place.
    skip(n)        Jump `n` steps ahead, into later epochs if necessary.
    start_pass     After `set_epoch`, the pass is empty if that epoch is over. Otherwise, continue an
                   unfinished epoch, or start the next. A cursor that `restarts` instead returns to the
                   start of the same epoch, unless it has just jumped into the middle of it.
    handed_over    Advance one step. An epoch is finished by its last batch, not by the end of the pass.

Two special cases apply to several events:

- If the epoch's last step has no batch for this rank, the rank "owes a step" after its last batch. It keeps
  the place that the other ranks have at that moment, and takes the empty step at its next event.
- If the plan has a successor, the cursor switches to it on entering a later epoch.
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
from batchproto.stream.history import MAX_SEGMENTS, History, HistorySegment, with_step
from batchproto.stream.resuming import resume
from batchproto.stream.schedule import Layout, Place
from batchproto.stream.settings import kept_settings
from batchproto.stream.streams import Stream


class PassState(Enum):
    IDLE = auto()
    EPOCH_SET = auto()
    """`set_epoch` has chosen the epoch of the next pass, which has not started yet."""
    RUNNING = auto()


@dataclass(frozen=True)
class EpochPlan:
    """Everything that determines an epoch's batches: the described dataset, its stream and its layout."""

    description: pb.Description
    stream: Stream
    layout: Layout
    successor: "EpochPlan | None" = None
    """The plan from the next epoch on, after a resume with on_mismatch="finish_epoch"."""
    refusal: str = ""
    """If not empty, switching to this plan raises `CursorMismatch` with this message."""

    @cached_property
    def settings(self) -> Pairs:
        return tuple(kept_settings(self.description).items())


@dataclass(frozen=True)
class Jump:
    """Where a load or a skip has put the cursor."""

    plan: EpochPlan
    place: Place
    first_epoch: int
    """The epoch in which a skip began. Passes over the epochs that it skipped entirely are empty."""


@dataclass(frozen=True)
class Cursor:
    plan: EpochPlan
    rank: int
    restarts: bool
    """Whether each pass starts its epoch from the beginning, as an unshuffled loader's does."""
    place: Place = field(default_factory=Place)
    history: History = ()
    earlier_settings: EarlierSettings = ()

    owes_a_step: bool = False
    """Whether this rank has had its last batch of the epoch while other ranks have one more."""
    jump: Jump | None = None
    """The latest load or skip, until the next step is taken."""
    pass_state: PassState = PassState.IDLE
    pass_epoch: int = 0
    """The epoch of the pass that is running, or that `set_epoch` has chosen."""
    pass_token: object = None
    """Identifies the running pass, so that an older iterator can tell that it has been replaced."""
    epochs_are_set: bool = False
    """Whether the trainer has ever called `set_epoch`. This only affects what is prefetched."""

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.rank, self.layout.world_size)

    @property
    def has_batch(self) -> bool:
        """Whether the running pass has another batch for this rank."""
        # A pass ends if `skip` enters a later epoch. Otherwise the next `set_epoch` would repeat its batches.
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
        """Yield the address of the batch at this place, then the likely next ones, across epochs."""
        plan = self.plan
        layout = plan.layout
        place = self.place
        repeats_its_epoch = self.restarts and not self.epochs_are_set
        while layout.batches_left(place, self.rank):
            address = address_of(plan.stream, layout, place, self.rank, plan.description.order)
            if plan.description.evaluation:
                # All epochs of an evaluation are equal. With one number for all, prefetched batches fit any
                # of them.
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
        """Jump to where a run in this layout is after `samples` samples over all ranks and epochs."""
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
            # The epoch's number does not change, but for the successor a new pass counts as a new epoch.
            cursor = cursor._moved_to_successor()._at_start_of(cursor.place.epoch)
        elif not cursor._is_at_jump:
            cursor = cursor._at_start_of(cursor.place.epoch)
        return replace(cursor, pass_epoch=cursor.place.epoch)

    def handed_over(self) -> "Cursor":
        return self._stepped()._with_owed_step()

    def exhausted(self) -> "Cursor":
        """Handle a pass that finds no batch: finish the epoch on this rank, as on the others."""
        if self.place.epoch != self.pass_epoch:
            return self
        return self._with_owed_step()._owed_step_taken()

    def end_pass(self) -> "Cursor":
        if self.pass_state is not PassState.RUNNING:
            return replace(self, pass_token=None)
        return replace(self, pass_state=PassState.IDLE, pass_token=None)

    # Helpers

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
        """Set `owes_a_step` if the epoch has a step left, but no batch for this rank."""
        if not self._batches_left and self._steps_left:
            return replace(self, jump=None, owes_a_step=True)
        return self

    def _owed_step_taken(self) -> "Cursor":
        return self._stepped() if self.owes_a_step else self

    def _advanced(self, steps: int) -> "Cursor":
        """Advance by `steps`, and record them in the history."""
        if not steps:
            return self
        if self.plan.successor and steps > self._steps_left:
            at_the_end = self._advanced(self._steps_left)
            return at_the_end._moved_to_successor()._advanced(steps - self._steps_left)
        first = HistorySegment(self.layout.next_step(self.place), self.layout, self.plan.stream)
        # Every evaluation pass has the same batches, so keep one segment instead of adding one for each pass.
        limit = 1 if self.plan.description.evaluation else MAX_SEGMENTS
        history = with_step(self.history, first, limit)
        return replace(self, place=self.layout.after(self.place, steps), history=history)

    def _at_start_of(self, epoch: int) -> "Cursor":
        cursor = self._moved_to_successor() if epoch > self.place.epoch else self
        return replace(cursor, place=cursor.layout.start_of(cursor.place, epoch))

    def _moved_to_successor(self) -> "Cursor":
        """Switch to the successor plan, if there is one, at the end of the current epoch.

        This is the place that on_mismatch="next_epoch" would give.
        """
        successor = self.plan.successor
        if successor is None:
            return self
        if successor.refusal:
            raise CursorMismatch(successor.refusal)
        stream, place = resume(self.plan.stream, self.place, successor.stream)
        return replace(self, plan=replace(successor, stream=stream), place=place)
