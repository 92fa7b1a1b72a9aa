"""The horizontal and vertical passes of a resize, with Pillow's arithmetic, in blocks of 32 bytes.

The vertical pass adds up whole rows, which suits SIMD. The horizontal pass transposes a strip of 32 rows,
which is small enough to stay in the CPU's cache, runs the vertical pass on it, and transposes the result.
While a strip is transposed, its columns can be reordered at no cost. So the horizontal pass also mirrors the
image and separates its channels. The weights come from `filters`.

The kernels check no bounds and cannot process a partial block. Instead, the last block of a row or strip
overlaps the one before it, and the Python functions pad any image that is smaller than one block.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from batchserver.imaging.filters import AXIS_TYPES, LOW_BITS, WEIGHT_BITS, Axis, weigh
from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, scratch_rows, subroutine_of, writes
from batchserver.simd.vectors import INT8, INT16, INT32, INT64, Memory, Value, Variable, vector_code

BLOCK = 32
_FAST_BITS = WEIGHT_BITS - LOW_BITS
_ONE = 1 << _FAST_BITS


def resize(
    pixels: np.ndarray,
    across: Axis,
    down: Axis,
    height_first: bool,
    exact: bool,
    mirrored: bool,
    out: np.ndarray,
) -> None:
    """Resize the inputs of both axes, uint8 `[H, W, 3]`, into `out`, which is a result of `as_planes`."""
    if _resize(pixels, *across, *down, height_first, exact, mirrored, out):
        return
    height, width, _ = pixels.shape
    planes, rows, row_bytes = out.shape
    _, _, _, columns, _, _ = across
    # A window has an even number of taps, so it may pass the last input by one.
    source = np.zeros((max(height + 1, BLOCK), max(width + 1, BLOCK), 3), np.uint8)
    source[:height, :width] = pixels
    padded = np.empty((planes, max(rows, BLOCK), 3 // planes * max(columns, BLOCK)), np.uint8)
    if not _resize(source, *across, *down, height_first, exact, mirrored, padded):
        raise ValueError(f"cannot resize {list(pixels.shape)} into {list(out.shape)} by {across} and {down}")
    out[:] = padded[:, :rows, :row_bytes]


def _row_blender(parts: int, fixed_pairs: int = 0) -> Any:
    """Generate the code for one output row. The weights have one part (fast) or two (exact).

    With `fixed_pairs`, the code handles only that many pairs of taps, and keeps their weights in registers.
    """

    @vector_code
    def blend(
        source: Memory, top: Value, weights: Memory, pairs: Value, out: Memory, row: Value, width: Value
    ) -> None:
        def weights_of(pair: Value | int) -> list[Value]:
            return [weights.load((part, pair, row), 1).shuffle([0] * 8).view(INT16) for part in range(parts)]

        def add_pair(pair: Value | int, repeated: list[Value]) -> None:
            # One instruction multiplies two neighbouring int16s by two weights and adds the products. So take
            # the rows in pairs, and put each byte next to the one below it, widened with zeros.
            upper = source.load((top + pair * 2, left), BLOCK)
            lower = source.load((top + pair * 2 + 1, left), BLOCK)
            quarters = [
                wide.view(INT16) for both in upper.interleave(lower) for wide in both.interleave(zero)
            ]
            for sums, two_weights in zip(totals, repeated, strict=True):
                for total, quarter in zip(sums, quarters, strict=True):
                    total.value += quarter.multiply_pairs(two_weights)

        in_registers = [weights_of(pair) for pair in range(fixed_pairs)]
        zero = source.load((top, 0), BLOCK).like(0)
        with width.blocks(BLOCK) as left:
            # Each part has 32 sums, in four vectors. The high bits' sums start at a half, for rounding.
            starts = (_ONE // 2, 0)[:parts]
            totals = [[Variable(zero.view(INT32) + start) for _ in range(4)] for start in starts]
            for number, repeated in enumerate(in_registers):
                add_pair(number, repeated)
            if not fixed_pairs:
                with pairs.times() as pair:
                    add_pair(pair, weights_of(pair))

            if parts == 2:
                for high, low in zip(*totals, strict=True):
                    high.value += low.value >> LOW_BITS
            levels = [total.value.signed_shift(_FAST_BITS) for total in totals[0]]
            first_half = levels[0].narrow(levels[1])
            second_half = levels[2].narrow(levels[3])
            out.store((row, left), first_half.narrow(second_half))

    return blend


def _widened(source: Memory, row: Value, left: Value) -> list[Value]:
    block = source.load((row, left), BLOCK)
    return [half.view(INT16) for half in block.interleave(block.like(0))]


# Fast weights add up to exactly one. So a sum is one row plus the weighted differences of the others from it,
# which saves a tap. Most windows of a bilinear resize have two or three.


@vector_code
def _blend_two(source: Memory, top: Value, weights: Memory, out: Memory, row: Value, width: Value) -> None:
    # The weight is negated because twice it may be 2**15, which only a negative int16 can hold.
    weight = weights.load((0, 0, row), 1).view(INT16).shuffle([1] * 16) * -2
    with width.blocks(BLOCK) as left:
        halves = zip(_widened(source, top, left), _widened(source, top + 1, left), strict=True)
        first, second = (upper + (upper - lower).multiply_rounded(weight) for upper, lower in halves)
        out.store((row, left), first.narrow(second))


@vector_code
def _blend_three(source: Memory, top: Value, weights: Memory, out: Memory, row: Value, width: Value) -> None:
    first_pair, second_pair = (weights.load((0, pair, row), 1).view(INT16) for pair in range(2))
    outer_weights = first_pair.shuffle([0, 2] * 8, second_pair)
    with width.blocks(BLOCK) as left:
        halves = []
        for upper, middle, lower in zip(
            *(_widened(source, top + tap, left) for tap in range(3)), strict=True
        ):
            first, second = (
                (differences.multiply_pairs(outer_weights) + _ONE // 2).signed_shift(_FAST_BITS)
                for differences in (upper - middle).interleave(lower - middle)
            )
            halves.append(middle + first.narrow(second))
        out.store((row, left), halves[0].narrow(halves[1]))


_blend_two_pairs = _row_blender(parts=1, fixed_pairs=2)
_blend_fast = _row_blender(parts=1)
_blend_exact = _row_blender(parts=2)


# The types of `source`, `first` and `weights`.
INPUT_TYPES = (reads("uint8", 2, "A"), reads("int64", 1), reads("int32", 3))
_ROWS_TYPE = writes("uint8", 2, "A")
PLANES_TYPE = writes("uint8", 3, "A")


@subroutine_of(*INPUT_TYPES, _ROWS_TYPE)
def blend_rows(source: np.ndarray, first: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    width = source.shape[1]
    parts, most_pairs, _ = weights.shape
    for row in range(len(first)):
        top = first[row]
        if parts == 2:
            _blend_exact(source, top, weights, most_pairs, out, row, width)
            continue
        pairs = most_pairs
        if pairs > 1 and weights[0, pairs - 1, row] == 0:  # Many windows are narrower than the widest.
            pairs -= 1
        last_pair = weights[0, pairs - 1, row]
        if pairs == 1 and last_pair > 0 and (last_pair >> 16) + (last_pair & 0xFFFF) == _ONE:
            _blend_two(source, top, weights, out, row, width)
        elif pairs == 2 and last_pair != 0 and last_pair >> 16 == 0:
            _blend_three(source, top, weights, out, row, width)
        elif pairs == 2:
            _blend_two_pairs(source, top, weights, pairs, out, row, width)
        else:
            _blend_fast(source, top, weights, pairs, out, row, width)


@vector_code
def _transpose_block(source: Memory, top: Value, left: Value, out: Memory) -> None:
    """Transpose 32 rows of 16 bytes. The registers hold them as two 16 x 16 squares side by side."""

    def columns(first: int, count: int) -> Iterator[Value]:
        """Interleave `count` rows. One half is finished before the other, which saves registers."""
        if count == 1:
            yield source.load((top + first, left), 16).joined(source.load((top + first + 16, left), 16))
            return
        half = count // 2
        element = {1: INT8, 2: INT16, 4: INT32, 8: INT64}[half]
        for upper, lower in zip(list(columns(first, half)), list(columns(first + half, half)), strict=True):
            yield from upper.view(element).interleave(lower.view(element))

    for i, column in enumerate(columns(0, 16)):
        out.store((left + i, top), column.view(INT8))


@subroutine_of(INPUT_TYPES[0], _ROWS_TYPE)
def transpose(source: np.ndarray, out: np.ndarray) -> None:
    height, width = source.shape
    for top in range(0, height, BLOCK):
        for left in range(0, width, 16):
            _transpose_block(source, min(top, height - BLOCK), min(left, width - 16), out)


@subroutine_of(*INPUT_TYPES, types.int64, types.boolean, PLANES_TYPE)
def blend_columns(
    source: np.ndarray, first: np.ndarray, weights: np.ndarray, channels: int, mirrored: bool, out: np.ndarray
) -> None:
    planes, _, row_bytes = out.shape
    # A transposed strip has a row for each column of bytes. A pixel's channels are blended as one long row.
    before = scratch_rows(source.shape[1], BLOCK)
    after = scratch_rows(planes * row_bytes, BLOCK)
    columns_before = before.reshape(-1, channels * BLOCK)
    columns_after = after.reshape(-1, channels * BLOCK)[: len(first)][:: -1 if mirrored else 1]
    by_plane = after.reshape(row_bytes, planes, BLOCK)
    for start in range(0, len(source), BLOCK):
        top = min(start, len(source) - BLOCK)
        transpose(source[top : top + BLOCK], before)
        blend_rows(columns_before, first, weights, columns_after)
        for plane in range(planes):
            transpose(by_plane[:, plane], out[plane, top : top + BLOCK])


@kernel((reads("uint8", 3, "A"), *AXIS_TYPES, *AXIS_TYPES, *[types.boolean] * 3, PLANES_TYPE))
def _resize(
    pixels: np.ndarray,
    x_scale: float,
    x_reach: float,
    left: int,
    width: int,
    x_lowest: int,
    x_length: int,
    y_scale: float,
    y_reach: float,
    top: int,
    height: int,
    y_lowest: int,
    y_length: int,
    height_first: bool,
    exact: bool,
    mirrored: bool,
    out: np.ndarray,
) -> bool:
    """Return False, and do nothing, if an array is too small or the pixels of a row are not contiguous."""
    planes, rows, row_bytes = out.shape
    columns = planes * row_bytes // 3
    if len(pixels) < max(y_length, BLOCK) or pixels.shape[1] < max(x_length, BLOCK):
        return False
    if rows < max(height, BLOCK) or columns < max(width, BLOCK):
        return False
    if pixels.shape[2] != 3 or pixels.strides[1] != 3 or pixels.strides[2] != 1:
        return False
    source = as_strided(pixels, (len(pixels), 3 * pixels.shape[1]), (pixels.strides[0], 1))
    x_first, x_weights = weigh(x_scale, x_reach, left, width, x_lowest, x_length, exact)
    y_first, y_weights = weigh(y_scale, y_reach, top, height, y_lowest, y_length, exact)
    if height_first:
        resized_down = scratch_rows(rows, source.shape[1])
        blend_rows(source, y_first, y_weights, resized_down)
        blend_columns(resized_down, x_first, x_weights, 3, mirrored, out)
    else:
        resized_across = scratch_rows(planes * len(source), row_bytes).reshape(planes, -1, row_bytes)
        blend_columns(source, x_first, x_weights, 3, mirrored, resized_across)
        for plane in range(planes):
            blend_rows(resized_across[plane], y_first, y_weights, out[plane])
    return True
