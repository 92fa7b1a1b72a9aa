"""Converts three planes of equal size to RGB, in integer arithmetic so that every CPU gives the same bytes.

We do not use FFmpeg's conversion, because its SIMD and its plain code differ by up to two levels.

Compared with FFmpeg's `rgb24`, 8-bit 4:2:0 video differs by at most 3 levels. For deeper samples, other
chroma layouts, odd heights and stretched pixels, FFmpeg may interpolate chroma. The mean difference is then
under 4 levels, and sharp colour edges differ by more.
"""

import functools

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.simd.compiler import kernel, reads, writes
from batchserver.simd.vectors import INT16, Memory, Value, vector_code

_BLOCK = 32  # The kernels convert this many pixels at a time.
_FRACTION_BITS = 13

# Colour matrices, by their numbers in ITU-T H.273. BT.2020's primaries have the same number as its matrix.
BT709 = 1
BT601 = 6
BT2020 = 9
_YCGCO = 8
UNTAGGED = (0, 2, 3)
"""2 means "unspecified". Some writers tag YUV frames with 0 (RGB) or the reserved 3 by mistake."""
# The coefficients of red and blue in luma, Kr and Kb.
_LUMA_COEFFICIENTS = {
    BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    BT601: (0.299, 0.114),
    7: (0.212, 0.087),
    BT2020: (0.2627, 0.0593),
}


def _weights(matrix: np.ndarray, zero: tuple[int, int, int]) -> np.ndarray:
    """Convert a matrix to the kernels' fixed-point form. `zero` holds the samples that mean black.

    The result is int32 `[3, 3]`. For each of R, G and B, it has two pairs of int16 weights, and an offset.
    """
    scaled = np.rint(matrix * (1 << _FRACTION_BITS)).astype(np.int64)
    pairs = np.pad(scaled, ((0, 0), (0, 1))).astype(np.int16).view(np.int32)
    offsets = (1 << (_FRACTION_BITS - 1)) - scaled @ zero
    return np.column_stack([pairs, offsets]).astype(np.int32)


RGB = _weights(np.eye(3), (0, 0, 0))
"""The weights for planes that are already red, green and blue."""


def _yuv_to_rgb(matrix: int) -> np.ndarray:
    if matrix == _YCGCO:
        return np.array([[1.0, -1, 1], [1, 1, 0], [1, -1, -1]])
    if matrix not in _LUMA_COEFFICIENTS:
        raise BadRecord("the video's colour matrix is not BT.601, BT.709 or BT.2020; encode it again")
    red, blue = _LUMA_COEFFICIENTS[matrix]
    green = 1 - red - blue
    return np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )


@functools.cache
def yuv_weights(matrix: int, is_full_range: bool) -> np.ndarray:
    """Return the weights with which `convert` turns 8-bit YUV into RGB."""
    if is_full_range:
        return _weights(_yuv_to_rgb(matrix), (0, 128, 128))
    return _weights(_yuv_to_rgb(matrix) * [255 / 219, 255 / 224, 255 / 224], (16, 128, 128))


@functools.cache
def signal_weights(matrix: int | None, is_full_range: bool, bits: int) -> np.ndarray:
    """Return floats `[3, 4]` that turn samples of any depth into R, G and B between 0 and 1.

    Each row has the weights of the three samples, and an offset. `matrix` is None if the samples are RGB.
    """
    unit = 1 << (bits - 8)
    top = (1 << bits) - 1
    black, luma_span, chroma_span = (0, top, top) if is_full_range else (16 * unit, 219 * unit, 224 * unit)
    if matrix is None:
        weights = np.eye(3) / luma_span
        zero = [black] * 3
    else:
        weights = _yuv_to_rgb(matrix) / [luma_span, chroma_span, chroma_span]
        zero = [black, 128 * unit, 128 * unit]
    # Avoid a matrix product, which would use BLAS, whose rounding depends on the CPU.
    first, second, third = (weights * zero).T
    return np.column_stack([weights, -(first + second + third)])


