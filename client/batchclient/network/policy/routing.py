"""Where a request goes, and when it goes a second time."""

import math

from batchclient.network.policy.budget import Budget, Purpose
from batchclient.network.policy.fleet import Fleet
from batchclient.network.policy.health import MAX_BACKOFF_SECONDS, Connection
from batchclient.network.policy.pacing import Pacing
from batchclient.network.policy.requests import Request

# How many times too late the next batch must be before it counts as lost.
_LOST_AFTER = 3


def need_of(now: float, request: Request, position: int, pacing: Pacing) -> Purpose | None:
    """Why a request that is under way should go out once more. `position` is its place in the window."""
    alive = [attempt for attempt in request.attempts if not attempt.connection.is_silent(now)]
    if not alive:
        return Purpose.RESCUE
    newest = alive[-1]
    # Each hedge waits longer than the last, so that a batch which is slow everywhere gets its time.
    patience = pacing.late_after * math.sqrt(sum(request.tries.values()))
    if now - newest.sent_at < patience:
        return None
    if position * pacing.interval > pacing.late_after:
        # The trainer will not need it for a while.
        return None
    is_lost = all(now - max(a.sent_at, a.received_at) > _LOST_AFTER * pacing.late_after for a in alive)
    if is_lost and position == 0:
        return Purpose.RESCUE
    if any(attempt.received_bytes for attempt in alive) and not pacing.is_measured:
        # Nothing says yet that any server is faster, and the thin link may be our own.
        return None
    return Purpose.HEDGE


def choose(
    now: float, request: Request, is_next: bool, fleet: Fleet, pacing: Pacing, budget: Budget
) -> tuple[Connection, Purpose | None] | None:
    """The connection for a request's next attempt. With it comes a purpose if its server is suspect."""
    usable = [c for c in fleet.connections if now >= c.full_until and c.is_sound(now)]
    roomy = [c for c in usable if len(c.attempts) + 1 <= c.room]
    if is_next and not roomy:
        roomy = usable
    if request.tries:
        if not is_next:
            # There is time to wait for a full worker, rather than go back to a server that has failed it.
            fewest = min((request.tries.get(c.server, 0) for c in fleet.sound(now)), default=0)
            roomy = [c for c in roomy if request.tries.get(c.server, 0) == fewest]
        return _choose_again(now, request, roomy, pacing)
    trusted = [c for c in roomy if not c.server.strikes]
    if len(trusted) < len(roomy):
        if not any(not c.server.strikes for c in fleet.sound(now)):
            return _last_resort(now, roomy, pacing)
        rested = [c for c in roomy if _is_rested(now, c)]
        # The batch that is needed next is too urgent for a trial, unless it is the only one there is.
        if rested and (pacing.window == 1 or not is_next) and budget.allows(now, Purpose.TRIAL):
            return min(rested, key=lambda c: c.server.rests_until), Purpose.TRIAL
    if not trusted:
        return None

    def soonest(connection: Connection) -> tuple[float, float]:
        doubt = connection.server.doubt(now)
        return connection.expected_seconds(now, pacing.typical, doubt), connection.used_at

    return min(trusted, key=soonest), None


def _choose_again(
    now: float, request: Request, usable: list[Connection], pacing: Pacing
) -> tuple[Connection, Purpose | None] | None:
    """A second attempt goes to another server if there is one, and is no time for optimism."""
    busy = [attempt.connection for attempt in request.attempts]

    def best(connection: Connection) -> tuple[bool, int, int, float]:
        server = connection.server
        seconds = connection.expected_seconds(now, pacing.typical)
        return connection in busy, request.tries.get(server, 0), server.strikes, seconds

    usable = [c for c in usable if now >= request.retry_at.get(c.server, 0.0)]
    if not usable:
        return None
    return min(usable, key=best), None


def _is_rested(now: float, connection: Connection) -> bool:
    server = connection.server
    return server.strikes > 0 and now >= server.rests_until and not server.in_flight


def _last_resort(now: float, usable: list[Connection], pacing: Pacing) -> tuple[Connection, Purpose] | None:
    """When all servers are suspect, rests are cut short."""

    def is_due(connection: Connection) -> bool:
        server = connection.server
        return not connection.attempts and now >= min(
            server.rests_until, server.struck_at + MAX_BACKOFF_SECONDS
        )

    due = [connection for connection in usable if is_due(connection)]
    if not due:
        return None
    return min(due, key=lambda c: (c.server.strikes, c.expected_seconds(now, pacing.typical))), Purpose.RESCUE
