"""How many batches to request at once, how far ahead to request, and when a request counts as late.

There are two limits, and both follow Little's law: the number of batches needed is the trainer's rate times
the time that a slow batch takes. The result is doubled, so that a limit which is itself slowing the trainer
down keeps growing until it no longer does.

- `concurrency` limits the attempts in flight. Its time per batch excludes queueing, because more requests
  would only make the queues longer. It is also at most twice the mean, because a rare slow batch occupies
  only one attempt, and a worker's first batch includes its start.
- `window` limits the requests in flight plus the batches that have arrived. Its time includes queueing,
  because the trainer takes batches in order and needs enough in stock to outlast a slow one.

The user's `prefetch` replaces both estimates. `prefetch_bytes` caps both in either case.
"""

import math
from collections import deque

from batchclient.network.policy.state import Speed

MAX_WINDOW = 256
_FIRST_WINDOW = 2
_FIRST_LATENCY = 1.0
_RECENT_BATCHES = 128
_SMOOTHING = 0.125


class _Lookahead:
    """Estimates how many batches the trainer consumes in twice the time that a slow batch takes."""

    def __init__(self, history: int) -> None:
        self.batches: float = _FIRST_WINDOW
        self.tail = _FIRST_LATENCY
        """The time of a slow batch: the second longest of the recent measurements."""
        self._recent: deque[float] = deque(maxlen=history)

    def measured(self, seconds: float) -> None:
        is_filling = len(self._recent) != self._recent.maxlen
        may_change = is_filling or seconds > self.tail or self._recent[0] >= self.tail
        self._recent.append(seconds)
        if may_change:
            # The longest is ignored, because it may be an accident such as a server that froze once.
            slowest_two = sorted(self._recent)[-2:]
            self.tail = slowest_two[0]

    def adjust(self, interval: float, max_seconds: float = math.inf) -> None:
        """Move towards the needed number in small steps, so that one pause or spike has little effect."""
        needed = min(math.ceil(2 * min(self.tail, max_seconds) / interval) + 2, MAX_WINDOW)
        if needed > self.batches:
            self.batches = min(needed, self.batches * 1.125 + 1)
        else:
            self.batches = max(needed, self.batches - 0.25)


class Pacing:
    def __init__(self, fixed_window: int | None, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.window = min(fixed_window or _FIRST_WINDOW, _FIRST_WINDOW)
        self.concurrency = self.window
        self.max_window = MAX_WINDOW
        """A limit for a driver that needs a scarce resource for each batch."""
        self.max_batches = MAX_WINDOW
        """How many batches fit in `max_bytes`, judged by the largest recent one. It is at least 1."""
        self.typical = Speed(compute=_FIRST_LATENCY)
        """The moving average of the speed over all servers."""
        self.latency = _FIRST_LATENCY
        """The moving average of the time from sending an attempt to its batch, including queues."""
        self.interval = _FIRST_LATENCY
        """The recent average time between two batches that the trainer takes."""
        self.is_measured = False
        self._fixed_window = fixed_window
        self._for_work = _Lookahead(history=_RECENT_BATCHES)
        # This one remembers more batches: a rare slow batch stalls the trainer, whereas a larger window adds
        # no load to the servers.
        self._for_latency = _Lookahead(history=4 * _RECENT_BATCHES)
        self._warm_work: deque[float] = deque(maxlen=_RECENT_BATCHES)
        self._sizes: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._taken_at: deque[float] = deque(maxlen=MAX_WINDOW + 1)

    @property
    def late_after(self) -> float:
        """The age in seconds at which an attempt counts as late."""
        # If the client's own network is the bottleneck, a batch may share it with all others in flight.
        return self.latency + self._for_work.tail + self.concurrency * self.typical.link + 0.1

    def on_delivered(
        self, measured: Speed, work_seconds: float, latency: float, memory_bytes: int, is_warm: bool
    ) -> None:
        """`is_warm` is False for the first batch on a connection."""
        weight = _SMOOTHING if self.is_measured else 1.0
        self.is_measured = True
        self.typical.blend(measured, weight)
        self.latency += weight * (latency - self.latency)
        self._for_work.measured(work_seconds)
        self._for_latency.measured(latency)
        if is_warm:
            self._warm_work.append(work_seconds)
        self.on_batch_size(memory_bytes)

    def on_batch_size(self, memory_bytes: int) -> None:
        self._sizes.append(memory_bytes)
        self._apply_limits()

    def on_batch_taken(self, now: float) -> None:
        self._taken_at.append(now)
        # After a slow batch the trainer takes a burst, so the rate is measured over at least a whole window.
        steps = min(len(self._taken_at) - 1, max(8, self.window))
        if not steps:
            return
        measured = (now - self._taken_at[-1 - steps]) / steps
        # Batches that shared the network also arrive in a burst, but the rate cannot exceed the network's.
        self.interval = max(measured, self.typical.link, 1e-6)
        mean_work = sum(self._warm_work) / len(self._warm_work) if self._warm_work else math.inf
        self._for_work.adjust(self.interval, 2 * mean_work)
        self._for_latency.adjust(self.interval)
        self._apply_limits()

    def _apply_limits(self) -> None:
        concurrency = self._fixed_window or math.ceil(self._for_work.batches)
        window = self._fixed_window or max(concurrency, math.ceil(self._for_latency.batches))
        self.max_batches = max(1, self.max_bytes // max(1, *self._sizes))
        self.window = min(window, self.max_batches, self.max_window)
        self.concurrency = min(concurrency, self.window)
