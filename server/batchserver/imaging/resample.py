"""The horizontal and vertical passes of a resize, with Pillow's arithmetic, in blocks of 32 bytes.

The vertical pass adds up whole rows, which suits SIMD. The horizontal pass transposes a strip of 32 rows,
which is small enough to stay in the CPU's cache, runs the vertical pass on it, and transposes the result.
The weights come from `filters`.

The kernels check no bounds and cannot process a partial block. Instead, the last block of a row or strip
overlaps the one before it, and the Python functions pad any input that is smaller than one block.
"""

from typing import Any

import numpy as np
from numba import types

from batchserver.imaging.filters import LOW_BITS, WEIGHT_BITS, Taps
from batchserver.imaging.layout import as_rows
from batchserver.simd.compiler import kernel, reads, scratch_rows, subroutine, writes
from batchserver.simd.vectors import INT16, INT32, Memory, Value, Variable, vector_code

_BLOCK = 32
_BLOCK_PIXELS = 11  # the smallest number of RGB pixels that fills a block


def resample_height(pixels: np.ndarray, taps: Taps) -> np.ndarray:
    source = as_rows(pixels, taps.width, _BLOCK_PIXELS)
    out = np.empty((len(taps.first), source.shape[1]), np.uint8)
    _vertical(source, taps.first, taps.weights, out)
    return out.reshape(len(out), -1, 3)[:, : pixels.shape[1]]


def resample_width(pixels: np.ndarray, taps: Taps) -> np.ndarray:
    source = as_rows(pixels, _BLOCK, max(taps.width, _BLOCK_PIXELS))
    out = np.empty((len(source), 3 * max(len(taps.first), _BLOCK_PIXELS)), np.uint8)
    _horizontal(source, taps.first, taps.weights, 3, out)
    return out.reshape(len(out), -1, 3)[: len(pixels), : len(taps.first)]


def resample_plane_height(plane: np.ndarray, taps: Taps) -> np.ndarray:
    """Like `resample_height`, but for a single channel: uint8 `[H, W]` with contiguous rows."""
    source = _padded_to(plane, taps.width, _BLOCK)
    out = np.empty((len(taps.first), source.shape[1]), np.uint8)
    _vertical(source, taps.first, taps.weights, out)
    return out[:, : plane.shape[1]]


def resample_plane_width(plane: np.ndarray, taps: Taps) -> np.ndarray:
    source = _padded_to(plane, _BLOCK, max(taps.width, _BLOCK))
    out = np.empty((len(source), max(len(taps.first), _BLOCK)), np.uint8)
    _horizontal(source, taps.first, taps.weights, 1, out)
    return out[: len(plane), : len(taps.first)]


def transpose_plane(plane: np.ndarray) -> np.ndarray:
    source = _padded_to(plane, _BLOCK, _BLOCK)
    out = np.empty(source.shape[::-1], np.uint8)
    _transposed(source, out)
    return out[: plane.shape[1], : len(plane)]


def _padded_to(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    if len(plane) >= height and plane.shape[1] >= width:
        return plane
    padded = np.zeros((max(len(plane), height), max(plane.shape[1], width)), np.uint8)
    padded[: len(plane), : plane.shape[1]] = plane
    return padded


def _block_blender(parts: int) -> Any:
    """Generate the code for 32 bytes of an output row. The weights have one part (fast) or two (exact)."""

    @vector_code
    def blend(
        source: Memory, top: Value, left: Value, weights: Memory, pairs: Value, out: Memory, row: Value
    ) -> None:
        zero = source.load((top, left), _BLOCK).like(0)
        # Each part has 32 sums, in four vectors. The high bits' sums start at a half, for rounding.
        half = 1 << (WEIGHT_BITS - LOW_BITS - 1)
        starts = (half, 0)[:parts]
        totals = [[Variable(zero.view(INT32) + start) for _ in range(4)] for start in starts]

        # One instruction multiplies two neighbouring int16s by two weights and adds the products. So take
        # the rows in pairs, and put each byte next to the one below it, widened with zeros.
        with pairs.times() as pair:
            upper = source.load((top + pair * 2, left), _BLOCK)
            lower = source.load((top + pair * 2 + 1, left), _BLOCK)
            quarters = [
                wide.view(INT16) for both in upper.interleave(lower) for wide in both.interleave(zero)
            ]
            for part in range(parts):
                two_weights = weights.load((part, pair, row), 1)
                repeated = two_weights.shuffle([0] * 8).view(INT16)
                for total, quarter in zip(totals[part], quarters, strict=True):
                    total.value += quarter.multiply_pairs(repeated)

        if parts == 2:
            for high, low in zip(*totals, strict=True):
                high.value += low.value >> LOW_BITS
        levels = [total.value.signed_shift(WEIGHT_BITS - LOW_BITS) for total in totals[0]]
        first_half = levels[0].narrow(levels[1])
        second_half = levels[2].narrow(levels[3])
        out.store((row, left), first_half.narrow(second_half))

    return blend


_blend_fast = _block_blender(parts=1)
_blend_exact = _block_blender(parts=2)


@subroutine
def _blend_rows(source: np.ndarray, first: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    width = source.shape[1]
    pairs = weights.shape[1]
    for row in range(len(first)):
        top = first[row]
        for start in range(0, width, _BLOCK):
            left = min(start, width - _BLOCK)
            if len(weights) == 2:
                _blend_exact(source, top, left, weights, pairs, out, row)
            else:
                _blend_fast(source, top, left, weights, pairs, out, row)


@vector_code
def _transpose_block(source: Memory, top: Value, left: Value, out: Memory) -> None:
    """Transpose 32 rows of 16 bytes. The registers hold them as two 16 x 16 squares side by side."""
    rows = [source.load((top + i, left), 16).joined(source.load((top + i + 16, left), 16)) for i in range(16)]
    # Each round moves one bit of a byte's row number into its column number, so four exchange the two.
    for _ in range(4):
        rows = [half for i in range(8) for half in rows[i].interleave(rows[i + 8])]
    for i, row in enumerate(rows):
        out.store((left + i, top), row)


@subroutine
def _transpose(source: np.ndarray, out: np.ndarray) -> None:
    height, width = source.shape
    for top in range(0, height, _BLOCK):
        for left in range(0, width, 16):
            _transpose_block(source, min(top, height - _BLOCK), min(left, width - 16), out)


@kernel((reads("uint8", 2, "A"), writes("uint8", 2)))
def _transposed(source: np.ndarray, out: np.ndarray) -> None:
    _transpose(source, out)


# The types of `source`, `first` and `weights`.
_INPUT = (reads("uint8", 2, "A"), reads("int64", 1), reads("int32", 3))


@kernel((*_INPUT, writes("uint8", 2)))
def _vertical(source: np.ndarray, first: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    _blend_rows(source, first, weights, out)


@kernel((*_INPUT, types.int64, writes("uint8", 2)))
def _horizontal(
    source: np.ndarray, first: np.ndarray, weights: np.ndarray, channels: int, out: np.ndarray
) -> None:
    # A transposed strip has a row for each column of bytes. A pixel's channels are blended as one long row.
    before = scratch_rows(source.shape[1], _BLOCK)
    after = scratch_rows(out.shape[1], _BLOCK)
    columns_before = before.reshape(-1, channels * _BLOCK)
    columns_after = after.reshape(-1, channels * _BLOCK)
    for start in range(0, len(source), _BLOCK):
        top = min(start, len(source) - _BLOCK)
        _transpose(source[top : top + _BLOCK], before)
        _blend_rows(columns_before, first, weights, columns_after)
        _transpose(after, out[top : top + _BLOCK])
