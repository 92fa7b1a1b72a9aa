"""Converts `Pixels` to float32 in one pass, by looking each byte up in its channel's table."""

import dataclasses
import math

import numpy as np

from batchproto.values import Pixels
from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, writes


def widen(pixels: Pixels, out: np.ndarray) -> None:
    """Write the values of `pixels.widen()` into a flat float32 array."""
    channels = max(len(pixels.mean), len(pixels.std))
    levels = np.tile(np.arange(256, dtype=np.uint8), (channels, 1))
    tables = dataclasses.replace(pixels, data=levels, channel_axis=0).widen()
    shape = pixels.data.shape
    if channels not in (1, shape[pixels.channel_axis]):
        raise ValueError(f"Pixels of shape {list(shape)} cannot have a mean or std of {channels} channels")
    run = out.size if channels == 1 else math.prod(shape[pixels.channel_axis :][1:])
    _look_up(pixels.data.reshape(out.size), tables, run, out)


@kernel((reads("uint8", 1), reads("float32", 2), types.int64, writes("float32", 1)))
def _look_up(data: np.ndarray, tables: np.ndarray, run: int, out: np.ndarray) -> None:
    """The channels take turns, each for `run` bytes."""
    channels = len(tables)
    if run == 1 and channels == 3:
        for pixel in range(len(data) // 3):
            for channel in range(3):
                at = np.uint64(3 * pixel + channel)
                out[at] = tables[channel, data[at]]
        return
    for number in range(len(data) // run):
        table = tables[number % channels]
        source = data[number * run :]
        target = out[number * run :]
        for index in range(run):
            target[index] = table[source[index]]
