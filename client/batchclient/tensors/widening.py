"""Converts a batch's 8-bit pixels to normalised floats on the CPU, without torch."""

import functools
import math

import numpy as np

from batchproto.dtypes import narrow
from batchproto.values import Pixels, blocks_of

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
"""The element types to which pixels can be widened, and their sizes."""
_MIN_RUN_BYTES = 4096
# `take` converts its indices to 8 bytes each. Small blocks keep them in the CPU's cache.
_BLOCK_PAIRS = 1 << 15


def widen_into(buffer: np.ndarray, pixels: Pixels, dtype: str) -> None:
    """Fill a flat uint8 buffer with the floats. The pixels may be stored in the last bytes of that buffer.

    Each method copies the pixels, or goes from front to back and so overwrites only those that it has read.
    """
    shape = pixels.data.shape
    channels = max(len(pixels.mean), len(pixels.std))
    run = pixels.data.size if channels == 1 else math.prod(shape[pixels.channel_axis :][1:])
    has_runs = (
        run >= _MIN_RUN_BYTES and run % 2 == 0 and (channels == 1 or channels == shape[pixels.channel_axis])
    )
    # With these deviations `widen` needs only one division, and is faster than a table.
    is_cheap = dtype == "float32" and set(pixels.std) in ({0.5}, {1.0})
    if has_runs and not is_cheap:
        _look_up_pairs(buffer, pixels.data.reshape(-1, run), _pair_tables(pixels.mean, pixels.std, dtype))
    elif dtype == "float32":
        pixels.widen(buffer.view(np.float32).reshape(shape))
    else:
        _look_up_bytes(buffer, pixels, _tables(pixels.mean, pixels.std, dtype))


def _tables(mean: tuple[float, ...], std: tuple[float, ...], dtype: str) -> np.ndarray:
    """Return the bits of each channel's float for each of a byte's 256 values."""
    ramps = np.tile(np.arange(256, dtype=np.uint8), (1, max(len(mean), len(std)), 1))
    floats = Pixels(ramps, mean, std).widen()[0]
    return floats.view(np.int32) if dtype == "float32" else narrow(floats, dtype).view(np.int16)


@functools.lru_cache(maxsize=4)
def _pair_tables(mean: tuple[float, ...], std: tuple[float, ...], dtype: str) -> np.ndarray:
    """Return the same for two adjacent bytes, which halves the number of look-ups."""
    pairs = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    return _tables(mean, std, dtype).take(pairs, axis=1).view(f"i{2 * FLOAT_BYTES[dtype]}")


def _look_up_pairs(buffer: np.ndarray, runs: np.ndarray, tables: np.ndarray) -> None:
    """Each row of `runs` belongs to one channel, and the channels take turns."""
    targets = buffer.view(tables.dtype).reshape(len(runs), -1)
    for number, (pairs, target) in enumerate(zip(runs.view(np.uint16), targets, strict=True)):
        table = tables[number % len(tables)]
        for start in range(0, len(pairs), _BLOCK_PAIRS):
            block = slice(start, start + _BLOCK_PAIRS)
            table.take(pairs[block], out=target[block], mode="wrap")


def _look_up_bytes(buffer: np.ndarray, pixels: Pixels, tables: np.ndarray) -> None:
    data = pixels.data.copy() if np.may_share_memory(pixels.data, buffer) else pixels.data
    bits = buffer.view(tables.dtype).reshape(data.shape)
    for channel, table in enumerate(tables):
        where = [slice(None)] * data.ndim
        if len(tables) > 1:
            where[pixels.channel_axis] = slice(channel, channel + 1)
        levels = data[tuple(where)]
        target = bits[tuple(where)]
        for block in blocks_of(levels.shape):
            np.take(table, levels[block], out=target[block], mode="wrap")
