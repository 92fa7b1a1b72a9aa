"""The stages that compute: prepare, sample, render, map and collate. The package's docstring has an overview.

`Builder.make_samples` wraps each loaded record in a `Sample`, and the stages update the samples in place.
`Builder.collate` then joins them.

A pipeline that plans its pictures gets the samples in *runs* of neighbours, and each stage works through a
whole run before the next one starts. Runs exist for speed. Their draws and geometry are computed as arrays.
Also, decoding and resampling overwrite the CPU's caches and branch history, so the Python code that follows
is three times as slow, and a run pays that cost only once. A run ends before its images take much memory.

`_StageRunner` is the only code that calls a stage on a record, and it decides what an exception means:

- `BadRecord` marks the sample as bad. The other records carry on.
- `DamagedEntry` marks it to be loaded again.
- `ReadError` passes through, so that the client retries the batch.
- Anything else becomes `BuildFailed`, which names the record.
"""

import dataclasses
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning, DataWarnings
from batchproto.encoding import encode
from batchproto.errors import Unsendable
from batchproto.rpc import text_bytes
from batchserver.config.schema import DatasetConfig
from batchserver.core.data_warnings import collecting
from batchserver.core.draws import BatchDraws, BatchScope, Visit
from batchserver.core.errors import (
    BadRecord,
    BatchServerError,
    BuildFailed,
    ConfigError,
    ReadError,
    UnequalShapes,
)
from batchserver.core.ranged import raise_if_a_read_failed, ranged_reads
from batchserver.core.records import Record
from batchserver.core.settings import import_object
from batchserver.datasets.batches.loading import Loaded
from batchserver.datasets.batches.observer import NO_OBSERVER, Observer
from batchserver.datasets.cache.entries import DamagedEntry, Prepared
from batchserver.datasets.cache.prepared import PreparedCache
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.hooks import PipelineHooks, Planned, hooks_of, is_built_in, renders_late

RUN_PIXELS = 8 << 20
"""A run ends once the images of its samples have this many pixels, in case they are in memory."""
RUN_RECORDS = 32
"""A run also ends once it has prepared this many records, since `prepare` may make other large values."""


class _Noted(list[DataWarning]):
    """A sample's data warnings. It is much cheaper to create than `DataWarnings`."""

    add = list.append


class Sample:
    """One record on its way through the stages."""

    __slots__ = (
        "added_keys",
        "error",
        "index",
        "is_cache_hit",
        "name",
        "record",
        "value",
        "visit",
        "warnings",
    )

    def __init__(self, record: Loaded, index: int = 0) -> None:
        self.record = record
        self.index = index
        """The sample's place among those that are made together."""
        self.name = record.full_name
        self.value: Any = None
        """The result of the latest stage."""
        self.error: BadRecord | DamagedEntry | None = None
        """Why the record is bad, or None while it is good. `make_samples` returns no `DamagedEntry`."""
        self.warnings: _Noted | DataWarnings = _Noted()
        self.is_cache_hit = False
        self.added_keys: Sequence[Any] = ()
        """The keys that `map` added, which the pipeline's `collate` may not know."""
        self.visit: Visit
        content = record.content
        if isinstance(content, Prepared):
            self.is_cache_hit = True
            self.value = content.value
            self.warnings = _Noted(content.warnings)
        elif isinstance(content, BadRecord):
            self.error = content

    def counted_warnings(self) -> list[DataWarning]:
        """Return the data warnings, each counted once however often the pipeline noted it for this record."""
        return [dataclasses.replace(warning, count=1) for warning in DataWarnings(self.warnings)]


@dataclass(frozen=True)
class Built:
    """A finished batch."""

    batch: Any
    header: pb.Header
    """The records' names and positions, data warnings and cache hits. `Dataset.build` adds substitutions."""
    arrays_as_tensors: bool
    collate_seconds: float

    def encode(self, request: pb.BatchRequest) -> list[np.ndarray]:
        """Describe the batch's structure in the header, and return its buffers."""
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


class _StageRunner(collecting):
    """Calls stages on records, and attributes each crash, data warning and exception to its record.

    It must be entered as a context manager first.
    """

    def __init__(self, observer: Observer) -> None:
        super().__init__(_Noted())
        self._observer = observer
        self._current: Sample | None = None

    def apply(self, stage: Callable[[Sample], None], run: Iterable[Sample]) -> None:
        for sample in run:
            if sample.error is not None:
                continue
            if sample is not self._current:
                self._current = sample
                self.warnings = sample.warnings
                self.record = sample.name
                self._observer.before_record(sample.name)
            try:
                stage(sample)
            except DamagedEntry:
                sample.error = DamagedEntry()
            except BadRecord as error:
                # The error is copied, because its traceback would keep the record's pixels in memory.
                sample.error = BadRecord(str(error))
                sample.value = None
            except ReadError:
                raise
            except (Exception, SystemExit) as error:
                raise _blame(f"record {sample.name}", error) from error


