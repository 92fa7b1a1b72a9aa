"""Decides which record is at each position of a pass through a source.

No position depends on another, so memory does not grow with the number of records. Cursors depend on these
orders. To change any result, add a new `VERSION` and keep the old one.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, groupby
from typing import Any, Protocol

import numpy as np

from batchserver.core.draws import Draws, mix

VERSION = 1
_ROUNDS = 8
# A Feistel network on fewer bits reaches too few permutations.
_MIN_BITS = 6
# For fewer values than this, Python's integers are faster than NumPy's arrays.
_FEWEST_IN_ARRAY = 10
# A round function on up to this many bits is stored as a table, once it has been used often.
_MAX_TABLE_BITS = 12
_LOOKUPS_WITHOUT_TABLES = 32

Key = tuple[int | str, ...]
"""Identifies one pass, and seeds its shuffle."""


def round_up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


class Permutation:
    """A keyed bijection on `0 .. count - 1` that keeps runs of `run` neighbours together.

    A Feistel network permutes the numbers of the runs. It works on a power of two, so a result beyond the
    last run is encrypted again until it falls inside ("cycle walking").
    """

    def __init__(self, count: int, run: int, key: Key) -> None:
        draws = Draws(*key)
        self._count = count
        self._run = run
        self._runs = count // run
        round_keys = [draws.bits() for _ in range(_ROUNDS)]
        # The rotation moves the boundaries of the runs, and the short last run, from pass to pass.
        self._rotation = draws.below(count)
        bits = max(_MIN_BITS, (self._runs - 1).bit_length())
        self._low_bits = bits // 2
        self._high_bits = bits - self._low_bits
        widths = (self._high_bits, self._low_bits)
        self._formulas = [partial(_round, key, widths[number % 2]) for number, key in enumerate(round_keys)]
        self._rounds: Sequence[Callable[[int], int]] = self._formulas
        self._array_rounds: Sequence[Callable[[Any], Any]] = [
            partial(_on_signed, formula) for formula in self._formulas
        ]
        self._lookups = 0

    def __getitem__(self, position: int) -> int:
        run, within = divmod(position, self._run)
        if run < self._runs:
            run = self._walk(run)
        return (run * self._run + within + self._rotation) % self._count

    def take(self, positions: Sequence[int]) -> list[int]:
        """Return the value at each position. For a whole batch, this is faster than indexing."""
        if self._lookups < _LOOKUPS_WITHOUT_TABLES:
            self._lookups += len(positions)
            if self._lookups >= _LOOKUPS_WITHOUT_TABLES and self._high_bits <= _MAX_TABLE_BITS:
                self._make_tables()
        if len(positions) < _FEWEST_IN_ARRAY or self._count >> 62:
            return [self[position] for position in positions]
        runs, within = np.divmod(np.array(positions, np.int64), self._run)
        walking = np.flatnonzero(runs < self._runs)
        while len(walking) >= _FEWEST_IN_ARRAY:
            runs[walking] = encrypted = self._encrypt(runs[walking], self._array_rounds)
            walking = walking[encrypted >= self._runs]
        runs[walking] = [self._walk(run) for run in runs[walking].tolist()]
        values: list[int] = ((runs * self._run + within + self._rotation) % self._count).tolist()
        return values

    def _make_tables(self) -> None:
        halves = np.arange(1 << self._high_bits)
        tables = [_on_signed(formula, halves).astype(np.uint16) for formula in self._formulas]
        self._rounds = [table.data.__getitem__ for table in tables]
        self._array_rounds = [table.take for table in tables]

    def _walk(self, run: int) -> int:
        run = self._encrypt(run, self._rounds)
        while run >= self._runs:
            run = self._encrypt(run, self._rounds)
        return run

    def _encrypt(self, value: Any, rounds: Sequence[Callable[[Any], Any]]) -> Any:
        """Encrypt an integer or an array. The number of rounds is even, so each half ends at its own size."""
        high, low = divmod(value, 1 << self._low_bits)
        for function in rounds:
            high, low = low, high ^ function(low)
        return high << self._low_bits | low


def _round(key: int, bits: int, half: int) -> int:
    return mix(half ^ key) >> (64 - bits)


def _on_signed(function: Callable[[Any], Any], halves: np.ndarray) -> np.ndarray:
    result: np.ndarray = function(halves.view(np.uint64)).view(np.int64)
    return result


permutation = lru_cache(maxsize=1024)(Permutation)


class Pool(Protocol):
    """The records that may replace a bad one, in an order that does not treat all records alike."""

    def substitute(self, record: int, draws: Draws) -> int: ...


class Order(ABC):
    """An order with one record at each position."""

    length: int

    @abstractmethod
    def records(self, key: Key, positions: Sequence[int]) -> Sequence[int | None]:
        """Return the number of the record at each position, or None for a gap at the end of a short batch."""

    def record(self, key: Key, position: int) -> int | None:
        return self.records(key, [position])[0]

    def pool(self, key: Key) -> Pool | None:
        """None means that any record of the same bucket may replace a bad one."""
        return None


class OrderOfPacks(ABC):
    """An order with a whole batch at each position."""

    length: int

    @abstractmethod
    def records(self, key: Key, earlier_passes: int, position: int) -> list[int]:
        """Return the numbers of the records in the pack at `position`, slot by slot."""

    def pool(self, key: Key) -> Pool | None:
        """See `Order.pool`."""
        return None


class Sequential(Order):
    def __init__(self, count: int) -> None:
        self.length = count

    def records(self, key: Key, positions: Sequence[int]) -> Sequence[int]:
        return positions


class Shuffled(Order):
    def __init__(self, count: int, run: int) -> None:
        self.length = count
        self._run = run

    def records(self, key: Key, positions: Sequence[int]) -> list[int]:
        return permutation(self.length, self._run, key).take(positions)


class BucketRanges:
    """Records are numbered bucket by bucket, so each bucket is one range of numbers."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self.starts = [0, *accumulate(sizes)]

    def around(self, record: int) -> range:
        """Return the numbers of the records in the same bucket as this one."""
        bucket = bisect_right(self.starts, record) - 1
        return range(self.starts[bucket], self.starts[bucket + 1])


