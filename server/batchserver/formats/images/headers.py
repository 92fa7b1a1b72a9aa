"""Reads an image's size, mode, orientation and colour profile without decoding its pixels.

The index and the decoder both use this module, so they always agree. Pillow defines the right answer: the
size that it decodes, and the rotation or flip that `ImageOps.exif_transpose` would then apply.
`ordinary_jpeg_header` and `plain_png_header` are faster ways to get the same answer for most files.
"""

import io
from typing import Any, BinaryIO, NamedTuple

import simplejpeg
from PIL import ExifTags, Image, TiffImagePlugin

from batchserver.core.errors import BadRecord, ConfigError, ReadError
from batchserver.formats.images import jpeg, png
from batchserver.formats.images.pillow import open_image, raise_unless_damage, using_pillow

# EXIF orientations run from 1 to 8. A quarter turn swaps width and height.
UPRIGHT = 1
QUARTER_TURNS = (5, 6, 7, 8)

# This is Pillow's default. Opening a WebP, GIF or icon allocates its canvas, so Pillow rejects such an image
# if it has over twice this many pixels.
_MAX_PIXELS_TO_OPEN = 89_478_485

_MODES_OF_ORDINARY_JPEGS = {"YCbCr": "RGB", "RGB": "RGB", "Gray": "L"}


class ImageHeader(NamedTuple):
    width: int
    height: int
    """The decoded size. Pillow applies a TIFF's orientation while decoding, so a TIFF's size includes it."""
    mode: str
    """Pillow's name for the pixel format, such as `RGB`, `L`, `P` or `CMYK`."""
    orientation: int = UPRIGHT
    """The EXIF orientation that remains to be applied after decoding."""
    has_alpha: bool = False
    """Whether there is an alpha channel or a transparent colour. Every pixel may still be opaque."""
    profile: bytes | None = None
    """The embedded ICC profile."""
    decoder_orientation: int = UPRIGHT
    """The EXIF orientation that Pillow applies by itself while it decodes a TIFF."""

    @property
    def turned(self) -> bool:
        """Whether applying `orientation` swaps width and height."""
        return self.orientation in QUARTER_TURNS


def probe_image(file: BinaryIO) -> dict[str, Any] | None:
    """Return what an index stores about an image (`width`, `height`, `turned`), or None if it is not one.

    `file` must be seekable. Only the start of a JPEG is read, but a PNG's orientation may be at its end.
    """
    try:
        header = read_header(file)
    except BadRecord:
        return None
    except (ConfigError, ReadError) as error:
        name = getattr(file, "name", None)
        if not isinstance(name, str):
            raise
        raise type(error)(f"{name}: {error}") from error
    return {"width": header.width, "height": header.height, "turned": header.turned}


def read_header(file: BinaryIO) -> ImageHeader:
    """Return the header of a seekable file, or raise `BadRecord` if the file is not an image."""
    with using_pillow(_MAX_PIXELS_TO_OPEN):
        return _header_from_pillow(_open(file, with_pixels=False))


def open_for_decoding(data: bytes, max_pixels: int) -> tuple[ImageHeader, Image.Image]:
    """Return the header and Pillow's undecoded image. The caller must load it inside `using_pillow`."""
    with using_pillow(max_pixels):
        image = _open(io.BytesIO(data), with_pixels=True)
        return _header_from_pillow(image), image


def _open(file: BinaryIO, with_pixels: bool) -> Image.Image:
    file.seek(0)
    if file.read(len(png.SIGNATURE)) != png.SIGNATURE:
        return open_image(file)
    chunks = png.PngChunks(file)
    image = open_image(chunks.stripped(with_pixels))
    image.info.update(chunks.info())
    return image


def _header_from_pillow(image: Image.Image) -> ImageHeader:
    width, height = image.size
    orientation = _orientation(image)
    decoder_orientation = UPRIGHT
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Pillow's size accounts for an orientation in the TIFF's own tag, but not for one in its XMP.
        width = image.tag_v2[TiffImagePlugin.IMAGEWIDTH]
        height = image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        if orientation in QUARTER_TURNS:
            width, height = height, width
        decoder_orientation, orientation = orientation, UPRIGHT
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        profile = None
    has_alpha = _has_alpha(image)
    return ImageHeader(width, height, image.mode, orientation, has_alpha, profile, decoder_orientation)


def _has_alpha(image: Image.Image) -> bool:
    if image.mode.endswith(("A", "a")) or "transparency" in image.info:
        return True
    return image.palette is not None and "A" in (image.palette.rawmode or image.palette.mode)


def _orientation(image: Image.Image) -> int:
    try:
        # Call the base class's method, because the override for PNG would decode the whole file.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, UPRIGHT)
    except Exception as error:
        raise_unless_damage(error)
        return UPRIGHT  # The pixels are usable even if the EXIF data is damaged.
    return int(orientation) if orientation in range(2, 9) else UPRIGHT


def plain_png_header(plain: png.PlainPng) -> ImageHeader | None:
    """Return the same as `read_header`, but faster, or None if the file has metadata to parse."""
    if plain.has_metadata:
        return None
    return ImageHeader(plain.width, plain.height, plain.mode, has_alpha=plain.mode.endswith("A"))


def ordinary_jpeg_header(data: bytes) -> ImageHeader | None:
    """Return the same as `read_header`, but faster, or None unless libjpeg-turbo should decode `data`."""
    if not data.startswith(jpeg.START_OF_IMAGE):
        return None
    if plain := jpeg.skim_plain_jpeg(data):
        width, height, mode, profile = plain
        return ImageHeader(width, height, mode, UPRIGHT, False, profile)
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # simplejpeg raises KeyError for an unusual subsampling.
        return None
    if colours not in _MODES_OF_ORDINARY_JPEGS:
        return None  # It converts CMYK differently from Pillow.
    try:
        return read_header(io.BytesIO(data))
    except BadRecord:
        # The pixels are usable even if the metadata is damaged.
        return ImageHeader(width, height, _MODES_OF_ORDINARY_JPEGS[colours])
