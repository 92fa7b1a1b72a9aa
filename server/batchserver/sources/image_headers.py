"""The size of a stored image, from its first bytes."""

from typing import Any, BinaryIO

from PIL import Image

_EXIF_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


def probe_image(file: BinaryIO) -> dict[str, Any] | None:
    """`width`, `height` and `turned` (EXIF asks for a quarter turn), or None if this is not an image."""
    try:
        with Image.open(file) as image:
            # The base method reads only what the header held; PNG's own would decode the whole file.
            turned = Image.Image.getexif(image).get(_EXIF_ORIENTATION) in _QUARTER_TURNS
            return {"width": image.width, "height": image.height, "turned": turned}
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
