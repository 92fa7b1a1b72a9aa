"""Starts and ends attempts, and updates the estimates from their outcomes.

Only this module changes the lists and counts of attempts in flight. Every attempt starts in `_send` and ends
in `_end`, whether it delivers, fails or is cancelled. What a failure means depends on its `Cause`:

    FULL, OVER_MEMORY_LIMIT      Nobody is at fault. It does not count in `tries`, and costs no token.
    UNAVAILABLE                  The server gets a strike, and the request is retried.
    DISCONNECTED, BROKE_MIDWAY   The same, and the connection is replaced.
    REFUSED                      As UNAVAILABLE, until every server that may serve has confirmed its refusal.
    LOCAL                        The request fails at once.
"""

import math
import random
from dataclasses import replace

from batchclient.errors import LoaderError
from batchclient.network.policy.budget import Budget, Purpose
from batchclient.network.policy.fleet import Fleet
from batchclient.network.policy.messages import Action, CallFailure, Cancel, Cause, Delivery, Send
from batchclient.network.policy.pacing import Pacing
from batchclient.network.policy.reports import fleet_report
from batchclient.network.policy.routing import choose_connection, reason_to_resend
from batchclient.network.policy.state import Attempt, Connection, Refusals, Request, Server, Speed, backoff

MAX_BROKEN_ATTEMPTS = 8
_MAX_PARALLEL_ATTEMPTS = 3
# How long a connection may stay silent before it is closed.
_MAX_SILENT_SECONDS = 20.0


