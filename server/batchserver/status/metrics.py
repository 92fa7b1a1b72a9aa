"""Renders the server's state in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from batchserver.telemetry.counters import STAGES, Series
from batchserver.telemetry.state import ServerState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The Prometheus name and the help text of each counter that has a `dataset` label.
_BY_DATASET = {
    "batches": ("batches", "Batches built and sent, whole or in part."),
    "samples": ("samples", "Samples in those batches."),
    "bytes": ("sent_bytes", "Bytes of tensors in those batches."),
    "cache_hits": ("cache_hits", "Samples that came from the dataset's cache."),
    "bad_records": ("bad_records", "Times that a bad or denied record was replaced."),
    "cancelled": ("cancelled_requests", "Requests given up by their clients before the batch was built."),
    "sheets": ("contact_sheets", "Batches built for the status page."),
}
_USUAL_REFUSALS = ("aborted", "resource_exhausted", "unauthenticated", "unavailable")


class _StateCollector(Collector):
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        yield from _counters(self._state)
        yield from _gauges(self._state)


def exposition(state: ServerState) -> bytes:
    return generate_latest(_StateCollector(state))


def _counters(state: ServerState) -> Iterator[Metric]:
    """Yield the counters. Each known series is exported from 0, or `rate()` would miss its first increase."""
    counts = state.totals.counts()
    for key, (name, meaning) in _BY_DATASET.items():
        family = CounterMetricFamily(f"batchserver_{name}", meaning, labels=["dataset"])
        for dataset in state.datasets:
            family.add_metric([dataset], counts[Series(key, dataset)])
        yield family
    family = CounterMetricFamily(
        "batchserver_stage_seconds",
        "Time that sent batches spent in each stage.",
        labels=["dataset", "stage"],
    )
    for dataset in state.datasets:
        for stage in STAGES:
            family.add_metric([dataset, stage], counts[Series("stage_seconds", dataset, stage)])
    yield family
    family = CounterMetricFamily(
        "batchserver_refused_requests", "Refused requests, by gRPC status.", labels=["code"]
    )
    codes_seen = [series.label for series in counts if series.metric == "refused"]
    for code in sorted({*_USUAL_REFUSALS, *codes_seen}):
        family.add_metric([code], counts[Series("refused", label=code)])
    yield family
    for name, meaning in (
        ("cpu_seconds", "CPU time of all workers, dead ones included."),
        ("worker_restarts", "Workers that died or were killed as stuck."),
    ):
        yield CounterMetricFamily(f"batchserver_{name}", meaning, counts[Series(name)])


def _gauges(state: ServerState) -> Iterator[Metric]:
    for name, meaning, value in (
        ("ready", "1 while batches are served.", state.phase == "serving"),
        ("workers", "Workers that should run.", state.workers),
        ("ready_workers", "Workers that can serve.", state.ready_workers),
        ("admitted_requests", "Requests being read, built or sent, or next in turn.", state.gauges.admitted),
        ("waiting_requests", "Requests waiting for memory.", state.gauges.waiting),
        ("admitted_bytes", "Memory set aside for admitted requests.", state.gauges.admitted_bytes),
        ("budget_bytes", "Memory that may be set aside.", state.gauges.budget_bytes),
        ("clients", "Loaders that got a batch in the last minute.", len(state.totals.clients())),
        ("index_parts", "Parts of the source that is being indexed.", state.progress.total),
        ("index_parts_done", "Parts of that source that have been scanned.", state.progress.done),
    ):
        yield GaugeMetricFamily(f"batchserver_{name}", meaning, float(value))
