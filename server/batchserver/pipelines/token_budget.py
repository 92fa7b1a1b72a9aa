"""How many tokens an image may use, from the detail that it holds."""

import math

import numpy as np

_GREY_WEIGHTS = (9798, 19235, 3735)


def laplacian_variance(pixels: np.ndarray) -> float:
    """The population variance of the four-neighbour Laplacian of an RGB image's grey."""
    weighted = np.full(pixels.shape[:2], 1 << 14, np.int32)
    for channel, weight in enumerate(_GREY_WEIGHTS):
        weighted += np.multiply(pixels[..., channel], weight, dtype=np.int32)
    grey = np.pad((weighted >> 15).astype(np.int16), 1, mode="reflect")
    response = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:] - 4 * grey[1:-1, 1:-1]
    # Sums of integers are exact, so every CPU gives the same variance and the same budget.
    total = int(response.sum(dtype=np.int64))
    squares = int(np.square(response, dtype=np.int32).sum(dtype=np.int64))
    return (response.size * squares - total * total) / response.size**2


def tanh_length(variance: float, center: float, spread: float, least: int, most: int) -> int:
    return round(least + (1 + math.tanh(2 * (variance - center) / spread)) / 2 * (most - least))


def piecewise_length(variance: float, center: float, least: int, mean: int, most: int) -> int:
    if variance <= center:
        length = least + (mean - least) * variance / center
    else:
        length = mean + (most - mean) * (variance - center) / center
    return round(min(max(length, least), most))
