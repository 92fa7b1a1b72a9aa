"""Random numbers that are a pure function of a key, such as a seed, an epoch and a position.

No generator carries state from one sample to the next, so any worker can build any batch and get the same
result. Saved cursors rely on the keys and on the discrete draws. The generator is therefore implemented here,
where no library upgrade can change it, and tests pin its values.

A stream's nth value depends only on its key and on n, so a batch's draws can be computed as arrays. `streams`
gives the states of many streams, from which the kernels of `simd/draws.py` draw. For code that handles one
sample at a time, `BatchDraws` computes the first values of all the samples, which `Draws` then hands out.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
MASK = (1 << 64) - 1
GOLDEN = 0x9E3779B97F4A7C15
_TWO_WORDS = struct.Struct("<QQ")
_WORDS_AHEAD = 8  # enough for nine in ten random resized crops
_FEWEST_FOR_ARRAYS = 8  # With fewer samples, NumPy's calls cost more than they save.
Words = TypeVar("Words", int, np.ndarray)


def mix(value: Words) -> Words:
    """SplitMix64's finaliser: a bijection on 64 bits in which each input bit affects each output bit."""
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB & MASK
    return value ^ (value >> 31)


def _key_text(*key: int | str) -> str:
    # Each part is prefixed with its length, so that ("ab", "c") and ("a", "bc") are different keys.
    return "".join([f"{len(str(part))}:{part}" for part in key])


def _digest(text: str) -> bytes:
    """Return a stream's initial state and its whitening."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def _word(state: Words, whitening: Words) -> Words:
    return mix(mix(state) ^ whitening)


class Draws:
    """A stream of random values that depends only on its key."""

    __slots__ = ("_ahead", "_state", "_whitening")

    def __init__(self, *key: int | str) -> None:
        self._state, self._whitening = _TWO_WORDS.unpack(_digest(_key_text(*key)))
        self._ahead: list[int] = []
        """Values that are already computed, the next one last. `_state` is that after all of them."""

    def bits(self) -> int:
        """Return 64 random bits."""
        if self._ahead:
            return self._ahead.pop()
        self._state = (self._state + GOLDEN) & MASK
        return _word(self._state, self._whitening)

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

    @contextmanager
    def as_streams(self) -> Iterator[np.ndarray]:
        """Lend the state to a kernel, in the form that `streams` has for one visit."""
        state = (self._state - len(self._ahead) * GOLDEN) & MASK
        lent = np.array([[state, self._whitening]], np.uint64)
        yield lent
        self._state = int(lent[0, 0])
        self._ahead = []

    def numpy(self) -> np.random.Generator:
        """Return a NumPy generator seeded from this stream. Its output may change between NumPy releases."""
        return np.random.Generator(np.random.SFC64([self.bits(), self.bits()]))


def streams(visits: Sequence["Visit"], purpose: str) -> np.ndarray:
    """Return the state and the whitening of each `visit.draws(purpose)`, as uint64 `[visits, 2]`.

    The visits must have the same seed and epoch.
    """
    start = _key_text(visits[0].seed, purpose, "visit", visits[0].epoch)
    keys = [
        f"{start}{len(str(visit.position))}:{visit.position}"
        if visit.slot is None
        else start + _key_text(visit.position, visit.slot)
        for visit in visits
    ]
    return np.frombuffer(b"".join(map(_digest, keys)), "<u8").astype(np.uint64).reshape(-1, 2)


class BatchDraws:
    """Computes `Visit.draws` for all the visits of a batch at once, for each purpose that is used twice."""

    def __init__(self, visits: list["Visit"]) -> None:
        self._visits = visits
        self._tables: dict[str, list[list[int]] | None] = {}
        """For each purpose and visit: the values in reverse order, then the state and the whitening."""

    def __enter__(self) -> None:
        if len(self._visits) >= _FEWEST_FOR_ARRAYS:
            for index, visit in enumerate(self._visits):
                visit._batch = (self, index)

    def __exit__(self, *exception: object) -> None:
        for visit in self._visits:
            visit._batch = None

    def draws(self, purpose: str, index: int) -> Draws | None:
        """Return the draws of the visit at `index`, or None if it must compute them itself."""
        table = self._tables.get(purpose)
        if table is None:
            if purpose not in self._tables:
                self._tables[purpose] = None
                return None
            table = self._tables[purpose] = self._table(purpose)
        draws = Draws.__new__(Draws)
        *draws._ahead, draws._state, draws._whitening = table[index]
        return draws

    def _table(self, purpose: str) -> list[list[int]]:
        keys = streams(self._visits, purpose)
        states = keys[:, :1] + np.arange(_WORDS_AHEAD, 0, -1).astype(np.uint64) * np.uint64(GOLDEN)
        whitenings = keys[:, 1:]
        return np.concatenate([_word(states, whitenings), states[:, :1], whitenings], axis=1).tolist()


@dataclass(slots=True)
class Visit:
    """One occurrence of a record in an epoch. If the position holds a pack, `slot` is the index within it."""

    seed: int
    epoch: int
    position: int
    name: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    slot: int | None = None
    _batch: tuple[BatchDraws, int] | None = field(default=None, init=False, repr=False, compare=False)

    def draws(self, purpose: str) -> Draws:
        """Return draws that differ at each visit, and do not depend on the batch size or number of ranks."""
        if self._batch and (draws := self._batch[0].draws(purpose, self._batch[1])):
            return draws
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
