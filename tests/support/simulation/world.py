"""The clock, and links that have a bandwidth and a delay."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass


class World:
    def __init__(self, seed):
        self.now = 0.0
        self.rng = random.Random(seed)
        self.servers = {}
        self._events = []
        self._order = itertools.count()

    def at(self, time, function, *arguments):
        heapq.heappush(self._events, (time, next(self._order), function, arguments))

    def after(self, seconds, function, *arguments):
        self.at(self.now + seconds, function, *arguments)

    def run_until(self, time):
        while self._events and self._events[0][0] <= time:
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)
        self.now = time


@dataclass(eq=False)
class Link:
    """Chunks cross it one at a time, so streams that send a chunk after each other share it evenly."""

    bytes_per_second: float = math.inf
    delay: float = 0.0002
    free_at: float = 0.0
    carried: int = 0

    def carry(self, now, size):
        """Returns when the last byte has entered the link."""
        self.carried += size
        self.free_at = max(now, self.free_at) + size / self.bytes_per_second
        return self.free_at
