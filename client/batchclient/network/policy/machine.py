"""The client's network policy, as a state machine.

A driver calls a method for each event, with the time. It then calls `advance`, does the actions that it
returns, and calls `advance` again by `next_tick` at the latest. Given the same events and the same random
generator, the actions are the same.

A batch is a pure function of its address, so a request may go to any server, and to several. Five rules say
which:

1. A request goes where its batch is expected soonest, by what each server has lately delivered (`routing`).
2. Every estimate fades, so a server that was slow, busy or failing is tried again (`health`).
3. Arriving bytes are life. Only a connection that sends nothing at all is silent (`health`, `fleet`).
4. Every request that may be wasted comes out of one budget (`budget`).
5. An error is final only when no server is left that could contradict it (`attempts`).

Whatever happens, batches become ready in the order of their addresses, each once, and all from servers that
have shown the signature in force (`agreement`).
"""

import math
import random
from collections.abc import Iterator, Sequence

from batchclient.errors import LoaderError, LoaderTimeout
from batchclient.network.policy.agreement import Agreement
from batchclient.network.policy.attempts import Attempts
from batchclient.network.policy.demand import TrainerWait, Window
from batchclient.network.policy.fleet import Fleet
from batchclient.network.policy.messages import (
    Action,
    CallFailure,
    Cause,
    Delivery,
    Target,
    Wake,
    Warn,
    Withdraw,
)
from batchclient.network.policy.pacing import Pacing
from batchclient.network.policy.reports import fleet_report, refusals_report
from batchclient.network.policy.state import MAX_BACKOFF_SECONDS, Attempt, Connection
from batchproto import batch_pb2 as pb

MIN_TICK_SECONDS = 0.05
MAX_TICK_SECONDS = 0.25


