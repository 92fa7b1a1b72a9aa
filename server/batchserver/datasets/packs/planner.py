"""Plans how many samples of each size go in each pack. A sample's *size* is its number of tokens.

The input is a histogram of sizes and a budget of tokens. The output is a *plan*: a list of *patterns*, each
of which describes one kind of pack and how often it occurs. A plan has exactly one slot for each record, and
no pattern exceeds the budget or `MAX_SAMPLES`.

A plan depends only on the histogram and the budget, through integer arithmetic and keyed draws. Cursors
depend on it. To change any result, and so any constant here, add a new `VERSION` and keep the old one.

The work does not grow with the number of records. A large histogram is divided by some number, the result is
packed item by item, and each of those packs is repeated that number of times. The records that are left over
form a much smaller histogram, which is treated in the same way until the divisor is 1.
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
"""The most samples that one pack may hold."""

_ITEMS_PER_ROUND = 4 * MAX_SAMPLES
_TRIES_PER_ROUND = 1 << 16
_MAX_PLANS = 8
# A pack counts as full once its free room is at most the budget divided by this.
_FULL_ENOUGH = 512
# Sorted packs replace random ones only if they save more than one pack in this many.
_WORTH_SORTING = 200
# When packs are evened out, each may exceed the mean by the mean divided by one of these.
_EVENING_MARGINS = (512, 128, 32)


class PackPattern(NamedTuple):
    slots: tuple[tuple[int, int], ...]
    """Each size, largest first, with the number of its samples in one pack."""
    repeats: int


PackPlan = list[PackPattern]
_Pack = tuple[int, ...]
"""The size of each sample, largest first."""


def count_packs(plan: PackPlan) -> int:
    return sum(pattern.repeats for pattern in plan)


def plan_one_size(size: int, records: int, budget: int) -> PackPlan:
    """Put as many samples as fit in each pack, and the rest in one short pack."""
    samples = min(budget // size, MAX_SAMPLES)
    full_packs, rest = divmod(records, samples)
    plan = []
    if full_packs:
        plan.append(PackPattern(((size, samples),), full_packs))
    if rest:
        plan.append(PackPattern(((size, rest),), 1))
    return plan


def plan_mixed(histogram: Mapping[int, int], budget: int) -> list[PackPlan]:
    """Return plans with the same number of packs, which passes use in turn. Sizes are from 1 to `budget`."""
    plans = _random_plans(histogram, budget)
    packs = count_packs(plans[0])
    if fuller := _fuller_sorted_plan(histogram, budget, packs):
        return [fuller]
    return _evened_plans(histogram, budget, packs) or plans


def _count_tokens(histogram: Mapping[int, int]) -> int:
    return sum(size * count for size, count in histogram.items())


def _random_plans(histogram: Mapping[int, int], budget: int) -> list[PackPlan]:
    """Make a few random plans, and return those that have the fewest packs.

    With only one plan, a record that has a unique size would be packed with the same sizes in every pass.
    That is common in a small dataset, which is therefore planned several times.
    """
    attempts = max(1, min(_MAX_PLANS, _ITEMS_PER_ROUND // sum(histogram.values())))
    plans = [
        _plan(histogram, partial(_random_packs, budget=budget, draws=Draws("packs", attempt)))
        for attempt in range(attempts)
    ]
    fewest = min(map(count_packs, plans))
    return [plan for plan in plans if count_packs(plan) == fewest]


def _fuller_sorted_plan(histogram: Mapping[int, int], budget: int, packs: int) -> PackPlan | None:
    """Return a plan that needs clearly fewer than `packs` packs, if packing in sorted order finds one.

    Random packs leave gaps when the samples are large and have few distinct sizes.
    """
    lower_bound = max(
        ceil_divide(_count_tokens(histogram), budget), ceil_divide(sum(histogram.values()), MAX_SAMPLES)
    )
    best = None
    # The tightest pack may use up small samples that later packs need, so plain greedy packing is tried too.
    for tries in (1, 1 + _TRIES_PER_ROUND // len(histogram)):
        must_beat = packs - packs // _WORTH_SORTING
        if must_beat <= lower_bound:
            break
        plan = _plan(histogram, partial(_sorted_packs, budget=budget, tries=tries))
        if count_packs(plan) < must_beat:
            best = plan
            packs = count_packs(plan)
    return best


def _evened_plans(histogram: Mapping[int, int], budget: int, packs: int) -> list[PackPlan]:
    """Try to fill as many packs under a lower budget, so that a small dataset has no nearly empty pack."""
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
    """The sizes of the samples that are not in a pack yet."""

    def __init__(self, counts: Mapping[int, int]) -> None:
        self.counts = Counter(counts)
        self.sizes = sorted(size for size, count in counts.items() if count)

    def largest_up_to(self, limit: int) -> int:
        """Return the largest size that does not exceed `limit`, or 0 if there is none."""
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
        """Yield random sizes that the pool still has, in proportion to their counts, until it is empty."""
        while self.sizes:
            items = [size for size in self.sizes for _ in range(self.counts[size])]
            for size in draws.shuffled(items):
                if self.counts[size]:
                    yield size


def _plan(histogram: Mapping[int, int], pack_all: Callable[[_Pool], Iterable[_Pack]]) -> PackPlan:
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
            pattern = PackPattern(tuple(Counter(pack).items()), copies * divisor)
            plan.append(pattern)
            left.subtract({size: samples * pattern.repeats for size, samples in pattern.slots})
    return plan


class _OpenPack:
    """A pack that is being filled.

    It starts with the pool's largest item. Otherwise the large items would be left for the last packs, with
    no small ones to fill the gaps.
    """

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
        """Keep adding the largest item that fits and is no larger than `largest`."""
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
    """Yield tight packs, each as often as the pool allows. With one try, this is first-fit decreasing."""
    while pool.sizes:
        pack = _tightest_pack(pool, budget, tries)
        copies = min(pool.counts[size] // samples for size, samples in Counter(pack).items())
        for size in pack * copies:
            pool.take(size)
        yield from [pack] * copies


def _tightest_pack(pool: _Pool, budget: int, tries: int) -> _Pack:
    """Return the fullest of the first `tries` packs in a depth-first search. The pool is left unchanged."""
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
