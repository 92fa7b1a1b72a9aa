"""Guesses which columns are pictures, and how to map their values to colours."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from batchserver.status.sheets.columns import Columns

MAX_PANELS = 3
_MAX_CHANNELS = 64
_MIN_PLANE_SIDE = 8
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])
_IMAGENET_LOWEST = -2.12
_IMAGENET_HIGHEST = 2.64
_SLACK = 0.05  # resampling overshoots a range a little


@dataclass(frozen=True)
class Panel:
    """One column as uint8 `[H, W, 3]` pictures, by sample."""

    path: str
    label: str
    pictures: dict[int, np.ndarray]


def guess_panels(columns: Columns, count: int) -> list[Panel]:
    """Choose images, latents and masks of the same size, or else one matrix, such as an embedding."""
    images: dict[str, dict[int, np.ndarray]] = {}
    matrices: dict[str, dict[int, np.ndarray]] = {}
    for path, column in columns.items():
        for sample, value in column.items():
            array = _channels_last(value) if sample < count else None
            if array is None:
                continue
            if array.ndim == 3:
                images.setdefault(path, {})[sample] = array
            else:
                matrices.setdefault(path, {})[sample] = array[..., None]
    sizes = {image.shape[:2] for column in images.values() for image in column.values()}
    masks = {
        path: column
        for path, column in matrices.items()
        if path not in images and _first(column).shape[:2] in sizes
    }
    chosen = [*images.items(), *masks.items()][:MAX_PANELS]
    if not chosen:
        chosen = list(matrices.items())[:1]
    return [_panel(path, column) for path, column in chosen]


def _first(column: dict[int, np.ndarray]) -> np.ndarray:
    return next(iter(column.values()))


def _channels_last(value: object) -> np.ndarray | None:
    """Return the value as `[H, W, C]` or `[H, W]`, if it can be drawn. A clip gives its first frame."""
    if not isinstance(value, np.ndarray) or not value.size or value.ndim < 2:
        return None
    if value.ndim == 2:
        return value if min(value.shape) >= _MIN_PLANE_SIDE else None
    array = value
    while array.ndim > 3:
        array = array[:, 0] if _is_channels_then_time(array.shape) else array[0]
    if not _ends_in_channels(array.shape):
        array = np.moveaxis(array, 0, 2)
    height, width, channels = array.shape
    if channels > _MAX_CHANNELS or min(height, width) == 1:
        return array[..., 0]
    return array


def _is_channels_then_time(shape: tuple[int, ...]) -> bool:
    """Return whether the shape is `[3, T, H, W]`, rather than three images of `[C, H, W]` or `[H, W, C]`."""
    return len(shape) == 4 and shape[0] == 3 and shape[1] not in (1, 3) and shape[3] not in (1, 3)


def _ends_in_channels(shape: tuple[int, ...]) -> bool:
    first, middle, last = shape
    if last == 3:
        return True
    if first in (1, 3):
        return False
    return last == 1 or (last < first and (last == 4 or middle == first))


def _panel(path: str, images: dict[int, np.ndarray]) -> Panel:
    dtype = _first(images).dtype
    channels = _first(images).shape[2]
    is_image = channels in (1, 3) or (channels == 4 and dtype == np.uint8)
    to_unit = _known_scale(images.values(), dtype, channels) if is_image else None
    label = path
    if to_unit is None:
        to_unit = _stretched
        label += " (stretched)" if is_image else " (false colour)"
    pictures = {
        sample: _as_rgb(to_unit(image[..., :3].astype(np.float32))) for sample, image in images.items()
    }
    return Panel(path, label, pictures)


def _known_scale(
    images: Iterable[np.ndarray], dtype: np.dtype, channels: int
) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return a function that maps the values to [0, 1], if their range is a common one.

    The range is taken over all samples, because one bright image in [-1, 1] may have no negative value.
    """
    if dtype == np.uint8 and channels > 1:
        return lambda values: values / 255
    finite = [image[np.isfinite(image)] for image in images]
    low = min((values.min() for values in finite if values.size), default=0)
    high = max((values.max() for values in finite if values.size), default=0)
    if low >= -_SLACK and high <= 1 + _SLACK:
        return lambda values: values
    if low >= -1 - _SLACK and high <= 1 + _SLACK:
        return lambda values: values / 2 + 0.5
    if low >= 0 and 64 <= high <= 255:
        return lambda values: values / 255
    if channels == 3 and _IMAGENET_LOWEST - _SLACK <= low < 0 and high <= _IMAGENET_HIGHEST + _SLACK:
        return lambda values: values * _IMAGENET_STD + _IMAGENET_MEAN
    return None


def _stretched(values: np.ndarray) -> np.ndarray:
    """Scale each channel to [0, 1] by its own range, ignoring outliers."""
    values = np.nan_to_num(values, posinf=0, neginf=0).astype(np.float64)
    low, high = np.percentile(values, (1, 99), axis=(0, 1))
    # In a sparse channel the outliers are all that there is to see.
    is_sparse = high <= low
    low = np.where(is_sparse, values.min((0, 1)), low)
    high = np.where(is_sparse, values.max((0, 1)), high)
    return (values - low) / np.where(high > low, high - low, 1)


def _as_rgb(unit: np.ndarray) -> np.ndarray:
    """Convert one to three channels in [0, 1] to uint8 `[H, W, 3]`."""
    levels = np.rint(np.nan_to_num(unit).clip(0, 1) * 255).astype(np.uint8)
    return levels[..., np.arange(3) % levels.shape[2]]
