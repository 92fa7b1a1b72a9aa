"""Image files and colour profiles that Pillow cannot write."""

import itertools
import struct
import zlib

import numpy as np
from PIL import Image, ImageCms

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_GREEN = SRGB.replace(b"rXYZ", b"####").replace(b"gXYZ", b"rXYZ").replace(b"####", b"gXYZ")
"""sRGB with two primaries exchanged."""


def _display_p3():
    profile = bytearray(SRGB)
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag, 128) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


DISPLAY_P3 = _display_p3()


def _fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _profile(device, space, connection, tag, content):
    d50 = _fixed(0.9642, 1, 0.8249)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", 144 + len(content), 0x02100000, device, space, connection, b"acsp"
    )
    return (header + d50).ljust(128, b"\0") + struct.pack(">I4sII", 1, tag, 144, len(content)) + content


def _inks_to_lab():
    """Every ink darkens, and none tints."""
    ramp = bytes(range(256))
    corners = b"".join(
        bytes([255 - 60 * sum(inks), 128, 128]) for inks in itertools.product((0, 1), repeat=4)
    )
    return b"mft1\0\0\0\0\4\3\2\0" + _fixed(*np.eye(3).flat) + ramp * 4 + corners + ramp * 3


LINEAR_GREY = _profile(b"mntr", b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
GREY_INKS = _profile(b"prtr", b"CMYK", b"Lab ", b"A2B0", _inks_to_lab())


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F] = "a camera"
    tags[0x0112] = orientation
    return tags.tobytes()


def xmp(orientation):
    return f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()


def png_chunk(kind, content):
    return struct.pack(">I4s", len(content), kind) + content + struct.pack(">I", zlib.crc32(kind + content))


def png_with(data, before_pixels=b"", after_pixels=b""):
    return data[:33] + before_pixels + data[33:-12] + after_pixels + data[-12:]


def png_16_bit_rgb(values):
    height, width, _ = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")


def grey_tiff(values, bits, white_is_zero=False):
    """Uncompressed, with 12 or 16 bits. The width must be even."""
    height, width = values.shape
    if bits == 12:
        strip = bytes.fromhex("".join(f"{value:03x}" for value in values.flat))
    else:
        strip = values.astype("<u2").tobytes()
    tags = {
        256: width,
        257: height,
        258: bits,
        262: int(not white_is_zero),
        273: 8,
        278: height,
        279: len(strip),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + directory
