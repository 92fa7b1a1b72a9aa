"""The header of a plain JPEG, read in a fraction of the time that Pillow or libjpeg-turbo take to open it.

This runs for nearly every sample. It answers only where there can be no dispute: an upright file of 8-bit
grey or colour, with the usual subsampling and well-formed segments. All others are left to the libraries.
"""

import re
import struct
from typing import Literal

START_OF_IMAGE = b"\xff\xd8"

_PLAIN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_HUFFMAN_TABLES = 0xC4
_START_OF_SCAN = 0xDA
_QUANTISATION_TABLES = 0xDB
_RESTART_INTERVAL = 0xDD
_APP0 = 0xE0
_APP1 = 0xE1
_APP2 = 0xE2

_FRAME = struct.Struct(">BHH")  # bits, height and width; then a count of channels, and 3 bytes for each
_MODES_BY_SAMPLING = {b"\x11": "L", b"\x11\x11\x11": "RGB", b"\x21\x11\x11": "RGB", b"\x22\x11\x11": "RGB"}

_EXIF_MARK = b"Exif\0\0"
_XMP_MARK = b"http://ns.adobe.com/xap/1.0/\0"
_PROFILE_MARK = b"ICC_PROFILE\0"
_XMP_TURN = re.compile(rb'tiff:Orientation(="|>)[2-8]')
_EXIF_ENTRY_BYTES = 12
# By byte order: the EXIF entry that says "upright". Its first two bytes are the orientation's tag.
_UPRIGHT_ENTRIES: dict[bytes, tuple[Literal["little", "big"], bytes]] = {
    b"II": ("little", b"\x12\x01\x03\0\x01\0\0\0\x01\0"),
    b"MM": ("big", b"\x01\x12\0\x03\0\0\0\x01\0\x01"),
}


def skim_plain_jpeg(data: bytes) -> tuple[int, int, str, bytes | None] | None:
    """Width, height, Pillow's mode and the colour profile. None if the file is not plain."""
    frame = None
    profile = None
    end = len(START_OF_IMAGE)
    try:
        # A segment is 0xFF, a marker, and a length that counts its own two bytes.
        while (marker := data[end + 1]) != _START_OF_SCAN:
            if data[end] != 0xFF or marker == 0xFF:
                return None
            start = end + 4
            end += 2 + (data[end + 2] << 8) + data[end + 3]
            if marker in (_HUFFMAN_TABLES, _QUANTISATION_TABLES, _RESTART_INTERVAL):
                continue
            if marker in _PLAIN_FRAMES and frame is None:
                frame = data[start:end]
            elif marker < _APP0 or (marker == _APP1 and _may_turn(data, start, end)):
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


def _may_turn(data: bytes, start: int, end: int) -> bool:
    """Whether an APP1 segment might ask for a turn. It errs only towards yes."""
    if data.startswith(_XMP_MARK, start):
        return _XMP_TURN.search(data, start, end) is not None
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
        return True  # they may go on in the next segment
    return upright_entry[:2] in data[directory + 2 : entries_end].replace(upright_entry, b"")
