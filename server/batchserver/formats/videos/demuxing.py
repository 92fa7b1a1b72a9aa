"""Opens a video file with FFmpeg in such a way that FFmpeg reads that file and nothing else.

We detect the container from the file's first bytes, among a short list of formats. FFmpeg is restricted to
that one demuxer and is allowed no protocols, so a playlist, or a movie that refers to other files, cannot
make it open anything.

FFmpeg mistakes a failed read for the end of the file or for damage, which would make a storage error look
like a bad record. So `VideoFile` saves the read's exception, and raises it in place of whatever FFmpeg
returns.
"""

import bisect
import contextlib
import importlib
import io
import math
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.formats.images import png
from batchserver.formats.videos import frame_sequence

TRUNCATED = "the video file is truncated"
MAX_BOXES = 2_000_000

_MAGIC = {
    b"\x1a\x45\xdf\xa3": "matroska",
    b"FLV\x01": "flv",
    b"GIF8": "gif",
    b"\x00\x00\x01\xba": "mpeg",
    b"\x30\x26\xb2\x75": "asf",
}
# In ASF, the container of WMV, this GUID starts the object that states the file's size.
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_BROADCAST = 0x01
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot")
_ESSENTIAL_BOXES = (b"moov", b"moof", b"mdat")
_STILL_BRANDS = (b"avif", b"heic", b"heix", b"mif1")
_HEAD_BYTES = 512
_FFMPEG_MAX_ALLOCATION = 2 << 30
# Each packet of an MPEG transport stream starts with the byte "G". Packets have 188 bytes, or 192 on Blu-ray
# discs and camcorders, which put a 4-byte timestamp first.
_SYNC = b"GGG"
_SYNC_OFFSETS = {188: 0, 192: 4}
_WEBP_ANIMATED = 0x02
_MAX_PNG_CHUNKS_BEFORE_PIXELS = 1000
_PNG_ENDING = b"IEND"
_GIF_ENDING = b"\0;"
_GIF_TAIL_BYTES = 16  # Some writers leave a few bytes after the ending.

_DESCRIBED_BY_HEADER = ("mov", "matroska")
"""The demuxers whose headers list every stream, so that FFmpeg need not decode to find them."""


def require_av() -> Any:
    """Import PyAV, an optional dependency, or raise a `ConfigError` that says how to install it."""
    try:
        return importlib.import_module("av")
    except ImportError as error:
        raise ConfigError(f"video needs PyAV ({error}); install the `video` extra") from error


