import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchproto.stream.mixing import counts, shuffled_counts, whose_shuffled_turn, whose_turn

weights = st.lists(st.integers(1, 10**12), min_size=1, max_size=9)


@given(weights, st.integers(0, 10**12), st.integers(0, 10**6))
def test_every_stretch_is_within_the_stated_bound_of_the_weights(weights, start, turns):
    bound = math.ceil(math.log2(len(weights)))
    for weight, before, after in zip(
        weights, counts(weights, start), counts(weights, start + turns), strict=True
    ):
        assert abs(after - before - Fraction(turns * weight, sum(weights))) <= bound


@given(weights)
def test_counting_agrees_with_taking_turns(weights):
    tally = [0] * len(weights)
    for turn in range(60):
        assert counts(weights, turn) == tally
        source, before = whose_turn(weights, turn)
        assert before == tally[source]
        tally[source] += 1


def test_the_turns_are_frozen():
    """Worked out by hand: the first source has turn n where round(n / 2) rises, and so on."""
    assert [whose_turn([3, 2, 1], turn)[0] for turn in range(12)] == [0, 1, 0, 2, 0, 1] * 2


@given(weights, st.integers(0, 2**64 - 1), st.integers(0, 10**9))
def test_shuffled_turns_take_each_source_in_order_and_meet_version_1_at_each_window(weights, seed, window):
    weights = tuple(weights)
    edge = 4096 * (window + 1)
    assert shuffled_counts(weights, seed, edge) == counts(weights, edge)
    tally = shuffled_counts(weights, seed, edge - 70)
    for turn in range(edge - 70, edge + 70):
        source, before = whose_shuffled_turn(weights, seed, turn)
        assert before == tally[source]
        tally[source] += 1
    assert shuffled_counts(weights, seed, edge + 70) == tally


@pytest.mark.parametrize(("weights", "ranks"), [((1, 1), 4), ((1, 1, 2), 64), ((1, 127), 128)])
def test_every_rank_meets_every_source(weights, ranks):
    turns = 12 * ranks * sum(weights)
    met = {(turn % ranks, whose_shuffled_turn(weights, 0, turn)[0]) for turn in range(turns)}
    assert len(met) == ranks * len(weights)


def test_the_shuffled_turns_are_frozen():
    """Cursors depend on them. These were recorded when version 2 was introduced."""
    assert [whose_shuffled_turn((3, 2, 1), 7, turn) for turn in range(5000, 5008)] == [
        (1, 1668),
        (0, 2498),
        (1, 1669),
        (0, 2499),
        (2, 834),
        (0, 2500),
        (0, 2501),
        (0, 2502),
    ]
