"""Separates a PNG file's pixel chunks from its metadata chunks.

A PNG is a signature followed by chunks. Each chunk has a length, a four-letter kind, content and a CRC.

Pillow rejects a whole file if one text chunk is too long or damaged. It also has to decode the pixels to find
an orientation that is stored after them. So we give Pillow a copy of the file with only the chunks that
define the pixels, and separately parse the few metadata chunks that matter, ignoring damaged ones.

Most files are *plain*: well formed, not interlaced or animated, and without a transparent colour or 16-bit
colour. `skim_plain_png` finds their parts without Pillow, so that `imaging/png.py` can decode them faster.
"""

import io
import struct
from typing import Any, BinaryIO, NamedTuple

import deflate
from PIL import PngImagePlugin

from batchserver.formats.images.pillow import raise_unless_damage

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_CHUNK_HEADER = struct.Struct(">I4s")  # A chunk's length and kind.
_CHECKSUM_BYTES = 4
_DESCRIPTION_KINDS = (b"IHDR", b"PLTE", b"tRNS", b"acTL", b"fcTL")
_PIXEL_KINDS = (b"IDAT", b"fdAT")
_TEXT_KINDS = (b"tEXt", b"zTXt", b"iTXt")
_METADATA_KINDS = (b"iCCP", b"eXIf")
_ORIENTATION_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_MAX_KEYWORD_BYTES = 32  # This is more than any of those has.
_MAX_DESCRIPTION_BYTES = 1 << 16  # The longest valid description is a palette of 768 bytes.
_TAIL_BYTES = 96 << 10  # Writers split the pixels into chunks of 8 to 64 KiB.
_CHUNK_OVERHEAD = _CHUNK_HEADER.size + _CHECKSUM_BYTES
_FILE_START = SIGNATURE + _CHUNK_HEADER.pack(13, b"IHDR")
# The width, height, bit depth and colour type, then the methods of compression, filtering and interlacing.
_IMAGE_HEADER = struct.Struct(">IIBB3s")
# For each plain bit depth and colour type: Pillow's mode and raw mode, and the number of channels.
_PLAIN_FORMATS = {
    (1, 0): ("1", "1", 1),
    (8, 0): ("L", "L", 1),
    (16, 0): ("I;16", "I;16B", 1),
    (8, 2): ("RGB", "RGB", 3),
    (1, 3): ("P", "P;1", 1),
    (2, 3): ("P", "P;2", 1),
    (4, 3): ("P", "P;4", 1),
    (8, 3): ("P", "P", 1),
    (8, 4): ("LA", "LA", 2),
    (8, 6): ("RGBA", "RGBA", 4),
}
_PALETTE_LENGTHS = range(3, 769, 3)


class PlainPng(NamedTuple):
    width: int
    height: int
    mode: str
    raw_mode: str
    bits_per_pixel: int
    palette: bytes | None
    pixel_chunks: list[memoryview]
    """The kind, content and checksum of each IDAT chunk. The checksums have not been verified."""
    has_metadata: bool
    """Whether there may be a colour profile or an orientation, which only `PngChunks` reads."""


def skim_plain_png(data: bytes) -> PlainPng | None:
    """Return None unless the file is a plain PNG."""
    if not data.startswith(_FILE_START):
        return None
    view = memoryview(data)
    palette = None
    pixel_chunks: list[memoryview] = []
    has_metadata = False
    kind = b""
    end = len(SIGNATURE)
    while kind != b"IEND":
        start, previous = end, kind
        if start + _CHUNK_OVERHEAD > len(data):
            return None
        length, kind = _CHUNK_HEADER.unpack_from(data, start)
        end += _CHUNK_OVERHEAD + length
        chunk = view[start + 4 : end]
        if kind == b"IDAT" and (previous == kind or not pixel_chunks):
            pixel_chunks.append(chunk)
        elif kind == b"IHDR" and not previous and _is_intact(chunk):
            pass
        elif kind == b"PLTE" and length in _PALETTE_LENGTHS and not (palette or pixel_chunks):
            palette = bytes(chunk[4:-_CHECKSUM_BYTES])
            if not _is_intact(chunk):
                return None
        elif kind in _DESCRIPTION_KINDS or kind in _PIXEL_KINDS or not kind.isalpha():
            return None
        elif kind in _METADATA_KINDS or (
            kind in _TEXT_KINDS and _keyword(chunk[4:-4]) in _ORIENTATION_KEYWORDS
        ):
            has_metadata = True
    width, height, depth, colour_type, methods = _IMAGE_HEADER.unpack_from(data, len(_FILE_START))
    known = _PLAIN_FORMATS.get((depth, colour_type))
    if not (known and width and height and pixel_chunks) or any(methods):
        return None
    mode, raw_mode, channels = known
    if (mode == "P") != (palette is not None):
        return None
    return PlainPng(width, height, mode, raw_mode, depth * channels, palette, pixel_chunks, has_metadata)


def compressed_pixels(png: PlainPng) -> bytes | None:
    """Return the zlib stream that the IDAT chunks hold, or None if a checksum is wrong."""
    if not all(map(_is_intact, png.pixel_chunks)):
        return None
    return b"".join([chunk[4:-_CHECKSUM_BYTES] for chunk in png.pixel_chunks])


