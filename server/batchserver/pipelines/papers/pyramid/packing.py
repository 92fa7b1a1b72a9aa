"""Turns 8-bit images into the noised patches of a pyramid batch, and back again for contact sheets.

At each stage, the *fine* image is the original shrunk to the stage's size, and the *coarse* image is that
halved once more and enlarged again. The model's input and its target are both linear in the fine image, the
coarse image and the noise. So the averaging, the scaling to [-1, 1] and the schedule reduce to four factors
for each of the two, and one pass applies them while writing straight into the batch.

One kernel makes the whole batch. It works through each image in *bands*, which are a few rows of patches, so
that a band's sums and noise are still in the CPU's L1 cache when they are blended.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchserver.core.outgoing import outgoing_array
from batchserver.pipelines.papers.pyramid.schedule import Schedule
from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, subroutine, writes
from batchserver.simd.noise import BLOCK, fill_noise, seeded_generators
from batchserver.simd.vectors import INT8, INT16, INT32, Memory, Value, concatenate, vector_code


def pack(
    images: np.ndarray,
    image_numbers: np.ndarray,
    stages: Sequence[int],
    timestep_indices: Sequence[int],
    noise_seeds: Sequence[tuple[int, int]],
    schedule: Schedule,
    patch_size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and the targets as float32 `[tokens, 3 * patch_size**2]`, one sample after another.

    `images` is uint8 `[B, 3, side, side]`, and must still divide into whole patches at the coarsest stage.
    The sequences have an item for each sample. A sample's noise has the same layout as its tokens.
    """
    halvings = len(schedule.stages) - 1 - np.array(stages, np.int64)
    grids = (images.shape[2] >> halvings) // patch_size
    shape = (int(grids @ grids), 3 * patch_size**2)
    inputs = outgoing_array(shape, np.float32)
    targets = outgoing_array(shape, np.float32)
    factors = _factors(schedule, stages, timestep_indices, halvings)
    seeds = np.array(noise_seeds, np.uint64)
    _pack(images, image_numbers, halvings, factors, seeds, patch_size, inputs, targets)
    return inputs, targets


def _factors(
    schedule: Schedule, stages: Sequence[int], indices: Sequence[int], halvings: np.ndarray
) -> np.ndarray:
    """Return the factors of fine, coarse, noise and 1, for each sample's input and target: `[B, 2, 4]`.

    A stage's path runs from `a * coarse + (1 - a) * noise` to `b * fine + (1 - b) * noise`. The input is
    the point at `t` on it, and the target is its end minus its start.
    """
    a = np.array([schedule.stages[stage].start for stage in stages])
    b = np.array([schedule.stages[stage].end for stage in stages])
    t = schedule.times(indices)
    of_input = (t * b, (1 - t) * a, t * (1 - b) + (1 - t) * (1 - a))
    of_target = (b, -a, a - b)
    # This turns a sum of 8-bit values into their mean in [0, 2]. The constant shifts that to [-1, 1].
    scale = 2 / 255 / 4**halvings
    factors = [
        (fine * scale, coarse * scale / 4, noise, -fine - coarse)
        for fine, coarse, noise in (of_input, of_target)
    ]
    return np.array(factors).transpose(2, 0, 1).astype(np.float32, order="C")


def _square_adder(side: int, lanes: int) -> Any:
    """Generate the code that sums `lanes` adjacent squares. Squares of bytes may have a side of 4, too."""

    @vector_code
    def add(planes: Memory, sums: Memory, channel: Value, y: Value, x: Value) -> None:
        first, *others = (planes.load((channel, y * side + i, x * side), side * lanes) for i in range(side))
        if first.element == INT8:
            # Two neighbouring bytes are added as the halves of one int16, and two of those likewise.
            first, *others = ((row.view(INT16) & 255) + (row.view(INT16) >> 8) for row in (first, *others))
            total = sum(others, first)
            if side == 4:
                total = (total.view(INT32) & 0xFFFF) + (total.view(INT32) >> 16)
        else:
            left, right = (sum(others, first).shuffle(range(start, 2 * lanes, 2)) for start in range(2))
            total = left + right
        sums.store((channel, y, x), total.to_float())

    return add


