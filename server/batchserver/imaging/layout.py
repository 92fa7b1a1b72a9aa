"""Mirrors, transposes and stacks images without changing their values.

These have kernels because NumPy is slow at them when the last axis has only three entries.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchserver.core.errors import BatchServerError, UnequalShapes
from batchserver.simd.compiler import kernel, reads, writes
from batchserver.simd.vectors import Memory, Value, vector_code

_RUN = 16  # pixels moved at a time; the last run of a row overlaps the one before it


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


def as_rows(pixels: np.ndarray, min_height: int, min_width: int) -> np.ndarray:
    """Reshape an image to contiguous rows of bytes, padding it below and on the right if it is too small."""
    height, width, _ = pixels.shape
    if height < min_height or width < min_width:
        padded = np.zeros((max(height, min_height), max(width, min_width), 3), np.uint8)
        padded[:height, :width] = pixels
        pixels = padded
    elif pixels.strides[1:] != (3, 1):
        pixels = pixels.copy()
    return pixels.reshape(len(pixels), -1)


def mirror(pixels: np.ndarray) -> np.ndarray:
    """Flip an image horizontally."""
    if pixels.shape[1] < _RUN:
        return pixels[:, ::-1]
    out = np.empty(pixels.shape, np.uint8)
    _mirror(as_rows(pixels, 1, 1), out.reshape(len(out), -1))
    return out


def split_channels(pixels: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out`, uint8 `[3, H, W]`, from `[H, W, 3]`."""
    if pixels.shape[1] < _RUN:
        out[:] = pixels.transpose(2, 0, 1)
    else:
        _split(as_rows(pixels, 1, 1), out)
    return out


def stack_images(images: Sequence[np.ndarray], channels_first: bool) -> np.ndarray:
    """Stack uint8 `[H, W, 3]` images of one size into `[B, 3, H, W]` or `[B, H, W, 3]`."""
    for place, image in enumerate(images):
        require_image(image)
        if image.shape != images[0].shape:
            raise UnequalShapes(
                f"cannot stack images of shapes {list(images[0].shape)} and {list(image.shape)} in one "
                "batch; crop or bucket them to one size",
                samples=(0, place),
            )
    height, width, _ = images[0].shape
    if not channels_first:
        return np.stack(images, out=np.empty((len(images), height, width, 3), np.uint8))
    out = np.empty((len(images), 3, height, width), np.uint8)
    for image, planes in zip(images, out, strict=True):
        split_channels(image, planes)
    return out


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


@vector_code
def _mirror_run(source: Memory, row: Value, column: Value, out: Memory, out_column: Value) -> None:
    order = [3 * pixel + channel for pixel in reversed(range(_RUN)) for channel in range(3)]
    for i, third in enumerate(_gather(source, row, column, order)):
        out.store((row, out_column * 3 + 16 * i), third)


@vector_code
def _split_run(source: Memory, row: Value, column: Value, out: Memory) -> None:
    order = [3 * pixel + channel for channel in range(3) for pixel in range(_RUN)]
    for channel, plane in enumerate(_gather(source, row, column, order)):
        out.store((channel, row, column), plane)


@kernel((reads("uint8", 2, "A"), writes("uint8", 2)))
def _mirror(source: np.ndarray, out: np.ndarray) -> None:
    width = source.shape[1] // 3
    for row in range(len(source)):
        for start in range(0, width, _RUN):
            column = min(start, width - _RUN)
            _mirror_run(source, row, column, out, width - _RUN - column)


@kernel((reads("uint8", 2, "A"), writes("uint8", 3)))
def _split(source: np.ndarray, out: np.ndarray) -> None:
    _, height, width = out.shape
    for row in range(height):
        for start in range(0, width, _RUN):
            _split_run(source, row, min(start, width - _RUN), out)
