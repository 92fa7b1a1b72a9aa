"""The pictures inside a pyramid batch, whose samples are packed as patches of differing counts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchserver.pipelines.papers.pyramid.schedule import Schedule


def unpack_pictures(
    batch: Mapping[str, Any], count: int, schedule: Schedule, resolution: int, patch_size: int
) -> dict[str, list[np.ndarray]]:
    """For each of the first `count` samples, its image at its stage and the model's noisy input."""
    images = []
    inputs = []
    offsets = np.asarray(batch["cumsum_q_len"])
    for sample, grid in enumerate(batch["batch_latent_size"][:count].tolist()):
        tokens = slice(offsets[sample], offsets[sample + 1])
        noisy = _unpatched(batch["pixel_values"][tokens], grid, patch_size)
        velocity = _unpatched(batch["target_values"][tokens], grid, patch_size)
        halvings = (resolution // (grid * patch_size)).bit_length() - 1
        stage = len(schedule.stages) - 1 - halvings
        time = schedule.time(schedule.index_of(stage, float(batch["timesteps"][sample])))
        bounds = schedule.stages[stage]
        images.append(_eight_bits(_denoised(noisy, velocity, bounds.start, bounds.end, time)))
        inputs.append(_eight_bits(noisy))
    return {"image at its stage": images, "pixel_values": inputs}


def _unpatched(tokens: np.ndarray, grid: int, patch_size: int) -> np.ndarray:
    patches = np.asarray(tokens).reshape(grid, grid, 3, patch_size, patch_size)
    return patches.transpose(0, 3, 1, 4, 2).reshape(grid * patch_size, -1, 3)


def _denoised(noisy: np.ndarray, velocity: np.ndarray, a: float, b: float, t: float) -> np.ndarray:
    """A path runs from `a * coarse + (1 - a) * noise` to `b * fine + (1 - b) * noise`: solve for `fine`."""
    start = noisy - t * velocity
    end = noisy + (1 - t) * velocity
    # In this mix the noise cancels, which leaves `of_fine * fine - of_coarse * coarse`.
    mixed = (1 - a) * end - (1 - b) * start
    of_fine = (1 - a) * b
    of_coarse = (1 - b) * a
    # `coarse` is `fine` averaged in squares of four, so that average of `mixed` is a multiple of it.
    half = len(mixed) // 2
    coarse = mixed.reshape(half, 2, half, 2, 3).mean((1, 3)) / (of_fine - of_coarse)
    return np.asarray((mixed + of_coarse * coarse.repeat(2, 0).repeat(2, 1)) / of_fine)


def _eight_bits(signed: np.ndarray) -> np.ndarray:
    return np.rint((signed / 2 + 0.5).clip(0, 1) * 255).astype(np.uint8)
