"""Images with more than 8 bits a channel."""

from collections.abc import Callable

import numpy as np
from PIL import Image, TiffImagePlugin

Doubt = Callable[[str, str], None]

_DARK_BELOW = 64  # the brightest level that 14 bits reach in a file of 16
_USUAL_WHITES = (1, 255, 65535)
_WHITE_IS_ZERO = 0
_RESCALE = "rescale the files to their full range, or list them in source.exclude"


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def is_deep_colour(image: Image.Image) -> bool:
    """Ask before the image is loaded: Pillow keeps only the high 8 bits of these."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _bits(image) == 16
    return image.format == "PNG" and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))


def grey_levels(image: Image.Image, doubt: Doubt) -> np.ndarray:
    """uint8 `[H, W]` from deep grey, which Pillow's `convert` would clip to white."""
    values = np.asarray(image)
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    if image.mode == "F" or (image.mode == "I" and is_tiff):
        return _by_guessed_white(values, doubt)
    levels = (values >> (_bits(image) - 8)).astype(np.uint8)
    doubt_if_dark(levels, doubt)
    # Pillow inverts such a TIFF only if it has 8 bits or fewer.
    if _tag(image, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        return ~levels
    return levels


def doubt_if_dark(levels: np.ndarray, doubt: Doubt) -> None:
    """Cameras and scanners often store 10 or 12 bits in 16, and do not say so."""
    if levels.max() < _DARK_BELOW:
        doubt("images of over 8 bits that use under a quarter of their range, so are nearly black", _RESCALE)


def _by_guessed_white(values: np.ndarray, doubt: Doubt) -> np.ndarray:
    """Floats and signed integers do not say what white is: take the first usual one that holds them all."""
    usable = np.nan_to_num(values.astype(np.float64), posinf=0).clip(0)
    if not np.array_equal(usable, values):
        doubt("images whose negative, infinite or NaN values are served as black", _RESCALE)
    brightest = usable.max()
    white = next((usual for usual in _USUAL_WHITES if brightest <= usual), brightest)
    if white not in _USUAL_WHITES:
        doubt("images with values over 65,535, each scaled by its own brightest", _RESCALE)
    levels = np.rint(usable * (255 / white)).astype(np.uint8)
    if white > 1:
        doubt_if_dark(levels, doubt)
    return levels


def _bits(image: Image.Image) -> int:
    """Pillow widens other formats' values to 16 bits, but leaves a TIFF's as they are."""
    declared = _tag(image, TiffImagePlugin.BITSPERSAMPLE)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return declared[0] if isinstance(declared, tuple) else 1
    return 16


def _tag(image: Image.Image, number: int) -> object:
    return getattr(image, "tag_v2", {}).get(number)
