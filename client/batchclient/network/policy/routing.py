"""Where a request goes, and when it goes a second time."""

import math

from batchclient.network.policy.budget import Budget, Purpose
from batchclient.network.policy.fleet import Fleet
from batchclient.network.policy.pacing import Pacing
from batchclient.network.policy.state import MAX_BACKOFF_SECONDS, Connection, Request

# How many times too late the next batch must be before it counts as lost.
_RESCUE_FACTOR = 3
# A worker that has been full this many times in a row is not waited for.
_MAX_TIMES_FULL = 12
_WORST = (math.inf, True)


def reason_to_resend(now: float, request: Request, position: int, pacing: Pacing) -> Purpose | None:
    """Why a request that is under way should go out once more. `position` is its place in the window."""
    alive = [attempt for attempt in request.attempts if not attempt.connection.is_silent(now)]
    if not alive:
        # On a very thin link every attempt looks silent at first, and each more would make that worse.
        pause = pacing.late_after * (len(request.attempts) - 1) ** 2
        return Purpose.RESCUE if now >= request.attempts[-1].sent_at + pause else None
    late_after = pacing.late_after
    if position * pacing.interval > late_after:
        # The trainer will not need it for a while.
        return None
    newest = alive[-1]
    if any(attempt.received_bytes for attempt in alive):
        if not pacing.is_measured:
            # Nothing says yet that any server is faster, and the thin link may be our own.
            return None
    elif position == 0:
        # That other servers are slow is no excuse for one that was expected soon.
        late_after = min(late_after, 2 * (newest.due_at - newest.sent_at) + 1)
    # Each hedge waits longer than the last, so that a batch which is slow everywhere gets its time.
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
    """The connection for a request's next attempt. With it comes a purpose if its server is suspect."""
    usable = [c for c in fleet.connections if now >= c.full_until and c.is_usable(now)]
    available = [c for c in usable if len(c.attempts) + 1 <= c.capacity]
    if is_next and not available:
        available = usable
    if request.tries:
        offered = usable if is_next else available
        if request.attempts or not is_next:
            # There is time to wait for a full worker, rather than go to a server that is likely to fail.
            awaited = (c for c in fleet.usable(now) if c.times_full < _MAX_TIMES_FULL)
            least = min((_resend_rank(request, c) for c in awaited), default=_WORST)
            offered = [c for c in offered if _resend_rank(request, c) <= least]
        return _choose_for_resend(now, request, offered, pacing)
    trusted = [c for c in available if not c.server.strikes]
    if len(trusted) < len(available):
        if not any(not c.server.strikes for c in fleet.usable(now)):
            return _last_resort(now, available, pacing)
        recovering = [c for c in available if _is_due_for_trial(now, c)]
        # The batch that is needed next is too urgent for a trial, unless it is the only one there is.
        if recovering and (pacing.window == 1 or not is_next) and budget.allows(now, Purpose.TRIAL):
            return min(recovering, key=lambda c: c.server.cooldown_ends), Purpose.TRIAL
    if not trusted:
        return _last_resort(now, available, pacing) if is_next else None

    def soonest(connection: Connection) -> tuple[float, float]:
        decay = connection.server.decay(now)
        return connection.expected_seconds(now, pacing.typical, decay), connection.used_at

    best = min(trusted, key=soonest)
    if best.attempts and not is_next and best.expected_seconds(now, pacing.typical) > pacing.late_after:
        # That worker has enough to do, and the request would be late there. Room elsewhere will come first.
        return None
    return best, None


def _choose_for_resend(
    now: float, request: Request, usable: list[Connection], pacing: Pacing
) -> tuple[Connection, Purpose | None] | None:
    """A second attempt goes to another server if there is one, and is no time for optimism."""
    busy = [attempt.connection for attempt in request.attempts]

    def best(connection: Connection) -> tuple[bool, int, int, bool, float]:
        server = connection.server
        is_full = len(connection.attempts) + 1 > connection.capacity
        seconds = connection.expected_seconds(now, pacing.typical)
        return connection in busy, request.tries.get(server, 0), server.strikes, is_full, seconds

    usable = [c for c in usable if now >= request.retry_at.get(c.server, 0.0)]
    if not usable:
        return None
    return min(usable, key=best), None


def _resend_rank(request: Request, connection: Connection) -> tuple[float, bool]:
    return request.tries.get(connection.server, 0), connection.server.strikes > 0


def _is_due_for_trial(now: float, connection: Connection) -> bool:
    server = connection.server
    return server.strikes > 0 and now >= server.cooldown_ends and not server.in_flight


def _last_resort(now: float, usable: list[Connection], pacing: Pacing) -> tuple[Connection, Purpose] | None:
    """When no trusted server can take a request, rests are cut short."""

    def is_due(connection: Connection) -> bool:
        server = connection.server
        return not connection.attempts and now >= min(
            server.cooldown_ends, server.struck_at + MAX_BACKOFF_SECONDS
        )

    due = [connection for connection in usable if is_due(connection)]
    if not due:
        return None
    return min(due, key=lambda c: (c.server.strikes, c.expected_seconds(now, pacing.typical))), Purpose.RESCUE
