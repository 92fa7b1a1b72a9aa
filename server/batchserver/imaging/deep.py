"""Scales the values of "deep" images, which have more than 8 bits per channel.

Unsigned integers span their type, or the number of bits that a TIFF declares. Floats span 0 to 1. Signed and
32-bit integers have no conventional range. A `value_range` overrides all of these. The range is never guessed
from the pixels, since that would scale each file differently.
"""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from batchserver.core.data_warnings import warn_about_data
from batchserver.core.errors import BadRecord

ValueRange = tuple[float, float]

_DARK_BELOW = 1 / 4  # 14-bit data reaches this share of the 16-bit range.
_WHITE_IS_ZERO = 0
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")


def has_readable_low_bytes(image: Image.Image) -> bool:
    """Whether `select_low_bytes` works on this image of 16-bit colour, which must not be loaded yet."""
    if getattr(image, "tag_v2", {}).get(TiffImagePlugin.PLANAR_CONFIGURATION, 1) != 1:
        return False
    return all(_DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in getattr(image, "tile", ()))


def select_low_bytes(image: Image.Image) -> list[int]:
    """Make Pillow load the low byte of each 16-bit value, by giving it the opposite byte order.

    Pillow has no mode for 16-bit colour, and normally keeps the high bytes. Returns the channel of the loaded
    image that completes each channel of a normal load.
    """
    file: Any = image
    mode, order = _raw_mode(file.tile[0]).split(";16")
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    # Grey with alpha has only one byte order in Pillow, so its four bytes are loaded as four channels.
    raw_mode = "RGBA" if mode == "LA" else f"{mode};16{'L' if is_big_endian else 'B'}"
    for place, tile in enumerate(file.tile):
        changed = (*tile[:3], raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:]))
        file.tile[place] = getattr(tile, "_make", tuple)(changed)  # a named tuple since Pillow 11
    return [1, 1, 1, 3] if mode == "LA" else list(range(len(image.getbands())))


def fractions(values: np.ndarray, image: Image.Image, value_range: ValueRange | None) -> np.ndarray:
    """Scale the `values` that were read from `image` to float64, from 0 for black to 1 for white."""
    is_float = values.dtype.kind == "f"
    values = values.astype(np.float64)
    if value_range is None:
        value_range = (0, 1 if _lacks_a_range(image) else 2 ** _bits(image) - 1)
        if _lacks_a_range(image):
            _require_fractions(values, image.mode == "F")
    black, white = value_range
    values -= black
    values /= white - black
    if is_float:
        np.nan_to_num(values, copy=False)
    values.clip(0, 1, out=values)
    return 1 - values if _is_negative(image) else values


def levels(values: np.ndarray, image: Image.Image, value_range: ValueRange | None) -> np.ndarray:
    """Like `fractions`, but return uint8. Pillow's `convert` would clip all values above 255 to white."""
    if value_range is not None or _lacks_a_range(image):
        return np.rint(fractions(values, image, value_range) * 255).astype(np.uint8)
    high_bits = (values >> (_bits(image) - 8)).astype(np.uint8)
    warn_if_dark(values.max() / 2 ** _bits(image))
    return ~high_bits if _is_negative(image) else high_bits


def warn_if_dark(brightest: float) -> None:
    """Report a data warning, since cameras and scanners often store 10 or 12 bits in 16 without saying so."""
    if 0 < brightest < _DARK_BELOW:
        warn_about_data(
            "16-bit images that are dark in 8 bits, because they use under a quarter of their range",
            "set the pipeline's `value_range`: [0, 4095] for 12 bits, or [0, 65535] if they are dark",
        )


def _require_fractions(values: np.ndarray, is_float: bool) -> None:
    if is_float and ((values >= 0) & (values <= 1)).all():
        return
    finite = values[np.isfinite(values)]
    found = [f"values from {finite.min():g} to {finite.max():g}"] if finite.size else []
    if finite.size < values.size:
        found.append("NaN or infinite values")
    raise BadRecord(
        f"the {'float' if is_float else 'integer'} image holds {' and '.join(found)}, and its range is not "
        "stated; set `value_range: [black, white]` in the pipeline or in the recipe's entry, such as "
        "[0, 255] or [-1, 1]. Values are clipped to that range, and NaN becomes black"
    )


def _lacks_a_range(image: Image.Image) -> bool:
    """Whether the values are floats, or signed or 32-bit. Outside TIFF, mode `I` means unsigned 16 bits."""
    return image.mode == "F" or (image.mode == "I" and isinstance(image, TiffImagePlugin.TiffImageFile))


def _raw_mode(tile: Any) -> str:
    return tile[3] if isinstance(tile[3], str) else tile[3][0]


def _bits(image: Image.Image) -> int:
    """Return the bits per channel. Pillow scales deep values to 16 bits in every format but TIFF."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0])
    return 16


def is_deep_colour(image: Image.Image) -> bool:
    """Whether the image, which must not be loaded yet, has several channels of 16 bits."""
    if len(image.getbands()) == 1:
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _bits(image) == 16
    return image.format == "PNG" and any(";16" in _raw_mode(tile) for tile in getattr(image, "tile", ()))


def _is_negative(image: Image.Image) -> bool:
    """Whether a TIFF declares that zero is white. Pillow inverts only files of up to 8 bits."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and not _lacks_a_range(image):
        return bool(image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO)
    return False
