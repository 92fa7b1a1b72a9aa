"""Adds up the workers' reports in the supervisor. Any thread may read the totals.

Bad records and data warnings are logged here, so that each appears once however many workers report it.
"""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from batchproto.data_warnings import DataWarning, DataWarnings
from batchserver.telemetry.counters import MAX_CLIENTS, ClientNote, Series, WorkerReport

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 10
_CLIENT_GONE_SECONDS = 60
_MAX_LOGGED_BAD_RECORDS = 100_000
_LATEST_BAD_RECORDS = 20

K = TypeVar("K", Series, str)


@dataclass(frozen=True)
class ClientTotals:
    note: ClientNote
    """The latest note, with `samples` summed over all reports."""
    seen_at: float


@dataclass(frozen=True)
class _Received:
    worker: int
    at: float
    report: WorkerReport


class Totals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[Series, float] = defaultdict(float)
        self._clients: dict[str, ClientTotals] = {}
        """Ordered by the time of each client's latest batch, oldest first."""
        self._recent: deque[_Received] = deque()
        self._logged_bad: set[tuple[str, str]] = set()
        self._latest_bad: deque[tuple[str, str, str]] = deque(maxlen=_LATEST_BAD_RECORDS)
        self._warnings: dict[str, DataWarnings] = defaultdict(DataWarnings)

    def count(self, series: Series) -> None:
        with self._lock:
            self._counts[series] += 1

    def add(self, worker: int, report: WorkerReport) -> None:
        now = time.monotonic()
        with self._lock:
            self._forget_old(now)
            self._recent.append(_Received(worker, now, report))
            for series, amount in report.counts.items():
                self._counts[series] += amount
            for name, note in report.clients.items():
                self._add_client(name, note, now)
        for (dataset, name), reason in report.bad_records.items():
            self._add_bad_record(dataset, name, reason)
        for dataset, warnings in report.warnings.items():
            self.add_warnings(dataset, warnings)

    def add_warnings(self, dataset: str, warnings: Iterable[DataWarning]) -> None:
        for warning in warnings:
            with self._lock:
                is_first = self._warnings[dataset].add(warning)
            if is_first:
                logger.warning("%s: %s", dataset, warning)

    def counts(self) -> dict[Series, float]:
        """Return a copy of the counters, which gives 0 for a series that has not been counted."""
        with self._lock:
            return defaultdict(float, self._counts)

    def clients(self) -> dict[str, ClientTotals]:
        with self._lock:
            self._forget_old(time.monotonic())
            return dict(self._clients)

    def latest_bad_records(self) -> list[tuple[str, str, str]]:
        """Return the dataset, name and reason of the latest bad records, newest first."""
        with self._lock:
            return list(self._latest_bad)

    def warnings(self) -> list[tuple[str, DataWarning]]:
        """Return each data warning with the name of its dataset."""
        with self._lock:
            return [
                (dataset, warning) for dataset, warnings in self._warnings.items() for warning in warnings
            ]

    def rates(self) -> dict[Series, float]:
        """Return each counter's increase per second over the last `WINDOW_SECONDS`."""
        return self._rates(lambda report: report.counts)

    def client_rates(self) -> dict[str, float]:
        """Return each client's samples per second."""
        return self._rates(lambda report: {name: note.samples for name, note in report.clients.items()})

    def _add_client(self, name: str, note: ClientNote, now: float) -> None:
        if known := self._clients.pop(name, None):
            note = replace(note, samples=known.note.samples + note.samples)
        if len(self._clients) < MAX_CLIENTS:
            self._clients[name] = ClientTotals(note, now)

    def _add_bad_record(self, dataset: str, name: str, reason: str) -> None:
        record = (dataset, name)
        with self._lock:
            if record in self._logged_bad or len(self._logged_bad) >= _MAX_LOGGED_BAD_RECORDS:
                return
            self._logged_bad.add(record)
            self._latest_bad.appendleft((dataset, name, reason))
        logger.warning("%s: record %r is bad, and others take its place: %s", dataset, name, reason)

    def _rates(self, amounts: Callable[[WorkerReport], Mapping[K, float]]) -> dict[K, float]:
        with self._lock:
            self._forget_old(time.monotonic())
            recent = list(self._recent)
        # The window holds sometimes nine of a worker's reports and sometimes ten. To keep rates steady, a
        # worker's amounts are divided by the time that its reports cover, not by the window's length.
        covered_seconds: dict[int, float] = defaultdict(float)
        for received in recent:
            covered_seconds[received.worker] += received.report.seconds
        rates: dict[K, float] = defaultdict(float)
        for received in recent:
            for key, amount in amounts(received.report).items():
                rates[key] += amount / max(1, covered_seconds[received.worker])
        return rates

    def _forget_old(self, now: float) -> None:
        while self._recent and now - self._recent[0].at > WINDOW_SECONDS:
            self._recent.popleft()
        while self._clients:
            name, oldest = next(iter(self._clients.items()))
            if now - oldest.seen_at <= _CLIENT_GONE_SECONDS:
                break
            del self._clients[name]