class Attempts:
    def __init__(
        self, fleet: Fleet, pacing: Pacing, actions: list[Action], rng: random.Random, grace: float
    ) -> None:
        """`grace` is how long a refused request waits for an unreachable server that has served before."""
        self.retries = 0
        self.hedges = 0
        self._fleet = fleet
        self._pacing = pacing
        self._actions = actions
        self._rng = rng
        self._grace = grace
        self._budget = Budget()
        self.in_flight = 0

    def send_if_needed(self, now: float, request: Request, position: int, signature: str) -> bool:
        """Start an attempt for an open request if it needs one, or fail it if no server is left.

        Returns False only if a request that has not been tried yet found no connection.
        """
        purpose = Purpose.RESCUE if request.tries else None
        if request.attempts:
            purpose = reason_to_resend(now, request, position, self._pacing)
            if purpose is None:
                return True
        candidates = self._candidates(now, request) if request.tries else []
        if not candidates and request.confirmed_refusers():
            self._give_up(now, request, LoaderError(request.last_refusal))
            return True
        choice = choose_connection(now, request, position == 0, self._fleet, self._pacing, self._budget)
        if request.tries and (choice is None or choice[0].server in request.tries):
            # No untried server is available for this request, so connect to one.
            untried = [server for server in candidates if server not in request.tries]
            self._fleet.request_dial_of_one(untried or candidates)
        if choice is None:
            return bool(request.tries)
        connection, route_purpose = choice
        purpose = purpose or route_purpose
        if purpose is Purpose.HEDGE and not self._is_worth_a_hedge(now, request, connection):
            return True
        if purpose is None or self._budget.allows(now, purpose):
            self._send(now, request, connection, signature, purpose)
        return True

    def check_connections(self, now: float) -> None:
        """Probe connections whose attempts have received nothing lately, and drop those that stay silent."""
        for connection in self._fleet.connections:
            if connection.probed_at is not None:
                self._check_probed(now, connection)
            elif connection.attempts:
                usual = connection.usual_seconds(self._pacing.typical)
                if now - max(connection.heard_at, connection.attempts[0].sent_at) > 1.5 * usual + 0.05:
                    self._fleet.probe(now, connection)

    def on_bytes(self, now: float, attempt: Attempt, total_bytes: int) -> None:
        connection = attempt.connection
        has_started_or_resumed = not attempt.received_bytes or connection.is_silent(now)
        # The wait before an attempt's first bytes includes building the batch, so it does not measure the
        # network. Only the wait for a probe's answer does.
        gap = now - connection.heard_at if attempt.received_bytes else connection.silence(now)
        connection.record_activity(now, gap)
        attempt.received_bytes = total_bytes
        if has_started_or_resumed:
            # The batch should cross the network only once, so cancel the attempts that have received nothing.
            for rival in [a for a in attempt.request.attempts if not a.received_bytes]:
                self._cancel_loser(now, rival, attempt)

    def on_delivered(self, now: float, attempt: Attempt, delivery: Delivery) -> None:
        """Store the batch in its request, update the estimates, and cancel the request's other attempts."""
        request = attempt.request
        connection = attempt.connection
        header = delivery.header
        latency = now - attempt.sent_at
        on_server = header.queue_seconds + header.read_seconds + header.compute_seconds
        network = max(0.0, latency - on_server)
        on_this_server = max(attempt.on_this_server, connection.server.in_flight)
        # A worker's own times include any period for which the whole job was suspended. The latency does not.
        compute, read = min(header.compute_seconds, latency), min(header.read_seconds, latency)
        measured = Speed(compute, read, network / on_this_server)
        on_all_servers = max(attempt.on_all_servers, self.in_flight)

        self._end(now, attempt)
        # If no bytes were reported before, the batch's whole time on the network was one gap.
        connection.record_activity(now, gap=0.0 if attempt.received_bytes else network)
        connection.record_load(now, header.worker)
        connection.record_not_full()
        connection.server.on_delivered(now, measured, network, on_all_servers)
        work_seconds = measured.compute + measured.read + connection.server.transit
        shared = replace(measured, link=network / on_all_servers)
        self._pacing.on_delivered(shared, work_seconds, latency, delivery.memory_bytes, connection.is_warm)
        connection.is_warm = True
        self._budget.earn()
        self._budget.give_back(attempt.loan)
        request.batch = delivery.batch
        request.latency = latency
        request.memory_bytes = delivery.memory_bytes
        for rival in list(request.attempts):
            self._cancel_loser(now, rival, attempt)

    def on_failed(self, now: float, attempt: Attempt, failure: CallFailure) -> None:
        request = attempt.request
        self._end(now, attempt)
        if failure.cause is Cause.LOCAL:
            assert failure.error is not None
            self._give_up(now, request, failure.error)
        elif failure.cause is Cause.FULL:
            attempt.connection.record_activity(now)
            attempt.connection.record_full(now, self._rng)
            request.awaits_capacity = True
            self._uncount(attempt)
            self._free_capacity(now, request, attempt.connection)
        elif failure.cause is Cause.OVER_MEMORY_LIMIT:
            self._uncount(attempt)
        else:
            self._record_failure(now, attempt, failure)

    def cancel(self, now: float, request: Request) -> None:
        for attempt in list(request.attempts):
            self._cancel(now, attempt)

    def _send(
        self, now: float, request: Request, connection: Connection, signature: str, purpose: Purpose | None
    ) -> None:
        server = connection.server
        if request.attempts:
            self.hedges += 1
        if len(request.attempts) >= _MAX_PARALLEL_ATTEMPTS:
            # Keep the oldest attempt: if the batch is slow everywhere, that one is closest to finishing.
            self._cancel(now, request.attempts[1])
        loan = self._budget.borrow() if purpose else None
        due_at = now + connection.expected_seconds(now, self._pacing.typical)
        server.in_flight += 1
        self.in_flight += 1
        attempt = Attempt(request, connection, now, due_at, server.in_flight, self.in_flight, loan)
        request.attempts.append(attempt)
        request.awaits_capacity = False
        request.tries[server] = request.tries.get(server, 0) + 1
        connection.attempts.append(attempt)
        connection.used_at = now
        self._actions.append(Send(attempt, signature))

    def _end(self, now: float, attempt: Attempt) -> None:
        attempt.is_over = True
        attempt.request.attempts.remove(attempt)
        attempt.connection.attempts.remove(attempt)
        attempt.connection.server.in_flight -= 1
        self.in_flight -= 1
        attempt.connection.server.used_at = now

    def _cancel(self, now: float, attempt: Attempt) -> None:
        self._end(now, attempt)
        self._actions.append(Cancel(attempt))

    def _cancel_loser(self, now: float, loser: Attempt, winner: Attempt) -> None:
        self._cancel(now, loser)
        # An attempt that loses although it was sent earlier counts as a failure of its server.
        if loser.sent_at < winner.sent_at:
            loser.connection.server.strike(now, loser.sent_at, self._rng)

    def _free_capacity(self, now: float, request: Request, full: Connection) -> None:
        """Cancel this request's idle hedges at a full worker, but never the request's oldest attempt.

        The worker may be full of these very attempts, all stuck in the same read.
        """
        for attempt in request.attempts[1:]:
            if attempt.connection is full and not attempt.received_bytes:
                self._cancel(now, attempt)

    def _uncount(self, attempt: Attempt) -> None:
        """Undo an attempt's effect on `tries` and on the budget, because the server was not at fault."""
        tries = attempt.request.tries
        server = attempt.connection.server
        tries[server] -= 1
        if not tries[server]:
            del tries[server]
        self._budget.give_back(attempt.loan)

    def _record_failure(self, now: float, attempt: Attempt, failure: CallFailure) -> None:
        request = attempt.request
        server = attempt.connection.server
        self.retries += 1
        request.failing_since = min(request.failing_since, attempt.sent_at)
        server.last_failure = failure.message
        if request.tries[server] == 1:
            # Only a request's first try at a server gives a strike, since the batch itself may be at fault.
            server.strike(now, attempt.sent_at, self._rng)
        # A single failure may be an accident, so the request may then return to this server at once.
        if failures := request.tries[server] - 1 + 2 * max(0, server.strikes - 1):
            request.retry_at[server] = now + backoff(failures + 1, self._rng)

        if failure.cause is Cause.REFUSED:
            refusals = request.refusals.setdefault(server, Refusals(now, attempt.sent_at))
            refusals.last_sent_at = attempt.sent_at
            request.last_refusal = f"{server.label}: {failure.message}"
        else:
            request.refusals.pop(server, None)

        if failure.cause in (Cause.DISCONNECTED, Cause.BROKE_MIDWAY):
            self._fleet.disconnected(now, attempt.connection, failure)
        else:
            attempt.connection.record_activity(now)
        if failure.cause is Cause.BROKE_MIDWAY:
            request.broken.add(attempt.connection)
        if len(request.broken) >= MAX_BROKEN_ATTEMPTS:
            # Stop without trying every server, because a record that crashes its decoder would crash them
            # all.
            self._give_up(now, request, LoaderError(self._crash_message(now, request)))

    def _give_up(self, now: float, request: Request, error: BaseException) -> None:
        self.cancel(now, request)
        request.error = error
        request.failed_at = now

    def _candidates(self, now: float, request: Request) -> list[Server]:
        """Return the servers that could still deliver this batch."""
        refusing = request.confirmed_refusers()
        return [
            s for s in self._fleet.servers.values() if s not in refusing and s.may_serve(now, self._grace)
        ]

    def _is_worth_a_hedge(self, now: float, request: Request, connection: Connection) -> bool:
        """Return whether this connection should deliver in under half of the newest attempt's age.

        A late attempt is assumed to need as long again, so a hedge must promise clearly better than that.
        """
        if any(attempt.connection is connection for attempt in request.attempts):
            return False
        age = now - request.attempts[-1].sent_at
        return connection.expected_seconds(now, self._pacing.typical) < age / 2

    def _check_probed(self, now: float, connection: Connection) -> None:
        """Repeat an unanswered probe, and disconnect if the connection has been silent for too long."""
        if connection.worker is None or (connection.is_retired and not connection.attempts):
            return
        self._fleet.probe(now, connection)
        if not connection.is_silent(now):
            return
        # Usually the whole machine is gone, so probe its other workers before work is moved to them.
        for sibling in connection.server.connections:
            if sibling.heard_at < (connection.probed_at or math.inf) and not sibling.is_retired:
                self._fleet.probe(now, sibling)
        if connection.silence(now) > _MAX_SILENT_SECONDS + connection.server.silence_limit:
            # The network may only have been slow, so the next connection gets a longer silence limit.
            connection.server.longest_gap = connection.silence(now) / 3
            for attempt in list(connection.attempts):
                self._cancel(now, attempt)
            self._fleet.disconnected(now, connection, CallFailure(Cause.DISCONNECTED, "it has gone silent"))

    def _crash_message(self, now: float, request: Request) -> str:
        address = request.address
        return (
            f"the connection broke {len(request.broken)} times during the batch at position {address.offset} "
            f"of epoch {address.epoch}. If one of its records kills the workers, the server's log "
            f"names it: add it to the dataset's `deny` list. {fleet_report(now, self._fleet)}"
        )
