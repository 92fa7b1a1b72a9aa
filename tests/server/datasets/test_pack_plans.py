"""Properties of the planner and the order of packs, for any histogram and budget."""

from collections import Counter
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchserver import Packing
from batchserver.datasets.packs.order import PackOrder, Packs
from batchserver.datasets.packs.planner import MAX_SAMPLES, count_packs, plan_mixed


@st.composite
def histograms(draw, counts):
    """A budget, and buckets as their tokens and records. Buckets may have equal tokens."""
    budget = draw(st.integers(1, 60) | st.integers(1, 1 << 20))
    buckets = draw(st.lists(st.tuples(st.integers(1, budget), counts), min_size=1, max_size=12))
    return budget, buckets


def order_of(buckets, budget, mix_shapes, shuffle=True, run=1):
    starts = [0, *accumulate(count for _, count in buckets)]
    ranges = [(tokens, range(*ends)) for (tokens, _), ends in zip(buckets, pairwise(starts), strict=True)]
    return PackOrder(Packs(ranges, Packing(tokens=budget, mix_shapes=mix_shapes)), shuffle, run)


def pass_of(order, number, seed=0):
    return [order.records((seed, "order", "", number), number, position) for position in range(order.length)]


def first_fit_decreasing(sizes, budget):
    loads = []
    for size in sorted(sizes, reverse=True):
        place = next((place for place, load in enumerate(loads) if load + size <= budget), len(loads))
        loads[place : place + 1] = [sum(loads[place : place + 1]) + size]
    return len(loads)


@settings(max_examples=60)
@given(
    histograms(st.integers(1, 20)), st.booleans(), st.booleans(), st.sampled_from([1, 4]), st.integers(0, 9)
)
def test_a_pass_has_each_record_once_and_no_pack_over_budget(histogram, mix_shapes, shuffle, run, number):
    budget, buckets = histogram
    bucket_of = [bucket for bucket, (_, count) in enumerate(buckets) for _ in range(count)]
    sizes = [buckets[bucket][0] for bucket in bucket_of]
    packs = pass_of(order_of(buckets, budget, mix_shapes, shuffle, run), number)
    assert sorted(record for pack in packs for record in pack) == list(range(len(sizes)))
    assert all(0 < sum(sizes[record] for record in pack) <= budget for pack in packs)
    if mix_shapes:
        assert len(packs) <= first_fit_decreasing(sizes, budget) * 1.005
    else:
        assert all(len({bucket_of[record] for record in pack}) == 1 for pack in packs)
        assert len(packs) == sum(-(-count // (budget // tokens)) for tokens, count in buckets)


@settings(max_examples=4)
@given(histograms(st.integers(1, 50) | st.integers(10**4, 10**9)))
def test_a_plan_has_one_slot_for_each_of_very_many_records(histogram):
    budget, buckets = histogram
    counts = {**dict(buckets), budget: 40_001}
    (plan,) = plan_mixed(counts, budget)
    slots = Counter()
    for pattern in plan:
        assert 0 < sum(size * samples for size, samples in pattern.slots) <= budget
        slots.update({size: samples * pattern.repeats for size, samples in pattern.slots})
    assert slots == counts


def companions(packs):
    return {record: frozenset(pack) for pack in packs for record in pack}


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(10, 25), st.integers(40, 60)), min_size=1, max_size=4), st.booleans())
def test_companions_change_between_passes_and_seeds(buckets, mix_shapes):
    order = order_of(buckets, 100, mix_shapes)
    first = companions(pass_of(order, 0))
    for other in (companions(pass_of(order, 1)), companions(pass_of(order, 0, seed=1))):
        assert sum(first[record] == other[record] for record in first) < len(first) / 10


def test_companions_change_where_no_two_records_have_one_size():
    order = order_of([(tokens, 1) for tokens in range(100, 300)], 2048, mix_shapes=True)
    first, second = (companions(pass_of(order, number)) for number in range(2))
    assert sum(first[record] == second[record] for record in first) < 20


def test_a_small_dataset_ends_in_no_thin_pack():
    """Its tokens are a little more than four budgets."""
    sizes = range(100, 300)
    packs = pass_of(order_of([(tokens, 1) for tokens in sizes], 9900, mix_shapes=True), 0)
    loads = [sum(sizes[record] for record in pack) for pack in packs]
    assert len(loads) == 5
    assert max(loads) < 1.05 * min(loads)


def test_unshuffled_packs_are_the_same_in_every_pass():
    order = order_of([(tokens, 3) for tokens in range(10, 30)], 100, mix_shapes=True, shuffle=False)
    assert pass_of(order, 0) == pass_of(order, 1, seed=5)


@pytest.mark.parametrize("mix_shapes", [False, True])
def test_a_pack_has_a_limited_number_of_samples(mix_shapes):
    order = order_of([(1, 2 * MAX_SAMPLES)], 10**6, mix_shapes, shuffle=False)
    assert list(map(len, pass_of(order, 0))) == [MAX_SAMPLES] * 2


def test_a_few_large_sizes_fill_as_well_as_they_can():
    """Wan's buckets. Only packs of multiples of 1560 alone reach 32,760, so greedy packs fill 97%."""
    lengths = {1: 7000, 5: 1000, 9: 1000, 13: 1000}
    counts = {
        size * length: n * share for length, n in lengths.items() for size, share in [(1560, 2), (1600, 1)]
    }
    (plan,) = plan_mixed(counts, 32768)
    assert sum(size * count for size, count in counts.items()) / count_packs(plan) > 0.99 * 32768
