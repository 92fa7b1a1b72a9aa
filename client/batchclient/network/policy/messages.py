"""What a driver tells the policy, and what the policy has a driver do."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from batchclient.network.policy.state import Attempt, Connection
from batchproto import batch_pb2 as pb


class Target(Protocol):
    def resolve(self) -> dict[str, str]: ...


class Cause(Enum):
    """Why a call failed, as far as it matters for what to do next."""

    DISCONNECTED = auto()
    """The connection is of no more use. A new one may reach another worker, so it needs a handshake."""
    BROKE_MIDWAY = auto()
    """The same, while a worker had the request. The batch may have killed that worker."""
    FULL = auto()
    """The worker has no room for the request now."""
    UNAVAILABLE = auto()
    """The server cannot do it now, and may later."""
    REFUSED = auto()
    """The server says that it never can."""
    OVER_MEMORY_LIMIT = auto()
    """We stopped receiving, as the batch would have passed `prefetch_bytes`."""
    LOCAL = auto()
    """The batch arrived, and this process failed to unpack it."""


@dataclass(frozen=True)
class CallFailure:
    cause: Cause
    message: str = ""
    hint: str = ""
    """A likely reason, worth showing only if the server has never answered."""
    error: BaseException | None = None
    """With `LOCAL`: what to raise."""


@dataclass(frozen=True)
class Delivery:
    header: pb.Header
    memory_bytes: int
    batch: Any
    """Passed on to the trainer unread."""


@dataclass(frozen=True)
class Resolve:
    """Look up the addresses, and answer with `Policy.resolved`."""

    target: Target


@dataclass(frozen=True)
class Describe:
    """Call Describe, connecting first if need be, and answer with `Policy.described`."""

    connection: Connection
    request: pb.DescribeRequest
    timeout: float


@dataclass(frozen=True)
class Disconnect:
    connection: Connection


@dataclass(frozen=True)
class Send:
    """Call GetBatch. Answer with `Policy.received` as bytes come, and then with `Policy.ended`."""

    attempt: Attempt
    signature: str


@dataclass(frozen=True)
class Cancel:
    """End the call. No answer is needed."""

    attempt: Attempt


@dataclass(frozen=True)
class BatchReady:
    """The next batch in the trainer's order. Answer with `Policy.taken` when the trainer has it."""

    address: pb.Address
    batch: Any
    latency: float


@dataclass(frozen=True)
class Withdraw:
    """Drop the ready batches that the trainer has not taken."""


@dataclass(frozen=True)
class Wake:
    """The trainer's wait is over: what it wanted is there, or it gets this error."""

    error: BaseException | None = None


@dataclass(frozen=True)
class Warn:
    message: str


NetworkAction = Resolve | Describe | Disconnect | Send | Cancel
Action = NetworkAction | BatchReady | Withdraw | Wake | Warn