class BucketOrder(Order):
    """An order in which each `unit` consecutive positions share a bucket."""

    _unit: int

    def records(self, key: Key, positions: Sequence[int]) -> list[int | None]:
        records: list[int | None] = []
        for step, in_step in groupby(positions, lambda position: position // self._unit):
            records += self._in_step(key, step, [position % self._unit for position in in_step])
        return records

    @abstractmethod
    def _in_step(self, key: Key, step: int, places: list[int]) -> Sequence[int | None]:
        """Return the records at these places of one unit."""


class SequentialBuckets(BucketOrder):
    """Gives every record once, bucket after bucket. A bucket's last batch may be short."""

    def __init__(self, buckets: BucketRanges, unit: int) -> None:
        self._buckets = buckets
        self._unit = unit
        self._first_positions = [0, *accumulate(round_up(size, unit) for size in buckets.sizes)]
        self.length = self._first_positions[-1]

    def _in_step(self, key: Key, step: int, places: list[int]) -> list[int | None]:
        bucket = bisect_right(self._first_positions, step * self._unit) - 1
        first = self._buckets.starts[bucket] + step * self._unit - self._first_positions[bucket]
        end = self._buckets.starts[bucket + 1]
        return [first + place if first + place < end else None for place in places]


class ShuffledBuckets(BucketOrder):
    """Gives full batches of one bucket each, in such a way that every record is equally likely.

    A bucket's share of the batches is proportional to its size, and is rounded down. Each batch that is left
    over picks a bucket in proportion to what was rounded off, and draws records from it with replacement.
    """

    def __init__(self, buckets: BucketRanges, unit: int, run: int) -> None:
        count = buckets.starts[-1]
        self._buckets = buckets
        self._unit = unit
        self._run = run
        self._batches = count // unit
        self._first_batches = [0, *accumulate(size * self._batches // count for size in buckets.sizes)]
        self._remainders = list(accumulate(size * self._batches % count for size in buckets.sizes))
        self.length = self._batches * unit

    @cached_property
    def expected_misses(self) -> float:
        """The average number of records that a pass leaves out."""
        count = self._buckets.starts[-1]
        left_over = self._batches - self._first_batches[-1]
        misses = 0.0
        for size in self._buckets.sizes:
            whole_batches, remainder = divmod(size * self._batches, count)
            chance_of_bucket = remainder / max(self._remainders[-1], 1)
            chance_in_batch = 1 - (1 - 1 / size) ** self._unit
            chance_of_miss = (1 - chance_of_bucket * chance_in_batch) ** left_over
            misses += (size - whole_batches * self._unit) * chance_of_miss
        return misses

    def _in_step(self, key: Key, step: int, places: list[int]) -> list[int]:
        batch = permutation(self._batches, 1, (*key, "batches"))[step]
        if batch < self._first_batches[-1]:
            bucket = bisect_right(self._first_batches, batch) - 1
            shuffled = permutation(self._buckets.sizes[bucket], self._run, (*key, "bucket", bucket))
            first = (batch - self._first_batches[bucket]) * self._unit
            indices = shuffled.take([first + place for place in places])
        else:  # This is one of the batches that are left over.
            bucket = bisect_right(self._remainders, Draws(*key, "extra", batch).below(self._remainders[-1]))
            size = self._buckets.sizes[bucket]
            indices = [Draws(*key, "extra", batch, place).below(size) for place in places]
        start = self._buckets.starts[bucket]
        return [start + index for index in indices]
