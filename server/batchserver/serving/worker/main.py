"""A worker process: one gRPC server that follows the supervisor's messages and exits with it.

The main thread opens the datasets, and then sends a heartbeat every second. A second thread receives the
supervisor's messages. gRPC's threads run the `Service`.
"""

import contextlib
import gc
import logging
import os
import queue
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from batchproto import rpc
from batchproto.startup import long_lived_objects
from batchserver.config.schema import ServerSettings, parse_config
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.core.runtime import shared_arrays
from batchserver.core.runtime.unix_sockets import short_target
from batchserver.datasets import Catalog
from batchserver.datasets.opening import open_index
from batchserver.serving import messages
from batchserver.serving.crashes import CurrentRecord
from batchserver.serving.memory.admission import MAX_ADMITTED, MAX_WAITING
from batchserver.serving.ports import drop_sockets
from batchserver.serving.worker.service import Service
from batchserver.serving.worker.watch import RecordWatch
from batchserver.telemetry.logs import configure_logging
from batchserver.telemetry.state import StartupProgress

logger = logging.getLogger(__name__)

# Extra threads for health checks, Describe, and cancelled requests that are still blocked in a read.
_SPARE_THREADS = 384
_OPTIONS = (
    ("grpc.so_reuseport", 1),
    # This is above the service's own limit, which gives a clearer error.
    ("grpc.max_receive_message_length", 4 * rpc.MAX_REQUEST_BYTES),
    # A trainer that is frozen or gone must not hold its share of the memory for ever.
    ("grpc.keepalive_time_ms", 30_000),
    # On a slow link, a ping waits behind the data, so these timeouts are long.
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_ping_strikes", 0),
)
_Health = health_pb2.HealthCheckResponse


