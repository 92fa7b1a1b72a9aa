"""Decodes image files: ordinary JPEGs with libjpeg-turbo, plain PNGs with `png.py`, and the rest with Pillow.

An `EncodedImage` reads only the header at first, so that crops can be planned before any pixel is decoded.
`decode` then gives 8-bit RGB, `decode_box` gives a part of the same pixels, and `numbers` gives labels or
floats at the file's full precision. A `Decoding` holds the settings for all three.

A photograph is converted to sRGB, composited over the background and oriented, in that order. Data that is
not colour, such as a mask or a depth map, is only oriented.

Only a file's bytes and the settings may make it a `BadRecord`. A lack of memory raises `MemoryError`, even
where a codec reports it as damage.
"""

import copy
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import simplejpeg
from PIL import Image

from batchserver.core.data_warnings import warn_about_data
from batchserver.core.errors import BadRecord
from batchserver.formats.images import jpeg_xl
from batchserver.formats.images.headers import (
    QUARTER_TURNS,
    UPRIGHT,
    open_for_decoding,
    ordinary_jpeg_header,
    plain_png_header,
)
from batchserver.formats.images.pillow import raise_unless_damage, using_pillow
from batchserver.formats.images.png import skim_plain_png
from batchserver.imaging import deep, jpeg, png
from batchserver.imaging.orientation import STEPS_BY_ORIENTATION, oriented
from batchserver.imaging.profiles import Conversion, conversion_to_srgb

MAX_PIXELS = 100_000_000
MAX_SIDE = 65_535

_OPAQUE = 255
_DECODER_BYTES_PER_PIXEL = 12  # enough for a progressive JPEG's coefficients and pixels

Content = Literal["colors", "values", "indices"]
"""What the pixels mean: a picture, measurements such as depth, or labels."""
AnyImage = TypeVar("AnyImage", bound="EncodedImage")


class Decoding(NamedTuple):
    """How files become pixels. The defaults are those of Pillow's `Image.open(file).convert("RGB")`."""

    exif_transpose: bool = False
    max_pixels: int = MAX_PIXELS
    background: tuple[int, int, int] | None = None
    to_srgb: bool = False
    value_range: deep.ValueRange | None = None
    """The stored values that stand for black and white in files of more than 8 bits."""
    content: Content = "colors"
    """Only `colors` are converted and composited. `indices` also ignores the palette and the depth."""
    must_be_grey: bool = False
    """If set, a file whose channels differ is a bad record, because one channel cannot hold its labels."""
    orientation: int = UPRIGHT
    """The EXIF orientation to apply if the file has none of its own."""
    reads_depth: bool = True
    """If not set, Pillow's `convert` reduces a file of more than 8 bits, which clips grey values to 255."""


def check_size(width: int, height: int, max_pixels: int, when: str = "is") -> None:
    if width * height > max_pixels:
        raise BadRecord(
            f"the image {when} {width} x {height}, over {max_pixels:,} pixels; raise max_image_pixels"
        )
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise BadRecord(f"the image {when} {width} x {height}; each side must be from 1 to {MAX_SIDE:,}")


