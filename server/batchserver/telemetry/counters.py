"""A worker's counters, and the report in which it sends them to the supervisor."""

import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning, DataWarnings
from batchproto.rpc import bytes_text

STAGES = ("queue", "read", "sample", "collate", "send")
MAX_CLIENTS = 4096
_MAX_BAD_PER_REPORT = 1000


class Series(NamedTuple):
    """The key of one counter."""

    metric: str
    dataset: str = ""
    label: str = ""


@dataclass(frozen=True)
class ClientNote:
    """The number of samples that a client has received, and the address of its latest batch."""

    samples: int
    dataset: str
    epoch: int
    offset: int


@dataclass
class WorkerReport:
    """What a worker did in the `seconds` since its last report."""

    seconds: float = 0.0
    counts: dict[Series, float] = field(default_factory=lambda: defaultdict(float))
    clients: dict[str, ClientNote] = field(default_factory=dict)
    bad_records: dict[tuple[str, str], str] = field(default_factory=dict)
    """The reason why each record is bad, by its dataset and name."""
    warnings: dict[str, DataWarnings] = field(default_factory=lambda: defaultdict(DataWarnings))
    """The data warnings of each dataset."""


@dataclass(frozen=True)
class Gauges:
    """The requests that a worker holds at one moment."""

    admitted: int = 0
    waiting: int = 0
    admitted_bytes: int = 0
    budget_bytes: int = 0


class Counters:
    """Collects a worker's next report. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._report = WorkerReport()
        self._reported_at = time.monotonic()
        self._reported_cpu_seconds = 0.0

    def count(self, series: Series) -> None:
        with self._lock:
            self._report.counts[series] += 1

    def count_batch(
        self, request: pb.BatchRequest, client: str, header: pb.Header, stage_seconds: dict[str, float]
    ) -> None:
        dataset = request.dataset
        amounts = {
            "batches": 1,
            "samples": len(header.names),
            "bytes": sum(header.buffer_sizes),
            "cache_hits": header.cache_hits,
            "bad_records": len(header.substitutions),
        }
        with self._lock:
            for metric, amount in amounts.items():
                self._report.counts[Series(metric, dataset)] += amount
            for stage, seconds in stage_seconds.items():
                self._report.counts[Series("stage_seconds", dataset, stage)] += seconds
            self._note_client(client, request, len(header.names))
            for bad in header.substitutions:
                if not bad.denied and len(self._report.bad_records) < _MAX_BAD_PER_REPORT:
                    self._report.bad_records[dataset, bytes_text(bad.name)] = bad.reason
            for warning in header.doubts:
                self._report.warnings[dataset].add(DataWarning.from_message(warning))

    def take_report(self) -> WorkerReport:
        """Return everything that was counted since the last call."""
        with self._lock:
            report, self._report = self._report, WorkerReport()
            now = time.monotonic()
            cpu_seconds = time.process_time()
            report.seconds = now - self._reported_at
            report.counts[Series("cpu_seconds")] = cpu_seconds - self._reported_cpu_seconds
            self._reported_at = now
            self._reported_cpu_seconds = cpu_seconds
        return report

    def _note_client(self, client: str, request: pb.BatchRequest, samples: int) -> None:
        if known := self._report.clients.get(client):
            samples += known.samples
        elif len(self._report.clients) >= MAX_CLIENTS:
            return
        address = request.address
        self._report.clients[client] = ClientNote(samples, request.dataset, address.epoch, address.offset)
