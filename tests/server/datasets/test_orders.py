from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from batchserver.core.draws import Draws, Visit, mix
from batchserver.datasets.orders import BucketRanges, Permutation, SequentialBuckets, ShuffledBuckets

bucket_sizes = st.lists(st.integers(1, 25), min_size=1, max_size=5)


def test_mix_is_splitmix64():
    """The first outputs of Vigna's reference generator from seed 0."""
    states = [0x9E3779B97F4A7C15 * n % 2**64 for n in (1, 2, 3)]
    assert list(map(mix, states)) == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_draws_and_orders_are_frozen():
    """Stored cursors depend on these. They may never change; a new order needs a new version."""
    draws = Visit(42, 1, 7, "a.jpg").draws("crop")
    assert (draws.below(1000), draws.uniform(), draws.shuffled("abcde")) == (
        114,
        0.43095181897244794,
        ["a", "e", "d", "b", "c"],
    )
    assert [Permutation(10, 1, (42, "order", "", 0))[i] for i in range(10)] == [3, 0, 5, 6, 8, 2, 7, 9, 4, 1]
    assert [Permutation(10**12, 8, (42, "order", "", 3))[i] for i in (0, 1, 8)] == [
        950859444437,
        950859444438,
        887156854325,
    ]
    order = ShuffledBuckets(BucketRanges([5, 3, 4]), 2, 1)
    assert [order.record((42, "order", "", 0), i) for i in range(12)] == [
        3,
        0,
        5,
        6,
        7,
        6,
        1,
        2,
        11,
        10,
        8,
        9,
    ]


def test_neighbouring_keys_share_nothing():
    keys = [(1, 2), (2, 1), (12,), (3, 0), ("1:1", 2), (1, 2, "")]
    assert len({Draws(*key).bits() for key in keys}) == len(keys)


@given(st.integers(1, 400), st.integers(1, 12), st.integers(0, 2**64 - 1))
def test_a_permutation_visits_each_record_once_in_runs(count, run, seed):
    records = [Permutation(count, run, (seed,))[position] for position in range(count)]
    assert sorted(records) == list(range(count))
    assert all((records[i] - records[i - 1]) % count == 1 for i in range(1, count) if i % run)


def test_all_permutations_of_a_few_records_are_equally_likely():
    seen = Counter()
    for seed in range(2400):
        permutation = Permutation(4, 1, (seed,))
        seen[tuple(permutation[i] for i in range(4))] += 1
    assert len(seen) == 24 and stats.chisquare(list(seen.values())).pvalue > 1e-3


@pytest.mark.parametrize(("run", "low", "high"), [(1, 31.3, 31.7), (8, 3.9, 4.1)])
def test_distinct_classes_per_batch_are_as_documented(run, low, high):
    """ImageNet's size, sorted by class, batch 32. A uniform shuffle gives 1000 * (1 - 0.999**32) = 31.5."""
    permutation = Permutation(1_281_000, run, (0,))
    classes = np.array([permutation[i] // 1281 for i in range(32 * 300)]).reshape(-1, 32)
    assert low < np.mean([len(set(batch)) for batch in classes]) < high


@given(bucket_sizes, st.integers(1, 6), st.integers(1, 4), st.integers(0, 99))
def test_shuffled_buckets_give_full_batches_of_one_bucket(sizes, batch, run, seed):
    batch = min(batch, sum(sizes))
    bucket_of = np.repeat(range(len(sizes)), sizes)
    order = ShuffledBuckets(BucketRanges(sizes), batch, run)
    batches = np.array([order.record((seed,), i) for i in range(order.length)]).reshape(-1, batch)
    assert len(batches) == sum(sizes) // batch
    assert all(len(set(bucket_of[records])) == 1 for records in batches)
    for bucket, size in enumerate(sizes):
        distinct = {record for record in batches.flat if bucket_of[record] == bucket}
        assert len(distinct) >= size * len(batches) // sum(sizes) * batch


def test_every_record_of_every_bucket_has_the_same_expected_count():
    order = ShuffledBuckets(BucketRanges([1, 2, 7, 11]), 4, 1)
    seen = Counter(order.record((seed,), i) for seed in range(1500) for i in range(order.length))
    assert [seen[record] / 1500 for record in range(21)] == pytest.approx([20 / 21] * 21, abs=0.15)


@given(bucket_sizes, st.integers(1, 6))
def test_sequential_buckets_give_each_record_once(sizes, batch):
    order = SequentialBuckets(BucketRanges(sizes), batch)
    records = [order.record((), i) for i in range(order.length)]
    assert [record for record in records if record is not None] == list(range(sum(sizes)))
    assert None not in records[::batch]


@pytest.mark.parametrize(
    ("sizes", "unit"), [([6, 3, 3, 2, 1, 1, 1], 4), ([9, 14], 4), ([10], 4), ([1, 2], 1)]
)
def test_the_expected_misses_are_those_of_many_passes(sizes, unit):
    order = ShuffledBuckets(BucketRanges(sizes), unit, 1)
    passes = [[order.record((0, epoch), place) for place in range(order.length)] for epoch in range(300)]
    misses = np.mean([sum(sizes) - len(np.unique(each)) for each in passes])
    assert order.expected_misses == pytest.approx(misses, abs=0.25)


@pytest.mark.parametrize("run", [1, 8])
@pytest.mark.parametrize("count", [5, 70, 1000, 2**24 + 1, 10**12, 2**63 - 1])
def test_a_batch_of_positions_gives_what_each_gives_alone(count, run):
    permutation = Permutation(count, run, (count,))
    positions = [*range(min(count, 40)), *range(max(0, count - 20), count)]
    assert permutation.take(positions) == [permutation[position] for position in positions]
