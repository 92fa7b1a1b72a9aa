"""What the supervisor knows at one moment."""

from dataclasses import dataclass, field
from typing import Literal

from batchserver.telemetry.counters import Gauges
from batchserver.telemetry.totals import Totals

Phase = Literal["starting", "serving", "restarting", "impaired", "draining"]
"""`restarting`: it has served, but has no ready worker just now. `impaired`: it has lost an index or data."""


@dataclass(frozen=True)
class Progress:
    """How far a start has come. The fields are those of `Progress` in batch.proto."""

    task: str
    done: int = 0
    total: int = 0
    activity: int = 0


@dataclass(frozen=True)
class State:
    phase: Phase
    address: str
    uptime: float
    progress: Progress
    datasets: dict[str, str]
    """The pipeline type of each."""
    workers: int
    ready_workers: int
    gauges: Gauges
    """Summed over the workers."""
    totals: Totals
    crashes: list[str] = field(default_factory=list)
    impairment: str | None = None
    """What has been lost."""
    private_target: str | None = None
    """Where this process can reach the least busy worker by gRPC, without TLS. None if none is ready."""
