"""The arithmetic of steps: which positions each rank gets, and where an epoch ends. No state, no I/O."""

from dataclasses import dataclass, replace
from typing import Literal

Tail = Literal["drop", "keep", "pad"]


@dataclass(frozen=True)
class Place:
    """What all ranks together have consumed."""

    step: int = 0
    """Batches per rank since the run began."""
    epoch: int = 0
    position: int = 0
    accumulated: int = 0
    """Positions since the optimiser's last step..."""
    accumulating_to: int = 0
    """...out of this many. 0 between optimiser steps."""
    origin: int = 0
    """In a mixture's stream: where position 0 of this epoch lies..."""
    drawn: int = 0
    """...and where the next step starts."""


@dataclass(frozen=True)
class Layout:
    length: int
    world_size: int
    batch_size: int
    tail: Tail
    global_batch_size: int
    """Positions per optimiser step: a multiple of `stride`."""

    @property
    def stride(self) -> int:
        return self.world_size * self.batch_size

    @property
    def steps_per_epoch(self) -> int:
        return self.steps_left(Place())

    def steps_left(self, place: Place) -> int:
        accumulated = self._accumulated(place)
        remaining, group = self.length - place.position + accumulated, self.global_batch_size
        groups = remaining // group if self.tail == "drop" else -(-remaining // group)
        return max(0, (groups * group - accumulated) // self.stride)

    def run(self, place: Place, rank: int) -> tuple[int, int]:
        """The offset and size of a rank's batch at an unfinished place. A size of 0 is no batch."""
        offset = place.position + rank * self.batch_size
        if self.tail == "keep":
            return offset, max(0, min(self.batch_size, self.length - offset))
        return offset, self.batch_size

    def batches_left(self, place: Place, rank: int) -> int:
        if self.tail == "keep":
            return max(0, -(-(self.length - place.position - rank * self.batch_size) // self.stride))
        return self.steps_left(place)

    def after(self, place: Place, steps: int) -> Place:
        """The place `steps` later. It enters a new epoch only to take a step there."""
        left = self.steps_left(place)
        if steps > left:
            epochs, within = divmod(steps - left - 1, self.steps_per_epoch)
            start = self.start_of(place, place.epoch + 1 + epochs)
            return self.after(replace(start, step=place.step + steps - within - 1), within + 1)
        if not steps:
            return place
        positions = self._positions(place, steps)
        accumulated = 0 if steps == left else (self._accumulated(place) + positions) % self.global_batch_size
        return replace(
            place,
            step=place.step + steps,
            position=self.length if steps == left else place.position + positions,
            accumulated=accumulated,
            accumulating_to=self.global_batch_size if accumulated else 0,
            drawn=place.drawn + positions,
        )

    def next_step(self, place: Place) -> Place:
        """`place`, or the start of the next epoch if its own is finished."""
        return place if self.steps_left(place) else self.start_of(place, place.epoch + 1)

    def start_of(self, place: Place, epoch: int) -> Place:
        """A mixture's stream stands where whole epochs would have brought it, but never before its start."""
        span = self._positions(Place(), self.steps_per_epoch)
        if epoch > place.epoch:
            drawn = place.drawn + self._positions(place, self.steps_left(place))
            drawn += (epoch - place.epoch - 1) * span
        else:
            drawn = max(0, place.origin - (place.epoch - epoch) * span)
        return Place(step=place.step, epoch=epoch, origin=drawn, drawn=drawn)

    def _positions(self, place: Place, steps: int) -> int:
        positions = steps * self.stride
        return min(positions, max(0, self.length - place.position)) if self.tail == "keep" else positions

    def _accumulated(self, place: Place) -> int:
        """An optimiser step that another layout began counts only if this one can complete it."""
        fits = place.accumulating_to == self.global_batch_size and not place.accumulated % self.stride
        return place.accumulated if fits else 0
