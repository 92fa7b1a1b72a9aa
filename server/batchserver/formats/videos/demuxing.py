"""Opening a video file with FFmpeg, so that it reads that file and nothing else.

The container is told by its first bytes, from a short list, and FFmpeg gets no choice of demuxer and no
protocol. So a playlist, or a movie that refers to other files, opens nothing. FFmpeg takes a failed read for
the end of the file, or for damage. The failure is therefore kept, and raised in place of whatever came of it.
"""

import bisect
import contextlib
import importlib
import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.formats.images import png

TRUNCATED = "the video file is truncated"
MAX_BOXES = 2_000_000

_MAGIC = {
    b"\x1a\x45\xdf\xa3": "matroska",
    b"FLV\x01": "flv",
    b"GIF8": "gif",
    b"\x00\x00\x01\xba": "mpeg",
}
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot")
_ESSENTIAL_BOXES = (b"moov", b"moof", b"mdat")
_STILL_BRANDS = (b"avif", b"heic", b"heix", b"mif1")
_HEAD_BYTES = 512
_LARGEST_ALLOCATION = 2 << 30  # FFmpeg's own limit
# A transport stream has this byte at the start of each packet. Blu-ray and camcorders put a time before it.
_SYNC = b"GGG"
_SYNC_OFFSETS = {188: 0, 192: 4}
_WEBP_ANIMATED = 0x02
_MAX_PNG_CHUNKS_BEFORE_PIXELS = 1000
_PNG_ENDING = b"IEND"
_GIF_ENDING = b"\0;"
_GIF_JUNK = 16  # Some writers leave a few bytes after it.

DESCRIBED_BY_HEADER = ("mov", "matroska")
"""The demuxers whose headers list every stream, so that FFmpeg need not decode to find them."""


def require_av() -> Any:
    """PyAV, which only those who read video need."""
    try:
        return importlib.import_module("av")
    except ImportError as error:
        raise ConfigError(f"video needs PyAV ({error}); install the `video` extra") from error


class VideoFile:
    """A seekable binary file, as FFmpeg gets it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = 0
        self._failure: Exception | None = None
        self._blank_starts: list[int] = []
        self._blank_ends: list[int] = []
        self.size = file.seek(0, io.SEEK_END)
        self._head = self.read_at(0, _HEAD_BYTES)
        self.demuxer = self._animation_format() or _demuxer(self._head)
        """FFmpeg's name for the format. FFmpeg cannot open `webp`."""

    @contextlib.contextmanager
    def opened(self, thorough: bool = False) -> Iterator[Any]:
        """PyAV's container. FFmpeg's errors in the block become `BadRecord`.

        Without `thorough`, FFmpeg does not decode the start of each stream to learn what a header has said.
        """
        av = require_av()
        options = {"protocol_whitelist": "none", "format_whitelist": self.demuxer}
        if self.demuxer in DESCRIBED_BY_HEADER and not thorough:
            options |= {"probesize": "32", "codec_whitelist": "none"}
        if self.demuxer == "mov":
            # The sample table is taken at its word.
            options["fflags"] = "+noparse+nofillin-genpts"
        # Before release 19, PyAV fails on a title that is not UTF-8 unless it is told otherwise.
        lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
        self._position = 0
        try:
            with av.open(self, "r", self.demuxer, container_options=options, **lenient) as file:
                yield file
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                # FFmpeg also says this of an absurd size in a header. If memory is short, this raises it.
                np.empty(_LARGEST_ALLOCATION, np.uint8)
            raise BadRecord(f"the video is damaged: {error.strerror}") from None
        finally:
            self.raise_failure()

    def raise_failure(self) -> None:
        """Raise what a read has raised, if one has."""
        if self._failure:
            raise self._failure from self._failure.__cause__

    def require_whole(self) -> None:
        """Refuse a file that is shorter than it says, or that lacks its format's ending."""
        is_whole = True
        if self.demuxer == "mov":
            is_whole = all(
                end <= self.size for kind, _, end in self.boxes(0, self.size) if kind in _ESSENTIAL_BOXES
            )
        elif self.demuxer in ("avi", "webp"):
            is_whole = _riff_end(self._head) <= self.size
        elif self.demuxer == "matroska":
            is_whole = _segment_end(self._head) <= self.size
        elif self.demuxer == "mpegts":
            is_whole = self.size % _transport_packet_size(self._head) == 0
        elif self.demuxer in ("gif", "apng"):
            tail = self.read_at(max(self.size - _HEAD_BYTES, 0), _HEAD_BYTES)
            is_whole = _GIF_ENDING in tail[-_GIF_JUNK:] if self.demuxer == "gif" else _PNG_ENDING in tail
        if not is_whole:
            raise BadRecord(TRUNCATED)

    def blank_media(self) -> None:
        """From now on, give zeros for the pictures and sound of an MP4, without reading them.

        Its packets then cost no I/O, and still have the times and flags that FFmpeg works out from the sample
        table and the edit list. PyAV shows those nowhere else.
        """
        if self.demuxer == "mov":
            media = [(start, end) for kind, start, end in self.boxes(0, self.size) if kind == b"mdat"]
            self._blank_starts = [start for start, _ in media]
            self._blank_ends = [end for _, end in media]

    def read(self, size: int) -> bytes:
        if self._failure or self._position >= self.size:
            return b""
        following = bisect.bisect_right(self._blank_starts, self._position)
        if following and self._position < self._blank_ends[following - 1]:
            data = bytes(min(size, self._blank_ends[following - 1] - self._position))
        else:
            if following < len(self._blank_starts):
                size = min(size, self._blank_starts[following] - self._position)
            try:
                data = self.read_at(self._position, size)
            except Exception as error:
                self._failure = error
                return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read_at(self, position: int, size: int) -> bytes:
        self._file.seek(position)
        return bytes(self._file.read(size))

    def boxes(self, position: int, end: int) -> Iterator[tuple[bytes, int, int]]:
        """The kind of each box of an MP4 between two offsets, and where its content starts and ends."""
        for _ in range(MAX_BOXES):
            if position + 8 > end:
                return
            header = self.read_at(position, 16).ljust(16, b"\xff")
            length, kind, long_length = struct.unpack(">I4sQ", header)
            start = position + 8
            if length == 0:
                length = end - position
            elif length == 1:
                length = long_length
                start += 8
            position += length
            if position < start:
                return
            yield kind, start, position
        raise BadRecord(f"the video file has over {MAX_BOXES:,} boxes; write it again without fragments")

    def _animation_format(self) -> str | None:
        """`apng` or `webp`, if the file is one of those and says that it is animated."""
        head = self._head
        if head[:4] == b"RIFF" and head[8:16] == b"WEBPVP8X" and head[20:21] and head[20] & _WEBP_ANIMATED:
            return "webp"
        if head.startswith(png.SIGNATURE):
            position = len(png.SIGNATURE)
            for _ in range(_MAX_PNG_CHUNKS_BEFORE_PIXELS):
                length, kind, frames = struct.unpack(">I4sI", self.read_at(position, 12).ljust(12, b"\0"))
                if kind == b"acTL" and frames > 1:
                    return "apng"
                if kind == b"IDAT" or not kind.isalpha():
                    break
                position += 12 + length
        return None


