"""Opens images with Pillow in such a way that the result depends only on the file.

Pillow keeps its options in module globals, which any imported module may have changed. For example, many
training scripts set `LOAD_TRUNCATED_IMAGES = True`. Inside `using_pillow` the options have the fixed values
below, and afterwards the user's values are restored.

Only a damaged file raises `BadRecord`. A lack of memory, a missing codec or a failing disk says nothing about
the file, so each raises a different error.
"""

import contextlib
import errno
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from PIL import BmpImagePlugin, GifImagePlugin, Image, ImageFile, PngImagePlugin, TiffImagePlugin

from batchserver.core.errors import (
    BadRecord,
    BatchServerError,
    ConfigError,
    ReadError,
    raise_if_out_of_memory,
)
from batchserver.formats.images import plugins
from batchserver.formats.images.colour_codes import profile_of_codes
from batchserver.formats.images.jpeg_xl import JpegXlFile

RASTER_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "AVIF", "JPEG2000", "QOI", "ICO", "TGA")
"""The formats that we try, in order. TGA is last because it has no signature. `plugins.py` adds two.

Pillow's other formats include video, HDF5 and PostScript, for which it would run an external program.
"""

MAX_METADATA_BYTES = 32 << 20
"""The limit on the inflated size of one PNG chunk. A longer chunk is skipped."""

_OPTIONS = {
    (ImageFile, "LOAD_TRUNCATED_IMAGES"): False,
    (BmpImagePlugin, "USE_RAW_ALPHA"): False,
    (GifImagePlugin, "LOADING_STRATEGY"): GifImagePlugin.LoadingStrategy.RGB_AFTER_FIRST,
    (PngImagePlugin, "MAX_TEXT_CHUNK"): MAX_METADATA_BYTES,
    (PngImagePlugin, "MAX_TEXT_MEMORY"): 8 * MAX_METADATA_BYTES,
    (TiffImagePlugin, "READ_LIBTIFF"): False,
}
# Each worker has one core, and only the main image is read.
_AVIF_OPTIONS = {"DEFAULT_MAX_THREADS": 1}
_HEIF_OPTIONS = {
    "DECODE_THREADS": 1,
    "THUMBNAILS": False,
    "DEPTH_IMAGES": False,
    "AUX_IMAGES": False,
    "DISABLE_SECURITY_LIMITS": False,
    "PREFERRED_DECODER": {"AVIF": "", "HEIF": ""},
    "ALLOW_INCORRECT_HEADERS": False,
}
_AVIF_MARKS = (b"ftypavif", b"ftypavis")
_AVIF_DECODER_BYTES = 16 << 20  # This is more than libavif needs to parse a file.
# A damaged offset in a file makes a seek fail with one of these. Any other errno comes from the storage.
_ERRNOS_OF_DAMAGE = (None, errno.EINVAL, errno.EOVERFLOW)


class _PillowOptions:
    """Overrides Pillow's globals.

    The first thread to enter sets them, and the last to leave restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pixel_limits: list[int] = []
        self._replaced: dict[tuple[Any, str], Any] = {}

    @contextlib.contextmanager
    def fixed(self, max_pixels: int) -> Iterator[None]:
        with self._lock:
            self._pixel_limits.append(max_pixels)
            self._override({**_OPTIONS, (Image, "MAX_IMAGE_PIXELS"): max(self._pixel_limits)})
        try:
            yield
        finally:
            with self._lock:
                self._pixel_limits.remove(max_pixels)
                while self._replaced and not self._pixel_limits:
                    (module, name), value = self._replaced.popitem()
                    setattr(module, name, value)

    def fix_also(self, module: Any, options: Mapping[str, Any]) -> None:
        """Override the globals of a plugin too. Call this inside `fixed`."""
        with self._lock:
            self._override({(module, name): value for name, value in options.items()})

    def _override(self, wanted: Mapping[tuple[Any, str], Any]) -> None:
        for (module, name), value in wanted.items():
            found = getattr(module, name, value)
            if found != value:
                self._replaced.setdefault((module, name), found)
                setattr(module, name, value)


_options = _PillowOptions()


@contextlib.contextmanager
def using_pillow(max_pixels: int) -> Iterator[None]:
    """Fix Pillow's options inside the block, and convert errors caused by the file to `BadRecord`."""
    try:
        with _options.fixed(max_pixels):
            yield
    except Exception as error:  # Pillow reports damage with many types of exception.
        raise_unless_damage(error)
        if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
            raise BadRecord(f"the image is over {max_pixels:,} pixels; raise max_image_pixels") from None
        raise BadRecord(f"the image cannot be decoded: {error}") from None


