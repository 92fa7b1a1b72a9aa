"""The state as the page shows it."""

import socket
import time
from typing import Any

from batchserver.status.bottleneck import bottleneck
from batchserver.telemetry.counters import STAGES
from batchserver.telemetry.state import State
from batchserver.telemetry.totals import Key

MAX_LISTED_CLIENTS = 512


def summed(amounts: dict[Key, float], metric: str, dataset: str | None = None, label: str = "") -> float:
    return sum(
        amount
        for (name, its_dataset, its_label), amount in amounts.items()
        if name == metric and its_label == label and dataset in (None, its_dataset)
    )


def summary(state: State) -> dict[str, Any]:
    totals, now = state.totals, time.monotonic()
    counts, rates = totals.counts(), totals.rates()
    clients, client_rates = totals.clients(), totals.client_rates()
    stages = {stage: summed(rates, "stage_seconds", label=stage) for stage in STAGES}
    cores, full = summed(rates, "cpu_seconds"), summed(rates, "refused", label="resource_exhausted")
    limit, advice = bottleneck(state, stages, cores, full)
    return {
        "host": socket.gethostname(),
        "address": state.address,
        "phase": state.phase,
        "uptime": state.uptime,
        "progress": state.progress,
        "workers": state.workers,
        "ready_workers": state.ready_workers,
        "restarts": counts["worker_restarts", "", ""],
        "crashes": state.crashes,
        "bottleneck": {"name": limit, "advice": advice},
        "rates": {metric: summed(rates, metric) for metric in ("samples", "batches", "bytes")},
        "cores": cores,
        "stages": stages,
        "requests": {
            key: state.gauge(key) for key in ("admitted", "waiting", "admitted_bytes", "budget_bytes")
        },
        "datasets": [
            {
                "name": name,
                "pipeline": pipeline,
                "rate": rates["samples", name, ""],
                **{key: counts[key, name, ""] for key in ("samples", "cache_hits", "bad_records")},
            }
            for name, pipeline in state.datasets.items()
        ],
        "client_count": len(clients),
        "clients": [
            {
                "name": name,
                "rate": client_rates[name],
                "idle": now - seen.at,
                **{key: getattr(seen, key) for key in ("dataset", "epoch", "offset", "samples")},
            }
            for name, seen in sorted(clients.items())[:MAX_LISTED_CLIENTS]
        ],
        "bad_records": totals.latest_bad(),
    }
