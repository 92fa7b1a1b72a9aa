"""From a histogram of sizes, in tokens, to patterns of packs. Part of the cursor format.

A plan has exactly one slot for each record, and none of its patterns passes the budget or `MAX_SAMPLES`. It
depends on the histogram and the budget alone, through integer arithmetic and keyed draws. A change to any
result, and so to any constant here, needs a new `VERSION` beside the old one.

The work does not grow with the number of records. A large histogram is divided by some number, what results
is packed item by item, and each of those packs is repeated that number of times. The records left over are
a far smaller histogram, which gets the same treatment, until the divisor is 1.
"""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from batchproto.stream.schedule import ceil_divide
from batchserver.core.draws import Draws

VERSION = 1
MAX_SAMPLES = 8192
"""In one pack."""

_ITEMS_PER_ROUND = 4 * MAX_SAMPLES
_TRIES_PER_ROUND = 1 << 16
_MAX_PLANS = 8
# A pack with no more room than the budget over this is not improved.
_FULL_ENOUGH = 512
# Random packs are kept unless sorted ones save more than one pack in so many.
_WORTH_SORTING = 200
# An evened pack may pass the mean by one part in so many.
_EVENING_MARGINS = (512, 128, 32)


class Pattern(NamedTuple):
    slots: tuple[tuple[int, int], ...]
    """Each size, largest first, with the number of its samples in one pack."""
    repeats: int


Plan = list[Pattern]
_Pack = tuple[int, ...]
"""The size of each sample, largest first."""


def count_packs(plan: Plan) -> int:
    return sum(pattern.repeats for pattern in plan)


