"""Allots a pass's slots to items, so that each gets its expected number rounded up or down at random.

The items are halved again and again, and each range passes its slots on to its two halves. Each half gets the
whole part of its expected number. If one slot is then left over, a keyed draw gives it to one of them, with
the probability that keeps both expectations exact ("pivotal sampling"). Finding a slot's item follows one
path, so a pass needs no table and no work at its start. Cursors depend on the results.

Expected numbers have 24 binary places, and the range from `i` to `j` is split at `m = (i + j) // 2`. If the
halves' fractions are `a` and `b`, a single leftover slot goes to the first half with probability `a / (a +
b)` if `a + b < 1`, and otherwise with probability `(1 - b) / (2 - a - b)`. The draw is keyed by the seed, the
source, the pass and `m`.
"""

import numpy as np

from batchserver.core.draws import mix
from batchserver.datasets.weighted.stored import FRACTION_BITS
from batchserver.simd import types
from batchserver.simd.compiler import kernel, reads, subroutine

_ONE = 1 << FRACTION_BITS
_mix = subroutine(mix)


@kernel((reads("float64", 1), types.int64, types.int64, types.uint64, reads("int64", 1)))
def allot(totals: np.ndarray, expected: int, count: int, seed: int, slots: np.ndarray) -> np.ndarray:
    """Return three rows: each slot's item, its index among that item's slots, and the number of those.

    `totals` holds the running totals of the items' weights, from the one before the first item. `expected` is
    the expected number of all slots in fixed point, and `count` is that number rounded up or down.
    """
    found = np.empty((3, len(slots)), np.int64)
    weight = totals[-1] - totals[0]
    for column, slot in enumerate(slots):
        start, end = 0, len(totals) - 1
        before_start, before_end = 0, expected
        size = count
        while end - start > 1:
            middle = (start + end) // 2
            before_middle = int(np.rint((totals[middle] - totals[0]) / weight * expected))
            left, left_fraction = divmod(before_middle - before_start, _ONE)
            right, right_fraction = divmod(before_end - before_middle, _ONE)
            left_over = size - left - right
            if left_over == 1:
                fractions = left_fraction + right_fraction
                if fractions < _ONE:
                    chance = left_fraction / fractions
                else:
                    chance = (_ONE - right_fraction) / (2 * _ONE - fractions)
                bits = _mix(_mix(np.uint64(middle)) ^ seed)
                left += (bits >> np.uint64(11)) / 2.0**53 < chance
            else:
                left += left_over // 2
            if slot < left:
                end, before_end, size = middle, before_middle, left
            else:
                start, before_start, size = middle, before_middle, size - left
                slot -= left
        found[0, column], found[1, column], found[2, column] = start, slot, size
    return found
