"""From a file's bytes to 8-bit RGB: libjpeg-turbo for ordinary JPEGs, Pillow for everything else."""

import contextlib
import io
import struct
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from batchserver.core.errors import BadRecord

MAX_PIXELS = 100_000_000
MAX_SIDE = 65_535

# Raster formats only: for some others, such as EPS, Pillow would run another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "AVIF", "JPEG2000", "QOI", "ICO", "TGA")
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_size(width: int, height: int, max_pixels: int, when: str = "is") -> None:
    if width * height > max_pixels:
        raise BadRecord(
            f"the image {when} {width} x {height}, over {max_pixels:,} pixels; raise max_image_pixels"
        )
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise BadRecord(f"the image {when} {width} x {height}; each side must be from 1 to {MAX_SIDE:,}")


class EncodedImage:
    """An image file of which only the header has been read. `width` and `height` are after any rotation."""

    def __init__(self, data: bytes, exif_transpose: bool, max_pixels: int) -> None:
        if not data:
            raise BadRecord("the image file is empty")
        self._data = data
        self.max_pixels = max_pixels
        self._turn = None
        jpeg_size = _ordinary_jpeg_size(data)
        self._is_jpeg = jpeg_size is not None
        if jpeg_size is None or exif_transpose:
            with self._open() as image:
                self._stored_size = image.size
                if exif_transpose:
                    self._turn = _upright(image)
        else:
            self._stored_size = jpeg_size
        check_size(*self._stored_size, max_pixels)
        quarter_turn = self._turn in [_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)]
        self.width, self.height = self._stored_size[::-1] if quarter_turn else self._stored_size

    def decode(self, reduction: int = 1) -> tuple[np.ndarray, int]:
        """The pixels, and the factor by which they are smaller: 1, 2, 4 or 8, and `reduction` at most."""
        width, height = self._stored_size
        # A reduced image may end in a partial pixel, which a turn would carry to the wrong edge.
        while self._turn is not None and (width % reduction or height % reduction):
            reduction //= 2
        pixels = self._with_turbo(reduction) if self._is_jpeg else None
        if pixels is None:
            pixels, reduction = self._with_pillow(), 1
        if self._turn is not None:
            pixels = np.asarray(Image.fromarray(pixels).transpose(self._turn))
        if pixels.shape != (-(-self.height // reduction), -(-self.width // reduction), 3):
            raise BadRecord(f"the image is not the {width} x {height} that its header says")
        return pixels, reduction

    def _with_turbo(self, reduction: int) -> np.ndarray | None:
        width, height = (-(-side // reduction) for side in self._stored_size)
        try:
            return simplejpeg.decode_jpeg(self._data, min_width=width, min_height=height, min_factor=2)
        except ValueError:
            # Even a warning ends up here. Pillow tells harmless flaws from missing data.
            return None

    def _with_pillow(self) -> np.ndarray:
        with self._open() as image:
            if image.mode.startswith("I") or image.mode == "F":
                return np.repeat(_eight_bits(image)[:, :, None], 3, axis=2)
            image.load()
            image.info.pop("transparency", None)
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    @contextlib.contextmanager
    def _open(self) -> Iterator[Image.Image]:
        # Pillow's own limit is global, and must not undercut the configured one.
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, self.max_pixels)
        Image.init()
        try:
            with Image.open(
                io.BytesIO(self._data), formats=[f for f in _FORMATS if f in Image.OPEN]
            ) as image:
                yield image
        except MemoryError:
            raise  # luck, not a property of the record
        except UnidentifiedImageError:
            raise BadRecord(f"it is not an image in a known format; it starts {self._data[:16]!r}") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise BadRecord(f"the image is over {self.max_pixels:,} pixels; raise max_image_pixels") from None
        except Exception as error:  # Pillow's decoders report damage with a dozen exception types
            raise BadRecord(f"the image cannot be decoded: {error}") from None


def _ordinary_jpeg_size(data: bytes) -> tuple[int, int] | None:
    if data[:2] != b"\xff\xd8":
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for
        return None
    # Its conversion from CMYK is not Pillow's.
    return (width, height) if colours in ("YCbCr", "Gray", "RGB") else None


def _upright(image: Image.Image) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow turns these itself, asked or not
        return None
    try:
        # The base method reads only what the header held; PNG's own would decode the whole file.
        return _UPRIGHT.get(Image.Image.getexif(image).get(_EXIF_ORIENTATION, 1))
    except (OSError, ValueError, SyntaxError, TypeError, struct.error):
        return None  # damaged EXIF does not spoil the pixels


def _eight_bits(image: Image.Image) -> np.ndarray:
    """Scale deep grey, which Pillow's `convert` would clip to white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return (values >> 8).astype(np.uint8)
    # 32-bit files do not say what white is: take the first usual value that holds all of the image.
    values = np.nan_to_num(values.astype(np.float64), posinf=0).clip(0)
    brightest = values.max()
    white = next((usual for usual in (1, 255, 65535) if brightest <= usual), brightest)
    return np.rint(values * (255 / white)).astype(np.uint8)
