"""Decides which records are in the pack at each position. Cursors depend on the results.

Records that can fill each other's slots form a *group*. A group is one bucket or, with `mix_shapes`, all the
buckets whose samples have the same number of tokens. Each group's slots are numbered from 0, pattern after
pattern. In each pass, one keyed permutation orders the packs, and another for each group assigns records to
its slots. A pass therefore has every record once, and any pack can be found without computing earlier ones.
"""

import operator
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from batchproto.stream.streams import TOKENS_MARK
from batchserver.core.digests import digest_of
from batchserver.core.errors import ConfigError
from batchserver.core.packing import Packing
from batchserver.datasets.orders import Key, OrderOfPacks, permutation
from batchserver.datasets.packs import planner
from batchserver.datasets.records.indexed import IndexedSource, qualified
from batchserver.pipelines.base import Pipeline


class RecordGroup:
    def __init__(self, tokens: int, buckets: Sequence[range], slots: Mapping[range, range]) -> None:
        self.tokens = tokens
        """The number of tokens in each of the group's records."""
        self.buckets = buckets
        """The numbers of the records in each of the group's buckets."""
        self._slots = [slots.get(numbers, numbers) for numbers in buckets]
        self._starts = [0, *accumulate(map(len, self._slots))]
        self.count = self._starts[-1]

    def record(self, index: int) -> int:
        bucket = bisect_right(self._starts, index) - 1
        return self._slots[bucket][index - self._starts[bucket]]


class GroupSlots(NamedTuple):
    """The slots that one group has in one pattern."""

    group: int
    samples: int
    """The number of slots in each of the pattern's packs."""
    first: int
    """The number of the first slot, which is how many slots the group has in earlier patterns."""


class _Arrangement:
    """A plan with its slots numbered."""

    def __init__(self, plans: Iterable[tuple[planner.PackPlan, Mapping[int, int]]]) -> None:
        """Each plan comes with a mapping from its sizes to the numbers of their groups."""
        self.patterns: list[list[GroupSlots]] = []
        self.first_packs = [0]
        numbered: Counter[int] = Counter()
        for plan, group_of in plans:
            for pattern in plan:
                self.patterns.append([])
                self.first_packs.append(self.first_packs[-1] + pattern.repeats)
                for size, samples in pattern.slots:
                    group = group_of[size]
                    self.patterns[-1].append(GroupSlots(group, samples, numbered[group]))
                    numbered[group] += samples * pattern.repeats

    def slots(self, pack: int) -> Iterator[tuple[int, range]]:
        """Yield each group in the pack, with the numbers of its slots there."""
        pattern = bisect_right(self.first_packs, pack) - 1
        repeat = pack - self.first_packs[pattern]
        for group, samples, first in self.patterns[pattern]:
            yield group, range(first + repeat * samples, first + (repeat + 1) * samples)


class Packs:
    """The planned packs of one source. `PackOrder` orders them and assigns records to their slots."""

    def __init__(
        self, buckets: Sequence[tuple[int, range]], packing: Packing, slots: Mapping[range, range] = {}
    ) -> None:
        """For each bucket, `buckets` holds the tokens of one sample and the numbers of the records.

        In a weighted order, `slots` maps those numbers to the ones that are packed in their place.
        """
        self.bucket_tokens = [tokens for tokens, _ in buckets]
        buckets = [(tokens, numbers) for tokens, numbers in buckets if slots.get(numbers, numbers)]
        if packing.mix_shapes:
            by_tokens = defaultdict(list)
            for tokens, numbers in buckets:
                by_tokens[tokens].append(numbers)
            self.groups = [RecordGroup(tokens, by_tokens[tokens], slots) for tokens in sorted(by_tokens)]
            histogram = {group.tokens: group.count for group in self.groups}
            group_of = {group.tokens: number for number, group in enumerate(self.groups)}
            plans = planner.plan_mixed(histogram, packing.tokens)
            self.arrangements = [_Arrangement([(plan, group_of)]) for plan in plans]
        else:
            self.groups = [RecordGroup(tokens, [numbers], slots) for tokens, numbers in buckets]
            of_buckets = [
                (planner.plan_one_size(group.tokens, group.count, packing.tokens), {group.tokens: number})
                for number, group in enumerate(self.groups)
            ]
            self.arrangements = [_Arrangement(of_buckets)]
        self.length = self.arrangements[0].first_packs[-1]
        self.tokens = sum(group.tokens * group.count for group in self.groups)
        """The total number of tokens in all records."""
        sizes = [sum(slots.samples for slots in pattern) for pattern in self._patterns()]
        self.fewest_samples = min(sizes)
        self.most_samples = max(sizes)

    def heaviest(self, weights: Mapping[int, float]) -> float:
        """Return the weight of the heaviest pack. `weights` maps a sample's tokens to its weight."""
        return max(
            sum(slots.samples * weights[self.groups[slots.group].tokens] for slots in pattern)
            for pattern in self._patterns()
        )

    def _patterns(self) -> Iterator[list[GroupSlots]]:
        """Yield every pattern that a pack of any pass can have."""
        for arrangement in self.arrangements:
            yield from arrangement.patterns


