"""From samples' images to one array."""

from collections.abc import Sequence

import numpy as np

from batchserver.errors import BatchServerError


def stack_images(images: Sequence[np.ndarray], channels_first: bool) -> np.ndarray:
    """uint8 `[B, 3, H, W]` or `[B, H, W, 3]`, from uint8 `[H, W, 3]` images of one size."""
    for image in images:
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape != images[0].shape:
            raise BatchServerError(
                "a sample's image must be a uint8 array [H, W, 3], the same size in a batch"
            )
    stacked = np.stack(images)
    return np.ascontiguousarray(stacked.transpose(0, 3, 1, 2)) if channels_first else stacked
