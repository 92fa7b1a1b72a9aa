import math
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from batchproto.stream.mixing import counts, whose_turn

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
