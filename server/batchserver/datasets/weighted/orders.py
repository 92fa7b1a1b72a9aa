"""Orders in which each record's expected count is in proportion to its weight. Cursors depend on the results.

A pass has a fixed number of *slots*. They are allotted to the records in the order of their numbers, and a
keyed permutation then shuffles the slots, as it shuffles the records themselves in an unweighted order.

- With buckets, each bucket gets its expected number of batches, rounded up or down, and shares their places
  among its records in the same way. The bucket's rounding shows in the counts of small buckets.
- Packs are planned for each bucket's expected number of samples, rounded up. In a pass that rounds it down,
  one slot stays empty. A pack that would be empty keeps one sample, which favours its bucket by less than one
  sample in a pass.
- In the block order, a run consists of neighbouring slots, so the visits of a heavy record tend to be
  adjacent.
- A record with weight 0 is not used as a substitute either.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise, starmap

import numpy as np

from batchserver.core.draws import Draws
from batchserver.datasets.orders import BucketOrder, BucketRanges, Key, Order, Pool, permutation
from batchserver.datasets.packs.order import PackOrder, Packs
from batchserver.datasets.weighted.stored import FRACTION_BITS

VERSION = 1


class Weights:
    """The weights of one source's records."""

    def __init__(self, totals: np.ndarray, buckets: BucketRanges | None) -> None:
        """`totals[i]` is the sum of the weights of the records before number `i`."""
        # Imported late, so that a server without weights does not load Numba for them.
        from batchserver.datasets.weighted.allotting import allot

        self._allot = allot.load()
        self.count = len(totals) - 1
        self.totals = totals
        self.buckets = buckets or BucketRanges([self.count])
        self.bucket_totals = totals[self.buckets.starts]

    def allot(
        self, totals: np.ndarray, expected: float, count: int, key: Key, slots: Sequence[int]
    ) -> np.ndarray:
        """See `allotting.allot`."""
        fixed = int(expected * (1 << FRACTION_BITS))
        seed = np.uint64(Draws(*key, "allot").bits())
        found: np.ndarray = self._allot(totals, fixed, count, seed, np.array(slots, np.int64))
        return found

    def records(self, bucket: int, expected: float, count: int, key: Key, slots: Sequence[int]) -> list[int]:
        """Return the records at these slots, if the bucket has `count` slots in the pass."""
        start, end = self.buckets.starts[bucket : bucket + 2]
        indices = self.allot(self.totals[start : end + 1], expected, count, (*key, bucket), slots)[0]
        records: list[int] = (indices + start).tolist()
        return records

    def substitute(self, record: int, draws: Draws) -> int:
        numbers = self.buckets.around(record)
        least, most = self.totals[numbers.start], self.totals[numbers.stop]
        total = min(draws.between(least, most), np.nextafter(most, 0))
        return int(self.totals.searchsorted(total, "right")) - 1

    def expected_in_buckets(self) -> list[float]:
        """Return each bucket's expected number of samples, in a pass with one for each record."""
        expected = np.diff(self.bucket_totals) / self.totals[-1] * self.count
        rounded: list[float] = (np.rint(expected * (1 << FRACTION_BITS)) / (1 << FRACTION_BITS)).tolist()
        return rounded

    def pack_slots(self) -> dict[range, range]:
        """Map the numbers of each bucket's records to those of its slots in the packs."""
        starts = [0, *accumulate(map(math.ceil, self.expected_in_buckets()))]
        records, slots = (starmap(range, pairwise(each)) for each in (self.buckets.starts, starts))
        return dict(zip(records, slots, strict=True))


class Weighted(Order):
    def __init__(self, weights: Weights, run: int) -> None:
        self.length = weights.count
        self._weights = weights
        self._run = run

    def records(self, key: Key, positions: Sequence[int]) -> list[int]:
        slots = permutation(self.length, self._run, key).take(positions)
        return self._weights.records(0, self.length, self.length, key, slots)

    def pool(self, key: Key) -> Pool:
        return self._weights


class WeightedBuckets(BucketOrder):
    """Allots the batches to the buckets by their weights, and then each bucket's places to its records."""

    def __init__(self, weights: Weights, unit: int, run: int) -> None:
        self._weights = weights
        self._unit = unit
        self._run = run
        self._batches = weights.count // unit
        self.length = self._batches * unit

    @property
    def expected_excess(self) -> float:
        """The average number of places that a pass gives to buckets beyond their expected share."""
        weights = self._weights
        fractions = np.diff(weights.bucket_totals) / weights.totals[-1] * self._batches % 1
        return float((fractions * (1 - fractions)).sum()) * self._unit

    def _in_step(self, key: Key, step: int, places: list[int]) -> list[int]:
        weights = self._weights
        batch = permutation(self._batches, 1, (*key, "batches"))[step]
        found = weights.allot(weights.bucket_totals, self._batches, self._batches, (*key, "batches"), [batch])
        bucket, earlier_batches, batches = found[:, 0].tolist()
        count = batches * self._unit
        shuffled = permutation(count, self._run, (*key, "bucket", bucket))
        slots = shuffled.take([earlier_batches * self._unit + place for place in places])
        return weights.records(bucket, count, count, key, slots)

    def pool(self, key: Key) -> Pool:
        return self._weights


class WeightedPacks(PackOrder):
    """Fills packs that were planned for `Weights.pack_slots`.

    The plan is the same in every pass, and has each bucket's expected number of samples rounded up. In a pass
    that rounds it down, the bucket's last slot stays empty, unless its pack would then be empty.
    """

    def __init__(self, weights: Weights, packs: Packs, run: int) -> None:
        super().__init__(packs, True, run)
        self._weights = weights
        self._expected = weights.expected_in_buckets()
        self._starts = [slots.start for slots in weights.pack_slots().values()]

    def records(self, key: Key, earlier_passes: int, position: int) -> list[int]:
        planned = super().records(key, earlier_passes, position)
        records: list[int] = []
        for bucket, slots in groupby(planned, self._bucket_of):
            whole, fraction = divmod(self._expected[bucket], 1)
            count = int(whole) + Draws(*key, "last slot", bucket).chance(fraction)
            records += self._in_bucket(key, bucket, count, list(slots))
        if records:
            return records
        bucket = self._bucket_of(planned[0])
        return self._in_bucket(key, bucket, math.ceil(self._expected[bucket]), planned[:1])

    def _bucket_of(self, slot: int) -> int:
        return bisect_right(self._starts, slot) - 1

    def _in_bucket(self, key: Key, bucket: int, count: int, slots: list[int]) -> list[int]:
        start = self._starts[bucket]
        filled = [slot - start for slot in slots if slot - start < count]
        return self._weights.records(bucket, self._expected[bucket], count, key, filled)

    def pool(self, key: Key) -> Pool:
        return self._weights
