"""Converts HDR and wide-gamut frames to SDR with the primaries of BT.709 and sRGB.

Each pixel's *signal* (its non-linear R, G and B) is converted to linear *light*, converted to the new
primaries, tone-mapped if it is HDR, and encoded as 8-bit *levels*. The tone curve is FFmpeg's `mobius`, with
HDR's reference white at 203 nits and a fixed peak of 1,000 nits. So a pixel's value depends neither on other
pixels nor on metadata that only some frames carry. Reference white becomes level 217, and
light under 61 nits keeps its proportions. In 4:4:4, the result is within 3 levels of FFmpeg's filters.

Every CPU gives the same bytes. The kernel uses only integers and lookup tables. The tables are computed with
`decimal` and with the four basic float operations, which IEEE 754 defines exactly; libm is never called.
"""

import decimal
import functools
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, subroutine, writes

# Transfer characteristics and primaries, by their numbers in ITU-T H.273.
_LINEAR = 8
_SRGB = 13
_PQ = 16
_HLG = 18
HDR_TRANSFERS = (_PQ, _HLG)
_BT709 = 1
_BT2020 = 9
# Matrices from linear light in BT.2020, DCI-P3 (11) and Display P3 (12) to BT.709. DCI-P3's white point is
# adapted with the Bradford transform.
_GAMUTS = {
    _BT2020: (
        (1.660491, -0.587641, -0.072850),
        (-0.124550, 1.132900, -0.008349),
        (-0.018151, -0.100579, 1.118730),
    ),
    11: (
        (1.157516, -0.154962, -0.002554),
        (-0.041500, 1.045568, -0.004068),
        (-0.018050, -0.078578, 1.096628),
    ),
    12: ((1.224940, -0.224940, 0.0), (-0.042057, 1.042057, 0.0), (-0.019638, -0.078636, 1.098274)),
}

_WHITE_NITS = 203
_PEAK_NITS = 1000
_KNEE = 0.3
"""The fraction of reference white below which the tone curve is the identity."""

# The number of fractional bits in a signal, in linear light and weights, and in a gain.
_SIGNAL_BITS = 16
_LIGHT_BITS = 24
_GAIN_BITS = 16
_MAX_SIGNAL = (9 << _SIGNAL_BITS) // 8  # Limited range extends above 1, and HLG cameras use that.
_WHITE = 1 << _LIGHT_BITS
_TONE_SHIFT = 14
_CURVE_STEP = 64  # A curve is evaluated at signals this far apart, and interpolated between them.
# Tables that are indexed by light have fine bins for dark values, and coarse bins from there up to white.
_DARK = 1 << 16
_FINE_SHIFT = 4
_COARSE_SHIFT = 10
_COARSE_OFFSET = (_DARK >> _FINE_SHIFT) - (_DARK >> _COARSE_SHIFT)
_RED_LUMINANCE, _GREEN_LUMINANCE, _BLUE_LUMINANCE = (
    round(share * (1 << _GAIN_BITS)) for share in (0.2627, 0.6780, 0.0593)
)

_Curve = Callable[[Decimal], Decimal]


def needs_mapping(transfer: int, primaries: int) -> bool:
    """Return whether frames with these tags need conversion for an sRGB display.

    Players convert no others.
    """
    return transfer in (*HDR_TRANSFERS, _LINEAR) or primaries in _GAMUTS


def mapped(
    samples: list[np.ndarray], subsampling: tuple[int, int], to_rgb: np.ndarray, transfer: int, primaries: int
) -> np.ndarray:
    """Convert three planes of any bit depth to SDR uint8 `[3, H, W]`.

    `subsampling` is the number of pixels across and down that one sample of the last two planes covers.
    `to_rgb` is the result of `colour.signal_weights`.
    """
    if transfer in HDR_TRANSFERS and primaries not in (*_GAMUTS, _BT709):
        primaries = _BT2020
    height, width = samples[0].shape
    across, down = subsampling
    if any(each.shape[0] * down < height or each.shape[1] * across < width for each in samples[1:]):
        raise ValueError("the chroma planes do not cover the frame")
    out = np.empty((3, height, width), np.uint8)
    _map(
        *(np.ascontiguousarray(each, np.uint16) for each in samples),
        across.bit_length() - 1,
        down.bit_length() - 1,
        _fixed(to_rgb, _SIGNAL_BITS + _LIGHT_BITS),
        _fixed(np.array(_GAMUTS.get(primaries, np.eye(3))), _LIGHT_BITS),
        *_tables(transfer),
        out,
    )
    return out


