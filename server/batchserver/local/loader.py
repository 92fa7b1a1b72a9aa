"""`LocalLoader`, the loader that needs no separately started server."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, Dataset

from batchclient import LoaderError
from batchclient.cursor import PassState
from batchclient.loader import Loader
from batchclient.members import SamplerStandIn
from batchclient.network.calls import ChannelOptions
from batchclient.network.discovery import OwnWorker
from batchclient.network.policy.agreement import Agreement
from batchclient.network.segments import SegmentPool
from batchclient.options import OnMismatch, Options, whole_number
from batchclient.ranks import Ranks
from batchclient.remote import PrefetchOptions
from batchclient.tensors.assembly import Assembler
from batchclient.tracker import CursorTracker
from batchclient.transport import Transport
from batchproto import batch_pb2 as pb
from batchproto.startup import rare_collections
from batchproto.stream.resuming import resume
from batchserver.config.files import ConfigLike, read_document
from batchserver.config.portable import PortableConfig
from batchserver.config.schema import MAX_WORKERS, Config
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.opening import open_index
from batchserver.local.data_loaders import ScriptData, Served, as_data_loader, options_of
from batchserver.local.in_process import LocalTransport
from batchserver.local.private_server import PrivateServer
from batchserver.serving.supervisor.pool import CannotStart

_PREFETCH_OPTIONS = ("prefetch", "prefetch_bytes", "timeout")
_SECURITY_OPTIONS = ("token", "tls", "insecure")


class LocalLoader(Loader):
    """A loader with the interface and the batches of `RemoteLoader`, which builds them on this machine.

    `config` is a torch `DataLoader`, a map-style `Dataset`, or a config: a file, a preset's name or a dict.
    The keywords override what a `DataLoader` says, and with a `Dataset` they may include those of
    `DataLoader`. Each of `overrides` is `dotted.key=value`.

    `workers` processes serve only this loader, from its first use until it is closed or garbage-collected.
    The default is a `DataLoader`'s `num_workers`, or else 0. With `workers=0`, each batch is built inside
    `next()`, so breakpoints work. The loader accepts all keywords of `RemoteLoader`, and ignores those that
    do not apply.
    """

    _script: ScriptData | None = None
    _served: Served | None = None
    """The state of the script's objects for which the cursor was planned."""

    @rare_collections()
    def __init__(
        self,
        config: ConfigLike | Config | DataLoader[Any] | Dataset[Any] | Sequence[Any],
        dataset: str = "train",
        *,
        batch_size: int | None = None,
        overrides: Sequence[str] = (),
        workers: int | None = None,
        **options: Any,
    ) -> None:
        prefetch = {name: options.pop(name) for name in _PREFETCH_OPTIONS if name in options}
        for name in _SECURITY_OPTIONS:
            options.pop(name, None)
        if batch_size is not None:
            options["batch_size"] = batch_size
        is_config = isinstance(config, str | os.PathLike | Mapping | Config)
        if workers is None:
            is_data_loader = isinstance(config, DataLoader)
            workers = options.pop("num_workers", config.num_workers if is_data_loader else 0)  # type: ignore[union-attr]
        workers = whole_number("workers", workers, 0, MAX_WORKERS)
        prefetch_options = PrefetchOptions(**prefetch) if workers else PrefetchOptions()

        origin: Served | ScriptData
        if is_config:
            if batch_size is None:
                raise TypeError("a config needs a batch_size, as in LocalLoader(config, batch_size=32)")
            checked = Options(dataset=dataset, **options)
            origin = Served(_portable(config, overrides))
            origin.config.resolved().dataset(
                dataset
            )  # Raises if the config is invalid or lacks this dataset.
        else:
            given = as_data_loader(config, options)
            checked = options_of(given, {"dataset": dataset, **options})
            origin = self._script = ScriptData(given, dataset, overrides, has_workers=workers > 0)
            self._served = origin.refresh()
            self._epoch_marks = origin.epoch_marks()
        super().__init__(checked, _LocalConnector(origin, checked, workers, prefetch_options))
        if self._script and (epoch := max(self._epoch_marks, default=0)):
            self.set_epoch(epoch)

    def __repr__(self) -> str:
        name = self._tracker.options.dataset
        what = f"DataLoader {self._script.translation}" if self._script else f"dataset {name!r} of a config"
        return f"<LocalLoader: the {what}>"

    def __getstate__(self) -> dict[str, Any]:
        self._follow_set_epoch()
        return {**vars(self), "_served": None, "_epoch_marks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._script:
            self._epoch_marks = self._script.epoch_marks()

    # A script's `DataLoader`

    def __iter__(self) -> Iterator[Any]:
        if self._script:
            self._follow_changes(self._script)
            cursor = self._tracker.cursor
            starts_again = cursor and cursor.restarts and cursor.pass_state is not PassState.EPOCH_SET
            # As in a DataLoader, random transforms draw anew in each pass, even without shuffling.
            if cursor and starts_again and not cursor.layout.batches_left(cursor.place, cursor.rank):
                self.set_epoch(cursor.place.epoch + 1)
        return super().__iter__()

    def load_state_dict(self, state: Mapping[str, Any], on_mismatch: OnMismatch | None = None) -> None:
        if self._script:
            self._follow_changes(self._script)
        super().load_state_dict(state, on_mismatch)

    @property
    def dataset(self) -> Any:
        """The script's own dataset, if the loader was made from one."""
        return self._script.given.dataset if self._script else super().dataset

    @property
    def sampler(self) -> Any:
        return SamplerStandIn(
            self.set_epoch, self._tracker, self._script.given.sampler if self._script else None
        )

    @property
    def batch_sampler(self) -> Any:  # type: ignore[override]
        if (
            self._script
            and self._script.given.batch_size is None
            and self._script.given.batch_sampler is not None
        ):
            return SamplerStandIn(self.set_epoch, self._tracker, self._script.given.batch_sampler)
        return None

    @property
    def collate_fn(self) -> Any:
        """The `DataLoader`'s `collate_fn`. A new one applies from the next pass."""
        return self._require_script("collate_fn").given.collate_fn

    @collate_fn.setter
    def collate_fn(self, collate_fn: Any) -> None:
        script = self._require_script("collate_fn")
        script.set_collate_fn(collate_fn)
        if self._tracker.cursor is None:
            self._follow_changes(script)  # Otherwise workers would start with the old function.

    def __getattr__(self, name: str) -> Any:
        """Give the public attributes of the script's `DataLoader`, such as `num_workers` and `drop_last`."""
        return getattr(self._require_script(name).given, name)

    def _require_script(self, attribute: str) -> ScriptData:
        if self._script is None or attribute.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
        return self._script

    def _follow_set_epoch(self) -> None:
        """Go to the epoch that the script has given to its own sampler since the last call, if it has."""
        if self._script:
            before = self._epoch_marks
            self._epoch_marks = self._script.epoch_marks()
            for old, new in zip(before, self._epoch_marks, strict=False):
                if new is not old:
                    self.set_epoch(int(new))

    def _follow_changes(self, script: ScriptData) -> None:
        self._tracker.session.refuse_other_process()
        self._follow_set_epoch()
        served = script.refresh()
        if served is not self._served:
            _plan_again(self._tracker)
            self._served = served


def _plan_again(tracker: CursorTracker) -> None:
    """Connect to a dataset that has changed. If its order has too, an epoch that was begun is left."""
    tracker.end_pass()
    tracker.session.close()
    old = tracker.cursor
    if old is None:
        return
    plan = tracker.session.ask_for_plan(old.ranks, snapshots={})
    stream, place = resume(old.plan.stream, old.place, plan.stream)
    plan = replace(plan, stream=stream)
    if not old.place.position:
        place = old.place
    jump = old.jump and replace(old.jump, plan=plan, place=place)
    tracker.cursor = replace(
        old, plan=plan, place=place, jump=jump, owes_a_step=old.owes_a_step and place == old.place
    )


def _portable(config: Any, overrides: Sequence[str]) -> PortableConfig:
    if isinstance(config, Config):
        return PortableConfig(config.document, config)
    return PortableConfig(read_document(config, overrides))


class _LocalConnector:
    """Builds batches in this process, or starts private workers and connects to them."""

    def __init__(
        self, origin: Served | ScriptData, options: Options, workers: int, prefetch: PrefetchOptions
    ) -> None:
        self._origin = origin
        self._options = options
        self._workers = workers
        self._prefetch = prefetch
        self._served: Served | None = None
        """What is being served. It keeps the objects that the config names alive until `close`."""
        self._server: PrivateServer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_server": None, "_served": None}

    @rare_collections()
    def connect(
        self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks, known: pb.Description | None
    ) -> Transport:
        if self._served is None:
            self._served = self._origin if isinstance(self._origin, Served) else self._origin.current()
        served = self._served
        if not self._workers:
            return LocalTransport(self._open_catalog(served), request, assembler, known)
        workers = self._running_server(served).own_workers
        targets = [OwnWorker(name) for name in workers]
        segments = None
        if sys.platform == "linux":
            device = self._options.device
            is_for_device = device is not None and device.type != "cpu"
            segments = SegmentPool(is_for_device, self._prefetch.prefetch_bytes)
        options = ChannelOptions(own_workers=workers, segments=segments)
        return self._prefetch.transport(targets, options, Agreement(request, known), assembler, ranks)

    def _open_catalog(self, served: Served) -> Catalog:
        name = self._options.dataset
        config = served.config.resolved()
        index = open_index(config.server)
        return Catalog(config, index, {name: index_dataset(config.dataset(name), index)})

    def _running_server(self, served: Served) -> PrivateServer:
        """Start the workers if needed. They outlive a transport, so a resume does not restart them."""
        if self._server is None:
            fds = served.handover.fds if served.handover else ()
            self._server = PrivateServer(served.config.resolved(), self._options.dataset, self._workers, fds)
        try:
            self._server.wait_until_ready()
            return self._server
        except Exception as error:
            self.close()
            if not isinstance(error, CannotStart):
                raise LoaderError(str(error)) from error
            reason = str(error)
        # If the config is at fault, this raises the same error as a loader without workers would.
        self._open_catalog(served).close()
        advice = (
            "Workers import your code afresh, so a class or function that a config names cannot come from "
            "the running script or a notebook; move it to a module of its own on sys.path, pass the Dataset "
            "itself to LocalLoader, or pass workers=0"
        )
        if served.handover:
            advice = "Workers unpickle the dataset in a new process; make that work, or pass workers=0"
        raise LoaderError(f"the dataset opens in this process, but not in a worker: {reason}. {advice}")

    def close(self) -> None:
        server = self._server
        self._server = None
        if server:
            server.close()
        self._served = None
