"""Shears, shifts and rotations that keep an image's size, matching Pillow's `Image.transform` exactly.

A `Matrix` maps each pixel of the result to a point in the source. Pillow evaluates it in fixed point for
nearest-neighbour sampling, and otherwise in float64, truncating the result. This module does the same
arithmetic in the same order, and rounds the matrices as torchvision does, because a difference in the last
bit can select another pixel.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numba import types

from batchserver.simd.compiler import kernel, reads, writes
from batchserver.simd.vectors import Memory, Value, vector_code

Interpolation = Literal["nearest", "bilinear", "bicubic"]

_FRACTION_BITS = 16
_MARGIN = 2  # the pixels that interpolation reads beyond an edge
_LANES = 4  # No instruction moves three bytes, so a pixel is moved together with the next byte.


class Matrix(NamedTuple):
    """The point `(x, y)` shows the source's `(xx * x + xy * y + x0, yx * x + yy * y + y0)`."""

    xx: float = 1.0
    xy: float = 0.0
    x0: float = 0.0
    yx: float = 0.0
    yy: float = 1.0
    y0: float = 0.0


def shear_x(slope: float) -> Matrix:
    """Return a horizontal shear that keeps the top left corner in place."""
    return Matrix(xy=math.tan(_angle_of(slope)))


def shear_y(slope: float) -> Matrix:
    angle = _angle_of(slope)
    return Matrix(yx=math.sin(angle) / math.cos(angle))


def _angle_of(slope: float) -> float:
    """Convert to degrees and back, as torchvision does, because that changes the last bits."""
    return math.radians(math.degrees(math.atan(slope)))


def translation(right: float, down: float) -> Matrix:
    return Matrix(x0=-float(right), y0=-float(down))


def rotation(degrees: float, width: int, height: int) -> Matrix:
    """Return an anticlockwise rotation about the centre of an image of this size."""
    angle = -math.radians(degrees % 360)
    cosine = round(math.cos(angle), 15)
    sine = round(math.sin(angle), 15)
    x = width / 2
    y = height / 2
    return Matrix(cosine, sine, cosine * -x + sine * -y + x, -sine, cosine, sine * x + cosine * -y + y)


def warp(
    pixels: np.ndarray, matrix: Matrix, interpolation: Interpolation, fill: tuple[int, int, int]
) -> np.ndarray:
    """Return the transformed image. Pixels that map to points outside the source get the colour `fill`."""
    height, width, _ = pixels.shape
    source = _with_margins(pixels).reshape(height + 2 * _MARGIN, -1)
    colour = np.array([*fill, 0], np.uint8)
    out = np.empty(pixels.size + 1, np.uint8)
    if interpolation == "nearest" or _is_whole_shift(matrix):
        _copy_nearest(source, width, height, _in_fixed_point(matrix), colour, out)
    else:
        _interpolate(source, width, height, tuple(matrix), colour, out, interpolation == "bicubic")
    return out[:-1].reshape(pixels.shape)


def _is_whole_shift(matrix: Matrix) -> bool:
    return matrix == Matrix(x0=round(matrix.x0), y0=round(matrix.y0))


def _in_fixed_point(matrix: Matrix) -> tuple[int, ...]:
    """Convert the matrix to fixed point, shifted so that integer coordinates mean the pixels' centres."""
    centred = matrix._replace(
        x0=matrix.x0 + matrix.xx * 0.5 + matrix.xy * 0.5,
        y0=matrix.y0 + matrix.yx * 0.5 + matrix.yy * 0.5,
    )
    return tuple(math.floor(entry * 2**_FRACTION_BITS + 0.5) for entry in centred)


