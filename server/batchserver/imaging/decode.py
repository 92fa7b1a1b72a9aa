"""From a file's bytes to 8-bit RGB: libjpeg-turbo for ordinary JPEGs, Pillow for everything else.

The pixels are converted to sRGB, laid over the background and turned, in that order, each only if it is asked
for. What the file holds and the pixels then lack is noted as a doubt.
"""

from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from batchserver.core.doubts import note_doubt
from batchserver.core.errors import BadRecord
from batchserver.formats.image_headers import open_for_decoding, ordinary_jpeg_header
from batchserver.formats.pillow import raise_unless_damage, using_pillow
from batchserver.imaging import deep
from batchserver.imaging.profiles import judge_profile, to_srgb

MAX_PIXELS = 100_000_000
MAX_SIDE = 65_535

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OPAQUE = 255
_LARGEST_LABEL = 255
_DECODER_BYTES_PER_PIXEL = 12  # a progressive JPEG's coefficients and its pixels, with some to spare


class Decoding(NamedTuple):
    """How files become pixels. The defaults are those of Pillow's `Image.open(file).convert("RGB")`."""

    exif_transpose: bool = False
    max_pixels: int = MAX_PIXELS
    background: tuple[int, int, int] | None = None
    to_srgb: bool = False
    palette_indices: bool = False
    """Give the stored numbers as grey levels, whatever the palette, depth, profile and transparency."""


def check_size(width: int, height: int, max_pixels: int, when: str = "is") -> None:
    if width * height > max_pixels:
        raise BadRecord(
            f"the image {when} {width} x {height}, over {max_pixels:,} pixels; raise max_image_pixels"
        )
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise BadRecord(f"the image {when} {width} x {height}; each side must be from 1 to {MAX_SIDE:,}")


class EncodedImage:
    """An image file of which only the header has been read. `width` and `height` are after any turn."""

    def __init__(self, data: bytes, decoding: Decoding) -> None:
        if not data:
            raise BadRecord("the image file is empty")
        self._data = data
        self._decoding = decoding
        self.max_pixels = decoding.max_pixels

        self._unloaded: Image.Image | None = None  # kept for the first decode, so as to open the file once
        self._decoded_ahead: np.ndarray | None = None
        header = ordinary_jpeg_header(data)
        self._is_ordinary_jpeg = header is not None
        if header is None:
            header, self._unloaded = open_for_decoding(data, self.max_pixels)
        self._header = header
        self.has_palette = header.mode in ("P", "PA")
        self.has_alpha = header.has_alpha
        self.is_deep_grey = header.mode.startswith(("I", "F"))
        check_size(header.width, header.height, self.max_pixels)

        self._turn = self._wanted_turn()
        self._profile = self._wanted_profile()
        is_swapped = self._turn is not None and header.turned
        self.width = header.height if is_swapped else header.width
        self.height = header.width if is_swapped else header.height

    def bytes_ahead(self) -> int:
        """The memory that `decode_ahead` would take. Zero if it has nothing to do."""
        return 3 * self.width * self.height if self._is_ordinary_jpeg else 0

    def decode_ahead(self) -> None:
        """Run libjpeg-turbo now for the next `decode` at full size. Any failure is left for that to meet."""
        if self._decoded_ahead is None:
            try:
                self._decoded_ahead = simplejpeg.decode_jpeg(self._data)
            except (ValueError, MemoryError):
                return

    def decode(self, reduction: int = 1) -> tuple[np.ndarray, int]:
        """The pixels, and the factor by which they are smaller: 1, 2, 4 or 8, and `reduction` at most."""
        if self._profile:
            reduction = 1  # converting averages of colours does not give the averages of converted ones
        # A reduced image may end in a partial pixel, which a turn would carry to the wrong edge.
        while self._turn is not None and (self.width % reduction or self.height % reduction):
            reduction //= 2
        pixels = self._with_turbo(reduction) if self._is_ordinary_jpeg else None
        if pixels is None:
            pixels = self._with_pillow()
            reduction = 1
        if self._decoding.palette_indices:
            _doubt_if_coloured(pixels)
        if self._turn is not None:
            pixels = np.asarray(Image.fromarray(pixels).transpose(self._turn))
        if pixels.shape != (_reduced(self.height, reduction), _reduced(self.width, reduction), 3):
            raise BadRecord(f"the image is not the {self.width} x {self.height} that its header says")
        return pixels, reduction

    def _wanted_turn(self) -> Image.Transpose | None:
        return _TURNS.get(self._header.orientation) if self._decoding.exif_transpose else None

    def _wanted_profile(self) -> bytes | None:
        """The profile to convert from."""
        profile = self._header.profile
        if profile is None or self._decoding.palette_indices or not self._decoding.to_srgb:
            return None
        return profile if judge_profile(profile, self._header.mode) == "other" else None

    def _with_turbo(self, reduction: int) -> np.ndarray | None:
        pixels = self._decoded_ahead
        self._decoded_ahead = None
        try:
            if pixels is None or reduction > 1:
                pixels = simplejpeg.decode_jpeg(
                    self._data,
                    min_width=_reduced(self._header.width, reduction),
                    min_height=_reduced(self._header.height, reduction),
                    min_factor=2,
                )
        except ValueError:
            # Even a warning ends up here. Pillow tells harmless flaws from missing data.
            self._rule_out_lack_of_memory()
            return None
        if self._profile:
            return np.asarray(to_srgb(Image.fromarray(pixels), self._profile))
        return pixels

    def _with_pillow(self) -> np.ndarray:
        image = self._unloaded
        self._unloaded = None
        if image is None:
            _, image = open_for_decoding(self._data, self.max_pixels)
        try:
            with using_pillow(self.max_pixels):
                pixels = np.asarray(self._as_rgb(image))
                has_frames = _has_more_frames(image)
        except BadRecord:
            self._rule_out_lack_of_memory()
            raise
        if has_frames:
            note_doubt(
                "images with several frames or pages, of which only the first is served",
                "save each frame as a file, or list them in source.exclude",
            )
        return pixels

    def _as_rgb(self, image: Image.Image) -> Image.Image:
        is_deep_colour = deep.is_deep_colour(image) and not deep.is_deep_grey(image)
        image.load()
        if self._decoding.palette_indices:
            return _labels(image, is_deep_colour)
        if image.mode == "La":
            image = image.convert("LA")  # the only conversion that Pillow has for premultiplied grey
        alpha = _alpha(image) if self._header.has_alpha else None
        image.info.pop("transparency", None)

        if deep.is_deep_grey(image):
            image = Image.fromarray(deep.grey_levels(image))
        if self._profile:
            image = to_srgb(image, self._profile)
        elif image.mode != "RGB":
            image = image.convert("RGB")
        if is_deep_colour:
            deep.doubt_if_dark(np.asarray(image))

        if alpha is None or alpha.getextrema()[0] == _OPAQUE:
            return image
        return self._flattened(image, alpha)

    def _flattened(self, image: Image.Image, alpha: Image.Image) -> Image.Image:
        if self._decoding.background is None:
            return image
        foreground = Image.merge("RGBA", (*image.split(), alpha))
        background = Image.new("RGBA", image.size, (*self._decoding.background, _OPAQUE))
        return Image.alpha_composite(background, foreground).convert("RGB")

    def _rule_out_lack_of_memory(self) -> None:
        """Codecs report a failed allocation as damage. If that is what happened, this raises MemoryError."""
        np.empty((self.height, self.width, _DECODER_BYTES_PER_PIXEL), np.uint8)


