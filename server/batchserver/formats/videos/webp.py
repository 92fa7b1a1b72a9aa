"""Reads animated WebP, which FFmpeg does not decode. We parse the frame times, and Pillow decodes frames.

A WebP is a RIFF file: a 12-byte header, and then chunks that each have a kind, a length and content padded to
an even length. The VP8X chunk comes first and has the canvas size. Each ANMF chunk is one frame.
"""

import struct
from collections.abc import Generator, Iterator
from typing import BinaryIO

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.core.records import MAX_RECORD_BYTES, TOO_LARGE
from batchserver.formats.images.pillow import open_image, using_pillow
from batchserver.formats.videos.demuxing import MAX_BOXES, TRUNCATED, VideoFile

# Browsers show a frame for 100 ms if its duration is 10 ms or less. FFmpeg does the same for GIFs.
_TOO_SHORT_MILLISECONDS = 10
_DEFAULT_MILLISECONDS = 100


def canvas_size(video: VideoFile) -> tuple[int, int]:
    header = video.read_at(24, 6)
    return int.from_bytes(header[:3], "little") + 1, int.from_bytes(header[3:], "little") + 1


def frame_milliseconds(video: VideoFile) -> Iterator[int]:
    """Yield the duration of each frame."""
    if video.size > MAX_RECORD_BYTES:
        raise BadRecord(TOO_LARGE)
    end = 8 + int.from_bytes(video.read_at(4, 4), "little")
    position = 12
    for _ in range(MAX_BOXES):
        if position + 8 > end:
            return
        header = video.read_at(position, 24).ljust(24, b"\0")
        kind, length = struct.unpack_from("<4sI", header)
        if position + 8 + length > video.size:
            raise BadRecord(TRUNCATED)
        if kind == b"ANMF":
            milliseconds = int.from_bytes(header[20:23], "little")
            yield milliseconds if milliseconds > _TOO_SHORT_MILLISECONDS else _DEFAULT_MILLISECONDS
        position += 8 + length + length % 2


def decode_frames(file: BinaryIO, numbers: list[int], max_pixels: int) -> Generator[np.ndarray, None, None]:
    """Yield uint8 `[H, W, 4]` for each of the frame `numbers`, which must increase."""
    with using_pillow(max_pixels):
        image = open_image(file)
    for number in numbers:
        with using_pillow(max_pixels):
            image.seek(number)
            pixels = np.asarray(image.convert("RGBA"))
        yield pixels
