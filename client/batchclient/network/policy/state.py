"""The records that the policy keeps about servers, connections, requests and attempts.

A `Server` has connections, and a `Connection` carries attempts. Each `Attempt` also belongs to one `Request`.
An attempt is in its connection's list and in its request's list exactly while it is in flight.

Every estimate comes from this client's own recent calls, and decays with time. An idle server looks faster
and faster until it gets work again, and a suspect server gets a trial after its cooldown. So a bad estimate
can never prevent the measurement that would correct it.

Names that end in `_at`, `_since`, `_until` or `_ends` are times on the driver's clock, in seconds.
"""

import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from batchclient.network.policy.budget import Loan
from batchproto import batch_pb2 as pb

MAX_BACKOFF_SECONDS = 2.0
_MAX_COOLDOWN_SECONDS = 30.0
_REMEMBERED_STEPS = 256
# A worker always gets at least this long to answer a probe.
_MIN_SILENCE_SECONDS = 0.25
# The minimum weight of a new measurement. The weight is higher if the previous measurement is old.
_SMOOTHING = 0.2
# After a worker has been full, its assumed capacity grows by one request for every eight batches.
_CAPACITY_PER_BATCH = 0.125


def backoff(failures: int, rng: random.Random, at_most: float = MAX_BACKOFF_SECONDS) -> float:
    """Return an exponential delay in seconds. Its jitter spreads out ranks that failed at the same time."""
    return min(at_most, 0.02 * 2 ** min(failures, 20)) * rng.uniform(0.5, 1)


def _decay(age: float, seconds_of_work: float) -> float:
    """Return the weight, from 1 down to 0, of a measurement that is `age` seconds old.

    A measurement of slow work decays more slowly, because it costs more to repeat.
    """
    half_life = 1 + 2 * seconds_of_work
    return math.pow(0.5, age / half_life)


@dataclass
class Speed:
    """The seconds that one batch takes, split by resource, because each resource is shared differently."""

    compute: float
    """Time on the CPU. A worker computes one batch at a time, so its requests queue for this."""
    read: float = 0.0
    """Time reading storage. A worker's reads overlap, so its requests do not queue for this."""
    link: float = 0.0
    """Time on the network, divided by the number of requests that shared it."""

    @property
    def total(self) -> float:
        return self.compute + self.read + self.link

    def blend(self, new: "Speed", weight: float) -> None:
        """Update this exponential moving average with a new measurement."""
        self.compute += weight * (new.compute - self.compute)
        self.read += weight * (new.read - self.read)
        self.link += weight * (new.link - self.link)


