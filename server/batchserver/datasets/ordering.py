"""What a dataset's order needs besides its records: the plans of its packs, its weights, and its sampler."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import xxhash

from batchproto import batch_pb2 as pb
from batchproto.stream.streams import WEIGHTS_MARK, replicas_in
from batchserver.config.schema import DatasetConfig
from batchserver.datasets.addressing import Addressing, choose_order
from batchserver.datasets.packs.order import Packs, described_fingerprint, plan_source
from batchserver.datasets.records.indexed import IndexedSource
from batchserver.datasets.sampled import SamplerEpochs, configured_sampling
from batchserver.datasets.weighted.orders import Weights
from batchserver.datasets.weighted.stored import load_totals

_REMEMBERED_ORDERS = 64


class Ordering:
    """Gives the `Addressing` for each client's choice of order, on one set of snapshots."""

    def __init__(self, config: DatasetConfig, sources: Sequence[IndexedSource]) -> None:
        self._config = config
        self._sources = sources
        self.identity: dict[str, Any] = {}
        """What the weights and the sampler add to the dataset's identity."""
        self.fingerprints = {source.name: source.fingerprint for source in sources}
        """Each source's fingerprint as it is described to clients, by the source's name."""
        self.packs: dict[str, Packs] = {}
        """Each source's packs, by the source's name. It is empty unless the config has `packing`."""
        self._weights: dict[str, Weights] = {}

        sampling = configured_sampling(config, sources)
        self.defaults = config.defaults()
        """The values of `shuffle`, `drop_last` and `pad` for a loader that does not set them."""
        if sampling and not config.pipeline.evaluation:
            self._take_defaults(sampling.shuffle, sampling.drop_last, sampling.is_batch_sampler)
            self.identity |= self.defaults
        self._sampler = None
        if sampling and sampling.sampler is not None:
            self._sampler = SamplerEpochs(config, sources[0], sampling)
            self.identity["sampler"] = self._sampler.digest
        if config.settings.order.weighted_by:
            self._load_weights()
        if packing := config.settings.packing:
            for source in sources:
                slots = self._weights[source.name].pack_slots() if self._weights else {}
                packs = self.packs[source.name] = plan_source(source, config.pipeline, packing, slots)
                self.fingerprints[source.name] = described_fingerprint(source, packs, packing)
        for name, digest in self.identity.get("weights", {}).items():
            self.fingerprints[name] += WEIGHTS_MARK + digest
        self.is_packed = bool(self.packs or (sampling and sampling.is_batch_sampler))
        """Whether each position holds a whole batch."""
        self._addressing_of_bytes = lru_cache(_REMEMBERED_ORDERS)(self._new_addressing)

    def _take_defaults(self, shuffle: bool, drop_last: bool | None, is_batch_sampler: bool) -> None:
        """Follow the user's `DataLoader` in whatever the config does not set."""
        settings = self._config.settings
        if settings.shuffle is None and not settings.order.key_that_needs_shuffling:
            self.defaults["shuffle"] = shuffle
        sets_tail = (settings.drop_last, settings.pad, settings.samples_per_epoch) != (None, None, None)
        if drop_last is not None and not sets_tail:
            # A sampler's batch cannot be split, so only padding gives all ranks equally many steps.
            self.defaults |= {"drop_last": drop_last, "pad": is_batch_sampler}

    def _load_weights(self) -> None:
        digests = self.identity["weights"] = {}
        for configured, source in zip(self._config.sources, self._sources, strict=True):
            assert source.snapshot is not None
            totals = load_totals(self._config, configured, source.snapshot)
            self._weights[source.name] = Weights(totals, source.buckets)
            digests[source.name] = xxhash.xxh3_64_hexdigest(totals.data)

    def choose(self, request: pb.DescribeRequest) -> pb.OrderChoice:
        choice = choose_order(self._config, self._sources, request, self.defaults["shuffle"])
        if self._sampler:
            wanted = replicas_in(request.snapshots.get("", ""))
            choice.replicas = self._sampler.replicas_for(request.world_size, wanted)
        return choice

    def addressing(self, choice: pb.OrderChoice) -> Addressing:
        # A protobuf message is not hashable, so its bytes are the key.
        return self._addressing_of_bytes(choice.SerializeToString())

    def _new_addressing(self, choice: bytes) -> Addressing:
        parsed = pb.OrderChoice.FromString(choice)
        return Addressing(self._config, self._sources, self.packs, parsed, self._weights, self._sampler)