def convert(planes: list[np.ndarray], weights: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, uint8 `[3, H, W]` with any strides, from three `[H, W]` planes with contiguous rows."""
    _, height, width = out.shape
    if any(plane.shape != (height, width) for plane in planes):
        raise ValueError(f"cannot write a frame of {list(planes[0].shape)} into {list(out.shape)}")
    if width < _BLOCK:
        wide = np.empty((3, height, _BLOCK), np.uint8)
        _to_planes(*(np.pad(plane, ((0, 0), (0, _BLOCK - width))) for plane in planes), weights, wide)
        out[:] = wide[:, :, :width]
    elif out.strides[2] == 1:
        _to_planes(*planes, weights, out)
    elif out.strides[0] == 1 and out.strides[2] == 3:
        _to_pixels(*planes, weights, out.transpose(1, 2, 0).reshape(height, -1))
    else:
        dense = np.empty(out.shape, np.uint8)
        _to_planes(*planes, weights, dense)
        out[:] = dense


def _channels(planes: tuple[Memory, ...], weights: Memory, row: Value, left: Value) -> list[Value]:
    """Emit code that computes the red, green and blue vectors of one block of pixels."""
    first, second, third = (plane.load((row, left), _BLOCK) for plane in planes)
    zero = first.like(0)

    def widened(one: Value, other: Value) -> list[Value]:
        return [wide.view(INT16) for both in one.interleave(other) for wide in both.interleave(zero)]

    quarters = list(zip(widened(first, second), widened(third, zero), strict=True))
    channels = []
    for channel in range(3):
        pair, single, offset = (weights.load((channel, i), 1).shuffle([0] * 8) for i in range(3))
        levels = [
            (
                two.multiply_pairs(pair.view(INT16)) + one.multiply_pairs(single.view(INT16)) + offset
            ).signed_shift(_FRACTION_BITS)
            for two, one in quarters
        ]
        channels.append(levels[0].narrow(levels[1]).narrow(levels[2].narrow(levels[3])))
    return channels


@vector_code
def _planar_block(
    y: Memory, u: Memory, v: Memory, weights: Memory, row: Value, left: Value, out: Memory
) -> None:
    for channel, levels in enumerate(_channels((y, u, v), weights, row, left)):
        out.store((channel, row, left), levels)


@vector_code
def _packed_block(
    y: Memory, u: Memory, v: Memory, weights: Memory, row: Value, left: Value, out: Memory
) -> None:
    red, green, blue = _channels((y, u, v), weights, row, left)
    order = [channel * _BLOCK + pixel for pixel in range(_BLOCK) for channel in range(3)]
    out.store((row, left * 3), red.joined(green).shuffle(order, blue.joined(blue)))


_INPUT = (*[reads("uint8", 2, "A")] * 3, reads("int32", 2))


@kernel((*_INPUT, writes("uint8", 3, "A")))
def _to_planes(y: np.ndarray, u: np.ndarray, v: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    height, width = y.shape
    for row in range(height):
        for start in range(0, width, _BLOCK):
            _planar_block(y, u, v, weights, row, min(start, width - _BLOCK), out)


@kernel((*_INPUT, writes("uint8", 2, "A")))
def _to_pixels(y: np.ndarray, u: np.ndarray, v: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    height, width = y.shape
    for row in range(height):
        for start in range(0, width, _BLOCK):
            _packed_block(y, u, v, weights, row, min(start, width - _BLOCK), out)


@kernel((writes("uint8", 3), reads("uint8", 2, "A"), reads("uint8", 1)))
def lay_over(rgb: np.ndarray, alpha: np.ndarray, background: np.ndarray) -> None:
    """Blend `rgb`, `[3, H, W]`, over a background colour in place. `alpha` is `[H, W]`."""
    height, width = alpha.shape
    for channel in range(3):
        behind = np.int32(background[channel])
        for row in range(height):
            for x in range(width):
                opacity = np.int32(alpha[row, x])
                blend = rgb[channel, row, x] * opacity + behind * (255 - opacity)
                rgb[channel, row, x] = np.uint16(blend + 127) // np.uint16(255)
