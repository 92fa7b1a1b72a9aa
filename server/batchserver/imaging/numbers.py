"""Geometric operations on arrays that 8 bits cannot hold: integer labels, and float32 values from 0 to 1.

An array has the shape `[H, W, C]`. Each operation moves its pixels to the same places as it moves those of a
`Picture`, so a mask or a depth map stays aligned with its photograph. Integers are labels, and are only
copied. Floats are interpolated by Pillow.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from batchserver.imaging import operations
from batchserver.imaging.picture import Box, nearest_indices

_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}


def moved(numbers: np.ndarray, operation: Any) -> np.ndarray:
    """Apply a `Resize`, `Crop`, `Pad`, flip or warp to the array. The result may be a view of `numbers`."""
    if isinstance(operation, operations.HorizontalFlip):
        return numbers[:, ::-1]
    if isinstance(operation, operations.VerticalFlip):
        return numbers[::-1]
    if isinstance(operation, operations.Crop):
        return _cropped(numbers, operation.box, (0, 0, 0))
    if isinstance(operation, operations.Padding):
        left, top, right, bottom = operation.sides
        if operation.mode == "constant":
            box = Box(-left, -top, left + numbers.shape[1] + right, top + len(numbers) + bottom)
            return _cropped(numbers, box, operation.fill)
        return np.pad(numbers, ((top, bottom), (left, right), (0, 0)), operation.mode)
    if hasattr(operation, "matrix"):
        return _warped(numbers, operation)
    height = operation.height
    width = operation.width
    if numbers.shape[:2] == (height, width):
        return numbers
    if operation.filter == "nearest":
        return numbers[nearest_indices(len(numbers), height)].take(
            nearest_indices(numbers.shape[1], width), 1
        )
    return _by_channel(
        numbers, lambda plane, channel: plane.resize((width, height), _FILTERS[operation.filter])
    )


def _cropped(numbers: np.ndarray, box: Box, fill: tuple[int, ...]) -> np.ndarray:
    inside = box.within(numbers.shape[1], len(numbers))
    if inside == box:
        return box.cut(numbers)
    numbers, filler = _widened_for_fill(numbers, fill)
    padded = np.full((box.height, box.width, len(filler)), filler)
    if inside.width > 0 and inside.height > 0:
        place = inside._replace(left=inside.left - box.left, top=inside.top - box.top)
        place.cut(padded)[:] = inside.cut(numbers)
    return padded


def _warped(numbers: np.ndarray, warp: Any) -> np.ndarray:
    numbers, filler = _widened_for_fill(numbers, warp.fill)
    resample = _FILTERS[warp.interpolation]

    def transform(plane: Image.Image, channel: int) -> Image.Image:
        fill = filler[channel].item()
        size = warp.size or plane.size
        return plane.transform(size, Image.Transform.AFFINE, warp.matrix, resample, fillcolor=fill)

    return _by_channel(numbers, transform)


def _widened_for_fill(numbers: np.ndarray, fill: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Convert the array and `fill` to a common type and number of channels. `fill` is in 8-bit levels."""
    filler = np.array(fill, np.float32) / 255 if numbers.dtype.kind == "f" else np.array(fill, np.int32)
    channels = numbers.shape[2] if len(set(fill)) == 1 else 3
    widened = numbers.astype(filler.dtype, copy=False)
    return np.broadcast_to(widened, (*numbers.shape[:2], channels)), filler[:channels]


def _by_channel(numbers: np.ndarray, function: Callable[[Image.Image, int], Image.Image]) -> np.ndarray:
    planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(numbers, -1, 0)]
    result = np.stack([np.asarray(function(plane, channel)) for channel, plane in enumerate(planes)], -1)
    # Bicubic and Lanczos filters overshoot at edges.
    return result.clip(0, 1) if result.dtype.kind == "f" else result
