"""The workers' reports, added up. It outlives each worker, and any thread may read it."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from batchserver.telemetry.counters import MAX_CLIENTS

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 10
_CLIENT_GONE_SECONDS = 60
_MAX_LOGGED_BAD_RECORDS = 100_000
_LATEST_BAD_RECORDS = 20

Key = tuple[str, str, str]
"""Metric, dataset and label."""
K = TypeVar("K", Key, str)


@dataclass(frozen=True)
class Client:
    samples: int
    dataset: str
    epoch: int
    offset: int
    at: float


@dataclass(frozen=True)
class _Interval:
    worker: int
    ended_at: float
    seconds: float
    counts: dict[Key, float]
    client_samples: dict[str, float]


class Totals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[Key, float] = defaultdict(float)
        self._clients: dict[str, Client] = {}
        self._recent: deque[_Interval] = deque()
        self._bad: set[tuple[str, str]] = set()
        self._latest_bad: deque[tuple[str, str, str]] = deque(maxlen=_LATEST_BAD_RECORDS)

    def count(self, metric: str) -> None:
        with self._lock:
            self._counts[metric, "", ""] += 1

    def add(self, worker: int, report: dict[str, Any]) -> None:
        now = time.monotonic()
        counts = {(metric, dataset, label): amount for metric, dataset, label, amount in report["counts"]}
        with self._lock:
            self._forget_old(now)
            for key, amount in counts.items():
                self._counts[key] += amount
            for name, (samples, dataset, epoch, offset) in report["clients"].items():
                if known := self._clients.pop(name, None):
                    samples += known.samples
                if len(self._clients) < MAX_CLIENTS:
                    self._clients[name] = Client(samples, dataset, epoch, offset, now)
            by_client = {name: entry[0] for name, entry in report["clients"].items()}
            self._recent.append(_Interval(worker, now, report["seconds"], counts, by_client))
        for dataset, name, reason in report["bad"]:
            if (dataset, name) not in self._bad and len(self._bad) < _MAX_LOGGED_BAD_RECORDS:
                self._bad.add((dataset, name))
                with self._lock:
                    self._latest_bad.appendleft((dataset, name, reason))
                logger.warning("%s: record %r is bad, and others take its place: %s", dataset, name, reason)

    def counts(self) -> dict[Key, float]:
        with self._lock:
            return defaultdict(float, self._counts)

    def clients(self) -> dict[str, Client]:
        with self._lock:
            self._forget_old(time.monotonic())
            return dict(self._clients)

    def latest_bad(self) -> list[tuple[str, str, str]]:
        """Dataset, record and reason, the newest first."""
        with self._lock:
            return list(self._latest_bad)

    def rates(self) -> dict[Key, float]:
        """Per second, over the last `WINDOW_SECONDS`."""
        return self._rates(lambda interval: interval.counts)

    def client_rates(self) -> dict[str, float]:
        return self._rates(lambda interval: interval.client_samples)

    def _rates(self, amounts: Callable[[_Interval], dict[K, float]]) -> dict[K, float]:
        """Each worker's over its own intervals: a fixed window would hold now nine reports and now ten."""
        with self._lock:
            self._forget_old(time.monotonic())
            recent = list(self._recent)
        spans: dict[int, float] = defaultdict(float)
        for interval in recent:
            spans[interval.worker] += interval.seconds
        rates: dict[K, float] = defaultdict(float)
        for interval in recent:
            for key, amount in amounts(interval).items():
                rates[key] += amount / max(1, spans[interval.worker])
        return rates

    def _forget_old(self, now: float) -> None:
        while self._recent and now - self._recent[0].ended_at > WINDOW_SECONDS:
            self._recent.popleft()
        # Clients are in the order of their last batches.
        while (
            self._clients and now - self._clients[name := next(iter(self._clients))].at > _CLIENT_GONE_SECONDS
        ):
            del self._clients[name]
