"""What an image file says about its pixels. The index and the decoder both ask here, so they agree.

Every answer is Pillow's: the size that it decodes, and the turn that `ImageOps.exif_transpose` would then
make. Pillow is slow to open a JPEG, next to the time that decoding takes, so ordinary JPEGs that are already in
memory take a shortcut to the same answer.
"""

import io
import re
from typing import Any, BinaryIO, Literal, NamedTuple

import simplejpeg
from PIL import ExifTags, Image, TiffImagePlugin

from batchserver.core.errors import BadRecord, ConfigError, ReadError
from batchserver.formats import png
from batchserver.formats.pillow import open_image, raise_unless_damage, using_pillow

UPRIGHT = 1
_QUARTER_TURNS = (5, 6, 7, 8)

# Pillow's default. Opening a WebP, GIF or icon allocates its canvas, so Pillow refuses one of twice this.
_MAX_PIXELS_TO_OPEN = 89_478_485

_MODES_OF_ORDINARY_JPEGS = {"YCbCr": "RGB", "RGB": "RGB", "Gray": "L"}
_LAST_START_OF_FRAME = 0xCF
_APP1 = 0xE1
_APP2 = 0xE2
_START_OF_SCAN = 0xDA
_EXIF_MARK = b"Exif\0\0"
_XMP_MARK = b"http://ns.adobe.com/xap/1.0/\0"
_PROFILE_MARK = b"ICC_PROFILE\0"
_XMP_TURN = re.compile(rb'tiff:Orientation(="|>)[2-8]')
# By byte order: the EXIF entry that says "upright". Its first two bytes are the orientation's tag.
_UPRIGHT_ENTRIES: dict[bytes, tuple[Literal["little", "big"], bytes]] = {
    b"II": ("little", b"\x12\x01\x03\0\x01\0\0\0\x01\0"),
    b"MM": ("big", b"\x01\x12\0\x03\0\0\0\x01\0\x01"),
}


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

    @property
    def turned(self) -> bool:
        """Whether the turn swaps width and height."""
        return self.orientation in _QUARTER_TURNS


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
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Pillow's size allows for a turn in the TIFF's own tag, but not for one in its XMP.
        width = image.tag_v2[TiffImagePlugin.IMAGEWIDTH]
        height = image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        if orientation in _QUARTER_TURNS:
            width, height = height, width
        orientation = UPRIGHT
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        profile = None
    return ImageHeader(width, height, image.mode, orientation, _has_alpha(image), profile)


def _has_alpha(image: Image.Image) -> bool:
    if image.mode.endswith(("A", "a")) or "transparency" in image.info:
        return True
    return image.palette is not None and "A" in (image.palette.rawmode or image.palette.mode)


def _orientation(image: Image.Image) -> int:
    try:
        # The base class's method: a PNG's own would decode the whole file.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception as error:
        raise_unless_damage(error)
        return UPRIGHT  # damaged EXIF does not spoil the pixels
    return int(orientation) if orientation in range(2, 9) else UPRIGHT


def ordinary_jpeg_header(data: bytes) -> ImageHeader | None:
    """What `read_header` gives, in a few microseconds, if libjpeg-turbo gives Pillow's pixels for `data`."""
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for
        return None
    mode = _MODES_OF_ORDINARY_JPEGS.get(colours)
    if mode is None:
        return None  # its conversion from CMYK is not Pillow's
    is_plain, profile = _skim_jpeg(data)
    if is_plain:
        return ImageHeader(width, height, mode, UPRIGHT, False, profile)
    try:
        return read_header(io.BytesIO(data))._replace(width=width, height=height)
    except BadRecord:
        return ImageHeader(width, height, mode)  # damaged metadata does not spoil the pixels


def _skim_jpeg(data: bytes) -> tuple[bool, bytes | None]:
    """Whether the JPEG is surely upright and has a colour profile in one piece at most, and that profile."""
    profile = None
    is_past_frame = False  # Pillow ignores a profile that follows the frame's header
    at = 2
    try:
        while (marker := data[at + 1]) != _START_OF_SCAN:
            if data[at] != 0xFF or marker == 0xFF:
                return False, None  # stray bytes between the segments
            start = at + 4
            at += 2 + (data[at + 2] << 8) + data[at + 3]
            if marker <= _LAST_START_OF_FRAME:
                is_past_frame = True
            elif marker == _APP1:
                if _may_turn(data, start, at):
                    return False, None
            elif marker == _APP2 and data.startswith(_PROFILE_MARK, start):
                start += len(_PROFILE_MARK)
                pieces = data[start + 1]
                if pieces != 1 or profile is not None or is_past_frame:
                    return False, None
                profile = data[start + 2 : at]
    except IndexError:
        return False, None
    return True, profile or None


def _may_turn(data: bytes, start: int, end: int) -> bool:
    """Whether an APP1 segment might ask for a turn. It errs only towards yes."""
    if data.startswith(_XMP_MARK, start):
        return _XMP_TURN.search(data, start, end) is not None
    if not data.startswith(_EXIF_MARK, start):
        return False
    start += len(_EXIF_MARK)
    known = _UPRIGHT_ENTRIES.get(data[start : start + 2])
    if known is None:
        return True
    order, upright_entry = known
    directory = start + int.from_bytes(data[start + 4 : start + 8], order)
    count = int.from_bytes(data[directory : directory + 2], order)
    entries = data[directory + 2 : directory + 2 + 12 * count]
    return upright_entry[:2] in entries.replace(upright_entry, b"")
