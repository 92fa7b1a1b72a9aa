"""Turning the image and video entries of a batch back into 8-bit pictures, for contact sheets."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.entries.image_settings import LABEL_DTYPES
from batchserver.pipelines.recipe.entries.pictures import PictureEntry
from batchserver.pipelines.recipe.packs import array_of

_MAX_VIEWS_SHOWN = 8
_FRAMES_SHOWN = {"first": 0, "1/3": 1 / 3, "2/3": 2 / 3, "last": 1}


def preview_pictures(entry: PictureEntry, batch: dict[str, Any]) -> dict[str, list[Any]]:
    """Return a uint8 `[H, W, 3]` picture of each sample, under the label of each view or frame shown."""
    if not entry.serves_pixels:
        return {}
    value: Any = batch.get(entry.name)
    pictures: dict[str, list[Any]] = defaultdict(list)
    for stacked, size in _uniform_parts(entry, value, batch):
        for label, of_samples in _labelled_pictures(entry, stacked, size).items():
            pictures[label] += of_samples
    return pictures


def _uniform_parts(
    entry: PictureEntry, value: Any, batch: dict[str, Any]
) -> Iterable[tuple[np.ndarray, Size | None]]:
    """Split an entry's value into stacks of equal samples, each with its image size if that is known.

    An ordinary batch is one stack. A pack that mixes shapes gives a stack of one for each sample.
    """
    if isinstance(value, list):
        return [(array_of(sample)[None], None) for sample in value]
    data = array_of(value)
    if entry.patchify and data.ndim == 2:
        side = entry.patchify.size
        sizes = [Size(rows * side, columns * side) for _, rows, columns in batch["grids"].tolist()]
        return zip(np.split(data[None], batch["cu_seqlens"][1:-1], axis=1), sizes, strict=True)
    return [(data, None)]


def _labelled_pictures(entry: PictureEntry, images: np.ndarray, size: Size | None) -> dict[str, list[Any]]:
    is_video = entry.kind == "video"
    if entry.patchify:
        size = size or entry.planned_size(None)
        if size is None:
            return {}  # The patches alone do not show the shape of the image.
        clips = entry.patchify.clips(images, size)
        images = clips if is_video else clips[..., 0, :, :, :]
    elif not entry.channels_last:
        images = np.moveaxis(images, 2 if entry.view_count else 1, -1)
    images = _as_8_bit(entry, images)
    images = np.broadcast_to(images, (*images.shape[:-1], 3))

    if is_video:
        return _frame_strip(entry.name, images[:, 0] if entry.view_count else images)
    if not entry.view_count:
        return {entry.name: list(images)}
    shown = range(min(images.shape[1], _MAX_VIEWS_SHOWN))
    return {f"{entry.name}[{view}]": list(images[:, view]) for view in shown}


def _as_8_bit(entry: PictureEntry, images: np.ndarray) -> np.ndarray:
    """Undo `normalize`, and make labels visible. `images` has its channels last."""
    if images.dtype.kind not in "iu":
        if entry.normalize:
            images = images * np.array(entry.normalize.std, np.float32)
            images += np.array(entry.normalize.mean, np.float32)
        images = np.rint(np.nan_to_num(images).clip(0, 1) * 255).astype(np.uint8)
    is_grey_mask = entry.channels == 1 and (entry.role.is_mask or entry.interpolation == "nearest")
    if entry.dtype in LABEL_DTYPES or (entry.dtype == "uint8" and is_grey_mask):
        return _spread_labels(images)
    return images


def _spread_labels(labels: np.ndarray) -> np.ndarray:
    """Map the labels that occur to evenly spaced grey levels, because 1 and 2 would look as black as 0."""
    present = np.unique(labels)
    if len(present) == 1:
        return labels.clip(0, 255).astype(np.uint8)
    return np.linspace(0, 255, len(present)).astype(np.uint8)[np.searchsorted(present, labels)]


def _frame_strip(name: str, clips: np.ndarray) -> dict[str, list[Any]]:
    """Pick a few frames of each clip. The labels do not depend on the length, since a pack mixes lengths."""
    last = clips.shape[1] - 1
    strip = {}
    for label, share in _FRAMES_SHOWN.items():
        frames = list(clips[:, round(share * last)])
        is_repeat = share > 0 and last == 0
        strip[f"{name} {label}"] = [None] * len(frames) if is_repeat else frames
    return strip
