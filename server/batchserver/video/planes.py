"""Holds a decoded frame as three 8-bit planes, which are cropped, rotated and resized before becoming RGB.

A chroma plane may be subsampled, so that one sample covers several pixels. The sample is taken to lie at the
centre of those pixels. Along an axis that is not resized, all of them get the sample's value, as in FFmpeg's
default conversion.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from batchserver.imaging.filters import Filter, Taps, taps
from batchserver.imaging.orientation import STEPS_BY_ORIENTATION
from batchserver.imaging.picture import Box
from batchserver.imaging.resample_planes import resample_plane_height, resample_plane_width, transpose_plane
from batchserver.video.colour import RGB

_Pass = tuple[Callable[[np.ndarray, Taps], np.ndarray], Taps]


class Plane(NamedTuple):
    samples: np.ndarray
    """uint8, with contiguous rows."""
    across: int = 1
    down: int = 1
    """One sample covers `across` x `down` pixels."""

    def resized(
        self, source: Box, size: tuple[int, int], filter: Filter, box: Box, exact: bool
    ) -> np.ndarray:
        """Crop to `source`, resize to `size`, and return the part `box`, with one sample for each pixel."""
        if source.left % self.across or source.top % self.down:
            # The crop starts in the middle of a sample, so expand the plane to full resolution first.
            expanded = Plane(self.expanded(source))
            return expanded.resized(source._replace(left=0, top=0), size, filter, box, exact)

        needed, passes = _resize_passes(self.across, self.down, source, size, filter, box, exact)
        samples = needed.cut(self.samples)
        for resample, weights in passes:
            samples = resample(samples, weights)
        return samples

    def expanded(self, box: Box) -> np.ndarray:
        """Return the part `box` with one sample for each pixel."""
        whole = Box(0, 0, box.left + box.width, box.top + box.height)
        return self.resized(whole, (whole.width, whole.height), "box", box, exact=False)

    def cropped(self, box: Box) -> "Plane":
        if box.left % self.across or box.top % self.down:
            return Plane(self.expanded(box))
        rows = slice(box.top // self.down, -(-(box.top + box.height) // self.down))
        columns = slice(box.left // self.across, -(-(box.left + box.width) // self.across))
        return self._replace(samples=self.samples[rows, columns])

    def turned(self, orientation: int, width: int, height: int) -> "Plane":
        """Apply an EXIF orientation other than 1. `width` and `height` are the frame's, in pixels."""
        if width % self.across or height % self.down:
            # The last sample covers fewer pixels than the others, and would end up at the wrong edge.
            return Plane(self.expanded(Box(0, 0, width, height))).turned(orientation, width, height)
        transposes, reverses_rows, reverses_columns = STEPS_BY_ORIENTATION[orientation]
        plane = self
        if transposes:
            # Reversing the order of rows needs no copy, so do it before they become the columns.
            samples = self.samples[::-1] if reverses_columns else self.samples
            plane = Plane(transpose_plane(samples), self.down, self.across)
        elif reverses_columns:
            plane = plane._replace(samples=self.samples[:, ::-1].copy())
        if reverses_rows:
            plane = plane._replace(samples=plane.samples[::-1])
        return plane


@functools.lru_cache(maxsize=32)  # All frames of a clip use the same passes.
def _resize_passes(
    across: int, down: int, source: Box, size: tuple[int, int], filter: Filter, box: Box, exact: bool
) -> tuple[Box, list[_Pass]]:
    """Return the box of samples that `Plane.resized` reads, and the resampling passes to run on it."""

    def axis(pixels: int, covered: int, wanted: int, start: int, count: int) -> Taps:
        kind = filter
        if pixels == wanted:
            kind = "box"
        elif covered > 1 and pixels <= wanted * covered and filter != "box" and not exact:
            kind = "bilinear"  # This is faster, and enlarged chroma has no detail to preserve.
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
    # The horizontal pass costs more, so run it on whichever has fewer rows: the input or the output.
    if height * down < source.height:
        passes.reverse()
    left = source.left // across + needed.left
    top = source.top // down + needed.top
    return needed._replace(left=left, top=top), passes


class Planes(NamedTuple):
    planes: tuple[Plane, ...]
    weights: np.ndarray
    """The weights with which `colour.convert` turns the planes into RGB."""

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
        if orientation not in STEPS_BY_ORIENTATION:
            return self
        _, _, width, height = self.whole
        return self._replace(planes=tuple(plane.turned(orientation, width, height) for plane in self.planes))
