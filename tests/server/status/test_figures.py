"""Rates, the bottleneck and the pace of contact sheets, on a clock that the test moves."""

import queue
import threading
from types import SimpleNamespace

import pytest

from batchserver.status.sheet_requests import PAUSE_SECONDS, SheetCache
from batchserver.status.summary import summary
from batchserver.telemetry.counters import STAGES, ClientNote, Gauges, Series, WorkerReport
from batchserver.telemetry.state import ServerState, StartupProgress
from batchserver.telemetry.totals import WINDOW_SECONDS, Totals
from support.servers import wait_until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    for module in ("telemetry.totals", "status.sheet_requests", "status.summary"):
        monkeypatch.setattr(f"batchserver.{module}.time", clock)
    return clock


def report(amounts, seconds=1.0, clients=None):
    def series(key):
        return Series("stage_seconds", "train", key) if key in STAGES else Series(key, "train")

    return WorkerReport(seconds, {series(key): amount for key, amount in amounts.items()}, clients or {})


def summary_of(totals, **gauges):
    return summary(
        ServerState("serving", "", 0, StartupProgress(""), {"train": "toy"}, 2, 2, Gauges(**gauges), totals)
    )


def test_rates_add_up_over_workers_and_old_ranks_are_forgotten(clock):
    totals = Totals()
    for _ in range(25):
        clock.now += 1.25
        totals.add(0, report({"samples": 50}, 1.25, {"a": ClientNote(50, "train", 0, 0)}))
        totals.add(1, report({"samples": 25}, 1.25, {"a": ClientNote(25, "train", 3, 64)}))
    shown = summary_of(totals)
    (rank,) = shown["clients"]
    assert shown["rates"]["samples"] == pytest.approx(60) and rank["rate"] == pytest.approx(60)
    assert (rank["samples"], rank["epoch"], rank["offset"]) == (25 * 75, 3, 64)
    clock.now += WINDOW_SECONDS + 1
    assert summary_of(totals)["rates"]["samples"] == 0 and totals.clients()
    clock.now += 60
    assert not totals.clients() and totals.counts()["samples", "train", ""] == 25 * 75


@pytest.mark.parametrize(
    ("each_second", "gauges", "name"),
    [
        ({}, {}, "idle"),
        ({}, {"admitted": 3}, "stalled"),
        ({"sample": 0.2, "read": 0.1, "cpu_seconds": 0.3}, {}, "trainers"),
        ({"sample": 0.7, "collate": 0.25, "queue": 5, "cpu_seconds": 1}, {}, "CPU"),
        ({"sample": 0.95, "cpu_seconds": 0.1}, {}, "pipeline"),
        ({"sample": 0.2, "read": 4, "send": 1}, {}, "storage"),
        ({"sample": 0.2, "read": 1, "send": 4}, {}, "network"),
        ({"sample": 0.6, "queue": 12, "cpu_seconds": 0.2}, {}, "queue"),
        ({"sample": 0.2}, {"waiting": 1}, "memory"),
    ],
)
def test_the_bottleneck(clock, each_second, gauges, name):
    totals = Totals()
    for worker in range(2):
        totals.add(worker, report(each_second))
    assert summary_of(totals, **gauges)["bottleneck"]["name"] == name


def test_viewers_get_one_sheet_at_a_time_with_a_pause(clock):
    orders = queue.SimpleQueue()
    may_finish = threading.Event()

    def make(dataset, step):
        orders.put(step)
        may_finish.wait()
        return {"step": step}

    sheets = SheetCache(make)
    assert not any(sheets.get("train", step) for step in range(50))
    may_finish.set()
    assert wait_until(lambda: sheets.get("train", 0)) == {"step": 0}
    assert sheets.get("train", 1) is None
    clock.now += PAUSE_SECONDS
    assert wait_until(lambda: sheets.get("train", 2)) == {"step": 2}
    assert [orders.get(), orders.get()] == [0, 2] and orders.empty()
