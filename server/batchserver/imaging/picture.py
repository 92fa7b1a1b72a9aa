"""`Picture`, a lazy image that computes only the pixels that its final crop keeps.

A picture is a window, possibly mirrored, on a *source*: a function that returns any box of an image. A crop
only moves the window, and a flip only toggles it. Any other operation makes a new source, which asks the
previous picture for the smallest box that it needs. So a resize that is followed by a crop resamples only the
cropped region, and a file or a cache entry is asked only for the pixels under that.

The usual chain of a crop, a resize, another crop and a flip is thus one call of one kernel, which `write`
points at the batch's own array.

A pixel's value never depends on the box in which it was computed. That is why the cache can store a picture
halfway through its operations without changing the result.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from batchserver.core.draws import Draws
from batchserver.core.errors import BadRecord
from batchserver.imaging import jpeg
from batchserver.imaging.decode import MAX_PIXELS, MAX_SIDE, EncodedImage, check_size
from batchserver.imaging.filters import Filter, plan_axis
from batchserver.imaging.layout import as_planes, copy_image, require_image
from batchserver.imaging.resample import resize
from batchserver.simd.draws import integers_below

# With `fidelity: fast`, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size. That is done only if the filter
# must still shrink it by this factor, and the resized image has sides at least this long. Below either limit,
# the mean error on real photographs exceeds half a level.
_MIN_SHRINK_AFTER_REDUCTION = 4
_MIN_SIDE_AFTER_REDUCTION = 96
_KEPT_INDEX_ARRAYS = 512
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
        return _box_of((left, top, right - left, bottom - top))


_box_of = partial(tuple.__new__, Box)  # It takes a tuple, and is three times as fast as `Box`.

Source = Callable[[Box], np.ndarray]
"""Returns a box of an image as uint8 `[H, W, 3]`. The result is either new memory or a read-only view."""


class Picture:
    """An immutable RGB image. Nothing is decoded or resampled until `pixels`."""

    __slots__ = (
        "_exact",
        "_is_mirrored",
        "_left",
        "_max_pixels",
        "_reducible",
        "_source",
        "_top",
        "height",
        "source_pixels",
        "width",
    )

    def __init__(
        self,
        width: int,
        height: int,
        source: Source,
        max_pixels: int = MAX_PIXELS,
        exact: bool = True,
        source_pixels: int = 0,
        left: int = 0,
        top: int = 0,
        is_mirrored: bool = False,
    ) -> None:
        self.width = width
        self.height = height
        self.source_pixels = source_pixels or width * height
        """The size of the image with which the chain began. The picture may keep that image in memory."""
        self._source = source
        self._left = left
        self._top = top
        self._is_mirrored = is_mirrored
        self._max_pixels = max_pixels
        self._exact = exact
        self._reducible: EncodedImage | None = None
        """The file, if no operation has been applied to it yet and it may be decoded at reduced size."""

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Picture":
        """Wrap uint8 `[height, width, 3]`, without a copy."""
        require_image(pixels)
        return cls(pixels.shape[1], pixels.shape[0], _Array(pixels))

    @classmethod
    def encoded(cls, image: EncodedImage, exact: bool) -> "Picture":
        picture = cls(image.width, image.height, lambda box: image.decode_box(*box), image.max_pixels, exact)
        picture._reducible = None if exact else image
        return picture

    @classmethod
    def of_jpeg(cls, width: int, height: int, data: bytes) -> "Picture":
        """Return the picture whose `jpeg_bytes` are `data`."""
        return cls(width, height, _Compressed(width, height, lambda: data))

    def pixels(self) -> np.ndarray:
        """Compute the image as a writable, C-contiguous uint8 `[height, width, 3]`. May raise `BadRecord`."""
        pixels = self._render(Box(0, 0, self.width, self.height))
        return pixels if pixels.flags.c_contiguous and pixels.flags.writeable else pixels.copy()

    def write(self, out: np.ndarray, channels_first: bool) -> None:
        """Compute the image into `out`: uint8 `[3, H, W]` or `[H, W, 3]`, with contiguous rows."""
        self.write_planes(as_planes(out, self.width, self.height, channels_first))

    def write_planes(self, planes: np.ndarray) -> None:
        """Like `write`, for a result of `as_planes`."""
        box = _box_of((self._left, self._top, self.width, self.height))
        if type(self._source) is _Resized:
            self._source.write(box, self._is_mirrored, planes)
        else:
            copy_image(self._source(box), self._is_mirrored, planes)

    def _render(self, box: tuple[int, int, int, int]) -> np.ndarray:
        """Act as a `Source`."""
        left, top, width, height = box
        if not self._is_mirrored:
            return self._source(_box_of((self._left + left, self._top + top, width, height)))
        planes = np.empty((1, height, 3 * width), np.uint8)
        self._window(*box).write_planes(planes)
        return planes.reshape(height, width, 3)

    def shared(self) -> "Picture":
        """Return an equal picture that computes all its pixels at its first use, and keeps them."""
        if type(self._source) is _Array:
            return self
        whole = cache(lambda: _Array(self._render((0, 0, self.width, self.height))))
        return self._derived(self.width, self.height, lambda box: whole()(box))

    def settled(self) -> "Picture":
        """Return the lazy equivalent of `Picture.of(self.pixels())`, which is what the cache would return."""
        return Picture.with_settings(self, True, MAX_PIXELS)  # A video frame must not stay a frame.

    def with_settings(self, exact: bool, max_pixels: int) -> "Picture":
        """Set the fidelity and the size limit of later operations, and rule out decoding at reduced size."""
        picture = self._window(0, 0, self.width, self.height)
        picture._exact = exact
        picture._max_pixels = max_pixels
        return picture

    def compressed(self, quality: int) -> "Picture":
        """Encode as a JPEG and decode again. If no operation follows, the cache stores the JPEG."""
        source = _Compressed(self.width, self.height, lambda: jpeg.encode(self.pixels(), quality))
        return self._derived(self.width, self.height, source)

    def jpeg_bytes(self) -> bytes | None:
        """Return the JPEG if the last operation was `compressed`, or else None."""
        source = self._source
        if isinstance(source, _Compressed) and source.size == (self.width, self.height):
            return None if self._is_mirrored else source.data
        return None

    def resized(self, width: int, height: int, filter: Interpolation) -> "Picture":
        if filter not in _FILTERS:
            raise ValueError(f"unknown filter {filter!r}; choose from: {', '.join(_FILTERS)}")
        width, height = operator.index(width), operator.index(height)  # small NumPy integers would overflow
        check_size(width, height, self._max_pixels, "would be resized to")
        if width == self.width and height == self.height:
            return self._window(0, 0, width, height)
        if filter == "nearest":
            return self._gathered(nearest_indices(self.width, width), nearest_indices(self.height, height))
        whole = (0, 0, self.width, self.height)
        return self._derived(width, height, _Resized(self, whole, width, height, filter, self._exact))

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
        if 0 <= left <= self.width - width and 0 <= top <= self.height - height:
            return self._window(left, top, width, height)

        def render(box: Box) -> np.ndarray:
            inside = _box_of((left + box.left, top + box.top, *box[2:])).within(self.width, self.height)
            if inside[2:] == box[2:]:
                return self._render(inside)
            padded = np.zeros((box.height, box.width, 3), np.uint8)
            if fill != BLACK:
                padded[:] = fill
            if inside.width > 0 and inside.height > 0:
                place = _box_of((inside.left - left - box.left, inside.top - top - box.top, *inside[2:]))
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
        picture = self._window(0, 0, self.width, self.height)
        picture._is_mirrored = not self._is_mirrored
        return picture

    def flipped_vertically(self) -> "Picture":
        def render(box: Box) -> np.ndarray:
            return self._render(box._replace(top=self.height - box.top - box.height))[::-1]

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

    def _derived(self, width: int, height: int, source: Source) -> "Picture":
        return Picture(width, height, source, self._max_pixels, self._exact, self.source_pixels)

    def _window(self, left: int, top: int, width: int, height: int) -> "Picture":
        """Return a box that lies inside the picture."""
        left = self._left + (self.width - left - width if self._is_mirrored else left)
        settings = (self._max_pixels, self._exact, self.source_pixels)
        return Picture(width, height, self._source, *settings, left, self._top + top, self._is_mirrored)


class Framing:
    """A crop, then an optional resize, then an optional flip, for each of several pictures, as arrays.

    A pipeline fills it in for a whole batch.
    """

    def __init__(self, pictures: Sequence[Picture]) -> None:
        self._pictures = [picture.settled() if picture._reducible else picture for picture in pictures]
        self.boxes = np.array([(0, 0, picture.width, picture.height) for picture in pictures], np.int64)
        """The left, top, width and height of each crop. Only one without a resize may leave its picture."""
        self._fill = BLACK
        self._largest_padded = 0
        self.resize: tuple[int, int, Filter] | None = None
        """The width, height and filter, which all the pictures share."""
        self.mirrored = np.zeros(len(pictures), bool)

    def crop_at_random(
        self,
        width: int,
        height: int,
        streams: np.ndarray,
        padding: tuple[int, int, int, int] = (0, 0, 0, 0),
        fill: Colour = BLACK,
    ) -> bool:
        """Pad each picture and draw its `Picture.random_box`. Return False instead if any does not fit."""
        left, top, right, bottom = padding
        boxes = self.boxes
        sizes = boxes[:, 2:] + (left + right, top + bottom)
        if (sizes < (width, height)).any() or sizes.max() > MAX_SIDE:
            return False
        if any(padding):
            self._fill = fill
            self._largest_padded = int(sizes.prod(axis=1).max())
        boxes[:, 1] = integers_below(streams, sizes[:, 1] - (height - 1)) - top
        boxes[:, 0] = integers_below(streams, sizes[:, 0] - (width - 1)) - left
        boxes[:, 2:] = (width, height)
        return True

    @property
    def most_pixels(self) -> int:
        """The size of the largest picture that the padding or the resize makes."""
        return self.resize[0] * self.resize[1] if self.resize else self._largest_padded

    def pictures(self, exact: bool, max_pixels: int) -> list[Picture]:
        """Return the results, with the settings that `Picture.with_settings` takes."""
        rows = zip(self._pictures, self.boxes.tolist(), self.mirrored.tolist(), strict=True)
        if self.resize is None:
            crops = []
            for old, (left, top, across, down), flip in rows:
                if self._largest_padded:
                    crop = old.with_settings(exact, max_pixels).cropped(left, top, across, down, self._fill)
                else:
                    crop = old._window(left, top, across, down).with_settings(exact, max_pixels)
                crops.append(crop.flipped() if flip else crop)
            return crops
        width, height, filter = self.resize
        return [
            Picture(
                width,
                height,
                _Resized(old, box, width, height, filter, exact),
                max_pixels,
                exact,
                old.source_pixels,
                is_mirrored=flip,
            )
            for old, box, flip in rows
        ]


class _Array:
    """The source of `Picture.of`."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels.view(np.ndarray)
        self._pixels.flags.writeable = False

    def __call__(self, box: Box) -> np.ndarray:
        return box.cut(self._pixels)


