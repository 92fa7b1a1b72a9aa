"""The servers that a client knows, and the connections that it keeps to their workers.

Connections follow the requests under way, not the size of the fleet. Only a connection whose handshake has
shown the run's signature gets work. A connection that owes work and sends nothing is probed; if it still
sends nothing it is silent, gets no more, and does not count, so that another is dialled in its place.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from batchclient.network.policy.agreement import Agreement
from batchclient.network.policy.messages import (
    Action,
    CallFailure,
    Cause,
    Describe,
    Disconnect,
    Resolve,
    Target,
    Warn,
)
from batchclient.network.policy.pacing import Pacing
from batchclient.network.policy.state import Connection, Server, Speed, backoff
from batchproto import batch_pb2 as pb

HANDSHAKE_SECONDS = 5.0
_RESOLVE_SECONDS = 2.0
# How soon to ask again where the answer is expected to change: an empty name, a server that is starting.
_POLL_SECONDS = 0.25
_EXPLORE_SECONDS = 1.0
_MIN_CONNECTIONS = 3
# How many servers are dialled at once, asked at the roll call, and kept connected although suspect.
_SERVERS_AT_ONCE = 8


@dataclass(eq=False)
class Lookup:
    addresses: dict[str, str] = field(default_factory=dict)
    """Each with the name that its certificate must have."""
    failure: str = ""
    due_at: float = 0.0
    """Infinite while it runs."""


class Fleet:
    def __init__(
        self, targets: Sequence[Target], agreement: Agreement, actions: list[Action], rng: random.Random
    ) -> None:
        self.lookups = {target: Lookup() for target in targets}
        self.servers: dict[str, Server] = {}
        self.connections: list[Connection] = []
        self.startup_progress_at = -math.inf
        """When a starting server last showed progress."""
        self._agreement = agreement
        self._actions = actions
        self._rng = rng
        # Servers to dial although there are enough connections. A dict, as its order is the same every run.
        self._to_dial: dict[Server, None] = {}
        self._limit = _MIN_CONNECTIONS
        self._explored_at = 0.0

    @property
    def is_resolved(self) -> bool:
        """Whether every name has been looked up once."""
        return all(lookup.addresses or lookup.failure for lookup in self.lookups.values())

    def usable(self, now: float) -> Iterator[Connection]:
        return (connection for connection in self.connections if connection.is_usable(now))

    def on_resolved(self, now: float, target: Target, answer: dict[str, str] | CallFailure) -> None:
        lookup = self.lookups[target]
        if isinstance(answer, CallFailure):
            # The last answer stands: a name server's outage must not take working servers away.
            lookup.failure = answer.message
        else:
            lookup.failure = ""
            if answer != lookup.addresses:
                lookup.addresses = answer
                self._update_servers()
        lookup.due_at = now + (_RESOLVE_SECONDS if lookup.addresses else _POLL_SECONDS)

    def on_described(self, now: float, connection: Connection, answer: pb.Description | CallFailure) -> None:
        connection.is_probing = False
        if connection.is_retired and not connection.attempts:
            return
        if isinstance(answer, CallFailure):
            # A probe that has run out of time may only have queued behind data.
            has_timed_out = now - (connection.probed_at or now) >= HANDSHAKE_SECONDS
            if not (has_timed_out and connection.attempts):
                self.disconnected(now, connection, answer)
        elif answer.HasField("starting"):
            self._on_starting(now, connection, answer.starting)
        elif self._agreement.description is None:
            self._agreement.add_answer(now, connection.server, answer)
            self._accept(now, connection, answer)
        else:
            self._check_description(now, connection, answer)

    def disconnected(self, now: float, connection: Connection, failure: CallFailure) -> None:
        server = connection.server
        connection.is_retired = True
        server.starting = None
        server.last_failure = failure.message
        if failure.hint and not server.instance:
            server.last_failure += f" ({failure.hint})"
        self.request_dial(server)
        if connection.worker is None:
            self._handshake_failed(now, server, failure)

    def request_dial(self, server: Server) -> None:
        if self.servers.get(server.address) is server:
            self._to_dial[server] = None

    def request_dial_of_one(self, servers: Sequence[Server]) -> None:
        """Connect to one more of these, unless a handshake with one is under way."""
        unconnected = [server for server in servers if not server.connections]
        if not any(server in self._to_dial and not server.failed_handshakes for server in servers):
            for server in sorted(unconnected, key=_dialling_order)[:1]:
                self.request_dial(server)

    def forget_refusals(self) -> None:
        """After the trainer has been told of them, its next try asks every server anew."""
        for server in self.servers.values():
            server.refused_handshakes = 0
            server.failed_handshakes = 0
            server.dial_at = 0.0

    def probe(self, now: float, connection: Connection) -> None:
        """Ask whether the worker is there."""
        if not connection.is_probing:
            connection.is_probing = True
            if connection.probed_at is None:
                connection.probed_at = now
            self._actions.append(Describe(connection, self._agreement.request, HANDSHAKE_SECONDS))

    def maintain(self, now: float, pacing: Pacing, is_starved: bool) -> None:
        for target, lookup in self.lookups.items():
            if now >= lookup.due_at:
                lookup.due_at = math.inf
                self._actions.append(Resolve(target))
        if self._agreement.description is None:
            self._seek_agreement(now)
        self._limit = max(pacing.concurrency, _MIN_CONNECTIONS)
        self._retire_surplus(now, pacing.typical)
        for connection in [c for c in self.connections if c.is_retired and not c.attempts]:
            self.connections.remove(connection)
            connection.server.connections.remove(connection)
            self._actions.append(Disconnect(connection))
        # While the trainer waits, one connection too many now and then may find a better worker.
        explores = is_starved and now > self._explored_at + max(_EXPLORE_SECONDS, pacing.late_after)
        if explores:
            self._explored_at = now
        self._dial(now, spare=int(explores))

    def _update_servers(self) -> None:
        listed = {}
        for lookup in self.lookups.values():
            listed.update(lookup.addresses)
        for server in [s for address, s in self.servers.items() if address not in listed]:
            del self.servers[server.address]
            self._to_dial.pop(server, None)
            self._agreement.forget(server)
            for connection in server.connections:
                connection.is_retired = True
        new = [Server(address, name) for address, name in listed.items() if address not in self.servers]
        self._rng.shuffle(new)
        for server in new:
            self.servers[server.address] = server
            # Each client tries a share of the new servers, so that all of them together reach every one.
            if self._rng.random() * len(listed) < max(self._limit, _SERVERS_AT_ONCE):
                self.request_dial(server)

    def _seek_agreement(self, now: float) -> None:
        if self._agreement.dispute():
            # One of them may be restarted, and then answer otherwise.
            for connection in self.usable(now):
                if now > connection.heard_at + _POLL_SECONDS:
                    self.probe(now, connection)
            return
        all_answered = self.is_resolved and all(s.failed_handshakes or s.starting for s in self._to_dial)
        for server, answer in self._agreement.try_to_settle(now, all_answered).items():
            if objection := self._agreement.objection(answer):
                self._reject(now, server, objection)

    def _on_starting(self, now: float, connection: Connection, progress: pb.Progress) -> None:
        server = connection.server
        connection.is_retired = True
        # A server that crashes and starts again goes through the same steps, which are no advance.
        step = progress.SerializeToString()
        if step not in server.startup_steps:
            server.startup_steps.append(step)
            self.startup_progress_at = now
        server.starting = progress
        server.failed_handshakes = 0
        server.refused_handshakes = 0
        server.dial_at = now + _POLL_SECONDS * max(1, len(self.servers) / _SERVERS_AT_ONCE)
        self._agreement.forget(server)
        self.request_dial(server)

    def _check_description(self, now: float, connection: Connection, answer: pb.Description) -> None:
        if self._agreement.adopt_longer_deny(answer):
            # The others have shown the old signature, so they must show the new one.
            for other in self.connections:
                if other is not connection:
                    other.is_retired = True
                    self.request_dial(other.server)
        if objection := self._agreement.objection(answer):
            self._reject(now, connection.server, objection)
        else:
            self._accept(now, connection, answer)

    def _reject(self, now: float, server: Server, objection: str) -> None:
        for connection in server.connections:
            connection.is_retired = True
        server.starting = None
        server.last_failure = objection
        self.request_dial(server)
        self._handshake_failed(now, server, CallFailure(Cause.REFUSED, objection))

    def _handshake_failed(self, now: float, server: Server, failure: CallFailure) -> None:
        self._agreement.forget(server)
        if not server.failed_handshakes:
            server.away_since = now
        server.failed_handshakes += 1
        server.dial_at = now + backoff(server.failed_handshakes, self._rng)
        if failure.cause is not Cause.REFUSED:
            server.refused_handshakes = 0
            return
        was_refusing = server.refuses_handshakes
        server.refused_handshakes += 1
        if server.refuses_handshakes and not was_refusing and self._agreement.description is not None:
            self._actions.append(Warn(f"{server.label} gets no work: {failure.message}"))

    def _accept(self, now: float, connection: Connection, answer: pb.Description) -> None:
        server = connection.server
        is_new = connection.worker is None
        # A handshake's time includes connecting, so only a probe's says how long answers take.
        connection.record_activity(now, gap=0.0 if is_new else connection.silence(now))
        connection.probed_at = None
        connection.worker = answer.worker.index
        connection.record_load(now, answer.worker)
        server.record_handshake(answer)
        self._to_dial.pop(server, None)
        if is_new:
            self._retire_duplicate(now, connection)

    def _retire_duplicate(self, now: float, new: Connection) -> None:
        """The kernel deals connections out to workers at random, so two may reach the same one."""
        server = new.server
        for old in self.connections:
            if old is new or old.is_retired:
                continue
            if old.worker == new.worker and old.server.instance == server.instance:
                surplus = old if old.is_silent(now) else new
                surplus.is_retired = True
                # The last worker of many takes many tries. One that is out of reach must not take all.
                server.duplicates += 1
                server.dial_at = now + backoff(server.duplicates // max(1, server.workers), self._rng)
                if old.server is not server:
                    # Two addresses of one server never yield more workers.
                    server.dial_at = now + _RESOLVE_SECONDS
                return
        server.duplicates = 0

    def _retire_surplus(self, now: float, typical: Speed) -> None:
        if len(self.connections) <= min(self._limit, _SERVERS_AT_ONCE):
            return
        usable = list(self.usable(now))
        trusted = [c for c in usable if not c.server.strikes]
        suspect = [c for c in usable if c.server.strikes]

        def least_useful(connection: Connection) -> tuple[bool, float, int]:
            # One that has had no work yet has had no chance to show its worth.
            seconds = connection.usual_seconds(typical)
            return connection.used_at > -math.inf, seconds, len(connection.server.connections)

        if len(trusted) > self._limit:
            max(trusted, key=least_useful).is_retired = True
        if len(suspect) > _SERVERS_AT_ONCE:
            worst = max(suspect, key=lambda c: (c.used_at > -math.inf, c.server.cooldown_ends))
            worst.is_retired = True
            worst.server.dial_at = max(worst.server.cooldown_ends, now + _EXPLORE_SECONDS)

    def _dial(self, now: float, spare: int) -> None:
        live = [c for c in self.connections if not c.is_retired and not c.is_silent(now)]
        handshakes = sum(connection.worker is None for connection in live)
        unhealthy = sum(connection.server.is_unhealthy for connection in live)
        # Connections to ailing servers are counted apart, so that they never keep us from a healthy one.
        missing = {
            False: self._limit + spare - (len(live) - unhealthy),
            True: _SERVERS_AT_ONCE + spare - unhealthy,
        }
        if missing[False] > 0:
            wanted = [s for s in self.servers.values() if missing[s.is_unhealthy] > 0 or s in self._to_dial]
        else:
            wanted = list(self._to_dial)
        due = [server for server in wanted if now >= server.dial_at and self._can_add_connection(now, server)]
        for server in sorted(due, key=_dialling_order):
            if handshakes >= _SERVERS_AT_ONCE:
                return
            if missing[server.is_unhealthy] > 0 or server in self._to_dial:
                missing[server.is_unhealthy] -= 1
                handshakes += 1
                self._connect(now, server)

    def _connect(self, now: float, server: Server) -> None:
        connection = Connection(server)
        self.connections.append(connection)
        server.connections.append(connection)
        server.dialled_at = now
        self.probe(now, connection)

    def _can_add_connection(self, now: float, server: Server) -> bool:
        """Whether one more connection could reach a worker that we lack."""
        live = [c for c in server.connections if not c.is_retired]
        if any(connection.worker is None for connection in live):
            return False
        usable = sum(not connection.is_silent(now) for connection in live)
        wanted = 1 if server.is_unhealthy else max(1, server.workers)
        if usable >= wanted:
            self._to_dial.pop(server, None)
        return usable < wanted


def _dialling_order(server: Server) -> tuple[bool, int, float]:
    """Sound servers first, and among them those with the fewest connections."""
    return server.is_unhealthy, len(server.connections), server.dialled_at
