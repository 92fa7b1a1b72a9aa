"""All that a supervisor and a worker say to each other. A batch never passes this way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchproto.doubts import Doubt
from batchserver.telemetry.counters import Gauges, Report
from batchserver.telemetry.state import Progress

HEARTBEAT_SECONDS = 1.0


class RecordName(NamedTuple):
    dataset: str
    record: str | None
    """None for work on a whole batch."""


@dataclass(frozen=True)
class MemoryBound:
    share: int
    """A worker's part of `server.memory`, in bytes."""
    is_explicit: bool
    """False under `memory: auto`."""


@dataclass(frozen=True)
class Start:
    """The first message to a worker. It holds secrets, which is why it is no command line."""

    document: Mapping[str, Any] = field(repr=False)
    """The config, as read."""
    token: str | None = field(repr=False)
    address: str | None
    """The shared port. The workers of a `LocalLoader` have none."""
    private_target: str | None
    """A Unix socket to listen on, for the status page or a `LocalLoader`."""
    server_id: str
    index: int
    count: int
    memory: MemoryBound
    progress: Progress
    crash_fd: int
    """The `CrashLog`'s file. It and the next two are inherited descriptors, which all workers share."""
    oversize_fd: int
    cache_fds: dict[str, int]
    """By dataset, for caches in memory."""


@dataclass(frozen=True)
class Listen:
    """Answer on the port even before you can serve, since no other worker can."""


@dataclass(frozen=True)
class Open:
    """The index is built: open these datasets."""

    snapshots: dict[str, list[str]]
    """By dataset, the reference of each source's snapshot."""


@dataclass(frozen=True)
class Crashes:
    messages: list[str]
    """The latest deaths of workers, for people."""
    strikes: dict[RecordName, int]
    """How many workers have died on each suspect record."""


@dataclass(frozen=True)
class Impaired:
    """Whether the server has lost an index or its data, and so is not ready."""

    is_impaired: bool


@dataclass(frozen=True)
class Drain:
    seconds: float


ToWorker = Start | Listen | Progress | Open | Crashes | Impaired | Drain


@dataclass(frozen=True)
class Ready:
    signatures: dict[str, str]
    doubts: dict[str, list[Doubt]]
    """By dataset, those known before any batch."""


@dataclass(frozen=True)
class CannotStart:
    reason: str


@dataclass(frozen=True)
class Heartbeat:
    """Sent every `HEARTBEAT_SECONDS` by a worker that is ready."""

    report: Report
    gauges: Gauges
    acquitted: list[RecordName]
    """Suspects that have now been served without harm."""
    has_failed_reads: bool


@dataclass(frozen=True)
class HungRead:
    """A read has not returned. No thread can be killed, so the worker must be."""

    culprit: RecordName


ToSupervisor = Ready | CannotStart | Heartbeat | HungRead
