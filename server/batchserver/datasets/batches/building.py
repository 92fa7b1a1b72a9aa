"""From loaded records to a batch: the pipeline's steps, `map` and `collate`.

Only `BadRecord` leads to a substitute (see substitutes.py). A failure of storage passes through as
`ReadError`, and any other failure of a pipeline becomes `BuildFailed`, which names the record.
"""

import dataclasses
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.doubts import Doubt, Doubts
from batchproto.encoding import encode
from batchproto.errors import Unsendable
from batchproto.rpc import text_bytes
from batchserver.config.schema import DatasetConfig
from batchserver.core.doubts import collecting
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import (
    BadRecord,
    BatchServerError,
    BuildFailed,
    ConfigError,
    ReadError,
    UnequalShapes,
)
from batchserver.core.ranged import ranged_reads
from batchserver.core.records import Record
from batchserver.core.settings import import_object
from batchserver.datasets.addressing import Pick
from batchserver.datasets.batches.decoding_ahead import decoded_ahead
from batchserver.datasets.batches.loading import Content, Fetched, Loaded, RecordLoader
from batchserver.datasets.batches.observer import Observer
from batchserver.datasets.batches.substitutes import Candidate, Substitutes
from batchserver.datasets.cache.prepared import Prepared
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.hooks import hooks_of


class Sample(NamedTuple):
    value: Any
    added_keys: list[Any]
    """The keys that `map` added, which the pipeline's `collate` does not know."""
    doubts: Doubts
    record: Loaded

    def counted_doubts(self) -> list[Doubt]:
        """A record counts once in each kind, however often its pipeline looked at it."""
        return [dataclasses.replace(doubt, count=1) for doubt in self.doubts]


@dataclass(frozen=True)
class Built:
    batch: Any
    header: pb.Header
    """Names, positions, substitutions, doubts and cache hits."""
    arrays_as_tensors: bool
    collate_seconds: float

    def encode(self, request: pb.BatchRequest) -> list[np.ndarray]:
        """Describe the batch in the header, and return its buffers."""
        try:
            return encode(
                self.batch,
                self.header.batch,
                arrays_as_tensors=self.arrays_as_tensors,
                encodings=request.encodings,
                held_constants=set(request.constants),
            )
        except Unsendable as error:
            raise BuildFailed(str(error)) from None


