"""The parent process: it owns the port and the index, and keeps the workers alive.

All that happens reaches it as an event on one queue, and one thread handles those. Other threads only read.
"""

import logging
import os
import queue
import signal
import tempfile
import time
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import astuple, dataclass

from batchproto.rpc import join_host_port
from batchserver.config.schema import Config
from batchserver.core.errors import ConfigError
from batchserver.core.files import anonymous_file
from batchserver.core.runtime import resources
from batchserver.serving import messages
from batchserver.serving.crashes import CrashLog, crash_file_of
from batchserver.serving.index_keeper import Indexed, IndexingFailed, IndexKeeper
from batchserver.serving.memory.limits import caches_in_memory, memory_bound
from batchserver.serving.pool import WorkerPool
from batchserver.serving.ports import reserve_port, resolve_host
from batchserver.serving.registration import Registration
from batchserver.serving.security import Security, check_generated_images
from batchserver.serving.worker_process import Ended, Said, WorkerProcess
from batchserver.telemetry.counters import Gauges
from batchserver.telemetry.logs import announce, show_notices
from batchserver.telemetry.state import Phase, Progress, State
from batchserver.telemetry.totals import Totals

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_INTERRUPT_GRACE_SECONDS = 0.2
# What a worker gets to end by itself, beyond the grace of its requests.
_EXIT_SECONDS = 2
_KILL_SECONDS = 5


@dataclass(frozen=True)
class _Signalled:
    number: signal.Signals


_Event = Said | Ended | Indexed | IndexingFailed | _Signalled