class EncodedImage:
    """An image file whose header has been read. `width` and `height` are those of the oriented image."""

    def __init__(self, data: bytes, decoding: Decoding) -> None:
        if not data:
            raise BadRecord("the image file is empty")
        self._data = data
        self.max_pixels = decoding.max_pixels

        self._unloaded: Image.Image | None = None  # The first decode reuses it, to open the file only once.
        header = ordinary_jpeg_header(data)
        self._is_ordinary_jpeg = header is not None
        self._is_deep_colour = self._has_low_bytes = False
        self._png = None if header else skim_plain_png(data)
        if self._png:
            header = plain_png_header(self._png)
        if header is None:
            header, self._unloaded = open_for_decoding(data, self.max_pixels)
            self._is_deep_colour = decoding.reads_depth and deep.is_deep_colour(self._unloaded)
            self._has_low_bytes = self._is_deep_colour and deep.has_readable_low_bytes(self._unloaded)
        self._header = header
        check_size(header.width, header.height, self.max_pixels)
        self._set_decoding(decoding)

    def _set_decoding(self, decoding: Decoding) -> None:
        header = self._header
        self.decoding = decoding
        orientation = header.orientation if decoding.exif_transpose else UPRIGHT
        if orientation == UPRIGHT:
            orientation = decoding.orientation
        self._orientation_to_apply = orientation
        """The EXIF orientation that is applied after decoding."""
        self.orientation = header.decoder_orientation if orientation == UPRIGHT else orientation
        """The EXIF orientation that takes the stored pixels to the decoded ones."""
        is_swapped = orientation in QUARTER_TURNS
        self.width = header.height if is_swapped else header.width
        self.height = header.width if is_swapped else header.height
        self._to_srgb = self._conversion(header.profile)

    def _conversion(self, profile: bytes | None) -> Conversion | None:
        if profile and self.decoding.to_srgb and self.decoding.content == "colors":
            return conversion_to_srgb(profile, self._header.mode)
        return None

    def with_decoding(self: AnyImage, decoding: Decoding) -> AnyImage:
        """Return the same file with other settings, without reading its header again."""
        other = copy.copy(self)
        self._unloaded = None
        other._set_decoding(decoding)
        return other

    @property
    def has_palette(self) -> bool:
        return self._header.mode in ("P", "PA")

    @property
    def is_deep_grey(self) -> bool:
        return self.decoding.reads_depth and self._header.mode.startswith(("I", "F"))

    @property
    def is_grey(self) -> bool:
        return self.is_deep_grey or self._header.mode in ("1", "L", "LA", "La")

    @property
    def has_deep_numbers(self) -> bool:
        """Whether `numbers` can give more than 8 bits. It cannot if a colour profile must be converted."""
        return self.is_deep_grey or (self._has_low_bytes and self._to_srgb is None)

    def decode(self, reduction: int = 1) -> tuple[np.ndarray, int]:
        """Return the pixels, and the factor by which they were reduced: 1, 2, 4 or 8, up to `reduction`."""
        if self._to_srgb and not self._to_srgb.allows_reduction:
            reduction = 1
        # A reduced image may end in a partial pixel, which a rotation or flip would move to the wrong edge.
        while self._orientation_to_apply != UPRIGHT and (self.width % reduction or self.height % reduction):
            reduction //= 2
        pixels = self._with_turbo(reduction) if self._is_ordinary_jpeg else None
        if pixels is None:
            pixels = self._rgb_png()
            reduction = 1
        if pixels is None:
            pixels = self._tolerating_flaws()
        if self.decoding.must_be_grey:
            _require_grey(pixels)
        pixels = self._oriented(pixels)
        if pixels.shape != (_reduced(self.height, reduction), _reduced(self.width, reduction), 3):
            raise self._wrong_size_error()
        return pixels, reduction

    def decode_box(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Return a view of this box of the full-size pixels. Whether it raises does not depend on the box."""
        pixels = self._decode_part(left, top, width, height)
        return self.decode()[0][top : top + height, left : left + width] if pixels is None else pixels

    def _decode_part(self, left: int, top: int, width: int, height: int) -> np.ndarray | None:
        """Return None if the whole file must be decoded, or if that takes no longer."""
        decoding = self.decoding
        if not self._is_ordinary_jpeg or decoding.must_be_grey or width * height == self.width * self.height:
            return None
        if self._orientation_to_apply != UPRIGHT:
            # Undo the orientation's steps, last first, to find the box in the stored pixels.
            transposes, reverses_rows, reverses_columns = STEPS_BY_ORIENTATION[self._orientation_to_apply]
            if reverses_columns:
                left = self.width - left - width
            if reverses_rows:
                top = self.height - top - height
            if transposes:
                left, top, width, height = top, left, height, width
        pixels = jpeg.decode_box(self._data, left, top, width, height)
        if pixels is None:
            return None
        return self._oriented(self._to_srgb(np.ascontiguousarray(pixels)) if self._to_srgb else pixels)

    def _oriented(self, pixels: np.ndarray) -> np.ndarray:
        orientation = self._orientation_to_apply
        return pixels if orientation == UPRIGHT else oriented(pixels, orientation)

    def numbers(self) -> np.ndarray:
        """Decode to `[height, width, 1 or 3]`: integers for `indices`, or else float32 from 0 to 1.

        Unless the content is `indices`, `has_deep_numbers` must be true.
        """
        is_labels = self.decoding.content == "indices"
        numbers = self._with_pillow(self._labels if is_labels else self._fractions)
        if self.decoding.must_be_grey:
            _require_grey(numbers)
            numbers = numbers[..., :1]
        numbers = self._oriented(numbers)
        if numbers.shape[:2] != (self.height, self.width):
            raise self._wrong_size_error()
        return numbers

    def _wrong_size_error(self) -> BadRecord:
        return BadRecord(f"the image is not the {self.width} x {self.height} that its header says")

    def _with_turbo(self, reduction: int) -> np.ndarray | None:
        try:
            pixels = simplejpeg.decode_jpeg(
                self._data,
                min_width=_reduced(self._header.width, reduction),
                min_height=_reduced(self._header.height, reduction),
                min_factor=2,
            )
        except ValueError:
            # simplejpeg also raises for warnings. Fall back to Pillow, which accepts harmless flaws.
            self._raise_if_out_of_memory()
            return None
        return self._to_srgb(pixels) if self._to_srgb else pixels

    def _rgb_png(self) -> np.ndarray | None:
        """Decode a plain PNG whose stored pixels are RGB already."""
        pixels = png.stored_pixels(self._png) if self._png and self._png.mode == "RGB" else None
        return self._to_srgb(pixels) if self._to_srgb and pixels is not None else pixels

    def _tolerating_flaws(self) -> np.ndarray:
        try:
            return self._with_pillow(self._as_rgb)
        except BadRecord:
            # Pillow rejects some damaged metadata. If a crop of such a file is good, so is the whole.
            size = (self._header.width, self._header.height)
            pixels = jpeg.decode_despite_damage(self._data, *size) if self._is_ordinary_jpeg else None
            if pixels is None:
                raise
            return self._to_srgb(pixels) if self._to_srgb else pixels

    def _with_pillow(self, read: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
        image = self._unloaded
        self._unloaded = None
        if self._png and (stored := png.stored_pixels(self._png)) is not None:
            image = png.pillow_image(self._png, stored)
        elif image is None:
            _, image = open_for_decoding(self._data, self.max_pixels)
        try:
            with using_pillow(self.max_pixels):
                image.load()
                pixels = read(image)
                is_stack = _is_stack_of_pages(image)
        except BadRecord:
            self._raise_if_out_of_memory()
            raise
        if is_stack:
            warn_about_data(
                "TIFF files with several pages of one size, of which only the first is served",
                "save each page as a file, or list the files in source.exclude",
            )
        return pixels

    def _as_rgb(self, image: Image.Image) -> np.ndarray:
        decoding = self.decoding
        if decoding.content == "indices":
            return _as_8_bit_labels(self._labels(image))
        if image.mode == "La":
            image = image.convert("LA")  # the only conversion that Pillow has for premultiplied grey
        elif image.mode == "RGBa":
            image = image.convert("RGBA")
        alpha = _alpha(image, self.is_deep_grey) if self._header.has_alpha else None
        image.info.pop("transparency", None)
        # The profile of a JPEG XL file is known only once the file is decoded.
        is_late = image.format == jpeg_xl.FORMAT
        to_srgb = self._conversion(image.info.get("icc_profile")) if is_late else self._to_srgb

        if self.is_deep_grey:
            image = Image.fromarray(deep.levels(np.asarray(image), image, decoding.value_range))
        elif self._has_low_bytes and decoding.value_range:
            image = Image.fromarray(
                deep.levels(self._deep_colours(image)[..., :3], image, decoding.value_range)
            )
        elif self._is_deep_colour and not decoding.value_range:
            deep.warn_if_dark(np.asarray(image)[..., :3].max() / 256)
        if alpha is None or alpha.getextrema()[0] == _OPAQUE:
            return to_srgb(image) if to_srgb else _rgb_array(image)
        if to_srgb:
            image = Image.fromarray(to_srgb(image))
        background = (
            decoding.background if decoding.content == "colors" else _background_for_drawing(image, alpha)
        )
        if background is None:
            return _rgb_array(image)
        # On an opaque background this gives the same bytes as `Image.alpha_composite`, with fewer copies.
        composite = Image.new("RGB", image.size, background)
        composite.paste(image if image.mode == "RGBA" else image.convert("RGB"), mask=alpha)
        return _rgb_array(composite)

    def _labels(self, image: Image.Image) -> np.ndarray:
        """Return the stored numbers as uint8 or int32 `[H, W, 1 or 3]`."""
        if self._is_deep_colour:
            if not self._has_low_bytes:
                raise BadRecord("the 16-bit channels of the mask cannot be read; save it with one channel")
            return self._deep_colours(image)[..., :3]
        if image.mode in ("PA", "LA", "La"):
            image = image.getchannel(0)
        if len(image.getbands()) > 1:
            return np.asarray(image.convert("RGB"))
        stored = np.asarray(image)[..., None]
        if stored.dtype.kind == "f":
            is_label = (stored == np.rint(stored)) & (np.abs(stored) < 2**31)
            if not is_label.all():
                raise BadRecord(
                    f"the mask holds {stored[~is_label][0]:g}, which is not a label; "
                    "for measurements such as depth, write `palette: values`"
                )
        return stored.astype(np.uint8 if stored.itemsize == 1 else np.int32)

    def _fractions(self, image: Image.Image) -> np.ndarray:
        stored = np.asarray(image)[..., None] if self.is_deep_grey else self._deep_colours(image)
        values = deep.fractions(stored[..., :3], image, self.decoding.value_range)
        background = self.decoding.background
        if image.mode == "RGBA" and self.decoding.content == "colors" and background is not None:
            opacity = stored[..., 3:] / 65535
            values = values * opacity + np.divide(background, 255) * (1 - opacity)
        return values.astype(np.float32)

    def _deep_colours(self, image: Image.Image) -> np.ndarray:
        """Return int32 `[H, W, 3 or 4]`. `image` holds the high bytes; a second decode gives the low ones."""
        _, again = open_for_decoding(self._data, self.max_pixels)
        channels = deep.select_low_bytes(again)
        return np.asarray(image).astype(np.int32) << 8 | np.asarray(again)[..., channels]

    def _raise_if_out_of_memory(self) -> None:
        """Codecs report a failed allocation as damage, so try a similar allocation to tell the two apart."""
        np.empty((self.height, self.width, _DECODER_BYTES_PER_PIXEL), np.uint8)


class SharedImage(EncodedImage):
    """A field's image that several recipe entries may use. It is decoded once at each size.

    The pixels are read-only because they are shared. A record may have several images, so errors name the
    field.
    """

    def __init__(self, field: str, data: bytes, decoding: Decoding) -> None:
        self._field = field
        try:
            super().__init__(data, decoding)
        except BadRecord as error:
            raise self._in_field(error) from None

    def _set_decoding(self, decoding: Decoding) -> None:
        super()._set_decoding(decoding)
        self._decoded: dict[int, tuple[np.ndarray, int]] = {}
        self._may_decode_part = True

    def decode(self, reduction: int = 1) -> tuple[np.ndarray, int]:
        if not self._is_ordinary_jpeg:
            reduction = 1
        if reduction not in self._decoded:
            try:
                pixels, factor = super().decode(reduction)
            except BadRecord as error:
                raise self._in_field(error) from None
            pixels.flags.writeable = False
            self._decoded[reduction] = (pixels, factor)
        return self._decoded[reduction]

    def _decode_part(self, left: int, top: int, width: int, height: int) -> np.ndarray | None:
        """Only the first box is decoded on its own. If there are more, they share one whole decode."""
        if not self._may_decode_part or 1 in self._decoded:
            return None
        self._may_decode_part = False
        return super()._decode_part(left, top, width, height)

    def numbers(self) -> np.ndarray:
        try:
            return super().numbers()
        except BadRecord as error:
            raise self._in_field(error) from None

    def _in_field(self, error: BadRecord) -> BadRecord:
        return BadRecord(f"its {self._field} field: {error}")


def _reduced(side: int, reduction: int) -> int:
    return -(-side // reduction)


def _rgb_array(image: Image.Image) -> np.ndarray:
    if image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGB")
    return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)


def _as_8_bit_labels(labels: np.ndarray) -> np.ndarray:
    """Convert labels to uint8 RGB without scaling them. A single channel is repeated three times."""
    if labels.dtype != np.uint8:
        outside = labels[(labels < 0) | (labels > 255)]
        if len(outside):
            raise BadRecord(
                f"the mask holds the label {outside.max()}, which 8 bits cannot hold; "
                "give the entry `dtype: int64`, or `palette: values` if the file holds measurements"
            )
        labels = labels.astype(np.uint8)
    return labels if labels.shape[2] == 3 else np.asarray(Image.fromarray(labels[..., 0]).convert("RGB"))


def _require_grey(pixels: np.ndarray) -> None:
    if (pixels[..., 1:] != pixels[..., :1]).any():
        raise BadRecord(
            "the mask holds colours, so one channel would not give its labels. For the indices of a palette "
            "file, write `palette: indices`; for the colours, `channels: 3`; for their brightness, "
            "`palette: colors`"
        )


def _background_for_drawing(image: Image.Image, alpha: Image.Image) -> tuple[int, int, int] | None:
    """Return a contrasting background if the image is all black or all white, with its shape in the alpha.

    Images that hold data are otherwise never composited, but dropping the alpha channel of such a drawing
    would leave it blank.
    """
    pixels = _rgb_array(image)
    ink = int(pixels.max())
    least, most = alpha.getextrema()
    if least == most or ink not in (0, 255) or pixels.min() != ink:
        return None
    return (255 - ink,) * 3


def _alpha(image: Image.Image, is_deep_grey: bool) -> Image.Image:
    if is_deep_grey:
        is_opaque = np.asarray(image) != image.info["transparency"]
        return Image.fromarray(is_opaque).convert("L")
    if "A" not in image.getbands():
        image = image.convert("RGBA")
    return image.getchannel("A")


def _is_stack_of_pages(image: Image.Image) -> bool:
    """Return whether a TIFF has a second page of the same size. This moves `image` to that page.

    A page of another size is only a thumbnail, or a level of a pyramid.
    """
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return False
    size = image.size
    try:
        image.seek(1)
    except Exception as error:
        raise_unless_damage(error)
        return False
    return image.size == size
