"""Starts the workers, kills those that are stuck, and replaces those that end.

A worker starts in two steps. After it is spawned, it imports its libraries. After the `Open` message, it
opens the datasets and reports that it is ready. Before that it listens on the port only if no other worker is
ready. So clients can see the progress of a start, but never reach a starting worker while a ready one exists.

A ready worker is stuck if it spends `stuck_seconds` on one record or one file, or sends no heartbeat for that
long. Starting workers are stuck only if none of them advances for that long, because one may be downloading a
model that the others wait for.

The pool has no thread of its own. Its owner calls `tick` several times a second, and passes it the events
that the workers post. All calls must come from one thread, but any thread may call `workers` and read
attributes.
"""

import logging
import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from batchproto.processes import cause_of_death
from batchserver.config.schema import Config
from batchserver.core.errors import BatchServerError
from batchserver.core.files import anonymous_file
from batchserver.core.runtime.activity import LEAST_START_PATIENCE_SECONDS
from batchserver.serving import messages
from batchserver.serving.crashes import CrashLog, describe_work
from batchserver.serving.memory.limits import caches_in_memory, memory_bound
from batchserver.serving.supervisor.worker_process import WorkerDeath, WorkerEvent, WorkerProcess
from batchserver.telemetry.counters import Series
from batchserver.telemetry.totals import Totals

logger = logging.getLogger(__name__)

KILL_SECONDS = 5
_MAX_RETRY_DELAY_SECONDS = 30
_RESPAWN_DELAY_SECONDS = 1
_START_CHECK_SECONDS = 1
# A longer gap between two ticks means that this process was suspended.
_PAUSE_SECONDS = 1


class CannotStart(BatchServerError):
    """A worker failed to open the datasets during the server's first start."""


@dataclass
class _Slot:
    """The state of one worker index, which outlasts the processes that fill it."""

    worker: WorkerProcess | None = None
    is_listening: bool = False
    failed_starts: int = 0
    """The number of consecutive workers in this slot that ended before they were ready."""
    spawn_at: float = 0.0
    open_at: float = 0.0


