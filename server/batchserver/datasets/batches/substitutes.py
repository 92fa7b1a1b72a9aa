"""Replacing the bad records of one batch. The draws are part of the cursor format.

A bad or denied record is replaced by the first of these that is good:

1. Up to 32 records of the same source and bucket, drawn by the key of the visit.
2. A good record of the same batch. In a pack of mixed shapes it must be of the same bucket, and if there is
   none, the pack goes without that sample.
3. If the batch is still incomplete, up to 32 other batches of the dataset, drawn by the key of the step, each
   in place of the whole batch.

Every choice depends only on the address and on which records are bad, so the batch stays a pure function of
its address.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from batchproto import batch_pb2 as pb
from batchproto.rpc import text_bytes
from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord, BuildFailed
from batchserver.datasets.addressing import Pick
from batchserver.datasets.batches.loading import Content, Denied, Loaded

MAX_SUBSTITUTES = 32
MAX_OTHER_BATCHES = 32
_MAX_REASON_LENGTH = 500

Candidate = tuple[Loaded, Content]
"""A record, and what its sample starts from: its own content, or what `prepare` has made of that."""
S = TypeVar("S")


@dataclass
class _Place(Generic[S]):
    """The place of one sample in the batch."""

    record: Loaded
    """The record that the order puts here, or the substitute that has taken its place."""
    sample: S | None = None
    bad: dict[str, BadRecord] = field(default_factory=dict)
    """The records that were tried here and failed, by name."""


class Substitutes(Generic[S]):
    def __init__(
        self,
        address: pb.Address,
        sample: Callable[[Loaded, Content], S],
        load: Callable[[Sequence[Pick]], list[Loaded]],
        mixes_shapes: bool,
    ) -> None:
        """`sample` raises `BadRecord` for a record that needs a substitute."""
        self._address = address
        self._sample = sample
        self._load = load
        self._mixes_shapes = mixes_shapes
        self._exhausted: set[tuple[str, range]] = set()
        """The buckets in which all draws have failed once. They are not drawn from again for this batch."""

    def good_samples(
        self, candidates: Iterable[Candidate], other_batches: Iterable[Sequence[Pick]]
    ) -> tuple[list[S], list[pb.Substitution]]:
        """The batch's samples, and the records that were replaced."""
        own = self._filled(candidates)
        others = (
            self._filled((record, record.content) for record in self._load(picks))
            for picks in itertools.islice(other_batches, MAX_OTHER_BATCHES)
        )
        places = next(filter(self._is_complete, itertools.chain([own], others)), None)
        if places is None:
            name, error = next(iter(next(place.bad for place in own if place.sample is None).items()))
            raise BuildFailed(
                f"record {name} is bad ({_reason(error)}), and so are {MAX_SUBSTITUTES} substitutes in a row "
                "and every other batch that was tried; list the bad records with `batchserver check --all`"
            )
        substitutions = []
        if places is not own:
            replacements = itertools.cycle(place for place in places if place.sample is not None)
            for place in own:
                substitutions += _substitutions(place.bad, next(replacements).record.full_name)
        for place in places:
            if place.bad:
                substitutions += _substitutions(
                    place.bad, "" if place.sample is None else place.record.full_name
                )
        return [place.sample for place in places if place.sample is not None], substitutions

    def _is_complete(self, places: list[_Place[S]]) -> bool:
        has_sample = [place.sample is not None for place in places]
        return all(has_sample) or (self._mixes_shapes and any(has_sample))

    def _filled(self, candidates: Iterable[Candidate]) -> list[_Place[S]]:
        places = []
        for record, content in candidates:
            place: _Place[S] = _Place(record)
            places.append(place)
            if not self._try(place, record, content):
                self._try_in_turn(place, self._draws_from_bucket(record.pick))
        for place in places:
            if place.sample is None:
                self._try_in_turn(place, self._good_neighbours(place.record.pick, places))
        return places

    def _draws_from_bucket(self, pick: Pick) -> Iterator[Pick]:
        bucket = _bucket_of(pick)
        if bucket in self._exhausted:
            return
        _, numbers = bucket
        draws = Visit(self._address.seed, self._address.epoch, pick.position, slot=pick.slot).draws(
            "substitute"
        )
        for _ in range(MAX_SUBSTITUTES):
            yield dataclasses.replace(pick, number=numbers[draws.below(len(numbers))])
        self._exhausted.add(bucket)

    def _good_neighbours(self, pick: Pick, places: list[_Place[S]]) -> Iterator[Pick]:
        good = [place.record.pick for place in places if place.sample is not None]
        if self._mixes_shapes:
            good = [other for other in good if _bucket_of(other) == _bucket_of(pick)]
        # Each place starts at another record, so that no one record fills them all.
        first = pick.position + (pick.slot or 0)
        for index in range(first, first + min(len(good), MAX_SUBSTITUTES)):
            other = good[index % len(good)]
            yield dataclasses.replace(pick, source=other.source, number=other.number)

    def _try_in_turn(self, place: _Place[S], picks: Iterable[Pick]) -> None:
        """Each record is read only when the one before it has failed."""
        for pick in picks:
            (record,) = self._load([pick])
            if self._try(place, record, record.content):
                return

    def _try(self, place: _Place[S], record: Loaded, content: Content) -> bool:
        try:
            place.sample = self._sample(record, content)
        except BadRecord as error:
            # A copy, since the error's traceback holds the record's bytes.
            place.bad[record.full_name] = (Denied if isinstance(error, Denied) else BadRecord)(str(error))
            return False
        place.record = record
        return True


def _bucket_of(pick: Pick) -> tuple[str, range]:
    """The source's name, and the numbers of the records that can take this one's place."""
    source = pick.source
    return source.name, source.buckets.around(pick.number) if source.buckets else range(source.count)


def _reason(error: BadRecord) -> str:
    return str(error)[:_MAX_REASON_LENGTH].encode(errors="replace").decode()


def _substitutions(bad: dict[str, BadRecord], replacement: str) -> list[pb.Substitution]:
    return [
        pb.Substitution(
            name=text_bytes(name),
            replacement=text_bytes(replacement),
            reason=_reason(error),
            denied=isinstance(error, Denied),
        )
        for name, error in bad.items()
    ]
