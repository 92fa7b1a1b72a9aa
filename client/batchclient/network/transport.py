"""A window of requests in flight, yielded in order.

The trainer's thread only fills the window and waits at its head. A dispatcher thread sends, repeats and
doubles requests, and ends when there has been nothing to do for a while. Each attempt has a thread that
receives and stages its batch. One lock guards all state, and is never held across I/O.
"""

import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from batchclient.errors import LoaderError, LoaderTimeout
from batchclient.network.calls import BatchCall, CallFailed, Dialler
from batchclient.network.discovery import Target
from batchclient.network.fleet import Connection, Endpoint, Fleet, backoff
from batchclient.network.pacing import Pacing
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb

logger = logging.getLogger("batchclient")

MAX_BROKEN_ATTEMPTS = 8
_MAX_PARALLEL_ATTEMPTS = 3
_TICK_SECONDS = 0.05
_IDLE_SECONDS = 0.5
_REPORT_SECONDS = 5.0
_MIN_DEADLINE_SECONDS = 3600.0


@dataclass(eq=False)
class _Attempt:
    connection: Connection
    sent_at: float
    call: BatchCall | None = None
    is_cancelled: bool = False


@dataclass(eq=False)
class _Slot:
    address: pb.Address
    sequence: int
    attempts: list[_Attempt] = field(default_factory=list)
    outcome: Arrival | BaseException | None = None
    latency: float = 0.0
    due_at: float = 0.0
    failures: int = 0
    broken: int = 0
    refusals: int = 0
    failed_on: Endpoint | None = None


