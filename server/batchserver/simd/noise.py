"""Generates standard normal noise from keyed draws, with 16 parallel SFC64 generators and Box-Muller.

The logarithm, sine and cosine are computed as series in plain float32 operations, so every CPU produces the
same bytes. Those bytes end up in users' batches, so the order of the operations, which determines their
rounding, must not change.
"""

import math
from collections.abc import Sequence

import numpy as np

from batchserver.core.draws import Draws
from batchserver.simd.compiler import aligned, kernel, writes
from batchserver.simd.vectors import FLOAT32, INT32, Memory, Value, vector_code

_GENERATORS = 16
_BLOCK = 2 * _GENERATORS  # Each 64-bit draw yields two values.
_BLOCKS_IN_CACHE = 64
_WARM_UP = 18  # This many draws are discarded, so that similar seeds diverge.
# SFC64's state words a, b, c and counter, for each generator. The keyed draws fill a and b, and c makes the
# generators differ from each other.
_FIRST_STATE = np.ones((4, _GENERATORS), np.uint64)
_FIRST_STATE[2] = range(_GENERATORS)

# Taylor series, in powers of the argument's square.
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(7)]
_ATANH = [1 / (2 * n + 1) for n in range(5)]
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


def standard_normal(draws: Draws, shape: int | Sequence[int]) -> np.ndarray:
    """Return float32 noise, with values up to 7.4 standard deviations from zero.

    With equal draws, the values for a smaller shape are a prefix of those for a larger one.
    """
    count = math.prod(shape) if isinstance(shape, Sequence) else shape
    state = _FIRST_STATE.copy()
    state[0] = draws.bits()
    state[1] = draws.bits()
    blocks = -(-count // _BLOCK)
    out = aligned((blocks, 2, _GENERATORS), np.float32)
    _fill(state, out)
    return out.reshape(-1)[:count].reshape(shape)


def _next_bits(state: Memory) -> Value:
    """Advance the SFC64 generators by one step, and return 64 bits from each."""
    a, b, c, counter = (state.load((word, 0), _GENERATORS) for word in range(4))
    bits = a + b + counter
    rotated = (c << 24) | (c >> 40)
    state.store((0, 0), b ^ (b >> 11))
    state.store((1, 0), c + (c << 3))
    state.store((2, 0), rotated + bits)
    state.store((3, 0), counter + 1)
    return bits


def _log(x: Value) -> Value:
    """With `x = m * 2**e` and `m` within a factor sqrt(2) of 1, `log(m) = 2 * atanh((m - 1) / (m + 1))`."""
    bits = x.view(INT32)
    exponent = (bits - _SQRT_HALF_BITS).signed_shift(23)
    mantissa = (bits - (exponent << 23)).view(FLOAT32)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    return z * (z * z).polynomial([2 * term for term in _ATANH]) + exponent.to_float() * math.log(2)


@vector_code
def _skip(state: Memory) -> None:
    _next_bits(state)


@vector_code
def _draw(state: Memory, out: Memory, block: Value) -> None:
    """Split each 64 bits into a 39-bit uniform value for the radius, and 25 bits for the direction."""
    halves = _next_bits(state).view(INT32)
    low = halves.shuffle(range(0, _BLOCK, 2))
    high = halves.shuffle(range(1, _BLOCK, 2))
    uniform = (high >> 1).to_float() * 2.0**-31 + ((low & 255).to_float() + 0.5) * 2.0**-39
    direction = (low & -256) | (high & 1)
    out.store((block, 0, 0), uniform)
    out.store((block, 1, 0), direction.view(FLOAT32))


@vector_code
def _to_radius(out: Memory, block: Value) -> None:
    uniform = out.load((block, 0, 0), _GENERATORS)
    out.store((block, 0, 0), (_log(uniform) * -2.0).sqrt())


@vector_code
def _to_normal(out: Memory, block: Value) -> None:
    """Combine radius and direction. 24 bits select an angle on the right half circle, and one mirrors it."""
    radius = out.load((block, 0, 0), _GENERATORS)
    direction = out.load((block, 1, 0), _GENERATORS).view(INT32)
    angle = (direction.signed_shift(8).to_float() + 0.5) * (math.pi / 2**24)
    square = angle * angle
    sign_bit = direction << 31
    cosine = (square.polynomial(_COSINE).view(INT32) ^ sign_bit).view(FLOAT32)
    out.store((block, 0, 0), radius * cosine)
    out.store((block, 1, 0), radius * angle * square.polynomial(_SINE))


@kernel((writes("uint64", 2), writes("float32", 3)))
def _fill(state: np.ndarray, out: np.ndarray) -> None:
    for _ in range(_WARM_UP):
        _skip(state)
    # A CPU can overlap several iterations of a short loop, but not of a long one. So the work is split into
    # three short loops, each over as many blocks as fit in the L1 cache.
    for start in range(0, len(out), _BLOCKS_IN_CACHE):
        end = min(start + _BLOCKS_IN_CACHE, len(out))
        for block in range(start, end):
            _draw(state, out, block)
        for block in range(start, end):
            _to_radius(out, block)
        for block in range(start, end):
            _to_normal(out, block)
