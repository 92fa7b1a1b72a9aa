"""Conversion from embedded ICC colour profiles to sRGB, with the pixels of `ImageCms.profileToProfile`.

A profile is applied only if it moves a colour. Its name cannot tell that, since sRGB has dozens of names. A
profile that is damaged, or is for other channels than the image has, is ignored, as image viewers ignore it.
"""

import functools
import io
import itertools
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageCms, features

from batchserver.core.errors import ConfigError
from batchserver.imaging.shaper import MatrixShaper

_SAME_WITHIN_LEVELS = 3  # sRGB profiles approximate its curve, each in its own way
_TEST_LEVELS = (0, 8, 24, 64, 128, 192, 255)
_KERNEL_WITHIN_LEVELS = 3  # an optimised transform, like the kernel, rounds linear light to 14 bits
_MAX_PROFILES = 2_000
_TRANSFORM_BYTES = 16 << 20  # more than LittleCMS needs to build a transform
_MODES_BY_COLOUR_SPACE = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "F")


class Conversion(NamedTuple):
    profile: bytes
    kernel: MatrixShaper | None

    def __call__(self, image: Image.Image | np.ndarray) -> np.ndarray:
        """From an image, or from uint8 `[H, W, 3]`, to uint8 `[H, W, 3]`. It may overwrite the array."""
        if self.kernel:
            return self.kernel(image if isinstance(image, np.ndarray) else np.asarray(image.convert("RGB")))
        if isinstance(image, np.ndarray):
            image = Image.fromarray(image)
        return np.asarray(_optimised_transform(self.profile).apply(image.convert(_mode_of(self.profile))))

    @property
    def allows_reduction(self) -> bool:
        """Whether converting averages of colours gives nearly the averages of the converted colours."""
        return self.kernel is not None and self.kernel.is_near_srgb


class _Verdict(NamedTuple):
    moves_colours: bool
    kernel: MatrixShaper | None = None


# By the profile's digest, since a profile may be megabytes long.
_verdicts: dict[bytes, _Verdict] = {}


def conversion_to_srgb(profile: bytes, mode: str) -> Conversion | None:
    """The conversion for an image of Pillow's `mode`, or None if its pixels stay as they are."""
    if _mode_of(profile) not in _fitting_modes(mode):
        return None
    digest = xxhash.xxh3_128_digest(profile)
    verdict = _verdicts.get(digest)
    if verdict is None:
        if len(_verdicts) >= _MAX_PROFILES:
            _verdicts.clear()
        verdict = _verdicts[digest] = _examine(profile)
    return Conversion(profile, verdict.kernel) if verdict.moves_colours else None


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


def _examine(profile: bytes) -> _Verdict:
    """A damaged profile moves no colours."""
    require_colour_management()
    try:
        # Optimising a transform takes milliseconds, which a few hundred pixels do not repay.
        transform = _transform(profile, ImageCms.Flags.NOOPTIMIZE)
    except (OSError, ImageCms.PyCMSError):
        # LittleCMS reports a failed allocation in the same words. In that case this raises MemoryError.
        np.empty(_TRANSFORM_BYTES, np.uint8)
        return _Verdict(False)
    mode = _mode_of(profile)
    if mode == "CMYK":
        return _Verdict(True)
    colours = np.array([list(itertools.product(_TEST_LEVELS, repeat=3))], np.uint8)
    before = Image.fromarray(colours).convert(mode)
    after = np.asarray(transform.apply(before), int)
    if np.abs(after - np.asarray(before.convert("RGB"))).max() <= _SAME_WITHIN_LEVELS:
        return _Verdict(False)
    if mode != "RGB":
        return _Verdict(True)
    try:
        kernel = MatrixShaper(profile, ImageCms.createProfile("sRGB"))
    except ValueError:
        return _Verdict(True)
    # This catches a malformed profile that LittleCMS reads in another way.
    agrees = np.abs(after - kernel(colours)).max() <= _KERNEL_WITHIN_LEVELS
    return _Verdict(True, kernel if agrees else None)


@functools.lru_cache(16)
def _optimised_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    return _transform(profile, ImageCms.Flags.NONE)


def _transform(profile: bytes, flags: Any) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(source, srgb, str(_mode_of(profile)), "RGB", flags=flags)
