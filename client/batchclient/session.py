"""A loader's dealings with its servers: asking for plans, and taking batches.

A session never moves the cursor. It has at most one open transport, which serves one `EpochPlan`. If a batch
is wanted from another plan, or after `close()`, the session opens a new transport for that plan's snapshots.
"""

import copy
import os
import time
from collections.abc import Mapping
from typing import Any

from batchclient.batch_info import BatchInfo, batch_info
from batchclient.cursor import Cursor, EpochPlan
from batchclient.errors import FORKED_AFTER_USE, LoaderError, TransportFailed
from batchclient.guards import refuse_data_loader_worker
from batchclient.monitoring.log import DataLog
from batchclient.monitoring.stats import LoaderStats
from batchclient.options import Options, check_expected
from batchclient.ranks import Ranks
from batchclient.tensors.assembly import Assembler
from batchclient.transport import Connector, OpenTransport
from batchproto import batch_pb2 as pb
from batchproto.stream.streams import described_snapshots, described_stream


class Session:
    def __init__(self, options: Options, connector: Connector) -> None:
        self.log = DataLog(options.dataset, options.max_bad_share)
        self._options = options
        self._connector = connector
        self._stats = LoaderStats()
        self._open: OpenTransport | None = None
        self._in_force: dict[tuple[str, int], pb.Description] = {}
        """The latest description of each plan. It differs from the plan's own once `deny` has grown."""
        self._pid: int | None = None
        self._allows_forks = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connector": copy.copy(self._connector), "_open": None, "_pid": None}

    def refuse_other_process(self) -> None:
        """Raise in a DataLoader's worker, or in a fork that cannot connect. Any other fork connects anew."""
        refuse_data_loader_worker()
        if self._pid not in (None, os.getpid()):
            if not self._allows_forks:
                raise LoaderError(FORKED_AFTER_USE)
            self._disconnect()
            self._pid = None

    def ask_for_plan(self, ranks: Ranks, snapshots: Mapping[str, str]) -> EpochPlan:
        """Ask for the dataset on these snapshots. For a source that is left out, the servers choose."""
        opened = self._connect(ranks, snapshots, known=None)
        try:
            description = opened.transport.describe()
        except LoaderError:
            self._disconnect()
            raise
        opened.description = description
        if self._options.expect:
            check_expected(self._options.expect, description.settings_json)
        plan = self.plan_of(description, ranks)
        self.log.on_description(description)
        return plan

    def plan_of(self, description: pb.Description, ranks: Ranks) -> EpochPlan:
        stream = described_stream(description, self._options.seed)
        return EpochPlan(description, stream, self._options.layout(description, ranks.world_size))

    def take_batch(self, cursor: Cursor, trained_seconds: float | None) -> tuple[Any, BatchInfo]:
        """Return the batch at the cursor. `trained_seconds` is the time since the pass's previous batch."""
        description = cursor.plan.description
        plan_key = (description.signature, cursor.layout.world_size)
        opened = self._open
        if not opened or opened.description is not description:
            known = self._in_force.get(plan_key, description)
            opened = self._connect(cursor.ranks, described_snapshots(description), known)
            opened.description = description

        addresses = cursor.addresses()
        address = next(addresses)
        started = time.monotonic()
        try:
            arrival, latency = opened.transport.take(address, addresses)
        except TransportFailed:
            self._disconnect()
            raise
        self._stats.add(arrival, latency, time.monotonic() - started, trained_seconds)

        in_force = opened.transport.describe()
        self.log.check_deny_list(in_force, cursor.place.step)
        self._in_force[plan_key] = in_force
        self.log.on_batch(arrival.header, cursor.place.step, self._stats.bad, self._stats.samples)
        info = batch_info(arrival.header, address, cursor.place, cursor.layout.length)
        return opened.assembler.hand_over(arrival), info

    def stats(self) -> dict[str, Any]:
        opened = self._open
        return self._stats.summary() | (opened.transport.stats() if opened else {})

    def close(self) -> None:
        self._disconnect()
        self._connector.close()

    def _connect(
        self, ranks: Ranks, snapshots: Mapping[str, str], known: pb.Description | None
    ) -> OpenTransport:
        self._disconnect()
        self._pid = os.getpid()
        request = self._options.request(ranks.world_size, snapshots)
        assembler = Assembler(self._options.device, self._options.float_dtype)
        opened = OpenTransport(self._connector.connect(request, assembler, ranks, known), assembler)
        self._allows_forks = opened.allows_forks
        self._open = opened
        return opened

    def _disconnect(self) -> None:
        opened = self._open
        self._open = None
        if opened:
            opened.close()
