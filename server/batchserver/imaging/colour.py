"""torchvision's colour operations, matching its results on Pillow images exactly.

Each function takes uint8 `[height, width, 3]` and returns a new array. Pillow 13.0 often truncates instead
of rounding, and keeps hue in 8 bits. This module does the same, because a chain of operations magnifies a
difference of one level. Pillow 13.1 rounds blends and `autocontrast` differently. This module does not
follow it, because a resumed run must get the same bytes.

The kernels are plain loops over bytes, which LLVM vectorises. Every number in them is a float32, since a
Python constant would widen the arithmetic to 64 bits and halve its speed.
"""

from collections.abc import Callable

import numpy as np
from numpy import float32, float64, int32, uint8

from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, subroutine, writes

_LEVELS = np.arange(256)
_BLACK = float32(0)
_WHITE = float32(255)
_HALF = float32(0.5)
# The shares of red, green and blue in grey (ITU-R 601), as Pillow rounds them. float32 adds them up exactly.
_RED_SHARE = float32(19595 / 65536)
_GREEN_SHARE = float32(38470 / 65536)
_BLUE_SHARE = float32(7471 / 65536)
# Between a primary colour and the next secondary one, such as red and yellow, hue moves by one sector.
_SECTOR = float32(255)
_CIRCLE = float32(6 * 255)


def adjust_brightness(pixels: np.ndarray, factor: float) -> np.ndarray:
    out = np.empty(pixels.shape, uint8)
    _blend_with_level(pixels.ravel(), 0, factor, out.ravel())
    return out