class _WorkerServer:
    def __init__(self, connection: Connection, start: messages.Start) -> None:
        self._connection = connection
        self._start = start
        self._endpoint = start.endpoint
        self._settings = ServerSettings.parse(start.document.get("server") or {}, "server")
        configure_logging(self._settings.log_format)
        self._security = start.endpoint.security
        self._watch = RecordWatch(CurrentRecord(start.crash_fd, start.index))
        self._service = Service(start, self._security, self._watch)
        self._health = health.HealthServicer()
        self._health.set("liveness", _Health.SERVING)
        self._open_messages: queue.SimpleQueue[messages.Open] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._drain_begun = threading.Lock()
        self._lock = threading.Lock()
        """Guards `_server` and `_reasons_not_ready`."""
        self._server: grpc.Server | None = None
        self._until_exit = contextlib.ExitStack()
        self._reasons_not_ready: set[str] = set()

    def run(self) -> NoReturn:
        self._set_not_ready("starting", True)
        signal.signal(signal.SIGTERM, lambda *_: self._begin_drain(self._settings.drain_seconds))
        os.register_at_fork(after_in_child=self._reset_in_fork)
        threading.Thread(target=self._receive_messages, name="supervisor", daemon=True).start()
        try:
            self._open()
        except Exception as error:
            self._fail_start(error)
        while True:
            self._send(self._service.take_heartbeat())
            self._service.release_segments()
            if culprit := self._watch.find_hung_read(self._settings.stuck_seconds):
                self._send(messages.HungRead(culprit))
            time.sleep(messages.HEARTBEAT_SECONDS)

    @long_lived_objects()
    def _open_catalog(self) -> Catalog:
        config = parse_config(self._start.document)
        index = open_index(config.server)
        references = self._open_messages.get().snapshots
        snapshots = {name: list(map(index.reopen, of_sources)) for name, of_sources in references.items()}
        shared_arrays.share_within(self._endpoint.group_id or self._endpoint.server_id)
        catalog = Catalog(config, index, snapshots, self._start.cache_fds)
        gc.collect()  # Garbage that users' code has left may be large, and would otherwise stay for ever.
        return catalog

    def _open(self) -> None:
        catalog = self._open_catalog()
        self._service.catalog = catalog
        self._set_not_ready("starting", False)
        self._listen()
        signatures = {name: dataset.signature for name, dataset in catalog.datasets.items()}
        warnings = {name: list(dataset.warnings) for name, dataset in catalog.datasets.items()}
        self._send(messages.WorkerReady(signatures, warnings))

    def _receive_messages(self) -> None:
        try:
            while True:
                self._handle(self._connection.recv())
        except (EOFError, OSError):
            _exit(1)
        except Exception as error:
            self._fail_start(error)

    def _handle(self, message: messages.ToWorker) -> None:
        match message:
            case messages.Listen() if self._endpoint.address:
                self._listen()
            case StartupProgress():
                self._service.progress = message
            case messages.Open():
                self._open_messages.put(message)
            case messages.Crashes():
                self._watch.crashes = message
            case messages.Impaired():
                self._set_not_ready("impaired", message.is_impaired)
            case messages.Drain():
                self._begin_drain(message.seconds)

    def _send(self, message: messages.ToSupervisor) -> None:
        # If the supervisor has gone, `_receive_messages` ends this process.
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    def _listen(self) -> None:
        with self._lock:
            if self._server:
                return
            threads = ThreadPoolExecutor(MAX_ADMITTED + MAX_WAITING + _SPARE_THREADS, "request")
            server = grpc.server(threads, [self._service.handler()], options=_OPTIONS)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            services = (rpc.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
            reflection.enable_server_reflection(services, server)
            if address := self._endpoint.address:
                _bind(server, address, self._security.grpc_credentials(), "--port and server.tls")
            if target := self._endpoint.private_target:
                _make_private_folder(target)
                # gRPC deletes the socket by this name when it stops, so the name must stay valid until then.
                target = self._until_exit.enter_context(short_target(target))
                _bind(server, target, None, "that TMPDIR is a short, local path")
            server.start()
            self._server = server

    def _set_not_ready(self, reason: str, applies: bool) -> None:
        """Add or remove a reason. The health service reports the worker as ready while there is none."""
        with self._lock:
            if applies:
                self._reasons_not_ready.add(reason)
            else:
                self._reasons_not_ready.discard(reason)
            for name in ("", rpc.SERVICE):
                self._health.set(name, _Health.NOT_SERVING if self._reasons_not_ready else _Health.SERVING)

    def _reset_in_fork(self) -> None:
        """Stop a fork from acting as a worker. Users' code may fork, as `multiprocessing.Manager` does."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._endpoint.address:
            drop_sockets(int(self._endpoint.address.rpartition(":")[2]))

    def _begin_drain(self, seconds: float) -> None:
        # A signal handler calls this, so it must not wait for a lock.
        if self._drain_begun.acquire(blocking=False):
            threading.Thread(target=self._drain, args=(seconds,), name="drain", daemon=True).start()

    def _drain(self, seconds: float) -> None:
        self._set_not_ready("draining", True)
        if self._server:
            self._server.stop(seconds)
            # gRPC would wait until every connection has closed, which an idle client never does.
            deadline = time.monotonic() + seconds
            while not self._service.is_idle() and time.monotonic() < deadline:
                time.sleep(0.02)
            self._server.wait_for_termination(0.3)
        self._send(self._service.take_heartbeat())
        _exit(0)

    def _fail_start(self, error: Exception) -> NoReturn:
        reason = str(error)
        if not isinstance(error, BatchServerError):
            logger.error("a worker failed", exc_info=error)
            reason = f"a worker failed with {error!r}"
        self._send(messages.StartFailed(reason))
        _exit(1)


def _bind(server: grpc.Server, target: str, credentials: grpc.ServerCredentials | None, hint: str) -> None:
    try:
        if credentials:
            server.add_secure_port(target, credentials)
        else:
            server.add_insecure_port(target)
    except RuntimeError:
        raise ConfigError(f"cannot listen on {target}; check {hint}") from None


def _make_private_folder(target: str) -> None:
    """Make a Unix socket's folder. Only this user can enter it, so the socket needs no TLS."""
    folder = os.path.dirname(target.removeprefix("unix:"))
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make {folder} for a socket: {error.strerror}; set TMPDIR") from None


def _exit(status: int) -> NoReturn:
    """Exit immediately, without waiting for a pipeline's threads or for one that is stuck in a read."""
    with contextlib.suppress(OSError):  # the terminal may have hung up
        sys.stdout.flush()
    shared_arrays.release_all()
    os._exit(status)


def run_worker(connection: Connection) -> None:
    # Only the supervisor acts on these signals, even if a scheduler sends them to every process of a job.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Threads that send chunks need the GIL briefly and often while another thread computes.
    sys.setswitchinterval(0.001)
    try:
        _WorkerServer(connection, connection.recv()).run()
    except SystemExit as request:
        # Users' code has called `sys.exit`. A normal exit would wait for gRPC's threads.
        logger.error("a pipeline called sys.exit(%r)", request.code)
        _exit(1)
