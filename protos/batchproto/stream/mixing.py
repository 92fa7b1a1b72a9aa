"""How the sources of a mixture take turns. A "turn" takes one sample, or one bucketed batch.

Stored cursors depend on both versions below, so neither may change.

Version 1 spreads each source's turns evenly. The list of weights is split in the middle, again and again. Of
the first `n` turns that reach a split, the left half gets `n` times its share of the weight, rounded half up.
With `k` sources, every count is then within `ceil(log2(k))` of its share, in every stretch.

Those turns are periodic, so a rank that takes every `W`-th batch may never meet some sources. Version 2
shuffles them by the seed. It permutes the blocks of 64 turns within each window of 64 blocks, and the turns
within each block. Each block keeps the proportions of version 1, and a rare source's turn can still fall
anywhere in its window. Nothing here depends on the number of ranks.

In both versions a source's turns take its samples in order, so one count says how far each source has come.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import xxhash

BLOCK_TURNS = 64
WINDOW_BLOCKS = 64


def _left_turns(weights: Sequence[int], turns: int) -> int:
    total = sum(weights)
    return (2 * turns * sum(weights[: len(weights) // 2]) + total) // (2 * total)


def counts(weights: Sequence[int], turns: int) -> list[int]:
    """Return how many of the first `turns` turns each source has in version 1. Weights must be positive."""
    if len(weights) == 1:
        return [turns]
    middle = len(weights) // 2
    left = _left_turns(weights, turns)
    return counts(weights[:middle], left) + counts(weights[middle:], turns - left)


def whose_turn(weights: Sequence[int], turn: int) -> tuple[int, int]:
    """Return the source that has this turn in version 1, and how many turns it had before."""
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


def shuffled_counts(weights: tuple[int, ...], seed: int, turns: int) -> list[int]:
    """Return the same as `counts`, for version 2."""
    block, within = divmod(turns, BLOCK_TURNS)
    _, before = _place_of_block(weights, seed, block)
    in_block = Counter(source for source, _ in _turns_in_block(weights, seed, block)[:within])
    return [count + in_block[source] for source, count in enumerate(before)]


def whose_shuffled_turn(weights: tuple[int, ...], seed: int, turn: int) -> tuple[int, int]:
    """Return the same as `whose_turn`, for version 2."""
    block, within = divmod(turn, BLOCK_TURNS)
    return _turns_in_block(weights, seed, block)[within]


@lru_cache(maxsize=256)
def _turns_in_block(weights: tuple[int, ...], seed: int, block: int) -> list[tuple[int, int]]:
    """For each turn of the block, its source and the number of turns that the source had before."""
    shares, before = _place_of_block(weights, seed, block)
    sources = [source for source, share in enumerate(shares) for _ in range(share)]
    taken = list(before)
    turns = []
    for index in _permutation(BLOCK_TURNS, f"{seed}/turns/{block}"):
        source = sources[index]
        turns.append((source, taken[source]))
        taken[source] += 1
    return turns


def _place_of_block(weights: tuple[int, ...], seed: int, block: int) -> tuple[list[int], list[int]]:
    """Return each source's number of turns in the block, and its number of turns before the block."""
    window, within = divmod(block, WINDOW_BLOCKS)
    return _blocks_in_window(weights, seed, window)[within]


@lru_cache(maxsize=32)
def _blocks_in_window(weights: tuple[int, ...], seed: int, window: int) -> list[tuple[list[int], list[int]]]:
    first = window * WINDOW_BLOCKS
    edges = [counts(weights, (first + block) * BLOCK_TURNS) for block in range(WINDOW_BLOCKS + 1)]
    before = edges[0]
    blocks = []
    for block in _permutation(WINDOW_BLOCKS, f"{seed}/blocks/{window}"):
        shares = [end - start for start, end in zip(edges[block], edges[block + 1], strict=True)]
        blocks.append((shares, before))
        before = [count + share for count, share in zip(before, shares, strict=True)]
    return blocks


def _permutation(count: int, key: str) -> list[int]:
    key_bytes = key.encode()
    return sorted(range(count), key=lambda index: xxhash.xxh64_intdigest(key_bytes + bytes([index])))
