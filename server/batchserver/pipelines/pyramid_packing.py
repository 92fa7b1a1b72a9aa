"""From 8-bit images to noised patches, written straight into the batch.

The model's input and its target are both linear in the fine image, the coarse image and the noise. So the
means, the scaling to [-1, 1] and the schedule fold into four factors for each, and one pass applies them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numba import types

from batchserver.imaging.kernels import kernel, reads, writes
from batchserver.imaging.layout import split_channels
from batchserver.imaging.vectors import Memory, Value, vector_code
from batchserver.pipelines.pyramid_schedule import Schedule


def pack(
    images: Sequence[np.ndarray],
    stages: Sequence[int],
    timestep_indices: Sequence[int],
    noises: Iterable[np.ndarray],
    schedule: Schedule,
    patch_size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the targets, float32 `[tokens, 3 * patch_size**2]`, with the samples in the given order.

    Images are uint8 `[side, side, 3]`, with a side that the coarsest stage's halvings and patches divide.
    Each noise is float32, laid out as its sample's tokens are.
    """
    halvings = [len(schedule.stages) - 1 - stage for stage in stages]
    counts = [((len(image) >> k) // patch_size) ** 2 for image, k in zip(images, halvings, strict=True)]
    inputs, targets = (np.empty((sum(counts), 3 * patch_size**2), np.float32) for _ in range(2))
    end = 0
    for image, stage, index, noise, k, count in zip(
        images, stages, timestep_indices, noises, halvings, counts, strict=True
    ):
        fine = split_channels(image, np.empty((3, *image.shape[:2]), np.uint8))
        for _ in range(k):
            fine = _summed_in_fours(fine)
        start, end = end, end + count
        noise = noise.reshape(count, 3 * patch_size**2)
        factors = _factors(schedule, stage, index, k)
        _blend(
            fine, _summed_in_fours(fine), noise, factors, patch_size, inputs[start:end], targets[start:end]
        )
    return inputs, targets


def _factors(schedule: Schedule, stage: int, index: int, halvings: int) -> np.ndarray:
    """For the input and for the target: the factors of fine sums, coarse sums and noise, and a constant."""
    a, b, t = schedule.stages[stage].start, schedule.stages[stage].end, schedule.time(index)
    scale = 2 / 255 / 4**halvings
    shares = ((t * b, (1 - t) * a, t * (1 - b) + (1 - t) * (1 - a)), (b, -a, a - b))
    return np.array(
        [(fine * scale, coarse * scale / 4, noise, -fine - coarse) for fine, coarse, noise in shares],
        np.float32,
    )


def _summed_in_fours(planes: np.ndarray) -> np.ndarray:
    sums = np.empty((3, planes.shape[1] // 2, planes.shape[2] // 2), np.float32)
    _sum_fours(planes, sums)
    return sums


_PLANES = (reads("uint8", 3), reads("float32", 3))


@kernel(*[(planes, writes("float32", 3)) for planes in _PLANES])
def _sum_fours(planes: np.ndarray, sums: np.ndarray) -> None:
    for channel in range(3):
        for y in range(sums.shape[1]):
            for x in range(sums.shape[2]):
                left = np.float32(planes[channel, 2 * y, 2 * x]) + planes[channel, 2 * y + 1, 2 * x]
                right = np.float32(planes[channel, 2 * y, 2 * x + 1]) + planes[channel, 2 * y + 1, 2 * x + 1]
                sums[channel, y, x] = left + right


def _line_blender(lanes: int) -> Any:
    """Code for `lanes` neighbouring pixels of a patch, at the same place in each of a row's `grid` tokens."""

    @vector_code
    def blend(
        fine: Memory,
        coarse: Memory,
        noise: Memory,
        factors: Memory,
        inputs: Memory,
        targets: Memory,
        channel: Value,
        y: Value,
        first_x: Value,
        patch_size: Value,
        first_token: Value,
        grid: Value,
        entry: Value,
    ) -> None:
        spread = [[factors.load((row, i), 1).shuffle([0] * lanes) for i in range(4)] for row in range(2)]
        with grid.times() as column:
            x, place = first_x + column * patch_size, (first_token + column, entry)
            sharp = fine.load((channel, y, x), lanes).to_float()
            blurred = coarse.load((channel, y >> 1, x >> 1), (lanes + 1) // 2)
            blurred = blurred.shuffle([lane // 2 for lane in range(lanes)])
            normal = noise.load(place, lanes)
            for out, (of_fine, of_coarse, of_noise, constant) in zip((inputs, targets), spread, strict=True):
                out.store(place, (sharp * of_fine + blurred * of_coarse + constant) + normal * of_noise)

    return blend


_blend_fours, _blend_singles = _line_blender(4), _line_blender(1)
_REST = (reads("float32", 3), *[reads("float32", 2)] * 2, types.int64, *[writes("float32", 2)] * 2)


@kernel(*[(planes, *_REST) for planes in _PLANES])
def _blend(
    fine: np.ndarray,
    coarse: np.ndarray,
    noise: np.ndarray,
    factors: np.ndarray,
    patch_size: int,
    inputs: np.ndarray,
    targets: np.ndarray,
) -> None:
    grid = fine.shape[1] // patch_size
    lanes = 4 if patch_size % 4 == 0 else 1
    for row in range(grid):
        for channel in range(3):
            for line in range(patch_size):
                y = row * patch_size + line
                for x in range(0, patch_size, lanes):
                    entry = (channel * patch_size + line) * patch_size + x
                    arrays = (fine, coarse, noise, factors, inputs, targets)
                    if lanes == 4:
                        _blend_fours(*arrays, channel, y, x, patch_size, row * grid, grid, entry)
                    else:
                        _blend_singles(*arrays, channel, y, x, patch_size, row * grid, grid, entry)
