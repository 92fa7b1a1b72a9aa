"""Random numbers that are a pure function of a key, such as a seed, an epoch and a position.

No generator carries state from one sample to the next, so any worker can build any batch and get the same
result. Saved cursors rely on the keys and on the discrete draws. The generator is therefore implemented here,
where no library upgrade can change it, and tests pin its values.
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
    """SplitMix64's finaliser: a bijection on 64 bits in which each input bit affects each output bit."""
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB & MASK
    return value ^ (value >> 31)


class Draws:
    """A stream of random values that depends only on its key."""

    def __init__(self, *key: int | str) -> None:
        # Each part is prefixed with its length, so that ("ab", "c") and ("a", "bc") are different keys.
        text = "".join([f"{len(str(part))}:{part}" for part in key])
        digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()
        self._state, self._whitening = _TWO_WORDS.unpack(digest)

    def bits(self) -> int:
        """Return 64 random bits."""
        self._state = (self._state + _GOLDEN) & MASK
        return mix(mix(self._state) ^ self._whitening)

    def below(self, bound: int) -> int:
        """Return a uniform integer from 0 to `bound - 1`."""
        # With 128 bits the bias is too small to matter, and no draw has to be rejected.
        fraction = self.bits() << 64 | self.bits()
        return (fraction * bound) >> 128

    def uniform(self) -> float:
        """Return a uniform float in [0, 1)."""
        return (self.bits() >> 11) / (1 << 53)

    def between(self, least: float, most: float) -> float:
        """Return a uniform float in [least, most)."""
        return least + (most - least) * self.uniform()

    def chance(self, probability: float) -> bool:
        return self.uniform() < probability

    def shuffled(self, items: Iterable[T]) -> list[T]:
        """Return the items in a random order, by a Fisher-Yates shuffle."""
        result = list(items)
        for last in range(len(result) - 1, 0, -1):
            other = self.below(last + 1)
            result[last], result[other] = result[other], result[last]
        return result

    def numpy(self) -> np.random.Generator:
        """Return a NumPy generator seeded from this stream. Its output may change between NumPy releases."""
        return np.random.Generator(np.random.SFC64([self.bits(), self.bits()]))


@dataclass(frozen=True)
class Visit:
    """One occurrence of a record in an epoch. If the position holds a pack, `slot` is the index within it."""

    seed: int
    epoch: int
    position: int
    name: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    slot: int | None = None

    def draws(self, purpose: str) -> Draws:
        """Return draws that differ at each visit, and do not depend on the batch size or number of ranks."""
        if self.slot is None:
            return Draws(self.seed, purpose, "visit", self.epoch, self.position)
        return Draws(self.seed, purpose, "visit", self.epoch, self.position, self.slot)

    def record_draws(self, purpose: str) -> Draws:
        """Return draws that are the same at every visit of this record."""
        return Draws(self.seed, purpose, "record", self.name)


@dataclass(frozen=True)
class BatchScope:
    """The consecutive positions that form one batch. It provides the draws that a whole batch shares."""

    seed: int
    epoch: int
    offset: int
    size: int
    """The number of samples. A pack counts all its samples here, although it takes only one position."""
    mix_shapes: bool = False
    """Whether the batch is a pack that may hold samples from several buckets."""

    def draws(self, purpose: str) -> Draws:
        return Draws(self.seed, purpose, "batch", self.epoch, self.offset)
