"""Decides whether a request needs another attempt, and which connection an attempt goes to.

These functions only decide. `attempts` acts on their answers, and charges the budget.
"""

import math

from batchclient.network.policy.budget import Budget, Purpose
from batchclient.network.policy.fleet import Fleet
from batchclient.network.policy.pacing import Pacing
from batchclient.network.policy.state import MAX_BACKOFF_SECONDS, Connection, Request

# The trainer's next batch is rescued, not just hedged, after this many times the age at which it is late.
_RESCUE_FACTOR = 3
# A request no longer waits for a worker that has been full this many times in a row.
_MAX_TIMES_FULL = 12
_WORST = (math.inf, True)


def reason_to_resend(now: float, request: Request, position: int, pacing: Pacing) -> Purpose | None:
    """Return why a request with attempts in flight needs one more, or None if it does not.

    `position` is the request's index in the window. The answer is `RESCUE` if all its connections are silent,
    or if the trainer's next batch is far overdue. It is `HEDGE` if the request is late and will be needed
    soon.
    """
    alive = [attempt for attempt in request.attempts if not attempt.connection.is_silent(now)]
    if not alive:
        # On a very slow network every attempt looks silent at first, and more attempts would make that worse.
        # So the pause grows with their number.
        pause = pacing.late_after * (len(request.attempts) - 1) ** 2
        return Purpose.RESCUE if now >= request.attempts[-1].sent_at + pause else None
    late_after = pacing.late_after
    if position * pacing.interval > late_after:
        # The trainer will not need this batch for a while.
        return None
    newest = alive[-1]
    if any(attempt.received_bytes for attempt in alive):
        if not pacing.is_measured:
            # There is no evidence yet that another server is faster, and the bottleneck may be our own
            # network.
            return None
    elif position == 0:
        # Slow servers raise `late_after`. An attempt at a fast server is also held to its own estimate.
        late_after = min(late_after, 2 * (newest.due_at - newest.sent_at) + 1)
    # Each hedge waits longer than the previous one, so that a batch which is slow everywhere can finish.
    hedge_after = late_after * math.sqrt(sum(request.tries.values()))
    age = now - newest.sent_at
    if age < hedge_after:
        return None
    if position == 0 and now - min(request.failing_since, alive[0].sent_at) > _RESCUE_FACTOR * late_after:
        return Purpose.RESCUE
    return Purpose.HEDGE


def choose_connection(
    now: float, request: Request, is_next: bool, fleet: Fleet, pacing: Pacing, budget: Budget
) -> tuple[Connection, Purpose | None] | None:
    """Return the connection for a request's next attempt, or None if the request should wait.

    `is_next` says that the trainer needs this batch next, so it may exceed a worker's assumed capacity. A
    first attempt goes to the trusted worker that is expected to deliver soonest, unless a suspect server is
    due for a trial. The second result is the budget's `Purpose` if a first attempt goes to a suspect server.
    """
    usable = [c for c in fleet.connections if now >= c.full_until and c.is_usable(now)]
    available = [c for c in usable if len(c.attempts) + 1 <= c.capacity]
    if is_next and not available:
        available = usable
    if request.tries:
        offered = usable if is_next else available
        if request.attempts or not is_next:
            # The request still has an attempt in flight, or is not needed next. So it can wait for a good
            # server that is full, instead of going to one that is likely to fail.
            worth_waiting_for = (c for c in fleet.usable(now) if c.times_full < _MAX_TIMES_FULL)
            best_rank = min((_resend_rank(request, c) for c in worth_waiting_for), default=_WORST)
            offered = [c for c in offered if _resend_rank(request, c) <= best_rank]
        return _choose_for_resend(now, request, offered, pacing)
    trusted = [c for c in available if not c.server.strikes]
    if len(trusted) < len(available):
        if not any(not c.server.strikes for c in fleet.usable(now)):
            return _last_resort(now, available, pacing)
        recovering = [c for c in available if _is_due_for_trial(now, c)]
        # The trainer's next batch is too urgent for a trial, unless the window holds no other.
        if recovering and (pacing.window == 1 or not is_next) and budget.allows(now, Purpose.TRIAL):
            return min(recovering, key=lambda c: c.server.cooldown_ends), Purpose.TRIAL
    if not trusted:
        return _last_resort(now, available, pacing) if is_next else None

    def soonest(connection: Connection) -> tuple[float, float]:
        decay = connection.server.decay(now)
        return connection.expected_seconds(now, pacing.typical, decay), connection.used_at

    best = min(trusted, key=soonest)
    if best.attempts and not is_next and best.expected_seconds(now, pacing.typical) > pacing.late_after:
        # The request would be late even at the best worker, so it waits until some worker has less to do.
        return None
    return best, None


def _choose_for_resend(
    now: float, request: Request, offered: list[Connection], pacing: Pacing
) -> tuple[Connection, Purpose | None] | None:
    """Choose the connection for a hedge or a retry.

    It prefers a connection that does not have the request, then the server that has had it least often, then
    the server with the fewest strikes. Estimates are not decayed here, because a late request should not be
    used to explore.
    """
    busy = [attempt.connection for attempt in request.attempts]

    def rank(connection: Connection) -> tuple[bool, int, int, bool, float]:
        server = connection.server
        is_full = len(connection.attempts) + 1 > connection.capacity
        seconds = connection.expected_seconds(now, pacing.typical)
        return connection in busy, request.tries.get(server, 0), server.strikes, is_full, seconds

    due = [c for c in offered if now >= request.retry_at.get(c.server, 0.0)]
    if not due:
        return None
    return min(due, key=rank), None


def _resend_rank(request: Request, connection: Connection) -> tuple[float, bool]:
    """Rank a connection for a further attempt at this request. Lower is better."""
    return request.tries.get(connection.server, 0), connection.server.strikes > 0


def _is_due_for_trial(now: float, connection: Connection) -> bool:
    server = connection.server
    return server.strikes > 0 and now >= server.cooldown_ends and not server.in_flight


def _last_resort(now: float, usable: list[Connection], pacing: Pacing) -> tuple[Connection, Purpose] | None:
    """Choose a suspect server when no trusted one can take the request, cutting long cooldowns short."""

    def is_due(connection: Connection) -> bool:
        server = connection.server
        return not connection.attempts and now >= min(
            server.cooldown_ends, server.struck_at + MAX_BACKOFF_SECONDS
        )

    due = [connection for connection in usable if is_due(connection)]
    if not due:
        return None
    return min(due, key=lambda c: (c.server.strikes, c.expected_seconds(now, pacing.typical))), Purpose.RESCUE