def _shrinker(side: int, lanes: int) -> Any:
    """Generate a subroutine that sums squares into `sums[:, :height, :width]`, which may be `planes` itself.

    `_factors` turns the sums into means.
    """
    add_many = _square_adder(side, lanes)
    add_one = _square_adder(side, 1)

    def shrink(planes: np.ndarray, sums: np.ndarray, height: int, width: int) -> None:
        for channel in range(3):
            for y in range(height):
                for x in range(width // lanes):
                    add_many(planes, sums, channel, y, lanes * x)
                for x in range(width - width % lanes, width):
                    add_one(planes, sums, channel, y, x)

    return subroutine(shrink)


_halve = _shrinker(2, 16)
_quarter = _shrinker(4, 8)


def _square(planes: Memory, channel: int, y: Value, x: Value, side: int) -> Value:
    return concatenate([planes.load((channel, y + line, x), side) for line in range(side)]).to_float()


def _tile_blender(side: int, whole_lines: bool = False) -> Any:
    """Generate the code that blends a `side` x `side` tile, in each patch of a row of patches.

    Each line of the tile becomes a run of `side` entries in a token. With `whole_lines`, the tile is a whole
    4 x 4 patch. A channel's runs then fill exactly one cache line, which is written with a streaming store.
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
        top: Value,
        left: Value,
    ) -> None:
        spread = [[factors.load((out, i), 1).shuffle([0] * side**2) for i in range(4)] for out in range(2)]
        size = patch_size.like(4) if whole_lines else patch_size  # A constant simplifies the addresses.
        half = (side + 1) // 2
        # For each pixel of the square, the coarse pixel that covers it.
        doubling = [y // 2 * half + x // 2 for y in range(side) for x in range(side)]
        with grid.times() as column:
            y = row * size + top
            x = column * size + left
            token = row * grid + column
            for channel in range(3):
                # For each line of the square, where its run starts in the token.
                entries = [(size * channel + top + line) * size + left for line in range(side)]
                sharp = _square(fine, channel, y, x, side)
                blurred = _square(coarse, channel, y >> 1, x >> 1, half).shuffle(doubling)
                normal = concatenate([noise.load((token, entry), side) for entry in entries])
                for out, (of_fine, of_coarse, of_noise, constant) in zip(
                    (inputs, targets), spread, strict=True
                ):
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


@subroutine
def _blend(
    fine: np.ndarray,
    coarse: np.ndarray,
    noise: np.ndarray,
    factors: np.ndarray,
    patch_size: int,
    grid: int,
    inputs: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Fill the inputs and targets of one band."""
    # The largest square that tiles a patch.
    if patch_size % 4 == 0:
        side = 4
    elif patch_size % 2 == 0:
        side = 2
    else:
        side = 1
    same = (fine, coarse, noise, factors, inputs, targets, patch_size, grid)
    for row in range(len(inputs) // grid):
        for top in range(0, patch_size, side):
            for left in range(0, patch_size, side):
                if patch_size == 4:
                    _blend_patch_4(*same, row, top, left)
                elif side == 4:
                    _blend_4(*same, row, top, left)
                elif side == 2:
                    _blend_2(*same, row, top, left)
                else:
                    _blend_1(*same, row, top, left)


@kernel(
    (
        reads("uint8", 4),  # images
        reads("int64", 1),  # image_numbers
        reads("int64", 1),  # halvings
        reads("float32", 3),  # factors
        reads("uint64", 2),  # seeds
        types.int64,  # patch_size
        writes("float32", 2),  # inputs
        writes("float32", 2),  # targets
    )
)
def _pack(
    images: np.ndarray,
    image_numbers: np.ndarray,
    halvings: np.ndarray,
    factors: np.ndarray,
    seeds: np.ndarray,
    patch_size: int,
    inputs: np.ndarray,
    targets: np.ndarray,
) -> None:
    token_size = inputs.shape[1]
    start = 0
    for sample, number in enumerate(image_numbers):
        shift = halvings[sample]
        side = images.shape[2] >> shift
        grid = side // patch_size
        # A band's noise must be whole blocks, and it must have an even number of lines, to be halved.
        band_rows = max(BLOCK // math.gcd(BLOCK, grid * token_size), 1 + patch_size % 2)
        band_lines = band_rows * patch_size
        noise = np.empty((band_rows * grid, token_size), np.float32)
        coarse = np.empty((3, band_lines // 2, side // 2), np.float32)
        # The fine image is halved in place, after a first step from the bytes.
        left_to_halve = max(shift - 2, 0)
        fine = np.empty((3, band_lines << left_to_halve, side << left_to_halve), np.float32)
        generators = seeded_generators(seeds[sample])
        for top in range(0, side, band_lines):
            lines = min(band_lines, side - top)
            end = start + lines // patch_size * grid
            fill_noise(generators, noise.reshape(-1))
            band = images[number, :, top << shift :]
            rest = (coarse, noise, factors[sample], patch_size, grid, inputs[start:end], targets[start:end])
            start = end
            if shift == 0:
                _halve(band, coarse, lines // 2, side // 2)
                _blend(band, *rest)
                continue
            if shift == 1:
                _halve(band, fine, lines, side)
            else:
                _quarter(band, fine, lines << left_to_halve, side << left_to_halve)
            for left in range(left_to_halve - 1, -1, -1):
                _halve(fine, fine, lines << left, side << left)
            _halve(fine, coarse, lines // 2, side // 2)
            _blend(fine, *rest)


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
