"""The servers that a client knows, and its connections to their workers.

Everything here runs under the transport's lock, except the functions handed to `spawn`.
"""

import logging
import math
import random
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from threading import Condition
from typing import Any

from batchclient.errors import LoaderError
from batchclient.expectations import identity_differences
from batchclient.network.calls import CallFailed, Channel, Dialler
from batchclient.network.discovery import Target
from batchproto import batch_pb2 as pb

logger = logging.getLogger("batchclient")

_RESOLVE_SECONDS = 2.0
_HANDSHAKE_SECONDS = 5.0
_SILENT_AFTER_SECONDS = 0.25
_REPLACE_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 2.0
_MAX_HANDSHAKES = 8
_MIN_CONNECTIONS = 3
_ROOM_PER_BATCH = 0.125
# At the start, how long the other servers get to show that they agree with the first.
_ROLL_CALL_SECONDS = 0.5
_jitter = random.SystemRandom()


def backoff(failures: int) -> float:
    return min(_MAX_BACKOFF_SECONDS, 0.02 * 2 ** min(failures, 10)) * _jitter.uniform(0.5, 1)


@dataclass(eq=False)
class Endpoint:
    """One address, behind which one server's workers share a port."""

    address: str
    name: str
    workers: int = 0
    """0 until it has answered."""
    is_awaited: bool = True
    """It has yet to serve, or to come back from a failure."""
    dialled_at: float = 0.0
    probed_at: float = 0.0
    retry_at: float = 0.0
    failures: int = 0
    refusals: int = 0
    """Final answers in a row. One alone may be a damaged request's."""
    last_failure: str = ""
    starting: str = ""
    crashes: Sequence[str] = ()
    batches: int = 0

    @property
    def label(self) -> str:
        return self.address if self.name in self.address else f"{self.name} ({self.address})"


@dataclass(eq=False)
class Connection:
    endpoint: Endpoint
    channel: Channel
    worker: pb.Worker | None = None
    """None until the handshake has ended."""
    asked_at: float | None = None
    """When the Describe call that has no answer yet was first sent."""
    is_asking: bool = False
    in_flight: int = 0
    used_at: float = 0.0
    rests_until: float = 0.0
    refusals: int = 0
    room: float = math.inf
    """How many of our requests the worker will hold. Refusals cost both sides CPU, so they must stay rare."""
    is_retired: bool = False

    def was_full(self, now: float) -> None:
        self.refusals += 1
        self.rests_until = now + backoff(self.refusals + 1)
        self.room = max(1, min(self.room, self.in_flight) - 1)

    def delivered(self) -> None:
        self.refusals, self.rests_until = 0, 0.0
        self.room += _ROOM_PER_BATCH

    def is_silent(self, now: float) -> bool:
        return self.asked_at is not None and now - self.asked_at > _SILENT_AFTER_SECONDS

    def is_sound(self, now: float) -> bool:
        return self.worker is not None and not self.is_retired and not self.is_silent(now)

    @property
    def load(self) -> int:
        return self.in_flight + (self.worker.load if self.worker else 0)


@dataclass(eq=False)
class _Lookup:
    target: Target
    addresses: dict[str, str] = field(default_factory=dict)
    failure: str = ""
    due_at: float | None = 0.0
    """None while it runs."""


