"""One dataset of the config on one snapshot of each source, open and ready to serve."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

from batchproto import batch_pb2 as pb
from batchproto.doubts import Doubt, Doubts
from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.core.errors import BuildFailed
from batchserver.datasets.addressing import Addressing, Pick, choose_order
from batchserver.datasets.batches.building import Builder, Built, Sample
from batchserver.datasets.batches.loading import Fetched, RecordLoader
from batchserver.datasets.batches.observer import NO_OBSERVER, Observer
from batchserver.datasets.batches.substitutes import Substitutes
from batchserver.datasets.cache.prepared import PreparedCache
from batchserver.datasets.described_settings import described_settings, source_key
from batchserver.datasets.identity import dataset_identity, visible_identity, visible_settings
from batchserver.datasets.older_releases.cursors import old_defaults
from batchserver.datasets.packs.order import Packs, described_fingerprint, plan_source
from batchserver.datasets.records.indexed import IndexedSource, scan_doubts

_REMEMBERED_ORDERS = 64


class Dataset:
    """A batch is made in two steps: `fetch`, which waits for storage, and `build`, which computes."""

    def __init__(
        self,
        config: DatasetConfig,
        sources: Sequence[IndexedSource],
        cache: PreparedCache | None,
        config_doubts: Iterable[Doubt] = (),
    ) -> None:
        self.name = config.name
        self.config = config
        self.sources = sources
        self.cache = cache
        self.config_doubts = list(config_doubts)
        """Those that arose as the pipeline and the cache were opened. They hold for any snapshot."""
        self.doubts = Doubts(self.config_doubts)
        """All that are known before a batch is built. Each batch's header has its own."""
        for source in sources:
            self.doubts.update(scan_doubts(source))
        self.relabelling = ""
        """Set by the catalog, if a class has another label in the server's current snapshots."""
        self.packs: dict[str, Packs] = {}
        """By the source's name. Empty without `packing`."""
        self.fingerprints = {source.name: source.fingerprint for source in sources}
        """As clients know the sources."""
        if packing := config.settings.packing:
            for source in sources:
                packs = plan_source(source, config.pipeline, packing)
                self.packs[source.name] = packs
                self.fingerprints[source.name] = described_fingerprint(source, packs, packing)
        self._identity = dataset_identity(config, sources, self.packs)
        self.signature = digest_of(self._identity)
        self.loader = RecordLoader(config, cache)
        self.builder = Builder(config, cache)
        self._addressing_of_bytes = lru_cache(_REMEMBERED_ORDERS)(self._new_addressing)

    def close(self) -> None:
        if self.cache:
            self.cache.close()

    def describe(self, request: pb.DescribeRequest) -> pb.Description:
        order = choose_order(self.config, self.sources, request)
        addressing = self._addressing(order)
        defaults = self.config.defaults()
        description = pb.Description(
            signature=self.signature,
            identity_json=self._identity_json,
            settings_json=self._settings_json,
            order=order,
            order_name=addressing.name,
            length=addressing.length,
            unit=addressing.unit,
            sources=[
                pb.SourceDescription(
                    name=source.name,
                    fingerprint=self.fingerprints[source.name],
                    length=addressing.orders[source.name].length,
                    weight=source.weight,
                    spot_check="" if source.snapshot is None else source.snapshot.spot_check,
                    records=source.count,
                    config_key=f"datasets.{self.name}.{source_key(source.name)}",
                )
                for source in self.sources
            ],
            evaluation=self.config.pipeline.evaluation,
            drop_last=defaults["drop_last"],
            notices=self._notices(request.batch_size, order),
            denied=len(self.config.settings.deny),
            relabelling=self.relabelling,
            packed=bool(self.packs),
            run=addressing.run,
            settings=self._described_settings,
            old_defaults=self._old_defaults,
        )
        if defaults["pad"] or self.config.settings.pad is not None:
            description.pad = defaults["pad"]
        return description

    def advice_on(self, order: pb.OrderChoice) -> list[str]:
        """How many records a pass misses and repeats, if the buckets are small. `check` reports it."""
        return list(self._addressing(order).advice())

    def batch_size_for(self, samples: int) -> int:
        """What a command that wants to look at about so many samples asks for. A pack comes whole."""
        return 1 if self.packs else samples

    def check(self, address: pb.Address) -> None:
        """Raise `InvalidRequest` if the address stands for no batch."""
        self._addressing(address.order).check(address)

    def fetch(
        self, address: pb.Address, at_most: int | None = None, *, observer: Observer = NO_OBSERVER
    ) -> Fetched:
        """Read the records of a batch, or its first few. It is thread-safe."""
        if self.config.pipeline.evaluation and address.epoch:
            address = pb.Address.FromString(address.SerializeToString())
            address.epoch = 0
        doubts = Doubts()
        with observer.reading():
            picks = self._addressing(address.order).picks(address)
            return Fetched(address, self.loader.load(picks[:at_most], doubts, observer), doubts)

    def source_named(self, name: str) -> IndexedSource:
        return next(source for source in self.sources if source.name == name)

    def buckets(self) -> list[tuple[str, tuple[int, ...], range]]:
        """Each source's name with each of its buckets, or with (), and the numbers of the records in it."""
        found: list[tuple[str, tuple[int, ...], range]] = []
        for source in self.sources:
            if source.snapshot is None or source.buckets is None:
                found.append((source.name, (), range(source.count)))
                continue
            for bucket, (start, end) in zip(
                source.snapshot.buckets, pairwise(source.buckets.starts), strict=True
            ):
                found.append((source.name, bucket, range(start, end)))
        return found

    def fetch_records(
        self, source_name: str, numbers: Sequence[int], *, observer: Observer = NO_OBSERVER
    ) -> Fetched:
        """Like `fetch`, for chosen records. They stand at the first positions of epoch 0, with seed 0."""
        source = self.source_named(source_name)
        picks = [Pick(source, number, position) for position, number in enumerate(numbers)]
        doubts = Doubts()
        with observer.reading():
            return Fetched(pb.Address(size=len(picks)), self.loader.load(picks, doubts, observer), doubts)

    def build(self, fetched: Fetched, observer: Observer = NO_OBSERVER) -> Built:
        """Run the pipeline on fetched records, replace the bad ones, and collate the batch.

        Calls must not overlap, except while one of them is inside `observer.reading`.
        """
        address = fetched.address
        doubts = Doubts(fetched.doubts)

        def samples_of(picks: Sequence[Pick]) -> list[Sample]:
            with observer.reading():
                records = self.loader.load(picks, doubts, observer)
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
        built = self.builder.collate(samples, address, doubts, observer)
        built.header.substitutions.extend(substitutions)
        return built

    def _other_batches(self, fetched: Fetched) -> Iterator[list[Pick]]:
        """Records that were chosen by their numbers stand in no order, and so have no other batches."""
        address = fetched.address
        if address.HasField("order"):
            for picks in self._addressing(address.order).other_batches(address):
                yield picks if self.packs else picks[: len(fetched.records)]

    def _notices(self, asked_batch_size: int, order: pb.OrderChoice) -> list[str]:
        batch_size = order.batch_size
        notices = [configured.source.notice() for configured in self.config.sources]
        notices += map(str, self.doubts)
        if batch_size < asked_batch_size:
            notices.append(
                f"the dataset has {self.sources[0].count:,} records, so the batch size is "
                f"{batch_size}, not {asked_batch_size}"
            )
        return list(dict.fromkeys(filter(None, notices)))

    # These are made once: clients probe with Describe, and most often when the server is busy.
    @cached_property
    def _identity_json(self) -> str:
        return json.dumps(visible_identity(self._identity, self.config), sort_keys=True)

    @cached_property
    def _settings_json(self) -> str:
        return json.dumps(visible_settings(self.config))

    @cached_property
    def _described_settings(self) -> list[pb.Setting]:
        return described_settings(self.config, self.sources, self._identity)

    @cached_property
    def _old_defaults(self) -> dict[str, str]:
        return old_defaults(self.config, self.sources)

    def _addressing(self, choice: pb.OrderChoice) -> Addressing:
        # A message cannot be a cache's key, but its bytes can.
        return self._addressing_of_bytes(choice.SerializeToString())

    def _new_addressing(self, choice: bytes) -> Addressing:
        return Addressing(self.config, self.sources, self.packs, pb.OrderChoice.FromString(choice))