class WorkerPool:
    """Owns the workers and the files that they share, until `close`.

    `endpoint_of(index)` is called for each new worker. `post` receives the workers' events, from other
    threads. `crash_file` is passed to `CrashLog`, and `environment` and `folder` to `ChildProcess`.
    """

    def __init__(
        self,
        config: Config,
        datasets: Collection[str],
        count: int,
        endpoint_of: Callable[[int], messages.WorkerEndpoint],
        post: Callable[[WorkerEvent], None],
        *,
        crash_file: Path | None = None,
        environment: Mapping[str, str] = os.environ,
        folder: str | None = None,
        other_fds: tuple[int, ...] = (),
    ) -> None:
        self.has_served = False
        """Whether all workers have ever been ready at once. Until then, a failed start ends the server."""
        self.start_activity = 0
        """A counter that increases while starting workers advance."""
        self.totals = Totals()
        self.crash_messages: list[str] = []
        self._slots = [_Slot() for _ in range(count)]
        self._stuck_seconds = config.server.stuck_seconds
        self._was_stuck = f"was stuck for over {self._stuck_seconds:g} s (server.stuck_seconds)"
        self._broadcasts: dict[type, messages.Broadcast] = {}
        self._open_message: messages.Open | None = None
        self._signatures: dict[str, str] | None = None
        self._ticked_at = self._awake_since = time.monotonic()
        self._starts_checked_at = self._starts_advanced_at = self._ticked_at
        memory = memory_bound(config, count)
        with ExitStack() as stack:
            self._crashes = stack.enter_context(closing(CrashLog(crash_file, count)))
            oversize_fd = _shared_file(stack)
            cache_fds = {name: _shared_file(stack) for name in caches_in_memory(config) if name in datasets}
            self._shared_files = stack.pop_all()

        def spawn(index: int) -> WorkerProcess:
            fds = (self._crashes.fd, oversize_fd, cache_fds, other_fds)
            start = messages.Start(config.document, endpoint_of(index), index, memory, *fds)
            return WorkerProcess(start, post, environment, folder)

        self._spawn = spawn

    def close(self) -> None:
        """Kill the workers and wait for them to end, so that their port is free afterwards."""
        with self._shared_files:
            for worker in self.workers():
                worker.kill()
            deadline = time.monotonic() + KILL_SECONDS
            for worker in self.workers():
                worker.join(deadline - time.monotonic())

    def workers(self) -> list[WorkerProcess]:
        return [worker for slot in self._slots if (worker := slot.worker)]

    def open(self, message: messages.Open) -> None:
        """Have the current workers, and all later ones, open these snapshots."""
        self._open_message = message

    def broadcast(self, message: messages.Broadcast) -> None:
        if self._broadcasts.get(type(message)) != message:
            self._broadcasts[type(message)] = message
            for worker in self.workers():
                worker.send(message)

    def tick(self) -> None:
        """Start missing workers, and kill stuck ones."""
        crashes = self._crashes.recent()
        self.crash_messages = crashes.messages
        self.broadcast(crashes)
        now = time.monotonic()
        if now - self._ticked_at > _PAUSE_SECONDS:
            # The workers may have been suspended too, so the gap does not count against them.
            self._awake_since = now
        self._ticked_at = now
        is_any_ready = any(worker.is_ready for worker in self.workers())
        for index, slot in enumerate(self._slots):
            self._bring_up(index, slot, now, must_listen=not is_any_ready)
        self._kill_stuck_starts(now)
        for worker in self.workers():
            if worker.is_ready:
                self._kill_if_stuck(worker, now)

    def handle_message(self, worker: WorkerProcess, message: messages.ToSupervisor) -> None:
        worker.heard_at = time.monotonic()
        match message:
            case messages.WorkerReady():
                self._mark_ready(worker, message.signatures)
            case messages.StartFailed(reason):
                if not self.has_served:
                    raise CannotStart(reason)
                logger.error("worker %d cannot start: %s", worker.index, reason)
            case messages.Heartbeat():
                worker.gauges = message.gauges
                self.totals.add(worker.index, message.report)
                for name in message.cleared_records:
                    self._crashes.clear_strikes(name)
            case messages.HungRead(culprit):
                what = f"record {culprit.record!r}" if culprit.record else "a batch"
                worker.kill(WorkerDeath(f"{self._was_stuck} reading {what} of {culprit.dataset}", culprit))

    def remove(self, worker: WorkerProcess) -> None:
        self._slots[worker.index].worker = None

    def replace(self, worker: WorkerProcess, status: int) -> None:
        """Record that a worker has ended unexpectedly. A later tick starts another."""
        self.remove(worker)
        death = worker.killed_for or _death_on_current_record(worker, cause_of_death(status))
        worker.current_record.clear()
        message = f"worker {worker.index} {death.reason}"
        if not self.has_served and not worker.is_ready:
            raise BatchServerError(f"{message} before it could serve")
        logger.error("%s; starting another", message)
        self._crashes.add(message, death.culprit)
        self.totals.count(Series("worker_restarts"))
        if not worker.is_ready:
            # A new process is spawned soon, so that the port answers. Opening the datasets backs off.
            slot = self._slots[worker.index]
            slot.failed_starts += 1
            now = time.monotonic()
            slot.spawn_at = now + _RESPAWN_DELAY_SECONDS
            slot.open_at = now + min(2**slot.failed_starts - 1, _MAX_RETRY_DELAY_SECONDS)

    def _mark_ready(self, worker: WorkerProcess, signatures: dict[str, str]) -> None:
        self._signatures = self._signatures or signatures
        for name, signature in signatures.items():
            if signature != self._signatures[name]:
                raise BatchServerError(
                    f"workers disagree about dataset {name}: its code, model or length differs from one "
                    "start to the next; make it repeatable, and restart the server after a change"
                )
        worker.is_ready = True
        self._slots[worker.index].failed_starts = 0
        if all(slot.worker and slot.worker.is_ready for slot in self._slots):
            self.has_served = True

    def _bring_up(self, index: int, slot: _Slot, now: float, must_listen: bool) -> None:
        """Take whichever steps of the slot's start are due."""
        if slot.worker is None:
            if now < slot.spawn_at:
                return
            slot.worker = self._spawn(index)
            slot.is_listening = False
            for message in self._broadcasts.values():
                slot.worker.send(message)
        if must_listen and not slot.is_listening:
            slot.is_listening = True
            slot.worker.send(messages.Listen())
        if self._open_message and slot.worker.opening_since is None and now >= slot.open_at:
            slot.worker.opening_since = now
            slot.worker.send(self._open_message)

    def _kill_stuck_starts(self, now: float) -> None:
        if now < self._starts_checked_at + _START_CHECK_SECONDS:
            return
        self._starts_checked_at = now
        opening = [worker for worker in self.workers() if worker.opening_since and not worker.is_ready]
        if advanced := next((worker for worker in opening if worker.has_advanced()), None):
            self._starts_advanced_at = now
            # Clients wait while the counter increases. If retries counted, they could wait for ever.
            if not self._slots[advanced.index].failed_starts:
                self.start_activity += 1
        limit = max(self._stuck_seconds, LEAST_START_PATIENCE_SECONDS)
        for worker in opening:
            if now - max(worker.opening_since or 0, self._starts_advanced_at, self._awake_since) > limit:
                worker.kill(WorkerDeath(f"{self._was_stuck} opening the pipelines"))

    def _kill_if_stuck(self, worker: WorkerProcess, now: float) -> None:
        heartbeat_due_at = worker.heard_at + messages.HEARTBEAT_SECONDS
        since = min(worker.current_record.since() or now, heartbeat_due_at)
        if now - max(since, self._awake_since) > self._stuck_seconds:
            worker.kill(_death_on_current_record(worker, self._was_stuck))


def _death_on_current_record(worker: WorkerProcess, reason: str) -> WorkerDeath:
    """Blame the record that the worker is computing, if there is one."""
    culprit = worker.current_record.name()
    return WorkerDeath(f"{reason} {describe_work(culprit)}" if culprit else reason, culprit)


def _shared_file(stack: ExitStack) -> int:
    fd = anonymous_file()
    stack.callback(os.close, fd)
    return fd
