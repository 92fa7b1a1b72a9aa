"""Geometric operations as values: one resize, crop, padding or flip whose numbers are all known.

A recipe's step draws its random parameters and produces operations. Because an operation is a plain value,
it can be recorded and applied again, so a mask or every frame of a video can get the geometry of the first
image. `apply` performs it on a `Picture`, and `numbers.moved` performs it on an array of labels or floats.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from batchserver.imaging.picture import BLACK, Box, Colour, Interpolation, PaddingMode, Picture


class Operation(ABC):
    @abstractmethod
    def apply(self, picture: Picture) -> Picture: ...


@dataclass(frozen=True)
class Resample(Operation):
    """Resample to exactly this size, even if that changes the aspect ratio."""

    height: int
    width: int
    filter: Interpolation

    @classmethod
    def to_cover(cls, picture: Picture, height: int, width: int, filter: Interpolation) -> "Resample":
        """Scale `picture` to the smallest size from which a crop of `height` by `width` can be taken."""
        scale = max(width / picture.width, height / picture.height)
        return cls(round(picture.height * scale), round(picture.width * scale), filter)

    def apply(self, picture: Picture) -> Picture:
        return picture.resized(self.width, self.height, self.filter)


@dataclass(frozen=True)
class Crop(Operation):
    box: Box

    def apply(self, picture: Picture) -> Picture:
        return picture.cropped(*self.box)


@dataclass(frozen=True)
class Padding(Operation):
    sides: tuple[int, int, int, int]
    """The widths of the left, top, right and bottom borders."""
    mode: PaddingMode = "constant"
    fill: Colour = BLACK

    def apply(self, picture: Picture) -> Picture:
        return picture.padded(self.sides, self.mode, self.fill)


@dataclass(frozen=True)
class HorizontalFlip(Operation):
    def apply(self, picture: Picture) -> Picture:
        return picture.flipped()


@dataclass(frozen=True)
class VerticalFlip(Operation):
    def apply(self, picture: Picture) -> Picture:
        return picture.flipped_vertically()