def _with_margins(pixels: np.ndarray) -> np.ndarray:
    """Pad by repeating the edges, faster than `np.pad`. An extra column keeps four-byte loads in bounds."""
    height, width, _ = pixels.shape
    padded = np.empty((height + 2 * _MARGIN, width + 2 * _MARGIN + 1, 3), np.uint8)
    rows = padded[_MARGIN:-_MARGIN]
    rows[:, _MARGIN : _MARGIN + width] = pixels
    rows[:, :_MARGIN] = pixels[:, :1]
    rows[:, _MARGIN + width :] = pixels[:, -1:]
    padded[:_MARGIN] = rows[0]
    padded[-_MARGIN:] = rows[-1]
    return padded


def _pixel(source: Memory, x: Value, y: Value) -> Value:
    return source.load((y + _MARGIN, (x + _MARGIN) * 3), _LANES)


@vector_code
def _put_colour(colour: Memory, out: Memory, place: Value) -> None:
    out.store((place * 3,), colour.load((0,), _LANES))


@vector_code
def _put_pixel(source: Memory, x: Value, y: Value, out: Memory, place: Value) -> None:
    out.store((place * 3,), _pixel(source, x, y))


def _linear(levels: list[Value], fraction: Value) -> Value:
    before, after = levels
    return before + (after - before) * fraction


def _cubic(levels: list[Value], fraction: Value) -> Value:
    a, b, c, d = levels
    square = (a - b) * 2.0 + c - d
    cube = b - a - c + d
    return ((cube * fraction + square) * fraction + (c - a)) * fraction + b


def _interpolator(curve: Callable[[list[Value], Value], Value], offsets: range) -> Any:
    """Generate the code for one pixel. It applies `curve` along each nearby row, then across the results."""

    @vector_code
    def put(source: Memory, x: Value, y: Value, right: Value, down: Value, out: Memory, place: Value) -> None:
        rows = [[_pixel(source, x + i, y + j).to_double() for i in offsets] for j in offsets]
        column = [curve(row, right) for row in rows]
        out.store((place * 3,), curve(column, down).to_bytes())

    return put


_put_bilinear = _interpolator(_linear, range(2))
_put_bicubic = _interpolator(_cubic, range(-1, 3))


def _signature(entry: Any) -> tuple[Any, ...]:
    matrix = types.UniTuple(entry, 6)
    return (reads("uint8", 2), types.int64, types.int64, matrix, reads("uint8", 1), writes("uint8", 1))


@kernel(_signature(types.int64))
def _copy_nearest(
    source: np.ndarray, width: int, height: int, matrix: tuple[int, ...], fill: np.ndarray, out: np.ndarray
) -> None:
    xx, xy, x0, yx, yy, y0 = matrix
    for row in range(height):
        x = xy * row + x0
        y = yy * row + y0
        for place in range(row * width, (row + 1) * width):
            left = x >> _FRACTION_BITS
            top = y >> _FRACTION_BITS
            # A negative number is huge when read as unsigned, so one comparison tests both edges.
            if np.uint64(left) < np.uint64(width) and np.uint64(top) < np.uint64(height):
                _put_pixel(source, left, top, out, place)
            else:
                _put_colour(fill, out, place)
            x += xx
            y += yx


@kernel((*_signature(types.float64), types.boolean))
def _interpolate(
    source: np.ndarray,
    width: int,
    height: int,
    matrix: tuple[float, ...],
    fill: np.ndarray,
    out: np.ndarray,
    is_cubic: bool,
) -> None:
    xx, xy, x0, yx, yy, y0 = matrix
    for row in range(height):
        for column in range(width):
            place = row * width + column
            x = xx * (column + 0.5) + xy * (row + 0.5) + x0
            y = yx * (column + 0.5) + yy * (row + 0.5) + y0
            if not (0 <= x < width and 0 <= y < height):
                _put_colour(fill, out, place)
                continue
            x -= 0.5
            y -= 0.5
            left = np.floor(x)
            top = np.floor(y)
            if is_cubic:
                _put_bicubic(source, int(left), int(top), x - left, y - top, out, place)
            else:
                _put_bilinear(source, int(left), int(top), x - left, y - top, out, place)
