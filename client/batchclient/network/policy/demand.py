"""What the trainer wants from the policy: the window of its next batches, and its current wait."""

import itertools
import math
from collections import deque
from collections.abc import Iterator

from batchclient.network.policy.messages import BatchReady
from batchclient.network.policy.state import Request
from batchproto import batch_pb2 as pb

_REPORT_SECONDS = 5.0


class Window:
    """The requests for the trainer's next batches, in order. Position 0 is the batch that it takes next.

    Batches may arrive in any order, but are announced to the driver only from the front, without gaps.
    """

    def __init__(self) -> None:
        self.requests: deque[Request] = deque()
        self.announced = 0
        """The number of requests at the front whose batches have been announced to the driver."""
        self.held_bytes = 0
        """The memory of all batches that have arrived and have not been taken."""
        self.next_sequence = 0
        """The sequence number of the batch that the trainer takes next."""
        self._following: Iterator[pb.Address] = iter(())
        self._sequence = itertools.count()

    def start_at(self, address: pb.Address, following: Iterator[pb.Address]) -> None:
        """Start an empty window at `address`. Later requests come from `following`.

        If `following` runs out, it is asked again later, because more addresses may be on their way.
        """
        self._following = following
        self.requests.append(Request(address, next(self._sequence)))

    def fill(self, size: int) -> None:
        for address in itertools.islice(self._following, max(0, size - len(self.requests))):
            self.requests.append(Request(address, next(self._sequence)))

    def pop(self) -> Request:
        request = self.requests.popleft()
        self.announced = max(0, self.announced - 1)
        self.held_bytes -= request.memory_bytes
        self.next_sequence = request.sequence + 1
        # Requests and attempts form reference cycles, and the batch must be freed without waiting for the
        # garbage collector.
        request.batch = None
        return request

    def clear(self) -> None:
        while self.requests:
            self.pop()

    def renew(self, position: int) -> None:
        """Replace a request with a new one for the same address, without its batch, error and history."""
        old = self.requests[position]
        self.held_bytes -= old.memory_bytes
        old.batch = None
        self.requests[position] = Request(old.address, old.sequence)

    def newly_ready(self) -> Iterator[BatchReady]:
        """Yield the batches that can now be announced, and count them as announced."""
        while self.announced < len(self.requests):
            request = self.requests[self.announced]
            if request.batch is None:
                return
            self.announced += 1
            yield BatchReady(request.address, request.batch, request.latency)


class TrainerWait:
    """Tracks whether the trainer is blocked, and how long it is since anything made progress.

    Starting or ending a wait counts as progress, so the time that the trainer spends training never counts
    towards its `timeout`.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.started_at: float | None = None
        """When the current wait began. It is None while the trainer is not blocked."""
        self._ended_at = -math.inf
        self._reported_at = 0.0
        self._progress_at = 0.0

    def start(self, now: float) -> None:
        self.started_at = now
        self._reported_at = now
        self.record_progress(now)

    def end(self, now: float) -> None:
        self.started_at = None
        self._ended_at = now
        self.record_progress(now)

    def record_progress(self, at: float) -> None:
        self._progress_at = max(self._progress_at, at)

    def is_stalled(self, now: float) -> bool:
        return now - self._progress_at > self.timeout

    def is_starved(self, now: float) -> bool:
        """Return whether the trainer is blocked now, or was within the last second."""
        return self.started_at is not None or now < self._ended_at + 1

    def is_time_to_report(self, now: float) -> bool:
        """Return whether to log the wait now. The pauses between messages grow."""
        assert self.started_at is not None
        pause = _REPORT_SECONDS + (self._reported_at - self.started_at) / 4
        if now - self._reported_at < pause:
            return False
        self._reported_at = now
        return True
