"""Chooses how many tokens an image may use. Its amount of detail is the variance of its Laplacian."""

import math

import numpy as np

from batchserver.simd.compiler import kernel, reads, writes


def laplacian_variance(pixels: np.ndarray) -> float:
    """Convert an RGB image to grey, and return the population variance of its four-neighbour Laplacian."""
    grey = np.empty(pixels.shape[:2], np.uint8)
    _to_grey(np.ascontiguousarray(pixels).reshape(grey.size * 3), grey.reshape(-1))
    # Sums of integers are exact, so every CPU gives the same variance and the same budget.
    total, squares = _response_sums(np.pad(grey, 1, mode="reflect"))
    return (grey.size * squares - total * total) / grey.size**2


@kernel((reads("uint8", 1), writes("uint8", 1)))
def _to_grey(rgb: np.ndarray, grey: np.ndarray) -> None:
    for i in range(len(grey)):
        grey[i] = (9798 * rgb[3 * i] + 19235 * rgb[3 * i + 1] + 3735 * rgb[3 * i + 2] + 16384) >> 15


@kernel((reads("uint8", 2),))
def _response_sums(padded: np.ndarray) -> tuple[int, int]:
    """Return the sum of the Laplacian's values and the sum of their squares."""
    total = squares = 0
    for y in range(len(padded) - 2):
        above = padded[y]
        row = padded[y + 1]
        below = padded[y + 2]
        for x in range(len(row) - 2):
            response = np.int32(above[x + 1]) + below[x + 1] + row[x] + row[x + 2] - 4 * row[x + 1]
            total += response
            squares += response * response
    return total, squares


def tanh_length(variance: float, center: float, spread: float, least: int, most: int) -> int:
    return round(least + (1 + math.tanh(2 * (variance - center) / spread)) / 2 * (most - least))


def piecewise_length(variance: float, center: float, least: int, mean: int, most: int) -> int:
    if variance <= center:
        length = least + (mean - least) * variance / center
    else:
        length = mean + (most - mean) * (variance - center) / center
    return round(min(max(length, least), most))
