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
from typing import TYPE_CHECKING

from batchproto import batch_pb2 as pb

if TYPE_CHECKING:
    from batchclient.network.policy.requests import Attempt

MAX_BACKOFF_SECONDS = 2.0
_MAX_REST_SECONDS = 30.0
_REMEMBERED_STEPS = 256
# The least time that a worker gets to answer a probe.
_PATIENCE_SECONDS = 0.25
# The least weight of a new measurement. It has more when the old ones are stale.
_SMOOTHING = 0.2
# A worker that has refused a request is offered one more at a time after eight batches.
_ROOM_PER_BATCH = 0.125


def backoff(failures: int, rng: random.Random, at_most: float = MAX_BACKOFF_SECONDS) -> float:
    """Seconds to wait. They are drawn, so that ranks which failed together do not return together."""
    return min(at_most, 0.02 * 2 ** min(failures, 20)) * rng.uniform(0.5, 1)


def _fading(age: float, seconds_of_work: float) -> float:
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
    steps_of_start: deque[bytes] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_STEPS))
    """The progress that it has reported since it last served."""
    twins: int = 0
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
    rests_until: float = 0.0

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
    def patience(self) -> float:
        """How long it may keep us waiting for a sign of life."""
        return _PATIENCE_SECONDS + 3 * self.longest_gap

    @property
    def is_ailing(self) -> bool:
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

    def answered(self, description: pb.Description) -> None:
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
        self.steps_of_start.clear()
        self.failed_handshakes = 0
        self.refused_handshakes = 0

    def strike(self, now: float, sent_at: float, rng: random.Random) -> None:
        """It has failed a request. Those that were already under way at the last strike share that one."""
        if sent_at >= self.struck_at or not self.strikes:
            self.strikes += 1
            self.struck_at = now
            self.rests_until = now + backoff(2 * self.strikes, rng, _MAX_REST_SECONDS)

    def delivered(self, now: float, measured: Speed, network_seconds: float, sharers: int) -> None:
        """`sharers` is how many requests, to any server, may have shared the network with this one."""
        self.batches += 1
        self.strikes = 0
        self.longest_gap *= 0.8
        # Alone, the batch would have crossed in no more than it took, and in no less than its share of that.
        self.transit = max(network_seconds / sharers, min(self.transit, network_seconds))
        if self.speed is None:
            self.speed = replace(measured)
        else:
            staleness = 1 - _fading(now - self.measured_at, self.speed.total)
            self.speed.blend(measured, max(_SMOOTHING, staleness))
        self.measured_at = now

    def doubt(self, now: float) -> float:
        """How much of its measured slowness still counts, from 1 to 0. While it has work, all does."""
        if self.in_flight:
            return 1.0
        if self.speed is None:
            return 0.0
        return _fading(now - self.used_at, self.speed.total)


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
    asked_at: float | None = None
    """When a Describe call was first sent that has had no answer."""
    is_asking: bool = False

    load: int = 0
    """Other clients' requests at this worker."""
    load_at: float = 0.0
    room: float = math.inf
    """How many of our requests the worker will hold. Refusals cost both sides CPU, so they must stay rare."""
    times_full: int = 0
    full_until: float = 0.0

    def silence(self, now: float) -> float:
        """For how long it has owed an answer and sent nothing. An answer may queue behind data."""
        if self.asked_at is None:
            return 0.0
        return now - max(self.asked_at, self.heard_at)

    def is_silent(self, now: float) -> bool:
        return self.asked_at is not None and self.silence(now) > self.server.patience

    def is_sound(self, now: float) -> bool:
        return self.worker is not None and not self.is_retired and not self.is_silent(now)

    def heard(self, now: float, gap: float = 0.0) -> None:
        self.heard_at = now
        # Patience grows step by step, so that one long freeze does not excuse the next.
        server = self.server
        server.longest_gap = max(server.longest_gap, min(gap, server.patience))

    def reported(self, now: float, worker: pb.Worker) -> None:
        self.load = worker.load
        self.load_at = now

    def was_full(self, now: float, rng: random.Random) -> None:
        self.times_full += 1
        self.full_until = now + backoff(self.times_full + 1, rng)
        self.room = max(1, min(self.room - 1, len(self.attempts)))

    def had_room(self) -> None:
        self.times_full = 0
        self.full_until = 0.0
        self.room += _ROOM_PER_BATCH

    def usual_seconds(self, typical: Speed) -> float:
        """How long a request takes here when we have no other. `typical` stands in for an unknown speed."""
        speed = self.server.speed or typical
        return speed.total + self.load * speed.compute

    def expected_seconds(self, now: float, typical: Speed, doubt: float = 1.0) -> float:
        """How long one more request would take here."""
        speed = self.server.speed or typical
        seconds = doubt * (speed.total + speed.link * self.server.in_flight)
        if self.load:
            backlog = self.load * speed.compute
            seconds += backlog * _fading(now - self.load_at, backlog)
        if self.attempts:
            seconds += len(self.attempts) * speed.compute
            # What is overdue is likely to take as long again.
            seconds += max(0.0, now - self.attempts[0].due_at)
        return seconds
