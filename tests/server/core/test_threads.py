"""Threads that take turns."""

import threading

from batchserver.core.runtime import threads
from batchserver.core.runtime.threads import in_turns, map_in_threads


def test_calls_that_wait_run_at_once():
    barrier = threading.Barrier(4, timeout=60)
    assert sorted(map_in_threads(in_turns(lambda _: barrier.wait()), range(4))) == [0, 1, 2, 3]


def test_calls_take_turns_while_the_process_is_busy(monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_BUSY_SHARE", 0)
    monkeypatch.setattr(threads, "_WATCHED_SECONDS", 0.001)
    running = []

    def call(number):
        running.append(number)
        threading.Event().wait(0.01)
        seen = list(running)
        running.remove(number)
        return seen

    assert list(map_in_threads(in_turns(call), range(4))) == [[0], [1], [2], [3]]
