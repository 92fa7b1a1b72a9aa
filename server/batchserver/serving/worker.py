"""A worker process: one gRPC server, which obeys the supervisor and ends with it."""

import ctypes
import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from batchproto import batch_pb2 as pb
from batchproto import rpc
from batchserver.config.schema import ServerSettings, parse_config
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.datasets import open_dataset
from batchserver.datasets.opening import open_index
from batchserver.serving.admission import MAX_ADMITTED, MAX_WAITING
from batchserver.serving.crashes import Mark
from batchserver.serving.link import Link
from batchserver.serving.security import Security
from batchserver.serving.service import Service
from batchserver.telemetry.logs import configure_logging

logger = logging.getLogger(__name__)

REPORT_SECONDS = 1.0
_SPARE_THREADS = 256
_PR_SET_PDEATHSIG = 1
_OPTIONS = (
    ("grpc.so_reuseport", 1),
    # Above our own limit, whose refusal is the clearer one.
    ("grpc.max_receive_message_length", 4 * rpc.MAX_REQUEST_BYTES),
    # A trainer that is frozen or gone must not hold its share of the memory for ever.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_ping_strikes", 0),
)
_Health = health_pb2.HealthCheckResponse


class Worker:
    def __init__(self, link: Link, start: dict[str, Any]) -> None:
        self._link, self._start = link, start
        self._settings = ServerSettings.parse(start["document"].get("server", {}), "server")
        self._security = Security(start["token"], self._settings.tls)
        configure_logging(self._settings.log_format)
        identity = pb.Worker(server=start["server"], index=start["index"], count=start["count"])
        self._service = Service(identity, self._security, start["memory"], Mark(start["mark_fd"]))
        self._health = health.HealthServicer()
        self._server: grpc.Server | None = None
        self._snapshots: queue.SimpleQueue[dict[str, list[str]]] = queue.SimpleQueue()
        self._draining = threading.Lock()

    def run(self, messages: Iterator[tuple[str, Any]]) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._begin_drain(self._settings.drain_seconds))
        threading.Thread(target=self._obey, args=(messages,), name="orders", daemon=True).start()
        # A replacement stays off the port until it can serve: its siblings already do.
        if not self._start["is_replacement"]:
            self._listen()
        config = parse_config(self._start["document"])
        index, fingerprints = open_index(config.server), self._snapshots.get()
        self._service.progress = pb.Progress(task="opening the pipelines")
        datasets = {
            name: open_dataset(
                dataset, list(map(index.reopen, fingerprints[name])), self._start["cache_fds"].get(name)
            )
            for name, dataset in config.datasets.items()
        }
        # The collector need never look at the libraries again.
        gc.collect()
        gc.freeze()
        self._service.datasets = datasets
        if self._server is None:
            self._listen()
        self._set_readiness(_Health.SERVING)
        self._link.send("ready", {name: dataset.signature for name, dataset in datasets.items()})
        while True:
            self._report()
            time.sleep(REPORT_SECONDS)

    def _listen(self) -> None:
        threads = MAX_ADMITTED + MAX_WAITING + _SPARE_THREADS
        server = grpc.server(
            ThreadPoolExecutor(threads, "request"), [self._service.handler()], options=_OPTIONS
        )
        self._set_readiness(_Health.NOT_SERVING)
        self._health.set("liveness", _Health.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            (rpc.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server
        )
        address, credentials = self._start["address"], self._security.grpc_credentials()
        try:
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {address}; check --port and server.tls") from None
        server.start()
        self._server = server

    def _set_readiness(self, status: int) -> None:
        for name in ("", rpc.SERVICE):
            self._health.set(name, status)

    def _obey(self, messages: Iterator[tuple[str, Any]]) -> None:
        service = self._service
        for kind, content in messages:
            if kind == "progress":
                service.progress = pb.Progress(**content)
            elif kind == "snapshots":
                self._snapshots.put(content)
            elif kind == "crashes":
                service.crashes = content["messages"]
                service.suspects = {(dataset, record): n for dataset, record, n in content["suspects"]}
            elif kind == "drain":
                self._begin_drain(content)
            elif kind == "sheet":
                threading.Thread(target=self._send_sheet, args=content, name="sheet", daemon=True).start()
        os._exit(1)

    def _send_sheet(self, dataset: str, step: int) -> None:
        # Only now, since it loads image code that this worker's pipelines may not need.
        from batchserver.status.sheet_building import build_sheet

        self._link.send("sheet", build_sheet(self._service, dataset, step))

    def _report(self) -> None:
        service = self._service
        acquitted, service.acquitted = service.acquitted, []
        gauges = {
            "admitted": service.admission.admitted,
            "waiting": service.admission.waiting,
            "admitted_bytes": service.admission.admitted_bytes,
            "budget_bytes": service.admission.budget,
        }
        report = {"gauges": gauges, "acquitted": acquitted}
        self._link.send("report", report | service.ledger.drain())

    def _begin_drain(self, seconds: float) -> None:
        if self._draining.acquire(blocking=False):
            threading.Thread(target=self._drain, args=(seconds,), name="drain", daemon=True).start()

    def _drain(self, seconds: float) -> None:
        self._set_readiness(_Health.NOT_SERVING)
        if self._server:
            self._server.stop(seconds)
            # Not until every connection has closed: an idle client does not notice that it should.
            deadline, admission = time.monotonic() + seconds, self._service.admission
            while admission.load() and time.monotonic() < deadline:
                time.sleep(0.02)
            self._server.wait_for_termination(0.3)
        self._report()
        _exit(self._link, 0)


def _exit(link: Link, status: int) -> NoReturn:
    """At once: a pipeline's threads, or one stuck in storage, must not keep the process."""
    link.close()
    sys.stdout.flush()
    os._exit(status)


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Threads that send chunks need the interpreter briefly and often while another computes.
    sys.setswitchinterval(0.001)
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    messages = link.receive()
    try:
        Worker(link, next(messages)[1]).run(messages)
    except BatchServerError as error:
        link.send("failed", str(error))
    except StopIteration:
        pass
    except Exception as error:
        logger.exception("a worker failed")
        link.send("failed", f"a worker failed with {error!r}")
    _exit(link, 1)