def plan_one_size(size: int, records: int, budget: int) -> Plan:
    """As many as fit in each pack, and the rest in a short one."""
    samples = min(budget // size, MAX_SAMPLES)
    full_packs, rest = divmod(records, samples)
    plan = []
    if full_packs:
        plan.append(Pattern(((size, samples),), full_packs))
    if rest:
        plan.append(Pattern(((size, rest),), 1))
    return plan


def plan_mixed(histogram: Mapping[int, int], budget: int) -> list[Plan]:
    """Plans with equally many packs, for passes to take in turn. Sizes are from 1 to `budget`."""
    plans = _random_plans(histogram, budget)
    packs = count_packs(plans[0])
    if fuller := _fuller_sorted_plan(histogram, budget, packs):
        return [fuller]
    return _evened_plans(histogram, budget, packs) or plans


def _count_tokens(histogram: Mapping[int, int]) -> int:
    return sum(size * count for size, count in histogram.items())


def _random_plans(histogram: Mapping[int, int], budget: int) -> list[Plan]:
    """Of a few attempts, those with the fewest packs.

    A record that alone has its size would meet the same sizes in every pass over one plan. So a small
    dataset, where that is common, is planned several times.
    """
    attempts = max(1, min(_MAX_PLANS, _ITEMS_PER_ROUND // sum(histogram.values())))
    plans = [
        _plan(histogram, partial(_random_packs, budget=budget, draws=Draws("packs", attempt)))
        for attempt in range(attempts)
    ]
    fewest = min(map(count_packs, plans))
    return [plan for plan in plans if count_packs(plan) == fewest]


def _fuller_sorted_plan(histogram: Mapping[int, int], budget: int, packs: int) -> Plan | None:
    """One with clearly fewer than `packs`. Random packs leave gaps if samples are large and of few sizes."""
    lower_bound = max(
        ceil_divide(_count_tokens(histogram), budget), ceil_divide(sum(histogram.values()), MAX_SAMPLES)
    )
    best = None
    # The tightest pack can spend small samples that later ones need, so the plain greedy choice is tried too.
    for tries in (1, 1 + _TRIES_PER_ROUND // len(histogram)):
        must_beat = packs - packs // _WORTH_SORTING
        if must_beat <= lower_bound:
            break
        plan = _plan(histogram, partial(_sorted_packs, budget=budget, tries=tries))
        if count_packs(plan) < must_beat:
            best = plan
            packs = count_packs(plan)
    return best


def _evened_plans(histogram: Mapping[int, int], budget: int, packs: int) -> list[Plan]:
    """As many packs under a lower budget, if that works, so that a small dataset ends in no thin one."""
    if sum(histogram.values()) > _ITEMS_PER_ROUND:
        return []
    mean = max(ceil_divide(_count_tokens(histogram), packs), *histogram)
    for margin in _EVENING_MARGINS:
        lower_budget = mean + mean // margin
        if lower_budget >= budget:
            break
        plans = _random_plans(histogram, lower_budget)
        if count_packs(plans[0]) <= packs:
            return plans
    return []


class _Pool:
    """The items that are in no pack yet."""

    def __init__(self, counts: Mapping[int, int]) -> None:
        self.counts = Counter(counts)
        self.sizes = sorted(size for size, count in counts.items() if count)

    def largest_up_to(self, limit: int) -> int:
        """0 if there is none."""
        place = bisect_right(self.sizes, limit)
        return self.sizes[place - 1] if place else 0

    def take(self, size: int) -> None:
        self.counts[size] -= 1
        if not self.counts[size]:
            del self.sizes[bisect_right(self.sizes, size) - 1]

    def put_back(self, size: int) -> None:
        if not self.counts[size]:
            insort(self.sizes, size)
        self.counts[size] += 1

    def at_random(self, draws: Draws) -> Iterator[int]:
        """Sizes that the pool still has, in proportion to their counts, until it is empty."""
        while self.sizes:
            items = [size for size in self.sizes for _ in range(self.counts[size])]
            for size in draws.shuffled(items):
                if self.counts[size]:
                    yield size


def _plan(histogram: Mapping[int, int], pack_all: Callable[[_Pool], Iterable[_Pack]]) -> Plan:
    left = Counter(histogram)
    plan = []
    while records := left.total():
        divisor = ceil_divide(records, _ITEMS_PER_ROUND)
        packs = list(pack_all(_Pool({size: count // divisor for size, count in left.items()})))
        if divisor > 1:
            # The last pack is seldom full, so its records wait for the next round. It is never the only
            # one, since an index has at most 10,000 buckets, and a round then has over MAX_SAMPLES items.
            packs.pop()
        for pack, copies in Counter(packs).items():
            pattern = Pattern(tuple(Counter(pack).items()), copies * divisor)
            plan.append(pattern)
            left.subtract({size: samples * pattern.repeats for size, samples in pattern.slots})
    return plan


class _OpenPack:
    """It starts with the pool's largest item, or the last packs would have nothing to put between those."""

    def __init__(self, pool: _Pool, budget: int) -> None:
        self._pool = pool
        self.sizes: list[int] = []
        self.room = budget
        self.add(pool.sizes[-1])

    def has_room_for(self, size: int) -> bool:
        return size <= self.room and len(self.sizes) < MAX_SAMPLES

    def add(self, size: int) -> None:
        self._pool.take(size)
        self.sizes.append(size)
        self.room -= size

    def remove_last(self) -> int:
        size = self.sizes.pop()
        self._pool.put_back(size)
        self.room += size
        return size

    def top_up(self, largest: int) -> None:
        """Add the largest item that fits, again and again."""
        while (size := self._pool.largest_up_to(min(largest, self.room))) and self.has_room_for(size):
            self.add(size)

    def trade_up(self, place: int) -> None:
        """Exchange an item for the largest that fits in its place."""
        size = self.sizes[place]
        larger = self._pool.largest_up_to(size + self.room)
        if larger > size:
            self._pool.take(larger)
            self._pool.put_back(size)
            self.sizes[place] = larger
            self.room -= larger - size


def _random_packs(pool: _Pool, budget: int, draws: Draws) -> Iterator[_Pack]:
    arrivals = pool.at_random(draws)
    while pool.sizes:
        pack = _OpenPack(pool, budget)
        for size in arrivals:
            if not pack.has_room_for(size):
                break
            pack.add(size)
        pack.top_up(budget)
        for place in reversed(range(len(pack.sizes))):
            if pack.room <= budget // _FULL_ENOUGH:
                break
            pack.trade_up(place)
        yield tuple(sorted(pack.sizes, reverse=True))


def _sorted_packs(pool: _Pool, budget: int, tries: int) -> Iterator[_Pack]:
    """Each pack as often as the pool allows. With one try, this is first-fit decreasing."""
    while pool.sizes:
        pack = _tightest_pack(pool, budget, tries)
        copies = min(pool.counts[size] // samples for size, samples in Counter(pack).items())
        for size in pack * copies:
            pool.take(size)
        yield from [pack] * copies


def _tightest_pack(pool: _Pool, budget: int, tries: int) -> _Pack:
    """The best of the first few in a depth-first search, large items first. The pool is left as it was."""
    pack = _OpenPack(pool, budget)
    pack.top_up(budget)
    best = tuple(pack.sizes)
    least_room = pack.room
    for _ in range(tries - 1):
        if least_room <= budget // _FULL_ENOUGH or len(pack.sizes) == 1:
            break
        removed = pack.remove_last()
        pack.top_up(removed - 1)
        if pack.room < least_room:
            best = tuple(pack.sizes)
            least_room = pack.room
    while pack.sizes:
        pack.remove_last()
    return best
