"""Decodes a plain PNG, over twice as fast as Pillow.

The pixels of a PNG are one zlib stream, which libdeflate inflates. Each row of the result begins with the
number of a *filter*, which says how its bytes were predicted from the pixels to the left and above. A kernel
adds those predictions back.

Nothing here makes a record bad. A file with any flaw gives None, and Pillow then decides.
"""

from typing import Any

import deflate
import numpy as np
from PIL import Image

from batchserver.formats.images.png import PlainPng, compressed_pixels
from batchserver.simd.compiler import kernel, reads, subroutine, writes

_NONE, _LEFT, _ABOVE, _AVERAGE, _PAETH = range(5)
_MAX_BYTES = (1 << 31) - 1  # The bindings of libdeflate take the size as a C int.


def stored_pixels(png: PlainPng) -> np.ndarray | None:
    """Return uint8 `[height, width, bytes of a pixel]`. Pixels of under 8 bits stay packed in bytes."""
    row_bytes = -(-png.width * png.bits_per_pixel // 8)
    size = png.height * (1 + row_bytes)
    stream = compressed_pixels(png)
    if stream is None or size > _MAX_BYTES:
        return None
    try:
        filtered = np.frombuffer(deflate.zlib_decompress(stream, size), np.uint8)
    except deflate.DeflateError:
        return None
    if len(filtered) != size:
        return None
    step = max(1, png.bits_per_pixel // 8)
    # The filters take the row above the first as zeros.
    pixels = np.empty((1 + png.height, row_bytes // step, step), np.uint8)
    return pixels[1:] if _unfilter(filtered.reshape(png.height, -1), pixels) else None


def pillow_image(png: PlainPng, pixels: np.ndarray) -> Image.Image:
    """Wrap the result of `stored_pixels` in the image that Pillow would have loaded."""
    # `frombuffer` saves a copy, but may give the image its raw mode as its mode.
    wrap: Any = Image.frombuffer if png.raw_mode == png.mode else Image.frombytes
    image: Image.Image = wrap(png.mode, (png.width, png.height), pixels, "raw", png.raw_mode, 0, 1)
    if png.palette:
        image.putpalette(png.palette)
    return image


@subroutine
def _paeth(left: int, above: int, corner: int) -> int:
    """Return the one that is nearest to `left + above - corner`. Ties go to the earlier argument."""
    low, high = min(left, above), max(left, above)
    threshold = 3 * corner - left - above
    nearest = low if high <= threshold else corner
    return high if threshold <= low else nearest


@kernel((reads("uint8", 2), writes("uint8", 3)))
def _unfilter(filtered: np.ndarray, out: np.ndarray) -> bool:
    """Fill `out` with a row of zeros and then the image. Return whether all the filters are valid."""
    rows = out.reshape(len(out), -1)
    rows[0] = 0
    # Unsigned indices avoid the test for a negative one.
    step, length = np.uint64(out.shape[2]), np.uint64(rows.shape[1])
    for number in range(len(filtered)):
        kind, errors = filtered[number, 0], filtered[number, 1:]
        above, row = rows[number], rows[number + 1]
        if kind == _NONE:
            for at in range(length):
                row[at] = errors[at]
        elif kind == _ABOVE:
            for at in range(length):
                row[at] = errors[at] + above[at]
        elif kind == _LEFT:
            for at in range(step):
                row[at] = errors[at]
            for at in range(step, length):
                row[at] = errors[at] + row[at - step]
        elif kind == _AVERAGE:
            for at in range(step):
                row[at] = errors[at] + (above[at] >> 1)
            for at in range(step, length):
                row[at] = errors[at] + ((row[at - step] + above[at]) >> 1)
        elif kind == _PAETH:
            for at in range(step):
                row[at] = errors[at] + above[at]
            for at in range(step, length):
                left, corner = np.int64(row[at - step]), np.int64(above[at - step])
                row[at] = errors[at] + _paeth(left, np.int64(above[at]), corner)
        else:
            return False
    return True
