"""The server's parent process, which holds the port, builds the index and keeps the workers alive.

Signals, workers' messages and the result of indexing all arrive as events on one queue, which the main thread
handles. Other threads may read the supervisor's state, but never change it.
"""

import logging
import os
import queue
import signal
import tempfile
import time
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import astuple

from batchproto.rpc import join_host_port
from batchserver.config.schema import Config
from batchserver.core.errors import ConfigError
from batchserver.core.runtime import resources
from batchserver.serving import messages
from batchserver.serving.crashes import crash_file_of
from batchserver.serving.ports import reserve_port, resolve_host
from batchserver.serving.security import Security, check_generated_images
from batchserver.serving.supervisor.index_keeper import IndexKeeper
from batchserver.serving.supervisor.pool import WorkerPool
from batchserver.serving.supervisor.registration import Registration, register_address, register_token
from batchserver.serving.supervisor.worker_process import (
    WorkerEnded,
    WorkerEvent,
    WorkerMessage,
    WorkerProcess,
)
from batchserver.telemetry.counters import Gauges
from batchserver.telemetry.logs import announce, show_notices
from batchserver.telemetry.state import Phase, ServerState, StartupProgress

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_PROGRESS_LINE_SECONDS = 3
_INTERRUPT_GRACE_SECONDS = 0.2
# How long a worker may take to exit, after the grace period of its requests.
_EXIT_SECONDS = 2

_Event = WorkerEvent | signal.Signals | messages.Open | BaseException
"""The last two come from the `IndexKeeper`: the snapshots that it has built, or the error that stopped it."""


