"""What the supervisor knows at one moment."""

from dataclasses import dataclass
from typing import Any, Literal

from batchserver.telemetry.totals import Totals

Phase = Literal["starting", "serving", "restarting", "draining"]
"""`restarting`: it has served, but has no ready worker just now."""


@dataclass(frozen=True)
class State:
    phase: Phase
    address: str
    uptime: float
    progress: dict[str, Any]
    """`task`, and while a source is indexed `done` and `total`."""
    datasets: dict[str, str]
    """The pipeline type of each."""
    workers: int
    ready_workers: int
    gauges: list[dict[str, float]]
    """Of each worker that has reported."""
    crashes: list[str]
    totals: Totals

    def gauge(self, name: str) -> float:
        return sum(gauges.get(name, 0) for gauges in self.gauges)
