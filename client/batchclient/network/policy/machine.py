"""The entry point of the network policy. The package's docstring explains its terms and rules.

A driver calls an `on_...` method for each event. It then calls `advance`, performs the returned actions, and
calls `advance` again no later than `next_tick`. Every method takes the current time in seconds as `now`. The
same events, times and random generator always give the same actions.

Events only update the state. `advance` makes the decisions: it sends new requests on every call, but looks
for late requests and silent connections only once per tick.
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
        """When `advance` must next be called. It is infinite if only an event can create work."""
        self._wait = TrainerWait(timeout)
        self._wants_batch = False
        self._has_fleet_changed = False

    # Events from the trainer

    def on_description_wanted(self, now: float) -> None:
        """The trainer is blocked until a description is in force. A `Wake` action ends the wait."""
        self._wants_batch = False
        self._start_waiting(now)

    def on_batch_wanted(self, now: float, address: pb.Address, following: Iterator[pb.Address]) -> None:
        """The trainer is blocked until the batch at `address` is ready. A `Wake` action ends the wait.

        `following` predicts the addresses after it. The driver calls this only if that batch is not the first
        of the announced ones. So any announced batches were mispredicted, and are withdrawn.
        """
        window = self.window
        if window.announced:
            self._withdraw()
        while window.requests and window.requests[0].address != address:
            self.attempts.cancel(now, window.pop())
        if not window.requests:
            window.start_at(address, following)
        first = window.requests[0]
        if first.error and now > first.failed_at + MAX_BACKOFF_SECONDS:
            # The request failed during prefetching, and the servers may have recovered since then.
            window.renew(0)
        self._wants_batch = True
        self._start_waiting(now)

    def on_batch_taken(self, now: float) -> None:
        """The trainer has taken the first announced batch."""
        self.window.pop()
        self.pacing.on_batch_taken(now)
        self._wait.record_progress(now)

    # Events from the network

    def on_resolved(self, now: float, target: Target, answer: dict[str, str] | CallFailure) -> None:
        """A `Resolve` action has ended."""
        self.fleet.on_resolved(now, target, answer)
        self._has_fleet_changed = True

    def on_described(self, now: float, connection: Connection, answer: pb.Description | CallFailure) -> None:
        """A `Describe` action has ended."""
        in_force = self.agreement.description
        self._has_fleet_changed |= connection.worker is None or isinstance(answer, CallFailure)
        self.fleet.on_described(now, connection, answer)
        if in_force is not None and self.agreement.description is not in_force:
            # The `deny` list has grown, and a prefetched batch may hold a record that is now denied.
            self._withdraw()
            self._drop_from(now, 0)

    def on_batch_size(self, now: float, memory_bytes: int) -> None:
        """An arriving batch will take about this much memory. Requests that no longer fit start over."""
        self.pacing.on_batch_size(memory_bytes)
        self._drop_from(now, max(self.pacing.max_batches, self.window.announced + 1))

    def on_bytes(self, now: float, attempt: Attempt, total_bytes: int) -> None:
        """An attempt has received `total_bytes` so far."""
        if attempt.is_over:
            return
        self.attempts.on_bytes(now, attempt, total_bytes)
        # Receiving the same bytes again after a failed attempt is not progress, or a batch that always breaks
        # halfway would never time out.
        if total_bytes > attempt.request.max_received_bytes:
            attempt.request.max_received_bytes = total_bytes
            self._wait.record_progress(now)

    def on_call_ended(self, now: float, attempt: Attempt, outcome: Delivery | CallFailure) -> None:
        """A `Send` action has ended."""
        if attempt.is_over:
            return
        if isinstance(outcome, CallFailure):
            self.attempts.on_failed(now, attempt, outcome)
            self._has_fleet_changed |= outcome.cause is not Cause.FULL
        else:
            self.attempts.on_delivered(now, attempt, outcome)
            self.window.held_bytes += outcome.memory_bytes
            self._wait.record_progress(now)

    # Decisions

    def advance(self, now: float) -> list[Action]:
        """Make the decisions that are due, and return all actions since the previous call."""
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
        # Prefetching pauses after `timeout` seconds without progress, until the trainer asks again.
        return not self._wait.is_stalled(now) and any(request.is_open for request in self.window.requests)

    def _send(self, now: float, is_tick: bool) -> None:
        """Send the requests that are due, earliest first.

        Only first attempts are limited by `pacing.concurrency`, and the trainer's next batch is exempt. Once
        a first attempt finds no connection, later ones are not tried, so that they cannot overtake it.
        """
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
        """Cancel the requests from this position on, and discard their batches. They stay in the window."""
        for position in range(first_position, len(self.window.requests)):
            self.attempts.cancel(now, self.window.requests[position])
            self.window.renew(position)

    def _withdraw(self) -> None:
        self.window.announced = 0
        self._actions.append(Withdraw())

    def _check_wait(self, now: float, started_at: float, is_tick: bool) -> None:
        """Wake the trainer if its wait is over. Otherwise, log the servers' state now and then."""
        if self._wants_batch:
            first = self.window.requests[0]
            if first.error:
                # The error is reported once. If the trainer asks again, the request starts over.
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
        """Return an error that ends the wait and is not about a single batch, if there is one."""
        dispute = self.agreement.dispute()
        if dispute and not dispute.is_about_data:
            return LoaderError(dispute.message)
        if not any(self.fleet.usable(now)):
            # While no server can serve, a starting server's progress postpones the timeout.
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
