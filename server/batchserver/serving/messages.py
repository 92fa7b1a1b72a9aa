"""Every message between a supervisor and a worker. Batches never pass through this connection."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchproto.data_warnings import DataWarning
from batchserver.serving.security import Security
from batchserver.telemetry.counters import Gauges, WorkerReport
from batchserver.telemetry.state import StartupProgress

HEARTBEAT_SECONDS = 1.0


class RecordName(NamedTuple):
    dataset: str
    record: str | None
    """None for work on a whole batch."""


@dataclass(frozen=True)
class MemoryBound:
    share: int
    """One worker's part of `server.memory`, in bytes."""
    is_explicit: bool
    """False with `memory: auto`."""


@dataclass(frozen=True)
class WorkerEndpoint:
    """Where a worker listens, and what it tells clients about the server that it belongs to."""

    server_id: str
    worker_count: int
    private_target: str | None
    """A Unix socket, for the status page or a `LocalLoader`."""
    address: str | None = None
    """The port that all workers share. The workers of a `LocalLoader` have none."""
    security: Security = field(default_factory=Security)
    group_id: str = ""
    """The workers of a `LocalLoader` each count as a server, and share this id instead."""


@dataclass(frozen=True)
class Start:
    """The first message to a worker. It contains secrets, so it is not passed on the command line."""

    document: Mapping[str, Any] = field(repr=False)
    """The config, as it was read."""
    endpoint: WorkerEndpoint
    index: int
    memory: MemoryBound
    crash_fd: int
    """The `CrashLog`'s file. It and the next two fields are inherited descriptors, shared by all workers."""
    oversize_fd: int
    cache_fds: dict[str, int]
    """The file of each dataset whose cache is in memory."""
    other_fds: tuple[int, ...] = ()
    """Inherited descriptors that the config names, such as that of a `LocalLoader`'s pickled objects."""


@dataclass(frozen=True)
class Listen:
    """Tells a worker to answer on the port before it is ready, because no other worker is ready either."""


@dataclass(frozen=True)
class Open:
    """Tells a worker that the index is built, and which datasets to open."""

    snapshots: dict[str, list[str]]
    """For each dataset, the reference of each source's snapshot."""


@dataclass(frozen=True)
class Crashes:
    messages: list[str]
    """Descriptions of the latest worker deaths, which are shown to users."""
    strikes: dict[RecordName, int]
    """How many workers have died on each suspect record."""


@dataclass(frozen=True)
class Impaired:
    """Whether the server has lost an index or its data. If so, health checks report it as not ready."""

    is_impaired: bool


@dataclass(frozen=True)
class Drain:
    """Tells a worker to stop accepting requests, and to exit when it is idle or after `seconds`."""

    seconds: float


Broadcast = StartupProgress | Crashes | Impaired
"""State that all workers need. Each message holds until the next of its type, so new workers get it too."""
ToWorker = Start | Listen | Open | Drain | Broadcast


@dataclass(frozen=True)
class WorkerReady:
    signatures: dict[str, str]
    warnings: dict[str, list[DataWarning]]
    """For each dataset, the data warnings that are known before any batch is built."""


@dataclass(frozen=True)
class StartFailed:
    reason: str


@dataclass(frozen=True)
class Heartbeat:
    """A ready worker sends this every `HEARTBEAT_SECONDS`."""

    report: WorkerReport
    gauges: Gauges
    cleared_records: list[RecordName]
    """Records with strikes that the worker has since served successfully."""
    has_failed_reads: bool


@dataclass(frozen=True)
class HungRead:
    """A read has not returned. A thread cannot be killed, so the supervisor must kill the whole worker."""

    culprit: RecordName


ToSupervisor = WorkerReady | StartFailed | Heartbeat | HungRead
