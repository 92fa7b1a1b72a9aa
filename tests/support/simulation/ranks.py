"""A trainer, and a driver for its policy."""

import itertools
import math
import random
from collections import deque

from batchclient.network.policy.agreement import Agreement
from batchclient.network.policy.machine import Policy
from batchclient.network.policy.messages import (
    BatchReady,
    CallFailure,
    Cancel,
    Cause,
    Describe,
    Disconnect,
    Resolve,
    Send,
    Wake,
    Withdraw,
)
from batchclient.network.policy.pacing import Pacing
from batchproto import batch_pb2 as pb

from .servers import SIGNATURE, Job
from .world import Link


class Barrier:
    """The ranks of one job wait for each other at every step, as they do to average their gradients."""

    def __init__(self, world, ranks):
        self._world = world
        self._ranks = ranks
        self._waiting = []

    def wait(self, step_seconds, go_on):
        self._waiting.append(go_on)
        if len(self._waiting) == self._ranks:
            while self._waiting:
                self._world.after(step_seconds, self._waiting.pop())


class Rank:
    def __init__(
        self, world, step_seconds=0.0, link=None, prefetch=None, max_bytes=1 << 30, timeout=120, barrier=None
    ):
        self.world = world
        self.step_seconds = step_seconds
        self.link = link or Link()
        self.barrier = barrier or Barrier(world, 1)
        self.policy = Policy(
            ["pool"],
            Agreement(pb.DescribeRequest(dataset="train"), known=None),
            Pacing(prefetch, max_bytes),
            timeout,
            random.Random(world.rng.random()),
        )
        self.listed = world.servers
        """The addresses that its name stands for."""
        self.steps = 0
        self.sent = 0
        self.delivered = 0
        self.wasted = 0
        self.waited = 0.0
        self.error = None
        self.most_connections = 0
        self.most_concurrency = 0
        self.most_held_bytes = 0
        self._longest_wait = 0.0
        self._waits_since = None
        self._ready = deque()
        self._sockets = {}
        self._jobs = {}
        self._tick_at = math.inf
        world.after(world.rng.uniform(0, 0.1), self._next)

    @property
    def waiting_for(self):
        return 0.0 if self._waits_since is None else self.world.now - self._waits_since

    @property
    def longest_wait(self):
        return max(self._longest_wait, self.waiting_for)

    def received(self, attempt, total_bytes):
        self.policy.on_bytes(self.world.now, attempt, total_bytes)
        self._advance()

    def ended(self, attempt, outcome):
        if self._jobs.pop(attempt, None):
            if not isinstance(outcome, CallFailure):
                self.delivered += 1
            elif outcome.cause is not Cause.FULL:
                self.wasted += 1
        self.policy.on_call_ended(self.world.now, attempt, outcome)
        self._advance()

    def _next(self):
        now = self.world.now
        if self._waits_since is None:
            self._waits_since = now
        if not self._ready:
            following = (pb.Address(offset=step) for step in itertools.count(self.steps + 1))
            self.policy.on_batch_wanted(now, pb.Address(offset=self.steps), following)
        else:
            assert self._ready.popleft().batch == (self.steps, SIGNATURE), "a wrong batch"
            self.steps += 1
            self.waited += now - self._waits_since
            self._longest_wait = max(self._longest_wait, now - self._waits_since)
            self._waits_since = None
            self.policy.on_batch_taken(now)
            self.barrier.wait(self.step_seconds, self._next)
        self._advance()

    def _advance(self):
        if self.error:
            return
        for action in self.policy.advance(self.world.now):
            self._do(action)
        self.most_concurrency = max(self.most_concurrency, self.policy.pacing.concurrency)
        self.most_held_bytes = max(self.most_held_bytes, self.policy.window.held_bytes)
        if self.policy.next_tick != self._tick_at:
            self._tick_at = self.policy.next_tick
            if self._tick_at < math.inf:
                self.world.at(self._tick_at, self._tick, self._tick_at)

    def _tick(self, time):
        if time == self._tick_at:
            self._advance()

    def _do(self, action):
        match action:
            case Send(attempt):
                self.sent += 1
                socket = self._sockets[attempt.connection]
                job = self._jobs[attempt] = Job(socket, attempt)
                socket.worker.server.get_batch(job)
            case BatchReady():
                self._ready.append(action)
            case Wake(None):
                self.world.after(0, self._next)
            case Wake(error):
                self.error = error
            case Cancel(attempt):
                job = self._jobs.pop(attempt)
                was_only_queued = job.header is None and not job.socket.worker.server.fault
                self.wasted += not was_only_queued
                job.socket.worker.server.cancel(job)
            case Describe():
                self._describe(action)
            case Disconnect(connection):
                del self._sockets[connection]
            case Withdraw():
                self._ready.clear()
            case Resolve(target):
                self.world.after(0.001, self._resolved, target)

    def _resolved(self, target):
        self.policy.on_resolved(self.world.now, target, dict.fromkeys(self.listed, "pool"))
        self._advance()

    def _describe(self, action):
        connection = action.connection
        server = self.world.servers[connection.server.address]
        answers = []

        def answer(outcome):
            if not answers:
                answers.append(outcome)
                self.policy.on_described(self.world.now, connection, outcome)
                self._advance()

        if connection not in self._sockets:
            self._sockets[connection] = server.connect(self)
            self.most_connections = max(self.most_connections, len(self._sockets))
        if socket := self._sockets[connection]:
            server.describe(socket, answer)
            self.world.after(action.timeout, answer, CallFailure(Cause.DISCONNECTED, "it does not answer"))
        else:
            self.world.after(
                2 * server.link.delay, answer, CallFailure(Cause.DISCONNECTED, "connection refused")
            )