@dataclass(eq=False)
class Server:
    """What the client knows about one address, behind which several workers share a port."""

    address: str
    name: str
    """The host name that resolved to the address. The server's certificate must have it."""
    connections: list["Connection"] = field(default_factory=list)

    # Reachability
    instance: str = ""
    """A random id that changes when the server restarts. It is empty until the first handshake."""
    workers: int = 0
    starting: pb.Progress | None = None
    """The server's latest progress report, while it is starting and cannot serve yet."""
    startup_steps: deque[bytes] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_STEPS))
    """The serialised progress reports since the server was last ready."""
    duplicates: int = 0
    """The number of consecutive handshakes that reached a worker which was already connected."""
    failed_handshakes: int = 0
    """The number of consecutive handshakes that failed, for any reason."""
    refused_handshakes: int = 0
    """The number of consecutive handshakes in which the server refused us, or had other data."""
    away_since: float = 0.0
    dial_at: float = 0.0
    """The earliest time for the next new connection."""
    dialled_at: float = -math.inf

    # Trust. A server with strikes is suspect. They are cleared when it delivers a batch or restarts.
    strikes: int = 0
    struck_at: float = -math.inf
    cooldown_ends: float = 0.0

    # Speed
    speed: Speed | None = None
    measured_at: float = -math.inf
    used_at: float = -math.inf
    in_flight: int = 0
    transit: float = math.inf
    """The estimated seconds that a batch takes to cross the network if no other batch shares it."""
    longest_gap: float = 0.0
    """The longest recent wait for bytes that did arrive in the end. It is long on a slow network."""

    # Only for messages and statistics
    batches: int = 0
    last_failure: str = ""
    crashes: Sequence[str] = ()

    @property
    def label(self) -> str:
        if self.name in self.address:
            return self.address
        return f"{self.name} ({self.address})"

    @property
    def silence_limit(self) -> float:
        """How long a probed connection may send nothing before it counts as silent."""
        return _MIN_SILENCE_SECONDS + 3 * self.longest_gap

    @property
    def is_unhealthy(self) -> bool:
        return self.strikes > 0 or self.failed_handshakes > 0

    @property
    def refuses_handshakes(self) -> bool:
        # A single refusal is not enough, because the request may have been damaged in transit.
        return self.refused_handshakes >= 2

    def may_serve(self, now: float, grace: float) -> bool:
        """Return whether the server is worth waiting for.

        An unreachable server that has answered before gets `grace` seconds to come back.
        """
        if self.refuses_handshakes:
            return False
        if self.refused_handshakes or not self.failed_handshakes:
            return True
        return bool(self.instance) and now < self.away_since + grace

    def record_handshake(self, description: pb.Description) -> None:
        if description.worker.server != self.instance:
            # The server has restarted, so what we learned about the old process no longer applies.
            self.strikes = 0
            self.speed = None
            self.transit = math.inf
            self.longest_gap = 0.0
        self.instance = description.worker.server
        self.workers = description.worker.count
        self.crashes = list(description.crashes)
        self.starting = None
        self.startup_steps.clear()
        self.failed_handshakes = 0
        self.refused_handshakes = 0

    def strike(self, now: float, sent_at: float, rng: random.Random) -> None:
        """Record a failed attempt that was sent at `sent_at`, and start a cooldown.

        Attempts that were already in flight at the previous strike do not count again, so that one outage
        gives one strike.
        """
        if sent_at >= self.struck_at or not self.strikes:
            self.strikes += 1
            self.struck_at = now
            self.cooldown_ends = now + backoff(2 * self.strikes, rng, _MAX_COOLDOWN_SECONDS)

    def on_delivered(self, now: float, measured: Speed, network_seconds: float, on_all_servers: int) -> None:
        """Update the estimates. `on_all_servers` is how many attempts may have shared the network."""
        self.batches += 1
        self.strikes = 0
        self.longest_gap *= 0.8
        # Alone, the batch would have taken at most `network_seconds`, and at least its share of that time.
        self.transit = max(network_seconds / on_all_servers, min(self.transit, network_seconds))
        if self.speed is None:
            self.speed = replace(measured)
        else:
            staleness = 1 - _decay(now - self.measured_at, self.speed.total)
            self.speed.blend(measured, max(_SMOOTHING, staleness))
        self.measured_at = now

    def decay(self, now: float) -> float:
        """Return the factor, from 1 down to 0, by which routing scales this server's measured time.

        It is 1 while the server has work, and falls while it is idle. It is 0 for an idle server that has
        never been measured, so that such a server is tried early.
        """
        if self.in_flight:
            return 1.0
        if self.speed is None:
            return 0.0
        return _decay(now - self.used_at, self.speed.total)