class PackOrder(OrderOfPacks):
    def __init__(self, packs: Packs, shuffle: bool, run: int) -> None:
        self._packs = packs
        self._shuffle = shuffle
        self._run = run
        self.length = packs.length

    def records(self, key: Key, earlier_passes: int, position: int) -> list[int]:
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
        records: list[int] = []
        for group, slots in arrangement.slots(pack):
            shuffled = permutation(groups[group].count, self._run, (*key, "group", group))
            records += map(groups[group].record, shuffled.take(slots))
        return records


def order_name(packing: Packing) -> str:
    """Return packing's part of the order's name. It omits defaults, so new keys change no name."""
    keys = packing.model_dump(exclude_defaults=True)
    return " ".join([f"packs/{planner.VERSION}", *(f"{key}={int(keys[key])}" for key in sorted(keys))])


def described_fingerprint(source: IndexedSource, packs: Packs, packing: Packing) -> str:
    """Return the snapshot's fingerprint, plus a digest of the tokens if the pipeline has its own count.

    Those counts decide the order, so a cursor must stop matching when they change. They cannot be part of
    the order's name, because that name must stay the same when buckets or sources are added.
    """
    assert source.snapshot is not None
    if packs.bucket_tokens == [_usual_tokens(bucket, packing) for bucket in source.snapshot.buckets]:
        return source.fingerprint
    return f"{source.fingerprint}{TOKENS_MARK}{digest_of(packs.bucket_tokens)[:8]}"


def _usual_tokens(bucket: tuple[int, ...], packing: Packing) -> int | None:
    """Count the tokens as if the bucket were (height, width) or (frames, height, width)."""
    if len(bucket) not in (2, 3):
        return None
    *frames, height, width = bucket
    try:
        return packing.tokens_of(height, width, *frames)
    except ConfigError:
        return None


def plan_source(
    source: IndexedSource, pipeline: Pipeline, packing: Packing, slots: Mapping[range, range] = {}
) -> Packs:
    """Plan a source's packs. If a bucket's samples cannot be packed, the `ConfigError` names it."""
    if source.snapshot is None or source.buckets is None:
        raise ConfigError(
            "packing: a sample's tokens come from its bucket, and the pipeline gives none; "
            "add buckets, or remove `packing`"
        )
    buckets = []
    for bucket, numbers in source.numbers_by_bucket().items():
        try:
            buckets.append((_checked_tokens(bucket, pipeline, packing), numbers))
        except ConfigError as error:
            (entry,) = source.entries([numbers.start])
            records = f"with {qualified(source.name, entry.name)}"
            if len(numbers) > 1:
                records += f" and {len(numbers) - 1:,} more"
            raise ConfigError(f"packing: bucket {'x'.join(map(str, bucket))} ({records}): {error}") from None
    return Packs(buckets, packing, slots)


def _checked_tokens(bucket: tuple[int, ...], pipeline: Pipeline, packing: Packing) -> int:
    try:
        tokens = operator.index(pipeline.bucket_tokens(bucket, packing))
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"bucket_tokens did not return a whole number: {error!r:.300}; correct it"
        ) from error
    if tokens < 1:
        raise ConfigError(f"bucket_tokens returned {tokens}; it must return 1 or more")
    if tokens > packing.tokens:
        raise ConfigError(
            f"a sample has {tokens:,} tokens, and a pack may have {packing.tokens:,}; "
            "raise packing.tokens, make the bucket smaller, or filter its records out"
        )
    return tokens
