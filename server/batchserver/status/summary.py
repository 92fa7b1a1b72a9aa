"""Builds /status.json, from which the status page is drawn."""

import socket
import time
from dataclasses import asdict
from typing import Any

from batchserver.status.bottleneck import bottleneck
from batchserver.telemetry.counters import STAGES, Series
from batchserver.telemetry.state import ServerState
from batchserver.telemetry.totals import ClientTotals

MAX_LISTED_CLIENTS = 512


def summed(amounts: dict[Series, float], metric: str, label: str = "") -> float:
    """Return the sum of one metric over all datasets."""
    return sum(amount for key, amount in amounts.items() if key.metric == metric and key.label == label)


def summary(state: ServerState) -> dict[str, Any]:
    totals = state.totals
    counts = totals.counts()
    rates = totals.rates()
    clients = totals.clients()
    stages = {stage: summed(rates, "stage_seconds", stage) for stage in STAGES}
    cores = summed(rates, "cpu_seconds")
    refused = summed(rates, "refused", "resource_exhausted")
    return {
        "host": socket.gethostname(),
        "address": state.address,
        "phase": state.phase,
        "uptime": state.uptime,
        "progress": asdict(state.progress),
        "workers": state.workers,
        "ready_workers": state.ready_workers,
        "restarts": counts[Series("worker_restarts")],
        "crashes": state.crashes,
        "bottleneck": bottleneck(state, stages, cores, refused)._asdict(),
        "rates": {metric: summed(rates, metric) for metric in ("samples", "batches", "bytes")},
        "cores": cores,
        "stages": stages,
        "requests": asdict(state.gauges),
        "datasets": [
            {
                "name": name,
                "pipeline": pipeline,
                "rate": rates[Series("samples", name)],
                **{key: counts[Series(key, name)] for key in ("samples", "cache_hits", "bad_records")},
            }
            for name, pipeline in state.datasets.items()
        ],
        "client_count": len(clients),
        "clients": _client_rows(clients, totals.client_rates()),
        "bad_records": totals.latest_bad_records(),
        "doubts": [
            {"dataset": dataset, **asdict(warning), "text": str(warning)}
            for dataset, warning in totals.warnings()
        ],
    }


def _client_rows(clients: dict[str, ClientTotals], rates: dict[str, float]) -> list[dict[str, Any]]:
    now = time.monotonic()
    return [
        {"name": name, "rate": rates[name], "idle": now - client.seen_at, **asdict(client.note)}
        for name, client in sorted(clients.items())[:MAX_LISTED_CLIENTS]
    ]