class RemoteTransport:
    def __init__(
        self,
        targets: Sequence[Target],
        dialler: Dialler,
        request: pb.DescribeRequest,
        known: pb.Description | None,
        assembler: Assembler,
        pacing: Pacing,
        timeout: float,
        client: str,
    ) -> None:
        lock = threading.RLock()
        self._changed, self._arrived = threading.Condition(lock), threading.Condition(lock)
        self._fleet = Fleet(targets, dialler, request, known, self._changed, self._spawn)
        self._dataset, self._client = request.dataset, client
        self._assembler, self._pacing, self._timeout = assembler, pacing, timeout
        self._slots: deque[_Slot] = deque()
        self._following: Iterator[pb.Address] = iter(())
        self._sequence = itertools.count()
        self._threads: set[threading.Thread] = set()
        self._is_dispatching = self._is_waiting = self._is_closed = False
        self._progress_at = self._waited_at = 0.0
        self._taken_at: float | None = None
        self._retries = self._hedges = 0
        self._worker_cpu: dict[tuple[str, int], tuple[float, float]] = {}
        self._crash: BaseException | None = None

    def describe(self) -> pb.Description:
        with self._changed:
            self._wait(lambda: self._fleet.is_settled(time.monotonic()))
            assert self._fleet.description
            return self._fleet.description

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        step_seconds = None if self._taken_at is None else time.monotonic() - self._taken_at
        with self._changed:
            while self._slots and self._slots[0].address != address:
                self._cancel(self._slots.popleft())
            if not self._slots:
                self._slots.append(_Slot(address, next(self._sequence)))
                self._following = following
                self._fill()
            slot = self._slots[0]
            had_to_wait = slot.outcome is None
            self._wait(lambda: slot.outcome is not None)
            self._slots.popleft()
            if not isinstance(slot.outcome, Arrival):
                raise slot.outcome or AssertionError
            self._pacing.taken(step_seconds, self._fleet.workers, had_to_wait)
            self._fill()
            # Right now the GPU may be idle, and the trainer needs the interpreter. If there is time, the
            # dispatcher finds the new request at its next tick.
            is_ahead = len(self._slots) > 1 and self._slots[0].outcome is not None
            if not (is_ahead and self._is_dispatching and (step_seconds or 0) > _TICK_SECONDS):
                self._wake_dispatcher()
        self._taken_at = time.monotonic()
        return slot.outcome, slot.latency

    def stats(self) -> dict[str, Any]:
        with self._changed:
            return {
                "window": self._pacing.window,
                "retries": self._retries,
                "hedges": self._hedges,
                "server_cpu_seconds": sum(last - first for first, last in self._worker_cpu.values()),
                "servers": self._fleet.stats(),
            }

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            while self._slots:
                self._cancel(self._slots.popleft())
            channels, threads = self._fleet.close(), self._threads - {threading.current_thread()}
            self._changed.notify_all()
            self._arrived.notify_all()
            # The garbage collector may call this in one of our own threads, which may hold the lock.
            is_ours = threading.current_thread() in self._threads
        if is_ours:
            for channel in channels:
                threading.Thread(target=channel.close, daemon=True).start()
            return
        for channel in channels:
            channel.close()
        deadline = time.monotonic() + 2  # a name lookup cannot be interrupted
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _fill(self) -> None:
        for address in itertools.islice(self._following, max(0, self._pacing.window - len(self._slots))):
            self._slots.append(_Slot(address, next(self._sequence)))

    def _wait(self, is_done: Callable[[], bool]) -> None:
        if is_done():
            return
        started = reported = time.monotonic()
        self._is_waiting = True
        try:
            self._wake_dispatcher()
            while not is_done():
                now = self._waited_at = time.monotonic()
                if self._crash or self._is_closed:
                    raise LoaderError(
                        "the loader was closed" if self._is_closed else "its dispatcher failed"
                    ) from self._crash
                self._fleet.raise_if_hopeless()
                if self._fleet.awaits_a_start(now):
                    self._progress_at = now
                if now - max(started, self._progress_at) > self._timeout:
                    raise LoaderTimeout(
                        f"no batch of dataset {self._dataset!r} for {self._timeout:g} s. "
                        f"{self._fleet.report()}. Check that batchserver runs there, or raise `timeout`"
                    )
                if now - reported > _REPORT_SECONDS + (reported - started) / 4:
                    logger.warning("waiting for batchserver, %.0f s: %s", now - started, self._fleet.report())
                    reported = now
                self._arrived.wait(4 * _TICK_SECONDS if self._slots else 0.01)
        finally:
            self._is_waiting = False

    def _spawn(self, function: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                function(*arguments)
            except BaseException as error:
                self._crash = error
            finally:
                with self._changed:
                    self._threads.discard(thread)

        thread = threading.Thread(target=run, name="batchclient", daemon=True)
        self._threads.add(thread)
        thread.start()

    def _wake_dispatcher(self) -> None:
        if self._is_dispatching:
            self._changed.notify_all()
        elif not self._is_closed:
            self._is_dispatching = True
            self._spawn(self._dispatch)

    def _dispatch(self) -> None:
        with self._changed:
            busy_at = time.monotonic()
            while not self._is_closed:
                now = time.monotonic()
                unfinished = [slot for slot in self._slots if slot.outcome is None]
                # Nobody needs a prefetch yet that has failed for as long as a trainer would wait.
                is_stale = now > max(self._progress_at, self._waited_at, self._taken_at or 0) + self._timeout
                if self._is_waiting or (unfinished and not is_stale):
                    busy_at = now
                    self._fleet.maintain(now, self._pacing.window, is_starved=now < self._waited_at + 1)
                    for slot in unfinished:
                        self._tend(slot, now, is_first=slot is unfinished[0])
                elif now > busy_at + _IDLE_SECONDS:
                    break
                self._changed.wait(min(max(_TICK_SECONDS, self._pacing.latency / 16), 4 * _TICK_SECONDS))
            self._is_dispatching = False

    def _tend(self, slot: _Slot, now: float, is_first: bool) -> None:
        if now < slot.due_at:
            return
        busy = [attempt.connection for attempt in slot.attempts]
        hopeful = [attempt for attempt in slot.attempts if not attempt.connection.is_silent(now)]
        if hopeful:
            age, late_after = now - hopeful[-1].sent_at, self._pacing.late_after
            if age < late_after:
                return
            endpoint = hopeful[-1].connection.endpoint
            if now > endpoint.probed_at + late_after:
                self._fleet.probe_server(endpoint, now)
            if not is_first or len(hopeful) >= _MAX_PARALLEL_ATTEMPTS or age < late_after * len(hopeful) ** 2:
                return
            if age > 10 * late_after:
                # The stream may be lost although its connection works.
                busy = []
            elif not self._pacing.may_hedge:
                return
        if connection := self._fleet.pick(now, busy, slot.failed_on, is_urgent=is_first):
            self._hedges += bool(slot.attempts)
            if hopeful:
                self._pacing.hedged()
            slot.attempts.append(attempt := _Attempt(connection, now))
            connection.in_flight += 1
            connection.used_at = now
            self._spawn(self._attempt, slot, attempt)

    def _cancel(self, slot: _Slot) -> None:
        for attempt in slot.attempts:
            attempt.is_cancelled = True
            if attempt.call:
                attempt.call.cancel()

    def _attempt(self, slot: _Slot, attempt: _Attempt) -> None:
        assert self._fleet.description
        assembler, constants = self._assembler, self._assembler.held_constants()
        request = pb.BatchRequest(
            dataset=self._dataset,
            address=slot.address,
            signature=self._fleet.description.signature,
            encodings=assembler.encodings,
            constants=constants,
            client=self._client,
            sequence=slot.sequence,
        )
        call = None
        outcome: Arrival | BaseException
        try:
            deadline = min(max(_MIN_DEADLINE_SECONDS, 2 * self._timeout), 1e7)
            call = attempt.call = attempt.connection.channel.get_batch(request.SerializeToString(), deadline)
            if attempt.is_cancelled:
                call.cancel()
            outcome = assembler.stage(Arrival(*call.receive(assembler.allocate), constants))
        except Exception as error:
            outcome = error.with_traceback(None) if isinstance(error, CallFailed) else error
        with self._changed:
            slot.attempts.remove(attempt)
            if not attempt.is_cancelled:
                self._conclude(slot, attempt, outcome, time.monotonic())
        if call and isinstance(outcome, Arrival):
            del outcome, slot
            call.finish()
        elif call:
            call.cancel()
        with self._changed:
            attempt.connection.in_flight -= 1
            if any(waiting.outcome is None and not waiting.attempts for waiting in self._slots):
                self._changed.notify_all()

    def _conclude(self, slot: _Slot, attempt: _Attempt, outcome: Arrival | BaseException, now: float) -> None:
        connection = attempt.connection
        if isinstance(outcome, CallFailed):
            slot.outcome = self._retry(slot, connection, outcome, now)
            self._changed.notify_all()
        else:
            slot.outcome = outcome
        if isinstance(outcome, Arrival):
            worker = outcome.header.worker
            slot.latency, self._progress_at = now - attempt.sent_at, now
            self._pacing.arrived(outcome.header, outcome.memory_bytes, slot.latency)
            connection.worker = pb.Worker()
            connection.worker.CopyFrom(worker)
            connection.endpoint.batches += 1
            connection.delivered()
            first, _ = self._worker_cpu.get((worker.server, worker.index), (math.inf, 0))
            self._worker_cpu[worker.server, worker.index] = min(first, worker.cpu_seconds), worker.cpu_seconds
        if slot.outcome is not None:
            self._cancel(slot)
            self._arrived.notify_all()

    def _retry(
        self, slot: _Slot, connection: Connection, failure: CallFailed, now: float
    ) -> LoaderError | None:
        """Note the failure. Returns the error to give the trainer if another attempt would be in vain."""
        endpoint = slot.failed_on = connection.endpoint
        if failure.refusal == grpc.StatusCode.RESOURCE_EXHAUSTED:
            connection.was_full(now)
            return None
        self._retries += 1
        slot.failures += 1
        slot.due_at = now + (backoff(slot.failures) if slot.failures > 1 else 0)
        endpoint.last_failure = str(failure)
        if failure.refusal in (None, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED):
            self._fleet.failed(connection, failure, now)
        elif failure.is_final:
            slot.refusals += 1
            if slot.refusals > 1:
                return LoaderError(f"{endpoint.label}: {failure}")
        slot.broken += failure.started
        address = slot.address
        if slot.broken >= MAX_BROKEN_ATTEMPTS:
            return LoaderError(
                f"the connection broke {slot.broken} times during the batch at position {address.offset} "
                f"of epoch {address.epoch}. If one of its records kills the workers, the server's log "
                f"names it: add it to the dataset's `deny` list. {self._fleet.report()}"
            )
        return None
