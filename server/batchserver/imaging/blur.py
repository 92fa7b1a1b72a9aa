"""torchvision's Gaussian blur. It mirrors the image at its edges, sums in float32 and rounds once.

torchvision applies a two-dimensional kernel. This module blurs vertically and then horizontally, which gives
the same sums except for their last bits. So an occasional pixel differs by one level.
"""

import math

import numpy as np
from numpy import float32, int32, uint8

from batchserver.simd.compiler import kernel, reads, subroutine, writes

# Weights further out than this many deviations add up to under a hundredth of a level, and are left out.
_REACH = 4.5


def gaussian_blur(pixels: np.ndarray, kernel_width: int, kernel_height: int, sigma: float) -> np.ndarray:
    """Return a blurred copy of the image. `kernel_width` and `kernel_height` must be odd."""
    height, width, _ = pixels.shape
    across = _weights(kernel_width, sigma)
    down = _weights(kernel_height, sigma)
    rows = np.ascontiguousarray(pixels).reshape(height, -1)
    margins = 2 * (len(across) - 1)
    line = np.empty(3 * (width + margins), float32)
    out = np.empty(rows.shape, uint8)
    _blur(rows, across, down, line, np.empty(3 * width, float32), out)
    return out.reshape(pixels.shape)


def _weights(size: int, sigma: float) -> np.ndarray:
    """Return one half of the normalised kernel, indexed by the distance from its centre."""
    radius = min(size // 2, int(_REACH * sigma + 0.5))
    bell = [math.exp(-0.5 * (distance / sigma) ** 2) for distance in range(radius + 1)]
    total = 2 * math.fsum(bell) - bell[0]
    return np.array([weight / total for weight in bell], float32)


@subroutine
def _mirrored(index: int, length: int) -> int:
    """Reflect an index into the image, as often as needed and without repeating the edge pixel."""
    if 0 <= index < length:
        return index
    last = length - 1
    return last - abs(last - index % max(2 * last, 1))


_WEIGHTS = reads("float32", 1)
_SCRATCH = writes("float32", 1)


@kernel((reads("uint8", 2), _WEIGHTS, _WEIGHTS, _SCRATCH, _SCRATCH, writes("uint8", 2)))
def _blur(
    rows: np.ndarray,
    across: np.ndarray,
    down: np.ndarray,
    line: np.ndarray,
    totals: np.ndarray,
    out: np.ndarray,
) -> None:
    """`line` holds a row between the two passes, with a margin at each end. `totals` holds it after them."""
    height, length = rows.shape
    width = length // 3
    radius = len(across) - 1
    middle = line[3 * radius :]
    for row in range(height):
        weight = down[0]
        for i in range(length):
            middle[i] = weight * float32(rows[row, i])
        for distance in range(1, len(down)):
            weight = down[distance]
            above = rows[_mirrored(row - distance, height)]
            below = rows[_mirrored(row + distance, height)]
            for i in range(length):
                middle[i] += weight * float32(int32(above[i] + below[i]))

        for distance in range(1, radius + 1):
            for column in (-distance, width - 1 + distance):
                inside = _mirrored(column, width)
                for channel in range(3):
                    line[3 * (radius + column) + channel] = middle[3 * inside + channel]

        weight = across[0]
        for i in range(length):
            totals[i] = weight * middle[i]
        for distance in range(1, radius + 1):
            weight = across[distance]
            left = line[3 * (radius - distance) :]
            right = line[3 * (radius + distance) :]
            for i in range(length):
                totals[i] += weight * (left[i] + right[i])
        for i in range(length):
            out[row, i] = uint8(int32(totals[i] + float32(0.5)))
