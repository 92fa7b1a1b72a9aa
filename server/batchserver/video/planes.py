"""A decoded frame as three planes of bytes, which are cropped, turned and resized before they become RGB.

A chroma sample lies in the middle of the pixels that it covers. Where an axis is not resized, those pixels
all take its value, as in FFmpeg's default conversion.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from batchserver.imaging.filters import Filter, Taps, taps
from batchserver.imaging.picture import Box
from batchserver.imaging.resample import resample_plane_height, resample_plane_width, transpose_plane
from batchserver.video.colour import RGB

# For each EXIF orientation: whether rows become columns, and then whether rows and columns are reversed.
_TURNS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}

_Pass = tuple[Callable[[np.ndarray, Taps], np.ndarray], Taps]


class Plane(NamedTuple):
    samples: np.ndarray
    """uint8, with dense rows."""
    across: int = 1
    down: int = 1
    """The pixels that a sample covers."""

    def resized(
        self, source: Box, size: tuple[int, int], filter: Filter, box: Box, exact: bool
    ) -> np.ndarray:
        """`box` of the pixels in `source`, once those are resized to `size`."""
        if source.left % self.across or source.top % self.down:
            # The crop cuts through samples, so it needs one for each pixel.
            return Plane(self.expanded(source)).resized(
                source._replace(left=0, top=0), size, filter, box, exact
            )

        needed, passes = _plan(self.across, self.down, source, size, filter, box, exact)
        samples = needed.cut(self.samples)
        for resample, weights in passes:
            samples = resample(samples, weights)
        return samples

    def expanded(self, box: Box) -> np.ndarray:
        """One sample for each pixel of `box`."""
        whole = Box(0, 0, box.left + box.width, box.top + box.height)
        return self.resized(whole, (whole.width, whole.height), "box", box, exact=False)

    def cropped(self, box: Box) -> "Plane":
        if box.left % self.across or box.top % self.down:
            return Plane(self.expanded(box))
        rows = slice(box.top // self.down, -(-(box.top + box.height) // self.down))
        columns = slice(box.left // self.across, -(-(box.left + box.width) // self.across))
        return self._replace(samples=self.samples[rows, columns])

    def turned(self, orientation: int, width: int, height: int) -> "Plane":
        if width % self.across or height % self.down:
            # A turn would carry the last sample, which covers fewer pixels, to the wrong edge.
            return Plane(self.expanded(Box(0, 0, width, height))).turned(orientation, width, height)
        transposes, reverses_rows, reverses_columns = _TURNS[orientation]
        plane = self
        if transposes:
            # Reversing rows is free, and they are about to be the columns.
            samples = self.samples[::-1] if reverses_columns else self.samples
            plane = Plane(transpose_plane(samples), self.down, self.across)
        elif reverses_columns:
            plane = plane._replace(samples=self.samples[:, ::-1].copy())
        if reverses_rows:
            plane = plane._replace(samples=plane.samples[::-1])
        return plane


@functools.lru_cache(maxsize=32)  # Every frame of a clip has the same.
def _plan(
    across: int, down: int, source: Box, size: tuple[int, int], filter: Filter, box: Box, exact: bool
) -> tuple[Box, list[_Pass]]:
    """The samples that `Plane.resized` needs, and what it does to them."""

    def axis(pixels: int, covered: int, wanted: int, start: int, count: int) -> Taps:
        kind = filter
        if pixels == wanted:
            kind = "box"
        elif covered > 1 and pixels <= wanted * covered and filter != "box" and not exact:
            kind = "bilinear"  # It is quicker, and chroma that is enlarged has no detail to keep.
        return taps(kind, pixels / covered, wanted, start, count, exact)

    width, height = size
    needed = box
    passes: list[_Pass] = []
    if source.width != width or across > 1:
        weights = axis(source.width, across, width, box.left, box.width)
        needed = needed._replace(left=weights.start, width=weights.length)
        passes.append((resample_plane_width, weights))
    if source.height != height or down > 1:
        weights = axis(source.height, down, height, box.top, box.height)
        needed = needed._replace(top=weights.start, height=weights.length)
        passes.append((resample_plane_height, weights))
    # The horizontal pass costs more, so it gets the fewer rows.
    if height * down < source.height:
        passes.reverse()
    left = source.left // across + needed.left
    top = source.top // down + needed.top
    return needed._replace(left=left, top=top), passes


class Planes(NamedTuple):
    planes: tuple[Plane, ...]
    weights: np.ndarray
    """What turns them into RGB."""

    @classmethod
    def of_rgb(cls, channels: Iterable[np.ndarray]) -> "Planes":
        return cls(tuple(map(Plane, channels)), RGB)

    @property
    def whole(self) -> Box:
        height, width = self.planes[0].samples.shape
        return Box(0, 0, width, height)

    def cropped(self, box: Box) -> "Planes":
        return self._replace(planes=tuple(plane.cropped(box) for plane in self.planes))

    def turned(self, orientation: int) -> "Planes":
        if orientation not in _TURNS:
            return self
        _, _, width, height = self.whole
        return self._replace(planes=tuple(plane.turned(orientation, width, height) for plane in self.planes))
