"""Guessing which columns are pictures, and how their numbers become colours."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from batchserver.status.sheets.columns import Columns

MAX_PANELS = 3
_MAX_CHANNELS = 64
_MIN_PLANE_SIDE = 8
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_SLACK = 0.05  # resampling overshoots a range a little


@dataclass(frozen=True)
class Panel:
    """One column as uint8 `[H, W, 3]` pictures, by sample."""

    path: str
    label: str
    pictures: dict[int, np.ndarray]


def panels_of(columns: Columns, samples: int) -> list[Panel]:
    """Images and latents, and the masks of their size. Failing those, one matrix, such as an embedding."""
    deep, flat = {}, {}
    for path, column in columns.items():
        arrays = {i: _channels_last(value) for i, value in column.items() if i < samples}
        if images := {i: array for i, array in arrays.items() if array is not None and array.ndim == 3}:
            deep[path] = images
        elif planes := {i: array[..., None] for i, array in arrays.items() if array is not None}:
            flat[path] = planes
    sizes = {image.shape[:2] for images in deep.values() for image in images.values()}
    masks = {path: planes for path, planes in flat.items() if next(iter(planes.values())).shape[:2] in sizes}
    chosen = [*deep.items(), *masks.items()][:MAX_PANELS] or list(flat.items())[:1]
    return [_panel(path, images) for path, images in chosen]


def _channels_last(value: object) -> np.ndarray | None:
    """`[H, W, C]`, or `[H, W]`. Of a clip or of several views, the first."""
    if not isinstance(value, np.ndarray) or not value.size or value.ndim < 2:
        return None
    if value.ndim == 2:
        return value if min(value.shape) >= _MIN_PLANE_SIDE else None
    array = value
    while array.ndim > 3:
        is_channels_then_time = array.ndim == 4 and len(array) == 3 and not {1, 3} & {*array.shape[1::2]}
        array = array[:, 0] if is_channels_then_time else array[0]
    first, last = array.shape[0], array.shape[2]
    if first in (1, 3) and last != 3:
        is_last = False
    else:
        is_last = last in (1, 3) or (last < first and (last == 4 or array.shape[1] == first))
    array = array if is_last else np.moveaxis(array, 0, 2)
    return array if array.shape[2] <= _MAX_CHANNELS and min(array.shape[:2]) > 1 else array[..., 0]


def _panel(path: str, images: dict[int, np.ndarray]) -> Panel:
    first = next(iter(images.values()))
    channels = first.shape[2]
    is_latent = channels not in (1, 3) and not (channels == 4 and first.dtype == np.uint8)
    to_unit = None if is_latent else _known_scale(images.values(), first.dtype, channels)
    pictures = {
        i: as_rgb((to_unit or _stretched)(image[..., :3].astype(np.float32))) for i, image in images.items()
    }
    return Panel(
        path, path if to_unit else f"{path} ({'false colour' if is_latent else 'stretched'})", pictures
    )


def _known_scale(
    images: Iterable[np.ndarray], dtype: np.dtype, channels: int
) -> Callable[[np.ndarray], np.ndarray] | None:
    """Judged over all samples: one bright image in [-1, 1] has no negative value."""
    if dtype == np.uint8 and channels > 1:
        return lambda values: values / 255
    finite = [values for image in images if (values := image[np.isfinite(image)]).size]
    low, high = min((v.min() for v in finite), default=0), max((v.max() for v in finite), default=0)
    if low >= -_SLACK and high <= 1 + _SLACK:
        return lambda values: values
    if low >= -1 - _SLACK and high <= 1 + _SLACK:
        return lambda values: values / 2 + 0.5
    if low >= 0 and 64 <= high <= 255:
        return lambda values: values / 255
    if channels == 3 and -2.12 - _SLACK <= low < 0 and high <= 2.64 + _SLACK:
        return lambda values: values * _IMAGENET_STD + _IMAGENET_MEAN
    return None


def _stretched(values: np.ndarray) -> np.ndarray:
    """Each channel over its own range, less the outliers."""
    values = np.nan_to_num(values, posinf=0, neginf=0).astype(np.float64)
    low, high = np.percentile(values, (1, 99), axis=(0, 1))
    is_sparse = high <= low
    low, high = np.where(is_sparse, values.min((0, 1)), low), np.where(is_sparse, values.max((0, 1)), high)
    return (values - low) / np.where(high > low, high - low, 1)


def as_rgb(unit: np.ndarray) -> np.ndarray:
    """uint8 `[H, W, 3]` from one to three channels in [0, 1]."""
    levels = np.rint(np.nan_to_num(unit).clip(0, 1) * 255).astype(np.uint8)
    return levels[..., np.arange(3) % levels.shape[2]]
