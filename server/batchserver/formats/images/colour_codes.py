"""Makes an ICC profile for an image that states its colours by the code numbers of ITU-T H.273.

Android phones describe Display P3 in this way. Only the wide gamuts with an ordinary transfer curve need a
profile. As in browsers, the curves of video standards are taken to be that of sRGB. HDR is not converted.
"""

import struct
from functools import lru_cache

import numpy as np

# The chromaticities of red, green and blue. Both gamuts have the white of D65.
_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_ORDINARY_CURVES = (1, 2, 6, 13, 14, 15)
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
_D65 = np.array([0.95046, 1, 1.08906])
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_HEADER_BYTES = 128


@lru_cache(16)
def profile_of_codes(primaries: int, transfer: int) -> bytes | None:
    if primaries not in _PRIMARIES or transfer not in _ORDINARY_CURVES:
        return None
    to_xyz = np.array([(x, y, 1 - x - y) for x, y in _PRIMARIES[primaries]]).T
    to_xyz *= np.linalg.solve(to_xyz, _D65)
    # A profile gives its colours under the white of D50.
    gains = (_BRADFORD @ _D50) / (_BRADFORD @ _D65)
    to_xyz = np.linalg.solve(_BRADFORD, gains[:, None] * (_BRADFORD @ to_xyz))

    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed_point(*_D50)}
    for channel, colour in zip((b"r", b"g", b"b"), to_xyz.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _fixed_point(*colour)
        tags[channel + b"TRC"] = b"para\0\0\0\0\0\3\0\0" + _fixed_point(*_SRGB_CURVE)
    table = struct.pack(">I", len(tags))
    offset = _HEADER_BYTES + 4 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4x4s12s12x4s28x", offset, b"\4\x30\0\0", b"mntrRGB XYZ ", b"acsp")
    return (header + _fixed_point(*_D50)).ljust(_HEADER_BYTES, b"\0") + table + b"".join(tags.values())


def _fixed_point(*values: float) -> bytes:
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))
