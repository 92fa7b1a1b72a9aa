"""The thread that runs the policy, and the trainer's side of it.

Only the thread that holds `_running` touches the policy. Others post events to it, and the trainer takes
finished batches from `_ready`. Each thing that the trainer's thread does to shared state is one atomic step
on a deque or a queue, and it holds no lock. So a KeyboardInterrupt at any line leaves nothing half done: at
worst a batch is dropped, which the trainer then asks for again.

The thread ends when it has been idle for a while, and the next event starts another.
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
from batchclient.network.dispatching import Dispatcher, Event
from batchclient.network.policy.machine import MAX_TICK_SECONDS, MIN_TICK_SECONDS, Policy
from batchclient.network.policy.messages import Action, BatchReady, Wake, Warn, Withdraw
from batchclient.network.policy.reports import server_stats
from batchclient.network.threads import IDLE_SECONDS, NAME
from batchclient.tensors.assembly import Arrival, Assembler
from batchclient.transport import TransportFailed
from batchproto import batch_pb2 as pb

logger = logging.getLogger("batchclient")

# A call's deadline only clears up after a client that has vanished. The policy decides when to give up.
_MIN_DEADLINE_SECONDS = 3600.0
_MAX_DEADLINE_SECONDS = 1e7
# Closing waits this long for our threads. A name lookup cannot be interrupted.
_CLOSE_SECONDS = 2.0
_Reply = queue.SimpleQueue[BaseException | None]


class Clock:
    """Time, less the spans in which this process was stopped, so that those are not blamed on servers."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self.seconds = 0.0

    def read(self, is_ticking: bool) -> float:
        """While it is ticking, it is read several times a second. A longer gap is a stop."""
        previous = self._read_at
        self._read_at = time.monotonic()
        elapsed = self._read_at - previous
        self.seconds += min(elapsed, 4 * MAX_TICK_SECONDS) if is_ticking else elapsed
        return self.seconds


class RemoteTransport:
    def __init__(
        self, policy: Policy, options: ChannelOptions, assembler: Assembler, client: str, timeout: float
    ) -> None:
        deadline = min(max(_MIN_DEADLINE_SECONDS, 2 * timeout), _MAX_DEADLINE_SECONDS)
        self._policy = policy
        self._dispatcher = Dispatcher(policy, options, assembler, client, deadline, self._post)
        self._clock = Clock()
        self._events: deque[Event] = deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running = threading.Lock()
        self._thread: threading.Thread | None = None
        self._ready: deque[BatchReady] = deque()
        self._reply: _Reply = queue.SimpleQueue()
        self._taken_at = math.inf
        self._final_error: LoaderError | None = None

    # In the trainer's thread.

    def describe(self) -> pb.Description:
        """The description in force."""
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
        # Right now the GPU may be idle, and the trainer needs the interpreter. If there is time, the driver
        # sees the free place at its next tick.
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
            # The garbage collector has called this in one of our own threads, which cannot wait for itself.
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
        # A queue of its own, since the answer to a wait that was interrupted may still come.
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

    def _post(self, event: Event) -> None:
        if self._final_error is None:
            self._events.append(event)
            self._wake_driver()

    def _wake_driver(self) -> None:
        self._wakeups.put(None)
        if not self._running.locked():
            threading.Thread(target=self._run, name=NAME, daemon=True).start()

    # In the driver's thread.

    def _run(self) -> None:
        # Whoever rang just before the lock was released has started no thread, so we look once more.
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
        # The trainer takes its batches before it asks for more, so the events are counted first.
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
                # A new deque, as the trainer may be looking at the old one.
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
