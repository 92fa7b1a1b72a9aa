"""Images with more than 8 bits a channel."""

import numpy as np
from PIL import Image, TiffImagePlugin

from batchserver.core.doubts import note_doubt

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


def grey_levels(image: Image.Image) -> np.ndarray:
    """uint8 `[H, W]` from deep grey, which Pillow's `convert` would clip to white."""
    values = np.asarray(image)
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    if image.mode == "F" or (image.mode == "I" and is_tiff):
        return _by_guessed_white(values)
    levels = (values >> (_bits(image) - 8)).astype(np.uint8)
    doubt_if_dark(levels)
    return ~levels if _is_negative(image) else levels


def doubt_if_dark(levels: np.ndarray) -> None:
    """Cameras and scanners often store 10 or 12 bits in 16, and do not say so."""
    if levels.max() < _DARK_BELOW:
        note_doubt("16- or 32-bit images that are dark, as they use under a quarter of their range", _RESCALE)


def _by_guessed_white(values: np.ndarray) -> np.ndarray:
    """Floats and signed integers do not say what white is: take the first usual one that holds them all."""
    usable = np.nan_to_num(values.astype(np.float64), posinf=0).clip(0)
    if not np.array_equal(usable, values):
        note_doubt("images whose negative, infinite or NaN values are served as black", _RESCALE)
    brightest = usable.max()
    white = next((usual for usual in _USUAL_WHITES if brightest <= usual), brightest)
    if white not in _USUAL_WHITES:
        note_doubt("images with values over 65,535, each scaled by its own brightest", _RESCALE)
    levels = np.rint(usable * (255 / white)).astype(np.uint8)
    if white > 1:
        doubt_if_dark(levels)
    return levels


def _bits(image: Image.Image) -> int:
    """Pillow widens other formats' deep values to 16 bits, but leaves a TIFF's as they are."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0])
    return 16


def _is_negative(image: Image.Image) -> bool:
    """A TIFF may say that zero is white. Pillow inverts it only if it has 8 bits or fewer."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return bool(image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO)
    return False
