"""Turns 8-bit images into the noised patches of a pyramid batch, and back again for contact sheets.

At each stage, the *fine* image is the original shrunk to the stage's size, and the *coarse* image is that
halved once more and enlarged again. The model's input and its target are both linear in the fine image, the
coarse image and the noise. So the averaging, the scaling to [-1, 1] and the schedule reduce to four factors
for each of the two, and one pass applies them while writing straight into the batch.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numba import types

from batchserver.imaging.layout import split_channels
from batchserver.pipelines.papers.pyramid.schedule import Schedule
from batchserver.simd.compiler import aligned, kernel, reads, writes
from batchserver.simd.vectors import Memory, Value, concatenate, vector_code


def pack(
    images: Sequence[np.ndarray],
    stages: Sequence[int],
    timestep_indices: Sequence[int],
    noises: Iterable[np.ndarray],
    schedule: Schedule,
    patch_size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and the targets as float32 `[tokens, 3 * patch_size**2]`, in the order of `images`.

    Each image is uint8 `[side, side, 3]`, and must still divide into whole patches at the coarsest stage.
    Each noise array is float32, and has the same layout as its sample's tokens.
    """
    finest = len(schedule.stages) - 1
    sides = [len(image) >> (finest - stage) for image, stage in zip(images, stages, strict=True)]
    token_counts = [(side // patch_size) ** 2 for side in sides]
    token_size = 3 * patch_size**2
    inputs = aligned((sum(token_counts), token_size), np.float32)
    targets = aligned(inputs.shape, np.float32)
    start = 0
    for image, stage, index, noise, count in zip(
        images, stages, timestep_indices, noises, token_counts, strict=True
    ):
        halvings = finest - stage
        fine = split_channels(image, np.empty((3, *image.shape[:2]), np.uint8))
        for _ in range(halvings):
            fine = _summed_in_fours(fine)
        coarse = _summed_in_fours(fine)
        factors = _factors(schedule, stage, index, halvings)
        rows = slice(start, start + count)
        noise = noise.reshape(count, token_size)
        _blend(fine, coarse, noise, factors, patch_size, inputs[rows], targets[rows])
        start += count
    return inputs, targets


def _factors(schedule: Schedule, stage: int, index: int, halvings: int) -> np.ndarray:
    """Return a row for the input and one for the target: the factors of fine, coarse, noise and 1.

    A stage's path runs from `a * coarse + (1 - a) * noise` to `b * fine + (1 - b) * noise`. The input is
    the point at `t` on it, and the target is its end minus its start.
    """
    a = schedule.stages[stage].start
    b = schedule.stages[stage].end
    t = schedule.time(index)
    of_input = (t * b, (1 - t) * a, t * (1 - b) + (1 - t) * (1 - a))
    of_target = (b, -a, a - b)
    # This turns a sum of 8-bit values into their mean in [0, 2]. The constant shifts that to [-1, 1].
    scale = 2 / 255 / 4**halvings
    factors = [
        (fine * scale, coarse * scale / 4, noise, -fine - coarse)
        for fine, coarse, noise in (of_input, of_target)
    ]
    return np.array(factors, np.float32)


def _summed_in_fours(planes: np.ndarray) -> np.ndarray:
    """Halve both sides by adding up each 2 x 2 square. `_factors` turns the sums into means."""
    sums = np.empty((3, planes.shape[1] // 2, planes.shape[2] // 2), np.float32)
    _sum_fours(planes, sums)
    return sums


# An image's planes are its bytes at the finest stage, and sums of them at the others.
_PLANES = (reads("uint8", 3), reads("float32", 3))


def _adder(lanes: int) -> Any:
    """Generate the code that sums `lanes` adjacent 2 x 2 squares."""

    @vector_code
    def add(planes: Memory, sums: Memory, channel: Value, y: Value, x: Value) -> None:
        upper, lower = (planes.load((channel, y * 2 + i, x * 2), 2 * lanes).to_float() for i in range(2))
        left, right = ((upper + lower).shuffle(range(side, 2 * lanes, 2)) for side in range(2))
        sums.store((channel, y, x), left + right)

    return add


_add_eights = _adder(8)
_add_single = _adder(1)


@kernel(*[(planes, writes("float32", 3)) for planes in _PLANES])
def _sum_fours(planes: np.ndarray, sums: np.ndarray) -> None:
    _, height, width = sums.shape
    for channel in range(3):
        for y in range(height):
            for x in range(width // 8):
                _add_eights(planes, sums, channel, y, 8 * x)
            for x in range(width - width % 8, width):
                _add_single(planes, sums, channel, y, x)


def _square(planes: Memory, channel: Value, y: Value, x: Value, side: int) -> Value:
    return concatenate([planes.load((channel, y + line, x), side) for line in range(side)]).to_float()


def _tile_blender(side: int, whole_lines: bool = False) -> Any:
    """Generate the code that blends one channel of a `side` x `side` tile, in each patch of a row of patches.

    Each line of the tile becomes a run of `side` entries in a token. With `whole_lines`, the tile is a whole
    4 x 4 patch. Its runs then fill exactly one cache line, which is written with a streaming store.
    """

    @vector_code
    def blend(
        fine: Memory,
        coarse: Memory,
        noise: Memory,
        factors: Memory,
        inputs: Memory,
        targets: Memory,
        patch_size: Value,
        grid: Value,
        row: Value,
        channel: Value,
        top: Value,
        left: Value,
    ) -> None:
        spread = [[factors.load((out, i), 1).shuffle([0] * side**2) for i in range(4)] for out in range(2)]
        half = (side + 1) // 2
        # For each pixel of the square, the coarse pixel that covers it.
        doubling = [y // 2 * half + x // 2 for y in range(side) for x in range(side)]
        # For each line of the square, where its run starts in the token.
        entries = [(channel * patch_size + top + line) * patch_size + left for line in range(side)]
        with grid.times() as column:
            y = row * patch_size + top
            x = column * patch_size + left
            token = row * grid + column
            sharp = _square(fine, channel, y, x, side)
            blurred = _square(coarse, channel, y >> 1, x >> 1, half).shuffle(doubling)
            normal = concatenate([noise.load((token, entry), side) for entry in entries])
            for out, (of_fine, of_coarse, of_noise, constant) in zip((inputs, targets), spread, strict=True):
                values = (sharp * of_fine + constant) + (blurred * of_coarse + normal * of_noise)
                if whole_lines:
                    out.stream((token, entries[0]), values)
                    continue
                for line, entry in enumerate(entries):
                    out.store((token, entry), values.shuffle(range(line * side, (line + 1) * side)))

    return blend


_blend_1 = _tile_blender(1)
_blend_2 = _tile_blender(2)
_blend_4 = _tile_blender(4)
_blend_patch_4 = _tile_blender(4, whole_lines=True)
_BLEND_TYPES_AFTER_FINE = (
    reads("float32", 3),  # coarse
    reads("float32", 2),  # noise
    reads("float32", 2),  # factors
    types.int64,  # patch_size
    writes("float32", 2),  # inputs
    writes("float32", 2),  # targets
)


@kernel(*[(planes, *_BLEND_TYPES_AFTER_FINE) for planes in _PLANES])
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
    # The largest square that tiles a patch.
    if patch_size % 4 == 0:
        side = 4
    elif patch_size % 2 == 0:
        side = 2
    else:
        side = 1
    same = (fine, coarse, noise, factors, inputs, targets, patch_size, grid)
    for row in range(grid):
        for channel in range(3):
            for top in range(0, patch_size, side):
                for left in range(0, patch_size, side):
                    if patch_size == 4:
                        _blend_patch_4(*same, row, channel, top, left)
                    elif side == 4:
                        _blend_4(*same, row, channel, top, left)
                    elif side == 2:
                        _blend_2(*same, row, channel, top, left)
                    else:
                        _blend_1(*same, row, channel, top, left)


def unpack_pictures(
    batch: Mapping[str, Any], count: int, schedule: Schedule, resolution: int, patch_size: int
) -> dict[str, list[np.ndarray]]:
    """Recover the clean image at its stage, and the noisy input, of each of the first `count` samples."""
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
    """Solve the equations of `_factors` for the fine image, given the input and the target (`velocity`)."""
    start = noisy - t * velocity
    end = noisy + (1 - t) * velocity
    # In this mix the noise cancels, which leaves `of_fine * fine - of_coarse * coarse`.
    mixed = (1 - a) * end - (1 - b) * start
    of_fine = (1 - a) * b
    of_coarse = (1 - b) * a
    # `coarse` is the 2 x 2 average of `fine`, so the 2 x 2 average of `mixed` is a multiple of `coarse`.
    half = len(mixed) // 2
    coarse = mixed.reshape(half, 2, half, 2, 3).mean((1, 3)) / (of_fine - of_coarse)
    return np.asarray((mixed + of_coarse * coarse.repeat(2, 0).repeat(2, 1)) / of_fine)


def _eight_bits(signed: np.ndarray) -> np.ndarray:
    return np.rint((signed / 2 + 0.5).clip(0, 1) * 255).astype(np.uint8)
