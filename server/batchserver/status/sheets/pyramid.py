"""The pictures inside a pyramid batch, whose samples are packed as patches of differing counts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.pyramid.flow import PyramidFlow
from batchserver.pipelines.pyramid.schedule import Schedule
from batchserver.status.sheets.pictures import Panel, as_rgb


def pyramid_panels(pipeline: Pipeline, batch: Mapping[str, Any], samples: int) -> list[Panel] | None:
    """Each sample's image at its stage, and the noisy input. None for any other kind of batch."""
    if not isinstance(pipeline, PyramidFlow) or type(pipeline).collate is not PyramidFlow.collate:
        return None
    schedule, patch = Schedule(pipeline.num_train_timesteps, pipeline.num_stages), pipeline.patch_size
    images, inputs = {}, {}
    for i, grid in enumerate(batch["batch_latent_size"][:samples].tolist()):
        tokens = slice(*batch["cumsum_q_len"][i : i + 2])
        noisy, velocity = (
            _unpatched(batch[k][tokens], grid, patch) for k in ("pixel_values", "target_values")
        )
        stage = pipeline.num_stages - (pipeline.resolution // (grid * patch)).bit_length()
        first, last = (schedule.label(stage, index) for index in (0, pipeline.num_train_timesteps - 1))
        index = round(
            (batch["timesteps"][i] - first) / (last - first or 1) * (pipeline.num_train_timesteps - 1)
        )
        bounds = schedule.stages[stage]
        image = _denoised(noisy, velocity, bounds.start, bounds.end, schedule.time(index))
        images[i], inputs[i] = as_rgb(image / 2 + 0.5), as_rgb(noisy / 2 + 0.5)
    return [Panel("", "image at its stage", images), Panel("pixel_values", "pixel_values", inputs)]


def _unpatched(tokens: np.ndarray, grid: int, patch: int) -> np.ndarray:
    return tokens.reshape(grid, grid, 3, patch, patch).transpose(0, 3, 1, 4, 2).reshape(grid * patch, -1, 3)


def _denoised(noisy: np.ndarray, velocity: np.ndarray, a: float, b: float, t: float) -> np.ndarray:
    """A path runs from `a * coarse + (1 - a) * noise` to `b * fine + (1 - b) * noise`: solve for `fine`."""
    start, end = noisy - t * velocity, noisy + (1 - t) * velocity
    of_fine, of_coarse = (1 - a) * b, (1 - b) * a
    mixed = (1 - a) * end - (1 - b) * start
    # `coarse` is `fine` averaged in squares of four, so that average of `mixed` is a multiple of it.
    half = len(mixed) // 2
    coarse = mixed.reshape(half, 2, half, 2, 3).mean((1, 3)) / (of_fine - of_coarse)
    return np.asarray((mixed + of_coarse * coarse.repeat(2, 0).repeat(2, 1)) / of_fine)
