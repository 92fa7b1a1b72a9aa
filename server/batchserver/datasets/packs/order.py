"""Which records stand in the pack at each position. Part of the cursor format.

Records that can take one another's slots form a group: a bucket, or with `mix_shapes` all buckets of equally
many tokens. A plan numbers each group's slots from 0, pattern after pattern. In each pass one keyed
permutation orders the packs, and one for each group fills its slots. So a pass has every record once, and
any pack is found without looking at those before it.
"""

import operator
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from batchproto.stream.streams import TOKENS_MARK
from batchserver.core.digests import digest_of
from batchserver.core.errors import ConfigError
from batchserver.core.packing import Packing
from batchserver.datasets.orders import Key, permutation
from batchserver.datasets.packs import planner
from batchserver.datasets.records.indexed import IndexedSource, qualified
from batchserver.pipelines.base import Pipeline


class Group:
    def __init__(self, tokens: int, buckets: Sequence[range]) -> None:
        self.tokens = tokens
        """Of each of its records."""
        self.buckets = buckets
        """The numbers of its records."""
        self._starts = [0, *accumulate(map(len, buckets))]
        self.count = self._starts[-1]

    def record(self, index: int) -> int:
        bucket = bisect_right(self._starts, index) - 1
        return self.buckets[bucket][index - self._starts[bucket]]


class Slots(NamedTuple):
    """One group's part in a pattern."""

    group: int
    samples: int
    """In each of the pattern's packs."""
    first: int
    """The group's slots in earlier patterns."""


class _Arrangement:
    """A plan with its slots numbered."""

    def __init__(self, plans: Iterable[tuple[planner.Plan, Mapping[int, int]]]) -> None:
        """Each plan comes with the group that each of its sizes stands for."""
        self.patterns: list[list[Slots]] = []
        self.first_packs = [0]
        numbered: Counter[int] = Counter()
        for plan, group_of in plans:
            for pattern in plan:
                self.patterns.append([])
                self.first_packs.append(self.first_packs[-1] + pattern.repeats)
                for size, samples in pattern.slots:
                    group = group_of[size]
                    self.patterns[-1].append(Slots(group, samples, numbered[group]))
                    numbered[group] += samples * pattern.repeats

    def slots(self, pack: int) -> Iterator[tuple[int, range]]:
        """Each group in the pack, with the numbers of its slots there."""
        pattern = bisect_right(self.first_packs, pack) - 1
        repeat = pack - self.first_packs[pattern]
        for group, samples, first in self.patterns[pattern]:
            yield group, range(first + repeat * samples, first + (repeat + 1) * samples)


class Packs:
    """The packs of one source, in no order yet."""

    def __init__(self, buckets: Sequence[tuple[int, range]], packing: Packing) -> None:
        """`buckets` has the tokens of each bucket's records, and their numbers."""
        if packing.mix_shapes:
            by_tokens = defaultdict(list)
            for tokens, numbers in buckets:
                by_tokens[tokens].append(numbers)
            self.groups = [Group(tokens, by_tokens[tokens]) for tokens in sorted(by_tokens)]
            histogram = {group.tokens: group.count for group in self.groups}
            group_of = {group.tokens: number for number, group in enumerate(self.groups)}
            plans = planner.plan_mixed(histogram, packing.tokens)
            self.arrangements = [_Arrangement([(plan, group_of)]) for plan in plans]
        else:
            self.groups = [Group(tokens, [numbers]) for tokens, numbers in buckets]
            of_buckets = [
                (planner.plan_one_size(group.tokens, group.count, packing.tokens), {group.tokens: number})
                for number, group in enumerate(self.groups)
            ]
            self.arrangements = [_Arrangement(of_buckets)]
        self.bucket_tokens = [tokens for tokens, _ in buckets]
        self.length = self.arrangements[0].first_packs[-1]
        self.tokens = sum(group.tokens * group.count for group in self.groups)
        """Of all records together."""
        sizes = [sum(slots.samples for slots in pattern) for pattern in self._patterns()]
        self.fewest_samples = min(sizes)
        self.most_samples = max(sizes)

    def heaviest(self, weights: Mapping[int, float]) -> float:
        """The most that any pack weighs, given the weight of a sample by its tokens."""
        return max(
            sum(slots.samples * weights[self.groups[slots.group].tokens] for slots in pattern)
            for pattern in self._patterns()
        )

    def _patterns(self) -> Iterator[list[Slots]]:
        """Every pack of every pass is made to one of these."""
        for arrangement in self.arrangements:
            yield from arrangement.patterns