class VideoFile:
    """Wraps a seekable binary file for FFmpeg, which calls `read`, `seek` and `tell`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = 0
        self._failure: Exception | None = None
        self._blanks: list[tuple[int, int]] = []
        """The start and end of each range that reads as zeros, in order."""
        self.size = file.seek(0, io.SEEK_END)
        self._head = self.read_at(0, _HEAD_BYTES)
        self.demuxer = self._animation_format() or _demuxer(self._head)
        """FFmpeg's name for the container format, or `webp` or `frames`, which FFmpeg cannot open."""

    @contextlib.contextmanager
    def opened(self, thorough: bool = False) -> Iterator[Any]:
        """Yield PyAV's container. FFmpeg's errors inside the block become `BadRecord`.

        FFmpeg normally decodes the start of each stream to learn its properties. If the header lists them, we
        skip that unless `thorough` is set.
        """
        av = require_av()
        options = {"protocol_whitelist": "none", "format_whitelist": self.demuxer}
        if self.demuxer in _DESCRIBED_BY_HEADER and not thorough:
            options |= {"probesize": "32", "codec_whitelist": "none"}
        if self.demuxer == "mov":
            # Trust the sample table, instead of parsing packets or generating timestamps.
            options["fflags"] = "+noparse+nofillin-genpts"
        # Before release 19, PyAV fails on a title that is not UTF-8 unless it is told otherwise.
        lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
        self._position = 0
        try:
            with av.open(self, "r", self.demuxer, container_options=options, **lenient) as file:
                yield file
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                # FFmpeg also reports an absurd size in a header this way. If memory is really short, this
                # raises MemoryError.
                np.empty(_FFMPEG_MAX_ALLOCATION, np.uint8)
            raise BadRecord(f"the video is damaged: {error.strerror}") from None
        finally:
            self.raise_failure()

    def raise_failure(self) -> None:
        """Raise the saved exception of a failed read, if there is one."""
        if self._failure:
            raise self._failure from self._failure.__cause__

    def require_whole(self) -> None:
        """Raise `BadRecord` if the file is shorter than its header says, or lacks its format's ending."""
        is_whole = True
        if self.demuxer == "mov":
            boxes = self.boxes(0, self.size)
            is_whole = all(end <= self.size for kind, _, end in boxes if kind in _ESSENTIAL_BOXES)
        elif self.demuxer in ("avi", "webp"):
            is_whole = _riff_end(self._head) <= self.size
        elif self.demuxer == "matroska":
            is_whole = _segment_end(self._head) <= self.size
        elif self.demuxer == "asf":
            is_whole = _asf_end(self._head) <= self.size
        elif self.demuxer == "mpegts":
            is_whole = self.size % _transport_packet_size(self._head) == 0
        elif self.demuxer in ("gif", "apng"):
            tail = self.read_at(max(self.size - _HEAD_BYTES, 0), _HEAD_BYTES)
            is_gif = self.demuxer == "gif"
            is_whole = _GIF_ENDING in tail[-_GIF_TAIL_BYTES:] if is_gif else _PNG_ENDING in tail
        if not is_whole:
            raise BadRecord(TRUNCATED)

    def blank_media(self) -> None:
        """From now on, return zeros for an MP4's media data instead of reading it.

        Iterating over the packets then costs no I/O. They still have the times and flags that FFmpeg derives
        from the sample table and the edit list, which PyAV exposes in no other way.
        """
        if self.demuxer == "mov":
            self._blanks = [(start, end) for kind, start, end in self.boxes(0, self.size) if kind == b"mdat"]

    def read(self, size: int) -> bytes:
        if self._failure or self._position >= self.size:
            return b""
        next_blank = bisect.bisect_right(self._blanks, (self._position, math.inf))
        if next_blank and self._position < (blank_end := self._blanks[next_blank - 1][1]):
            data = bytes(min(size, blank_end - self._position))
        else:
            if next_blank < len(self._blanks):
                size = min(size, self._blanks[next_blank][0] - self._position)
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
        """Yield the kind, content start and content end of each MP4 box between two offsets.

        A box starts with a 32-bit length, which includes the header, and a four-letter kind. A length of 0
        means that the box runs to the end, and 1 means that a 64-bit length follows.
        """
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
        """Return `apng` or `webp` if the file has that format and declares an animation, or else None."""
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
    if head.startswith(frame_sequence.SIGNATURE):
        return "frames"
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
    """Return the packet size of an MPEG transport stream, or 0 if the file is not one."""
    return next((size for size, offset in _SYNC_OFFSETS.items() if head[offset::size] == _SYNC), 0)


def _riff_end(head: bytes) -> int:
    """Return the file size that a RIFF header states, or 0 if the writer left it unknown."""
    length = int.from_bytes(head[4:8], "little")
    return 0 if length == 0xFFFFFFFF else 8 + length


def _asf_end(head: bytes) -> int:
    """Return the file size that an ASF header states, or 0 if it is unknown, as in a recorded broadcast."""
    properties = head.partition(_ASF_FILE_PROPERTIES)[2]
    if len(properties) < 76:
        return 0
    size, flags = struct.unpack_from("<24xQ40xI", properties)
    return 0 if flags & _ASF_BROADCAST else size


def _segment_end(head: bytes) -> int:
    """Return the end of a Matroska file's segment (its second element), or 0 if it is unknown."""
    position = 0
    for _ in range(2):
        kind, header_bytes, length = matroska_element(head[position:])
        if not kind or length is None:
            return 0
        position += header_bytes + length
    return position


def matroska_element(data: bytes) -> tuple[int, int, int | None]:
    """Parse the element header at the start of `data`. Return its ID, its length, and the content's length.

    The ID is 0 if the header is incomplete. The content's length is None if the writer left it unknown.
    """
    # The ID and the length are variable-width integers. The leading zeros of each give its width in bytes.
    id_bytes = 9 - data[0].bit_length() if data else 0
    if len(data) <= id_bytes:
        return 0, 0, None
    width = 9 - data[id_bytes].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(data[id_bytes : id_bytes + width], "big") & unknown
    return int.from_bytes(data[:id_bytes], "big"), id_bytes + width, None if length == unknown else length