def raise_unless_damage(error: Exception) -> None:
    """Return if an error from Pillow was caused by the file's bytes. Otherwise raise the real cause."""
    if isinstance(error, BatchServerError):
        raise error
    raise_if_out_of_memory(error)
    if isinstance(error, OSError) and error.errno not in _ERRNOS_OF_DAMAGE:
        raise ReadError(f"cannot read an image: {error}") from error
    is_missing_decoder = isinstance(error, OSError) and str(error).endswith(" not available")
    if is_missing_decoder or isinstance(error, ImportError):
        raise _missing_codec(str(error)) from error
    if isinstance(error, Warning) and not isinstance(error, Image.DecompressionBombWarning):
        raise ConfigError(
            f"a warnings filter turned Pillow's warning {str(error)!r} into an error; exempt the module PIL"
        ) from error


def open_image(file: BinaryIO) -> Image.Image:
    """Open an image without decoding it. Call this inside `using_pillow`.

    Unlike `Image.open`, this distinguishes a missing codec from an unknown format, and has no size limit.
    """
    Image.init()
    file.seek(0)
    head = file.read(plugins.HEAD_BYTES)
    if plugin := plugins.plugin_for(head):
        return _open_with_plugin(plugin, file)
    prefix = head[:16]
    if prefix[4:12] in _AVIF_MARKS and "AVIF" not in Image.OPEN:
        raise _missing_codec("AVIF support not installed")
    damage = None
    for name in RASTER_FORMATS:
        if name not in Image.OPEN:
            continue
        factory, accept = Image.OPEN[name]
        try:
            verdict = accept(prefix) if accept else True
            if isinstance(verdict, str):
                raise _missing_codec(verdict)
            if verdict:
                if name == "AVIF":
                    _options.fix_also(sys.modules[factory.__module__], _AVIF_OPTIONS)
                file.seek(0)
                return factory(file, "")
        except SyntaxError:
            continue  # A plugin raises this if the file is not in its format.
        except Exception as error:
            raise_unless_damage(error)
            if name == "WEBP":
                _rule_out_lack_of_memory_for_webp(file)
            elif name == "AVIF":
                # libavif reports a failed allocation like damage. If memory is short, this raises
                # MemoryError.
                np.empty(_AVIF_DECODER_BYTES, np.uint8)
            if accept and len(prefix) == 16:
                damage = damage or error
    raise damage or BadRecord(f"it is not an image in a known format; it starts {prefix!r}")


def _open_with_plugin(plugin: plugins.Plugin, file: BinaryIO) -> Image.Image:
    """Both formats come out upright. Neither class needs to be in Pillow's registry, which users may edit."""
    module = plugin.load()
    file.seek(0)
    if plugin is plugins.JPEG_XL:
        return JpegXlFile(file)
    _options.fix_also(module.options, _HEIF_OPTIONS)
    image: Image.Image = module.HeifImageFile(file)
    if "icc_profile" not in image.info and (codes := image.info.get("nclx_profile")):
        image.info["icc_profile"] = profile_of_codes(
            codes["color_primaries"], codes["transfer_characteristics"]
        )
    return image


def _rule_out_lack_of_memory_for_webp(file: BinaryIO) -> None:
    """Raise `MemoryError` if there is not enough memory to open this WebP.

    Opening a WebP allocates two canvases, and Pillow reports a failed allocation in the same way as damage.
    """
    file.seek(12)
    chunk = file.read(18)
    if chunk.startswith(b"VP8X"):
        width, height = (int.from_bytes(chunk[at : at + 3], "little") + 1 for at in (12, 15))
    elif chunk.startswith(b"VP8L"):
        sides = int.from_bytes(chunk[9:13], "little")
        width, height = (sides & 0x3FFF) + 1, (sides >> 14 & 0x3FFF) + 1
    else:
        width, height = (int.from_bytes(chunk[at : at + 2], "little") & 0x3FFF for at in (14, 16))
    # A damaged header may state any size, and must make the record bad rather than fail the request.
    if width * height <= (Image.MAX_IMAGE_PIXELS or 0):
        np.empty((2, height, width, 4), np.uint8)


def _missing_codec(reason: str) -> ConfigError:
    return ConfigError(
        f"this machine's Pillow cannot read an image ({reason}); install a current wheel of it, "
        "with `pip install --upgrade --only-binary pillow pillow`"
    )