class Supervisor:
    # `_acquire` sets these, so they exist only during `run`.
    _address: str
    _pool: WorkerPool
    _socket_folder: str | None = None
    _registration: Registration | None = None
    _token_file: Registration | None = None

    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = config.server
        self.host_address = resolve_host(self._settings.host)
        check_generated_images(config, self.host_address)
        self.security = Security.checked(self._settings, self.host_address)
        self._count = resources.worker_count(self._settings.workers)
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._keeper = IndexKeeper(config, self._events.put)
        self._server_id = os.urandom(8).hex()
        self._started_at = time.monotonic()
        self._is_indexed = False
        self._waiting_since = self._started_at
        self._next_progress_line = self._started_at + _PROGRESS_LINE_SECONDS
        self._impairment: str | None = None
        self._stop_by: float | None = None
        """The deadline for the workers to exit, once the server is stopping."""

    def run(self, status_page: AbstractContextManager[str] | None = None) -> None:
        """Serve until a signal stops the server. `status_page` is entered once `state` can be called."""
        resources.raise_file_limit()
        with ExitStack() as stack:
            self._acquire(stack, has_status_page=status_page is not None)
            if status_page:
                self._announce_status_page(stack.enter_context(status_page))
            self._keeper.start()
            while self._stop_by is None:
                self._tick()
                self._handle_next_event()
            while self._pool.workers() and time.monotonic() < self._stop_by:
                self._handle_next_event()

    def state(self) -> ServerState:
        """Return the current state. Any thread may call this."""
        workers = self._pool.workers()
        ready = [worker for worker in workers if worker.is_ready]
        least_busy = min(ready, key=lambda worker: worker.gauges.admitted, default=None)
        gauges_by_field = zip(*(astuple(worker.gauges) for worker in workers), strict=True)
        return ServerState(
            phase=self._phase(has_ready_worker=bool(ready)),
            address=self._address,
            uptime=time.monotonic() - self._started_at,
            progress=self._progress(),
            datasets={name: dataset.pipeline_type for name, dataset in self._config.datasets.items()},
            workers=self._count,
            ready_workers=len(ready),
            gauges=Gauges(*map(sum, gauges_by_field)),
            totals=self._pool.totals,
            crashes=self._pool.crash_messages,
            impairment=self._impairment,
            private_target=least_busy.private_target if least_busy else None,
        )

    def _acquire(self, stack: ExitStack, has_status_page: bool) -> None:
        """Acquire everything that the server holds while it runs. `stack` releases it."""
        config, settings = self._config, self._settings
        port = stack.enter_context(reserve_port(self.host_address, settings.port)).getsockname()[1]
        self._address = join_host_port(self.host_address, port)
        self._catch_signals(stack)
        if self.security.token and self.security.is_token_local:
            # The file exists only while the port is held, so it cannot replace or delete another server's.
            self._token_file = register_token(self.security.token, self._address)
            stack.callback(self._token_file.withdraw)
        if has_status_page:
            # Only this user can enter the folder, so the sockets in it need no TLS.
            self._socket_folder = stack.enter_context(_private_folder())
        pool = WorkerPool(
            config,
            config.datasets,
            self._count,
            self._endpoint,
            self._events.put,
            crash_file=crash_file_of(config),
        )
        self._pool = stack.enter_context(closing(pool))
        if settings.register_dir:
            self._registration = register_address(
                settings.register_dir, settings.advertise, self.host_address, port
            )
            stack.callback(self._registration.withdraw)

    def _announce_status_page(self, url: str) -> None:
        login = f" (any user name, and the password in {self._token_file.path})" if self._token_file else ""
        logger.info("status page at %s%s", url, login)

    def _catch_signals(self, stack: ExitStack) -> None:
        def post(number: int, frame: object) -> None:
            self._events.put(signal.Signals(number))

        numbers = [signal.SIGTERM, signal.SIGINT]
        # `nohup` ignores SIGHUP, which means that the server should outlive its terminal.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, post))

    def _endpoint(self, index: int) -> messages.WorkerEndpoint:
        target = f"unix:{self._socket_folder}/{index}" if self._socket_folder else None
        return messages.WorkerEndpoint(self._server_id, self._count, target, self._address, self.security)

    def _phase(self, has_ready_worker: bool) -> Phase:
        if self._stop_by is not None:
            return "draining"
        if not self._pool.has_served:
            return "starting"
        if self._impairment:
            return "impaired"
        return "serving" if has_ready_worker else "restarting"

    def _progress(self) -> StartupProgress:
        if self._is_indexed:
            return StartupProgress(activity=self._pool.start_activity)
        return self._keeper.progress()

    def _tick(self) -> None:
        impairment = self._keeper.impairment()
        if impairment and impairment != self._impairment:
            logger.error("not ready: %s", impairment)
        elif self._impairment and not impairment:
            logger.info("the problem is resolved: the storage answers, and nothing is missing")
        self._impairment = impairment
        self._pool.broadcast(messages.Impaired(impairment is not None))
        self._pool.broadcast(self._progress())
        self._pool.tick()
        self._log_slow_start()

    def _log_slow_start(self) -> None:
        """Log, at growing intervals, that no worker is ready yet. Indexing logs its own progress."""
        now = time.monotonic()
        if not self._is_indexed or any(worker.is_ready for worker in self._pool.workers()):
            self._waiting_since, self._next_progress_line = now, now + _PROGRESS_LINE_SECONDS
        elif now >= self._next_progress_line:
            waited = now - self._waiting_since
            self._next_progress_line = now + waited
            logger.info("workers are loading the pipelines, and compiling any new kernels (%.0f s)", waited)

    def _handle_next_event(self) -> None:
        try:
            event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return
        match event:
            case signal.Signals():
                self._stop(event)
            case BaseException():
                raise event
            case messages.Open():
                self._is_indexed = True
                self._pool.open(event)
            case WorkerMessage(worker, message):
                self._handle_message(worker, message)
            case WorkerEnded(worker, status) if self._stop_by is None:
                self._pool.replace(worker, status)
            case WorkerEnded(worker):
                self._pool.remove(worker)

    def _handle_message(self, worker: WorkerProcess, message: messages.ToSupervisor) -> None:
        had_served = self._pool.has_served
        self._pool.handle_message(worker, message)
        match message:
            case messages.WorkerReady() if self._pool.has_served and not had_served and self._stop_by is None:
                self._announce(message)
            case messages.Heartbeat(has_failed_reads=True):
                self._keeper.check_soon()

    def _announce(self, ready: messages.WorkerReady) -> None:
        show_notices(self._config)
        # Every worker finds the same data warnings when it starts, so one worker's list is enough.
        for dataset, warnings in ready.warnings.items():
            self._pool.totals.add_warnings(dataset, warnings)
        workers = "1 worker" if self._count == 1 else f"{self._count} workers"
        announce(f"serving on {self._address} ({workers}; datasets: {', '.join(ready.signatures)})")

    def _stop(self, number: signal.Signals) -> None:
        if self._stop_by is not None:
            # A second signal ends the wait. SIGHUP does not count, because a closing terminal sends it twice.
            if number != signal.SIGHUP:
                self._stop_by = 0.0
            return
        if not self._pool.has_served:
            logger.info("stopping on %s", number.name)
            self._stop_by = 0.0
            return
        grace = _INTERRUPT_GRACE_SECONDS if number == signal.SIGINT else self._settings.drain_seconds
        logger.info("stopping on %s; requests in progress get %g s", number.name, grace)
        self._stop_by = time.monotonic() + grace + _EXIT_SECONDS
        for worker in self._pool.workers():
            worker.send(messages.Drain(grace))
        if self._registration:
            self._registration.withdraw()


def _private_folder() -> AbstractContextManager[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="batchserver-")
    except OSError as error:
        raise ConfigError(f"the status page needs a temporary folder ({error}); set TMPDIR") from None
