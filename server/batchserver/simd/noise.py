"""Generates standard normal noise from keyed draws, with 16 parallel SFC64 generators and Box-Muller.

The logarithm, sine and cosine are computed as series in plain float32 operations, so every CPU produces the
same bytes. Those bytes end up in users' batches, so the order of the operations, which determines their
rounding, must not change.
"""

import math
from collections.abc import Sequence

import numpy as np

from batchserver.core.draws import Draws
from batchserver.simd.compiler import kernel, reads, subroutine, writes
from batchserver.simd.vectors import FLOAT32, INT32, Memory, Value, Variable, vector_code

_GENERATORS = 16
_STEP = 2 * _GENERATORS  # Each 64-bit draw yields two values.
BLOCK = 2 * _STEP
"""Values are generated this many at a time. With two steps at once, the CPU waits less for results."""
_VALUES_IN_CACHE = 32 * BLOCK
_WARM_UP = 18  # This many draws are discarded, so that similar seeds diverge.
_LANES = 8  # The state of this many generators fits in the CPU's registers.
# The generator in each lane. With this order, no shuffle in `_draw` crosses the halves of an AVX register.
_LANE_ORDER = (0, 1, 4, 5, 2, 3, 6, 7)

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
    out = np.empty(count + -count % BLOCK, np.float32)
    _generate(np.array(noise_seed(draws), np.uint64), out)
    return out[:count].reshape(shape)


def noise_seed(draws: Draws) -> tuple[int, int]:
    """Return the `seed` with which a kernel generates the same values as `standard_normal`."""
    return draws.bits(), draws.bits()


def _log(x: Value) -> Value:
    """With `x = m * 2**e` and `m` within a factor sqrt(2) of 1, `log(m) = 2 * atanh((m - 1) / (m + 1))`."""
    bits = x.view(INT32)
    exponent = (bits - _SQRT_HALF_BITS).signed_shift(23)
    mantissa = (bits - (exponent << 23)).view(FLOAT32)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    return z * (z * z).polynomial([2 * term for term in _ATANH]) + exponent.to_float() * math.log(2)


@vector_code
def _draw(state: Memory, first: Value, out: Memory, start: Value, count: Value) -> None:
    """Advance `_LANES` SFC64 generators, from the `first`, by `count` steps, into `out[start:]`.

    Each 64 bits are split into a 39-bit uniform value for the radius, and 25 bits for the direction.
    """
    words = a, b, c, counter = [Variable(state.load((word, first), _LANES)) for word in range(4)]
    with count.times() as step:
        bits = a.value + b.value + counter.value
        a.value = b.value ^ (b.value >> 11)
        b.value = c.value + (c.value << 3)
        c.value = ((c.value << 24) | (c.value >> 40)) + bits
        counter.value += 1
        low, high = (
            bits.view(INT32).shuffle([2 * _LANE_ORDER.index(lane) + half for lane in range(_LANES)])
            for half in range(2)
        )
        uniform = (high >> 1).to_float() * 2.0**-31 + ((low & 255).to_float() + 0.5) * 2.0**-39
        direction = (low & -256) | (high & 1)
        at = start + step * _STEP + first
        out.store((at,), uniform)
        out.store((at + _GENERATORS,), direction.view(FLOAT32))
    for word, variable in enumerate(words):
        state.store((word, first), variable.value)


def _load_block(out: Memory, at: Value) -> Value:
    """Load 16 values from each step of a block."""
    return out.load((at,), _GENERATORS).joined(out.load((at + _STEP,), _GENERATORS))


def _store_block(out: Memory, at: Value, values: Value) -> None:
    out.store((at,), values.shuffle(range(_GENERATORS)))
    out.store((at + _STEP,), values.shuffle(range(_GENERATORS, _STEP)))


@vector_code
def _to_radius(out: Memory, at: Value) -> None:
    _store_block(out, at, (_log(_load_block(out, at)) * -2.0).sqrt())


@vector_code
def _to_normal(out: Memory, at: Value) -> None:
    """Combine radius and direction. 24 bits select an angle on the right half circle, and one mirrors it."""
    radius = _load_block(out, at)
    direction = _load_block(out, at + _GENERATORS).view(INT32)
    angle = (direction.signed_shift(8).to_float() + 0.5) * (math.pi / 2**24)
    square = angle * angle
    sign_bit = direction << 31
    cosine = (square.polynomial(_COSINE).view(INT32) ^ sign_bit).view(FLOAT32)
    _store_block(out, at, radius * cosine)
    _store_block(out, at + _GENERATORS, radius * angle * square.polynomial(_SINE))


@subroutine
def seeded_generators(seed: np.ndarray) -> np.ndarray:
    """Return SFC64's state words a, b, c and counter, for each generator."""
    state = np.ones((4, _GENERATORS), np.uint64)
    for lane in range(_GENERATORS):
        state[0, lane] = seed[0]
        state[1, lane] = seed[1]
        # Only c makes the generators differ from each other.
        state[2, lane] = lane - lane % _LANES + _LANE_ORDER[lane % _LANES]
    discarded = np.empty(_WARM_UP * _STEP, np.float32)
    for first in range(0, _GENERATORS, _LANES):
        _draw(state, first, discarded, 0, _WARM_UP)
    return state


@subroutine
def fill_noise(state: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, whose length is a multiple of `BLOCK`, with the generators' next values."""
    # A CPU can overlap several iterations of a short loop, but not of a long one. So the work is split into
    # short loops, each over as many blocks as fit in the L1 cache.
    for start in range(0, len(out), _VALUES_IN_CACHE):
        end = min(start + _VALUES_IN_CACHE, len(out))
        for first in range(0, _GENERATORS, _LANES):
            _draw(state, first, out, start, (end - start) // _STEP)
        for at in range(start, end, BLOCK):
            _to_radius(out, at)
        for at in range(start, end, BLOCK):
            _to_normal(out, at)


@kernel((reads("uint64", 1), writes("float32", 1)))
def _generate(seed: np.ndarray, out: np.ndarray) -> None:
    fill_noise(seeded_generators(seed), out)
