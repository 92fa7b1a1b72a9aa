"""Geometric steps on arrays that 8 bits cannot hold: integer labels, and float32 values from 0 to 1.

An array has the shape `[H, W, C]`. It takes the same steps as a `Picture`, and each of its pixels ends at the
same place, so a mask or a depth map stays aligned with its photograph. Integers are labels, and are only
copied. Floats are interpolated by Pillow.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from batchserver.imaging import operations
from batchserver.imaging.picture import Box, nearest_indices

_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "box": Image.Resampling.BOX,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


def moved(numbers: np.ndarray, step: Any) -> np.ndarray:
    """Apply a `Resize`, `Crop`, `Pad`, flip or warp to the array. The result may be a view of `numbers`."""
    if isinstance(step, operations.HorizontalFlip):
        return numbers[:, ::-1]
    if isinstance(step, operations.VerticalFlip):
        return numbers[::-1]
    if isinstance(step, operations.Crop):
        return _cropped(numbers, step.box, (0, 0, 0))
    if isinstance(step, operations.Pad):
        left, top, right, bottom = step.sides
        if step.mode == "constant":
            box = Box(-left, -top, left + numbers.shape[1] + right, top + len(numbers) + bottom)
            return _cropped(numbers, box, step.fill)
        return np.pad(numbers, ((top, bottom), (left, right), (0, 0)), step.mode)
    if hasattr(step, "matrix"):
        return _warped(numbers, step)
    height = step.height
    width = step.width
    if numbers.shape[:2] == (height, width):
        return numbers
    if step.filter == "nearest":
        return numbers[nearest_indices(len(numbers), height)].take(
            nearest_indices(numbers.shape[1], width), 1
        )
    return _by_channel(numbers, lambda plane, channel: plane.resize((width, height), _FILTERS[step.filter]))


def _cropped(numbers: np.ndarray, box: Box, fill: tuple[int, ...]) -> np.ndarray:
    inside = box.within(numbers.shape[1], len(numbers))
    if inside == box:
        return box.cut(numbers)
    numbers, filler = _with_room_for(numbers, fill)
    padded = np.full((box.height, box.width, len(filler)), filler)
    if inside.width > 0 and inside.height > 0:
        place = inside._replace(left=inside.left - box.left, top=inside.top - box.top)
        place.cut(padded)[:] = inside.cut(numbers)
    return padded


def _warped(numbers: np.ndarray, warp: Any) -> np.ndarray:
    numbers, filler = _with_room_for(numbers, warp.fill)
    resample = _FILTERS[warp.interpolation]

    def transform(plane: Image.Image, channel: int) -> Image.Image:
        fill = filler[channel].item()
        return plane.transform(plane.size, Image.Transform.AFFINE, warp.matrix, resample, fillcolor=fill)

    return _by_channel(numbers, transform)


def _with_room_for(numbers: np.ndarray, fill: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The array and the fill, with the same type and channels. For floats, `fill` is in 8-bit levels."""
    filler = np.array(fill, np.float32) / 255 if numbers.dtype.kind == "f" else np.array(fill, np.int32)
    channels = numbers.shape[2] if len(set(fill)) == 1 else 3
    widened = numbers.astype(filler.dtype, copy=False)
    return np.broadcast_to(widened, (*numbers.shape[:2], channels)), filler[:channels]


def _by_channel(numbers: np.ndarray, operation: Callable[[Image.Image, int], Image.Image]) -> np.ndarray:
    planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(numbers, -1, 0)]
    result = np.stack([np.asarray(operation(plane, channel)) for channel, plane in enumerate(planes)], -1)
    # Bicubic and Lanczos filters overshoot at edges.
    return result.clip(0, 1) if result.dtype.kind == "f" else result
