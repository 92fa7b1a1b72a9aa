"""A batch's draws as arrays equal those of each visit alone, which the released pins hold."""

import numpy as np
import pytest

from batchserver.core.draws import BatchDraws, Draws, Visit, streams
from batchserver.simd.draws import integers_below, uniforms


def visits(slot):
    return [Visit(2**64 - 1, 3, position, slot=slot) for position in (*range(95, 115), 2**62)]


@pytest.mark.parametrize("slot", [None, 0, 12])
@pytest.mark.parametrize("bound", [1, 7, 65_535, 2**32 - 1])
def test_kernels_draw_the_same_numbers(slot, bound):
    states = streams(visits(slot), "caf\xe9")
    found = zip(uniforms(states), integers_below(states, np.full(21, bound)), uniforms(states), strict=True)
    alone = [visit.draws("caf\xe9") for visit in visits(slot)]
    assert list(found) == [(draws.uniform(), draws.below(bound), draws.uniform()) for draws in alone]


@pytest.mark.parametrize("taken", [0, 3, 8, 11])
def test_a_stream_continues_after_its_values_ahead_and_after_a_kernel(taken):
    batch = visits(None)
    with BatchDraws(batch):
        for visit in batch:
            draws = visit.draws("crop")
            found = [draws.uniform() for _ in range(taken)]
            with draws.as_streams() as states:
                found += uniforms(states).tolist()
            found += [draws.uniform() for _ in range(9)]
            alone = Draws(visit.seed, "crop", "visit", visit.epoch, visit.position)
            assert found == [alone.uniform() for _ in found]
