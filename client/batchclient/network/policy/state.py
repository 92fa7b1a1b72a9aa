"""One record for each server: whether it can be reached, whether it is trusted, and how fast it is.

All of it comes from what this client has lately seen, and all of it fades. A server that has had no work
looks faster and faster until it gets some, and a suspect one is tried again after a rest. So no judgement
can keep a server from proving it wrong.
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
# The least time that a worker gets to answer a probe.
_MIN_SILENCE_SECONDS = 0.25
# The least weight of a new measurement. It has more when the old ones are stale.
_SMOOTHING = 0.2
# A worker that has refused a request is offered one more at a time after eight batches.
_CAPACITY_PER_BATCH = 0.125


def backoff(failures: int, rng: random.Random, at_most: float = MAX_BACKOFF_SECONDS) -> float:
    """Seconds to wait. They are drawn, so that ranks which failed together do not return together."""
    return min(at_most, 0.02 * 2 ** min(failures, 20)) * rng.uniform(0.5, 1)


def _decay(age: float, seconds_of_work: float) -> float:
    """What is left of a measurement, from 1 to 0. One of slow work lasts longer: it costs more to repeat."""
    half_life = 1 + 2 * seconds_of_work
    return math.pow(0.5, age / half_life)


@dataclass
class Speed:
    """Seconds for one batch, by what a request has to share."""

    compute: float
    """A worker computes one batch at a time."""
    read: float = 0.0
    """Reads overlap."""
    link: float = 0.0
    """The network's time, divided among the requests that this server had at once."""

    @property
    def total(self) -> float:
        return self.compute + self.read + self.link

    def blend(self, new: "Speed", weight: float) -> None:
        self.compute += weight * (new.compute - self.compute)
        self.read += weight * (new.read - self.read)
        self.link += weight * (new.link - self.link)


@dataclass(eq=False)
class Server:
    """One address, behind which a server's workers share a port."""

    address: str
    name: str
    connections: list["Connection"] = field(default_factory=list)

    # Whether it can be reached.
    instance: str = ""
    """Changes when the server restarts. Empty until it has answered."""
    workers: int = 0
    starting: pb.Progress | None = None
    startup_steps: deque[bytes] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_STEPS))
    """The progress that it has reported since it last served."""
    duplicates: int = 0
    """Handshakes in a row that reached a worker which we had already."""
    failed_handshakes: int = 0
    refused_handshakes: int = 0
    """Both count a run without a success."""
    away_since: float = 0.0
    dial_at: float = 0.0
    dialled_at: float = -math.inf

    # Whether it is trusted. One with a strike is suspect, until it delivers a batch.
    strikes: int = 0
    struck_at: float = -math.inf
    cooldown_ends: float = 0.0

    # How fast it is.
    speed: Speed | None = None
    measured_at: float = -math.inf
    used_at: float = -math.inf
    in_flight: int = 0
    transit: float = math.inf
    """The network's time for a batch that has the link to itself."""
    longest_gap: float = 0.0
    """The longest recent wait for a sign of life that did come. It is long on a thin link."""

    # For people.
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
        """How long it may keep us waiting for a sign of life."""
        return _MIN_SILENCE_SECONDS + 3 * self.longest_gap

    @property
    def is_unhealthy(self) -> bool:
        return self.strikes > 0 or self.failed_handshakes > 0

    @property
    def refuses_handshakes(self) -> bool:
        # One refusal alone may be the answer to a damaged request.
        return self.refused_handshakes >= 2

    def may_serve(self, now: float, grace: float) -> bool:
        """Whether it is worth waiting for. One that has answered before gets `grace` to come back."""
        if self.refuses_handshakes:
            return False
        if self.refused_handshakes or not self.failed_handshakes:
            return True
        return bool(self.instance) and now < self.away_since + grace

    def record_handshake(self, description: pb.Description) -> None:
        if description.worker.server != self.instance:
            # What was held against the old process says nothing of the new one.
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
        """It has failed a request. Those that were already under way at the last strike share that one."""
        if sent_at >= self.struck_at or not self.strikes:
            self.strikes += 1
            self.struck_at = now
            self.cooldown_ends = now + backoff(2 * self.strikes, rng, _MAX_COOLDOWN_SECONDS)

    def on_delivered(self, now: float, measured: Speed, network_seconds: float, on_all_servers: int) -> None:
        """`sharers` is how many requests, to any server, may have shared the network with this one."""
        self.batches += 1
        self.strikes = 0
        self.longest_gap *= 0.8
        # Alone, the batch would have crossed in no more than it took, and in no less than its share of that.
        self.transit = max(network_seconds / on_all_servers, min(self.transit, network_seconds))
        if self.speed is None:
            self.speed = replace(measured)
        else:
            staleness = 1 - _decay(now - self.measured_at, self.speed.total)
            self.speed.blend(measured, max(_SMOOTHING, staleness))
        self.measured_at = now

    def decay(self, now: float) -> float:
        """How much of its measured slowness still counts, from 1 to 0. While it has work, all does."""
        if self.in_flight:
            return 1.0
        if self.speed is None:
            return 0.0
        return _decay(now - self.used_at, self.speed.total)


