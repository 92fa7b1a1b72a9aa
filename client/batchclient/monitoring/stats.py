"""The figures of `loader.stats()`: whether the trainer waits for data, and which stage is the bottleneck."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from batchclient.tensors.assembly import Arrival

_RECENT_BATCHES = 100
_NEGLIGIBLE_WAIT = 0.02


@dataclass(frozen=True)
class _StepTiming:
    """The times of one step, in seconds."""

    waited: float
    trained: float
    stages: dict[str, float]
    """The batch's time in each stage, under the names that `limit` reports."""


class LoaderStats:
    def __init__(self) -> None:
        self.samples = 0
        self.bad = 0
        self._batches = 0
        self._bytes = 0
        self._cache_hits = 0
        self._wait_seconds = 0.0
        self._recent: deque[_StepTiming] = deque(maxlen=_RECENT_BATCHES)

    def add(self, arrival: Arrival, latency: float, waited: float, trained: float | None) -> None:
        """Count a batch. `trained` is the time since the pass's previous batch, or None for its first."""
        header = arrival.header
        self._batches += 1
        self.samples += len(header.names)
        self.bad += sum(not substitution.denied for substitution in header.substitutions)
        self._bytes += arrival.wire_bytes
        self._cache_hits += header.cache_hits
        self._wait_seconds += waited
        stages = {"server cpu": header.queue_seconds + header.compute_seconds, "storage": header.read_seconds}
        stages["network"] = max(0.0, latency - sum(stages.values()))
        if trained is not None:
            self._recent.append(_StepTiming(waited, trained, stages))

    def summary(self) -> dict[str, Any]:
        recent = list(self._recent)  # Copied, because the trainer's thread may append meanwhile.
        waited = sum(timing.waited for timing in recent)
        elapsed = waited + sum(timing.trained for timing in recent)
        wait_share = waited / elapsed if elapsed else 0.0
        limit = "trainer"
        if wait_share > _NEGLIGIBLE_WAIT:
            limit = max(recent[0].stages, key=lambda stage: sum(timing.stages[stage] for timing in recent))
        return {
            "batches": self._batches,
            "samples": self.samples,
            "bytes": self._bytes,
            "wait_seconds": self._wait_seconds,
            "wait_share": wait_share,
            "limit": limit,
            "bad_records": self.bad,
            "cache_hits": self._cache_hits,
            "cache_hit_rate": self._cache_hits / self.samples if self.samples else 0.0,
        }
