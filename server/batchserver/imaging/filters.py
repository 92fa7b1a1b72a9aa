"""The integer weights with which Pillow resamples one axis."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numba import types

from batchserver.simd.compiler import kernel, subroutine, writes

Filter = Literal["bicubic", "bilinear", "box", "lanczos"]

WEIGHT_BITS = 22
LOW_BITS = 8

_REACH = {"box": 0.5, "bilinear": 1.0, "bicubic": 2.0, "lanczos": 3.0}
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
    return Taps(lowest, min(int(first[-1]) + width, inputs) - lowest, first - lowest, weights)


_AXIS = (types.int64, types.float64, types.float64, types.int64, writes("int64", 1), writes("int64", 1))


@kernel(_AXIS)
def _windows(inputs: int, scale: float, reach: float, start: int, first: np.ndarray, last: np.ndarray) -> int:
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
    if reach == 0.5:
        for i in range(len(values)):
            values[i] = 1.0 if -0.5 < values[i] <= 0.5 else 0.0
    elif reach == 1.0:
        for i in range(len(values)):
            values[i] = max(1 - abs(values[i]), 0.0)
    elif reach == 2.0:
        for i in range(len(values)):
            x = abs(values[i])
            near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
            values[i] = near if x < 1 else far if x < 2 else 0.0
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
    count, parts, width = weights.shape
    shrink = 1.0 / max(scale, 1.0)
    for i in range(count):
        centre = (start + i + 0.5) * scale
        # All windows have one width. Those at the far edge move back, and begin with zeros.
        moved = max(min(first[i], inputs - width), 0)
        for tap in range(width):
            inside = first[i] <= moved + tap < last[i]
            values[np.uint64(i * width + tap)] = (
                (moved + tap - centre + 0.5) * shrink if inside else reach + 1
            )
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
            weight = int(share + math.copysign(0.5, share))
            if parts == 2:
                weights[i, 0, tap], weights[i, 1, tap] = weight >> LOW_BITS, weight % (1 << LOW_BITS)
            else:
                # What rounding takes from one weight goes to the next, so that flat areas keep their level.
                high = (weight + carried + (1 << (LOW_BITS - 1))) >> LOW_BITS
                carried += weight - (high << LOW_BITS)
                weights[i, 0, tap] = high
