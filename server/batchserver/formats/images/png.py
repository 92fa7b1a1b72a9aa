"""A PNG file's chunks, sorted into pixels and metadata.

Pillow refuses a whole file for one text chunk that is long or damaged, and finds an orientation that follows
the pixels only by decoding them. So it is shown the chunks that make up the pixels and no others, and the few
chunks of metadata that matter are read one by one.
"""

import io
import struct
import zlib
from typing import Any, BinaryIO, NamedTuple

from PIL import PngImagePlugin

from batchserver.formats.images.pillow import raise_unless_damage

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_FRAME = struct.Struct(">I4s")  # a chunk's length and kind; its content and a checksum follow
_CHECKSUM_BYTES = 4
_DESCRIBE_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"acTL", b"fcTL")
_HOLD_PIXELS = (b"IDAT", b"fdAT")
_HOLD_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_MAX_DESCRIPTION_BYTES = 1 << 16  # the longest valid one is a palette, of 768 bytes
_TAIL_BYTES = 96 << 10  # writers cut the pixels into chunks of 8 to 64 KiB


class _Chunk(NamedTuple):
    kind: bytes
    start: int
    length: int

    @property
    def content_start(self) -> int:
        return self.start + _FRAME.size

    @property
    def end(self) -> int:
        return self.content_start + self.length + _CHECKSUM_BYTES


class Png:
    """Use it inside `using_pillow`. A file that is cut short is left for Pillow to refuse."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._head = bytearray(SIGNATURE)
        self._metadata: dict[bytes, _Chunk] = {}
        self._is_animated = False
        first = self._read_up_to_pixels()
        self._pixels_start = first.start if first else 0
        self._pixels_end = self._read_past_pixels(first) if first else 0

    def stripped(self, with_pixels: bool) -> io.BytesIO:
        """The file without its metadata. Without its pixels, it can be opened but not decoded."""
        wanted = self._pixels_end - self._pixels_start
        if not with_pixels:
            wanted = min(wanted, _FRAME.size + 4)  # an fdAT chunk begins with its sequence number
        self._file.seek(self._pixels_start)
        return io.BytesIO(bytes(self._head) + self._file.read(wanted))

    def info(self) -> dict[Any, Any]:
        """The colour profile and what may hold an orientation, as in Pillow's `Image.info`."""
        parser = PngImagePlugin.PngStream(self._file)
        for chunk in self._metadata.values():
            self._file.seek(chunk.content_start)
            try:
                parser.call(chunk.kind, chunk.content_start, chunk.length)
            except Exception as error:
                raise_unless_damage(error)
        return parser.im_info

    def _read_up_to_pixels(self) -> _Chunk | None:
        chunk = self._chunk_at(len(SIGNATURE))
        while chunk and chunk.kind not in (*_HOLD_PIXELS, b"IEND"):
            if chunk.kind in _DESCRIBE_PIXELS:
                self._file.seek(chunk.start)
                self._head += self._file.read(min(chunk.end - chunk.start, _MAX_DESCRIPTION_BYTES))
                self._is_animated |= chunk.kind == b"acTL"
            self._note_metadata(chunk)
            chunk = self._chunk_at(chunk.end)
        return chunk

    def _read_past_pixels(self, first: _Chunk) -> int:
        """Note the metadata that follows the first frame's pixels, and return where those end."""
        end = first.end
        chunk = self._chunk_at(end)
        if chunk and chunk.kind == b"IDAT" and not self._is_animated:
            chunk = self._last_pixels(chunk.start) or chunk
        while chunk and chunk.kind in _HOLD_PIXELS:
            end = chunk.end
            chunk = self._chunk_at(end)
        while chunk and chunk.kind not in (b"fcTL", b"IEND"):
            self._note_metadata(chunk)
            chunk = self._chunk_at(chunk.end)
        return end

    def _last_pixels(self, earliest: int) -> _Chunk | None:
        """Look for the last IDAT chunk near the file's end, so that an index need not read all before it."""
        tail_start = max(earliest, self._file.seek(0, io.SEEK_END) - _TAIL_BYTES)
        self._file.seek(tail_start)
        tail = self._file.read(_TAIL_BYTES)
        at = tail.rfind(b"IDAT")
        if at < 4:
            return None
        length, kind = _FRAME.unpack_from(tail, at - 4)
        checksum_at = at + len(kind) + length
        checksum = zlib.crc32(tail[at:checksum_at]).to_bytes(_CHECKSUM_BYTES, "big")
        if not tail.startswith(checksum, checksum_at):
            return None  # those four letters were there by chance
        return _Chunk(kind, tail_start + at - 4, length)

    def _chunk_at(self, start: int) -> _Chunk | None:
        """None at the end of the file, and at what is no chunk."""
        self._file.seek(start)
        frame = self._file.read(_FRAME.size)
        if len(frame) < _FRAME.size:
            return None
        length, kind = _FRAME.unpack(frame)
        if not PngImagePlugin.is_cid(kind):
            return None
        return _Chunk(kind, start, length)

    def _note_metadata(self, chunk: _Chunk) -> None:
        """As in Pillow, the last of a kind counts."""
        if chunk.kind in (b"iCCP", b"eXIf"):
            self._metadata[chunk.kind] = chunk
        elif chunk.kind in _HOLD_TEXT:
            self._file.seek(chunk.content_start)
            keyword = self._file.read(min(chunk.length, 32)).partition(b"\0")[0]
            if keyword in _ORIENTATION_KEYWORDS:
                self._metadata[keyword] = chunk
