"""Reads the header of a plain JPEG, in a fraction of the time that Pillow or libjpeg-turbo take to open it.

A JPEG is a start marker and a series of segments, followed by the compressed pixels. The frame segment has
the size and the subsampling, APP1 segments have EXIF or XMP, and APP2 segments have the ICC profile.

This code runs for nearly every sample. It handles only *plain* files, on which all libraries agree: upright,
8-bit greyscale or colour, with a common subsampling and well-formed segments. For any other file it returns
None, and the caller asks the libraries.
"""

import re
import struct
from typing import Literal

START_OF_IMAGE = b"\xff\xd8"

# The second bytes of markers.
SEQUENTIAL_FRAMES = (0xC0, 0xC1)  # baseline and extended
_PLAIN_FRAMES = (*SEQUENTIAL_FRAMES, 0xC2)  # and progressive
HUFFMAN_TABLES = 0xC4
RESTART_0 = 0xD0  # There are 8 restart markers, which a scan uses in turn.
END_OF_IMAGE = 0xD9
START_OF_SCAN = 0xDA
QUANTISATION_TABLES = 0xDB
RESTART_INTERVAL = 0xDD
APP0 = 0xE0
_APP1 = 0xE1
_APP2 = 0xE2
APP14 = 0xEE
APP15 = 0xEF
COMMENT = 0xFE

# A frame segment starts with the bit depth, height and width. The number of channels follows, and then 3
# bytes for each channel, of which the second is its subsampling.
_FRAME = struct.Struct(">BHH")
_MODES_BY_SAMPLING = {b"\x11": "L", b"\x11\x11\x11": "RGB", b"\x21\x11\x11": "RGB", b"\x22\x11\x11": "RGB"}

_EXIF_MARK = b"Exif\0\0"
_XMP_MARK = b"http://ns.adobe.com/xap/1.0/\0"
_PROFILE_MARK = b"ICC_PROFILE\0"
_XMP_NOT_UPRIGHT = re.compile(rb'tiff:Orientation(="|>)[2-8]')
_EXIF_ENTRY_BYTES = 12
# For each byte order, the EXIF entry for the upright orientation. Its first two bytes are the tag.
_UPRIGHT_ENTRIES: dict[bytes, tuple[Literal["little", "big"], bytes]] = {
    b"II": ("little", b"\x12\x01\x03\0\x01\0\0\0\x01\0"),
    b"MM": ("big", b"\x01\x12\0\x03\0\0\0\x01\0\x01"),
}


def skim_plain_jpeg(data: bytes) -> tuple[int, int, str, bytes | None] | None:
    """Return the width, height, Pillow's mode and the ICC profile, or None if the file is not plain."""
    frame = None
    profile = None
    end = len(START_OF_IMAGE)
    try:
        # A segment is 0xFF, a marker, and a length that counts its own two bytes.
        while (marker := data[end + 1]) != START_OF_SCAN:
            if data[end] != 0xFF or marker == 0xFF:
                return None
            start = end + 4
            end += 2 + (data[end + 2] << 8) + data[end + 3]
            if marker in (HUFFMAN_TABLES, QUANTISATION_TABLES, RESTART_INTERVAL):
                continue
            if marker in _PLAIN_FRAMES and frame is None:
                frame = data[start:end]
            elif marker < APP0 or (marker == _APP1 and _may_have_orientation(data, start, end)):
                return None
            elif marker == _APP2 and data.startswith(_PROFILE_MARK, start):
                start += len(_PROFILE_MARK)
                pieces = data[start + 1]
                # Pillow joins the pieces of a long profile, and ignores one that follows the frame.
                if pieces != 1 or profile is not None or frame is not None:
                    return None
                profile = data[start + 2 : end]
    except IndexError:
        return None
    if frame is None:
        return None
    sampling = frame[7::3]
    mode = _MODES_BY_SAMPLING.get(sampling)
    if mode is None or frame[5] != len(sampling):
        return None
    bits, height, width = _FRAME.unpack_from(frame)
    if bits != 8 or not height or not width:
        return None
    return width, height, mode, profile or None


def _may_have_orientation(data: bytes, start: int, end: int) -> bool:
    """Return False only if this APP1 segment certainly leaves the image upright."""
    if data.startswith(_XMP_MARK, start):
        return _XMP_NOT_UPRIGHT.search(data, start, end) is not None
    if not data.startswith(_EXIF_MARK, start):
        return False
    start += len(_EXIF_MARK)
    known = _UPRIGHT_ENTRIES.get(data[start : start + 2])
    if known is None:
        return True
    order, upright_entry = known
    directory = start + int.from_bytes(data[start + 4 : start + 8], order)
    count = int.from_bytes(data[directory : directory + 2], order)
    entries_end = directory + 2 + _EXIF_ENTRY_BYTES * count
    if entries_end > end:
        return True  # The entries may continue in the next segment.
    return upright_entry[:2] in data[directory + 2 : entries_end].replace(upright_entry, b"")
