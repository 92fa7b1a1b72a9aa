"""What a worker counts, and the report in which it hands that to the supervisor."""

import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from batchproto import batch_pb2 as pb
from batchproto.doubts import Doubt, Doubts
from batchproto.rpc import bytes_text

STAGES = ("queue", "read", "sample", "collate", "send")
MAX_CLIENTS = 4096
_MAX_BAD_PER_REPORT = 1000


class Series(NamedTuple):
    """What one counter counts."""

    metric: str
    dataset: str = ""
    label: str = ""


class BadRecordNote(NamedTuple):
    dataset: str
    name: str
    reason: str


@dataclass(frozen=True)
class ClientNote:
    """How many samples a client got, and where its latest batch lay."""

    samples: int
    dataset: str
    epoch: int
    offset: int


@dataclass(frozen=True)
class Report:
    """What a worker did in the `seconds` since its last report."""

    seconds: float
    counts: dict[Series, float]
    clients: dict[str, ClientNote] = field(default_factory=dict)
    bad_records: list[BadRecordNote] = field(default_factory=list)
    doubts: dict[str, list[Doubt]] = field(default_factory=dict)
    """By dataset."""


@dataclass(frozen=True)
class Gauges:
    """The requests that a worker holds at one moment."""

    admitted: int = 0
    waiting: int = 0
    admitted_bytes: int = 0
    budget_bytes: int = 0


class Counters:
    """Any thread may count."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[Series, float] = defaultdict(float)
        self._clients: dict[str, ClientNote] = {}
        self._bad_reasons: dict[tuple[str, str], str] = {}
        self._doubts: dict[str, Doubts] = defaultdict(Doubts)
        self._reported_at = time.monotonic()
        self._reported_cpu_seconds = 0.0

    def count(self, series: Series) -> None:
        with self._lock:
            self._counts[series] += 1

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
                self._counts[Series(metric, dataset)] += amount
            for stage, seconds in stage_seconds.items():
                self._counts[Series("stage_seconds", dataset, stage)] += seconds
            self._note_client(client, request, len(header.names))
            for bad in header.substitutions:
                if not bad.denied and len(self._bad_reasons) < _MAX_BAD_PER_REPORT:
                    self._bad_reasons[dataset, bytes_text(bad.name)] = bad.reason
            for doubt in header.doubts:
                self._doubts[dataset].add(Doubt.from_message(doubt))

    def take_report(self) -> Report:
        """All that was counted since the last call."""
        with self._lock:
            now = time.monotonic()
            cpu_seconds = time.process_time()
            self._counts[Series("cpu_seconds")] = cpu_seconds - self._reported_cpu_seconds
            report = Report(
                seconds=now - self._reported_at,
                counts=dict(self._counts),
                clients=dict(self._clients),
                bad_records=[BadRecordNote(*record, reason) for record, reason in self._bad_reasons.items()],
                doubts={dataset: list(doubts) for dataset, doubts in self._doubts.items()},
            )
            for table in (self._counts, self._clients, self._bad_reasons, self._doubts):
                table.clear()
            self._reported_at = now
            self._reported_cpu_seconds = cpu_seconds
        return report

    def _note_client(self, client: str, request: pb.BatchRequest, samples: int) -> None:
        if known := self._clients.get(client):
            samples += known.samples
        elif len(self._clients) >= MAX_CLIENTS:
            return
        address = request.address
        self._clients[client] = ClientNote(samples, request.dataset, address.epoch, address.offset)
