"""Rotates and flips images as their EXIF orientation says."""

import numpy as np

from batchserver.imaging.layout import copy_image
from batchserver.simd.compiler import kernel, reads, writes
from batchserver.simd.vectors import Memory, Value, vector_code

STEPS_BY_ORIENTATION = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
"""For each orientation but 1: whether to transpose, then whether to reverse the rows, and the columns."""

_TILE = 32  # A transpose copies squares of this side, so that the rows it reads stay in the CPU's cache.


def oriented(image: np.ndarray, orientation: int) -> np.ndarray:
    """Return a C-contiguous copy of `[H, W, C]`, with an orientation other than 1 applied."""
    transposes, reverses_rows, reverses_columns = STEPS_BY_ORIENTATION[orientation]
    view = image.swapaxes(0, 1) if transposes else image
    view = view[::-1] if reverses_rows else view
    is_rgb = view.dtype == np.uint8 and view.shape[2] == 3 and view.strides[2] == 1
    if is_rgb and not transposes:
        out = np.empty(view.shape, np.uint8)
        copy_image(view, reverses_columns, out.reshape(1, len(out), -1))
        return out
    view = view[:, ::-1] if reverses_columns else view
    if not is_rgb:
        return view.copy()
    out = np.empty(view.shape, np.uint8)
    _copy_tiles(view, out)
    return out


@vector_code
def _copy_run(source: Memory, out: Memory, row: Value, left: Value, count: Value) -> None:
    with count.times() as offset:
        out.store((row, left + offset, 0), source.load((row, left + offset, 0), 3))


@kernel((reads("uint8", 3, "A"), writes("uint8", 3)))
def _copy_tiles(source: np.ndarray, out: np.ndarray) -> None:
    height, width, _ = out.shape
    for top in range(0, height, _TILE):
        for left in range(0, width, _TILE):
            for row in range(top, min(top + _TILE, height)):
                _copy_run(source, out, row, left, min(_TILE, width - left))
