"""Conversion to sRGB from RGB profiles that consist of three tone curves and a matrix.

Nearly all profiles of photographs are of this kind: Adobe RGB, Display P3 and those of cameras and monitors.
The kernel repeats the fixed-point arithmetic that LittleCMS uses for them on 8-bit pixels, in a fraction
of the time. Each table is rounded as LittleCMS rounds it, so that the pixels are the same. Profiles for which
LittleCMS does anything else are rejected here, and `profiles` gives those to LittleCMS itself.
"""

import functools
import struct
from typing import Any

import numpy as np

from batchserver.simd.compiler import kernel, reads, writes

_FRACTION_BITS = 14
_ONE = 1 << _FRACTION_BITS
_MARGIN = 3 * _ONE  # how far outside sRGB a colour may lie, below black or above white
_TAG_TABLE_START = 128
_TAG = struct.Struct(">4sII")  # a name, an offset and a length
_LOOKUP_TABLES = (b"A2B0", b"D2B0")  # They take precedence over the curves and the matrix.
_NEAR_IDENTITY = 1e-4
_NEAR_SRGB = 0.25  # Display P3 is within this, and Adobe RGB is not.
_PARAMETER_COUNTS = (1, 3, 4, 5, 7)  # by the function type of a parametric curve


class MatrixShaper:
    """The conversion for one profile. The constructor raises ValueError if the kernel cannot apply it."""

    def __init__(self, profile: bytes, srgb: Any) -> None:
        """`srgb` is the `ImageCms` profile to convert to."""
        try:
            tags = _tags(profile)
            with np.errstate(all="ignore"):
                curves = _fixed_point([_tone_curve(tags[name]) for name in (b"rTRC", b"gTRC", b"bTRC")])
            colorants = [np.frombuffer(tags[name], ">i4", 3, 8) for name in (b"rXYZ", b"gXYZ", b"bXYZ")]
        except (KeyError, IndexError, struct.error) as error:
            raise ValueError("the profile lacks a tone curve or a colorant") from error
        targets = [srgb.red_colorant[0], srgb.green_colorant[0], srgb.blue_colorant[0]]
        exact_matrix = np.linalg.solve(np.transpose(targets), np.transpose(colorants) / 65536)
        if any(name in tags for name in _LOOKUP_TABLES):
            raise ValueError("the profile has a lookup table")
        if curves[:, 0].any():
            raise ValueError("the profile's black is not zero, for which LittleCMS compensates")
        distance = np.abs(exact_matrix - np.eye(3)).max()
        if distance < _NEAR_IDENTITY:
            raise ValueError("the profile has the primaries of sRGB, so LittleCMS joins the curves")
        matrix = _fixed_point(exact_matrix)

        # The axes are input channel, level and output channel. A pixel's result is the sum of three rows.
        terms = curves[:, :, None] * matrix.T[:, None, :]
        # The kernel checks no bounds, so every sum must lie within the table of levels.
        least = terms.min(axis=1).clip(max=0).sum(axis=0).min()
        most = terms.max(axis=1).clip(min=0).sum(axis=0).max()
        if max(-least, most) >= _MARGIN * _ONE:
            raise ValueError("the profile's colours lie too far outside sRGB")
        terms[0] += _MARGIN * _ONE + _ONE // 2
        self._terms = terms.astype(np.int32, order="C")
        levels = _srgb_levels()[_MARGIN + curves.clip(0, _ONE)]
        self.is_near_srgb = bool(distance < _NEAR_SRGB and np.abs(levels - np.arange(256)).max() <= 1)
        """Whether the profile has the tone curve of sRGB, and similar primaries."""

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Convert uint8 `[H, W, 3]`. A dense, writable array is converted in place."""
        pixels = np.require(pixels, requirements=("C", "W"))
        _convert(pixels.reshape(-1, 3), self._terms, _srgb_levels())
        return pixels


def _tags(profile: bytes) -> dict[bytes, memoryview]:
    (count,) = struct.unpack_from(">I", profile, _TAG_TABLE_START)
    table = profile[_TAG_TABLE_START + 4 :][: count * _TAG.size]
    return {name: memoryview(profile)[start : start + size] for name, start, size in _TAG.iter_unpack(table)}


def _tone_curve(tag: memoryview) -> np.ndarray:
    """Evaluate an ICC `curveType` or `parametricCurveType` tag: the linear light of each of 256 levels."""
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
    g, a, b, c, d, e, f = parameters.tolist() + [1, 0, 0, 0, 0, 0][len(parameters) - 1 :]
    power = np.maximum(a * x + b, 0) ** g
    return (power + c if function <= 2 else np.where(x >= d, power + e, c * x + f)).astype(np.float32)


def _fixed_point(values: Any) -> np.ndarray:
    scaled = np.floor(np.asarray(values, np.float64) * _ONE + 0.5)
    if not (np.abs(scaled) < 1 << 24).all():
        raise ValueError("a number of the profile is out of range")
    return scaled.astype(np.int64)


@functools.cache
def _srgb_levels() -> np.ndarray:
    """Return the table from fixed-point linear light to 8-bit sRGB. It starts `_MARGIN` below black."""
    light = np.arange(_ONE + 1) / _ONE
    is_bright = light >= ((0.04045 + 0.055) / 1.055) ** 2.4
    encoded = np.where(is_bright, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light).astype(np.float32)
    words = np.floor(encoded.astype(np.float64) * 65535 + 0.5).astype(np.int64)
    return np.pad(((words * 65281 + (1 << 23)) >> 24).astype(np.uint8), _MARGIN, "edge")


@kernel((writes("uint8", 2), reads("int32", 3), reads("uint8", 1)))
def _convert(pixels: np.ndarray, terms: np.ndarray, levels: np.ndarray) -> None:
    # Flat arrays and unsigned indices avoid multiplications by strides and tests for negative indices.
    data = pixels.reshape(-1)
    rows = terms.reshape(-1)
    for pixel in range(len(pixels)):
        red = 3 * np.int64(data[np.uint64(3 * pixel)])
        green = 3 * (256 + np.int64(data[np.uint64(3 * pixel + 1)]))
        blue = 3 * (512 + np.int64(data[np.uint64(3 * pixel + 2)]))
        for channel in range(3):
            light = rows[red + channel] + rows[green + channel] + rows[blue + channel]
            data[np.uint64(3 * pixel + channel)] = levels[np.uint64(light >> _FRACTION_BITS)]
