"""Replaces the bad records of one batch. Cursors depend on these draws, so they must never change.

A bad or denied record is replaced by the first good one among these candidates:

1. Up to 32 random records of the same source and bucket. The draws depend on the seed, epoch and position.
   A weighted order draws them by weight, and a sampler's order draws them from the epoch's records.
2. The good records of the same batch. In a pack of mixed shapes only those of the same bucket count, and if
   there are none, the pack is served without that sample.

If the batch is still incomplete, it is replaced as a whole. Up to 32 other batches of the dataset are tried,
and their own bad records are replaced in the same way. If none can be completed, the request fails.

A candidate goes through the same stages as any record, so it may come from the cache or be added to it. It
takes over the bad record's position, and with it that position's random draws.

Every choice depends only on the address and on which records are bad, so all servers build the same batch.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from batchproto import batch_pb2 as pb
from batchproto.rpc import text_bytes
from batchserver.core.draws import Visit
from batchserver.core.errors import BuildFailed
from batchserver.datasets.addressing import Pick
from batchserver.datasets.batches.building import Sample

MAX_SUBSTITUTES = 32
MAX_OTHER_BATCHES = 32
_MAX_REASON_LENGTH = 500


class _Attempts:
    """The records that have been tried for one sample of the batch."""

    def __init__(self, first: Sample) -> None:
        self.pick = first.record.pick
        self.good: Sample | None = None
        self.failures: dict[str, pb.Substitution] = {}
        """Each record that was bad, by name. The `replacement` is filled in by `substitutions`."""
        self.add(first)

    def add(self, sample: Sample) -> None:
        if sample.error is None:
            self.good = sample
            return
        reason = str(sample.error)[:_MAX_REASON_LENGTH].encode(errors="replace").decode()
        self.failures[sample.name] = pb.Substitution(
            name=text_bytes(sample.name), reason=reason, denied=sample.record.is_denied
        )

    def substitutions(self, replacement: Sample | None) -> Iterable[pb.Substitution]:
        for failure in self.failures.values():
            failure.replacement = text_bytes(replacement.name if replacement else "")
        return self.failures.values()


class Substitutes:
    """Finds the substitutes for one batch."""

    def __init__(
        self, address: pb.Address, samples_of: Callable[[Sequence[Pick]], list[Sample]], mixes_shapes: bool
    ) -> None:
        """`samples_of` loads records and sends them through every stage before collate."""
        self._address = address
        self._samples_of = samples_of
        self._mixes_shapes = mixes_shapes
        self._exhausted: set[tuple[str, range]] = set()
        """The buckets in which all 32 random records were bad. This batch does not draw from them again."""

    def replace_bad(
        self, samples: list[Sample], other_batches: Iterable[Sequence[Pick]]
    ) -> tuple[list[Sample], list[pb.Substitution]]:
        """Return the good samples to collate, and a report of the records that were replaced."""
        own = self._repair(samples)
        others = (
            self._repair(self._samples_of(picks))
            for picks in itertools.islice(other_batches, MAX_OTHER_BATCHES)
        )
        served = next(filter(self._is_complete, itertools.chain([own], others)), None)
        if served is None:
            name, failure = next(item for each in own if not each.good for item in each.failures.items())
            raise BuildFailed(
                f"record {name} is bad ({failure.reason}), and so are {MAX_SUBSTITUTES} substitutes in a row "
                "and every other batch that was tried; list the bad records with `batchserver check --all`"
            )
        good = [attempts.good for attempts in served if attempts.good]
        substitutions: list[pb.Substitution] = []
        if served is not own:
            for attempts, replacement in zip(own, itertools.cycle(good)):
                substitutions += attempts.substitutions(replacement)
        for attempts in served:
            substitutions += attempts.substitutions(attempts.good)
        return good, substitutions

    def _is_complete(self, batch: list[_Attempts]) -> bool:
        is_good = [attempts.good is not None for attempts in batch]
        return all(is_good) or (self._mixes_shapes and any(is_good))

    def _repair(self, samples: list[Sample]) -> list[_Attempts]:
        batch = [_Attempts(sample) for sample in samples]
        for attempts in batch:
            if not attempts.good:
                self._try_in_turn(attempts, self._random_records(attempts.pick))
        for attempts in batch:
            if not attempts.good:
                self._try_in_turn(attempts, self._good_neighbours(attempts.pick, batch))
        return batch

    def _try_in_turn(self, attempts: _Attempts, candidates: Iterable[Pick]) -> None:
        """A candidate is read only after the one before it has failed."""
        for pick in candidates:
            attempts.add(*self._samples_of([pick]))
            if attempts.good:
                return

    def _random_records(self, pick: Pick) -> Iterator[Pick]:
        bucket = _bucket_of(pick)
        if bucket in self._exhausted:
            return
        _, numbers = bucket
        visit = Visit(self._address.seed, self._address.epoch, pick.position, slot=pick.slot)
        draws = visit.draws("substitute")
        for _ in range(MAX_SUBSTITUTES):
            number = (
                pick.pool.substitute(pick.number, draws) if pick.pool else numbers[draws.below(len(numbers))]
            )
            yield dataclasses.replace(pick, number=number)
        self._exhausted.add(bucket)

    def _good_neighbours(self, pick: Pick, batch: list[_Attempts]) -> Iterator[Pick]:
        good = [attempts.good.record.pick for attempts in batch if attempts.good]
        if self._mixes_shapes:
            good = [other for other in good if _bucket_of(other) == _bucket_of(pick)]
        # Each position starts at a different neighbour, so that one record does not fill all the gaps.
        first = pick.position + (pick.slot or 0)
        for index in range(first, first + min(len(good), MAX_SUBSTITUTES)):
            other = good[index % len(good)]
            yield dataclasses.replace(pick, source=other.source, number=other.number)


def _bucket_of(pick: Pick) -> tuple[str, range]:
    """Return the source's name, and the numbers of the records that can replace this one."""
    source = pick.source
    return source.name, source.buckets.around(pick.number) if source.buckets else range(source.count)
