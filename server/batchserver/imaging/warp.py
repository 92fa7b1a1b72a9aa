"""Affine transformations, such as shears and rotations, that match Pillow's `Image.transform` exactly.

A `Matrix` maps each pixel of the result to a point in the source. Pillow evaluates it in fixed point for
nearest-neighbour sampling, and otherwise in float64, truncating the result. This module does the same
arithmetic in the same order, and rounds the matrices as torchvision does, because a difference in the last
bit can select another pixel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from batchserver.imaging.operations import Operation
from batchserver.imaging.picture import Colour, Picture
from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, writes
from batchserver.simd.vectors import Memory, Value, vector_code

Interpolation = Literal["nearest", "bilinear", "bicubic"]

_FRACTION_BITS = 16
_MARGIN = 2  # the pixels that interpolation reads beyond an edge
_LANES = 4  # No instruction moves three bytes, so a pixel is moved together with the next byte.
# A warp has no box or Lanczos filter, but a follower may ask for one, and then gets the closest filter.
_CLOSEST_FILTERS: dict[str, Interpolation] = {
    "nearest": "nearest",
    "box": "bilinear",
    "bilinear": "bilinear",
    "bicubic": "bicubic",
    "lanczos": "bicubic",
}


class Matrix(NamedTuple):
    """The point `(x, y)` shows the source's `(xx * x + xy * y + x0, yx * x + yy * y + y0)`."""

    xx: float = 1.0
    xy: float = 0.0
    x0: float = 0.0
    yx: float = 0.0
    yy: float = 1.0
    y0: float = 0.0

    def source_of(self, x: float, y: float) -> tuple[float, float]:
        return self.xx * x + self.xy * y + self.x0, self.yx * x + self.yy * y + self.y0

    def with_origin_at(self, x: float, y: float) -> "Matrix":
        """Return the matrix whose result begins at the point `(x, y)` of this one's result."""
        x0, y0 = self.source_of(x, y)
        return self._replace(x0=x0, y0=y0)

    def about(self, x: float, y: float, right: float = 0, down: float = 0) -> "Matrix":
        """Make `(x, y)` the fixed point instead of the top left corner, and then shift the result."""
        moved = self.with_origin_at(-x - right, -y - down)
        return moved._replace(x0=moved.x0 + x, y0=moved.y0 + y)


@dataclass(frozen=True)
class Warp(Operation):
    matrix: Matrix
    filter: str
    fill: Colour
    size: tuple[int, int] | None = None
    """The width and height of the result, if they differ from the source's."""

    @property
    def interpolation(self) -> Interpolation:
        return _CLOSEST_FILTERS[self.filter]

    def apply(self, picture: Picture) -> Picture:
        return picture.redrawn(
            lambda pixels: warp(pixels, self.matrix, self.interpolation, self.fill, self.size), self.size
        )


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


def rotation(degrees: float, x: float, y: float) -> Matrix:
    """Return an anticlockwise rotation about the point `(x, y)`."""
    angle = -math.radians(degrees % 360)
    cosine = round(math.cos(angle), 15)
    sine = round(math.sin(angle), 15)
    return Matrix(xx=cosine, xy=sine, yx=-sine, yy=cosine).about(x, y)


def affine(degrees: float, scale: float, shear: tuple[float, float]) -> Matrix:
    """Return a shear by two angles, then a scaling and a clockwise rotation, about the top left corner."""
    angle, across, down = map(math.radians, (degrees, *shear))
    # The first column of the forward matrix. Its determinant is 1, so inverting it only moves its entries.
    first = math.cos(angle - down) / math.cos(down), math.sin(angle - down) / math.cos(down)
    slope = math.tan(across)
    second = -first[0] * slope - math.sin(angle), -first[1] * slope + math.cos(angle)
    return Matrix(xx=second[1] / scale, xy=-second[0] / scale, yx=-first[1] / scale, yy=first[0] / scale)


def warp(
    pixels: np.ndarray,
    matrix: Matrix,
    interpolation: Interpolation,
    fill: Colour,
    size: tuple[int, int] | None = None,
) -> np.ndarray:
    """Return the transformed image. Pixels that map to points outside the source get the colour `fill`."""
    height, width, _ = pixels.shape
    size = size or (width, height)
    is_copy = _is_whole_shift(matrix)
    if interpolation == "nearest" and matrix.xy == matrix.yx == 0 and not is_copy:
        return _scaled_nearest(pixels, matrix, fill, size)
    source = _with_margins(pixels).reshape(height + 2 * _MARGIN, -1)
    colour = np.array([*fill, 0], np.uint8)
    out = np.empty(size[0] * size[1] * 3 + 1, np.uint8)
    if interpolation == "nearest" or is_copy:
        _copy_nearest(source, width, height, _in_fixed_point(matrix), colour, out, *size)
    else:
        _interpolate(source, width, height, tuple(matrix), colour, out, *size, interpolation == "bicubic")
    return out[:-1].reshape(size[1], size[0], 3)


def _scaled_nearest(pixels: np.ndarray, matrix: Matrix, fill: Colour, size: tuple[int, int]) -> np.ndarray:
    """Without a rotation or a shear, Pillow adds up the positions in float64 instead of in fixed point."""
    for axis, step, start, count in ((0, matrix.yy, matrix.y0, size[1]), (1, matrix.xx, matrix.x0, size[0])):
        steps = np.full(count, step)
        steps[0] = start + step * 0.5
        positions = np.cumsum(steps)
        is_outside = (positions < 0) | (positions >= pixels.shape[axis])
        pixels = pixels.take(np.where(is_outside, 0, positions).astype(np.intp), axis)
        np.moveaxis(pixels, axis, 0)[is_outside] = fill
    return pixels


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
    matrix = types.tuple_of(entry, 6)
    size = (types.int64, types.int64)
    return (reads("uint8", 2), *size, matrix, reads("uint8", 1), writes("uint8", 1), *size)


@kernel(_signature(types.int64))
def _copy_nearest(
    source: np.ndarray,
    width: int,
    height: int,
    matrix: tuple[int, ...],
    fill: np.ndarray,
    out: np.ndarray,
    columns: int,
    rows: int,
) -> None:
    xx, xy, x0, yx, yy, y0 = matrix
    for row in range(rows):
        x = xy * row + x0
        y = yy * row + y0
        for place in range(row * columns, (row + 1) * columns):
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
    columns: int,
    rows: int,
    is_cubic: bool,
) -> None:
    xx, xy, x0, yx, yy, y0 = matrix
    for row in range(rows):
        for column in range(columns):
            place = row * columns + column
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
