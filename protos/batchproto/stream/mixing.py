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
    middle = len(weights) // 2
    left = _left_turns(weights, turns)
    return counts(weights[:middle], left) + counts(weights[middle:], turns - left)


def whose_turn(weights: Sequence[int], turn: int) -> tuple[int, int]:
    """The source that has this turn, and how many turns it had before."""
    source = 0
    while len(weights) > 1:
        middle = len(weights) // 2
        left = _left_turns(weights, turn)
        goes_left = _left_turns(weights, turn + 1) > left
        if goes_left:
            weights = weights[:middle]
            turn = left
        else:
            source += middle
            weights = weights[middle:]
            turn -= left
    return source, turn
