"""Conversion from embedded ICC colour profiles to sRGB, with the pixels of `ImageCms.profileToProfile`.

A profile is applied only if it moves a colour. Its name cannot tell that, since sRGB has dozens of names. A
profile that is damaged, or is for other channels than the image has, is ignored, as image viewers ignore it.
"""

import functools
import io
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from PIL import Image, ImageCms, features

from batchserver.core.errors import ConfigError
from batchserver.imaging.shaper import MatrixShaper

_SAME_WITHIN_LEVELS = 3  # sRGB profiles approximate its curve, each in its own way
_TEST_LEVELS = (0, 8, 24, 64, 128, 192, 255)
_COLOURS_COMPARED = 16_384
_MAX_PROFILES = 2_000
_TRANSFORM_BYTES = 16 << 20  # more than LittleCMS needs to build a transform
_MODES_BY_COLOUR_SPACE = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "F")

Conversion = Callable[[Image.Image | np.ndarray], np.ndarray]
"""From an image, or from uint8 `[H, W, 3]`, to uint8 `[H, W, 3]` in sRGB. It may overwrite the array."""

# By the profile's digest, since a profile may be megabytes long.
_moves_colours: dict[bytes, bool] = {}
_shapers: dict[bytes, MatrixShaper | None] = {}


def conversion_to_srgb(profile: bytes, mode: str) -> Conversion | None:
    """The conversion for an image of Pillow's `mode`, or None if its pixels stay as they are."""
    if _mode_of(profile) not in _fitting_modes(mode):
        return None
    digest = xxhash.xxh3_128_digest(profile)
    if not _remembered(_moves_colours, digest, _differs_from_srgb, profile):
        return None
    return functools.partial(_to_srgb, profile, digest)


def require_colour_management() -> None:
    if not features.check_module("littlecms2"):
        raise ConfigError(
            "color_profile: srgb needs a Pillow with LittleCMS; install a current wheel of it, "
            "with `pip install --upgrade --only-binary pillow pillow`"
        )


def _remembered(
    results: dict[bytes, Any], digest: bytes, compute: Callable[[bytes], Any], profile: bytes
) -> Any:
    try:
        return results[digest]
    except KeyError:
        if len(results) >= _MAX_PROFILES:
            results.clear()
        result = results[digest] = compute(profile)
        return result


def _to_srgb(profile: bytes, digest: bytes, image: Image.Image | np.ndarray) -> np.ndarray:
    if shaper := _remembered(_shapers, digest, _verified_shaper, profile):
        return shaper(image if isinstance(image, np.ndarray) else np.asarray(image.convert("RGB")))
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    return np.asarray(_optimised_transform(profile).apply(image.convert(_mode_of(profile))))


def _mode_of(profile: bytes) -> str | None:
    return _MODES_BY_COLOUR_SPACE.get(profile[16:20])


def _fitting_modes(mode: str) -> tuple[str, ...]:
    if mode in _GREY_MODES:
        return ("L", "RGB")  # an editor that drops the colours often keeps their profile
    if mode in ("CMYK", "LAB"):
        return (mode,)
    return ("RGB",)


def _differs_from_srgb(profile: bytes) -> bool:
    """False also for a damaged profile."""
    require_colour_management()
    try:
        # Optimising a transform takes milliseconds, which a few hundred pixels do not repay.
        transform = _transform(profile, ImageCms.Flags.NOOPTIMIZE)
    except (OSError, ImageCms.PyCMSError):
        # LittleCMS reports a failed allocation in the same words. In that case this raises MemoryError.
        np.empty(_TRANSFORM_BYTES, np.uint8)
        return False
    mode = _mode_of(profile)
    if mode == "CMYK":
        return True
    colours = np.array([list(itertools.product(_TEST_LEVELS, repeat=3))], np.uint8)
    before = Image.fromarray(colours).convert(mode)
    moved = np.asarray(transform.apply(before), int) - np.asarray(before.convert("RGB"))
    return bool(np.abs(moved).max() > _SAME_WITHIN_LEVELS)


def _verified_shaper(profile: bytes) -> MatrixShaper | None:
    """The profile's kernel, if that gives exactly the pixels of LittleCMS for a spread of colours."""
    if _mode_of(profile) != "RGB":
        return None
    try:
        shaper = MatrixShaper(profile, ImageCms.createProfile("sRGB"))
    except ValueError:
        return None
    # Multiples of the golden ratio are spread evenly, so each channel takes all of its levels.
    numbers = (np.arange(_COLOURS_COMPARED) * 0x9E3779 % (1 << 24)).astype("<u4")
    colours = np.ascontiguousarray(numbers.view(np.uint8).reshape(1, -1, 4)[..., :3])
    expected = np.asarray(_optimised_transform(profile).apply(Image.fromarray(colours)))
    return shaper if np.array_equal(shaper(colours), expected) else None


@functools.lru_cache(16)
def _optimised_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    return _transform(profile, ImageCms.Flags.NONE)


def _transform(profile: bytes, flags: Any) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(source, srgb, str(_mode_of(profile)), "RGB", flags=flags)
