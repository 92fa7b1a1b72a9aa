"""Reads the crop that a container tells players to apply: MP4's clean aperture, or Matroska's PixelCrop.

FFmpeg has applied these crops since release 7.1, but PyAV exposes them only since release 19. We parse them
here so that every server builds the same index. As in FFmpeg, a crop that does not fit the frame is ignored.

Both containers are trees, of *boxes* in MP4 and of *elements* in Matroska. The crops are at these paths:

    moov / trak / mdia / minf / stbl / stsd / (first sample entry) / clap
    Segment / Tracks / TrackEntry / Video / PixelCropLeft, PixelCropTop, ...
"""

import itertools
import math
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from batchserver.formats.videos.demuxing import MAX_BOXES, VideoFile, matroska_element

Margins = tuple[int, int, int, int]
"""The pixels to remove at the left, top, right and bottom."""
_ByteRange = tuple[int, int]

_NO_MARGINS = (0, 0, 0, 0)
_SAMPLE_ENTRY_BYTES = 78  # A video sample entry has this many bytes of fields before its child boxes.

# Matroska's element IDs.
_SEGMENT = 0x18538067
_CLUSTER = 0x1F43B675
_TRACKS = 0x1654AE6B
_TRACK_ENTRY = 0xAE
_VIDEO = 0xE0
_PIXEL_SIZE = (0xB0, 0xBA)
_PIXEL_CROP = (0x54CC, 0x54BB, 0x54DD, 0x54AA)


def container_crop(video: VideoFile, container: Any, stream: Any, frame: Any) -> list[int] | None:
    """Return the left, top, width and height of the visible part of `frame`, or None if it is all visible."""
    width, height = frame.width, frame.height
    margins = _NO_MARGINS
    if video.demuxer == "mov":
        margins = _clean_aperture(video, stream.id, width, height)
    elif video.demuxer == "matroska":
        track_index = [each.index for each in container.streams.video].index(stream.index)
        margins = _pixel_crop(video, track_index, width, height)
    left, top, right, bottom = margins
    # As in FFmpeg, each number is rounded down to whole chroma samples.
    across = 4 // frame.format.chroma_width(4)
    down = 4 // frame.format.chroma_height(4)
    crop = [left, top, width - left - right, height - top - bottom]
    crop = [number - number % unit for number, unit in zip(crop, (across, down) * 2, strict=True)]
    return crop if any(margins) and min(margins) >= 0 and min(crop[2:]) > 0 else None


def _clean_aperture(video: VideoFile, track_id: int, width: int, height: int) -> Margins:
    for track in _boxes_at(video, (0, video.size), b"moov", b"trak"):
        if _track_id(video, track) != track_id:
            continue
        for start, end in _boxes_at(video, track, b"mdia", b"minf", b"stbl", b"stsd"):
            for _, entry, entry_end in itertools.islice(video.boxes(start + 8, end), 1):
                for at, _ in _boxes_at(video, (entry + _SAMPLE_ENTRY_BYTES, entry_end), b"clap"):
                    return _aperture_margins(video.read_at(at, 32), width, height)
    return _NO_MARGINS


def _boxes_at(video: VideoFile, span: _ByteRange, wanted: bytes, *inner: bytes) -> Iterator[_ByteRange]:
    """Yield the content of the first box at this path.

    For `trak`, every box is searched, not only the first.
    """
    for kind, start, end in video.boxes(*span):
        if kind == wanted:
            content = (start, min(end, span[1]))
            yield from _boxes_at(video, content, *inner) if inner else [content]
            if kind != b"trak":
                return


def _track_id(video: VideoFile, track: _ByteRange) -> int | None:
    for start, _ in _boxes_at(video, track, b"tkhd"):
        header = video.read_at(start, 24)
        at = 20 if header[:1] == b"\1" else 12  # Version 1 has longer times.
        return int.from_bytes(header[at : at + 4], "big", signed=True)
    return None


def _aperture_margins(box: bytes, width: int, height: int) -> Margins:
    """Parse a `clap` box: four fractions, for the aperture's size and its offset from the frame's centre."""
    numbers = struct.unpack(">8i", box.ljust(32, b"\0"))
    if min(numbers[1::2]) <= 0:
        return _NO_MARGINS
    shown_width, shown_height, across, down = map(Fraction, numbers[::2], numbers[1::2])
    left = (width - shown_width) / 2 + across
    top = (height - shown_height) / 2 + down
    right = width - math.floor(left + shown_width)
    bottom = height - math.floor(top + shown_height)
    return math.trunc(left), math.trunc(top), right, bottom


def _pixel_crop(video: VideoFile, track_index: int, width: int, height: int) -> Margins:
    """Return the margins of one video track. `track_index` counts only the video tracks."""
    tracks = _elements_at(video, (0, video.size), _SEGMENT, _TRACKS, _TRACK_ENTRY, _VIDEO)
    for settings in itertools.islice(tracks, track_index, track_index + 1):
        numbers = {
            kind: int.from_bytes(video.read_at(start, min(end - start, 8)), "big")
            for kind, start, end in _elements(video, settings)
            if kind in (*_PIXEL_SIZE, *_PIXEL_CROP)
        }
        left, top, right, bottom = (numbers.get(kind, 0) for kind in _PIXEL_CROP)
        stated_width, stated_height = (numbers.get(kind, 0) for kind in _PIXEL_SIZE)
        # Some writers repeat a crop that the codec already applies, such as from 1088 rows to 1080. Skip it.
        if (stated_width - left - right, stated_height - top - bottom) != (width, height):
            return left, top, right, bottom
    return _NO_MARGINS


def _elements_at(video: VideoFile, span: _ByteRange, wanted: int, *inner: int) -> Iterator[_ByteRange]:
    """Yield the content of each element at this path."""
    for kind, start, end in _elements(video, span):
        if kind == wanted:
            yield from _elements_at(video, (start, end), *inner) if inner else [(start, end)]


def _elements(video: VideoFile, span: _ByteRange) -> Iterator[tuple[int, int, int]]:
    """Yield each element's ID and the start and end of its content. Stop at the first cluster of frames."""
    position, end = span
    for _ in range(MAX_BOXES):
        if position >= end:
            return
        kind, header_bytes, length = matroska_element(video.read_at(position, 16))
        if kind in (0, _CLUSTER):
            return
        start = position + header_bytes
        position = end if length is None else min(start + length, end)
        yield kind, start, max(start, position)
