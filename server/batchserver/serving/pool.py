"""The supervisor's workers: starting them, finding those that are stuck, and replacing those that end.

A worker starts in two steps. Once spawned, it imports the libraries. Once told to open, it opens the datasets
and says that it is ready. Until then it answers on the port only if no other worker is ready: clients see a
start's progress when there is nothing better, and never a worker that cannot serve beside one that can.

A worker is stuck if for `stuck_seconds` it computes one record, reads one file or sends no heartbeat. A start
is stuck if no starting worker advances for that long: one of them may be downloading a model for all.

Only the supervisor's thread calls a pool, except for `workers`.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from batchserver.core.errors import BatchServerError
from batchserver.core.runtime.activity import LEAST_START_PATIENCE_SECONDS
from batchserver.core.runtime.processes import cause_of_death
from batchserver.serving import messages
from batchserver.serving.crashes import CrashLog, computing
from batchserver.serving.worker_process import Verdict, WorkerProcess
from batchserver.telemetry.counters import Series
from batchserver.telemetry.state import Progress
from batchserver.telemetry.totals import Totals

logger = logging.getLogger(__name__)

_MAX_RETRY_DELAY_SECONDS = 30
_RESPAWN_DELAY_SECONDS = 1
_LOOK_AT_STARTS_SECONDS = 1
# The supervisor ticks several times a second. A longer gap means that it was paused.
_PAUSE_SECONDS = 1

Standing = Progress | messages.Crashes | messages.Impaired
"""Messages that hold until another of their kind is sent, so that a new worker needs them too."""


class CannotStart(BatchServerError):
    """A worker has met an error as it opened the datasets, before all of them could serve."""


@dataclass
class _Seat:
    """The place of one worker, through its replacements."""

    worker: WorkerProcess | None = None
    is_listening: bool = False
    failed_starts: int = 0
    """In a row."""
    spawn_at: float = 0.0
    open_at: float = 0.0


class WorkerPool:
    def __init__(
        self,
        count: int,
        spawn: Callable[[int], WorkerProcess],
        stuck_seconds: float,
        crashes: CrashLog,
        totals: Totals,
    ) -> None:
        self.has_served = False
        """Whether all workers have been ready at once. Until then, a worker's failure ends the server."""
        self.start_activity = 0
        """Counts the advances of starting workers."""
        self._seats = [_Seat() for _ in range(count)]
        self._spawn = spawn
        self._stuck_seconds = stuck_seconds
        self._crashes = crashes
        self._totals = totals
        self._standing: dict[type, Standing] = {}
        self._order_to_open: messages.Open | None = None
        self._signatures: dict[str, str] | None = None
        now = time.monotonic()
        self._ticked_at = now
        self._awake_since = now
        self._starts_looked_at = now
        self._starts_advanced_at = now

    def workers(self) -> list[WorkerProcess]:
        return [worker for seat in self._seats if (worker := seat.worker)]

    def open(self, order: messages.Open) -> None:
        self._order_to_open = order

    def tell(self, message: Standing) -> None:
        if self._standing.get(type(message)) != message:
            self._standing[type(message)] = message
            for worker in self.workers():
                worker.send(message)

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked_at > _PAUSE_SECONDS:
            # The workers may have been paused too, so their silence proves nothing.
            self._awake_since = now
        self._ticked_at = now
        is_any_ready = any(worker.is_ready for worker in self.workers())
        for index, seat in enumerate(self._seats):
            self._bring_up(index, seat, now, must_listen=not is_any_ready)
        self._watch_starts(now)
        for worker in self.workers():
            if worker.is_ready:
                self._watch_work(worker, now)

    def hear(self, worker: WorkerProcess, message: messages.ToSupervisor) -> None:
        worker.heard_at = time.monotonic()
        match message:
            case messages.Ready():
                self._mark_ready(worker, message.signatures)
            case messages.CannotStart(reason):
                if not self.has_served:
                    raise CannotStart(reason)
                logger.error("worker %d cannot start: %s", worker.index, reason)
            case messages.Heartbeat():
                worker.gauges = message.gauges
                self._totals.add(worker.index, message.report)
                for name in message.acquitted:
                    self._crashes.acquit(name)
            case messages.HungRead(culprit):
                self._kill_for_hung_read(worker, culprit)

    def remove(self, worker: WorkerProcess) -> None:
        self._seats[worker.index].worker = None

    def replace(self, worker: WorkerProcess, status: int) -> None:
        """A worker has ended that should not have."""
        self.remove(worker)
        verdict = worker.verdict or _verdict(cause_of_death(status), worker)
        worker.current_record.clear()
        message = f"worker {worker.index} {verdict.reason}"
        if not self.has_served and not worker.is_ready:
            raise BatchServerError(f"{message} before it could serve")
        logger.error("%s; starting another", message)
        self._crashes.add(message, verdict.culprit)
        self._totals.count(Series("worker_restarts"))
        if not worker.is_ready:
            # The port answers again soon, but what has just failed is tried less and less often.
            seat = self._seats[worker.index]
            seat.failed_starts += 1
            now = time.monotonic()
            seat.spawn_at = now + _RESPAWN_DELAY_SECONDS
            seat.open_at = now + min(2**seat.failed_starts - 1, _MAX_RETRY_DELAY_SECONDS)

    def _mark_ready(self, worker: WorkerProcess, signatures: dict[str, str]) -> None:
        self._signatures = self._signatures or signatures
        for name, signature in signatures.items():
            if signature != self._signatures[name]:
                raise BatchServerError(
                    f"workers disagree about dataset {name}: its code, model or length differs from one "
                    "start to the next; make it repeatable, and restart the server after a change"
                )
        worker.is_ready = True
        self._seats[worker.index].failed_starts = 0
        if all(seat.worker and seat.worker.is_ready for seat in self._seats):
            self.has_served = True

    def _kill_for_hung_read(self, worker: WorkerProcess, culprit: messages.RecordName) -> None:
        what = f"record {culprit.record!r}" if culprit.record else "a batch"
        worker.kill(Verdict(f"{self._was_stuck()} reading {what} of {culprit.dataset}", culprit))

    def _bring_up(self, index: int, seat: _Seat, now: float, must_listen: bool) -> None:
        if seat.worker is None:
            if now < seat.spawn_at:
                return
            seat.worker = self._spawn(index)
            seat.is_listening = False
            for message in self._standing.values():
                seat.worker.send(message)
        if must_listen and not seat.is_listening:
            seat.is_listening = True
            seat.worker.send(messages.Listen())
        if self._order_to_open and seat.worker.opening_since is None and now >= seat.open_at:
            seat.worker.opening_since = now
            seat.worker.send(self._order_to_open)

    def _watch_starts(self, now: float) -> None:
        if now < self._starts_looked_at + _LOOK_AT_STARTS_SECONDS:
            return
        self._starts_looked_at = now
        opening = [worker for worker in self.workers() if worker.opening_since and not worker.is_ready]
        if advanced := next((worker for worker in opening if worker.has_advanced()), None):
            self._starts_advanced_at = now
            # Doing again what has failed is no progress, or a client would wait through failures for ever.
            if not self._seats[advanced.index].failed_starts:
                self.start_activity += 1
        limit = max(self._stuck_seconds, LEAST_START_PATIENCE_SECONDS)
        for worker in opening:
            if now - max(worker.opening_since or 0, self._starts_advanced_at, self._awake_since) > limit:
                worker.kill(Verdict(f"{self._was_stuck()} opening the pipelines"))

    def _watch_work(self, worker: WorkerProcess, now: float) -> None:
        heartbeat_due_at = worker.heard_at + messages.HEARTBEAT_SECONDS
        since = min(worker.current_record.since() or now, heartbeat_due_at)
        if now - max(since, self._awake_since) > self._stuck_seconds:
            worker.kill(_verdict(self._was_stuck(), worker))

    def _was_stuck(self) -> str:
        return f"was stuck for over {self._stuck_seconds:g} s (server.stuck_seconds)"


def _verdict(reason: str, worker: WorkerProcess) -> Verdict:
    """Blames the record that the worker is computing, if there is one."""
    culprit = worker.current_record.name()
    return Verdict(f"{reason} {computing(culprit)}" if culprit else reason, culprit)
