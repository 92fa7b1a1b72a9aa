"""Resizing, with Pillow's pixels."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

Filter = Literal["bicubic", "lanczos", "box"]


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


def resample(pixels: np.ndarray, width: int, height: int, filter: Filter, box: Box) -> np.ndarray:
    resized = Image.fromarray(pixels).resize((width, height), Image.Resampling[filter.upper()])
    return box.cut(np.array(resized))
