"""Decides which record is at each position of a pass through a source.

Each position is computed on its own, so memory does not grow with the number of records. Cursors depend on
these orders. To change any result, add a new `VERSION` and keep the old one.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Protocol

from batchserver.core.draws import Draws, mix

VERSION = 1
_ROUNDS = 8
# A Feistel network on fewer bits reaches too few permutations.
_MIN_BITS = 6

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
        self._round_keys = [draws.bits() for _ in range(_ROUNDS)]
        # The rotation moves the boundaries of the runs, and the short last run, from pass to pass.
        self._rotation = draws.below(count)
        bits = max(_MIN_BITS, (self._runs - 1).bit_length())
        self._low_bits = bits // 2
        self._high_bits = bits - self._low_bits

    def __getitem__(self, position: int) -> int:
        run, within = divmod(position, self._run)
        if run < self._runs:
            run = self._encrypt(run)
            while run >= self._runs:
                run = self._encrypt(run)
        return (run * self._run + within + self._rotation) % self._count

    def _encrypt(self, value: int) -> int:
        low_bits = self._low_bits
        high_bits = self._high_bits
        for key in self._round_keys:
            low = value & ((1 << low_bits) - 1)
            high = (value >> low_bits) ^ (mix(low ^ key) >> (64 - high_bits))
            value = low << high_bits | high
            low_bits, high_bits = high_bits, low_bits
        return value


permutation = lru_cache(maxsize=1024)(Permutation)


class Order(Protocol):
    length: int

    def record(self, key: Key, position: int) -> int | None:
        """Return the number of the record at `position`, or None for a gap at the end of a short batch."""


class Sequential:
    def __init__(self, count: int) -> None:
        self.length = count

    def record(self, key: Key, position: int) -> int:
        return position


class Shuffled:
    def __init__(self, count: int, run: int) -> None:
        self.length = count
        self._run = run

    def record(self, key: Key, position: int) -> int:
        return permutation(self.length, self._run, key)[position]


class BucketRanges:
    """Records are numbered bucket by bucket, so each bucket is one range of numbers."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self.starts = [0, *accumulate(sizes)]

    def around(self, record: int) -> range:
        """Return the numbers of the records in the same bucket as this one."""
        bucket = bisect_right(self.starts, record) - 1
        return range(self.starts[bucket], self.starts[bucket + 1])


class SequentialBuckets:
    """Gives every record once, bucket after bucket. A bucket's last batch may be short."""

    def __init__(self, buckets: BucketRanges, unit: int) -> None:
        self._buckets = buckets
        self._first_positions = [0, *accumulate(round_up(size, unit) for size in buckets.sizes)]
        self.length = self._first_positions[-1]

    def record(self, key: Key, position: int) -> int | None:
        bucket = bisect_right(self._first_positions, position) - 1
        within = position - self._first_positions[bucket]
        if within >= self._buckets.sizes[bucket]:
            return None
        return self._buckets.starts[bucket] + within


class ShuffledBuckets:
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

    def record(self, key: Key, position: int) -> int:
        step, within = divmod(position, self._unit)
        batch = permutation(self._batches, 1, (*key, "batches"))[step]
        if batch < self._first_batches[-1]:
            bucket = bisect_right(self._first_batches, batch) - 1
            shuffled = permutation(self._buckets.sizes[bucket], self._run, (*key, "bucket", bucket))
            index = shuffled[(batch - self._first_batches[bucket]) * self._unit + within]
        else:  # This is one of the batches that are left over.
            bucket = bisect_right(self._remainders, Draws(*key, "extra", batch).below(self._remainders[-1]))
            index = Draws(*key, "extra", batch, within).below(self._buckets.sizes[bucket])
        return self._buckets.starts[bucket] + index
