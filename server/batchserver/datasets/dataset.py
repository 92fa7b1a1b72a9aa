"""One dataset of the config, open and ready to serve."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from batchproto import batch_pb2 as pb
from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.datasets.addressing import Addressing, choose_order
from batchserver.datasets.building import Builder, Built, Fetched
from batchserver.datasets.cache.prepared import PreparedCache
from batchserver.datasets.identity import dataset_identity, visible_settings
from batchserver.datasets.shelves import Shelf


class Dataset:
    def __init__(self, config: DatasetConfig, shelves: Sequence[Shelf], cache_fd: int | None = None) -> None:
        self.name, self.config, self.shelves = config.name, config, shelves
        self._identity = dataset_identity(config, shelves)
        self.signature = digest_of(self._identity)
        self._cache = None
        if config.settings.cache:
            recipe = [self._identity["pipeline"], [shelf.fingerprint for shelf in shelves]]
            # A list of files has one fingerprint under any root, whatever the files hold.
            recipe += [[entry.name, entry.source.location()] for entry in config.sources]
            records = sum(shelf.count for shelf in shelves)
            self._cache = PreparedCache(self.name, config.settings.cache, recipe, records, cache_fd)
        self.builder = Builder(config, self._cache)
        self._addressing = lru_cache(64)(self._new_addressing)

    # Once, not for each Describe: clients probe with it, and most when the server is busy.
    @cached_property
    def _identity_json(self) -> str:
        return json.dumps(self._identity, sort_keys=True)

    @cached_property
    def _settings_json(self) -> str:
        return json.dumps(visible_settings(self.config))

    def close(self) -> None:
        if self._cache:
            self._cache.close()

    def describe(self, request: pb.DescribeRequest) -> pb.Description:
        defaults, pipeline = self.config.defaults(), self.config.pipeline
        shuffle = request.shuffle if request.HasField("shuffle") else defaults["shuffle"]
        order = choose_order(
            self.config.settings, self.shelves, shuffle, request.batch_size, request.world_size
        )
        addressing = self._addressing(order.SerializeToString())
        notices = [entry.source.notice() for entry in self.config.sources]
        notices.append(pipeline.advice(order.batch_size))
        if order.batch_size < request.batch_size:
            notices.append(
                f"the dataset has {self.shelves[0].count:,} records, so the batch size is "
                f"{order.batch_size}, not {request.batch_size}"
            )
        return pb.Description(
            signature=self.signature,
            identity_json=self._identity_json,
            settings_json=self._settings_json,
            order=order,
            order_name=addressing.name,
            length=addressing.length,
            unit=addressing.unit,
            sources=[
                pb.SourceDescription(
                    name=shelf.name,
                    fingerprint=shelf.fingerprint,
                    length=addressing.orders[shelf.name].length,
                    weight=shelf.weight,
                )
                for shelf in self.shelves
            ],
            evaluation=pipeline.evaluation,
            drop_last=defaults["drop_last"],
            pad=defaults["pad"],
            notices=dict.fromkeys(filter(None, notices)),
        )

    def check(self, address: pb.Address) -> None:
        self._addressing(address.order.SerializeToString()).check(address)

    def fetch(self, address: pb.Address, at_most: int | None = None) -> Fetched:
        """Read the records of a batch, or its first few. It waits on storage, and is thread-safe."""
        if self.config.pipeline.evaluation and address.epoch:
            address = pb.Address.FromString(address.SerializeToString())
            address.epoch = 0
        picks = self._addressing(address.order.SerializeToString()).picks(address)
        return Fetched(address, self.builder.load(picks[:at_most]))

    def build(self, fetched: Fetched, working_on: Callable[[str], Any] = lambda name: None) -> Built:
        """Run the pipeline; calls must not overlap. `working_on` hears each record's name, and may raise."""
        return self.builder.build(fetched, working_on)

    def _new_addressing(self, choice: bytes) -> Addressing:
        return Addressing(self.config.settings, self.shelves, pb.OrderChoice.FromString(choice))
