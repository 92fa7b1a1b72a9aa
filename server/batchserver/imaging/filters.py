"""The integer weights with which Pillow resamples one axis.

Each output pixel is a weighted sum of a window of input pixels around its centre. The weights are the
filter's values at those pixels, scaled to add up to one and rounded to `WEIGHT_BITS` bits. Every step here
does Pillow's arithmetic in Pillow's order, since a last bit that differs can move a pixel by a level.

Kernels index with `np.uint64` to spare the test for a negative index, which stops a loop being vectorised.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from numba import types

from batchserver.simd.compiler import kernel, subroutine, writes

Filter = Literal["bicubic", "bilinear", "box", "lanczos"]

WEIGHT_BITS = 22
LOW_BITS = 8
"""The bits of a weight that `fast` rounds away, so that the rest fit an int16."""

# The distance in pixels beyond which a filter is zero. Kernels also tell the filters apart by it.
_BOX = 0.5
_BILINEAR = 1.0
_BICUBIC = 2.0
_LANCZOS = 3.0
_REACH = {"box": _BOX, "bilinear": _BILINEAR, "bicubic": _BICUBIC, "lanczos": _LANCZOS}
# sin(x) / x in powers of x squared, the highest first.
_SINC_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(15)))


class Taps(NamedTuple):
    """How a run of output pixels follows from the `length` input pixels that begin at `start`."""

    start: int
    length: int
    first: np.ndarray
    """int64 `[outputs]`: the first input that each one reads, counted from `start`."""
    weights: np.ndarray
    """int16 `[outputs, parts, taps]`: each weight's high bits and, if exact, its low bits.

    SIMD multiplies 16 bits, in pairs. `taps` is even, so it is one more than `length` when each output reads
    all of an odd number of inputs.
    """


def taps(filter: Filter, extent: float, size: int, start: int, count: int, exact: bool) -> Taps:
    """For outputs `start .. start + count - 1` of a resize from `extent` pixels to `size`.

    `extent` is fractional when the last pixel of a JPEG decoded at reduced size is only partly image.
    """
    inputs = math.ceil(extent)
    scale = extent / size
    reach = _REACH[filter]
    first, last = np.empty((2, count), np.int64)
    widest = _windows(inputs, scale, reach, start, first, last)
    width = widest + widest % 2
    weights = np.empty((count, 2 if exact else 1, width), np.int16)
    _weigh(inputs, scale, reach, start, first, last, np.empty(count * width), weights)
    lowest = int(first[0])
    end = min(int(first[-1]) + width, inputs)
    return Taps(lowest, end - lowest, first - lowest, weights)


# The types of `inputs`, `scale`, `reach`, `start`, `first` and `last`.
_AXIS = (types.int64, types.float64, types.float64, types.int64, writes("int64", 1), writes("int64", 1))


@kernel(_AXIS)
def _windows(inputs: int, scale: float, reach: float, start: int, first: np.ndarray, last: np.ndarray) -> int:
    """Fill in each output's window, from `first` to before `last`, and return the widest one's width."""
    support = reach * max(scale, 1.0)
    widest = 0
    for i in range(len(first)):
        centre = (start + i + 0.5) * scale
        first[i] = max(int(centre - support + 0.5), 0)
        last[i] = min(int(centre + support + 0.5), inputs)
        widest = max(widest, last[i] - first[i])
    return widest


@subroutine
def _apply_filter(reach: float, values: np.ndarray) -> None:
    """Replace distances by the filter's value at each, in loops simple enough to be vectorised."""
    if reach == _BOX:
        for i in range(len(values)):
            values[i] = 1.0 if -0.5 < values[i] <= 0.5 else 0.0
    elif reach == _BILINEAR:
        for i in range(len(values)):
            values[i] = max(1 - abs(values[i]), 0.0)
    elif reach == _BICUBIC:
        for i in range(len(values)):
            x = abs(values[i])
            near = (1.5 * x - 2.5) * x * x + 1
            far = (((x - 5) * x + 8) * x - 4) * -0.5
            value = near if x < 1 else far
            values[i] = value if x < 2 else 0.0
    else:
        # sinc(x) * sinc(x / 3) by the triple-angle formula and one series. Calls to `sin` would cost as
        # much as the resampling.
        for i in range(len(values)):
            square = (values[i] * (math.pi / 3)) ** 2
            sinc = 0.0
            for coefficient in _SINC_SERIES:
                sinc = sinc * square + coefficient
            value = sinc * sinc * (1 - 4 / 3 * sinc * sinc * square)
            values[i] = value if abs(values[i]) < 3 else 0.0


@kernel((*_AXIS, writes("float64", 1), writes("int16", 3)))
def _weigh(
    inputs: int,
    scale: float,
    reach: float,
    start: int,
    first: np.ndarray,
    last: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Fill in `weights`, and move `first` to suit them. `values` is scratch space, one entry a tap."""
    count, parts, width = weights.shape
    shrink = 1.0 / max(scale, 1.0)
    for i in range(count):
        centre = (start + i + 0.5) * scale
        # All windows have one width. Those at the far edge move back, and begin with zeros.
        moved = max(min(first[i], inputs - width), 0)
        for tap in range(width):
            inside = first[i] <= moved + tap < last[i]
            distance = (moved + tap - centre + 0.5) * shrink
            values[np.uint64(i * width + tap)] = distance if inside else reach + 1
        first[i] = moved
    _apply_filter(reach, values)
    for i in range(count):
        total = 0.0
        for tap in range(width):
            total += values[np.uint64(i * width + tap)]
        total = total if total != 0 else 1.0
        carried = 0
        for tap in range(width):
            share = values[np.uint64(i * width + tap)] / total * (1 << WEIGHT_BITS)
            weight = int(share + math.copysign(0.5, share))  # halves round away from zero
            if parts == 2:
                weights[i, 0, tap] = weight >> LOW_BITS
                weights[i, 1, tap] = weight % (1 << LOW_BITS)
            else:
                # What rounding takes from one weight goes to the next, so that flat areas keep their level.
                high = (weight + carried + (1 << (LOW_BITS - 1))) >> LOW_BITS
                carried += weight - (high << LOW_BITS)
                weights[i, 0, tap] = high
