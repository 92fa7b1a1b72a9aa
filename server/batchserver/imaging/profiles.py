"""Converts images from their embedded ICC profiles to sRGB, matching `ImageCms.profileToProfile`.

A profile is applied only if it changes some colour. sRGB profiles have dozens of names, so each distinct
profile is tried once on a grid of test colours. Common RGB profiles are then converted by the fast kernel in
`shaper`, and all others by LittleCMS. A profile that is damaged, or that does not match the image's channels,
is ignored, as image viewers ignore it.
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

_SAME_WITHIN_LEVELS = 3  # Profiles approximate the sRGB curve in slightly different ways.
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
        """Convert a Pillow image or an RGB array, and return an array. The input may be overwritten."""
        if self.kernel:
            return self.kernel(image if isinstance(image, np.ndarray) else np.asarray(image.convert("RGB")))
        if isinstance(image, np.ndarray):
            image = Image.fromarray(image)
        return np.asarray(_optimised_transform(self.profile).apply(image.convert(_mode_of(self.profile))))

    @property
    def allows_reduction(self) -> bool:
        """Whether converting averages of colours gives nearly the averages of the converted colours."""
        return self.kernel is not None and self.kernel.is_near_srgb


class _ProfileAnalysis(NamedTuple):
    changes_colours: bool
    kernel: MatrixShaper | None = None


# The keys are digests, since a profile may be megabytes long.
_analyses: dict[bytes, _ProfileAnalysis] = {}


def conversion_to_srgb(profile: bytes, mode: str) -> Conversion | None:
    """Return the conversion for an image of Pillow's `mode`, or None if its pixels need none."""
    if _mode_of(profile) not in _fitting_modes(mode):
        return None
    digest = xxhash.xxh3_128_digest(profile)
    analysis = _analyses.get(digest)
    if analysis is None:
        if len(_analyses) >= _MAX_PROFILES:
            _analyses.clear()
        analysis = _analyses[digest] = _analyse(profile)
    return Conversion(profile, analysis.kernel) if analysis.changes_colours else None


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
        return ("L", "RGB")  # Editors often keep the RGB profile when they convert to grey.
    if mode in ("CMYK", "LAB"):
        return (mode,)
    return ("RGB",)


def _analyse(profile: bytes) -> _ProfileAnalysis:
    """Find out whether the profile changes any colour, and whether the fast kernel can apply it."""
    require_colour_management()
    try:
        # Optimising a transform takes milliseconds, which is not worthwhile for a few hundred pixels.
        transform = _transform(profile, ImageCms.Flags.NOOPTIMIZE)
    except (OSError, ImageCms.PyCMSError):
        # The profile is damaged, or an allocation failed. In the second case this raises MemoryError.
        np.empty(_TRANSFORM_BYTES, np.uint8)
        return _ProfileAnalysis(False)
    mode = _mode_of(profile)
    if mode == "CMYK":
        return _ProfileAnalysis(True)
    colours = np.array([list(itertools.product(_TEST_LEVELS, repeat=3))], np.uint8)
    before = Image.fromarray(colours).convert(mode)
    after = np.asarray(transform.apply(before), int)
    if np.abs(after - np.asarray(before.convert("RGB"))).max() <= _SAME_WITHIN_LEVELS:
        return _ProfileAnalysis(False)
    if mode != "RGB":
        return _ProfileAnalysis(True)
    try:
        kernel = MatrixShaper(profile, ImageCms.createProfile("sRGB"))
    except ValueError:
        return _ProfileAnalysis(True)
    # This catches a malformed profile that LittleCMS reads in another way.
    agrees = np.abs(after - kernel(colours)).max() <= _KERNEL_WITHIN_LEVELS
    return _ProfileAnalysis(True, kernel if agrees else None)


@functools.lru_cache(16)
def _optimised_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    return _transform(profile, ImageCms.Flags.NONE)


def _transform(profile: bytes, flags: Any) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(source, srgb, str(_mode_of(profile)), "RGB", flags=flags)
