"""The arithmetic of steps: which positions each rank gets, and where an epoch ends.

A step takes `stride` positions of the epoch's order, one batch for each rank. An epoch is finished when
it has no step left. The place's `position` then equals the epoch's length, even if the tail was dropped or
padded. A place stays in a finished epoch until a step is taken in the next one.

The tail of an epoch is the positions that do not fill a step. A layout treats it in one of four ways:

    drop    The tail is left out.
    pad     The last step runs past the end of the epoch.
    split   The last step is cut into one batch for each rank, and their sizes differ by at most one. If
            the tail has fewer positions than there are ranks, the last two steps are cut in this way.
    keep    Ranks take whole batches until the tail runs out, so later ranks may have one batch fewer. It is
            for batches that cannot be cut, and is how releases up to 0.2.0 cut every tail that they kept.

How a step is cut depends only on the number of positions that remain, so a run may resume at any place.
"""

from dataclasses import dataclass, replace
from typing import Literal

Tail = Literal["drop", "pad", "split", "keep"]


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class Place:
    """How far a run has come. It counts what all ranks together have consumed, so it is equal on all."""

    step: int = 0
    """The number of steps since the run began. Each step has one batch for each rank."""
    epoch: int = 0
    position: int = 0
    """The position in the epoch's order at which the next step starts."""
    accumulated: int = 0
    """The number of positions consumed since the last optimiser step."""
    accumulating_to: int = 0
    """The global batch size of the optimiser step in progress, or 0 if none is in progress."""
    origin: int = 0
    """A mixture is one stream that runs through all epochs. This is the epoch's start in that stream."""
    drawn: int = 0
    """The start of the next step in a mixture's stream."""


@dataclass(frozen=True)
class Layout:
    """How an epoch is cut into steps."""

    length: int
    """The number of positions in an epoch."""
    world_size: int
    batch_size: int
    tail: Tail
    global_batch_size: int
    """The number of positions in an optimiser step. It is a multiple of `stride`."""

    @property
    def stride(self) -> int:
        """The number of positions in a full step."""
        return self.world_size * self.batch_size

    @property
    def keeps_tail(self) -> bool:
        """Whether an epoch has each position exactly once, and so may end in short batches."""
        return self.tail in ("split", "keep")

    @property
    def steps_per_epoch(self) -> int:
        return self.steps_left(Place())

    @property
    def positions_per_epoch(self) -> int:
        """The number of positions that all ranks get in an epoch, with padding and without a dropped tail."""
        return self._positions(Place(), self.steps_per_epoch)

    def steps_left(self, place: Place) -> int:
        # An epoch holds whole optimiser steps, so count from the start of the one in progress.
        accumulated = self._accumulated(place)
        remaining = self.length - place.position + accumulated
        if self.tail == "drop":
            optimiser_steps = remaining // self.global_batch_size
        else:
            optimiser_steps = ceil_divide(remaining, self.global_batch_size)
        positions = optimiser_steps * self.global_batch_size - accumulated
        return max(0, positions // self.stride)

    def run(self, place: Place, rank: int) -> tuple[int, int]:
        """Return the offset and size of a rank's batch at an unfinished place. Size 0 means no batch."""
        if self.tail == "split":
            start = self._split_offset(place.position, rank)
            return start, self._split_offset(place.position, rank + 1) - start
        offset = place.position + rank * self.batch_size
        if self.tail == "keep":
            return offset, max(0, min(self.batch_size, self.length - offset))
        return offset, self.batch_size

    def batches_left(self, place: Place, rank: int) -> int:
        """Return `steps_left`, or one fewer if a kept tail is too short to reach this rank."""
        steps = self.steps_left(place)
        if not (steps and self.keeps_tail):
            return steps
        last_step = Place(position=place.position + self._positions(place, steps - 1))
        _, size = self.run(last_step, rank)
        return steps if size else steps - 1

    def has_equal_steps(self, place: Place) -> bool:
        """Return whether every rank has a batch in every remaining step of the epoch."""
        return self.batches_left(place, self.world_size - 1) == self.steps_left(place)

    def after(self, place: Place, steps: int) -> Place:
        """Return the place `steps` steps later. After an epoch's last step, it is still in that epoch."""
        if not steps:
            return place
        left = self.steps_left(place)
        if steps > left:
            whole_epochs, steps_before_last = divmod(steps - left - 1, self.steps_per_epoch)
            steps_there = steps_before_last + 1
            start = self.start_of(place, place.epoch + 1 + whole_epochs)
            return self.after(replace(start, step=place.step + steps - steps_there), steps_there)

        positions = self._positions(place, steps)
        if steps == left:
            position = self.length
            accumulated = 0
        else:
            position = place.position + positions
            accumulated = (self._accumulated(place) + steps * self.stride) % self.global_batch_size
        return Place(
            step=place.step + steps,
            epoch=place.epoch,
            position=position,
            accumulated=accumulated,
            accumulating_to=self.global_batch_size if accumulated else 0,
            origin=place.origin,
            drawn=place.drawn + positions,
        )

    def next_step(self, place: Place) -> Place:
        """Return `place`, or the start of the next epoch if its epoch is finished."""
        return place if self.steps_left(place) else self.start_of(place, place.epoch + 1)

    def start_of(self, place: Place, epoch: int) -> Place:
        """Return the place at the start of `epoch`, with the step count of `place`.

        A mixture's stream moves by the whole epochs in between, but never to before its beginning.
        """
        if epoch > place.epoch:
            rest_of_this_epoch = self._positions(place, self.steps_left(place))
            epochs_between = epoch - place.epoch - 1
            drawn = place.drawn + rest_of_this_epoch + epochs_between * self.positions_per_epoch
        else:
            drawn = max(0, place.origin - (place.epoch - epoch) * self.positions_per_epoch)
        return Place(step=place.step, epoch=epoch, origin=drawn, drawn=drawn)

    def _positions(self, place: Place, steps: int) -> int:
        """Return how many positions the next `steps` steps consume."""
        positions = steps * self.stride
        if self.tail == "split" and 0 < steps < self.steps_left(place):
            last_step = place.position + positions - self.stride
            return self._split_offset(last_step, self.world_size) - place.position
        if self.keeps_tail:
            return min(positions, max(0, self.length - place.position))
        return positions

    def _split_offset(self, position: int, rank: int) -> int:
        """Return the offset of a rank's batch in the step at `position`, if the tail is split."""
        remaining = self.length - position
        if remaining <= self.stride:
            runs = self.world_size
        elif 2 * self.world_size <= remaining < self.stride + self.world_size:
            runs = 2 * self.world_size
        else:
            return position + rank * self.batch_size
        size, longer_runs = divmod(remaining, runs)
        return position + rank * size + min(rank, longer_runs)

    def _accumulated(self, place: Place) -> int:
        """Return `place.accumulated`, or 0 if this layout cannot complete that optimiser step."""
        fits = place.accumulating_to == self.global_batch_size and not place.accumulated % self.stride
        return place.accumulated if fits else 0
