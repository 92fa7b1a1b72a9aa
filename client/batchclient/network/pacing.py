"""How many requests to keep in flight, and when one is late. No I/O."""

import math

from batchproto import batch_pb2 as pb

MAX_WINDOW = 256
_FIRST_WINDOW = 2
_FIRST_LATENCY = 1.0
_SMOOTHING = 0.125
# Batches that a request finds ahead of it at a worker which never runs dry.
_AMPLE_BACKLOG = 0.75
# In an overloaded fleet every batch is late, and doubling them all would make it worse.
_HEDGES_PER_BATCH = 0.05
_MAX_SAVED_HEDGES = 4.0


def _smoothed(average: float | None, value: float) -> float:
    return value if average is None else average + _SMOOTHING * (value - average)


class Pacing:
    def __init__(self, fixed_window: int | None, max_bytes: int) -> None:
        self._is_fixed, self._max_bytes = fixed_window is not None, max_bytes
        self._wanted = fixed_window or _FIRST_WINDOW
        self._latency: float | None = None
        self._deviation = 0.0
        self._step: float | None = None
        self._overlap: float | None = None
        self._backlog: float | None = None
        self._batch_bytes: float | None = None
        self._saved_hedges = 1.0

    @property
    def window(self) -> int:
        if self._batch_bytes is None:
            return min(self._wanted, _FIRST_WINDOW)
        return max(1, min(self._wanted, int(self._max_bytes / max(1.0, self._batch_bytes))))

    @property
    def latency(self) -> float:
        return self._latency or 0.0

    @property
    def late_after(self) -> float:
        typical = _FIRST_LATENCY if self._latency is None else self._latency
        return typical + min(max(typical, 4 * self._deviation), 0.4) + 0.1

    @property
    def may_hedge(self) -> bool:
        """Whether a request that is only slow may be doubled. One to a silent server always is."""
        return self._saved_hedges >= 1

    def hedged(self) -> None:
        self._saved_hedges = max(0.0, self._saved_hedges - 1)

    def arrived(self, header: pb.Header, memory_bytes: int, latency: float) -> None:
        self._saved_hedges = min(self._saved_hedges + _HEDGES_PER_BATCH, _MAX_SAVED_HEDGES)
        self._deviation = _smoothed(self._deviation, abs(latency - (self._latency or latency)))
        self._latency = _smoothed(self._latency, latency)
        self._batch_bytes = max(memory_bytes, _smoothed(self._batch_bytes, memory_bytes))
        compute = max(header.compute_seconds, 1e-4)
        self._overlap = _smoothed(self._overlap, min((latency - header.queue_seconds) / compute, 8))
        self._backlog = _smoothed(self._backlog, min(header.queue_seconds / compute, 8))

    def taken(self, step_seconds: float | None, workers: int, had_to_wait: bool) -> None:
        """`step_seconds` is the trainer's own time for the batch before. The window never shrinks."""
        if step_seconds is not None:
            # A pause for validation or a checkpoint is no step.
            self._step = _smoothed(self._step, min(step_seconds, 4 * (self._step or step_seconds) + 0.001))
        if self._is_fixed or self._latency is None or self._step is None:
            return
        covering = math.ceil(1.5 * self._latency / max(self._step, 1e-6)) + 1
        # Beyond what keeps every worker busy, more requests only queue.
        overlap = 0 if (self._backlog or 0) > _AMPLE_BACKLOG else self._overlap or 0
        useful = math.ceil(workers * 2 * max(1.25, overlap)) + 1
        if self._wanted < min(covering + had_to_wait, useful, MAX_WINDOW):
            self._wanted = min(self._wanted + 1 + self._wanted // 8, MAX_WINDOW)