class Builder:
    """Runs a dataset's pipeline. Calls must not overlap, except while one is inside `Observer.reading`."""

    def __init__(self, config: DatasetConfig, cache: PreparedCache | None) -> None:
        self._pipeline = config.pipeline
        self._hooks = hooks_of(config.pipeline)
        self._cache = cache
        self._has_ranged_fields = bool(config.pipeline.needs().ranged)
        packing = config.settings.packing
        self.mixes_shapes = packing is not None and packing.mix_shapes
        pipeline = config.pipeline
        self._renders = renders_late(pipeline)
        # Users' code gets ordinary contiguous arrays, and the samples of a mixed pack are not stacked.
        self._stacks = is_built_in(pipeline, "collate") and not pipeline.map and not self.mixes_shapes
        self._may_sample_at_once = (
            type(self._hooks).samples_at_once is not PipelineHooks.samples_at_once
            and is_built_in(pipeline, "prepare", "sample")
            and not (cache or pipeline.map)
        )
        self._map_function: Any = None
        if config.pipeline.map:
            self._map_function = import_object(config.pipeline.map)
            if not callable(self._map_function):
                raise ConfigError(f"map: {config.pipeline.map} is not a function")

    def make_samples(
        self, records: Sequence[Loaded], seed: int, epoch: int, observer: Observer = NO_OBSERVER
    ) -> list[Sample]:
        """Run every stage before collate. Each record gives one sample, with `error` set if it is bad."""
        samples = [Sample(record, index) for index, record in enumerate(records)]
        if self._may_sample_at_once and self._sample_at_once(samples):
            return samples
        render = self._renderer(len(samples))
        self._run_stages(samples, seed, epoch, render, observer)
        for damaged in [sample for sample in samples if isinstance(sample.error, DamagedEntry)]:
            assert damaged.record.reload
            warnings = DataWarnings()
            with observer.reading():
                (record,) = damaged.record.reload([damaged.record.pick], warnings, observer)
            samples[damaged.index] = again = Sample(record, damaged.index)
            for warning in warnings:
                again.warnings.add(warning)
            self._run_stages([again], seed, epoch, render, observer)
        return samples

    def fill_cache(self, record: Loaded) -> None:
        """Run only the prepare stage, on a record that was not in the cache. It may raise `BadRecord`."""
        sample = Sample(record)
        runner = _StageRunner(NO_OBSERVER)
        with ranged_reads(), runner:
            runner.apply(self._prepare, [sample])
        if sample.error is not None:
            raise sample.error

    def _sample_at_once(self, samples: list[Sample]) -> bool:
        """Offer the whole batch to the pipeline, and return whether it made the samples."""
        records = [sample.record.content for sample in samples]
        if not all(isinstance(record, Record) for record in records):
            return False
        values = self._hooks.samples_at_once(cast(list[Record], records))
        if values is None:
            return False
        for sample, value in zip(samples, values, strict=True):
            sample.value = value
        return True

    def _renderer(self, count: int) -> Callable[[Sample], None] | None:
        """Return the render stage for a batch of `count` samples, if the pipeline has that stage."""
        if not self._renders:
            return None
        from batchserver.imaging.stacks import Stacks  # Imported late, as only image pipelines need it.

        # A single sample is usually a substitute, which is copied into another batch.
        stacks = Stacks(count, self._hooks.layout_of if self._stacks and count > 1 else lambda key: None)
        return lambda sample: stacks.render(sample.value, sample.index)

    def _run_stages(
        self,
        samples: list[Sample],
        seed: int,
        epoch: int,
        render: Callable[[Sample], None] | None,
        observer: Observer,
    ) -> None:
        visits = []
        for sample in samples:
            record = sample.record
            if not isinstance(record.content, BadRecord):
                pick = record.pick
                sample.visit = Visit(
                    seed, epoch, pick.position, record.name, record.content.metadata, pick.slot
                )
                visits.append(sample.visit)
        runner = _StageRunner(observer)
        with runner, BatchDraws(visits):
            if not self._has_ranged_fields:
                self._run_in_runs(samples, render, runner)
                return
            # Such a field, usually a video, is read from storage while the pipeline uses it. Each record
            # gets its own `ranged_reads` block, which frees the fetched bytes and raises any failed read.
            for sample in samples:
                with ranged_reads(partial(observer.reading, sample.name)):
                    self._run_in_runs([sample], render, runner)

    def _run_in_runs(
        self, samples: list[Sample], render: Callable[[Sample], None] | None, runner: _StageRunner
    ) -> None:
        if render is None:
            runner.apply(self._sample_and_map, samples)
            return
        for run in self._prepared_runs(samples, runner):
            planned = self._plan_all([sample.value for sample in run], [sample.visit for sample in run])
            unfinished = []
            for sample in reversed(run):
                sample.value = planned.pop()  # Only the sample may keep its images alive.
                if callable(sample.value):
                    unfinished.append(sample)
            runner.apply(self._finish_plan, reversed(unfinished))
            runner.apply(render, run)
            if self._map_function is not None:
                runner.apply(self._map, run)

    def _plan_all(self, prepared: list[Any], visits: list[Visit]) -> list[Planned]:
        try:
            return self._hooks.plan_all(prepared, visits)
        except Exception:
            # A user's `prepare` may have returned anything. Plan each sample alone, to find the one to blame.
            return PipelineHooks.plan_all(self._hooks, prepared, visits)

    def _prepared_runs(self, samples: list[Sample], runner: _StageRunner) -> Iterator[list[Sample]]:
        """Run the prepare stage, and yield the good samples of each run as soon as it is complete."""
        from batchserver.imaging.stacks import source_pixels

        run: list[Sample] = []
        pixels = prepared = 0
        for sample in samples:
            if not sample.is_cache_hit:
                runner.apply(self._prepare, (sample,))
                prepared += 1
            if sample.error is None:
                run.append(sample)
                pixels += source_pixels(sample.value)
            if run and (pixels >= RUN_PIXELS or prepared >= RUN_RECORDS):
                yield run
                run, pixels, prepared = [], 0, 0
        if run:
            yield run

    def _prepare(self, sample: Sample) -> None:
        record = sample.record
        content = cast(Record, record.content)
        sample.value = self._hooks.settle_prepared(self._pipeline.prepare(content))
        if self._cache and record.origin is not None:
            # The pipeline may have caught a failed read, and what it then returned must not be cached.
            raise_if_a_read_failed()
            prepared = Prepared(record.name, content.metadata, sample.value)
            sample.value = self._cache.keep(record.pick, record.origin, prepared, sample.warnings)

    def _finish_plan(self, sample: Sample) -> None:
        sample.value = sample.value()

    def _sample_and_map(self, sample: Sample) -> None:
        if not sample.is_cache_hit:
            self._prepare(sample)
        sample.value = self._pipeline.sample(sample.value, sample.visit)
        if self._map_function is not None:
            self._map(sample)

    def _map(self, sample: Sample) -> None:
        visit = sample.visit
        metadata = {**visit.metadata, "source": sample.record.pick.source.name}

        def call(value: Any) -> Any:
            mapped = self._map_function(value, metadata, visit.draws("map").numpy())
            if mapped is None:
                raise BatchServerError(f"map {self._pipeline.map} returned None; return the sample")
            return mapped

        keys_before = set(sample.value) if isinstance(sample.value, dict) else None
        sample.value = self._hooks.apply_map(call, sample.value, visit)
        if keys_before is not None and isinstance(sample.value, dict):
            sample.added_keys = [key for key in sample.value if key not in keys_before]

    def collate(
        self,
        samples: list[Sample],
        address: pb.Address,
        warnings: DataWarnings,
        observer: Observer = NO_OBSERVER,
    ) -> Built:
        """Join good samples into a batch. `warnings` has the data warnings that belong to no sample."""
        observer.before_collate()
        started = time.perf_counter()
        scope = BatchScope(address.seed, address.epoch, address.offset, len(samples), self.mixes_shapes)
        with ranged_reads(observer.reading):
            try:
                with collecting(warnings):
                    samples = [samples[index] for index in self._hooks.arrange(scope)]
                    batch = self._pipeline.collate([sample.value for sample in samples], scope)
                    _collate_added_keys(batch, samples, scope)
            except ReadError:
                raise
            except (Exception, SystemExit) as error:
                culprit = batch_name(address)
                if isinstance(error, UnequalShapes):
                    names = [sample.name for i, sample in enumerate(samples) if i in error.samples]
                    culprit = f"records {' and '.join(names)}, in {culprit}"
                raise _blame(culprit, error) from error
        for sample in samples:
            if sample.warnings:
                warnings.update(sample.counted_warnings())
        header = pb.Header(
            doubts=[warning.to_message() for warning in warnings],
            names=[text_bytes(sample.name) for sample in samples],
            positions=[sample.record.pick.position for sample in samples],
            cache_hits=sum([sample.is_cache_hit for sample in samples]),
        )
        return Built(batch, header, self._pipeline.arrays_as_tensors, time.perf_counter() - started)


def batch_name(address: pb.Address) -> str:
    return f"the batch at position {address.offset} of epoch {address.epoch}"


def _collate_added_keys(batch: Any, samples: list[Sample], scope: BatchScope) -> None:
    """Add to the batch each key that `map` added and that the pipeline's `collate` left out."""
    if not isinstance(batch, dict):
        return
    for key in dict.fromkeys(key for sample in samples for key in sample.added_keys):
        if key not in batch:
            values = [sample.value.get(key) for sample in samples]
            batch[key] = default_collate(values, f"sample[{key!r}]", stack=not scope.mix_shapes)


def _blame(culprit: str, error: BaseException) -> BuildFailed:
    """Describe a pipeline's failure. An unexpected error gets its traceback, without this module's frames."""
    if isinstance(error, BatchServerError):
        return BuildFailed(f"{culprit}: {error}")
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
    return BuildFailed(f"{culprit} raised {error!r:.500}\n{''.join(report.format())}")
