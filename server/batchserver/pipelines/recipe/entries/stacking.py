"""Collating the samples of an image or video entry.

A float32 entry normally stays 8-bit until it reaches the trainer: the batch holds `Pixels`, which carry the
mean and standard deviation of `normalize`. The batch holds a float array only if some sample is floats
already, because a step came after `normalize`, the file had more than 8 bits, or `map` returned floats.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from batchproto.values import Pixels
from batchserver.imaging import stack_images
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.recipe.entries.image_settings import LABEL_DTYPES, ImageSettings


def collate_pictures(
    entry: ImageSettings,
    values: list[Any],
    stack_8_bit: Callable[[ImageSettings, list[np.ndarray], bool], np.ndarray],
) -> Pixels | np.ndarray:
    """Stack the samples' images or clips. `stack_8_bit` has the signature of `stack_8_bit_images`."""
    has_views = isinstance(values[0], list)
    images = [view for views in values for view in views] if has_views else values
    channels_last = entry.channels_last or entry.patchify is not None
    has_floats = any(map(partial(_is_normalized, entry), images))
    if has_floats:
        images = [image if _is_normalized(entry, image) else normalized(entry, image) for image in images]
        data = default_collate(images, entry.name)
        if channels_last:
            data = np.ascontiguousarray(np.moveaxis(data, 1, -1))
    elif entry.dtype in LABEL_DTYPES:
        data = default_collate(images, entry.name)
        data = np.ascontiguousarray(data if channels_last else np.moveaxis(data, -1, 1), entry.dtype)
    else:
        data = stack_8_bit(entry, images, channels_last)
    if entry.patchify:
        data = entry.patchify.patches(data)
    channel_axis = data.ndim - 1 if channels_last else 1
    if has_views:
        data = data.reshape(len(values), -1, *data.shape[1:])
        channel_axis += 1
    if has_floats or entry.dtype != "float32":
        return data
    return _as_pixels(entry, data, channel_axis)


def stack_8_bit_images(entry: ImageSettings, images: list[np.ndarray], channels_last: bool) -> np.ndarray:
    """Stack uint8 `[H, W, 3]` images, and convert them to grey if the entry has one channel."""
    if entry.channels == 3:
        return stack_images(images, channels_first=not channels_last)
    grey = default_collate([np.asarray(Image.fromarray(image).convert("L")) for image in images], entry.name)
    return np.expand_dims(grey, -1 if channels_last else 1)


def normalized(entry: ImageSettings, image: np.ndarray) -> np.ndarray:
    """Convert uint8 `[H, W, 3]` to normalized float32 `[C, H, W]`, as the client converts `Pixels`."""
    data = stack_8_bit_images(entry, [image], channels_last=False)
    return _as_pixels(entry, data, channel_axis=1).widen()[0]


def _is_normalized(entry: ImageSettings, image: Any) -> bool:
    """Return whether a sample is float32 with the channels first. `map` may have returned anything."""
    if entry.dtype != "float32" or getattr(image, "dtype", None) != np.float32:
        return False
    return bool(entry.training_schedule.on_floats) or (image.ndim == 3 and len(image) == entry.channels)


def _as_pixels(entry: ImageSettings, data: np.ndarray, channel_axis: int) -> Pixels:
    if entry.normalize is None:
        return Pixels(data, channel_axis=channel_axis)
    # After `patchify`, the last axis holds the channels of many pixels, so the mean and std are repeated.
    length = data.shape[channel_axis]
    mean = entry.normalize.mean * (length // len(entry.normalize.mean))
    std = entry.normalize.std * (length // len(entry.normalize.std))
    return Pixels(data, mean, std, channel_axis)
