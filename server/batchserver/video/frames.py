"""Presents a decoded video frame as a `Picture`.

Converting a whole frame to RGB is costly, so `Frame` first applies any crops, one resize and any further
crops to the planes, and converts only the pixels that remain. Other operations fall back on `Picture`'s
implementation, which starts from that RGB. As with any `Picture`, a pixel's value does not depend on which
box it is rendered in.
"""

import operator
from dataclasses import dataclass, replace

import numpy as np

from batchserver.imaging.decode import check_size
from batchserver.imaging.filters import Filter
from batchserver.imaging.layout import split_channels
from batchserver.imaging.picture import BLACK, Box, Colour, Interpolation, Picture
from batchserver.video.colour import convert
from batchserver.video.planes import Planes

# Encoders round a size to whole blocks, which changes its aspect ratio slightly.
_RATIO_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class _PlanesView:
    """The result of cropping `planes` to `source`, resizing that to `size`, and cropping it to `shown`."""

    planes: Planes
    source: Box
    size: tuple[int, int]
    filter: Filter
    shown: Box
    exact: bool

    @property
    def is_resized(self) -> bool:
        return self.size != (self.source.width, self.source.height)

    def cropped(self, box: Box) -> "_PlanesView":
        shown = box._replace(left=self.shown.left + box.left, top=self.shown.top + box.top)
        return replace(self, shown=shown)

    def write(self, out: np.ndarray) -> None:
        planes = self.planes.planes
        resized = [
            plane.resized(self.source, self.size, self.filter, self.shown, self.exact) for plane in planes
        ]
        convert(resized, self.planes.weights, out)

    def render(self, box: Box) -> np.ndarray:
        pixels = np.empty((box.height, box.width, 3), np.uint8)
        self.cropped(box).write(pixels.transpose(2, 0, 1))
        return pixels


class Frame(Picture):
    """A `Picture` whose pixels come from a video frame's planes."""

    _view: _PlanesView
    _may_resize: bool
    """Whether the next resize can still be applied to the planes."""

    @classmethod
    def of_planes(cls, planes: Planes, width: int, height: int, exact: bool, max_pixels: int) -> "Frame":
        """Show `planes` at `width` x `height`, which is not their own size if the pixels are not square."""
        view = _PlanesView(planes, planes.whole, (width, height), "bicubic", Box(0, 0, width, height), exact)
        return cls._of_view(view, True, exact, max_pixels)

    @classmethod
    def _of_view(cls, view: _PlanesView, may_resize: bool, exact: bool, max_pixels: int) -> "Frame":
        frame = cls(view.shown.width, view.shown.height, view.render, max_pixels, exact)
        object.__setattr__(frame, "_view", view)
        object.__setattr__(frame, "_may_resize", may_resize)
        return frame

    def with_settings(self, exact: bool, max_pixels: int) -> Picture:
        return self._of_view(self._view, self._may_resize, exact, max_pixels)

    def resized(self, width: int, height: int, filter: Interpolation) -> Picture:
        picture = super().resized(width, height, filter)  # This validates the arguments.
        if filter == "nearest" or not self._may_resize:
            return picture
        if (width, height) == (self.width, self.height):
            return self
        view = self._view
        source = view.source if view.is_resized else view.shown
        size = (picture.width, picture.height)
        view = _PlanesView(view.planes, source, size, filter, Box(0, 0, *size), self._exact)
        return self._of_view(view, False, self._exact, self._max_pixels)

    def cropped(self, left: int, top: int, width: int, height: int, fill: Colour = BLACK) -> Picture:
        picture = super().cropped(left, top, width, height, fill)
        box = Box(*map(operator.index, (left, top, width, height)))
        if box.within(self.width, self.height) != box:
            return picture
        may_resize = self._may_resize and not self._view.is_resized
        return self._of_view(self._view.cropped(box), may_resize, self._exact, self._max_pixels)


def fitted_frame(
    planes: Planes, first: Box, outline: Picture, is_data: bool, exact: bool, max_pixels: int
) -> Picture:
    """Show a frame at the size of `outline`, although its planes differ in size from the `first` frame's.

    As in a player, a frame of another shape keeps its proportions and gets black bars. If it `is_data`, such
    as labels, its values are not blended.
    """
    _, _, width, height = planes.whole
    check_size(width, height, max_pixels)
    widening = width * first.height / (height * first.width)
    size = (outline.width, outline.height)
    if widening > 1 + _RATIO_TOLERANCE:
        size = (outline.width, max(1, round(outline.height / widening)))
    elif widening < 1 - _RATIO_TOLERANCE:
        size = (max(1, round(outline.width * widening)), outline.height)
    if is_data:
        picture = Frame.of_planes(planes, width, height, exact, max_pixels).resized(*size, "nearest")
    else:
        picture = Frame.of_planes(planes, *size, exact, max_pixels)
    if size == (outline.width, outline.height):
        return picture
    return picture.cropped(*picture.centre_box(outline.width, outline.height))


def write_planes(picture: Picture, out: np.ndarray) -> None:
    """Fill `out`, uint8 `[3, H, W]`, which may be one frame of a `[3, T, H, W]` clip."""
    if out.dtype != np.uint8 or out.shape != (3, picture.height, picture.width):
        raise ValueError(f"cannot write a {picture.width} x {picture.height} frame into {list(out.shape)}")
    if isinstance(picture, Frame):
        picture._view.write(out)
    elif out.strides[0] == 1:
        out.transpose(1, 2, 0)[:] = picture.pixels()
    else:
        out[:] = split_channels(picture.pixels(), np.empty(out.shape, np.uint8))
