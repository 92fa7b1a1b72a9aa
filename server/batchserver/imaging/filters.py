"""Computes the integer weights with which Pillow resamples one axis of an image.

Each output pixel is a weighted sum of a window of input pixels around its centre. One position in that window
is called a *tap*. The weights are the filter's values at the taps, scaled to add up to one and rounded to
`WEIGHT_BITS` bits. This module does Pillow's arithmetic in Pillow's order, because a difference in the last
bit can change a pixel by one level.

Inner loops run over the outputs, which do not depend on each other, so that they are vectorised.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from batchserver.simd import types
from batchserver.simd.compiler import kernel, subroutine

Filter = Literal["bicubic", "bilinear", "box", "lanczos"]

WEIGHT_BITS = 22
LOW_BITS = 8
"""The number of low bits that `fidelity: fast` rounds off each weight, so that the rest fit in an int16."""

# The distance in pixels beyond which a filter is zero. Kernels also tell the filters apart by it.
_BOX = 0.5
_BILINEAR = 1.0
_BICUBIC = 2.0
_LANCZOS = 3.0
_REACH = {"box": _BOX, "bilinear": _BILINEAR, "bicubic": _BICUBIC, "lanczos": _LANCZOS}
# The Taylor coefficients of sin(x) / x in powers of x squared, the highest power first.
_SINC_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(15)))


class Taps(NamedTuple):
    """The weights that compute consecutive output pixels from the `length` input pixels at `start`."""

    start: int
    length: int
    width: int
    """The number of taps in each window. It is always even, so it may exceed `length` by one."""
    first: np.ndarray
    """int64 `[outputs]`: the first input pixel of each output's window, counted from `start`."""
    weights: np.ndarray
    """int32 `[parts, width / 2, outputs]`: the weights' high bits and, if exact, their low bits.

    The SIMD instruction multiplies pairs of 16-bit numbers, so each entry holds the weights of two taps.
    """


Axis = tuple[float, float, int, int, int, int]
"""One axis of a resize: its scale, its filter's reach, the first output and the number of outputs, and the
first input and the number of inputs that those need. It is a plain tuple because each image makes two."""


def plan_axis(filter: Filter, extent: float, size: int, start: int, count: int) -> Axis:
    """Plan `count` outputs, beginning at `start`, of a resize from `extent` pixels to `size`.

    `extent` is fractional when the last pixel of a JPEG decoded at reduced size is only partly image.
    """
    if extent == size:  # Pillow skips such an axis. A box filter copies it.
        return 1.0, _BOX, start, count, start, count
    scale = extent / size
    reach = _REACH[filter]
    if count == size:
        return scale, reach, 0, count, 0, math.ceil(extent)
    support = reach * scale if scale > 1 else reach
    lowest = max(int((start + 0.5) * scale - support + 0.5), 0)
    end = min(int((start + count - 0.5) * scale + support + 0.5), math.ceil(extent))
    return scale, reach, start, count, lowest, end - lowest


def taps(filter: Filter, extent: float, size: int, start: int, count: int, exact: bool) -> Taps:
    """Compute the taps of the outputs that `plan_axis` describes."""
    axis = plan_axis(filter, extent, size, start, count)
    first, weights = _weigh(*axis, exact)
    return Taps(*axis[4:], 2 * weights.shape[1], first, weights)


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


AXIS_TYPES = (types.float64, types.float64, types.int64, types.int64, types.int64, types.int64)
"""The types of the fields of `Axis`. Kernels take them one by one, which is faster than a tuple."""


@kernel((*AXIS_TYPES, types.boolean))
def _weigh(
    scale: float, reach: float, start: int, outputs: int, lowest: int, length: int, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    return weigh(scale, reach, start, outputs, lowest, length, exact)


@subroutine
def weigh(
    scale: float, reach: float, start: int, outputs: int, lowest: int, length: int, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return `Taps.first` and `Taps.weights` for the fields of an `Axis`."""
    end = lowest + length
    support = reach * max(scale, 1.0)
    centres = np.empty(outputs)
    lows = np.empty(outputs)
    ends = np.empty(outputs)
    widest = 0
    for i in range(outputs):
        centres[i] = (start + i + 0.5) * scale
        lows[i] = max(np.trunc(centres[i] - support + 0.5), lowest)
        ends[i] = min(np.trunc(centres[i] + support + 0.5), end)
        widest = max(widest, int(ends[i] - lows[i]))
    width = widest + widest % 2

    # All windows are equally wide. One that would pass the far edge starts earlier, with zero weights.
    last_start = max(end - width, lowest)
    first = np.empty(outputs, np.int64)
    for i in range(outputs):
        first[i] = min(int(lows[i]), last_start) - lowest

    shrink = 1.0 / max(scale, 1.0)
    values = np.empty((width, outputs))
    for tap in range(width):
        for i in range(outputs):
            position = min(lows[i], last_start) + tap
            distance = (position - centres[i] + 0.5) * shrink
            is_inside = (lows[i] <= position) & (position < ends[i])
            values[tap, i] = distance if is_inside else reach + 1
        _apply_filter(reach, values[tap])
    return first, _rounded(values, 2 if exact else 1)


@subroutine
def _rounded(values: np.ndarray, parts: int) -> np.ndarray:
    """Normalise, round and pack the filter's `values` into `Taps.weights`."""
    width, outputs = values.shape
    totals = np.zeros(outputs)
    for tap in range(width):
        for i in range(outputs):
            totals[i] += values[tap, i]

    weights = np.zeros((parts, width // 2, outputs), np.int32)
    rests = np.zeros(outputs)
    # Without low bits, each weight's rounding error is carried to the next, so flat areas keep their level.
    carried = 1.0 if parts == 1 else 0.0
    unit = float(1 << LOW_BITS)
    for tap in range(width):
        pair = tap // 2
        shift = 16 * (tap % 2)
        for i in range(outputs):
            total = totals[i] if totals[i] != 0 else 1.0
            share = values[tap, i] / total * (1 << WEIGHT_BITS)
            weight = np.trunc(share + math.copysign(0.5, share))  # halves round away from zero
            weight += carried * rests[i]
            high = np.floor(weight / unit + carried / 2)
            rests[i] = weight - high * unit
            weights[0, pair, i] |= (np.int32(high) & 0xFFFF) << shift
        if parts == 2:
            for i in range(outputs):
                weights[1, pair, i] |= np.int32(rests[i]) << shift
    return weights