class Builder:
    """Calls must not overlap, except while one of them is inside `Observer.reading`."""

    def __init__(self, config: DatasetConfig, loader: RecordLoader) -> None:
        self._pipeline = config.pipeline
        self._loader = loader
        self._substitutes = config.settings.on_error == "substitute" and not config.pipeline.evaluation
        packing = config.settings.packing
        self._mixes_shapes = packing is not None and packing.mix_shapes
        self._hooks = hooks_of(config.pipeline)
        self._decodes_ahead = self._hooks.decodes_images and not loader.needs.ranged
        self._map = None
        if config.pipeline.map:
            self._map = import_object(config.pipeline.map)
            if not callable(self._map):
                raise ConfigError(f"map: {config.pipeline.map} is not a function")

    def build(self, fetched: Fetched, other_batches: Iterable[Sequence[Pick]], observer: Observer) -> Built:
        """One of `other_batches` takes this batch's place if it has no good record."""
        address = fetched.address
        doubts = Doubts(fetched.doubts)

        def load(picks: Sequence[Pick]) -> list[Loaded]:
            with observer.reading():
                return self._loader.load(picks, doubts, observer)

        sample = partial(self._watched_sample, address.seed, address.epoch, observer)
        substitutes = Substitutes(address, sample, load, self._mixes_shapes)
        candidates = self._with_contents(fetched.records, observer)
        samples, substitutions = substitutes.good_samples(candidates, other_batches)
        header = pb.Header(substitutions=substitutions)
        observer.before_collate()
        with ranged_reads(observer.reading):
            return self.collate(samples, fetched.address, header, doubts)

    def sample(self, record: Loaded, seed: int, epoch: int) -> Sample:
        """Raises `BadRecord` if the record needs a substitute."""
        with ranged_reads():
            return self._sample(record, record.content, seed, epoch)

    def _sample(self, record: Loaded, content: Content, seed: int, epoch: int) -> Sample:
        if isinstance(content, BadRecord):
            raise content
        pick = record.pick
        doubts = Doubts()
        try:
            with collecting(doubts, record.full_name):
                prepared = self._prepared(record, content, doubts)
                visit = Visit(seed, epoch, pick.position, record.name, prepared.metadata, pick.slot)
                value = self._pipeline.sample(prepared.value, visit)
                value, added_keys = self._mapped(value, visit, pick)
        except (BadRecord, ReadError):
            raise
        except (Exception, SystemExit) as error:
            raise _blame(f"record {record.full_name}", error) from error
        return Sample(value, added_keys, doubts, record)

    def prepare(self, record: Loaded) -> None:
        """Only the part of `sample` that fills the cache. It raises the same."""
        with ranged_reads():
            content = self._prepared_apart(record)
            if isinstance(content, BadRecord):
                raise content

    def collate(self, samples: list[Sample], address: pb.Address, header: pb.Header, doubts: Doubts) -> Built:
        """Make the batch, and complete its header. `doubts` holds those that belong to no sample."""
        started = time.perf_counter()
        scope = BatchScope(address.seed, address.epoch, address.offset, len(samples), self._mixes_shapes)
        try:
            with collecting(doubts):
                samples = [samples[index] for index in self._hooks.arrange(scope)]
                batch = self._pipeline.collate([sample.value for sample in samples], scope)
                _collate_added_keys(batch, samples, scope)
        except ReadError:
            raise
        except (Exception, SystemExit) as error:
            culprit = batch_name(address)
            if isinstance(error, UnequalShapes):
                names = [sample.record.full_name for i, sample in enumerate(samples) if i in error.samples]
                culprit = f"records {' and '.join(names)}, in {culprit}"
            raise _blame(culprit, error) from error
        for sample in samples:
            if sample.doubts:
                doubts.update(sample.counted_doubts())
        header.doubts.extend(doubt.to_message() for doubt in doubts)
        header.names.extend(text_bytes(sample.record.full_name) for sample in samples)
        header.positions.extend(sample.record.pick.position for sample in samples)
        header.cache_hits = sum(isinstance(sample.record.content, Prepared) for sample in samples)
        return Built(batch, header, self._pipeline.arrays_as_tensors, time.perf_counter() - started)

    def _with_contents(self, records: list[Loaded], observer: Observer) -> Iterator[Candidate]:
        if self._decodes_ahead:
            return decoded_ahead(records, self._hooks, self._prepared_apart, observer)
        return ((record, record.content) for record in records)

    def _prepared_apart(self, record: Loaded) -> Prepared | BadRecord:
        """What `prepare` gives, with its doubts, or why the record is bad."""
        if isinstance(record.content, BadRecord):
            return record.content
        doubts = Doubts()
        try:
            with collecting(doubts, record.full_name):
                prepared = self._prepared(record, record.content, doubts)
        except BadRecord as error:
            return error
        except ReadError:
            raise
        except (Exception, SystemExit) as error:
            raise _blame(f"record {record.full_name}", error) from error
        return dataclasses.replace(prepared, doubts=tuple(doubts)) if doubts else prepared

    def _prepared(self, record: Loaded, content: Prepared | Record, doubts: Doubts) -> Prepared:
        if isinstance(content, Prepared):
            doubts.update(content.doubts)
            return content
        value = self._hooks.settle_prepared(self._pipeline.prepare(content))
        return self._loader.keep(record, Prepared(record.name, content.metadata, value), doubts)

    def _mapped(self, value: Any, visit: Visit, pick: Pick) -> tuple[Any, list[Any]]:
        """The sample after `map`, and the keys that this added."""
        if self._map is None:
            return value, []
        keys_before = set(value) if isinstance(value, dict) else None
        metadata = {**visit.metadata, "source": pick.source.name}
        mapped = self._hooks.apply_map(partial(self._call_map, self._map, metadata, visit), value, visit)
        if keys_before is None or not isinstance(mapped, dict):
            return mapped, []
        return mapped, [key for key in mapped if key not in keys_before]

    def _call_map(self, function: Any, metadata: dict[str, Any], visit: Visit, value: Any) -> Any:
        mapped = function(value, metadata, visit.draws("map").numpy())
        if mapped is None:
            raise BatchServerError(f"map {self._pipeline.map} returned None; return the sample")
        return mapped

    def _watched_sample(
        self, seed: int, epoch: int, observer: Observer, record: Loaded, content: Content
    ) -> Sample:
        """Raises `BadRecord` only if the dataset substitutes bad records."""
        name = record.full_name
        if not record.is_denied:
            observer.before_record(name)
        try:
            if self._loader.needs.ranged:
                with ranged_reads(partial(observer.reading, name)):
                    return self._sample(record, content, seed, epoch)
            return self._sample(record, content, seed, epoch)
        except BadRecord as error:
            if self._substitutes:
                raise
            raise BuildFailed(
                f"record {name} is bad: {error}; repair it, or add it to source.exclude"
            ) from None


def batch_name(address: pb.Address) -> str:
    return f"the batch at position {address.offset} of epoch {address.epoch}"


def _collate_added_keys(batch: Any, samples: list[Sample], scope: BatchScope) -> None:
    """What `map` added reaches the trainer even if the pipeline's `collate` leaves it out."""
    if not isinstance(batch, dict):
        return
    for key in dict.fromkeys(key for sample in samples for key in sample.added_keys):
        if key not in batch:
            values = [sample.value.get(key) for sample in samples]
            batch[key] = default_collate(values, f"sample[{key!r}]", stack=not scope.mix_shapes)


def _blame(culprit: str, error: BaseException) -> BuildFailed:
    """The failure of a pipeline's code, with the traceback from that code on."""
    if isinstance(error, BatchServerError):
        return BuildFailed(f"{culprit}: {error}")
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
    return BuildFailed(f"{culprit} raised {error!r:.500}\n{''.join(report.format())}")
