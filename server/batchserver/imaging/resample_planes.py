"""The passes of `resample` for images of one channel, each as a kernel of its own.

Videos need them, because the planes of a frame have different sizes. They are in their own module so that a
server without videos does not compile them.
"""

import numpy as np

from batchserver.imaging.filters import Taps
from batchserver.imaging.resample import BLOCK, INPUT_TYPES, PLANES_TYPE, blend_columns, blend_rows, transpose
from batchserver.simd.compiler import kernel, reads, writes


def resample_plane_height(plane: np.ndarray, taps: Taps) -> np.ndarray:
    """Run the vertical pass on a single channel: uint8 `[H, W]` with contiguous rows."""
    source = _padded_to(plane, taps.width, BLOCK)
    out = np.empty((len(taps.first), source.shape[1]), np.uint8)
    _vertical(source, taps.first, taps.weights, out)
    return out[:, : plane.shape[1]]


def resample_plane_width(plane: np.ndarray, taps: Taps) -> np.ndarray:
    source = _padded_to(plane, BLOCK, max(taps.width, BLOCK))
    out = np.empty((len(source), max(len(taps.first), BLOCK)), np.uint8)
    _horizontal(source, taps.first, taps.weights, out[None])
    return out[: len(plane), : len(taps.first)]


def transpose_plane(plane: np.ndarray) -> np.ndarray:
    source = _padded_to(plane, BLOCK, BLOCK)
    out = np.empty(source.shape[::-1], np.uint8)
    _transposed(source, out)
    return out[: plane.shape[1], : len(plane)]


def _padded_to(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    if len(plane) >= height and plane.shape[1] >= width:
        return plane
    padded = np.zeros((max(len(plane), height), max(plane.shape[1], width)), np.uint8)
    padded[: len(plane), : plane.shape[1]] = plane
    return padded


@kernel((reads("uint8", 2, "A"), writes("uint8", 2)))
def _transposed(source: np.ndarray, out: np.ndarray) -> None:
    transpose(source, out)


@kernel((*INPUT_TYPES, writes("uint8", 2)))
def _vertical(source: np.ndarray, first: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    blend_rows(source, first, weights, out)


@kernel((*INPUT_TYPES, PLANES_TYPE))
def _horizontal(source: np.ndarray, first: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    blend_columns(source, first, weights, 1, False, out)