class Supervisor:
    # These exist only while it runs. `_acquire` sets them.
    _address: str
    _socket_folder: str | None = None
    _oversize_fd: int
    _cache_fds: dict[str, int]
    _crashes: CrashLog
    _pool: WorkerPool
    _registration: Registration | None = None

    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = config.server
        self.host_address = resolve_host(self._settings.host)
        check_generated_images(config, self.host_address)
        self.security = Security.checked(self._settings, self.host_address)
        self._count = resources.worker_count(self._settings.workers)
        self._memory = memory_bound(config, self._count)
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._keeper = IndexKeeper(config, self._events.put)
        self._totals = Totals()
        self._server_id = os.urandom(8).hex()
        self._started_at = time.monotonic()
        self._is_indexed = False
        self._impairment: str | None = None
        self._crash_messages: list[str] = []
        self._stop_by: float | None = None
        """Set once the server is stopping."""

    def run(self, status_page: AbstractContextManager[object] | None = None) -> None:
        """Serve until a signal stops it. `status_page` is entered once `state` can be called."""
        resources.raise_file_limit()
        with ExitStack() as stack:
            self._acquire(stack, needs_private_sockets=status_page is not None)
            stack.enter_context(status_page or nullcontext())
            self._keeper.start()
            while self._stop_by is None:
                self._tick()
                self._handle_next_event()
            while self._pool.workers() and time.monotonic() < self._stop_by:
                self._handle_next_event()

    def state(self) -> State:
        """Any thread may call it."""
        workers = self._pool.workers()
        ready = [worker for worker in workers if worker.is_ready]
        least_busy = min(ready, key=lambda worker: worker.gauges.admitted, default=None)
        gauges_by_field = zip(*(astuple(worker.gauges) for worker in workers), strict=True)
        return State(
            phase=self._phase(has_ready_worker=bool(ready)),
            address=self._address,
            uptime=time.monotonic() - self._started_at,
            progress=self._progress(),
            datasets={name: dataset.pipeline_type for name, dataset in self._config.datasets.items()},
            workers=self._count,
            ready_workers=len(ready),
            gauges=Gauges(*map(sum, gauges_by_field)),
            totals=self._totals,
            crashes=self._crash_messages,
            impairment=self._impairment,
            private_target=least_busy.private_target if least_busy else None,
        )

    def _acquire(self, stack: ExitStack, needs_private_sockets: bool) -> None:
        """Take all that the server holds while it runs. `stack` gives it back."""
        settings = self._settings
        port = stack.enter_context(reserve_port(self.host_address, settings.port)).getsockname()[1]
        self._address = join_host_port(self.host_address, port)
        self._catch_signals(stack)
        if needs_private_sockets:
            # Only this user can enter the folder, so its sockets need no TLS.
            self._socket_folder = stack.enter_context(_private_folder())
        self._oversize_fd = anonymous_file()
        self._cache_fds = {name: anonymous_file() for name in caches_in_memory(self._config)}
        for fd in (self._oversize_fd, *self._cache_fds.values()):
            stack.callback(os.close, fd)
        self._crashes = stack.enter_context(closing(CrashLog(crash_file_of(self._config), self._count)))
        self._pool = WorkerPool(self._count, self._spawn, settings.stuck_seconds, self._crashes, self._totals)
        stack.callback(self._kill_workers)
        if settings.register_dir:
            self._registration = Registration(
                settings.register_dir, settings.advertise, self.host_address, port
            )
            stack.callback(self._registration.withdraw)

    def _catch_signals(self, stack: ExitStack) -> None:
        def post(number: int, frame: object) -> None:
            self._events.put(_Signalled(signal.Signals(number)))

        numbers = [signal.SIGTERM, signal.SIGINT]
        # Under `nohup`, the user wants the server to outlive its terminal.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, post))

    def _spawn(self, index: int) -> WorkerProcess:
        start = messages.Start(
            document=self._config.document,
            token=self.security.token,
            address=self._address,
            private_target=f"unix:{self._socket_folder}/{index}" if self._socket_folder else None,
            server_id=self._server_id,
            index=index,
            count=self._count,
            memory=self._memory,
            progress=self._progress(),
            crash_fd=self._crashes.fd,
            oversize_fd=self._oversize_fd,
            cache_fds=self._cache_fds,
        )
        return WorkerProcess(start, self._events.put)

    def _phase(self, has_ready_worker: bool) -> Phase:
        if self._stop_by is not None:
            return "draining"
        if not self._pool.has_served:
            return "starting"
        if self._impairment:
            return "impaired"
        return "serving" if has_ready_worker else "restarting"

    def _progress(self) -> Progress:
        if self._is_indexed:
            return Progress("opening the pipelines", activity=self._pool.start_activity)
        return self._keeper.progress()

    def _tick(self) -> None:
        impairment = self._keeper.impairment()
        if impairment and impairment != self._impairment:
            logger.error("not ready: %s", impairment)
        elif self._impairment and not impairment:
            logger.info("that has passed: the storage answers, and nothing is missing")
        self._impairment = impairment
        crashes = self._crashes.recent()
        self._crash_messages = crashes.messages
        self._pool.tell(crashes)
        self._pool.tell(messages.Impaired(impairment is not None))
        self._pool.tell(self._progress())
        self._pool.tick()

    def _handle_next_event(self) -> None:
        try:
            event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return
        match event:
            case _Signalled(number):
                self._stop(number)
            case IndexingFailed(error):
                raise error
            case Indexed(references):
                self._is_indexed = True
                self._pool.open(messages.Open(references))
            case Said(worker, message):
                self._hear(worker, message)
            case Ended(worker, status) if self._stop_by is None:
                self._pool.replace(worker, status)
            case Ended(worker):
                self._pool.remove(worker)

    def _hear(self, worker: WorkerProcess, message: messages.ToSupervisor) -> None:
        had_served = self._pool.has_served
        self._pool.hear(worker, message)
        match message:
            case messages.Ready() if self._pool.has_served and not had_served and self._stop_by is None:
                self._announce(message)
            case messages.Heartbeat(has_failed_reads=True):
                self._keeper.check_soon()

    def _announce(self, ready: messages.Ready) -> None:
        show_notices(self._config)
        # Every worker finds the same doubts at its start, so those of one will do.
        for dataset, doubts in ready.doubts.items():
            self._totals.add_doubts(dataset, doubts)
        workers = "1 worker" if self._count == 1 else f"{self._count} workers"
        announce(f"serving on {self._address} ({workers}; datasets: {', '.join(ready.signatures)})")

    def _stop(self, number: signal.Signals) -> None:
        if self._stop_by is not None:
            # A second signal ends the wait. But a closing terminal sends two hang-ups by itself.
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

    def _kill_workers(self) -> None:
        for worker in self._pool.workers():
            worker.kill()
        # Wait for them, so that the port is free when the command returns.
        deadline = time.monotonic() + _KILL_SECONDS
        while self._pool.workers() and time.monotonic() < deadline:
            try:
                event = self._events.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            if isinstance(event, Ended):
                self._pool.remove(event.worker)


def _private_folder() -> AbstractContextManager[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="batchserver-")
    except OSError as error:
        raise ConfigError(f"the status page needs a temporary folder ({error}); set TMPDIR") from None