def _demuxer(head: bytes) -> str:
    if not head:
        raise BadRecord("the video file is empty")
    if head[4:8] in _FIRST_BOXES:
        if head[8:12] in _STILL_BRANDS:
            raise BadRecord("the file is a still image, not a video")
        return "mov"
    if head[:4] == b"RIFF" and head[8:12] == b"AVI ":
        return "avi"
    if head[:4] in _MAGIC:
        return _MAGIC[head[:4]]
    if _transport_packet_size(head):
        return "mpegts"
    raise BadRecord(
        "the file is no MP4, MOV, Matroska, WebM, AVI, MPEG, FLV or GIF video (playlists are never followed)"
    )


def _transport_packet_size(head: bytes) -> int:
    """Zero if this is no transport stream."""
    return next((size for size, offset in _SYNC_OFFSETS.items() if head[offset::size] == _SYNC), 0)


def _riff_end(head: bytes) -> int:
    """Zero if the writer could not go back to fill it in."""
    length = int.from_bytes(head[4:8], "little")
    return 0 if length == 0xFFFFFFFF else 8 + length


def _segment_end(head: bytes) -> int:
    """Where a Matroska file's second element ends. Zero if the writer could not go back to fill it in."""
    position = 0
    for _ in range(2):
        kind, header_bytes, length = matroska_element(head[position:])
        if not kind or length is None:
            return 0
        position += header_bytes + length
    return position


def matroska_element(data: bytes) -> tuple[int, int, int | None]:
    """The ID of the element that `data` starts with, the bytes of its header, and those of its content.

    The ID is 0 if there is no whole header. The content's length is None if the writer did not know it.
    """
    # The number of leading zeros gives the width of an ID, and then that of a length.
    id_bytes = 9 - data[0].bit_length() if data else 0
    if len(data) <= id_bytes:
        return 0, 0, None
    width = 9 - data[id_bytes].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(data[id_bytes : id_bytes + width], "big") & unknown
    return int.from_bytes(data[:id_bytes], "big"), id_bytes + width, None if length == unknown else length