class _LookupTables(NamedTuple):
    light: np.ndarray
    """The linear light for each signal."""
    scene_gains: np.ndarray
    """For HLG, the gain from scene light to display light for each bin of luminance. Otherwise empty."""
    tone_gains: np.ndarray
    """The tone curve's gain, indexed by a pixel's brightest channel. Brighter pixels use the last entry."""
    levels: np.ndarray
    """The 8-bit level for each bin of light."""


@functools.cache
def _tables(transfer: int) -> _LookupTables:
    display: _Curve = _srgb if transfer == _SRGB else _bt1886
    curves: dict[int, _Curve] = {_PQ: _pq, _HLG: _hlg, _LINEAR: Decimal}
    signals = range(0, _MAX_SIGNAL + 1, _CURVE_STEP)
    nodes = _evaluated(curves.get(transfer, display), signals, 1 << _SIGNAL_BITS)
    between = nodes[:-1, None] + np.diff(nodes)[:, None] * np.arange(_CURVE_STEP) // _CURVE_STEP
    light = np.minimum(np.append(between, nodes[-1]), np.iinfo(np.int32).max)

    middles = np.arange(_DARK, _WHITE + 1, 1 << _COARSE_SHIFT) + (1 << (_COARSE_SHIFT - 1))
    bins = np.concatenate([np.arange(0, _DARK, 1 << _FINE_SHIFT), middles])
    levels = np.searchsorted(_evaluated(display, range(1, 2 * 255, 2), 2 * 255), bins, side="right")

    scene_gains = np.empty(0)
    if transfer == _HLG:
        # HLG's system gamma is 1.2, so the gain is the fifth root of the luminance, computed here to 12 bits.
        roots = np.searchsorted(np.arange(1 << 12, dtype=np.int64) ** 5, bins << (5 * 12 - _LIGHT_BITS))
        scene_gains = (roots << (_GAIN_BITS - 12)) * _PEAK_NITS // _WHITE_NITS
    tone_gains = _fixed(_mobius_gains() if transfer in HDR_TRANSFERS else np.ones(1), _GAIN_BITS)
    wide = [each.astype(np.int32) for each in (light, scene_gains, tone_gains)]
    return _LookupTables._make([*wide, levels.astype(np.uint8)])


def _fixed(values: np.ndarray, bits: int) -> np.ndarray:
    return np.rint(values * (1 << bits)).astype(np.int64)


def _evaluated(curve: _Curve, numerators: range, denominator: int) -> np.ndarray:
    """Return the fixed-point light that `curve` gives for each signal `numerator / denominator`."""
    with decimal.localcontext(decimal.Context(prec=16, rounding=decimal.ROUND_HALF_EVEN, traps=[])):
        return np.array([round(curve(Decimal(each) / denominator) * _WHITE) for each in numerators], np.int64)


def _bt1886(signal: Decimal) -> Decimal:
    return signal ** Decimal("2.4")


def _srgb(signal: Decimal) -> Decimal:
    if signal <= Decimal("0.04045"):
        return signal / Decimal("12.92")
    return ((signal + Decimal("0.055")) / Decimal("1.055")) ** Decimal("2.4")


def _pq(signal: Decimal) -> Decimal:
    """Return the light for an SMPTE ST 2084 signal, in units of reference white."""
    root = signal ** (Decimal(32) / 2523)
    ratio = max(128 * root - 107, Decimal(0)) / (2413 - 2392 * root)
    return ratio ** (Decimal(8192) / 1305) * 10_000 / _WHITE_NITS


def _hlg(signal: Decimal) -> Decimal:
    """Return the scene light, from 0 to 1, for a BT.2100 HLG signal."""
    if 2 * signal <= 1:
        return signal * signal / 3
    return (((signal - Decimal("0.55991073")) / Decimal("0.17883277")).exp() + Decimal("0.28466892")) / 12


