"""Converts a batch's 8-bit pixels to normalised floats on the CPU, without torch."""

import numpy as np

from batchproto.dtypes import narrow
from batchproto.values import Pixels, blocks_of

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
"""The element types to which pixels can be widened, and their sizes."""


def widen_into(buffer: np.ndarray, pixels: Pixels, dtype: str) -> None:
    """Fill a flat uint8 buffer with the floats. The pixels may be stored in the last bytes of that buffer."""
    shape = pixels.data.shape
    if dtype == "float32":
        # This goes from front to back, so it overwrites only pixels that it has already read.
        pixels.widen(buffer.view(np.float32).reshape(shape))
        return

    # A byte has 256 values, so each channel's 16-bit floats are looked up in a table.
    data = pixels.data.copy() if np.may_share_memory(pixels.data, buffer) else pixels.data
    channels = max(len(pixels.mean), len(pixels.std))
    ramps = np.tile(np.arange(256, dtype=np.uint8), (1, channels, 1))
    tables = narrow(Pixels(ramps, pixels.mean, pixels.std).widen()[0], dtype).view(np.int16)
    bits = buffer.view(np.int16).reshape(shape)
    for channel, table in enumerate(tables):
        where = [slice(None)] * len(shape)
        if channels > 1:
            where[pixels.channel_axis] = slice(channel, channel + 1)
        levels = data[tuple(where)]
        target = bits[tuple(where)]
        # `take` converts its indices to 8 bytes each. Small blocks keep them in the CPU's cache.
        for block in blocks_of(levels.shape):
            np.take(table, levels[block], out=target[block], mode="wrap")
