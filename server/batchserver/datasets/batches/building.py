"""The stages that compute: prepare, decode, sample, map and collate. The package's docstring has an overview.

`Builder.make_samples` wraps each loaded record in a `Sample`, and divides the samples into *runs* of
neighbours. Each stage works through a whole run before the next stage starts, and updates the samples in
place. `Builder.collate` then joins the samples of all runs.

Runs exist for speed. Decoding a JPEG overwrites the CPU's branch history, so the Python code that follows is
three times as slow. If a run's files are decoded in a row, that cost is paid once. Runs are kept short,
because their decoded pixels stay in memory until the sample stage.

`_StageRunner` is the only code that calls a stage on a record, and it decides what an exception means:

- `BadRecord` marks the sample as bad. The other records carry on.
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
from batchserver.core.draws import BatchScope, Visit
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
from batchserver.datasets.cache.entries import Prepared
from batchserver.datasets.cache.prepared import PreparedCache
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.hooks import Undecoded, hooks_of

RUN_BYTES = 6 << 20
"""A run ends once its pixels take this much memory, so that they stay in the CPU's last-level cache."""
RUN_RECORDS = 32
"""A run also ends at this length, since `prepare` may have made large values beside a tiny JPEG."""
# A larger image is left for the sample stage to decode. Its decoding dwarfs the time that a run would save.
_MAX_IMAGE_BYTES = 2 << 20


class Sample:
    """One record on its way through the stages."""

    def __init__(self, record: Loaded, seed: int, epoch: int) -> None:
        self.record = record
        self.name = record.full_name
        self.value: Any = None
        """The result of the latest stage: first of `prepare`, then of `sample`, and then of `map`."""
        self.error: BadRecord | None = None
        """Why the record is bad, or None while it is good."""
        self.warnings = DataWarnings()
        self.is_cache_hit = False
        self.files: Iterable[Undecoded] = ()
        """The files that the decode stage has yet to decode."""
        self.added_keys: Sequence[Any] = ()
        """The keys that `map` added, which the pipeline's `collate` may not know."""
        content, pick = record.content, record.pick
        if isinstance(content, BadRecord):
            self.error = content
            return
        self.visit = Visit(seed, epoch, pick.position, record.name, content.metadata, pick.slot)
        if isinstance(content, Prepared):
            self.is_cache_hit = True
            self.value = content.value
            self.warnings.update(content.warnings)

    def counted_warnings(self) -> list[DataWarning]:
        """Return the data warnings, each counted once however often the pipeline noted it for this record."""
        return [dataclasses.replace(warning, count=1) for warning in self.warnings]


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


class _StageRunner:
    """Calls stages on records, and attributes each crash, data warning and exception to its record."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._current: Sample | None = None

    def apply(self, stage: Callable[[Sample], None], run: Iterable[Sample]) -> None:
        for sample in run:
            if sample.error is not None:
                continue
            if sample is not self._current:
                self._current = sample
                self._observer.before_record(sample.name)
            try:
                with collecting(sample.warnings, sample.name):
                    stage(sample)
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
        self._map_function: Any = None
        if config.pipeline.map:
            self._map_function = import_object(config.pipeline.map)
            if not callable(self._map_function):
                raise ConfigError(f"map: {config.pipeline.map} is not a function")

    def make_samples(
        self, records: Sequence[Loaded], seed: int, epoch: int, observer: Observer = NO_OBSERVER
    ) -> list[Sample]:
        """Run every stage before collate. Each record gives one sample, with `error` set if it is bad."""
        samples = [Sample(record, seed, epoch) for record in records]
        runner = _StageRunner(observer)
        if self._has_ranged_fields:
            # Such a field, usually a video, is read from storage while the pipeline uses it. Each record
            # gets its own `ranged_reads` block, which frees the fetched bytes and raises any failed read.
            for sample in samples:
                with ranged_reads(partial(observer.reading, sample.name)):
                    self._run_stages([sample], runner)
        else:
            self._run_stages(samples, runner)
        return samples

    def fill_cache(self, record: Loaded) -> None:
        """Run only the prepare stage, on a record that was not in the cache. It may raise `BadRecord`."""
        sample = Sample(record, seed=0, epoch=0)
        with ranged_reads():
            _StageRunner(NO_OBSERVER).apply(self._prepare, [sample])
        if sample.error is not None:
            raise sample.error

    def _run_stages(self, samples: list[Sample], runner: _StageRunner) -> None:
        for run in self._prepared_runs(samples, runner):
            # In reverse, so that the first record's pixels are still in the CPU's cache when it is sampled.
            if to_decode := [sample for sample in reversed(run) if sample.files]:
                runner.apply(self._decode, to_decode)
            runner.apply(self._sample, run)
            if self._map_function is not None:
                runner.apply(self._map, run)

    def _prepared_runs(self, samples: list[Sample], runner: _StageRunner) -> Iterator[list[Sample]]:
        """Run the prepare stage, and yield each run as soon as it is complete.

        The runs are formed here because only `prepare` reveals how large a record's images are.
        """
        run: list[Sample] = []
        run_bytes = 0
        for sample in samples:
            run.append(sample)
            # The run stays open only after a cache hit of an image pipeline, or a record with files to
            # decode. Any other record may produce values of unknown size, which must not pile up in memory.
            if sample.is_cache_hit:
                keeps_run_open = self._hooks.decodes_images
            else:
                runner.apply(self._prepare, [sample])
                run_bytes += self._choose_files(sample)
                keeps_run_open = bool(sample.files)
            if not keeps_run_open or run_bytes >= RUN_BYTES or len(run) >= RUN_RECORDS:
                yield run
                run, run_bytes = [], 0
        yield run

    def _choose_files(self, sample: Sample) -> int:
        """Choose a prepared sample's files for the decode stage, and return the size of their pixels."""
        if self._has_ranged_fields or sample.error is not None:
            return 0
        sizes = {}
        for file in self._hooks.undecoded_files(sample.value):
            if 0 < (size := file.bytes_ahead()) <= _MAX_IMAGE_BYTES:
                sizes[file] = size
        sample.files = sizes
        return sum(sizes.values()) if sizes else 0

    def _prepare(self, sample: Sample) -> None:
        record = sample.record
        content = cast(Record, record.content)
        sample.value = self._hooks.settle_prepared(self._pipeline.prepare(content))
        if self._cache and record.origin is not None:
            # The pipeline may have caught a failed read, and what it then returned must not be cached.
            raise_if_a_read_failed()
            # Caching renders the images, so a record that is cached has nothing left for the decode stage.
            prepared = Prepared(record.name, content.metadata, sample.value)
            sample.value = self._cache.keep(record.pick, record.origin, prepared, sample.warnings)

    def _decode(self, sample: Sample) -> None:
        """Decode the chosen files. One that fails is left for the sample stage to decode or to find bad."""
        for file in sample.files:
            file.decode_ahead()
        sample.files = ()

    def _sample(self, sample: Sample) -> None:
        sample.value = self._pipeline.sample(sample.value, sample.visit)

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
