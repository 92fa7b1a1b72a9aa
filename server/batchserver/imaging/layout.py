"""Mirrors, transposes and stacks images without changing their values.

These have kernels because NumPy is slow at them when the last axis has only three entries.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchserver.core.errors import BatchServerError, UnequalShapes
from batchserver.core.outgoing import outgoing_array
from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, writes
from batchserver.simd.vectors import Memory, Value, vector_code

_RUN = 16  # pixels moved at a time; the last run of a row overlaps the one before it


class Layout(NamedTuple):
    """How a batch holds the images of one key."""

    channels_first: bool
    is_sent: bool = True
    """Whether the stacked array goes into the batch as it is. If not, `collate` only reads it."""
    is_pixels: bool = True
    """Whether it is sent as `Pixels`, which the trainer receives as floats."""

    def empty(self, count: int, height: int, width: int) -> np.ndarray:
        shape = (count, 3, height, width) if self.channels_first else (count, height, width, 3)
        if self.is_sent:
            return outgoing_array(shape, np.uint8, is_pixels=self.is_pixels)
        return np.empty(shape, np.uint8)


class StackedImage(np.ndarray):
    """An image `[H, W, 3]` that is a view of a batch's array, so that `stack_images` need not copy it."""

    place: tuple[np.ndarray, bool, int] | None = None
    """The batch's array, whether its channels come first, and the image's index. Derived arrays have None."""


def require_image(image: Any) -> None:
    """Raise unless `image` is an array that kernels can read. A user's code may have returned anything."""
    if not isinstance(image, np.ndarray):
        found = f"a {type(image).__name__}"
    elif image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        found = f"{image.dtype} {list(image.shape)}"
    else:
        return
    raise BatchServerError(
        f"an image must be a NumPy uint8 array [height, width, 3], not {found}; convert it back in `map`"
    )


def as_rows(pixels: np.ndarray) -> np.ndarray:
    """Reshape an image to rows of bytes, each of which is contiguous."""
    if pixels.strides[1:] != (3, 1):
        pixels = pixels.copy()
    return pixels.reshape(len(pixels), -1)


def as_planes(out: np.ndarray, width: int, height: int, channels_first: bool) -> np.ndarray:
    """Return the view through which kernels write an image: `[3, H, W]`, or else `[1, H, 3 * W]`.

    `out` is uint8 `[3, H, W]` or `[H, W, 3]`, and each of its rows must be contiguous.
    """
    if channels_first:
        fits = out.shape == (3, height, width) and (out.strides[2] == 1 or width == 1)
    else:
        fits = out.shape == (height, width, 3) and out.strides[2] == 1 and (out.strides[1] == 3 or width == 1)
    if not fits or out.dtype != np.uint8:
        raise ValueError(f"cannot write a {width} x {height} image into {out.dtype} {list(out.shape)}")
    return out if channels_first else out.reshape(1, height, -1)


def copy_image(pixels: np.ndarray, mirrored: bool, out: np.ndarray) -> None:
    """Copy `[H, W, 3]` into the result of `as_planes`, and flip it horizontally if `mirrored` is set."""
    height, width, _ = pixels.shape
    is_split = len(out) == 3
    if out.shape != ((3, height, width) if is_split else (1, height, 3 * width)):
        raise ValueError(f"cannot copy {list(pixels.shape)} into {list(out.shape)}")
    if width >= _RUN and (is_split or mirrored):
        _copy(as_rows(pixels), mirrored, out)
    else:
        pixels = pixels[:, ::-1] if mirrored else pixels
        out[:] = pixels.transpose(2, 0, 1) if is_split else pixels.reshape(height, -1)


def split_channels(pixels: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out`, uint8 `[3, H, W]`, from `[H, W, 3]`."""
    copy_image(pixels, False, as_planes(out, pixels.shape[1], len(pixels), channels_first=True))
    return out


def stack_images(images: Sequence[np.ndarray], channels_first: bool) -> np.ndarray:
    """Stack uint8 `[H, W, 3]` images of one size into `[B, 3, H, W]` or `[B, H, W, 3]`."""
    if (stacked := _already_stacked(images, channels_first)) is not None:
        return stacked
    for place, image in enumerate(images):
        require_image(image)
        if image.shape != images[0].shape:
            raise UnequalShapes(
                f"cannot stack images of shapes {list(images[0].shape)} and {list(image.shape)} in one "
                "batch; crop or bucket them to one size",
                samples=(0, place),
            )
    height, width, _ = images[0].shape
    out = Layout(channels_first, is_sent=False).empty(len(images), height, width)
    for image, item in zip(images, out, strict=True):
        if not channels_first:
            item[:] = image
        elif image.strides[1] == 1:  # It is a view of separate channels.
            item[:] = image.transpose(2, 0, 1)
        else:
            split_channels(image, item)
    return out


def _already_stacked(images: Sequence[np.ndarray], channels_first: bool) -> np.ndarray | None:
    """Return the array of which `images` are all the items in order, if there is one."""
    stacked = None
    for index, image in enumerate(images):
        place = image.place if type(image) is StackedImage else None
        if place is None or place[1:] != (channels_first, index) or (index and place[0] is not stacked):
            return None
        stacked = place[0]
    return stacked if stacked is not None and len(stacked) == len(images) else None


def _gather(source: Memory, row: Value, column: Value, order: list[int]) -> list[Value]:
    """Load the 48 bytes of a run of pixels, and return them rearranged by `order` as three vectors."""
    first, second, last = (source.load((row, column * 3 + 16 * i), 16) for i in range(3))
    vectors = []
    for start in (0, 16, 32):
        wanted = order[start : start + 16]
        # A shuffle reads two vectors. So take what the first two hold, then fill in from the last.
        partial = first.shuffle([min(byte, 31) for byte in wanted], second)
        lanes = [lane if byte < 32 else byte - 16 for lane, byte in enumerate(wanted)]
        vectors.append(partial.shuffle(lanes, last))
    return vectors


def _run_copier(mirrored: bool, is_split: bool) -> Any:
    """Generate the code that copies one run of pixels."""
    pixels = range(_RUN)[:: -1 if mirrored else 1]
    if is_split:
        order = [3 * pixel + channel for channel in range(3) for pixel in pixels]
    else:
        order = [3 * pixel + channel for pixel in pixels for channel in range(3)]

    @vector_code
    def copy(source: Memory, row: Value, column: Value, out: Memory, out_column: Value) -> None:
        for i, third in enumerate(_gather(source, row, column, order)):
            out.store((i, row, out_column) if is_split else (0, row, out_column * 3 + 16 * i), third)

    return copy


_mirror_run = _run_copier(mirrored=True, is_split=False)
_split_run = _run_copier(mirrored=False, is_split=True)
_mirror_and_split_run = _run_copier(mirrored=True, is_split=True)


@kernel((reads("uint8", 2, "A"), types.boolean, writes("uint8", 3, "A")))
def _copy(source: np.ndarray, mirrored: bool, out: np.ndarray) -> None:
    last = source.shape[1] // 3 - _RUN
    for row in range(len(source)):
        for start in range(0, last + _RUN, _RUN):
            column = min(start, last)
            if not mirrored:
                _split_run(source, row, column, out, column)
            elif len(out) == 3:
                _mirror_and_split_run(source, row, column, out, last - column)
            else:
                _mirror_run(source, row, column, out, last - column)
