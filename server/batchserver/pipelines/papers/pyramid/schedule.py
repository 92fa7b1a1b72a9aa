"""PixelFlow's schedule, which gives each stage a part of the path from pure noise to the clean image.

Within its stage, a sample has a timestep *index* below `num_train_timesteps`. `time` converts the index to a
position in the stage. `label` converts it to the timestep that the model receives, on a scale that all
stages share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass(frozen=True)
class Stage:
    start: float
    """The image's weight in the mix of image and noise when the stage begins."""
    end: float
    first_label: int
    label_step: float


class Schedule:
    """Stage 0 is the coarsest. Times are rounded to float32 as in PixelFlow, which affects the labels."""

    def __init__(self, timesteps: int, stages: int) -> None:
        self._timesteps = timesteps
        times = [self.time(int(timesteps * (stage / stages))) for stage in range(stages)]
        # A stage starts from the upsampled end of the previous one with noise added, so it starts noisier.
        starts = [time * (1 / (2 * (1 - time) + time)) for time in times]
        ends = [*times[1:], 1.0]
        # The stages share the labels in proportion to how much of the path each covers.
        # Avoid the built-in `sum`, whose rounding changed in Python 3.12.
        covered = np.cumsum([0.0] + [end - start for start, end in zip(starts, ends, strict=True)])
        self.stages = []
        for stage, (low, high) in enumerate(pairwise(covered / covered[-1])):
            first = int(timesteps * low)
            last = min(int(timesteps * high), timesteps - 1)
            steps = timesteps - 1 if stage == stages - 1 else timesteps
            self.stages.append(Stage(starts[stage], ends[stage], first, (last - first) / steps))

    def time(self, index: int) -> float:
        """Return how far timestep `index` is through its stage, in [0, 1)."""
        return float(self.times([index])[0])

    def times(self, indices: Sequence[int]) -> np.ndarray:
        return (np.array(indices, np.float32) / np.float32(self._timesteps)).astype(np.float64)

    def label(self, stage: int, index: int) -> float:
        """Return the timestep that the model receives."""
        return self.stages[stage].first_label + self.stages[stage].label_step * index

    def index_of(self, stage: int, label: float) -> int:
        """Invert `label`."""
        bounds = self.stages[stage]
        if not bounds.label_step:
            return 0
        return round((label - bounds.first_label) / bounds.label_step)
