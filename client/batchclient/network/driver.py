"""`RemoteTransport`, which runs the network policy in a background thread and hands batches to the trainer.

Three kinds of thread meet here: the trainer's, the driver's, and one for each blocking call (`dispatching`).
Only the driver's thread, which holds `_running`, changes the policy. The others append events to `_events`
and wake it. The trainer takes finished batches from `_ready`, and the driver learns of that from its length.

The trainer's thread holds no lock, and each of its changes to shared state is one atomic operation on a deque
or a queue. So a KeyboardInterrupt at any line leaves nothing half done. At worst a batch is dropped, and the
trainer asks for it again.

The driver's thread ends when it has been idle for a while, and the next event starts a new one.
"""

import contextlib
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from batchclient.errors import LoaderError
from batchclient.network.calls import ChannelOptions
from batchclient.network.dispatching import Dispatcher, PolicyEvent
from batchclient.network.policy.machine import MAX_TICK_SECONDS, MIN_TICK_SECONDS, Policy
from batchclient.network.policy.messages import Action, BatchReady, Wake, Warn, Withdraw
from batchclient.network.policy.reports import server_stats
from batchclient.network.threads import IDLE_SECONDS, NAME
from batchclient.tensors.assembly import Arrival, Assembler
from batchclient.transport import TransportFailed
from batchproto import batch_pb2 as pb

logger = logging.getLogger("batchclient")

# A call's deadline only lets the server clean up after a vanished client. The policy decides when to give up.
_MIN_DEADLINE_SECONDS = 3600.0
_MAX_DEADLINE_SECONDS = 1e7
# `close` waits at most this long for the threads, because a DNS lookup cannot be interrupted.
_CLOSE_SECONDS = 2.0
_Reply = queue.SimpleQueue[BaseException | None]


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


class RemoteTransport:
    """Implements `batchclient.transport.Transport` over gRPC."""

    def __init__(
        self, policy: Policy, options: ChannelOptions, assembler: Assembler, client: str, timeout: float
    ) -> None:
        deadline = min(max(_MIN_DEADLINE_SECONDS, 2 * timeout), _MAX_DEADLINE_SECONDS)
        self._policy = policy
        self._dispatcher = Dispatcher(policy, options, assembler, client, deadline, self._post)
        self._clock = DriverClock()
        self._events: deque[PolicyEvent] = deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running = threading.Lock()
        self._thread: threading.Thread | None = None
        self._ready: deque[BatchReady] = deque()
        self._reply: _Reply = queue.SimpleQueue()
        self._taken_at = math.inf
        self._final_error: LoaderError | None = None
        """Set once the transport is closed or its thread has failed. Every later wait raises it."""

    # In the trainer's thread.

    def describe(self) -> pb.Description:
        while (description := self._policy.agreement.description) is None:
            self._wait(self._policy.on_description_wanted)
        return description

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        step_seconds = time.monotonic() - self._taken_at
        ready = self._ready
        while not ready or ready[0].address != address:
            self._wait(lambda now: self._policy.on_batch_wanted(now, address, following))
            ready = self._ready
        batch = ready.popleft()
        # Waking the driver now would take the GIL just when the trainer needs it to start the GPU. If batches
        # are in stock and steps are long, the driver notices the free slot at its next tick instead.
        has_time = bool(ready) and step_seconds > MIN_TICK_SECONDS and self._running.locked()
        if not has_time:
            self._wake_driver()
        self._taken_at = time.monotonic()
        return batch.batch, batch.latency

    def stats(self) -> dict[str, Any]:
        worker_cpu = list(self._dispatcher.worker_cpu.values())
        return {
            "window": self._policy.pacing.window,
            "retries": self._policy.attempts.retries,
            "hedges": self._policy.attempts.hedges,
            "server_cpu_seconds": sum(last - first for first, last in worker_cpu),
            "servers": server_stats(self._clock.seconds, self._policy.fleet),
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

    def _wait(self, want: Callable[[float], None]) -> None:
        """Post the event `want`, and block until the policy wakes the trainer."""
        # Each wait has its own queue, because the reply to an interrupted wait may still arrive.
        reply: _Reply = queue.SimpleQueue()
        self._events.append(partial(self._start_waiting, want, reply))
        while self._final_error is None:
            self._wake_driver()
            with contextlib.suppress(queue.Empty):
                error = reply.get(timeout=1)
                break
        else:
            error = self._final_error
        if error is not None:
            raise error

    # In any thread.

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
        policy = self._policy
        # Count the events before looking at `_ready`. The trainer takes a batch before it asks for the next,
        # so the policy then learns of both in that order.
        events = len(self._events)
        for _ in range(policy.window.announced - len(self._ready)):
            policy.on_batch_taken(now)
        self._dispatcher.report_bytes(now)
        for _ in range(events):
            self._events.popleft()(now)
        for action in policy.advance(now):
            self._do(action)

    def _do(self, action: Action) -> None:
        match action:
            case BatchReady():
                self._ready.append(action)
            case Withdraw():
                # Replace the deque instead of clearing it, because the trainer may be reading the old one.
                self._ready = deque()
            case Wake(error):
                self._reply.put(error)
            case Warn(message):
                logger.warning("%s", message)
            case _:
                self._dispatcher.do(action)

    def _start_waiting(self, want: Callable[[float], None], reply: _Reply, now: float) -> None:
        self._reply = reply
        want(now)

    def _clear_wakeups(self) -> None:
        while not self._wakeups.empty():
            self._wakeups.get()

    def _shut_down(self) -> None:
        self._clear_wakeups()
        self._dispatcher.close()
        self._events.clear()
        self._ready = deque()
        self._policy.window.clear()
        self._reply.put(self._final_error)