@dataclass(eq=False)
class Connection:
    """A connection reaches one worker."""

    server: Server
    worker: int | None = None
    """The worker's index, once the handshake has ended."""
    attempts: list["Attempt"] = field(default_factory=list)
    """Oldest first."""
    is_retired: bool = False
    """It gets no more work, and is hung up when it has none."""
    used_at: float = -math.inf

    heard_at: float = 0.0
    """When anything last came over it."""
    probed_at: float | None = None
    """When a Describe call was first sent that has had no answer."""
    is_probing: bool = False

    load: int = 0
    """Other clients' requests at this worker."""
    load_at: float = 0.0
    capacity: float = math.inf
    """How many of our requests the worker will hold. Refusals cost both sides CPU, so they must stay rare."""
    times_full: int = 0
    full_until: float = 0.0

    def silence(self, now: float) -> float:
        """For how long it has owed an answer and sent nothing. An answer may queue behind data."""
        if self.probed_at is None:
            return 0.0
        return now - max(self.probed_at, self.heard_at)

    def is_silent(self, now: float) -> bool:
        return self.probed_at is not None and self.silence(now) > self.server.silence_limit

    def is_usable(self, now: float) -> bool:
        return self.worker is not None and not self.is_retired and not self.is_silent(now)

    def record_activity(self, now: float, gap: float = 0.0) -> None:
        self.heard_at = now
        # Patience grows step by step, so that one long freeze does not excuse the next.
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
        """How long a request takes here when we have no other. `typical` stands in for an unknown speed."""
        speed = self.server.speed or typical
        return speed.total + self.load * speed.compute

    def expected_seconds(self, now: float, typical: Speed, decay: float = 1.0) -> float:
        """How long one more request would take here."""
        speed = self.server.speed or typical
        seconds = decay * (speed.total + speed.link * self.server.in_flight)
        if self.load:
            backlog = self.load * speed.compute
            seconds += backlog * _decay(now - self.load_at, backlog)
        if self.attempts:
            seconds += len(self.attempts) * speed.compute
            # What is overdue is likely to take as long again.
            seconds += max(0.0, now - self.attempts[0].due_at)
        return seconds


@dataclass(eq=False)
class Request:
    address: pb.Address
    sequence: int
    """Servers build a client's lowest first."""
    attempts: list["Attempt"] = field(default_factory=list)
    """Those under way, oldest first."""
    failing_since: float = math.inf
    """When the earliest attempt that has failed was sent."""
    tries: dict[Server, int] = field(default_factory=dict)
    """How often each server has had it. The next attempt goes to one that has had it least."""
    refusals: dict[Server, "Refusals"] = field(default_factory=dict)
    """Of each server whose last word is that it never can."""
    last_refusal: str = ""
    broken: set[Connection] = field(default_factory=set)
    """Connections that broke while their worker had it."""
    retry_at: dict[Server, float] = field(default_factory=dict)
    """When each that has failed it may have it again."""
    awaits_capacity: bool = False
    """A full worker has turned it away. It is offered the next room before any later request is."""
    max_received_bytes: int = 0
    """The furthest that any attempt has come."""

    batch: Any = None
    latency: float = 0.0
    memory_bytes: int = 0
    error: BaseException | None = None
    failed_at: float = 0.0

    @property
    def is_open(self) -> bool:
        return self.batch is None and self.error is None

    def confirmed_refusers(self) -> set[Server]:
        """The servers that refused it both before and after one and the same moment.

        One refusal alone may answer a damaged request. And servers may lose their data in turn, so that each
        has refused although at every moment one could have served.
        """
        moment = max((each.first_heard_at for each in self.refusals.values()), default=0.0)
        return {server for server, each in self.refusals.items() if each.last_sent_at >= moment}


@dataclass
class Refusals:
    """One server's refusals of one request, with no other answer between them."""

    first_heard_at: float
    last_sent_at: float


@dataclass(eq=False)
class Attempt:
    request: Request
    connection: Connection
    sent_at: float
    due_at: float
    """When it was expected."""
    on_this_server: int
    """The requests that its server had from us then, itself included."""
    on_all_servers: int
    """The same for all servers together."""
    loan: Loan | None
    """What it took from the budget."""
    received_bytes: int = 0
    is_over: bool = False