class Fleet:
    def __init__(
        self,
        targets: Sequence[Target],
        dialler: Dialler,
        request: pb.DescribeRequest,
        known: pb.Description | None,
        changed: Condition,
        spawn: Callable[..., None],
    ) -> None:
        self.description = known
        """The first answer. Servers that differ from it get no work."""
        self.endpoints: dict[str, Endpoint] = {}
        self._connections: list[Connection] = []
        self._lookups = [_Lookup(target) for target in targets]
        self._dialler, self._request = dialler, request.SerializeToString()
        self._changed, self._spawn = changed, spawn
        self._first_answer: tuple[float, Endpoint] | None = None
        self._is_settled = known is not None
        self._disagreement = ""
        self._replaced_at = 0.0
        self._is_closed = False

    @property
    def workers(self) -> int:
        return sum(e.workers for e in self.endpoints.values() if not e.failures)

    def is_settled(self, now: float) -> bool:
        """Whether there is a description, and the other servers have had their chance to contradict it."""
        if not self._is_settled and self._first_answer and not self._disagreement:
            heard = all(e.workers or e.failures or e.starting for e in self.endpoints.values())
            resolved = all(lookup.addresses or lookup.failure for lookup in self._lookups)
            self._is_settled = (heard and resolved) or now > self._first_answer[0] + _ROLL_CALL_SECONDS
        return self._is_settled

    def awaits_a_start(self, now: float) -> bool:
        """No server serves, but one has lately said that it is starting."""
        if any(connection.is_sound(now) for connection in self._connections):
            return False
        return any(e.starting and now < e.retry_at + _HANDSHAKE_SECONDS for e in self.endpoints.values())

    def raise_if_hopeless(self) -> None:
        if self._disagreement:
            raise LoaderError(self._disagreement)
        endpoints = self.endpoints.values()
        refusing = [endpoint for endpoint in endpoints if endpoint.refusals > 1]
        absent = [e for e in endpoints if e.failures and not e.refusals and not self.description]
        if refusing and len(refusing) + len(absent) == len(endpoints):
            message = "; ".join(f"{endpoint.label}: {endpoint.last_failure}" for endpoint in refusing)
            for endpoint in refusing:
                endpoint.refusals, endpoint.failures, endpoint.retry_at = 0, 0, 0.0
            raise LoaderError(message)

    def report(self) -> str:
        now = time.monotonic()
        lines = [f"{lookup.target}: {lookup.failure}" for lookup in self._lookups if lookup.failure]
        for endpoint in self.endpoints.values():
            mine = [c for c in self._connections if c.endpoint is endpoint]
            state = endpoint.starting or endpoint.last_failure or "it does not answer"
            if any(c.is_sound(now) for c in mine):
                failure = endpoint.last_failure
                state = f"connected, last failure: {failure}" if failure else "connected"
            elif any(c.worker for c in mine):
                state = "it has gone silent"
            lines.append("; ".join([f"{endpoint.label}: {state}", *endpoint.crashes]))
        return "; ".join(lines) or "its name is still being looked up"

    def maintain(self, now: float, window: int, is_starved: bool) -> None:
        for lookup in self._lookups:
            if lookup.due_at is not None and now >= lookup.due_at:
                lookup.due_at = None
                self._spawn(self._resolve, lookup)
        for connection in list(self._connections):
            if connection.is_retired and not connection.in_flight:
                self._connections.remove(connection)
                self._spawn(connection.channel.close)
            elif connection.asked_at is not None and not connection.is_retired:
                self.probe(connection, now)
        limit = max(window, _MIN_CONNECTIONS)
        sound = [c for c in self._connections if c.is_sound(now)]
        # One beyond the limit, now and then, finds a less busy worker; the busiest then goes.
        explores = (
            is_starved
            and now > self._replaced_at + _REPLACE_SECONDS
            and any(c.worker.load for c in sound if c.worker)
        )
        if self._dial(now, limit + explores) and len(sound) >= limit:
            self._replaced_at = now
        if len(sound) > limit:
            self._retire_one(sound)

    def pick(
        self, now: float, busy_with_it: Collection[Connection], avoid: Endpoint | None, is_urgent: bool
    ) -> Connection | None:
        """The least loaded connection, on another server than those that have the request or failed it."""
        tried = {avoid, *(connection.endpoint for connection in busy_with_it)}
        usable = [
            c for c in self._connections if c.is_sound(now) and now >= c.rests_until and c not in busy_with_it
        ]
        roomy = [c for c in usable if c.in_flight + 1 <= c.room]
        choices = roomy or (usable if is_urgent else ())
        return min(choices, key=lambda c: (c.endpoint in tried, c.load, c.used_at), default=None)

    def probe(self, connection: Connection, now: float) -> None:
        """Ask whether the worker is there. Until it answers, the connection counts as silent."""
        if not connection.is_asking:
            connection.is_asking = True
            connection.asked_at = connection.asked_at or now
            self._spawn(self._describe, connection)

    def probe_server(self, endpoint: Endpoint, now: float) -> None:
        endpoint.probed_at = now
        for connection in self._connections:
            if connection.endpoint is endpoint and not connection.is_retired:
                self.probe(connection, now)

    def failed(self, connection: Connection, failure: CallFailed, now: float) -> None:
        """A new connection would reach another worker, or another server, so it needs a new handshake."""
        endpoint = connection.endpoint
        hint = f" ({failure.hint})" if failure.hint and not endpoint.workers else ""
        endpoint.last_failure, endpoint.starting = f"{failure}{hint}", ""
        connection.is_retired = endpoint.is_awaited = True
        if connection.worker is None:
            endpoint.failures += 1
            endpoint.refusals = endpoint.refusals + 1 if failure.is_final else 0
            endpoint.retry_at = now + backoff(endpoint.failures)
            if endpoint.refusals == 2 and self.description:
                logger.warning("%s gets no work: %s", endpoint.label, failure)

    def close(self) -> list[Channel]:
        self._is_closed = True
        return [connection.channel for connection in self._connections]

    def stats(self) -> dict[str, Any]:
        now = time.monotonic()
        return {
            endpoint.address: {
                "connections": sum(c.endpoint is endpoint and c.is_sound(now) for c in self._connections),
                "batches": endpoint.batches,
                "last_failure": endpoint.last_failure or None,
            }
            for endpoint in self.endpoints.values()
        }

    def _dial(self, now: float, limit: int) -> bool:
        """Returns whether it dialled a server that is known to serve."""
        counts = dict.fromkeys(self.endpoints.values(), 0)
        handshakes = dict.fromkeys(self.endpoints.values(), 0)
        live = 0
        for c in self._connections:
            if not c.is_retired and c.endpoint in counts:
                handshakes[c.endpoint] += c.worker is None
                counts[c.endpoint] += not c.is_silent(now)
                live += not c.is_silent(now)
        dialled = False
        # Few enough servers get a connection each even when the window does not need it, so that a new or
        # restarted one has work at once. In a large fleet each client keeps to a random few.
        candidates = [
            e for e in self.endpoints.values() if now >= e.retry_at and counts[e] < (e.workers or 1)
        ]
        _jitter.shuffle(candidates)
        for endpoint in sorted(candidates, key=lambda e: (e.failures > 0, counts[e], e.dialled_at)):
            is_new = endpoint.is_awaited and not counts[endpoint] and self._wants_newcomer(endpoint, limit)
            is_free = handshakes[endpoint] < (1 if endpoint.failures or not endpoint.workers else 3)
            if is_free and sum(handshakes.values()) < _MAX_HANDSHAKES and (live < limit or is_new):
                connection = Connection(endpoint, Channel(endpoint.address, endpoint.name, self._dialler))
                self._connections.append(connection)
                self.probe(connection, now)
                endpoint.dialled_at = now
                dialled |= not endpoint.is_awaited
                handshakes[endpoint] += 1
                live += 1
        return dialled

    def _wants_newcomer(self, endpoint: Endpoint, limit: int) -> bool:
        """Each client tries a share of the new servers, so that all of them together reach every one."""
        return hash((id(self), endpoint.address)) % len(self.endpoints) < max(limit, _MAX_HANDSHAKES)

    def _retire_one(self, sound: list[Connection]) -> None:
        def surplus(connection: Connection) -> tuple[bool, int, int, float]:
            siblings = sum(other.endpoint is connection.endpoint for other in sound)
            others = connection.worker.load if connection.worker else 0
            return connection.used_at > 0, others, siblings, -connection.used_at

        max(sound, key=surplus).is_retired = True

    def _resolve(self, lookup: _Lookup) -> None:
        try:
            addresses, failure = lookup.target.resolve(), ""
        except (OSError, UnicodeError) as error:
            # The last answer stands: a name server's outage must not take working servers away.
            addresses, failure = lookup.addresses, getattr(error, "strerror", None) or str(error)
        with self._changed:
            lookup.addresses, lookup.failure = addresses, failure
            lookup.due_at = time.monotonic() + (_RESOLVE_SECONDS if addresses else 0.25)
            listed = {address: name for each in self._lookups for address, name in each.addresses.items()}
            self.endpoints = {a: self.endpoints.get(a) or Endpoint(a, name) for a, name in listed.items()}
            for connection in self._connections:
                connection.is_retired |= (
                    self.endpoints.get(connection.endpoint.address) is not connection.endpoint
                )
            self._changed.notify_all()

    def _describe(self, connection: Connection) -> None:
        answer: pb.Description | CallFailed
        try:
            answer = connection.channel.describe(self._request, _HANDSHAKE_SECONDS)
        except CallFailed as failure:
            answer = failure
        with self._changed:
            now, connection.is_asking = time.monotonic(), False
            if self._is_closed:
                return
            if isinstance(answer, pb.Description):
                self._answered(connection, answer, now)
            elif connection.worker is None or now - (connection.asked_at or now) < _HANDSHAKE_SECONDS:
                self.failed(connection, answer, now)
            elif not connection.in_flight:
                # With work in flight it may only be busy. If it is dead, keepalive will tell.
                self.failed(connection, answer, now)
            self._changed.notify_all()

    def _answered(self, connection: Connection, answer: pb.Description, now: float) -> None:
        endpoint = connection.endpoint
        if answer.HasField("starting"):
            progress = answer.starting
            parts = f", {progress.done:,} of {progress.total:,} parts" if progress.total else ""
            endpoint.starting, endpoint.retry_at = f"{progress.task}{parts}", now + 0.2
            endpoint.failures = endpoint.refusals = 0
            connection.is_retired = endpoint.is_awaited = True
            return
        if self.description is None:
            self.description, self._first_answer = answer, (now, endpoint)
        if answer.signature != self.description.signature:
            differences = identity_differences(self.description.identity_json, answer.identity_json)
            if not self._is_settled and self._first_answer:
                self._disagreement = (
                    f"{endpoint.label} and {self._first_answer[1].label} would give different batches: "
                    f"{differences}. Give all servers the same config and data"
                )
            connection.worker = None
            message = f"it would give other batches than this run has had: {differences}"
            self.failed(connection, CallFailed(message, CallFailed.FOREIGN), now)
            return
        endpoint.workers, endpoint.crashes, endpoint.starting = answer.worker.count, answer.crashes, ""
        endpoint.failures, endpoint.refusals, endpoint.is_awaited = 0, 0, False
        is_new, connection.worker, connection.asked_at = connection.worker is None, answer.worker, None
        for twin in self._connections if is_new else ():
            same = twin.worker and (twin.worker.server, twin.worker.index) == (
                answer.worker.server,
                answer.worker.index,
            )
            if same and twin is not connection and not twin.is_retired:
                (twin if twin.is_silent(now) else connection).is_retired = True
                # Two addresses of one server never yield more workers, so they are not dialled in a loop.
                endpoint.retry_at = now + (0.02 if twin.endpoint is endpoint else _RESOLVE_SECONDS)
