"""A fleet and its faults, drawn from a seed, and what must hold whatever is drawn."""

import math
from dataclasses import dataclass

from batchclient.errors import LoaderError

from .ranks import Barrier, Rank
from .servers import FAULTS, Data, Server
from .world import Link, World

SECONDS = 60
# No fault begins after this, and all end.
HEALED_AT = 40
# The roll call is over by then. Before it, a client cannot know which of two servers is the foreign one.
SETTLED_AT = 12


@dataclass
class Outcome:
    servers: int
    ranks: int
    faults: int
    batches: int
    requests: int
    violations: list


def fleet_size(seed, rng):
    """Most are small, since rare races need many histories and large ones cost thousands of times more."""
    if seed % 5000 == 4999:
        return 200, 1024
    if seed % 1000 == 999:
        return rng.randint(20, 200), rng.randint(32, 128)
    if seed % 100 == 99:
        return rng.randint(20, 200), rng.randint(1, 16)
    return rng.randint(1, 8), rng.randint(1, 4)


class History:
    def __init__(self, seed):
        self.world = World(seed)
        self.violations = []
        rng = self.world.rng
        servers, ranks = fleet_size(seed, rng)
        self.data = Data(batch_bytes=rng.choice([100_000, 2_000_000, 6_000_000]))
        if rng.random() < 0.1:
            self.data.bad_offset = rng.randrange(20)
        if rng.random() < 0.2:
            self.data.slow_batches = {step: 3 for step in range(500) if rng.random() < 0.05}
        self.servers = [self._draw_server() for _ in range(servers)]
        self.ranks = self._draw_ranks(ranks)
        self.good_since = dict.fromkeys(self.servers, 0.0)
        self.faults = 0
        self.outage_seconds = 0
        self._ended = set()
        self._draw_faults()

    def run(self):
        for second in range(1, SECONDS + 1):
            self.world.run_until(second)
            self.outage_seconds += not self.good_since
            for rank in self.ranks:
                self._check_progress(rank)
        self._check_waste()
        for rank in self.ranks:
            self._check_bounds(rank)
        batches = sum(rank.steps for rank in self.ranks)
        requests = sum(rank.sent for rank in self.ranks)
        return Outcome(len(self.servers), len(self.ranks), self.faults, batches, requests, self.violations)

    def _draw_server(self):
        rng = self.world.rng
        link = Link(delay=rng.choice([0.0002, 0.0002, 0.01, 0.08]))
        if rng.random() < 0.3:
            link.bytes_per_second = self.data.batch_bytes / rng.uniform(0.05, 0.5)
        return Server(
            self.world,
            self.data,
            workers=rng.choice([1, 1, 2, 4]),
            compute_seconds=rng.choice([0.5, 1, 1, 2]),
            read_seconds=rng.choice([0, 0, 0.3]),
            link=link,
            room=rng.choice([2, 64, 64]),
        )

    def _draw_ranks(self, count):
        rng = self.world.rng
        options = {
            "step_seconds": rng.choice([0, 0.5, 1, 2]),
            "prefetch": rng.choice([None, None, None, 1, 4]),
            "max_bytes": rng.choice([1 << 30, 1 << 30, 5 * self.data.batch_bytes]),
            "barrier": rng.choice([None, Barrier(self.world, count)]),
        }
        return [Rank(self.world, **options) for _ in range(count)]

    def _draw_faults(self):
        """Half of the histories spare one server. In the others, all may fail at once."""
        rng = self.world.rng
        kinds = rng.sample(FAULTS, rng.randint(1, len(FAULTS)))
        spared = rng.choice([0, 1])
        share = rng.choice([0.3, 1])
        for server in self.servers[spared:]:
            start = rng.uniform(0, 20) if rng.random() < share else math.inf
            while start < HEALED_AT:
                end = min(start + rng.choice([0.3, 3, 10, 40]) * rng.uniform(0.5, 1), HEALED_AT)
                kind = rng.choice(kinds)
                if kind != "foreign" or start > SETTLED_AT:
                    self.world.at(start, self._set_fault, server, kind)
                    self.world.at(end, self._set_fault, server, None)
                start = end + rng.uniform(0.1, 15)

    def _set_fault(self, server, fault):
        server.set_fault(fault)
        if fault:
            self.faults += 1
            del self.good_since[server]
        else:
            self.good_since[server] = self.world.now

    def _check_progress(self, rank):
        now = self.world.now
        good_for = now - min(self.good_since.values(), default=now)
        if rank.error and rank not in self._ended:
            self._ended.add(rank)
            is_real = rank.steps == self.data.bad_offset and isinstance(rank.error, LoaderError)
            if not is_real and good_for > self._time_to_notice():
                self._violation(f"an error although a server was good for {good_for:.0f} s: {rank.error}")
        if rank.steps == self.data.bad_offset:
            # Its error must wait for every server that could still contradict it.
            good_for = min(good_for, now - HEALED_AT) * 2
        if not rank.error and min(rank.waiting_for, good_for) > self._longest_stall():
            self._ended.add(rank)
            rank.error = "stalled"
            self._violation(f"a stall of {rank.waiting_for:.0f} s, with a good server for {good_for:.0f} s")

    def _time_to_notice(self):
        """A server's last word stands until it is asked again, and a client asks 20 a second."""
        return 4 + len(self.servers) / 5

    def _longest_stall(self):
        """Time to give up on the failing servers, to find a good one, and to get a turn there."""
        capacity = sum(server.batches_per_second for server in self.good_since)
        if not capacity:
            return math.inf
        return 25 + len(self.servers) / 5 + 4 * len(self.ranks) / capacity

    def _check_waste(self):
        """A request that a full worker turns away, or that leaves a queue unserved, costs little."""
        delivered = sum(rank.delivered for rank in self.ranks)
        wasted = sum(rank.wasted for rank in self.ranks)
        # A fault costs what was under way. While no server is good, nothing but trying finds the next.
        allowed = 0.1 * delivered + sum(
            4 + min(self.faults, 20) * rank.most_concurrency + 20 * self.outage_seconds for rank in self.ranks
        )
        if self.data.bad_offset is not None:
            allowed += len(self.servers) * len(self.ranks) * (6 + SECONDS * bool(self.faults))
        if wasted > allowed:
            self._violation(f"{wasted} requests wasted for {delivered} batches, of {allowed:.0f} allowed")

    def _check_bounds(self, rank):
        if rank.most_held_bytes > max(rank.policy.pacing.max_bytes, self.data.batch_bytes):
            self._violation(f"{rank.most_held_bytes:,} bytes held")
        failing = min(self.faults, len(self.servers))
        if rank.most_connections > 2 * rank.most_concurrency + 20 + 2 * failing:
            self._violation(f"{rank.most_connections} connections for {rank.most_concurrency} requests")
        if self.data.bad_offset is not None and rank.steps > self.data.bad_offset:
            self._violation("a batch that no server can build was passed over")

    def _violation(self, what):
        self.violations.append(f"at {self.world.now:.0f} s: {what}")
