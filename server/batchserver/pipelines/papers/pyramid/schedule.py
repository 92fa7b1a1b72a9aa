"""PixelFlow's schedule: the part of the path from noise to image that each stage covers."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass(frozen=True)
class Stage:
    start: float
    """The share of image, as against noise, where the stage begins."""
    end: float
    first_label: int
    label_step: float


class Schedule:
    """Stage 0 is the coarsest. Times pass through float32 because PixelFlow's do, and labels show it."""

    def __init__(self, timesteps: int, stages: int) -> None:
        self._timesteps = timesteps
        times = [self.time(int(timesteps * (stage / stages))) for stage in range(stages)]
        # A stage starts from the upsampled end of the one before, with noise added, so further back.
        starts = [time * (1 / (2 * (1 - time) + time)) for time in times]
        ends = [*times[1:], 1.0]
        # The stages share the labels in proportion to how much of the path each covers.
        # Not `sum`, whose rounding changed in Python 3.12.
        covered = np.cumsum([0.0] + [end - start for start, end in zip(starts, ends, strict=True)])
        self.stages = []
        for stage, (low, high) in enumerate(pairwise(covered / covered[-1])):
            first = int(timesteps * low)
            last = min(int(timesteps * high), timesteps - 1)
            steps = timesteps - 1 if stage == stages - 1 else timesteps
            self.stages.append(Stage(starts[stage], ends[stage], first, (last - first) / steps))

    def time(self, index: int) -> float:
        """How far timestep `index` is through its stage, from 0 to below 1."""
        return float(np.float32(index) / np.float32(self._timesteps))

    def label(self, stage: int, index: int) -> float:
        """The timestep that the model is told."""
        return self.stages[stage].first_label + self.stages[stage].label_step * index

    def index_of(self, stage: int, label: float) -> int:
        """The inverse of `label`."""
        bounds = self.stages[stage]
        if not bounds.label_step:
            return 0
        return round((label - bounds.first_label) / bounds.label_step)
