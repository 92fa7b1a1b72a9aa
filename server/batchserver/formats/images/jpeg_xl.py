"""Opens JPEG XL files without decoding them.

The plugin's own image class decodes the whole file when it is opened, on every core and before the size can
be checked. So this module reads the size and the mode from the header, and calls the plugin's decoder on
`load`.

A file is a bare *codestream*, or a container of boxes that hold the codestream and metadata. The codestream
states an orientation, which the decoder applies. The exception is a recompressed JPEG: the decoder returns
the original JPEG, whose orientation remains to be applied.

The colour profile is compressed inside the codestream, so `info` has it only after `load`.
"""

import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin

from batchserver.formats.images.plugins import JPEG_XL, JPEG_XL_CODESTREAM

FORMAT = "JXL"

_BOX = struct.Struct(">I4s")  # A box's length and kind.
_MAX_BOXES = 4096
_MAX_EXIF_BYTES = 1 << 20
_HEADER_BYTES = 16 << 10
_DECODER_BYTES_PER_PIXEL = 32  # It works on planes of floats, and the plugin copies the result twice.
_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_ALPHA, _SPOT_COLOUR, _COLOUR_FILTER_ARRAY = 0, 2, 5
_GREY = 1

_Choice = tuple[int, int]
"""One way of storing a number: an offset, and how many bits are added to it."""
_SIDE = ((1, 9), (1, 13), (1, 18), (1, 30))
_ENUM = ((0, 0), (1, 0), (2, 4), (18, 6))


class _Bits:
    """Reads the fields of a codestream, starting with the lowest bit of each byte."""

    def __init__(self, data: bytes) -> None:
        self._value = int.from_bytes(data, "little")
        self._left = 8 * len(data)

    def take(self, count: int = 1) -> int:
        self._left -= count
        if self._left < 0:
            raise ValueError("its JPEG XL header is cut short")
        taken = self._value & ((1 << count) - 1)
        self._value >>= count
        return taken

    def number(self, *choices: _Choice) -> int:
        """Two bits select one of four ways of storing the number."""
        offset, count = choices[self.take(2)]
        return offset + self.take(count)


class _Header(NamedTuple):
    size: tuple[int, int]
    """Before the orientation is applied."""
    orientation: int = 1
    mode: str = "RGB"
    is_premultiplied: bool = False


def _read_header(codestream: bytes) -> _Header:
    if not codestream.startswith(JPEG_XL_CODESTREAM):
        raise ValueError("it has no JPEG XL codestream")
    bits = _Bits(codestream[len(JPEG_XL_CODESTREAM) :])
    size = _size(bits)
    if bits.take():  # Everything else has its default.
        return _Header(size)
    orientation = 1
    if bits.take():
        orientation += bits.take(3)
        _skip_display_hints(bits)
    deep_mode = _mode_of_depth(bits)
    bits.take()
    alphas = [
        is_premultiplied
        for _ in range(bits.number((0, 0), (1, 0), (2, 4), (1, 12)))
        if (is_premultiplied := _extra_channel(bits)) is not None
    ]
    bits.take()
    is_grey = False
    if not bits.take():  # The colour encoding is not sRGB.
        bits.take()
        is_grey = bits.number(*_ENUM) == _GREY
    if alphas:
        return _Header(size, orientation, "LA" if is_grey else "RGBA", alphas[0])
    return _Header(size, orientation, deep_mode if is_grey else "RGB")


def _size(bits: _Bits) -> tuple[int, int]:
    is_small = bits.take()

    def side() -> int:
        return 8 * (1 + bits.take(5)) if is_small else bits.number(*_SIDE)

    height = side()
    if ratio := bits.take(3):
        numerator, denominator = _RATIOS[ratio - 1]
        return height * numerator // denominator, height
    return side(), height


def _skip_display_hints(bits: _Bits) -> None:
    """Skip the size for display, the size of the preview, and the timing of an animation."""
    if bits.take():
        _size(bits)
    if bits.take():
        side = (
            ((16, 0), (32, 0), (1, 5), (33, 9)) if bits.take() else ((1, 6), (65, 8), (321, 10), (1345, 12))
        )
        bits.number(*side)
        if not bits.take(3):
            bits.number(*side)
    if bits.take():
        bits.number((100, 0), (1000, 0), (1, 10), (1, 30))
        bits.number((1, 0), (1001, 0), (1, 8), (1, 10))
        bits.number((0, 0), (0, 3), (0, 16), (0, 32))
        bits.take()


def _mode_of_depth(bits: _Bits) -> str:
    """Read a bit depth, and return the mode of a grey image that has it."""
    if bits.take():
        bits.number((32, 0), (16, 0), (24, 0), (1, 6))
        bits.take(4)
        return "F"
    return "L" if bits.number((8, 0), (10, 0), (12, 0), (1, 6)) <= 8 else "I;16"


