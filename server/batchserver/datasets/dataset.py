"""One dataset of the config, opened on one snapshot of each of its sources."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning, DataWarnings
from batchproto.stream.streams import with_replicas
from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.core.errors import BuildFailed
from batchserver.datasets.addressing import Pick
from batchserver.datasets.batches.building import Builder, Built, Sample
from batchserver.datasets.batches.loading import Fetched, RecordLoader
from batchserver.datasets.batches.observer import NO_OBSERVER, Observer
from batchserver.datasets.batches.substitutes import Substitutes
from batchserver.datasets.cache.prepared import PreparedCache
from batchserver.datasets.checks.joins import unused_joins
from batchserver.datasets.described_settings import described_settings, source_key
from batchserver.datasets.identity import dataset_identity, visible_identity, visible_settings
from batchserver.datasets.older_releases.cursors import old_defaults
from batchserver.datasets.ordering import Ordering
from batchserver.datasets.prepared.loading import CopyLoader
from batchserver.datasets.prepared.opening import Copy
from batchserver.datasets.records.indexed import IndexedSource, scan_warnings
from batchserver.pipelines.torch_dataset import TorchDataset


class Dataset:
    """Makes a batch in two steps: `fetch` waits for storage, and `build` computes.

    The docstring of the `batches` package describes the stages of both.
    """

    def __init__(
        self,
        config: DatasetConfig,
        sources: Sequence[IndexedSource],
        cache: PreparedCache | None,
        config_warnings: Iterable[DataWarning] = (),
        copy: Copy | None = None,
    ) -> None:
        self.name = config.name
        self.config = config
        self.sources = sources
        self.cache = cache
        self.copy = copy
        """The prepared copy from which the records are loaded, if the config has one."""
        self.config_warnings = list(config_warnings)
        """The data warnings from opening the pipeline and the cache. They apply to every snapshot."""
        self.warnings = DataWarnings(self.config_warnings)
        """The data warnings that are known at startup. Later ones are in each batch's header."""
        for source in sources:
            self.warnings.update(scan_warnings(source))
        for configured, source in zip(config.sources, sources, strict=False):
            if source.snapshot is not None:
                self.warnings.update(unused_joins(config, configured.source, source.snapshot))
        self.relabelling = ""
        """The catalog sets this message if a class has a different label in the current snapshots."""
        self.ordering = Ordering(config, sources)
        self.packs = self.ordering.packs
        self.fingerprints = self.ordering.fingerprints
        self._addressing = self.ordering.addressing
        self._identity = dataset_identity(config, sources, self.packs) | self.ordering.identity
        if copy and (outputs := copy.outputs_digest(sources)):
            self._identity["model_outputs"] = outputs
        self.signature = digest_of(self._identity)
        self.loader = (
            CopyLoader(config, copy, sources, cache.file if cache else None)
            if copy
            else RecordLoader(config, cache)
        )
        self.builder = Builder(config, cache)

    def close(self) -> None:
        if self.cache:
            self.cache.close()

    def describe(self, request: pb.DescribeRequest) -> pb.Description:
        order = self.ordering.choose(request)
        addressing = self._addressing(order)
        description = pb.Description(
            order=order,
            order_name=addressing.name,
            length=addressing.length,
            unit=addressing.unit,
            run=addressing.run,
            sources=[
                pb.SourceDescription(
                    name=source.name,
                    fingerprint=with_replicas(self.fingerprints[source.name], order.replicas),
                    length=addressing.orders[source.name].length,
                    weight=source.weight,
                    spot_check="" if source.snapshot is None else source.snapshot.spot_check,
                    records=source.count,
                    config_key=f"datasets.{self.name}.{source_key(source.name)}",
                )
                for source in self.sources
            ],
            notices=self._notices(request.batch_size, order),
            relabelling=self.relabelling,
            classes=self._classes() if request.wants_classes else (),
        )
        description.MergeFrom(self._fixed_description)
        return description

    def advice_on(self, order: pb.OrderChoice) -> list[str]:
        """Say how many records a pass misses and repeats, if the buckets are small. `check` prints this."""
        return list(self._addressing(order).advice())

    def batch_size_for(self, samples: int) -> int:
        """Return the batch size to request for about this many samples. With packing it is always 1."""
        return 1 if self.ordering.is_packed else samples

    def check(self, address: pb.Address) -> None:
        """Raise `InvalidRequest` if the address is not valid for this dataset."""
        self._addressing(address.order).check(address)

    def fetch(
        self, address: pb.Address, at_most: int | None = None, *, observer: Observer = NO_OBSERVER
    ) -> Fetched:
        """Load the records of a batch, or only the first `at_most` of them. It is thread-safe."""
        # Every epoch of an evaluation dataset is the same.
        if self.config.pipeline.evaluation and address.epoch:
            address = pb.Address.FromString(address.SerializeToString())
            address.epoch = 0
        return self._load(address, self._addressing(address.order).picks(address)[:at_most], observer, True)

    def source_named(self, name: str) -> IndexedSource:
        return next(source for source in self.sources if source.name == name)

    def buckets(self) -> list[tuple[str, tuple[int, ...], range]]:
        """Return each bucket with its source's name and its records' numbers. `()` means no buckets."""
        return [
            (source.name, bucket, numbers)
            for source in self.sources
            for bucket, numbers in source.numbers_by_bucket().items()
        ]

    def fetch_records(
        self, source_name: str, numbers: Sequence[int], *, observer: Observer = NO_OBSERVER
    ) -> Fetched:
        """Load the records with these numbers, as if they were the first of epoch 0 under seed 0."""
        source = self.source_named(source_name)
        picks = [Pick(source, number, position) for position, number in enumerate(numbers)]
        return self._load(pb.Address(size=len(picks)), picks, observer, False)

    def _load(self, address: pb.Address, picks: Sequence[Pick], observer: Observer, lazily: bool) -> Fetched:
        warnings = DataWarnings()
        with observer.reading():
            return Fetched(address, self.loader.load(picks, warnings, observer, lazily=lazily), warnings)

    def build(self, fetched: Fetched, observer: Observer = NO_OBSERVER) -> Built:
        """Run the pipeline on fetched records, replace the bad ones, and collate the batch.

        Calls must not overlap, except while one of them is inside `observer.reading`.
        """
        address = fetched.address
        warnings = DataWarnings(fetched.warnings)

        def samples_of(picks: Sequence[Pick]) -> list[Sample]:
            with observer.reading():
                records = self.loader.load(picks, warnings, observer)
            return self.builder.make_samples(records, address.seed, address.epoch, observer)

        samples = self.builder.make_samples(fetched.records, address.seed, address.epoch, observer)
        substitutions: list[pb.Substitution] = []
        if bad := next((sample for sample in samples if sample.error is not None), None):
            if self.config.settings.on_error != "substitute" or self.config.pipeline.evaluation:
                raise BuildFailed(
                    f"record {bad.name} is bad: {bad.error}; repair it, or add it to source.exclude"
                )
            substitutes = Substitutes(address, samples_of, self.builder.mixes_shapes)
            samples, substitutions = substitutes.replace_bad(samples, self._other_batches(fetched))
        built = self.builder.collate(samples, address, warnings, observer)
        built.header.substitutions.extend(substitutions)
        return built

    def _other_batches(self, fetched: Fetched) -> Iterator[list[Pick]]:
        """Yield the batches that may replace this one. A batch from `fetch_records` has none."""
        address = fetched.address
        if address.HasField("order"):
            for picks in self._addressing(address.order).other_batches(address):
                yield picks if self.ordering.is_packed else picks[: len(fetched.records)]

    def _classes(self) -> list[str]:
        """Return the names of the classes in the order of their labels."""
        labels: dict[str, int] = {}
        for source in self.sources:
            if source.snapshot is None:
                pipeline = self.config.pipeline
                return getattr(pipeline, "classes", list)() if isinstance(pipeline, TorchDataset) else []
            labels |= source.snapshot.classes
        return sorted(labels, key=labels.__getitem__)

    def _notices(self, asked_batch_size: int, order: pb.OrderChoice) -> list[str]:
        batch_size = order.batch_size
        notices = [configured.source.notice() for configured in self.config.sources]
        notices += map(str, self.warnings)
        if batch_size < asked_batch_size:
            notices.append(
                f"the dataset has {self.sources[0].count:,} records, so the batch size is "
                f"{batch_size}, not {asked_batch_size}"
            )
        return list(dict.fromkeys(filter(None, notices)))

    @cached_property
    def _fixed_description(self) -> pb.Description:
        """The fields that no request changes. They are cached because clients probe busy servers often."""
        config = self.config
        defaults = self.ordering.defaults
        description = pb.Description(
            signature=self.signature,
            identity_json=json.dumps(visible_identity(self._identity, config), sort_keys=True),
            settings_json=json.dumps(visible_settings(config)),
            settings=described_settings(config, self.sources, self._identity),
            old_defaults=old_defaults(config, self.sources),
            evaluation=config.pipeline.evaluation,
            drop_last=defaults["drop_last"],
            denied=len(config.settings.deny),
            packed=self.ordering.is_packed,
        )
        if defaults["pad"] or config.settings.pad is not None:
            description.pad = defaults["pad"]
        return description
