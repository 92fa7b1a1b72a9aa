"""The parent process: it owns the port and the index, and keeps the workers alive."""

import logging
import os
import queue
import signal
import threading
import time
from contextlib import ExitStack
from typing import Any

from batchproto.rpc import join_host_port
from batchserver.config.schema import Config
from batchserver.core import resources
from batchserver.core.errors import BatchServerError
from batchserver.core.files import anonymous_file
from batchserver.datasets import index_dataset
from batchserver.datasets.opening import open_index
from batchserver.serving.crashes import CrashLog
from batchserver.serving.ports import reserve_port, resolve_host
from batchserver.serving.registration import Registration
from batchserver.serving.security import Security
from batchserver.serving.worker_process import WorkerProcess, cause_of_death
from batchserver.status.sheet_desk import SheetDesk
from batchserver.status.web import serving_status
from batchserver.telemetry.logs import IndexProgress, announce, show_notices
from batchserver.telemetry.state import Phase, State
from batchserver.telemetry.totals import Totals

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_INTERRUPT_GRACE_SECONDS = 0.2
_MAX_RESTART_DELAY_SECONDS = 30


class Supervisor:
    def __init__(self, config: Config) -> None:
        self._config, self._settings = config, config.server
        self._address = resolve_host(self._settings.host)
        self._security = Security.checked(self._settings, self._address)
        self._events: queue.SimpleQueue[tuple[WorkerProcess | None, str, Any]] = queue.SimpleQueue()
        self._count = resources.worker_count(self._settings.workers)
        self._workers: dict[int, WorkerProcess] = {}
        self._start_at = dict.fromkeys(range(self._count), 0.0)
        self._failed_starts = dict.fromkeys(range(self._count), 0)
        self._start: dict[str, Any] = {}
        self._progress: dict[str, Any] = {"task": "listing the sources"}
        self._signatures: dict[str, str] | None = None
        self._is_serving = False
        self._stop_by: float | None = None
        self._crashes = CrashLog()
        self._told: dict[str, Any] = {}
        self._totals = Totals()
        self._registration: Registration | None = None
        self._sheets = SheetDesk(lambda *order: self._post(None, "sheet wanted", order))
        self._sheet_builder: WorkerProcess | None = None
        self._started_at = self._ticked_at = self._awake_since = time.monotonic()

    def run(self) -> None:
        """Serve until SIGTERM or SIGINT."""
        settings = self._settings
        with ExitStack() as stack:
            port = stack.enter_context(reserve_port(self._address, settings.port)).getsockname()[1]
            for number in (signal.SIGTERM, signal.SIGINT):
                previous = signal.signal(number, lambda number, _: self._post(None, "signal", number))
                stack.callback(signal.signal, number, previous)
            stack.callback(self._kill_workers)
            if settings.register_dir:
                self._registration = Registration(
                    settings.register_dir, settings.advertise, self._address, port
                )
                stack.callback(self._registration.withdraw)
            self._start = {
                "document": self._config.document,
                "address": join_host_port(self._address, port),
                "token": self._security.token,
                "server": os.urandom(8).hex(),
                "count": self._count,
                "memory": (settings.memory or resources.usable_memory() // 4) // self._count,
                "cache_fds": {
                    name: anonymous_file()
                    for name, dataset in self._config.datasets.items()
                    if dataset.settings.cache and not dataset.settings.cache.dir
                },
            }
            if settings.status_port is not None:
                stack.enter_context(
                    serving_status(settings, self._address, self._security, self._state, self._sheets)
                )
            threading.Thread(target=self._index, name="index", daemon=True).start()
            while self._stop_by is None or (self._workers and time.monotonic() < self._stop_by):
                self._tick()
                try:
                    self._handle(*self._events.get(timeout=_TICK_SECONDS))
                except queue.Empty:
                    continue

    def _post(self, worker: WorkerProcess | None, kind: str, content: Any) -> None:
        self._events.put((worker, kind, content))

    def _state(self) -> State:
        """Called from the status server's threads."""
        workers = list(self._workers.values())
        ready = sum(worker.is_ready for worker in workers)
        phase: Phase = "starting" if not self._is_serving else "serving" if ready else "restarting"
        return State(
            phase=phase if self._stop_by is None else "draining",
            address=self._start["address"],
            uptime=time.monotonic() - self._started_at,
            progress={"task": "opening the pipelines"} if "snapshots" in self._told else self._progress,
            datasets={name: dataset.pipeline_type for name, dataset in self._config.datasets.items()},
            workers=self._count,
            ready_workers=ready,
            gauges=[worker.gauges for worker in workers],
            crashes=self._told.get("crashes", {}).get("messages", []),
            totals=self._totals,
        )

    def _index(self) -> None:
        try:
            index, snapshots = open_index(self._settings), {}
            with IndexProgress(self._settings.log_format) as bar:

                def progress(label: str, done: int, total: int) -> None:
                    bar(label, done, total)
                    self._progress = {"task": f"indexing {label}", "done": done, "total": total}

                for name, dataset in self._config.datasets.items():
                    snapshots[name] = [each.reference for each in index_dataset(dataset, index, progress)]
            self._post(None, "indexed", snapshots)
        except BaseException as error:
            self._post(None, "raise", error)

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked_at > 1:
            # We were paused, perhaps with the workers: their silence proves nothing.
            self._awake_since = now
        self._ticked_at = now
        if self._stop_by is not None:
            return
        for index, due in list(self._start_at.items()):
            if now >= due:
                del self._start_at[index]
                self._spawn(index)
        self._tell("crashes", self._crashes.summary())
        self._tell("progress", self._progress)
        limit = self._settings.stuck_seconds
        for worker in self._workers.values():
            since = min(worker.mark.read()[0] or now, worker.heard_at + 1)
            if worker.is_ready and now - max(since, self._awake_since) > limit:
                worker.kill(f"was stuck for over {limit:g} s (server.stuck_seconds)")

    def _tell(self, kind: str, content: Any) -> None:
        if self._told.get(kind) != content:
            self._told[kind] = content
            for worker in self._workers.values():
                worker.send(kind, content)

    def _spawn(self, index: int) -> None:
        worker = WorkerProcess(
            {**self._start, "index": index, "is_replacement": self._is_serving}, self._post
        )
        self._workers[index] = worker
        for kind, content in self._told.items():
            worker.send(kind, content)

    def _handle(self, worker: WorkerProcess | None, kind: str, content: Any) -> None:
        if kind == "raise":
            raise content
        if kind == "signal":
            self._stop(content)
        elif kind == "indexed":
            self._tell("snapshots", content)
        elif kind == "sheet wanted":
            self._order_sheet(content)
        elif worker is None:
            return
        elif kind == "ready":
            self._ready(worker, content)
        elif kind == "failed":
            if not self._is_serving:
                raise BatchServerError(content)
            logger.error("worker %d cannot start: %s", worker.index, content)
        elif kind == "report":
            self._totals.add(worker.index, content)
            worker.gauges = content["gauges"]
            for dataset, record in content["acquitted"]:
                self._crashes.acquit(dataset, record)
        elif kind == "sheet":
            self._deliver_sheet(worker, content)
        elif kind == "ended":
            self._ended(worker, content)

    def _order_sheet(self, order: tuple[str, int]) -> None:
        ready = [worker for worker in self._workers.values() if worker.is_ready]
        if ready and self._is_serving and self._stop_by is None:
            self._sheet_builder = min(ready, key=lambda worker: worker.gauges.get("admitted", 0))
            self._sheet_builder.send("sheet", order)
        else:
            self._sheets.deliver(None)

    def _deliver_sheet(self, worker: WorkerProcess, sheet: dict[str, Any] | None) -> None:
        if worker is self._sheet_builder:
            self._sheet_builder = None
            self._sheets.deliver(sheet)

    def _ready(self, worker: WorkerProcess, signatures: dict[str, str]) -> None:
        self._signatures = self._signatures or signatures
        changed = [name for name, signature in signatures.items() if signature != self._signatures[name]]
        if changed:
            raise BatchServerError(
                f"workers disagree about dataset {changed[0]}: its code, model or length differs from one "
                "start to the next; make it repeatable, and restart the server after a change"
            )
        worker.is_ready, self._failed_starts[worker.index] = True, 0
        ready = sum(each.is_ready for each in self._workers.values())
        if not self._is_serving and ready == self._count and self._stop_by is None:
            self._is_serving = True
            show_notices(self._config)
            workers = f"{self._count} worker{'s' * (self._count > 1)}"
            announce(f"serving on {self._start['address']} ({workers}; datasets: {', '.join(signatures)})")

    def _ended(self, worker: WorkerProcess, status: int) -> None:
        del self._workers[worker.index]
        if self._stop_by is not None:
            return
        _, dataset, record = worker.mark.read()
        message = f"worker {worker.index} {worker.killed_because or cause_of_death(status)}"
        if dataset:
            message += f" on record {record!r} of {dataset}" if record else f" collating a batch of {dataset}"
        if not self._is_serving and not worker.is_ready:
            raise BatchServerError(f"{message} before it could serve")
        logger.error("%s; starting another", message)
        self._crashes.add(message, dataset, record)
        self._totals.count("worker_restarts")
        self._deliver_sheet(worker, {"error": message})
        self._failed_starts[worker.index] += not worker.is_ready
        delay = min(2 ** self._failed_starts[worker.index] - 1, _MAX_RESTART_DELAY_SECONDS)
        self._start_at[worker.index] = time.monotonic() + delay

    def _stop(self, number: int) -> None:
        if self._stop_by is not None or not self._is_serving:
            self._stop_by = 0.0
            return
        grace = self._settings.drain_seconds if number == signal.SIGTERM else _INTERRUPT_GRACE_SECONDS
        logger.info("stopping; requests in progress get %g s", grace)
        self._stop_by = time.monotonic() + grace + 2
        for worker in self._workers.values():
            worker.send("drain", grace)
        if self._registration:
            self._registration.withdraw()

    def _kill_workers(self) -> None:
        for worker in self._workers.values():
            worker.kill()
        deadline = time.monotonic() + 5
        while self._workers and time.monotonic() < deadline:
            try:
                ended, kind, _ = self._events.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            if ended and kind == "ended":
                del self._workers[ended.index]
