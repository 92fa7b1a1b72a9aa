"""Decodes only the part of a JPEG that a crop needs, and writes JPEGs in which that part is small.

A baseline JPEG stores rows of MCUs (squares of 8 or 16 pixels) as one stream, which can only be read from its
start. Restart markers, if the file has any, divide the stream into *intervals* that can be read on their own.
To decode a box, a kernel copies the intervals under it into a smaller JPEG, which libjpeg-turbo then decodes.
A file without restart markers is one interval, so only the rows below the box are saved.

The result must not depend on the box, even for a damaged file. Three rules ensure that:

- A file is only cut if it has a single scan, and that scan holds no marker but the expected restart markers
  and the end marker. Such a file is not truncated, and libjpeg-turbo can report no fatal error in its scan.
- If libjpeg-turbo warns of damage in the part, the caller decodes the whole file. Damage elsewhere cannot
  change the part, since it lies either later in the stream or in another interval.
- If any part of a file can be decoded, `decode_despite_damage` can decode the whole.
"""

import io
from typing import Any

import numpy as np
import simplejpeg
from llvmlite import ir
from PIL import Image

from batchserver.core.errors import BadRecord
from batchserver.formats.images import jpeg as markers
from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, subroutine, trailing_zeros, writes
from batchserver.simd.vectors import Memory, Value, vector_code

MAX_SIDE = 65_500
"""libjpeg's limit."""

_MCU_SIDE = 16  # with the 4:2:0 subsampling that `encode` uses
# Shorter intervals fit a crop more closely, but each adds about 4 bytes to the file.
_MAX_INTERVAL = 3
# libjpeg-turbo upsamples the colour of a narrower image with another filter.
_MIN_PART_WIDTH = 5
_SCAN_BYTES = 64
# libjpeg-turbo's warnings. It gives the first after the last row, if the stream continues beyond that row.
_UNREAD_DATA = "extraneous bytes before marker 0xd9"
_DAMAGED_SCAN = "Corrupt JPEG data"

Encoded = bytes | np.ndarray


def encode(pixels: np.ndarray, quality: int) -> bytes:
    """Compress uint8 `[H, W, 3]` as torchvision's `JPEG` transform does, and add restart markers.

    The markers do not change the decoded pixels. Each row of MCUs holds a whole number of intervals, so that
    `decode_box` can leave out columns as well as rows.
    """
    height, width, _ = pixels.shape
    if max(width, height) > MAX_SIDE:
        raise BadRecord(f"the image is {width} x {height}, but a JPEG's sides are at most {MAX_SIDE:,}")
    columns = -(-width // _MCU_SIDE)
    interval = next(length for length in range(_MAX_INTERVAL, 0, -1) if columns % length == 0)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, restart_marker_blocks=interval)
    return file.getvalue()


def decode_encoded(data: Encoded, left: int, top: int, width: int, height: int) -> np.ndarray:
    """Return a view of a box of what `encode` returned."""
    pixels = decode_box(data, left, top, width, height)
    if pixels is None:
        # The bytes are our own, so only an allocation can have failed.
        raise MemoryError("libjpeg-turbo could not decode the result of the `jpeg` step")
    return pixels


def decode_box(data: Encoded, left: int, top: int, width: int, height: int) -> np.ndarray | None:
    """Return a view of the box's RGB pixels, or None if the caller must decode the whole file instead."""
    part, part_left, part_top, shape = _part(data, left, top, left + width, top + height)
    if not len(part):
        return None
    pixels = np.empty(shape, np.uint8)
    try:
        simplejpeg.decode_jpeg(part, buffer=pixels)
    except ValueError as error:
        if _UNREAD_DATA not in str(error):
            return None
    left -= part_left
    top -= part_top
    return pixels[top : top + height, left : left + width]


def decode_despite_damage(data: bytes, width: int, height: int) -> np.ndarray | None:
    """Decode a whole file that `decode_box` could decode a part of. Return None for any other file."""
    part = _part(data, 0, 0, width, height)[0]
    if not len(part):
        return None
    try:
        return simplejpeg.decode_jpeg(part)
    except ValueError as error:
        # After a warning about the header, `strict=False` could also hide a fatal error.
        return simplejpeg.decode_jpeg(part, strict=False) if _DAMAGED_SCAN in str(error) else None


def _part(data: Encoded, left: int, top: int, right: int, bottom: int) -> tuple[np.ndarray, int, int, Any]:
    """Return a JPEG that covers the box, its left and top, and its shape. It is empty if there is none."""
    part = np.empty(len(data), np.uint8)
    size, left, top, width, height = _cut(np.frombuffer(data, np.uint8), left, top, right, bottom, part)
    return part[:size], left, top, (height, width, 3)


@subroutine
def _read_16_bits(data: np.ndarray, offset: int) -> int:
    return int(np.int64(data[offset]) << 8 | np.int64(data[offset + 1]))


@subroutine
def _write_16_bits(data: np.ndarray, offset: int, value: int) -> None:
    data[offset] = value >> 8
    data[offset + 1] = value & 0xFF


@subroutine
def _append(source: np.ndarray, target: np.ndarray, size: int) -> int:
    """Copy `source` to `target[size:]`, and return the new size. Numba's slice assignment is slower."""
    rest = target[size:]
    for index in range(len(source)):
        rest[index] = source[index]
    return size + len(source)