@dataclass(eq=False)
class Connection:
    """What the client knows about one gRPC channel, which reaches one worker of a server."""

    server: Server
    worker: int | None = None
    """The worker's index in its server. It is None until the handshake has succeeded."""
    attempts: list["Attempt"] = field(default_factory=list)
    """The attempts in flight on this connection, oldest first."""
    is_retired: bool = False
    """A retired connection gets no new work, and is closed when its attempts have ended."""
    used_at: float = -math.inf

    heard_at: float = 0.0
    """When the connection last received anything."""
    probed_at: float | None = None
    """When the oldest unanswered handshake or probe was sent, if there is one."""
    is_probing: bool = False
    """Whether a Describe call is in flight."""

    load: int = 0
    """The number of other clients' requests that the worker last reported."""
    load_at: float = 0.0
    is_warm: bool = False
    """Whether it has delivered a batch."""
    capacity: float = math.inf
    """How many of our requests the worker is assumed to accept. Rejections cost CPU on both sides."""
    times_full: int = 0
    """The number of times that the worker has been full since it last delivered a batch."""
    full_until: float = 0.0

    def silence(self, now: float) -> float:
        """Return how long a probe has been unanswered with nothing else arriving either.

        Other bytes reset the time, because the probe's answer may be queued behind them.
        """
        if self.probed_at is None:
            return 0.0
        return now - max(self.probed_at, self.heard_at)

    def is_silent(self, now: float) -> bool:
        return self.probed_at is not None and self.silence(now) > self.server.silence_limit

    def is_usable(self, now: float) -> bool:
        """Return whether the connection may get new work."""
        return self.worker is not None and not self.is_retired and not self.is_silent(now)

    def record_activity(self, now: float, gap: float = 0.0) -> None:
        """Record that bytes have arrived, after a wait of `gap` seconds."""
        self.heard_at = now
        # The gap is capped, so the silence limit grows in steps and one long freeze cannot excuse the next.
        server = self.server
        server.longest_gap = max(server.longest_gap, min(gap, server.silence_limit))

    def record_load(self, now: float, worker: pb.Worker) -> None:
        self.load = worker.load
        self.load_at = now

    def record_full(self, now: float, rng: random.Random) -> None:
        self.times_full += 1
        self.full_until = now + backoff(self.times_full + 1, rng)
        self.capacity = max(1, min(self.capacity - 1, len(self.attempts)))

    def record_not_full(self) -> None:
        self.times_full = 0
        self.full_until = 0.0
        self.capacity += _CAPACITY_PER_BATCH

    def usual_seconds(self, typical: Speed) -> float:
        """Estimate a request's time if we had no others here. `typical` replaces an unknown speed."""
        speed = self.server.speed or typical
        return speed.total + self.load * speed.compute

    def expected_seconds(self, now: float, typical: Speed, decay: float = 1.0) -> float:
        """Estimate the time of one more request, including the wait behind ours and other clients'."""
        speed = self.server.speed or typical
        seconds = decay * (speed.total + speed.link * self.server.in_flight)
        if self.load:
            backlog = self.load * speed.compute
            seconds += backlog * _decay(now - self.load_at, backlog)
        if self.attempts:
            seconds += len(self.attempts) * speed.compute
            # An overdue attempt is assumed to need as much longer as it is already late.
            seconds += max(0.0, now - self.attempts[0].due_at)
        return seconds


@dataclass(eq=False)
class Request:
    """One batch in the window, with the history of its attempts."""

    address: pb.Address
    sequence: int
    """The request's number in the trainer's order. A worker builds a client's lowest number first."""
    attempts: list["Attempt"] = field(default_factory=list)
    """The attempts in flight, oldest first."""
    failing_since: float = math.inf
    """When the earliest failed attempt was sent."""
    tries: dict[Server, int] = field(default_factory=dict)
    """The number of attempts at each server. A further attempt prefers the server with the fewest."""
    refusals: dict[Server, "Refusals"] = field(default_factory=dict)
    """The refusals of each server whose latest answer was `Cause.REFUSED`."""
    last_refusal: str = ""
    broken: set[Connection] = field(default_factory=set)
    """The connections that broke after their worker had received this request."""
    retry_at: dict[Server, float] = field(default_factory=dict)
    """For each server that has failed this request, the earliest time to try it again."""
    awaits_capacity: bool = False
    """Whether a full worker has rejected the request. If so, it need not wait for the next tick."""
    max_received_bytes: int = 0
    """The most bytes that any one attempt has received."""

    batch: Any = None
    """The delivered batch. It is None until then, and again once the request has left the window."""
    latency: float = 0.0
    memory_bytes: int = 0
    error: BaseException | None = None
    failed_at: float = 0.0

    @property
    def is_open(self) -> bool:
        """Whether the request has neither a batch nor a final error."""
        return self.batch is None and self.error is None

    def confirmed_refusers(self) -> set[Server]:
        """Return the servers that have refused again since the most recent first refusal by any server.

        One refusal from each server would not prove that the batch cannot be served. The request may have
        been damaged in transit. Or the servers may have lost their storage in turn, so that at every moment
        one of them could have served. The returned servers were all refusing both before and after the same
        moment.
        """
        moment = max((each.first_heard_at for each in self.refusals.values()), default=0.0)
        return {server for server, each in self.refusals.items() if each.last_sent_at >= moment}


@dataclass
class Refusals:
    """An unbroken series of refusals of one request by one server."""

    first_heard_at: float
    last_sent_at: float


@dataclass(eq=False)
class Attempt:
    """One GetBatch call for a request."""

    request: Request
    connection: Connection
    sent_at: float
    due_at: float
    """When the batch was expected to arrive."""
    on_this_server: int
    """The number of our attempts in flight at its server when it was sent, including itself."""
    on_all_servers: int
    """The same count over all servers."""
    loan: Loan | None
    """The token that the attempt borrowed from the budget, if it needed one."""
    received_bytes: int = 0
    is_over: bool = False
