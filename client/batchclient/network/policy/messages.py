"""The values that pass between the policy and its driver: the outcomes of calls, and the actions."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from batchclient.network.policy.state import Attempt, Connection
from batchproto import batch_pb2 as pb


class Target(Protocol):
    """A name that stands for some servers. `network.discovery` has the implementations."""

    def resolve(self) -> dict[str, str]:
        """Map each address to the name that its certificate must have. Only the driver calls this."""


class Cause(Enum):
    """Why a call failed, in just enough detail to decide what to do next."""

    DISCONNECTED = auto()
    """The connection is unusable. A new one may reach another worker, so it needs its own handshake."""
    BROKE_MIDWAY = auto()
    """The connection broke after the worker had received the request, which may have crashed the worker."""
    FULL = auto()
    """The worker has no capacity for the request at the moment. This is not held against the server."""
    UNAVAILABLE = auto()
    """The server cannot serve the request now, but may be able to later."""
    REFUSED = auto()
    """The server says that it can never serve the request."""
    OVER_MEMORY_LIMIT = auto()
    """The client stopped receiving, because the batch would have exceeded `prefetch_bytes`."""
    LOCAL = auto()
    """The fault is in this process, which could not decode the batch, for example."""


@dataclass(frozen=True)
class CallFailure:
    cause: Cause
    message: str = ""
    error: BaseException | None = None
    """The exception to raise in the trainer, if the cause is `LOCAL`."""


@dataclass(frozen=True)
class Delivery:
    """The outcome of a GetBatch call that succeeded."""

    header: pb.Header
    memory_bytes: int
    batch: Any
    """The policy passes this on to the trainer without looking at it. It is never None."""


@dataclass(frozen=True)
class Resolve:
    """Look up the target's addresses, and report them to `Policy.on_resolved`."""

    target: Target


@dataclass(frozen=True)
class Describe:
    """Call Describe, connecting first if necessary, and report the outcome to `Policy.on_described`."""

    connection: Connection
    request: pb.DescribeRequest
    timeout: float


@dataclass(frozen=True)
class Disconnect:
    """Close the connection. It has no attempts in flight."""

    connection: Connection


@dataclass(frozen=True)
class Send:
    """Call GetBatch. Report to `Policy.on_bytes` as bytes arrive, and finally to `Policy.on_call_ended`."""

    attempt: Attempt
    signature: str


@dataclass(frozen=True)
class Cancel:
    """Cancel the attempt's call. The policy ignores any later report about it."""

    attempt: Attempt


@dataclass(frozen=True)
class BatchReady:
    """Queue this batch for the trainer, and call `Policy.on_batch_taken` when the trainer has taken it."""

    address: pb.Address
    batch: Any
    latency: float


@dataclass(frozen=True)
class Withdraw:
    """Discard the queued batches that the trainer has not taken."""


@dataclass(frozen=True)
class Wake:
    """End the trainer's wait. Either what it wanted is ready, or it must raise `error`."""

    error: BaseException | None = None


@dataclass(frozen=True)
class Warn:
    """Log this message."""

    message: str


NetworkAction = Resolve | Describe | Disconnect | Send | Cancel
TrainerAction = BatchReady | Withdraw | Wake | Warn
Action = NetworkAction | TrainerAction
