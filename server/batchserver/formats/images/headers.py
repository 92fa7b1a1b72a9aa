"""What an image file says about its pixels. The index and the decoder both ask here, so they agree.

Every answer is Pillow's: the size that it decodes, and the turn that `ImageOps.exif_transpose` would then
make. The decoder has a shortcut to the same answer for plain JPEGs.
"""

import io
from typing import Any, BinaryIO, NamedTuple

import simplejpeg
from PIL import ExifTags, Image, TiffImagePlugin

from batchserver.core.errors import BadRecord, ConfigError, ReadError
from batchserver.formats.images import jpeg, png
from batchserver.formats.images.pillow import open_image, raise_unless_damage, using_pillow

UPRIGHT = 1
QUARTER_TURNS = (5, 6, 7, 8)

# Pillow's default. Opening a WebP, GIF or icon allocates its canvas, so Pillow refuses one of twice this.
_MAX_PIXELS_TO_OPEN = 89_478_485

_MODES_OF_ORDINARY_JPEGS = {"YCbCr": "RGB", "RGB": "RGB", "Gray": "L"}


class ImageHeader(NamedTuple):
    width: int
    height: int
    """As decoded. Pillow turns a TIFF while it decodes, so a TIFF's size is after its turn."""
    mode: str
    """Pillow's name for the kind of pixel, such as `RGB`, `L`, `P` or `CMYK`."""
    orientation: int = UPRIGHT
    """The turn that is left to make after decoding, by its EXIF number from 1 to 8."""
    has_alpha: bool = False
    """There is an alpha channel or a transparent colour. Every pixel may still be opaque."""
    profile: bytes | None = None
    """The embedded ICC profile."""
    decoder_orientation: int = UPRIGHT
    """The turn that Pillow makes by itself while it decodes a TIFF."""

    @property
    def turned(self) -> bool:
        """Whether the turn swaps width and height."""
        return self.orientation in QUARTER_TURNS


def probe_image(file: BinaryIO) -> dict[str, Any] | None:
    """What an index keeps of an image: `width`, `height` and `turned`. None if the file is not one.

    `file` must be seekable. Of a JPEG its start is enough; a PNG's orientation may be at its end.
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
    """Raises `BadRecord` if the file is not an image."""
    with using_pillow(_MAX_PIXELS_TO_OPEN):
        return _header_of(_opened(file, with_pixels=False))


def open_for_decoding(data: bytes, max_pixels: int) -> tuple[ImageHeader, Image.Image]:
    """The header, and Pillow's image, which is to be loaded inside `using_pillow`."""
    with using_pillow(max_pixels):
        image = _opened(io.BytesIO(data), with_pixels=True)
        return _header_of(image), image


def _opened(file: BinaryIO, with_pixels: bool) -> Image.Image:
    file.seek(0)
    if file.read(len(png.SIGNATURE)) != png.SIGNATURE:
        return open_image(file)
    chunks = png.Png(file)
    image = open_image(chunks.stripped(with_pixels))
    image.info.update(chunks.info())
    return image


def _header_of(image: Image.Image) -> ImageHeader:
    width, height = image.size
    orientation = _orientation(image)
    decoder_orientation = UPRIGHT
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Pillow's size allows for a turn in the TIFF's own tag, but not for one in its XMP.
        width = image.tag_v2[TiffImagePlugin.IMAGEWIDTH]
        height = image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        if orientation in QUARTER_TURNS:
            width, height = height, width
        decoder_orientation, orientation = orientation, UPRIGHT
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        profile = None
    return ImageHeader(
        width, height, image.mode, orientation, _has_alpha(image), profile, decoder_orientation
    )


def _has_alpha(image: Image.Image) -> bool:
    if image.mode.endswith(("A", "a")) or "transparency" in image.info:
        return True
    return image.palette is not None and "A" in (image.palette.rawmode or image.palette.mode)


def _orientation(image: Image.Image) -> int:
    try:
        # The base class's method: a PNG's own would decode the whole file.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, UPRIGHT)
    except Exception as error:
        raise_unless_damage(error)
        return UPRIGHT  # damaged EXIF does not spoil the pixels
    return int(orientation) if orientation in range(2, 9) else UPRIGHT


def ordinary_jpeg_header(data: bytes) -> ImageHeader | None:
    """What `read_header` gives, but sooner, if `data` is a JPEG whose pixels libjpeg-turbo can give."""
    if not data.startswith(jpeg.START_OF_IMAGE):
        return None
    if plain := jpeg.skim_plain_jpeg(data):
        width, height, mode, profile = plain
        return ImageHeader(width, height, mode, UPRIGHT, False, profile)
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for
        return None
    if colours not in _MODES_OF_ORDINARY_JPEGS:
        return None  # its conversion from CMYK is not Pillow's
    try:
        return read_header(io.BytesIO(data))
    except BadRecord:
        # Damaged metadata does not spoil the pixels.
        return ImageHeader(width, height, _MODES_OF_ORDINARY_JPEGS[colours])