def _is_intact(chunk: memoryview) -> bool:
    """`chunk` is a kind, content and checksum."""
    return deflate.crc32(chunk[:-_CHECKSUM_BYTES]) == int.from_bytes(chunk[-_CHECKSUM_BYTES:], "big")


def _keyword(text_chunk: bytes | memoryview) -> bytes:
    return bytes(text_chunk[:_MAX_KEYWORD_BYTES]).partition(b"\0")[0]


class _PngChunk(NamedTuple):
    kind: bytes
    start: int
    length: int
    """The length of the content, without the header and the checksum."""

    @property
    def end(self) -> int:
        return self.start + _CHUNK_HEADER.size + self.length + _CHECKSUM_BYTES


class PngChunks:
    """The chunks of one PNG file. Use it inside `using_pillow`. Truncation is left for Pillow to report."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._head = bytearray(SIGNATURE)
        self._metadata: dict[bytes, _PngChunk] = {}
        self._is_animated = False
        first = self._read_up_to_pixels()
        self._pixels_start = first.start if first else 0
        self._pixels_end = self._read_past_pixels(first) if first else 0

    def stripped(self, with_pixels: bool) -> io.BytesIO:
        """Return the file without metadata.

        Without `with_pixels`, the result can be opened but not decoded.
        """
        wanted = self._pixels_end - self._pixels_start
        if not with_pixels:
            wanted = min(wanted, _CHUNK_HEADER.size + 4)  # An fdAT chunk begins with a sequence number.
        self._file.seek(self._pixels_start)
        return io.BytesIO(bytes(self._head) + self._file.read(wanted))

    def info(self) -> dict[Any, Any]:
        """Return the ICC profile and any metadata that may hold an orientation, as in `Image.info`."""
        parser = PngImagePlugin.PngStream(self._file)
        for chunk in self._metadata.values():
            content_start = self._file.seek(chunk.start + _CHUNK_HEADER.size)
            try:
                parser.call(chunk.kind, content_start, chunk.length)
            except Exception as error:
                raise_unless_damage(error)
        return parser.im_info

    def _read_up_to_pixels(self) -> _PngChunk | None:
        """Collect the chunks that precede the pixels, and return the first chunk after them."""
        chunk = self._chunk_at(len(SIGNATURE))
        while chunk and chunk.kind not in (*_PIXEL_KINDS, b"IEND"):
            if chunk.kind in _DESCRIPTION_KINDS:
                self._file.seek(chunk.start)
                self._head += self._file.read(min(chunk.end - chunk.start, _MAX_DESCRIPTION_BYTES))
                self._is_animated |= chunk.kind == b"acTL"
            self._note_metadata(chunk)
            chunk = self._chunk_at(chunk.end)
        return chunk

    def _read_past_pixels(self, first: _PngChunk) -> int:
        """Record the metadata that follows the first frame's pixels, and return the offset where they end."""
        end = first.end
        chunk = self._chunk_at(end)
        if chunk and chunk.kind == b"IDAT" and not self._is_animated:
            chunk = self._last_pixel_chunk(chunk.start) or chunk
        while chunk and chunk.kind in _PIXEL_KINDS:
            end = chunk.end
            chunk = self._chunk_at(end)
        while chunk and chunk.kind not in (b"fcTL", b"IEND"):
            self._note_metadata(chunk)
            chunk = self._chunk_at(chunk.end)
        return end

    def _last_pixel_chunk(self, earliest: int) -> _PngChunk | None:
        """Search the file's tail for the last IDAT chunk, so that a scan need not read the earlier ones."""
        tail_start = max(earliest, self._file.seek(0, io.SEEK_END) - _TAIL_BYTES)
        self._file.seek(tail_start)
        tail = self._file.read(_TAIL_BYTES)
        at = tail.rfind(b"IDAT")
        if at < 4:
            return None
        length, kind = _CHUNK_HEADER.unpack_from(tail, at - 4)
        checksum_at = at + len(kind) + length
        checksum = deflate.crc32(tail[at:checksum_at]).to_bytes(_CHECKSUM_BYTES, "big")
        if not tail.startswith(checksum, checksum_at):
            return None  # "IDAT" occurred by chance in other data.
        return _PngChunk(kind, tail_start + at - 4, length)

    def _chunk_at(self, start: int) -> _PngChunk | None:
        """Return the chunk at `start`, or None at the end of the file or if the bytes are not a chunk."""
        self._file.seek(start)
        header = self._file.read(_CHUNK_HEADER.size)
        if len(header) < _CHUNK_HEADER.size:
            return None
        length, kind = _CHUNK_HEADER.unpack(header)
        return _PngChunk(kind, start, length) if PngImagePlugin.is_cid(kind) else None

    def _note_metadata(self, chunk: _PngChunk) -> None:
        """Remember a chunk if it has metadata that matters. As in Pillow, the last chunk of a kind wins."""
        if chunk.kind in _METADATA_KINDS:
            self._metadata[chunk.kind] = chunk
        elif chunk.kind in _TEXT_KINDS:
            self._file.seek(chunk.start + _CHUNK_HEADER.size)
            keyword = _keyword(self._file.read(min(chunk.length, _MAX_KEYWORD_BYTES)))
            if keyword in _ORIENTATION_KEYWORDS:
                self._metadata[keyword] = chunk
