"""What a worker has done since it last reported to the supervisor."""

import threading
import time
from collections import defaultdict
from typing import Any

from batchproto import batch_pb2 as pb
from batchproto.rpc import bytes_text

STAGES = ("queue", "read", "sample", "collate", "send")
MAX_CLIENTS = 4096
_MAX_BAD_PER_REPORT = 1000


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[tuple[str, str, str], float] = defaultdict(float)
        self._clients: dict[str, list[Any]] = {}
        self._bad: dict[tuple[str, str], str] = {}
        self._drained_at, self._cpu_seconds = time.monotonic(), 0.0

    def count(self, metric: str, dataset: str = "", label: str = "", amount: float = 1) -> None:
        with self._lock:
            self._counts[metric, dataset, label] += amount

    def served(
        self, request: pb.BatchRequest, client: str, header: pb.Header, stages: dict[str, float]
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
                self._counts[metric, dataset, ""] += amount
            for stage, seconds in stages.items():
                self._counts["stage_seconds", dataset, stage] += seconds
            if len(self._clients) < MAX_CLIENTS:
                samples = self._clients.get(client, [0])[0] + len(header.names)
                self._clients[client] = [samples, dataset, request.address.epoch, request.address.offset]
            for bad in header.substitutions:
                if not bad.denied and len(self._bad) < _MAX_BAD_PER_REPORT:
                    self._bad[dataset, bytes_text(bad.name)] = bad.reason

    def drain(self) -> dict[str, Any]:
        with self._lock:
            now, cpu_seconds = time.monotonic(), time.process_time()
            self._counts["cpu_seconds", "", ""] = cpu_seconds - self._cpu_seconds
            report = {
                "seconds": now - self._drained_at,
                "counts": [[*key, amount] for key, amount in self._counts.items()],
                "clients": dict(self._clients),
                "bad": [[*key, reason] for key, reason in self._bad.items()],
            }
            for table in (self._counts, self._clients, self._bad):
                table.clear()
            self._drained_at, self._cpu_seconds = now, cpu_seconds
        return report
