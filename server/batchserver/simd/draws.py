"""The draws of `core.draws.Draws` for kernels, which take them for a whole batch in one call.

`streams` is a result of `core.draws.streams`. Each draw advances the stream in row `index`.
"""

import numpy as np

from batchserver.core.draws import GOLDEN, mix
from batchserver.simd.compiler import kernel, reads, subroutine, writes

STREAMS = writes("uint64", 2)
_mix = subroutine(mix)


@subroutine
def _bits(streams: np.ndarray, index: int) -> np.uint64:
    streams[index, 0] += np.uint64(GOLDEN)
    return _mix(_mix(streams[index, 0]) ^ streams[index, 1])


@subroutine
def uniform(streams: np.ndarray, index: int) -> float:
    return (_bits(streams, index) >> np.uint64(11)) / (1 << 53)


@subroutine
def below(streams: np.ndarray, index: int, bound: int) -> np.int64:
    """`bound` must be less than 2**32. The 128-bit fraction is multiplied by it 32 bits at a time."""
    high = _bits(streams, index)
    low = _bits(streams, index)
    shift = np.uint64(32)
    mask = np.uint64(0xFFFFFFFF)
    carry = np.uint64(0)
    for digit in (low & mask, low >> shift, high & mask, high >> shift):
        carry = (digit * np.uint64(bound) + carry) >> shift
    return np.int64(carry)


@kernel((STREAMS,))
def uniforms(streams: np.ndarray) -> np.ndarray:
    """Draw a float in [0, 1) from each stream."""
    values = np.empty(len(streams))
    for index in range(len(streams)):
        values[index] = uniform(streams, index)
    return values


@kernel((STREAMS, reads("int64", 1)))
def integers_below(streams: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Draw from each stream an integer that is less than its bound."""
    values = np.empty(len(streams), np.int64)
    for index in range(len(streams)):
        values[index] = below(streams, index, bounds[index])
    return values