class SharedImage(EncodedImage):
    """For several pictures of one field. It is decoded once at each size, and the pixels are read-only.

    A record may have several images, so errors name the field.
    """

    def __init__(self, field: str, data: bytes, decoding: Decoding) -> None:
        self._field = field
        self._decoded: dict[int, tuple[np.ndarray, int]] = {}
        try:
            super().__init__(data, decoding)
        except BadRecord as error:
            raise self._in_field(error) from None

    def bytes_ahead(self) -> int:
        return 0 if 1 in self._decoded else super().bytes_ahead()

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

    def _in_field(self, error: BadRecord) -> BadRecord:
        return BadRecord(f"its {self._field} field: {error}")


def _reduced(side: int, reduction: int) -> int:
    return -(-side // reduction)


def _labels(image: Image.Image, is_deep_colour: bool) -> Image.Image:
    """RGB with the file's own numbers. Most masks have one for each pixel, which all three channels get."""
    if is_deep_colour:
        raise BadRecord(
            "the mask has several channels of 16 bits, whose labels cannot be read; save it with one channel"
        )
    if image.mode in ("PA", "LA", "La"):
        image = image.getchannel(0)
    if len(image.getbands()) > 1:
        return image.convert("RGB")
    stored = np.asarray(image)
    is_label = (stored >= 0) & (stored <= _LARGEST_LABEL)
    if stored.dtype.kind == "f":
        is_label &= stored == np.rint(stored)
    if not is_label.all():
        raise BadRecord(
            f"the mask holds {stored[~is_label].max()}, but `palette: indices` serves whole numbers "
            f"from 0 to {_LARGEST_LABEL}; renumber the labels, or save them as .npy for an `array` entry"
        )
    return Image.fromarray(stored.astype(np.uint8)).convert("RGB")


def _doubt_if_coloured(labels: np.ndarray) -> None:
    if (labels[..., 1:] != labels[..., :1]).any():
        note_doubt(
            "masks that hold colours, so that `palette: indices` finds no labels in them",
            "save the labels as grey or palette images, or set `palette: colors` if this is meant",
        )


def _alpha(image: Image.Image) -> Image.Image:
    if deep.is_deep_grey(image):
        is_opaque = np.asarray(image) != image.info["transparency"]
        return Image.fromarray(is_opaque).convert("L")
    if "A" not in image.getbands():
        image = image.convert("RGBA")
    return image.getchannel("A")


def _has_more_frames(image: Image.Image) -> bool:
    if image.format == "MPO":
        return False  # a camera's preview, depth map or gain map
    try:
        return bool(getattr(image, "is_animated", False))
    except Exception as error:
        raise_unless_damage(error)
        return True
