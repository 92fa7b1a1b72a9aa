"""Conversion to sRGB from RGB profiles that consist of three tone curves and a matrix.

Nearly all profiles of photographs are of this kind: Adobe RGB, Display P3 and those of cameras and monitors.
The kernel repeats the fixed-point arithmetic that LittleCMS uses for them on 8-bit pixels, in about a seventh
of the time. Each table is rounded as LittleCMS rounds it, so that the pixels are the same. `profiles` checks
that for each profile, and uses LittleCMS itself where the check fails.
"""

import functools
import struct
from typing import Any

import numpy as np

from batchserver.simd.compiler import kernel, reads, writes

_FRACTION_BITS = 14
_ONE = 1 << _FRACTION_BITS
_TAG_TABLE_START = 128
_TAG = struct.Struct(">4sII")  # a name, an offset and a length
_PARAMETER_COUNTS = (1, 3, 4, 5, 7)  # by the function type of a parametric curve


class MatrixShaper:
    """Raises ValueError if the profile has no usable curves and matrix."""

    def __init__(self, profile: bytes, srgb: Any) -> None:
        """`srgb` is the `ImageCms` profile to convert to."""
        try:
            tags = _tags(profile)
            with np.errstate(all="ignore"):
                self._curves = _fixed_point([_tone_curve(tags[name]) for name in (b"rTRC", b"gTRC", b"bTRC")])
            colorants = [np.frombuffer(tags[name], ">i4", 3, 8) for name in (b"rXYZ", b"gXYZ", b"bXYZ")]
        except (KeyError, IndexError, struct.error) as error:
            raise ValueError("the profile lacks a tone curve or a colorant") from error
        targets = [srgb.red_colorant[0], srgb.green_colorant[0], srgb.blue_colorant[0]]
        self._matrix = _fixed_point(np.linalg.solve(np.transpose(targets), np.transpose(colorants) / 65536))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Convert uint8 `[H, W, 3]` into a new array."""
        out = np.empty(pixels.shape, np.uint8)
        _convert(pixels.ravel(), self._curves, self._matrix, _srgb_levels(), out.reshape(-1))
        return out


def _tags(profile: bytes) -> dict[bytes, memoryview]:
    (count,) = struct.unpack_from(">I", profile, _TAG_TABLE_START)
    table = profile[_TAG_TABLE_START + 4 :][: count * _TAG.size]
    return {name: memoryview(profile)[start : start + size] for name, start, size in _TAG.iter_unpack(table)}


def _tone_curve(tag: memoryview) -> np.ndarray:
    """The linear light of each of the 256 levels, by ICC.1's `curveType` or `parametricCurveType`."""
    x = (np.arange(256) / 255).astype(np.float32).astype(np.float64)
    if tag[:4] == b"curv":
        (count,) = struct.unpack_from(">I", tag, 8)
        points = np.frombuffer(tag, ">u2", count, 12).astype(np.int64)
        if count <= 1:
            return (x ** (points[0] / 256 if count else 1)).astype(np.float32)
        # A table is interpolated in 16.16 fixed point.
        position = np.arange(256) * 257 * (count - 1)
        position += (position + 0x7FFF) // 0xFFFF
        low = points[position >> 16]
        high = points[np.minimum((position >> 16) + 1, count - 1)]
        return ((low + (((high - low) * (position & 0xFFFF) + 0x8000) >> 16)) / 65535).astype(np.float32)
    (function,) = struct.unpack_from(">H", tag, 8)
    parameters = np.frombuffer(tag, ">i4", _PARAMETER_COUNTS[function], 12) / 65536
    g, a, b, c, d, e, f = (*parameters, *(1, 0, 0, 0, 0, 0)[len(parameters) - 1 :])
    power = np.maximum(a * x + b, 0) ** g
    return (power + c if function <= 2 else np.where(x >= d, power + e, c * x + f)).astype(np.float32)


def _fixed_point(values: Any) -> np.ndarray:
    scaled = np.floor(np.asarray(values, np.float64) * _ONE + 0.5)
    if not (np.abs(scaled) < 1 << 24).all():
        raise ValueError("a number of the profile is out of range")
    return np.ascontiguousarray(scaled, np.int64)


@functools.cache
def _srgb_levels() -> np.ndarray:
    """The 8-bit sRGB level of each fixed-point amount of linear light."""
    light = np.arange(_ONE + 1) / _ONE
    is_bright = light >= ((0.04045 + 0.055) / 1.055) ** 2.4
    encoded = np.where(is_bright, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light).astype(np.float32)
    words = np.floor(encoded.astype(np.float64) * 65535 + 0.5).astype(np.int64)
    return ((words * 65281 + (1 << 23)) >> 24).astype(np.uint8)


@kernel((reads("uint8", 1), reads("int64", 2), reads("int64", 2), reads("uint8", 1), writes("uint8", 1)))
def _convert(
    source: np.ndarray, curves: np.ndarray, matrix: np.ndarray, levels: np.ndarray, out: np.ndarray
) -> None:
    # The compiler keeps the entries of a tuple in registers. It would load an array's for each pixel.
    rows = (
        (matrix[0, 0], matrix[0, 1], matrix[0, 2]),
        (matrix[1, 0], matrix[1, 1], matrix[1, 2]),
        (matrix[2, 0], matrix[2, 1], matrix[2, 2]),
    )
    for pixel in range(len(source) // 3):
        red = curves[0, source[3 * pixel]]
        green = curves[1, source[3 * pixel + 1]]
        blue = curves[2, source[3 * pixel + 2]]
        for channel in range(3):
            row = rows[channel]
            light = (row[0] * red + row[1] * green + row[2] * blue + _ONE // 2) >> _FRACTION_BITS
            out[3 * pixel + channel] = levels[np.uint64(min(max(light, 0), _ONE))]
