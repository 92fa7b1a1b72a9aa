"""What a driver is started with. This module does not import gRPC, so any trainer may import it."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchclient.network.credentials import Certificates
from batchclient.network.policy.agreement import Agreement
from batchclient.network.policy.machine import Policy
from batchclient.network.policy.messages import Target
from batchclient.network.policy.pacing import Pacing
from batchclient.network.segments import SegmentPool


@dataclass(frozen=True, repr=False)
class ChannelOptions:
    """What all of a transport's channels have in common."""

    token: str | None = field(default=None, repr=False)
    local_token_folders: Sequence[Path] = ()
    """Without `token`, where to look for the local token of a server on loopback."""
    insecure: bool = False
    """Whether a channel without `credentials` may go beyond loopback."""
    credentials: Certificates | None = field(default=None, repr=False)
    server_name: str | None = None
    own_workers: Mapping[str, str] = field(default_factory=dict)
    """Maps the name of each worker that this process has started to its Unix socket."""
    segments: SegmentPool | None = None
    """The shared memory into which those workers may write batches."""


@dataclass(frozen=True)
class NetworkSettings:
    targets: Sequence[Target]
    channels: ChannelOptions
    agreement: Agreement
    prefetch: int | None
    prefetch_bytes: int
    timeout: float
    client: str
    """The name under which the servers know this loader."""

    def policy(self) -> Policy:
        pacing = Pacing(self.prefetch, self.prefetch_bytes)
        return Policy(self.targets, self.agreement, pacing, self.timeout, random.Random())
