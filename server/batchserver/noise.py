"""Standard normal noise from keyed draws."""

from collections.abc import Sequence

import numpy as np

from batchserver.draws import Draws


def standard_normal(draws: Draws, shape: Sequence[int]) -> np.ndarray:
    return draws.numpy().standard_normal(tuple(shape), np.float32)