def adjust_contrast(pixels: np.ndarray, factor: float) -> np.ndarray:
    source = pixels.ravel()
    mean_grey = _total_grey(source) / (len(source) // 3)
    out = np.empty(pixels.shape, uint8)
    _blend_with_level(source, int(mean_grey + 0.5), factor, out.ravel())
    return out


def adjust_saturation(pixels: np.ndarray, factor: float) -> np.ndarray:
    out = np.empty(pixels.shape, uint8)
    _blend_with_grey(pixels.ravel(), factor, out.ravel())
    return out


def to_grey(pixels: np.ndarray) -> np.ndarray:
    """Convert to grey, keeping three channels."""
    return adjust_saturation(pixels, 0.0)


def adjust_hue(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Shift the hue by `factor`, a fraction of the colour circle from -0.5 to 0.5."""
    out = np.empty(pixels.shape, uint8)
    _shift_hue(pixels.ravel(), int(factor * 255), out.ravel())
    return out


def adjust_sharpness(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Sharpen if `factor` is above 1, or blur if it is below. The pixels at the border are unchanged."""
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    out = rows.copy()
    _blend_with_smoothed(rows, factor, out)
    return out.reshape(pixels.shape)


def posterize(pixels: np.ndarray, bits: int) -> np.ndarray:
    return pixels & uint8(256 - 2 ** (8 - bits))


def solarize(pixels: np.ndarray, threshold: float) -> np.ndarray:
    """Invert the levels that are at or above `threshold`."""
    highest_kept = int(np.ceil(threshold)) - 1
    if highest_kept < 0:
        return ~pixels
    is_inverted = pixels > uint8(min(highest_kept, 255))
    return pixels ^ (is_inverted.view(uint8) * uint8(255))


def solarize_add(pixels: np.ndarray, amount: int) -> np.ndarray:
    """Brighten the levels below 128 by `amount`, which is at most 128."""
    return pixels + (pixels < 128).view(uint8) * uint8(amount)


def autocontrast(pixels: np.ndarray) -> np.ndarray:
    """Stretch each channel so that it spans 0 to 255."""
    return _remap(pixels, _stretching_table)


def equalize(pixels: np.ndarray) -> np.ndarray:
    """Flatten each channel's histogram."""
    return _remap(pixels, _equalizing_table)


def _remap(pixels: np.ndarray, table_for: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Pass each channel through the table that `table_for` makes of its histogram."""
    source = pixels.ravel()
    histograms = np.zeros((3, 256), np.int64)
    _count_levels(source, histograms)
    tables = np.array([table_for(histogram) for histogram in histograms])
    out = np.empty(pixels.shape, uint8)
    _look_up(source, tables.clip(0, 255).astype(uint8), out.ravel())
    return out


def _stretching_table(histogram: np.ndarray) -> np.ndarray:
    darkest, brightest = histogram.nonzero()[0][[0, -1]]
    if darkest == brightest:
        return _LEVELS
    scale = 255 / (brightest - darkest)
    return _LEVELS * scale - darkest * scale


def _equalizing_table(histogram: np.ndarray) -> np.ndarray:
    darker = histogram.cumsum() - histogram
    brightest = histogram.nonzero()[0][-1]
    pixels_per_level = darker[brightest] // 255
    if not pixels_per_level:
        return _LEVELS
    return (darker + pixels_per_level // 2) // pixels_per_level


@subroutine
def _grey(red: float32, green: float32, blue: float32) -> float32:
    return np.trunc(red * _RED_SHARE + green * _GREEN_SHARE + blue * _BLUE_SHARE + _HALF)


@subroutine
def _blend(base: float32, level: float32, factor: float32) -> uint8:
    """Interpolate from `base` (a factor of 0) to `level` (1), and extrapolate for larger factors."""
    blended = base + factor * (level - base)
    return uint8(int32(min(max(blended, _BLACK), _WHITE)))


_BYTES = reads("uint8", 1)
_OUT = writes("uint8", 1)


@kernel((_BYTES, types.float32, types.float32, _OUT))
def _blend_with_level(source: np.ndarray, level: float32, factor: float32, out: np.ndarray) -> None:
    for i in range(len(source)):
        out[i] = _blend(level, float32(source[i]), factor)


@kernel((_BYTES, types.float32, _OUT))
def _blend_with_grey(source: np.ndarray, factor: float32, out: np.ndarray) -> None:
    for pixel in range(len(source) // 3):
        red = float32(source[3 * pixel])
        green = float32(source[3 * pixel + 1])
        blue = float32(source[3 * pixel + 2])
        grey = _grey(red, green, blue)
        out[3 * pixel] = _blend(grey, red, factor)
        out[3 * pixel + 1] = _blend(grey, green, factor)
        out[3 * pixel + 2] = _blend(grey, blue, factor)


@kernel((_BYTES,))
def _total_grey(source: np.ndarray) -> int:
    total = 0
    for pixel in range(len(source) // 3):
        red = float32(source[3 * pixel])
        green = float32(source[3 * pixel + 1])
        blue = float32(source[3 * pixel + 2])
        total += int(int32(_grey(red, green, blue)))
    return total


@kernel((reads("uint8", 2), types.float32, writes("uint8", 2)))
def _blend_with_smoothed(rows: np.ndarray, factor: float32, out: np.ndarray) -> None:
    """Pillow's `SMOOTH` filter counts a pixel five times, and each of its eight neighbours once."""
    for row in range(1, len(rows) - 1):
        for left in range(rows.shape[1] - 6):
            total = 4 * rows[row, left + 3]
            for near in range(row - 1, row + 2):
                total += rows[near, left] + rows[near, left + 3] + rows[near, left + 6]
            smoothed = np.trunc(float32(int32(total)) * float32(1 / 13) + _HALF)
            out[row, left + 3] = _blend(smoothed, float32(rows[row, left + 3]), factor)


@subroutine
def _hue(red: float32, green: float32, blue: float32, value: float32, chroma: float32) -> int32:
    """Return the hue, from 0 to 255. Many colours lie exactly between two hues, so round as Pillow does."""
    if red == value:
        primary, ahead, behind = float32(0), green, blue
    elif green == value:
        primary, ahead, behind = float32(2), blue, red
    else:
        primary, ahead, behind = float32(4), red, green
    # The distance from the nearest secondary colour, which lies one sector ahead of the primary or behind it.
    distance = (value - max(ahead, behind)) / max(chroma, float32(1))
    sectors = (primary + float32(1)) - distance if ahead >= behind else (primary - float32(1)) + distance
    turns = float64(sectors) * (1 / 6)
    turns += 1.0 if turns < 0 else 0.0
    return int32(float64(float32(turns)) * 255)


@subroutine
def _channel(angle: float32, value: float32, depth: float32) -> uint8:
    """Compute one RGB channel from HSV. `angle` is measured from the hue at which it begins to fade."""
    if angle >= _CIRCLE:
        angle -= _CIRCLE
    faded = min(max(min(angle, float32(4) * _SECTOR - angle), _BLACK), _SECTOR)
    return uint8(int32(value - np.rint(depth * faded * float32(1 / 255**2))))


@kernel((_BYTES, types.int32, _OUT))
def _shift_hue(source: np.ndarray, shift: int32, out: np.ndarray) -> None:
    """Convert each pixel to 8-bit HSV, add `shift` to its hue, and convert it back."""
    for pixel in range(len(source) // 3):
        red = float32(source[3 * pixel])
        green = float32(source[3 * pixel + 1])
        blue = float32(source[3 * pixel + 2])
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        saturation = float32(int32(float64(chroma / max(value, float32(1))) * 255))
        angle = float32(uint8(_hue(red, green, blue, value, chroma) + shift)) * float32(6)
        depth = value * saturation
        out[3 * pixel] = _channel(angle + float32(5) * _SECTOR, value, depth)
        out[3 * pixel + 1] = _channel(angle + float32(3) * _SECTOR, value, depth)
        out[3 * pixel + 2] = _channel(angle + _SECTOR, value, depth)


@kernel((_BYTES, writes("int64", 2)))
def _count_levels(source: np.ndarray, histograms: np.ndarray) -> None:
    for pixel in range(len(source) // 3):
        for channel in range(3):
            histograms[channel, source[3 * pixel + channel]] += 1


@kernel((_BYTES, reads("uint8", 2), _OUT))
def _look_up(source: np.ndarray, tables: np.ndarray, out: np.ndarray) -> None:
    for pixel in range(len(source) // 3):
        for channel in range(3):
            out[3 * pixel + channel] = tables[channel, source[3 * pixel + channel]]
