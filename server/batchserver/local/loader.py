"""The loader that needs no server to be started by hand."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from batchclient import LoaderError
from batchclient.link import Transport
from batchclient.loader import Loader
from batchclient.network.calls import Dialler
from batchclient.network.discovery import Named
from batchclient.network.policy.agreement import Agreement
from batchclient.network.segments import SegmentPool
from batchclient.options import whole_number
from batchclient.ranks import Ranks
from batchclient.remote import Flow
from batchclient.tensors.assembly import Assembler
from batchproto import batch_pb2 as pb
from batchserver.config.files import ConfigLike, read_document
from batchserver.config.portable import PortableConfig
from batchserver.config.schema import MAX_WORKERS, Config
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.opening import open_index
from batchserver.local.in_process import LocalTransport
from batchserver.local.private_server import PrivateServer
from batchserver.serving.pool import CannotStart

_FLOW_OPTIONS = ("prefetch", "prefetch_bytes", "timeout")
_TRUST_OPTIONS = ("token", "tls")


class LocalLoader(Loader):
    """The interface and the bytes of `RemoteLoader`, from this machine.

    `config` is a file, a preset's name or a dict, and `overrides` are `dotted.key=value`. `workers` processes
    serve this loader alone, from its first use until it is closed or forgotten. With none, each batch is
    built inside `next()`, so breakpoints work. It takes the keywords of `RemoteLoader`, and ignores those
    that do not apply.
    """

    def __init__(
        self,
        config: ConfigLike | Config,
        dataset: str = "train",
        *,
        batch_size: int,
        overrides: Sequence[str] = (),
        workers: int = 0,
        **options: Any,
    ) -> None:
        flow = {name: options.pop(name) for name in _FLOW_OPTIONS if name in options}
        for name in _TRUST_OPTIONS:
            options.pop(name, None)
        super().__init__(dataset=dataset, batch_size=batch_size, **options)
        self._workers = whole_number("workers", workers, 0, MAX_WORKERS)
        self._flow = Flow(**flow) if workers else Flow()
        self._server: PrivateServer | None = None
        if isinstance(config, Config):
            self._portable_config = PortableConfig(config.document, config)
        else:
            self._portable_config = PortableConfig(read_document(config, overrides))
        self._config.dataset(dataset)  # raises now if the config is invalid, or has no dataset of that name

    @property
    def _config(self) -> Config:
        return self._portable_config.resolved()

    def close(self) -> None:
        """End all requests, threads and workers. The cursor stays, and further use starts them again."""
        super().close()
        self._stop_server()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_server": None}

    def _connect(
        self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks, known: pb.Description | None
    ) -> Transport:
        if not self._workers:
            return LocalTransport(self._open_catalog(), request, assembler, known)
        workers = self._running_server().own_workers
        targets = [Named(name) for name in workers]
        segments = None
        if sys.platform == "linux":
            device = self._options.device
            is_for_device = device is not None and device.type != "cpu"
            segments = SegmentPool(is_for_device, self._flow.prefetch_bytes)
        dialler = Dialler(None, None, (), workers, segments)
        return self._flow.transport(targets, dialler, Agreement(request, known), assembler, ranks)

    def _open_catalog(self) -> Catalog:
        name = self._options.dataset
        index = open_index(self._config.server)
        return Catalog(self._config, index, {name: index_dataset(self._config.dataset(name), index)})

    def _running_server(self) -> PrivateServer:
        """It outlives a link, so that loading a cursor does not start the workers again."""
        if self._server is None:
            self._pid = os.getpid()
            self._server = PrivateServer(self._config, self._options.dataset, self._workers)
        try:
            self._server.wait_until_ready()
            return self._server
        except Exception as error:
            self._stop_server()
            if not isinstance(error, CannotStart):
                raise LoaderError(str(error)) from error
            reason = str(error)
        # A fault of the config is now raised here, as it is without workers.
        self._open_catalog().close()
        raise LoaderError(
            f"the dataset opens in this process, but not in a worker: {reason}. Workers import your code "
            "afresh, so a class or function cannot come from the running script or a notebook; move it to a "
            "module of its own on sys.path, or pass workers=0"
        )

    def _stop_server(self) -> None:
        server = self._server
        self._server = None
        if server:
            server.close()
