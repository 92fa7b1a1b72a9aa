"""`Picture`, a lazy image that computes only the pixels that its final crop keeps.

A picture is a size together with a function that renders any box of it. Each method returns a new picture,
whose function asks the previous picture for the smallest box that it needs. So a resize that is followed by
a crop resamples only the cropped region.

A pixel's value never depends on the box in which it was computed. That is why the cache can store a picture
halfway through its operations without changing the result.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from batchserver.core.draws import Draws
from batchserver.core.errors import BadRecord
from batchserver.imaging.decode import MAX_PIXELS, EncodedImage, check_size
from batchserver.imaging.filters import Filter, taps
from batchserver.imaging.layout import mirror, require_image
from batchserver.imaging.resample import resample_height, resample_width

# With `fidelity: fast`, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size. That is done only if the filter
# must still shrink it by this factor, and the resized image has sides at least this long. Below either limit,
# the mean error on real photographs exceeds half a level.
_MIN_SHRINK_AFTER_REDUCTION = 4
_MIN_SIDE_AFTER_REDUCTION = 96
_FILTERS = (*get_args(Filter), "nearest")

Interpolation = Literal[Filter, "nearest"]
Colour = tuple[int, int, int]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]
BLACK = (0, 0, 0)


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def within(self, width: int, height: int) -> "Box":
        """Clip the box to an image of that size. If they do not overlap, a side is zero or negative."""
        left = max(self.left, 0)
        top = max(self.top, 0)
        right = min(self.left + self.width, width)
        bottom = min(self.top + self.height, height)
        return Box(left, top, right - left, bottom - top)


@dataclass(frozen=True, eq=False)
class Picture:
    """An immutable RGB image. Nothing is decoded or resampled until `pixels`."""

    width: int
    height: int
    _render: Callable[[Box], np.ndarray]
    """Computes a box of the image. It returns either a new array or a read-only view."""
    _max_pixels: int = MAX_PIXELS
    _exact: bool = True
    _reducible: EncodedImage | None = None
    """The file, if no operation has been applied to it yet and it may be decoded at reduced size."""
    file: EncodedImage | None = None
    """The file that `pixels` will decode at full size, if any. The server may decode it ahead of time."""

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Picture":
        """Wrap uint8 `[height, width, 3]`, without a copy."""
        require_image(pixels)
        view = pixels.view()
        view.flags.writeable = False
        return cls(view.shape[1], view.shape[0], lambda box: box.cut(view))

    @classmethod
    def encoded(cls, image: EncodedImage, exact: bool) -> "Picture":
        # The whole file is decoded whatever the box, so that whether it is bad does not depend on a crop.
        def render(box: Box) -> np.ndarray:
            return box.cut(image.decode()[0])

        reducible = None if exact else image
        return cls(image.width, image.height, render, image.max_pixels, exact, reducible, image)

    def pixels(self) -> np.ndarray:
        """Compute the image as a writable, C-contiguous uint8 `[height, width, 3]`. May raise `BadRecord`."""
        pixels = self._render(Box(0, 0, self.width, self.height))
        return pixels if pixels.flags.c_contiguous and pixels.flags.writeable else pixels.copy()

    def settled(self) -> "Picture":
        """Return the lazy equivalent of `Picture.of(self.pixels())`, which is what the cache would return."""
        return Picture(self.width, self.height, self._render, file=self.file)

    def with_settings(self, exact: bool, max_pixels: int) -> "Picture":
        """Set the fidelity and the size limit of later operations, and rule out decoding at reduced size."""
        return Picture(self.width, self.height, self._render, max_pixels, exact, file=self.file)

    def resized(self, width: int, height: int, filter: Interpolation) -> "Picture":
        if filter not in _FILTERS:
            raise ValueError(f"unknown filter {filter!r}; choose from: {', '.join(_FILTERS)}")
        width, height = map(operator.index, (width, height))  # small NumPy integers would overflow
        check_size(width, height, self._max_pixels, "would be resized to")
        if filter == "nearest":
            return self._gathered(nearest_indices(self.width, width), nearest_indices(self.height, height))
        reduction = self._reduction(width, height, filter)

        def render(box: Box) -> np.ndarray:
            source = self._render
            factor = 1
            if self._reducible and reduction > 1:
                pixels, factor = self._reducible.decode(reduction)
                source = Picture.of(pixels)._render
            extent = (self.width / factor, self.height / factor)
            return _resize(source, extent, (width, height), filter, box, self._exact)

        if self._reducible and reduction > 1:
            return Picture(width, height, render, self._max_pixels, self._exact)
        return self._derived(width, height, render)

    def resized_shorter(self, side: int, filter: Interpolation) -> "Picture":
        """Resize so that the shorter side is `side`. The longer side is rounded down, as in torchvision."""
        if self.width <= self.height:
            return self.resized(side, int(side * self.height / self.width), filter)
        return self.resized(int(side * self.width / self.height), side, filter)

    def adm_cropped(self, side: int) -> "Picture":
        """Resize and crop to the centre square, as OpenAI's guided-diffusion (ADM) loader does."""
        resizes, box = self.adm_plan(side)
        picture = self
        for width, height, filter in resizes:
            picture = picture.resized(width, height, filter)
        return picture.cropped(*box)

    def adm_plan(self, side: int) -> tuple[list[tuple[int, int, Filter]], Box]:
        """Return the width, height and filter of each resize in `adm_cropped`, and the final crop."""
        resizes: list[tuple[int, int, Filter]] = []
        width = self.width
        height = self.height
        while min(width, height) >= 2 * side:
            width //= 2
            height //= 2
            resizes.append((width, height, "box"))
        scale = side / min(width, height)
        width = round(width * scale)
        height = round(height * scale)
        resizes.append((width, height, "bicubic"))
        return resizes, Box((width - side) // 2, (height - side) // 2, side, side)

    def cropped(self, left: int, top: int, width: int, height: int, fill: Colour = BLACK) -> "Picture":
        """Crop to a box. Any part of the box that lies outside the image gets the colour `fill`."""
        left, top, width, height = map(operator.index, (left, top, width, height))
        check_size(width, height, self._max_pixels, "would be cropped to")

        def render(box: Box) -> np.ndarray:
            wanted = Box(left + box.left, top + box.top, box.width, box.height)
            inside = wanted.within(self.width, self.height)
            if inside == wanted:
                return self._render(inside)
            padded = np.zeros((box.height, box.width, 3), np.uint8)
            if fill != BLACK:
                padded[:] = fill
            if inside.width > 0 and inside.height > 0:
                place = inside._replace(left=inside.left - wanted.left, top=inside.top - wanted.top)
                place.cut(padded)[:] = self._render(inside)
            else:
                self._render(Box(0, 0, 1, 1))  # Decode anyway, so that a damaged file is still a bad record.
            return padded

        return self._derived(width, height, render)

    def centre_cropped(self, width: int, height: int) -> "Picture":
        """Crop as torchvision does. A smaller image is padded with black, any odd pixel right or below."""
        return self.cropped(*self.centre_box(width, height))

    def centre_box(self, width: int, height: int) -> Box:
        def offset(side: int, crop: int) -> int:
            if crop > side:
                return -((crop - side) // 2)
            return round((side - crop) / 2)

        return Box(offset(self.width, width), offset(self.height, height), width, height)

    def randomly_cropped(self, width: int, height: int, draws: Draws) -> "Picture":
        return self.cropped(*self.random_box(width, height, draws))

    def random_box(self, width: int, height: int, draws: Draws) -> Box:
        if width > self.width or height > self.height:
            raise BadRecord(
                f"the image is {self.width} x {self.height}, too small for a {width} x {height} crop"
            )
        top = draws.below(self.height - height + 1)
        left = draws.below(self.width - width + 1)
        return Box(left, top, width, height)

    def flipped(self) -> "Picture":
        def render(box: Box) -> np.ndarray:
            left = self.width - box.left - box.width
            return mirror(self._render(Box(left, box.top, box.width, box.height)))

        return self._derived(self.width, self.height, render)

    def flipped_vertically(self) -> "Picture":
        def render(box: Box) -> np.ndarray:
            return self._render(box._replace(top=self.height - box.top - box.height))[::-1].copy()

        return self._derived(self.width, self.height, render)

    def padded(self, sides: tuple[int, int, int, int], mode: PaddingMode, fill: Colour) -> "Picture":
        """Add borders of these widths on the left, top, right and bottom. The modes are `numpy.pad`'s."""
        left, top, right, bottom = sides
        width = left + self.width + right
        height = top + self.height + bottom
        check_size(width, height, self._max_pixels, "would be padded to")
        if mode == "constant":
            return self.cropped(-left, -top, width, height, fill)
        columns = np.pad(np.arange(self.width), (left, right), mode)
        rows = np.pad(np.arange(self.height), (top, bottom), mode)
        return self._gathered(columns, rows)

    def _gathered(self, columns: np.ndarray, rows: np.ndarray) -> "Picture":
        """Return the picture that consists of the given columns and rows of this one."""

        def render(box: Box) -> np.ndarray:
            across = columns[box.left : box.left + box.width]
            down = rows[box.top : box.top + box.height]
            left = int(across.min())
            top = int(down.min())
            source = self._render(Box(left, top, int(across.max()) + 1 - left, int(down.max()) + 1 - top))
            return source[down - top].take(across - left, axis=1)

        return self._derived(len(columns), len(rows), render)

    def redrawn(
        self, function: Callable[[np.ndarray], np.ndarray], size: tuple[int, int] | None = None
    ) -> "Picture":
        """Lazily apply `function`, which needs the whole image and returns a new array.

        `size` is the width and height of that array, if they differ from this picture's.
        """
        width, height = size or (self.width, self.height)
        check_size(width, height, self._max_pixels, "would be transformed to")

        def render(box: Box) -> np.ndarray:
            return box.cut(function(self._render(Box(0, 0, self.width, self.height))))

        return self._derived(width, height, render)

    def _derived(self, width: int, height: int, render: Callable[[Box], np.ndarray]) -> "Picture":
        return Picture(width, height, render, self._max_pixels, self._exact, file=self.file)

    def _reduction(self, width: int, height: int, filter: Filter) -> int:
        """Return the factor by which a JPEG may be reduced during decoding, before a resize to this size."""
        if filter == "box" or min(width, height) < _MIN_SIDE_AFTER_REDUCTION:
            return 1
        spare = min(self.width / width, self.height / height) / _MIN_SHRINK_AFTER_REDUCTION
        return next((factor for factor in (8, 4, 2) if factor <= spare), 1)


def nearest_indices(extent: int, size: int) -> np.ndarray:
    """Return the input pixel that each output pixel copies in a nearest-neighbour resize.

    The positions are accumulated instead of multiplied, because that is how Pillow rounds them.
    """
    steps = np.full(size, extent / size)
    steps[0] /= 2
    return np.minimum(np.cumsum(steps).astype(np.intp), extent - 1)


def _resize(
    source: Callable[[Box], np.ndarray],
    extent: tuple[float, float],
    size: tuple[int, int],
    filter: Filter,
    box: Box,
    exact: bool,
) -> np.ndarray:
    """Render `box` of the image that results from resizing `source` from `extent` to `size`."""
    old_width, old_height = extent
    width, height = size
    left, top, columns, rows = box
    passes = []
    if old_width != width:
        across = taps(filter, old_width, width, left, columns, exact)
        left = across.start
        columns = across.length
        passes.append((resample_width, across))
    if old_height != height:
        down = taps(filter, old_height, height, top, rows, exact)
        top = down.start
        rows = down.length
        passes.append((resample_height, down))
    # Pixels are rounded between the passes, so the order affects the result. This is Pillow 13's rule.
    if old_height - height > max(0, 2 * (old_width - width)):
        passes.reverse()
    pixels = source(Box(left, top, columns, rows))
    for resample, weights in passes:
        pixels = resample(pixels, weights)
    return pixels