class _Compressed:
    """The source of `Picture.compressed`."""

    def __init__(self, width: int, height: int, encode: Callable[[], bytes]) -> None:
        self.size = (width, height)
        self._encode = encode
        self._data: bytes | None = None

    @property
    def data(self) -> bytes:
        if self._data is None:
            self._data = self._encode()
        return self._data

    def __call__(self, box: Box) -> np.ndarray:
        return jpeg.decode_encoded(self.data, *box)


@dataclass(slots=True)
class _Resized:
    """The source that resizes the box `crop` of `original`."""

    original: Picture
    crop: Sequence[int]
    width: int
    height: int
    filter: Filter
    exact: bool

    def __call__(self, box: Box) -> np.ndarray:
        planes = np.empty((1, box.height, 3 * box.width), np.uint8)
        self.write(box, False, planes)
        return planes.reshape(box.height, box.width, 3)

    def write(self, box: Box, mirrored: bool, planes: np.ndarray) -> None:
        original = self.original
        old_width: float
        old_height: float
        crop_left, crop_top, old_width, old_height = self.crop
        if original._reducible and (reduction := self._reduction()) > 1:  # Nothing is cropped then.
            reduced, factor = original._reducible.decode(reduction)
            original = Picture.of(reduced)
            old_width /= factor
            old_height /= factor
        left, top, width, height = box
        across = plan_axis(self.filter, old_width, self.width, left, width)
        down = plan_axis(self.filter, old_height, self.height, top, height)
        # Pixels are rounded between the passes, so the order affects the result. This is Pillow 13's rule.
        rows_lost = old_height - self.height
        height_first = rows_lost > 0 and rows_lost > 2 * (old_width - self.width)
        pixels = original._render((crop_left + across[4], crop_top + down[4], across[5], down[5]))
        resize(pixels, across, down, height_first, self.exact, mirrored, planes)

    def _reduction(self) -> int:
        """Return the factor by which a JPEG may be reduced during decoding, before this resize."""
        if self.filter == "box" or min(self.width, self.height) < _MIN_SIDE_AFTER_REDUCTION:
            return 1
        shrink = min(self.original.width / self.width, self.original.height / self.height)
        return next((factor for factor in (8, 4, 2) if factor <= shrink / _MIN_SHRINK_AFTER_REDUCTION), 1)


@lru_cache(_KEPT_INDEX_ARRAYS)
def nearest_indices(extent: int, size: int) -> np.ndarray:
    """Return the input pixel that each output pixel copies in a nearest-neighbour resize.

    The positions are accumulated instead of multiplied, because that is how Pillow rounds them.
    """
    steps = np.full(size, extent / size)
    steps[0] /= 2
    indices = np.minimum(np.cumsum(steps).astype(np.intp), extent - 1)
    indices.flags.writeable = False
    return indices
