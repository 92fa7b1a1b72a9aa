"""The servers that the client knows, and the connections that it keeps to their workers.

The number of connections follows `pacing.concurrency`, not the size of the fleet, so a rank keeps only a few
even if there are hundreds of servers. A connection goes through these states:

    handshake   It was just dialled, and gets no work yet.
    usable      Its handshake showed the description in force.
    silent      A probe is unanswered. It gets no work and is not counted, so another is dialled in its
                place. It is usable again as soon as anything arrives.
    retired     It failed, reached a worker that was already connected, or is no longer needed. It is closed
                when its attempts have ended.

Events only mark what must change. `maintain` then resolves names, closes connections and dials new ones.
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
# How soon to ask again if the answer should change, as for a name with no address or a starting server.
_POLL_SECONDS = 0.25
_EXPLORE_SECONDS = 1.0
_MIN_CONNECTIONS = 3
# The limit on concurrent handshakes, and on connections to unhealthy servers. It is also roughly how many
# servers are compared at startup.
_SERVERS_AT_ONCE = 8


@dataclass(eq=False)
class Lookup:
    """The state of resolving one target."""

    addresses: dict[str, str] = field(default_factory=dict)
    """Maps each address to the name that its certificate must have."""
    failure: str = ""
    due_at: float = 0.0
    """When to resolve the target next. It is infinite while a lookup is running."""


class Fleet:
    def __init__(
        self, targets: Sequence[Target], agreement: Agreement, actions: list[Action], rng: random.Random
    ) -> None:
        self.lookups = {target: Lookup() for target in targets}
        self.servers: dict[str, Server] = {}
        self.connections: list[Connection] = []
        self.startup_progress_at = -math.inf
        """When a server that is starting last reported new progress."""
        self._agreement = agreement
        self._actions = actions
        self._rng = rng
        # Servers to dial even if there are enough connections. A dict is used as a set with a reproducible
        # order.
        self._to_dial: dict[Server, None] = {}
        self._limit = _MIN_CONNECTIONS
        self._explored_at = 0.0

    @property
    def is_resolved(self) -> bool:
        """Whether every target has been looked up at least once."""
        return all(lookup.addresses or lookup.failure for lookup in self.lookups.values())

    def usable(self, now: float) -> Iterator[Connection]:
        return (connection for connection in self.connections if connection.is_usable(now))

    def on_resolved(self, now: float, target: Target, answer: dict[str, str] | CallFailure) -> None:
        lookup = self.lookups[target]
        if isinstance(answer, CallFailure):
            # Keep the previous addresses, so that an outage of DNS does not remove working servers.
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
            # A probe that timed out may only have been queued behind a batch, so a busy connection is kept.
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
        """Retire a connection that has failed, and arrange to dial its server again."""
        server = connection.server
        connection.is_retired = True
        server.starting = None
        server.last_failure = failure.message
        self.request_dial(server)
        if connection.worker is None:
            self._handshake_failed(now, server, failure)

    def request_dial(self, server: Server) -> None:
        """Have `maintain` dial this server, even if there are enough connections."""
        if self.servers.get(server.address) is server:
            self._to_dial[server] = None

    def request_dial_of_one(self, servers: Sequence[Server]) -> None:
        """Request a connection to one of these servers, unless one is already being dialled."""
        unconnected = [server for server in servers if not server.connections]
        if not any(server in self._to_dial and not server.failed_handshakes for server in servers):
            for server in sorted(unconnected, key=_dialling_order)[:1]:
                self.request_dial(server)

    def forget_refusals(self) -> None:
        """Reset the failed handshakes after reporting them, so that a retry asks every server again."""
        for server in self.servers.values():
            server.refused_handshakes = 0
            server.failed_handshakes = 0
            server.dial_at = 0.0

    def probe(self, now: float, connection: Connection) -> None:
        """Send a Describe call, unless one is in flight. On a new connection, this is the handshake."""
        if not connection.is_probing:
            connection.is_probing = True
            if connection.probed_at is None:
                connection.probed_at = now
            self._actions.append(Describe(connection, self._agreement.request, HANDSHAKE_SECONDS))

    def maintain(self, now: float, pacing: Pacing, is_starved: bool) -> None:
        """Resolve the targets that are due, close retired connections, and dial new ones."""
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
        # While the trainer is starved, occasionally dial one extra connection, which may find a better
        # worker.
        explores = is_starved and now > self._explored_at + max(_EXPLORE_SECONDS, pacing.late_after)
        if explores:
            self._explored_at = now
        self._dial(now, spare=int(explores))

    def _update_servers(self) -> None:
        """Add and remove servers to match the resolved addresses."""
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
            # Each client dials a random share of the new servers, so that the clients together reach them
            # all.
            if self._rng.random() * len(listed) < max(self._limit, _SERVERS_AT_ONCE):
                self.request_dial(server)

    def _seek_agreement(self, now: float) -> None:
        """At startup, try to put a description in force, and reject the servers that do not match it."""
        if self._agreement.dispute():
            # Keep asking, because a server may be restarted and then agree.
            for connection in self.usable(now):
                if now > connection.heard_at + _POLL_SECONDS:
                    self.probe(now, connection)
            return
        all_answered = self.is_resolved and all(s.failed_handshakes or s.starting for s in self._to_dial)
        for server, answer in self._agreement.try_to_settle(now, all_answered).items():
            if objection := self._agreement.objection(answer):
                self._reject(now, server, objection)

    def _on_starting(self, now: float, connection: Connection, progress: pb.Progress) -> None:
        """Handle a server that is not ready yet: note its progress, and dial it again shortly."""
        server = connection.server
        connection.is_retired = True
        # A server in a crash loop repeats the same reports, which must not count as progress.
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
            # The other connections were accepted under the old signature, so they need new handshakes.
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
        # A handshake's time includes connecting, so only a probe measures how long answers take.
        connection.record_activity(now, gap=0.0 if is_new else connection.silence(now))
        connection.probed_at = None
        connection.worker = answer.worker.index
        connection.record_load(now, answer.worker)
        server.record_handshake(answer)
        self._to_dial.pop(server, None)
        if is_new:
            self._retire_duplicate(now, connection)

    def _retire_duplicate(self, now: float, new: Connection) -> None:
        """If the new connection reached a worker that is already connected, retire one of the two.

        The server's operating system assigns connections to workers at random, so the client can only try
        again.
        """
        server = new.server
        for old in self.connections:
            if old is new or old.is_retired:
                continue
            if old.worker == new.worker and old.server.instance == server.instance:
                surplus = old if old.is_silent(now) else new
                surplus.is_retired = True
                # Finding the last of many workers takes many tries, so the backoff grows slowly. It must
                # still grow, because a worker may be unreachable.
                server.duplicates += 1
                server.dial_at = now + backoff(server.duplicates // max(1, server.workers), self._rng)
                if old.server is not server:
                    # The same server has two addresses, and dialling the second one again would find no new
                    # workers.
                    server.dial_at = now + _RESOLVE_SECONDS
                return
        server.duplicates = 0

    def _retire_surplus(self, now: float, typical: Speed) -> None:
        """Retire the least useful trusted and suspect connection, where there are too many of each."""
        if len(self.connections) <= min(self._limit, _SERVERS_AT_ONCE):
            return
        usable = list(self.usable(now))
        trusted = [c for c in usable if not c.server.strikes]
        suspect = [c for c in usable if c.server.strikes]

        def retirement_rank(connection: Connection) -> tuple[bool, float, int]:
            # The highest rank is retired. An unused connection ranks low, because it has not been measured
            # yet.
            seconds = connection.usual_seconds(typical)
            return connection.used_at > -math.inf, seconds, len(connection.server.connections)

        if len(trusted) > self._limit:
            max(trusted, key=retirement_rank).is_retired = True
        if len(suspect) > _SERVERS_AT_ONCE:
            worst = max(suspect, key=lambda c: (c.used_at > -math.inf, c.server.cooldown_ends))
            worst.is_retired = True
            worst.server.dial_at = max(worst.server.cooldown_ends, now + _EXPLORE_SECONDS)

    def _dial(self, now: float, spare: int) -> None:
        """Open connections until there are `spare` more than the limit, and to all requested servers."""
        live = [c for c in self.connections if not c.is_retired and not c.is_silent(now)]
        handshakes = sum(connection.worker is None for connection in live)
        unhealthy = sum(connection.server.is_unhealthy for connection in live)
        # The keys are values of `is_unhealthy`. Unhealthy servers have their own quota, so that they cannot
        # crowd out healthy ones.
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
        """Return whether another connection could reach a new worker. If none is left, stop dialling."""
        live = [c for c in server.connections if not c.is_retired]
        if any(connection.worker is None for connection in live):
            return False
        usable = sum(not connection.is_silent(now) for connection in live)
        wanted = 1 if server.is_unhealthy else max(1, server.workers)
        if usable >= wanted:
            self._to_dial.pop(server, None)
        return usable < wanted


def _dialling_order(server: Server) -> tuple[bool, int, float]:
    """Sort healthy servers first, then by fewest connections, then by least recently dialled."""
    return server.is_unhealthy, len(server.connections), server.dialled_at
