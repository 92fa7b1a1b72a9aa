"""How the sources of a mixture take turns. Part of the cursor format.

The list of weights is split in the middle, again and again. Of the first `n` turns that reach a split, the
left half gets `n` times its share of the weight, rounded half up. Each split is off by less than one turn in
any stretch, so with `k` sources every count is within `ceil(log2(k))` of its weight, in every stretch.
"""

from collections.abc import Sequence


def _left_turns(weights: Sequence[int], turns: int) -> int:
    total = sum(weights)
    return (2 * turns * sum(weights[: len(weights) // 2]) + total) // (2 * total)


def counts(weights: Sequence[int], turns: int) -> list[int]:
    """How many of the first `turns` turns each source has. Weights are positive."""
    if len(weights) == 1:
        return [turns]
    middle, left = len(weights) // 2, _left_turns(weights, turns)
    return counts(weights[:middle], left) + counts(weights[middle:], turns - left)


def whose_turn(weights: Sequence[int], turn: int) -> tuple[int, int]:
    """The source that has this turn, and how many turns it had before."""
    source = 0
    while len(weights) > 1:
        middle, left = len(weights) // 2, _left_turns(weights, turn)
        if _left_turns(weights, turn + 1) > left:
            weights, turn = weights[:middle], left
        else:
            source, weights, turn = source + middle, weights[middle:], turn - left
    return source, turn