class Policy:
    def __init__(
        self,
        targets: Sequence[Target],
        agreement: Agreement,
        pacing: Pacing,
        timeout: float,
        rng: random.Random,
    ) -> None:
        self._actions: list[Action] = []
        self.agreement = agreement
        self.pacing = pacing
        self.window = Window()
        self.fleet = Fleet(targets, agreement, self._actions, rng)
        self.attempts = Attempts(self.fleet, pacing, self._actions, rng, grace=timeout)
        self.next_tick = math.inf
        """Infinite when there is nothing to do until the next event."""
        self._wait = TrainerWait(timeout)
        self._wants_batch = False
        self._has_fleet_changed = False

    # What the trainer does.

    def on_description_wanted(self, now: float) -> None:
        self._wants_batch = False
        self._start_waiting(now)

    def on_batch_wanted(self, now: float, address: pb.Address, following: Iterator[pb.Address]) -> None:
        """The trainer waits for this batch. `following` predicts those that it will want afterwards."""
        window = self.window
        if window.announced:
            self._withdraw()
        while window.requests and window.requests[0].address != address:
            self.attempts.cancel(now, window.pop())
        if not window.requests:
            window.start_at(address, following)
        first = window.requests[0]
        if first.error and now > first.failed_at + MAX_BACKOFF_SECONDS:
            # It failed while it was only prefetched, and the servers may have recovered since.
            window.renew(0)
        self._wants_batch = True
        self._start_waiting(now)

    def on_batch_taken(self, now: float) -> None:
        self.window.pop()
        self.pacing.on_batch_taken(now)
        self._wait.record_progress(now)

    # What the network does.

    def on_resolved(self, now: float, target: Target, answer: dict[str, str] | CallFailure) -> None:
        self.fleet.on_resolved(now, target, answer)
        self._has_fleet_changed = True

    def on_described(self, now: float, connection: Connection, answer: pb.Description | CallFailure) -> None:
        in_force = self.agreement.description
        self._has_fleet_changed |= connection.worker is None or isinstance(answer, CallFailure)
        self.fleet.on_described(now, connection, answer)
        if in_force is not None and self.agreement.description is not in_force:
            # What was fetched ahead may hold a record that is denied now.
            self._withdraw()
            self._drop_from(now, 0)

    def on_batch_size(self, now: float, memory_bytes: int) -> None:
        """A batch that is arriving will be about this large. Those that do not fit beside it are dropped."""
        self.pacing.on_batch_size(memory_bytes)
        self._drop_from(now, max(self.pacing.max_batches, self.window.announced + 1))

    def on_bytes(self, now: float, attempt: Attempt, total_bytes: int) -> None:
        if attempt.is_over:
            return
        self.attempts.on_bytes(now, attempt, total_bytes)
        # Bytes that have come before, in an attempt that failed, are no progress.
        if total_bytes > attempt.request.max_received_bytes:
            attempt.request.max_received_bytes = total_bytes
            self._wait.record_progress(now)

    def on_call_ended(self, now: float, attempt: Attempt, outcome: Delivery | CallFailure) -> None:
        if attempt.is_over:
            return
        if isinstance(outcome, CallFailure):
            self.attempts.on_failed(now, attempt, outcome)
            self._has_fleet_changed |= outcome.cause is not Cause.FULL
        else:
            self.attempts.on_delivered(now, attempt, outcome)
            self.window.held_bytes += outcome.memory_bytes
            self._wait.record_progress(now)

    # What follows from it.

    def advance(self, now: float) -> list[Action]:
        self.window.fill(self.pacing.window)
        self._actions.extend(self.window.newly_ready())
        if not self._has_work(now):
            self.next_tick = math.inf
        else:
            is_tick = now >= self.next_tick or self.next_tick == math.inf
            if is_tick:
                self.next_tick = now + min(max(MIN_TICK_SECONDS, self.pacing.latency / 8), MAX_TICK_SECONDS)
                self.attempts.check_connections(now)
            if is_tick or self._has_fleet_changed:
                self._has_fleet_changed = False
                self.fleet.maintain(now, self.pacing, self._wait.is_starved(now))
            self._send(now, is_tick)
            if self._wait.started_at is not None:
                self._check_wait(now, self._wait.started_at, is_tick)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _has_work(self, now: float) -> bool:
        if self._wait.started_at is not None:
            return True
        # Prefetching stops when it has failed for as long as the trainer would wait, until that asks again.
        return not self._wait.is_stalled(now) and any(request.is_open for request in self.window.requests)

    def _send(self, now: float, is_tick: bool) -> None:
        """Those that are under way are looked at only once a tick."""
        if self.agreement.description is None:
            return
        signature = self.agreement.description.signature
        has_room = True
        for position, request in enumerate(self.window.requests):
            if not request.is_open:
                continue
            if request.attempts:
                is_due = is_tick or request.awaits_capacity
            elif request.tries:
                is_due = position < self.pacing.window
            else:
                has_room &= position == 0 or self.attempts.in_flight < self.pacing.concurrency
                is_due = has_room and position < self.pacing.window
            if is_due:
                has_room &= self.attempts.send_if_needed(now, request, position, signature)

    def _start_waiting(self, now: float) -> None:
        self._wait.start(now)
        self._has_fleet_changed |= not self.fleet.connections

    def _drop_from(self, now: float, first_position: int) -> None:
        for position in range(first_position, len(self.window.requests)):
            self.attempts.cancel(now, self.window.requests[position])
            self.window.renew(position)

    def _withdraw(self) -> None:
        self.window.announced = 0
        self._actions.append(Withdraw())

    def _check_wait(self, now: float, started_at: float, is_tick: bool) -> None:
        if self._wants_batch:
            first = self.window.requests[0]
            if first.error:
                self.window.renew(0)
            if not first.is_open:
                self._wake(now, first.error)
                return
        elif self.agreement.description is not None:
            self._wake(now)
            return
        if is_tick or self.agreement.description is None:
            if error := self._fatal_error(now):
                self._wake(now, error)
            elif self._wait.is_time_to_report(now):
                self._actions.append(
                    Warn(f"waiting for batchserver, {now - started_at:.0f} s: {self._state(now)}")
                )

    def _fatal_error(self, now: float) -> LoaderError | None:
        """The error that ends the wait, if there is one that concerns no single batch."""
        dispute = self.agreement.dispute()
        if dispute and not dispute.is_about_data:
            return LoaderError(dispute.message)
        if not any(self.fleet.usable(now)):
            self._wait.record_progress(self.fleet.startup_progress_at)
            if self._is_refused_everywhere(now):
                error = LoaderError(refusals_report(self.fleet))
                self.fleet.forget_refusals()
                return error
        if not self._wait.is_stalled(now):
            return None
        timeout = self._wait.timeout
        if dispute:
            return LoaderError(f"after {timeout:g} s, {dispute.message}")
        return LoaderTimeout(
            f"no batch of dataset {self.agreement.request.dataset!r} for {timeout:g} s. "
            f"{self._state(now)}. Check that batchserver runs there, or raise `timeout`"
        )

    def _is_refused_everywhere(self, now: float) -> bool:
        servers = self.fleet.servers.values()
        if not self.fleet.is_resolved or any(server.may_serve(now, self._wait.timeout) for server in servers):
            return False
        return any(server.refuses_handshakes for server in servers)

    def _state(self, now: float) -> str:
        if dispute := self.agreement.dispute():
            return dispute.message
        return fleet_report(now, self.fleet)

    def _wake(self, now: float, error: BaseException | None = None) -> None:
        self._wait.end(now)
        self._actions.append(Wake(error))
