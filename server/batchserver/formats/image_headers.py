"""The size of a stored image, from its first bytes."""

import errno
import struct
from typing import Any, BinaryIO

from PIL import Image

from batchserver.core.errors import BatchServerError, ReadError

# Pillow also recognises video, HDF5 and PostScript, which no pipeline decodes. TGA has no mark: it is last.
RASTER_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "AVIF", "JPEG2000", "QOI", "ICO", "TGA")
_EXIF_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
_STORAGE_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)


def probe_image(file: BinaryIO) -> dict[str, Any] | None:
    """`width`, `height` and `turned` (EXIF asks for a quarter turn), or None if this is not an image."""
    # Not `Image.open`: its limit on pixels is a global, and an index must not depend on who last set that.
    Image.init()
    prefix = file.read(16)
    for factory, accept in (Image.OPEN[name] for name in RASTER_FORMATS if name in Image.OPEN):
        try:
            if accept and accept(prefix) is not True:
                continue
            file.seek(0)
            with factory(file, "") as image:
                return {"width": image.width, "height": image.height, "turned": _is_turned(image)}
        except (BatchServerError, MemoryError):
            raise
        except Exception as error:  # Pillow's plugins report damage with a dozen exception types
            if isinstance(error, OSError) and error.errno in _STORAGE_FAULTS:
                raise ReadError(f"cannot read {getattr(file, 'name', 'an image')}: {error}") from error
    return None


def _is_turned(image: Image.Image) -> bool:
    try:
        # The base method reads only what the header held; PNG's own would decode the whole file.
        return Image.Image.getexif(image).get(_EXIF_ORIENTATION) in _QUARTER_TURNS
    except (SyntaxError, ValueError, struct.error):
        return False
