"""Chains of image operations that compute only the pixels that are left at the end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchserver.draws import Draws
from batchserver.errors import BadRecord
from batchserver.imaging.decode import EncodedImage
from batchserver.imaging.resample import Box, Filter, resample


@dataclass(frozen=True)
class Picture:
    """An immutable RGB image. Nothing is decoded or resampled until `pixels`."""

    width: int
    height: int
    _render: Callable[[Box], np.ndarray]

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Picture":
        return cls(pixels.shape[1], pixels.shape[0], lambda box: box.cut(pixels))

    @classmethod
    def encoded(cls, image: EncodedImage) -> "Picture":
        return cls(image.width, image.height, lambda box: box.cut(image.decode()))

    def resized(self, width: int, height: int, filter: Filter) -> "Picture":
        return Picture(width, height, lambda box: resample(self.pixels(), width, height, filter, box))

    def resized_shorter(self, side: int, filter: Filter) -> "Picture":
        if self.width <= self.height:
            return self.resized(side, int(side * self.height / self.width), filter)
        return self.resized(int(side * self.width / self.height), side, filter)

    def adm_cropped(self, side: int) -> "Picture":
        picture = self
        while min(picture.width, picture.height) >= 2 * side:
            picture = picture.resized(picture.width // 2, picture.height // 2, "box")
        scale = side / min(picture.width, picture.height)
        picture = picture.resized(round(picture.width * scale), round(picture.height * scale), "bicubic")
        return picture.cropped((picture.width - side) // 2, (picture.height - side) // 2, side, side)

    def cropped(self, left: int, top: int, width: int, height: int) -> "Picture":
        def render(box: Box) -> np.ndarray:
            pad = max(0, -left, -top, left + width - self.width, top + height - self.height)
            padded = np.pad(self.pixels(), ((pad, pad), (pad, pad), (0, 0)))
            return box.cut(Box(left + pad, top + pad, width, height).cut(padded))

        return Picture(width, height, render)

    def centre_cropped(self, width: int, height: int) -> "Picture":
        def offset(side: int, crop: int) -> int:
            return round((side - crop) / 2) if crop <= side else -((crop - side) // 2)

        return self.cropped(offset(self.width, width), offset(self.height, height), width, height)

    def randomly_cropped(self, width: int, height: int, draws: Draws) -> "Picture":
        if width > self.width or height > self.height:
            raise BadRecord(f"it is {self.width} x {self.height}, smaller than the {width} x {height} crop")
        top = draws.below(self.height - height + 1)
        return self.cropped(draws.below(self.width - width + 1), top, width, height)

    def flipped(self) -> "Picture":
        return Picture(self.width, self.height, lambda box: box.cut(self.pixels()[:, ::-1]))

    def pixels(self) -> np.ndarray:
        """uint8 `[height, width, 3]`, C-contiguous and the caller's own. May raise `BadRecord`."""
        return np.array(self._render(Box(0, 0, self.width, self.height)), order="C")
