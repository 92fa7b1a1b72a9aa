"""`LocalLoader`, the loader that needs no separately started server."""

import sys
from collections.abc import Sequence
from typing import Any

from batchclient import LoaderError
from batchclient.loader import Loader
from batchclient.network.calls import ChannelOptions
from batchclient.network.discovery import OwnWorker
from batchclient.network.policy.agreement import Agreement
from batchclient.network.segments import SegmentPool
from batchclient.options import Options, whole_number
from batchclient.ranks import Ranks
from batchclient.remote import PrefetchOptions
from batchclient.tensors.assembly import Assembler
from batchclient.transport import Transport
from batchproto import batch_pb2 as pb
from batchserver.config.files import ConfigLike, read_document
from batchserver.config.portable import PortableConfig
from batchserver.config.schema import MAX_WORKERS, Config
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.opening import open_index
from batchserver.local.in_process import LocalTransport
from batchserver.local.private_server import PrivateServer
from batchserver.serving.supervisor.pool import CannotStart

_PREFETCH_OPTIONS = ("prefetch", "prefetch_bytes", "timeout")
_SECURITY_OPTIONS = ("token", "tls")


class LocalLoader(Loader):
    """A loader with the interface and the batches of `RemoteLoader`, which builds them on this machine.

    `config` is a file, a preset's name or a dict, and each of `overrides` is `dotted.key=value`. `workers`
    processes serve only this loader, from its first use until it is closed or garbage-collected. With
    `workers=0`, each batch is built inside `next()`, so breakpoints work. The loader accepts all keywords of
    `RemoteLoader`, and ignores those that do not apply.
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
        prefetch = {name: options.pop(name) for name in _PREFETCH_OPTIONS if name in options}
        for name in _SECURITY_OPTIONS:
            options.pop(name, None)
        checked = Options(dataset=dataset, batch_size=batch_size, **options)
        workers = whole_number("workers", workers, 0, MAX_WORKERS)
        prefetch_options = PrefetchOptions(**prefetch) if workers else PrefetchOptions()
        if isinstance(config, Config):
            portable = PortableConfig(config.document, config)
        else:
            portable = PortableConfig(read_document(config, overrides))
        portable.resolved().dataset(dataset)  # Raises now if the config is invalid or lacks this dataset.
        super().__init__(checked, _LocalConnector(portable, checked, workers, prefetch_options))


class _LocalConnector:
    """Builds batches in this process, or starts private workers and connects to them."""

    def __init__(
        self, config: PortableConfig, options: Options, workers: int, prefetch: PrefetchOptions
    ) -> None:
        self._config = config
        self._options = options
        self._workers = workers
        self._prefetch = prefetch
        self._server: PrivateServer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_server": None}

    def connect(
        self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks, known: pb.Description | None
    ) -> Transport:
        if not self._workers:
            return LocalTransport(self._open_catalog(), request, assembler, known)
        workers = self._running_server().own_workers
        targets = [OwnWorker(name) for name in workers]
        segments = None
        if sys.platform == "linux":
            device = self._options.device
            is_for_device = device is not None and device.type != "cpu"
            segments = SegmentPool(is_for_device, self._prefetch.prefetch_bytes)
        options = ChannelOptions(own_workers=workers, segments=segments)
        return self._prefetch.transport(targets, options, Agreement(request, known), assembler, ranks)

    def _open_catalog(self) -> Catalog:
        name = self._options.dataset
        config = self._config.resolved()
        index = open_index(config.server)
        return Catalog(config, index, {name: index_dataset(config.dataset(name), index)})

    def _running_server(self) -> PrivateServer:
        """Start the workers if needed. They outlive a transport, so a resume does not restart them."""
        if self._server is None:
            self._server = PrivateServer(self._config.resolved(), self._options.dataset, self._workers)
        try:
            self._server.wait_until_ready()
            return self._server
        except Exception as error:
            self.close()
            if not isinstance(error, CannotStart):
                raise LoaderError(str(error)) from error
            reason = str(error)
        # If the config is at fault, this raises the same error as a loader without workers would.
        self._open_catalog().close()
        raise LoaderError(
            f"the dataset opens in this process, but not in a worker: {reason}. Workers import your code "
            "afresh, so a class or function cannot come from the running script or a notebook; move it to a "
            "module of its own on sys.path, or pass workers=0"
        )

    def close(self) -> None:
        server = self._server
        self._server = None
        if server:
            server.close()
