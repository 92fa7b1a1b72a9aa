"""A batch that is wanted, and the attempts to get it."""

import math
from dataclasses import dataclass, field

from batchclient.network.policy.budget import Loan
from batchclient.network.policy.health import Connection, Server
from batchclient.network.policy.messages import Ready
from batchproto import batch_pb2 as pb


@dataclass(eq=False)
class Request:
    address: pb.Address
    sequence: int
    """Servers build a client's lowest first."""
    attempts: list["Attempt"] = field(default_factory=list)
    """Those under way, oldest first."""
    owed_since: float = math.inf
    """When the earliest attempt that has failed was sent."""
    tries: dict[Server, int] = field(default_factory=dict)
    """How often each server has had it. The next attempt goes to one that has had it least."""
    refusals: dict[Server, "Refusals"] = field(default_factory=dict)
    """Of each server whose last word is that it never can."""
    last_refusal: str = ""
    broken: set[Connection] = field(default_factory=set)
    """Connections that broke while their worker had it."""
    retry_at: dict[Server, float] = field(default_factory=dict)
    """When each that has failed it may have it again."""
    awaits_room: bool = False
    """A full worker has turned it away. It is offered the next room before any later request is."""
    most_bytes: int = 0
    """The furthest that any attempt has come."""

    ready: Ready | None = None
    memory_bytes: int = 0
    error: BaseException | None = None
    failed_at: float = 0.0

    @property
    def is_open(self) -> bool:
        return self.ready is None and self.error is None

    def refusing_together(self) -> set[Server]:
        """The servers that refused it both before and after one and the same moment.

        One refusal alone may answer a damaged request. And servers may lose their data in turn, so that each
        has refused although at every moment one could have served.
        """
        moment = max((each.first_heard_at for each in self.refusals.values()), default=0.0)
        return {server for server, each in self.refusals.items() if each.last_asked_at >= moment}


@dataclass
class Refusals:
    """One server's refusals of one request, with no other answer between them."""

    first_heard_at: float
    last_asked_at: float


@dataclass(eq=False)
class Attempt:
    request: Request
    connection: Connection
    sent_at: float
    due_at: float
    """When it was expected."""
    company: int
    """The requests that its server had from us then, itself included."""
    sharers: int
    """The same for all servers together."""
    loan: Loan | None
    """What it took from the budget."""
    received_bytes: int = 0
    is_over: bool = False
