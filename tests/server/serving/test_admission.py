import contextlib
import threading

import pytest

from batchserver.core.runtime import resources
from batchserver.serving.memory.admission import Admission, Cancelled, Ticket, WorkerFull
from support.servers import wait_until


def admitted(admission):
    return lambda ticket: admission.admit(ticket, 60)


def in_turn(admission):
    @contextlib.contextmanager
    def turn(ticket):
        try:
            yield admission.take_turn(ticket)
        finally:
            admission.end_turn(ticket)

    return turn


def in_thread(gate, ticket, log):
    def enter():
        with contextlib.suppress(Cancelled), gate(ticket):
            log.append((ticket.client, ticket.sequence))

    thread = threading.Thread(target=enter)
    thread.start()
    return thread


def test_a_cancelled_request_leaves_at_once_and_only_once():
    left = []
    admission = Admission(100, on_leaving=left.append)
    ticket = Ticket("in a read that hangs", 0)
    with admission.admit(ticket, 60):
        admission.cancel(ticket)
        assert left == [ticket]
    assert left == [ticket]


def test_beyond_the_budget_each_client_has_one_place_in_the_queue():
    admission, log = Admission(100), []
    with admission.admit(Ticket("greedy", 0), 60):
        threads = []
        for waiting, ticket in enumerate([Ticket("greedy", 1), Ticket("modest", 0)], 1):
            threads.append(in_thread(admitted(admission), ticket, log))
            wait_until(lambda waiting=waiting: admission.gauges().waiting == waiting)
        with pytest.raises(WorkerFull), admission.admit(Ticket("greedy", 2), 1):
            pass
        assert (admission.gauges().admitted_bytes, admission.load(apart_from="greedy")) == (60, 1)
    for thread in threads:
        thread.join()
    assert log == [("greedy", 1), ("modest", 0)] and (
        admission.load(),
        admission.gauges().admitted_bytes,
    ) == (0, 0)


def test_clients_take_turns_and_a_cancelled_request_gives_up_its_own():
    admission, log, threads = Admission(100), [], []
    tickets = [Ticket("a", 3), Ticket("a", 1), Ticket("a", 2), Ticket("b", 7), Ticket("c", 0), Ticket("b", 8)]
    with in_turn(admission)(Ticket("a", 0)):
        for ticket in tickets:
            threads.append(in_thread(in_turn(admission), ticket, log))
            wait_until(lambda ticket=ticket: ticket in admission._ready_to_compute.get(ticket.client, ()))
        admission.cancel(tickets[4])
        threads[4].join()
    for thread in threads:
        thread.join()
    assert log == [("b", 7), ("a", 1), ("b", 8), ("a", 2), ("a", 3)]


def test_a_cancelled_request_frees_its_memory_at_once_unless_it_is_computing():
    admission = Admission(100)
    reading, computing = Ticket("a", 0), Ticket("b", 0)
    with admission.admit(reading, 60), admission.admit(computing, 30), in_turn(admission)(computing):
        admission.cancel(reading)
        admission.cancel(computing)
        assert (admission.load(), admission.gauges().admitted_bytes) == (1, 30)
    assert (admission.load(), admission.gauges().admitted_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("own", "files", "cores", "memory"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3, None),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "1000000"}, 1, 1_000_000),
        ("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4, None),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16, None),
    ],
)
def test_auto_honours_affinity_and_cgroup_limits(tmp_path, monkeypatch, own, files, cores, memory):
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda pid: range(16), raising=False)
    assert resources.usable_cores() == cores
    assert resources.usable_memory() == (memory or resources.psutil.virtual_memory().total)
