"""The workers' reports, added up. It outlives each worker."""

import logging
import time
from collections import defaultdict
from typing import Any

from batchserver.serving.ledger import MAX_CLIENTS

logger = logging.getLogger(__name__)

_CLIENT_GONE_SECONDS = 60
_MAX_LOGGED_BAD_RECORDS = 100_000


class Totals:
    def __init__(self) -> None:
        self.counts: dict[tuple[str, str, str], float] = defaultdict(float)
        """By metric, dataset and label."""
        self.clients: dict[str, dict[str, Any]] = {}
        self._bad: set[tuple[str, str]] = set()

    def add(self, report: dict[str, Any]) -> None:
        now = time.monotonic()
        for metric, dataset, label, amount in report["counts"]:
            self.counts[metric, dataset, label] += amount
        clients = {
            name: seen for name, seen in self.clients.items() if now - seen["at"] < _CLIENT_GONE_SECONDS
        }
        for name, (samples, dataset, epoch, offset) in report["clients"].items():
            if name in clients or len(clients) < MAX_CLIENTS:
                samples += clients.get(name, {}).get("samples", 0)
                clients[name] = {
                    "samples": samples,
                    "dataset": dataset,
                    "epoch": epoch,
                    "offset": offset,
                    "at": now,
                }
        self.clients = clients
        for dataset, name, reason in report["bad"]:
            if (dataset, name) not in self._bad and len(self._bad) < _MAX_LOGGED_BAD_RECORDS:
                self._bad.add((dataset, name))
                logger.warning("%s: record %r is bad, and others take its place: %s", dataset, name, reason)
