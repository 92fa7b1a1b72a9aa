"""Keyed random draws.

Keys and discrete draws are part of the cursor format. They are written out here, not taken from a library,
so that no upgrade can shift them; tests pin their values.
"""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_TWO_WORDS = struct.Struct("<QQ")


def mix(value: int) -> int:
    """SplitMix64's finaliser: a bijection on 64 bits in which each input bit reaches each output bit."""
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB & MASK
    return value ^ (value >> 31)


class Draws:
    """A stream of random values that depends on its key alone."""

    def __init__(self, *key: int | str) -> None:
        # Each part follows its length, so that ("ab", "c") and ("a", "bc") are different keys.
        text = "".join([f"{len(str(part))}:{part}" for part in key])
        digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()
        self._state, self._whitening = _TWO_WORDS.unpack(digest)

    def bits(self) -> int:
        """64 random bits."""
        self._state = (self._state + _GOLDEN) & MASK
        return mix(mix(self._state) ^ self._whitening)

    def below(self, bound: int) -> int:
        """Uniform over `0 .. bound - 1`."""
        # With 128 bits the bias is too small to matter, and no draw has to be rejected.
        fraction = self.bits() << 64 | self.bits()
        return (fraction * bound) >> 128

    def uniform(self) -> float:
        """Uniform over [0, 1)."""
        return (self.bits() >> 11) / (1 << 53)

    def between(self, least: float, most: float) -> float:
        """Uniform over [least, most)."""
        return least + (most - least) * self.uniform()

    def chance(self, probability: float) -> bool:
        return self.uniform() < probability

    def shuffled(self, items: Iterable[T]) -> list[T]:
        """A Fisher-Yates shuffle."""
        result = list(items)
        for last in range(len(result) - 1, 0, -1):
            other = self.below(last + 1)
            result[last], result[other] = result[other], result[last]
        return result

    def numpy(self) -> np.random.Generator:
        """A NumPy generator seeded from this stream. Its distributions may shift between NumPy releases."""
        return np.random.Generator(np.random.SFC64([self.bits(), self.bits()]))


@dataclass(frozen=True)
class Visit:
    """One appearance of a record at one position of one epoch, and in one slot if that is a pack."""

    seed: int
    epoch: int
    position: int
    name: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    slot: int | None = None

    def draws(self, purpose: str) -> Draws:
        """Fresh at each visit; the same whatever the batch size or the number of ranks."""
        if self.slot is None:
            return Draws(self.seed, purpose, "visit", self.epoch, self.position)
        return Draws(self.seed, purpose, "visit", self.epoch, self.position, self.slot)

    def record_draws(self, purpose: str) -> Draws:
        """The same at every visit of this record."""
        return Draws(self.seed, purpose, "record", self.name)


@dataclass(frozen=True)
class BatchScope:
    """The run of positions that makes one batch."""

    seed: int
    epoch: int
    offset: int
    size: int
    """In samples, also where the batch is a pack, and so one position."""
    mix_shapes: bool = False
    """The batch is a pack that may hold several buckets."""

    def draws(self, purpose: str) -> Draws:
        return Draws(self.seed, purpose, "batch", self.epoch, self.offset)
