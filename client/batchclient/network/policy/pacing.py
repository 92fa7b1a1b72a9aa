"""How many batches to ask for at once, how far ahead, and when one is late.

Both numbers come from Little's law: the trainer's rate, times the time of the slowest recent batches. They
are then doubled, so that a number which holds the rate down grows until it does not.

- `concurrency` bounds the requests under way. Its time leaves out queues, which more requests only lengthen.
- `window` also counts batches that have arrived. Its time includes queues, since batches are taken in order
  and the trainer must have enough to go on with while one is slow.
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
    """A number of batches that lasts the trainer twice as long as the slowest recent ones took."""

    def __init__(self, memory: int) -> None:
        self.batches: float = _FIRST_WINDOW
        self.tail = _FIRST_LATENCY
        self._recent: deque[float] = deque(maxlen=memory)

    def measured(self, seconds: float) -> None:
        is_filling = len(self._recent) != self._recent.maxlen
        may_change = is_filling or seconds > self.tail or self._recent[0] >= self.tail
        self._recent.append(seconds)
        if may_change:
            # The slowest alone may be an accident, such as a server that froze for a while.
            slowest_two = sorted(self._recent)[-2:]
            self.tail = slowest_two[0]

    def follow(self, interval: float) -> None:
        """It moves in small steps, so that a pause for a checkpoint or one bad moment does not throw it."""
        needed = min(math.ceil(2 * self.tail / interval) + 2, MAX_WINDOW)
        if needed > self.batches:
            self.batches = min(needed, self.batches * 1.125 + 1)
        else:
            self.batches = max(needed, self.batches - 0.25)


class Pacing:
    def __init__(self, fixed_window: int | None, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.window = min(fixed_window or _FIRST_WINDOW, _FIRST_WINDOW)
        self.concurrency = self.window
        self.max_batches = MAX_WINDOW
        """How many of the largest recent batches `max_bytes` holds."""
        self.typical = Speed(compute=_FIRST_LATENCY)
        """Of the whole fleet."""
        self.latency = _FIRST_LATENCY
        """The usual time from a request to its batch, queues included."""
        self.interval = _FIRST_LATENCY
        """The usual time from one batch that the trainer takes to the next."""
        self.is_measured = False
        self._fixed_window = fixed_window
        self._work = _Lookahead(memory=_RECENT_BATCHES)
        # A rare slow batch costs the trainer much, and room for it costs the fleet nothing.
        self._wait = _Lookahead(memory=4 * _RECENT_BATCHES)
        self._sizes: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._taken_at: deque[float] = deque(maxlen=MAX_WINDOW + 1)

    @property
    def late_after(self) -> float:
        # If our own link is the limit, a batch may have to share it with all the others.
        return self.latency + self._work.tail + self.concurrency * self.typical.link + 0.1

    def on_delivered(self, measured: Speed, work_seconds: float, latency: float, memory_bytes: int) -> None:
        weight = _SMOOTHING if self.is_measured else 1.0
        self.is_measured = True
        self.typical.blend(measured, weight)
        self.latency += weight * (latency - self.latency)
        self._work.measured(work_seconds)
        self._wait.measured(latency)
        self.on_batch_size(memory_bytes)

    def on_batch_size(self, memory_bytes: int) -> None:
        self._sizes.append(memory_bytes)
        self._fit()

    def on_batch_taken(self, now: float) -> None:
        self._taken_at.append(now)
        # Batches come in bursts behind a slow one, so the rate is measured over a whole window or more.
        steps = min(len(self._taken_at) - 1, max(8, self.window))
        if not steps:
            return
        measured = (now - self._taken_at[-1 - steps]) / steps
        # Batches that shared a link also come in a burst, but no faster than it carries them.
        self.interval = max(measured, self.typical.link, 1e-6)
        self._work.follow(self.interval)
        self._wait.follow(self.interval)
        self._fit()

    def _fit(self) -> None:
        concurrency = self._fixed_window or math.ceil(self._work.batches)
        window = self._fixed_window or max(concurrency, math.ceil(self._wait.batches))
        self.max_batches = max(1, self.max_bytes // max(1, *self._sizes))
        self.window = min(window, self.max_batches)
        self.concurrency = min(concurrency, self.window)
