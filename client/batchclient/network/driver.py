"""`Driver`, which runs the network policy in a background thread.

Its subclasses connect the policy to the trainer: `in_trainer` in the same process, and `receiver.main` from a
child process. Only the driver's thread, which holds `_running`, changes the policy. All others, including one
for each blocking call (`dispatching`), append events to `_events` and wake it. They take no lock.

The driver's thread ends when it has been idle for a while, and the next event starts a new one.
"""

import contextlib
import math
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from batchclient.errors import LoaderError, TransportFailed
from batchclient.network.dispatching import Dispatcher, PolicyEvent
from batchclient.network.fetching import Stager
from batchclient.network.policy.machine import MAX_TICK_SECONDS, MIN_TICK_SECONDS
from batchclient.network.policy.messages import TrainerAction
from batchclient.network.policy.reports import server_stats
from batchclient.network.settings import NetworkSettings
from batchclient.network.threads import IDLE_SECONDS, NAME

# A call's deadline only lets the server clean up after a vanished client. The policy decides when to give up.
_MIN_DEADLINE_SECONDS = 3600.0
_MAX_DEADLINE_SECONDS = 1e7
# `close` waits at most this long for the threads, because a DNS lookup cannot be interrupted.
_CLOSE_SECONDS = 2.0


class DriverClock:
    """Measures time without the periods in which this process was suspended, so servers are not blamed."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self.seconds = 0.0

    def read(self, is_ticking: bool) -> float:
        """Return the time. While `is_ticking`, reads are frequent, so a long gap means a suspension."""
        previous = self._read_at
        self._read_at = time.monotonic()
        elapsed = self._read_at - previous
        self.seconds += min(elapsed, 4 * MAX_TICK_SECONDS) if is_ticking else elapsed
        return self.seconds


class Driver(ABC):
    def __init__(self, settings: NetworkSettings, stager: Stager) -> None:
        deadline = min(max(_MIN_DEADLINE_SECONDS, 2 * settings.timeout), _MAX_DEADLINE_SECONDS)
        self._policy = settings.policy()
        self._dispatcher = Dispatcher(
            self._policy, settings.channels, stager, settings.client, deadline, self._post
        )
        self._clock = DriverClock()
        self._events: deque[PolicyEvent] = deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running = threading.Lock()
        self._thread: threading.Thread | None = None
        self._final_error: LoaderError | None = None
        """Set once the transport is closed or its thread has failed. Every later wait raises it."""

    # In any thread.

    def stats(self) -> dict[str, Any]:
        servers = server_stats(self._clock.seconds, self._policy.fleet)
        return {"window": self._policy.pacing.window, **self._totals(), "servers": servers}

    def _totals(self) -> dict[str, float]:
        worker_cpu = list(self._dispatcher.worker_cpu.values())
        return {
            "retries": self._policy.attempts.retries,
            "hedges": self._policy.attempts.hedges,
            "server_cpu_seconds": sum(last - first for first, last in worker_cpu),
        }

    def close(self) -> None:
        self._final_error = LoaderError("the loader was closed")
        threads = {self._thread, *self._dispatcher.threads.running}
        if threading.current_thread() in threads:
            # The garbage collector has called `close` in one of our own threads, which cannot join itself.
            self._wake_driver()
            return
        self._wakeups.put(None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        if self._running.acquire(timeout=_CLOSE_SECONDS):
            try:
                self._shut_down()
            finally:
                self._running.release()
        for thread in {self._thread, *self._dispatcher.threads.running}:
            if thread is not None and thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _post(self, event: PolicyEvent) -> None:
        if self._final_error is None:
            self._events.append(event)
            self._wake_driver()

    def _wake_driver(self) -> None:
        self._wakeups.put(None)
        if not self._running.locked():
            threading.Thread(target=self._run, name=NAME, daemon=True).start()

    # In the driver's thread.

    def _run(self) -> None:
        # A wake-up just before the lock is released starts no thread, so check again after each release.
        while not self._wakeups.empty() and self._running.acquire(blocking=False):
            try:
                self._thread = threading.current_thread()
                self._drive()
            except BaseException as error:
                self._final_error = TransportFailed(f"the loader's network thread failed with {error!r}")
                self._final_error.__cause__ = error
            finally:
                if self._final_error is not None:
                    self._shut_down()
                self._running.release()

    def _drive(self) -> None:
        policy = self._policy
        busy_at = self._clock.read(is_ticking=False)
        while self._final_error is None:
            self._clear_wakeups()
            now = self._clock.read(is_ticking=True)
            self._step(now)
            if policy.next_tick < math.inf:
                busy_at = now
            elif now > busy_at + IDLE_SECONDS:
                return
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=min(max(0.0, policy.next_tick - now), MIN_TICK_SECONDS))

    def _step(self, now: float) -> None:
        # Count the events before looking at the trainer. It takes a batch before it asks for the next, so the
        # policy then learns of both in that order.
        events = len(self._events)
        self._attend_to_trainer(now)
        self._dispatcher.report_bytes(now)
        for _ in range(events):
            self._events.popleft()(now)
        for action in self._policy.advance(now):
            if isinstance(action, TrainerAction):
                self._tell_trainer(action)
            else:
                self._dispatcher.do(action)

    @abstractmethod
    def _attend_to_trainer(self, now: float) -> None:
        """Called at the start of each step."""

    @abstractmethod
    def _tell_trainer(self, action: TrainerAction) -> None: ...

    def _clear_wakeups(self) -> None:
        while not self._wakeups.empty():
            self._wakeups.get()

    def _shut_down(self) -> None:
        self._clear_wakeups()
        self._dispatcher.close()
        self._events.clear()
        self._policy.window.clear()
