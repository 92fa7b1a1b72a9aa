"""The two operations that Pillow truncated up to version 13.0, and rounds differently since 13.1.

The colour steps keep the earlier results, so that a batch does not depend on the version of Pillow.
"""

import numpy as np
from PIL import Image


def blend(first, second, alpha):
    start, end = np.asarray(first, np.float32), np.asarray(second, np.float32)
    return Image.fromarray((start + np.float32(alpha) * (end - start)).clip(0, 255).astype(np.uint8))


def autocontrast(image):
    bands = []
    for band in image.split():
        low, high = band.getextrema()
        if low < high:
            scale = 255 / (high - low)
            band = band.point([min(max(int(level * scale - low * scale), 0), 255) for level in range(256)])
        bands.append(band)
    return Image.merge(image.mode, bands)
