"""Animated WebP, which FFmpeg does not decode. Its times come from its chunks, and its frames from Pillow."""

import struct
from collections.abc import Generator, Iterator
from typing import BinaryIO

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.core.records import MAX_RECORD_BYTES, TOO_LARGE
from batchserver.formats.images.pillow import open_image, using_pillow
from batchserver.formats.videos.demuxing import MAX_BOXES, TRUNCATED, VideoFile

# Browsers show a frame of at most 10 ms for 100 ms, as FFmpeg does in a GIF.
_TOO_BRIEF_MILLISECONDS = 10
_USUAL_MILLISECONDS = 100


def canvas_size(video: VideoFile) -> tuple[int, int]:
    header = video.read_at(24, 6)
    return int.from_bytes(header[:3], "little") + 1, int.from_bytes(header[3:], "little") + 1


def frame_milliseconds(video: VideoFile) -> Iterator[int]:
    """How long each frame is shown."""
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
            yield milliseconds if milliseconds > _TOO_BRIEF_MILLISECONDS else _USUAL_MILLISECONDS
        position += 8 + length + length % 2


def decode_frames(file: BinaryIO, numbers: list[int], max_pixels: int) -> Generator[np.ndarray, None, None]:
    """uint8 `[H, W, 4]` for each of these frames, whose numbers rise."""
    with using_pillow(max_pixels):
        image = open_image(file)
    for number in numbers:
        with using_pillow(max_pixels):
            image.seek(number)
            pixels = np.asarray(image.convert("RGBA"))
        yield pixels
