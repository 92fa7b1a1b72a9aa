"""Batches in this process, with no wire: `LocalLoader` for trainers, and `as_trained` for commands.

This is the one module of the server that uses the client's internals.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from batchclient import LoaderError
from batchclient.link import Transport
from batchclient.loader import Loader
from batchclient.ranks import Ranks
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb
from batchserver.config.files import ConfigLike, load_config
from batchserver.config.schema import Config
from batchserver.core.errors import BatchServerError
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.building import Built
from batchserver.datasets.opening import open_index

_NETWORK_OPTIONS = ("prefetch", "prefetch_bytes", "timeout", "token", "tls")


class LocalLoader(Loader):
    """The interface and the bytes of `RemoteLoader`, with no server and no thread, so breakpoints work.

    `config` is a file, a preset's name or a dict, and `overrides` are `dotted.key=value`. It takes the
    keywords of `RemoteLoader`, and ignores those that concern the network.
    """

    def __init__(
        self,
        config: ConfigLike | Config,
        dataset: str = "train",
        *,
        overrides: Sequence[str] = (),
        **options: Any,
    ) -> None:
        for name in _NETWORK_OPTIONS:
            options.pop(name, None)
        super().__init__(dataset=dataset, **options)
        self._config = config if isinstance(config, Config) else load_config(config, overrides)
        self._config.dataset(dataset)  # raises now if there is none of that name

    def _connect(
        self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks, known: pb.Description | None
    ) -> Transport:
        index = open_index(self._config.server)
        snapshots = index_dataset(self._config.dataset(request.dataset), index)
        catalog = Catalog(self._config, index, {request.dataset: snapshots})
        return LocalTransport(catalog, request, assembler, known)


class LocalTransport:
    def __init__(
        self,
        catalog: Catalog,
        request: pb.DescribeRequest,
        assembler: Assembler,
        known: pb.Description | None,
    ) -> None:
        self._catalog = catalog
        self._request = request
        self._assembler = assembler
        self._known = known
        self._description: pb.Description | None = None

    def describe(self) -> pb.Description:
        if self._description is None:
            try:
                description = self._catalog.describe(self._request)
            except BatchServerError as error:
                raise LoaderError(str(error)) from None
            if self._known and self._known.signature != description.signature:
                raise LoaderError(
                    f"dataset {self._request.dataset!r} has changed since this loader's first use; make a "
                    "new one, and call new.load_state_dict(loader.state_dict())"
                )
            self._description = description
        return self._description

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        signature = self.describe().signature
        started = time.perf_counter()
        try:
            dataset = self._catalog.find(self._request.dataset, signature)
            fetched = dataset.fetch(address)
            fetched_at = time.perf_counter()
            built = dataset.build(fetched)
            built.header.read_seconds = fetched_at - started
            built.header.compute_seconds = time.perf_counter() - fetched_at
            arrival = _arrival_of(built, self._assembler)
        except BatchServerError as error:
            raise LoaderError(str(error)) from error.__cause__
        return arrival, time.perf_counter() - started

    def stats(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._catalog.close()


def as_trained(built: Built, float_dtype: torch.dtype | None = None) -> tuple[Any, int]:
    """The batch as a trainer on the CPU gets it, and its bytes on the wire, constants included."""
    assembler = Assembler(None, float_dtype)
    arrival = _arrival_of(built, assembler)
    return assembler.hand_over(arrival), arrival.wire_bytes


def _arrival_of(built: Built, assembler: Assembler) -> Arrival:
    """Encoded, copied and staged, as the wire would. The pipeline may still hold the batch's arrays."""
    constants = assembler.held_constants()
    built.header.ClearField("batch")
    sent = built.encode(pb.BatchRequest(encodings=assembler.encodings, constants=constants))
    built.header.buffer_sizes[:] = [buffer.nbytes for buffer in sent]
    received = [assembler.allocate(buffer.nbytes) for buffer in sent]
    for target, buffer in zip(received, sent, strict=True):
        np.copyto(target, buffer)
    return assembler.stage(Arrival(built.header, received, constants))
