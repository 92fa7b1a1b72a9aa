"""Rates, the bottleneck and the pace of contact sheets, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from batchserver.status.sheet_desk import PAUSE_SECONDS, SheetDesk
from batchserver.status.summary import summary
from batchserver.telemetry.counters import STAGES
from batchserver.telemetry.state import State
from batchserver.telemetry.totals import WINDOW_SECONDS, Totals


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    for module in ("serving.totals", "status.sheet_desk", "status.summary"):
        monkeypatch.setattr(f"batchserver.{module}.time", clock)
    return clock


def report(counts, seconds=1.0, clients=None):
    rows = [
        ["stage_seconds", "train", key, n] if key in STAGES else [key, "train", "", n]
        for key, n in counts.items()
    ]
    return {"seconds": seconds, "counts": rows, "clients": clients or {}, "bad": []}


def summary_of(totals, **gauges):
    return summary(State("serving", "", 0, {}, {"train": "toy"}, 2, 2, [gauges], [], totals))


def test_rates_add_up_over_workers_and_old_ranks_are_forgotten(clock):
    totals = Totals()
    for _ in range(25):
        clock.now += 1.25
        totals.add(0, report({"samples": 50}, 1.25, {"a": [50, "train", 0, 0]}))
        totals.add(1, report({"samples": 25}, 1.25, {"a": [25, "train", 3, 64]}))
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
    orders = []
    desk = SheetDesk(lambda *order: orders.append(order))
    assert not any(desk.get("train", step) for step in range(50))
    desk.deliver({"step": 0})
    assert desk.get("train", 1) is None and orders == [("train", 0)]
    clock.now += PAUSE_SECONDS
    assert desk.get("train", 0) == {"step": 0} and desk.get("train", 1) is None
    assert orders == [("train", 0), ("train", 1)]