class PackOrder:
    def __init__(self, packs: Packs, shuffle: bool, run: int) -> None:
        self._packs = packs
        self._shuffle = shuffle
        self._run = run
        self.length = packs.length

    def records(self, key: Key, earlier_passes: int, position: int) -> list[int]:
        """Slot by slot, the pack at `position` of the pass named by `key`."""
        groups = self._packs.groups
        arrangements = self._packs.arrangements
        if not self._shuffle:
            return [
                groups[group].record(slot)
                for group, slots in arrangements[0].slots(position)
                for slot in slots
            ]
        arrangement = arrangements[earlier_passes % len(arrangements)]
        pack = permutation(self.length, 1, (*key, "packs"))[position]
        records = []
        for group, slots in arrangement.slots(pack):
            shuffled = permutation(groups[group].count, self._run, (*key, "group", group))
            records += [groups[group].record(shuffled[slot]) for slot in slots]
        return records


def order_name(packing: Packing) -> str:
    """Its part in the name that cursors hold. Keys at their defaults are left out, as later ones must be."""
    keys = packing.model_dump(exclude_defaults=True)
    return " ".join([f"packs/{planner.VERSION}", *(f"{key}={int(keys[key])}" for key in sorted(keys))])


def described_fingerprint(source: IndexedSource, packs: Packs, packing: Packing) -> str:
    """The snapshot's fingerprint, and after it a digest of tokens that do not follow from `packing` alone.

    A pipeline's own count decides the order, but cannot be part of the order's name, which must outlast new
    buckets and sources. Here a cursor still holds it, and does not fit once it has changed.
    """
    assert source.snapshot is not None
    if packs.bucket_tokens == [_usual_tokens(bucket, packing) for bucket in source.snapshot.buckets]:
        return source.fingerprint
    return f"{source.fingerprint}{TOKENS_MARK}{digest_of(packs.bucket_tokens)[:8]}"


def _usual_tokens(bucket: tuple[int, ...], packing: Packing) -> int | None:
    """If the bucket were (height, width) or (frames, height, width)."""
    if len(bucket) not in (2, 3):
        return None
    *frames, height, width = bucket
    try:
        return packing.tokens_of(height, width, *frames)
    except ConfigError:
        return None


def plan_source(source: IndexedSource, pipeline: Pipeline, packing: Packing) -> Packs:
    """Raises `ConfigError`, with the bucket, if its samples cannot be packed."""
    if source.snapshot is None or source.buckets is None:
        raise ConfigError(
            "packing: a sample's tokens come from its bucket, and the pipeline gives none; "
            "add buckets, or remove `packing`"
        )
    buckets = []
    for bucket, (start, end) in zip(source.snapshot.buckets, pairwise(source.buckets.starts), strict=True):
        try:
            buckets.append((_checked_tokens(bucket, pipeline, packing), range(start, end)))
        except ConfigError as error:
            (entry,) = source.entries([start])
            records = f"with {qualified(source.name, entry.name)}"
            if end - start > 1:
                records += f" and {end - start - 1:,} more"
            raise ConfigError(f"packing: bucket {'x'.join(map(str, bucket))} ({records}): {error}") from None
    return Packs(buckets, packing)


def _checked_tokens(bucket: tuple[int, ...], pipeline: Pipeline, packing: Packing) -> int:
    try:
        tokens = operator.index(pipeline.bucket_tokens(bucket, packing))
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"bucket_tokens gave no whole number: {error!r:.300}; correct it") from error
    if tokens < 1:
        raise ConfigError(f"bucket_tokens gave {tokens}; make it give 1 or more")
    if tokens > packing.tokens:
        raise ConfigError(
            f"a sample has {tokens:,} tokens, and a pack may have {packing.tokens:,}; "
            "raise packing.tokens, make the bucket smaller, or filter its records out"
        )
    return tokens