@subroutine
def _copy_header(data: np.ndarray, part: np.ndarray) -> tuple[int, int, int, int]:
    """Copy the segments that affect the pixels.

    Return their size, the offset of the frame segment among them, the length of a restart interval, and the
    offset of the scan in `data`. The size is 0 unless the file is sequential, with all channels in one scan.
    """
    size = _append(data[:2], part, 0)
    frame = interval = 0
    start = 2
    while start + 4 <= len(data) and data[start] == 0xFF:
        marker = data[start + 1]
        length = _read_16_bits(data, start + 2)
        end = start + 2 + length
        if length < 2 or end > len(data):
            break
        if marker in markers.SEQUENTIAL_FRAMES:
            if frame or length < 11 or length != 8 + 3 * data[start + 9]:
                break
            frame = size
        elif marker == markers.RESTART_INTERVAL and length == 4:
            interval = _read_16_bits(data, start + 4)
        elif marker == markers.START_OF_SCAN:
            if not frame or length < 3 or data[start + 4] != part[frame + 9]:
                break
            return _append(data[start:end], part, size), frame, interval, end
        elif markers.APP0 < marker < markers.APP14 or marker in (markers.APP15, markers.COMMENT):
            start = end  # Of the metadata, only APP0 and APP14 affect the colours.
            continue
        elif marker not in (markers.HUFFMAN_TABLES, markers.QUANTISATION_TABLES, markers.APP0, markers.APP14):
            break
        size = _append(data[start:end], part, size)
        start = end
    return 0, 0, 0, 0


@vector_code
def _flag_markers(data: Memory, offset: Value, flags: Memory) -> None:
    """Set bit `i` of `flags[0]` if a marker starts at `offset + i`. In a scan, FF 00 stands for a byte FF."""
    first = data.load([offset], _SCAN_BYTES)
    second = data.load([offset + 1], _SCAN_BYTES)
    builder = first.builder
    is_marker = builder.and_(
        builder.icmp_unsigned("==", first.code, first.like(0xFF).code),
        builder.icmp_unsigned("!=", second.code, second.like(0).code),
    )
    flags.store([0], first.derive(builder.bitcast(is_marker, ir.VectorType(ir.IntType(_SCAN_BYTES), 1))))


@subroutine
def _find_intervals(data: np.ndarray, starts: np.ndarray) -> bool:
    """Given `starts[0]`, fill in the offset after each interval's marker. False if any marker is wrong."""
    last_block = len(data) - _SCAN_BYTES - 1
    if last_block < 0:
        return False
    flags = np.empty(1, np.uint64)
    found = 0
    for offset in range(starts[0], len(data) - 1, _SCAN_BYTES):
        block = min(offset, last_block)
        _flag_markers(data, block, flags)
        bits = flags[0] >> np.uint64(offset - block)
        while bits:
            end = offset + np.int64(trailing_zeros(bits)) + 2
            bits &= bits - np.uint64(1)
            starts[found + 1] = end
            if found + 2 == len(starts):
                return data[end - 1] == markers.END_OF_IMAGE
            if data[end - 1] != markers.RESTART_0 + found % 8:
                return False
            found += 1
    return False


@kernel((reads("uint8", 1), types.int64, types.int64, types.int64, types.int64, writes("uint8", 1)))
def _cut(
    data: np.ndarray, left: int, top: int, right: int, bottom: int, part: np.ndarray
) -> tuple[int, int, int, int, int]:
    """Write a JPEG that covers the box into `part`, which is as long as `data`.

    Return its size in bytes, and its left, top, width and height. The size is 0 if the file cannot be cut.
    """
    nothing = (0, 0, 0, 0, 0)
    size, frame, interval, scan = _copy_header(data, part)
    if not size:
        return nothing
    height = _read_16_bits(part, frame + 5)
    width = _read_16_bits(part, frame + 7)
    if not (0 <= left < right <= width <= MAX_SIDE and 0 <= top < bottom <= height <= MAX_SIDE):
        return nothing
    mcu_width = mcu_height = 8
    channels = part[frame + 9]
    for channel in range(channels if channels > 1 else 0):
        sampling = int(np.int64(part[frame + 11 + 3 * channel]))
        mcu_width = max(mcu_width, 8 * (sampling >> 4))
        mcu_height = max(mcu_height, 8 * (sampling & 15))
    columns = -(-width // mcu_width)
    mcus = columns * -(-height // mcu_height)
    interval = interval or mcus
    intervals = -(-mcus // interval)
    if 2 * intervals > len(data):
        return nothing
    starts = np.empty(intervals + 1, np.int64)
    starts[0] = scan
    if not _find_intervals(data, starts):
        return nothing

    # Subsampled colour is interpolated, so a pixel also depends on its neighbours.
    if mcu_width > 8:
        left = max(0, min(left - 1, width - _MIN_PART_WIDTH))
        right = min(width, right + 1)
    if mcu_height > 8:
        top = max(0, top - 1)
        bottom = min(height, bottom + 1)
    first_row = top // mcu_height
    end_row = -(-bottom // mcu_height)
    # The part consists of `runs` runs of `count` intervals, which start `stride` intervals apart.
    if columns % interval == 0:
        interval_width = interval * mcu_width
        stride = columns // interval
        first = first_row * stride + left // interval_width
        count = -(-right // interval_width) - left // interval_width
        runs = end_row - first_row
        left -= left % interval_width
        right = min(width, left + count * interval_width)
    else:
        while first_row * columns % interval:
            first_row -= 1
        first = first_row * columns // interval
        count = stride = -(-end_row * columns // interval) - first
        runs = 1
        left = 0
        right = width
    top = first_row * mcu_height

    for run in range(runs):
        bounds = starts[first + run * stride :][: count + 1]
        shift = size - bounds[0]
        size = _append(data[bounds[0] : bounds[count]], part, size)
        for number in range(count):
            part[shift + bounds[number + 1] - 1] = markers.RESTART_0 + (run * count + number) % 8
    part[size - 1] = markers.END_OF_IMAGE
    _write_16_bits(part, frame + 5, bottom - top)
    _write_16_bits(part, frame + 7, right - left)
    return size, left, top, right - left, bottom - top