def _mobius_gains() -> np.ndarray:
    """Return the tone curve's output divided by its input, up to the brightest value that PQ can produce."""
    bins_to_white = _WHITE >> _TONE_SHIFT
    light = (np.arange(84 * bins_to_white) + 0.5) / bins_to_white
    peak = _PEAK_NITS / _WHITE_NITS
    a = -_KNEE * _KNEE * (peak - 1) / (_KNEE * _KNEE - 2 * _KNEE + peak)
    b = (_KNEE * _KNEE - 2 * _KNEE * peak + peak) / (peak - 1)
    curve = (b + _KNEE) * (b + _KNEE) / (b - a) * (light + a) / (light + b)
    return np.where(light > _KNEE, curve / light, 1)


@subroutine
def _bin(light: int) -> int:
    if light < _DARK:
        return max(light, 0) >> _FINE_SHIFT
    return _COARSE_OFFSET + (min(light, _WHITE) >> _COARSE_SHIFT)


@subroutine
def _weighted(weights: tuple[int, ...], one: int, two: int, three: int, offset: int) -> int:
    return (weights[0] * one + weights[1] * two + weights[2] * three + offset) >> _LIGHT_BITS


@subroutine
def _signal(weights: tuple[int, ...], one: int, two: int, three: int) -> np.uint64:
    return np.uint64(min(max(_weighted(weights, one, two, three, weights[3]), 0), _MAX_SIGNAL))


@kernel(
    (
        *[reads("uint16", 2)] * 3,
        *[types.int64] * 2,
        *[reads("int64", 2)] * 2,
        *[reads("int32", 1)] * 3,
        reads("uint8", 1),
        writes("uint8", 3),
    )
)
def _map(
    first: np.ndarray,
    second: np.ndarray,
    third: np.ndarray,
    across_shift: int,
    down_shift: int,
    to_rgb: np.ndarray,
    gamut: np.ndarray,
    light: np.ndarray,
    scene_gains: np.ndarray,
    tone_gains: np.ndarray,
    levels: np.ndarray,
    out: np.ndarray,
) -> None:
    height, width = first.shape
    # Each stage processes a whole row in its own loop, so that its weights stay in registers.
    rgb = np.empty((3, width), np.int64)
    for row in range(height):
        chroma_row = row >> down_shift
        for channel in range(3):
            weights = (to_rgb[channel, 0], to_rgb[channel, 1], to_rgb[channel, 2], to_rgb[channel, 3])
            for x in range(width):
                at = np.uint64(x >> across_shift)
                signal = _signal(weights, first[row, x], second[chroma_row, at], third[chroma_row, at])
                rgb[channel, x] = light[signal]
        if len(scene_gains):
            for x in range(width):
                luminance = (
                    _RED_LUMINANCE * rgb[0, x] + _GREEN_LUMINANCE * rgb[1, x] + _BLUE_LUMINANCE * rgb[2, x]
                )
                gain = scene_gains[np.uint64(_bin(luminance >> _GAIN_BITS))]
                for channel in range(3):
                    rgb[channel, x] = rgb[channel, x] * gain >> _GAIN_BITS
        for x in range(width):
            one, two, three = rgb[0, x], rgb[1, x], rgb[2, x]
            red = _weighted((gamut[0, 0], gamut[0, 1], gamut[0, 2]), one, two, three, 0)
            green = _weighted((gamut[1, 0], gamut[1, 1], gamut[1, 2]), one, two, three, 0)
            blue = _weighted((gamut[2, 0], gamut[2, 1], gamut[2, 2]), one, two, three, 0)
            gain = tone_gains[np.uint64(min(max(red, green, blue, 0) >> _TONE_SHIFT, len(tone_gains) - 1))]
            out[0, row, x] = levels[np.uint64(_bin(red * gain >> _GAIN_BITS))]
            out[1, row, x] = levels[np.uint64(_bin(green * gain >> _GAIN_BITS))]
            out[2, row, x] = levels[np.uint64(_bin(blue * gain >> _GAIN_BITS))]
