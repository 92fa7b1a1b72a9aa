"""The loader that builds its batches in the trainer's own process."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchclient import LoaderError
from batchclient.loader import Loader, Transport
from batchclient.ranks import Ranks
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb
from batchserver.config.files import ConfigLike, load_config
from batchserver.config.schema import Config
from batchserver.core.errors import BatchServerError
from batchserver.datasets import Dataset, index_dataset, open_dataset
from batchserver.datasets.opening import open_index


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
        for name in ("prefetch", "prefetch_bytes", "timeout", "token", "tls"):
            options.pop(name, None)
        super().__init__(dataset=dataset, **options)
        self._config = config if isinstance(config, Config) else load_config(config, overrides)
        self._config.dataset(dataset)

    def _connect(self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks) -> Transport:
        config = self._config.dataset(request.dataset)
        dataset = open_dataset(config, index_dataset(config, open_index(self._config.server)))
        if self._description.signature not in ("", dataset.signature):
            dataset.close()
            raise LoaderError(f"dataset {config.name!r} has changed since this loader's first use")
        return LocalTransport(dataset, request, assembler)


class LocalTransport:
    def __init__(self, dataset: Dataset, request: pb.DescribeRequest, assembler: Assembler) -> None:
        self._dataset, self._request, self._assembler = dataset, request, assembler

    def describe(self) -> pb.Description:
        try:
            return self._dataset.describe(self._request)
        except BatchServerError as error:
            raise LoaderError(str(error)) from None

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        assembler, constants = self._assembler, self._assembler.held_constants()
        started = time.perf_counter()
        try:
            fetched = self._dataset.fetch(address)
            read = time.perf_counter()
            built = self._dataset.build(fetched)
            sent = built.encode(pb.BatchRequest(encodings=assembler.encodings, constants=constants))
        except BatchServerError as error:
            raise LoaderError(str(error)) from error.__cause__
        header = built.header
        header.buffer_sizes[:] = [buffer.nbytes for buffer in sent]
        header.read_seconds, header.compute_seconds = read - started, time.perf_counter() - read
        # Copied as the wire would: the pipeline may still hold these arrays.
        buffers = [assembler.allocate(buffer.nbytes) for buffer in sent]
        for target, buffer in zip(buffers, sent, strict=True):
            np.copyto(target, buffer)
        return assembler.stage(Arrival(header, buffers, constants)), time.perf_counter() - started

    def stats(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._dataset.close()