def _extra_channel(bits: _Bits) -> bool | None:
    """Read a channel's description. Return whether it is premultiplied alpha, or None if it is not alpha."""
    if bits.take():
        return False
    kind = bits.number(*_ENUM)
    _mode_of_depth(bits)
    bits.number((0, 0), (3, 0), (4, 0), (1, 3))
    bits.take(8 * bits.number((0, 0), (0, 4), (16, 5), (48, 10)))  # the name
    if kind == _ALPHA:
        return bool(bits.take())
    if kind == _SPOT_COLOUR:
        bits.take(64)
    elif kind == _COLOUR_FILTER_ARRAY:
        bits.number((1, 0), (0, 2), (3, 4), (19, 8))
    return None


def _boxes(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the kind and the length of each box, with the file at the start of its content."""
    size = file.seek(0, io.SEEK_END)
    start = 0
    for _ in range(_MAX_BOXES):
        if start + _BOX.size > size:
            return
        file.seek(start)
        length, kind = _BOX.unpack(file.read(_BOX.size))
        if length == 1:
            length = int.from_bytes(file.read(8), "big")
        start += length or size - start
        if start < file.tell():
            return
        yield kind, start - file.tell()


class JpegXlFile(ImageFile.ImageFile):
    """It is not registered with Pillow. Use it inside `using_pillow`."""

    format = FORMAT

    def _open(self) -> None:
        file: Any = self.fp
        codestream = file.read(len(JPEG_XL_CODESTREAM))
        self._is_jpeg = False
        if codestream == JPEG_XL_CODESTREAM:
            codestream += file.read(_HEADER_BYTES)
        else:
            codestream = self._read_container(file)
        self._header = header = _read_header(codestream)
        self._mode = header.mode
        self._size = header.size
        self._is_loaded = False
        if self._is_jpeg:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = header.orientation
            self.info["exif"] = exif.tobytes()
        elif header.orientation != 1:
            self.info.pop("exif", None)  # It may repeat the orientation that the decoder applies.
            self._size = header.size[::-1] if header.orientation > 4 else header.size

    def _read_container(self, file: BinaryIO) -> bytes:
        """Note the metadata, and return the start of the codestream."""
        codestream = b""
        for kind, length in _boxes(file):
            if kind in (b"jxlc", b"jxlp") and len(codestream) < _HEADER_BYTES:
                # Each piece of a divided codestream begins with its number.
                codestream += file.read(min(length, _HEADER_BYTES))[4 if kind == b"jxlp" else 0 :]
            elif kind == b"jbrd":
                self._is_jpeg = True
            elif kind == b"Exif" and length <= _MAX_EXIF_BYTES:
                content = file.read(length)
                # The data follows its offset, which the plugin's encoder omits.
                start = 0 if content.startswith((b"II", b"MM")) else 4 + int.from_bytes(content[:4], "big")
                self.info.setdefault("exif", content[start:])
        return codestream

    def load(self) -> Any:
        if not self._is_loaded:
            self.im = self._decoded().im
            self._is_loaded = True
        return Image.Image.load(self)

    def _decoded(self) -> Image.Image:
        file: Any = self.fp
        file.seek(0)
        # The plugin ends the process if an allocation fails, whereas this raises MemoryError.
        np.empty((self.height, self.width, _DECODER_BYTES_PER_PIXEL), np.uint8)
        is_jpeg, info, data, profile, *_ = JPEG_XL.load().Decoder(num_threads=0)(file.read())
        if is_jpeg:
            image: Image.Image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
            profile = image.info.get("icc_profile")
        else:
            image = self._from_pixels(data, (info.width, info.height))
        if (is_jpeg, image.size, image.mode) != (self._is_jpeg, self.size, self.mode):
            raise ValueError("its pixels are not those that its JPEG XL header describes")
        if profile:
            self.info["icc_profile"] = bytes(profile)
        image.load()
        return image

    def _from_pixels(self, data: bytes, size: tuple[int, int]) -> Image.Image:
        if self.mode == "LA" and (item_size := len(data) // (2 * size[0] * size[1])) > 1:
            # Pillow has no mode for deep grey with alpha, and the plugin reduces only colour to 8 bits.
            values = np.frombuffer(data, np.uint16) >> 8 if item_size == 2 else np.frombuffer(data, "f") * 255
            data = np.nan_to_num(values).clip(0, 255).round().astype(np.uint8).tobytes()
        if self._header.is_premultiplied:
            return Image.frombytes(self.mode.replace("A", "a"), size, data).convert(self.mode)
        return Image.frombytes(self.mode, size, data)
