"""The supervisor's state at one moment, from which the metrics and the status page are made."""

from dataclasses import dataclass, field
from typing import Literal

from batchserver.telemetry.counters import Gauges
from batchserver.telemetry.totals import Totals

Phase = Literal["starting", "serving", "restarting", "impaired", "draining"]
"""A server is `restarting` if it has served but has no ready worker, and `impaired` if it has lost an index
or its data."""


@dataclass(frozen=True)
class StartupProgress:
    """How far a start has come. The fields are those of `Progress` in batch.proto."""

    task: str = "opening the pipelines"
    done: int = 0
    total: int = 0
    activity: int = 0


@dataclass(frozen=True)
class ServerState:
    phase: Phase
    address: str
    uptime: float
    progress: StartupProgress
    datasets: dict[str, str]
    """The pipeline type of each dataset."""
    workers: int
    ready_workers: int
    gauges: Gauges
    """Summed over the workers."""
    totals: Totals
    crashes: list[str] = field(default_factory=list)
    impairment: str | None = None
    """Why the server is impaired."""
    private_target: str | None = None
    """The gRPC target of the least busy worker's Unix socket, or None if no worker is ready."""
