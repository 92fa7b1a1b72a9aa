"""Embedded ICC colour profiles: which of them matter, and conversion from those to sRGB.

A profile matters if converting by it would move a colour. Names cannot tell: sRGB has dozens.
"""

import functools
import io
import itertools
from typing import Any, Literal

import numpy as np
import xxhash
from PIL import Image, ImageCms, features

from batchserver.core.errors import ConfigError

Verdict = Literal["srgb", "other", "unusable"]

_SAME_WITHIN_LEVELS = 3  # sRGB profiles approximate its curve, each in its own way
_TEST_LEVELS = (0, 8, 24, 64, 128, 192, 255)
_MAX_VERDICTS = 10_000
_MODES_BY_COLOUR_SPACE = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "F")

_verdicts: dict[bytes, Verdict] = {}  # by digest: a dataset has few profiles, but each may be megabytes long


def judge_profile(profile: bytes, mode: str) -> Verdict:
    """What `profile` means for an image of Pillow's `mode`. Unusable is damaged, or for other channels."""
    if _mode_of(profile) not in _fitting_modes(mode):
        return "unusable"
    digest = xxhash.xxh3_128_digest(profile)
    verdict = _verdicts.get(digest)
    if verdict is None:
        if len(_verdicts) >= _MAX_VERDICTS:
            _verdicts.clear()
        verdict = _verdicts[digest] = _try_out(profile)
    return verdict


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """An RGB image, as `ImageCms.profileToProfile` makes it. The profile must have been judged `other`."""
    require_colour_management()
    mode = _mode_of(profile)
    if image.mode != mode:
        image = image.convert(mode)
    return _fast_transform(profile).apply(image)


def require_colour_management() -> None:
    if not features.check_module("littlecms2"):
        raise ConfigError(
            "color_profile: srgb needs a Pillow with LittleCMS; install a current wheel of it, "
            "with `pip install --upgrade --only-binary pillow pillow`"
        )


def _mode_of(profile: bytes) -> str | None:
    return _MODES_BY_COLOUR_SPACE.get(profile[16:20])


def _fitting_modes(mode: str) -> tuple[str, ...]:
    if mode in _GREY_MODES:
        return ("L", "RGB")  # an editor that drops the colours often keeps their profile
    if mode in ("CMYK", "LAB"):
        return (mode,)
    return ("RGB",)


def _try_out(profile: bytes) -> Verdict:
    if not features.check_module("littlecms2"):
        return "other"
    try:
        # Optimising a transform takes milliseconds, which a few hundred pixels do not repay.
        transform = _transform(profile, ImageCms.Flags.NOOPTIMIZE)
    except (OSError, ImageCms.PyCMSError):
        return "unusable"
    mode = _mode_of(profile)
    if mode == "CMYK":
        return "other"
    colours = np.array([list(itertools.product(_TEST_LEVELS, repeat=3))], np.uint8)
    before = Image.fromarray(colours).convert(mode)
    moved = np.asarray(transform.apply(before), int) - np.asarray(before.convert("RGB"))
    return "srgb" if np.abs(moved).max() <= _SAME_WITHIN_LEVELS else "other"


@functools.lru_cache(8)
def _fast_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    return _transform(profile, ImageCms.Flags.NONE)


def _transform(profile: bytes, flags: Any) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(source, srgb, str(_mode_of(profile)), "RGB", flags=flags)
