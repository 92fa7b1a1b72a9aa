"""`RemoteLoader`, which takes its batches from servers."""

import math
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch

from batchclient.loader import Loader
from batchclient.network.credentials import (
    MachineLocal,
    Tls,
    channel_credentials,
    insecure_from_environment,
    tls_from_environment,
)
from batchclient.network.discovery import parse_targets
from batchclient.network.policy.agreement import Agreement
from batchclient.network.policy.messages import Target
from batchclient.network.policy.pacing import MAX_WINDOW
from batchclient.network.settings import ChannelOptions, NetworkSettings
from batchclient.options import OnMismatch, Options, whole_number
from batchclient.ranks import Ranks
from batchclient.receiver.process import ReceiverProcess, can_start_receiver
from batchclient.receiver.transport import ChildTransport
from batchclient.tensors.assembly import Assembler
from batchclient.transport import Transport
from batchproto import batch_pb2 as pb
from batchproto.tokens import local_token_folders, read_token

DEFAULT_PREFETCH_BYTES = 1 << 30
DEFAULT_TIMEOUT = 120.0


@dataclass
class PrefetchOptions:
    """How far a loader requests ahead, and how long it waits. `LocalLoader` with workers uses it too."""

    prefetch: int | None = None
    prefetch_bytes: int = DEFAULT_PREFETCH_BYTES
    timeout: float | None = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds or None, not {self.timeout!r}")
        if self.prefetch is not None:
            self.prefetch = whole_number("prefetch", self.prefetch, 1, MAX_WINDOW)
        self.prefetch_bytes = whole_number("prefetch_bytes", self.prefetch_bytes, 1)

    def transport(
        self,
        targets: Sequence[Target],
        channel_options: ChannelOptions,
        agreement: Agreement,
        assembler: Assembler,
        ranks: Ranks,
        receiver: ReceiverProcess | None = None,
    ) -> Transport:
        """Create a transport that fetches from `targets` over gRPC, in `receiver` or else in this process."""
        client = f"rank {ranks.rank}/{ranks.world_size} at {socket.gethostname()[:50]}, {os.urandom(4).hex()}"
        timeout = self.timeout or math.inf
        settings = NetworkSettings(
            targets, channel_options, agreement, self.prefetch, self.prefetch_bytes, timeout, client
        )
        if receiver:
            return ChildTransport(receiver, settings, assembler)
        # Imported only now, so that a trainer with a receiver never loads gRPC.
        from batchclient.network.in_trainer import InTrainerTransport

        return InTrainerTransport(settings, assembler)


class RemoteLoader(Loader):
    """Iterates over this rank's finished batches of one dataset. It connects at its first use.

    `servers` is `HOST:PORT`, several of those in a list or joined by commas, or `dir:FOLDER` for servers that
    register in that folder. A DNS name stands for all its addresses. docs/reference/loader.md describes the
    keywords.
    """

    def __init__(
        self,
        servers: str | Iterable[str],
        dataset: str = "train",
        *,
        batch_size: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        pad: bool | None = None,
        endless: bool = False,
        global_batch_size: int | None = None,
        device: torch.device | str | int | None = None,
        float_dtype: torch.dtype | None = None,
        expect: Mapping[str, Any] | None = None,
        max_bad_share: float = 0.05,
        on_mismatch: OnMismatch = "raise",
        prefetch: int | None = None,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
        timeout: float | None = DEFAULT_TIMEOUT,
        token: str | None = None,
        tls: Tls | None = None,
        insecure: bool | None = None,
    ) -> None:
        # The signature repeats the fields of `Options`, so that editors and `help()` show the keywords.
        arguments = locals()
        options = Options(**{field.name: arguments[field.name] for field in fields(Options)})
        prefetching = PrefetchOptions(prefetch, prefetch_bytes, timeout)
        super().__init__(options, _RemoteConnector(prefetching, servers, token, tls, insecure))


class _RemoteConnector:
    def __init__(
        self,
        prefetch: PrefetchOptions,
        servers: str | Iterable[str],
        token: str | None,
        tls: Tls | None,
        insecure: bool | None,
    ) -> None:
        if not isinstance(tls, Tls | None):
            raise TypeError("tls must be a batchclient.Tls, such as Tls(ca='ca.pem')")
        if not isinstance(insecure, bool | None):
            raise TypeError(f"insecure must be True or False, not {insecure!r:.40}")
        self._prefetch = prefetch
        self._targets = parse_targets(servers)
        self._token = MachineLocal(read_token(token, None))
        self._tls = tls
        self._environment_tls = MachineLocal(None if tls else tls_from_environment())
        self._insecure = insecure
        self._receiver = ReceiverProcess()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_receiver"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _receiver=ReceiverProcess())

    def connect(
        self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks, known: pb.Description | None
    ) -> Transport:
        # An unpickled loader has lost its token and what it had from the environment, so look there again.
        tls = self._tls or self._environment_tls.value or tls_from_environment()
        options = ChannelOptions(
            token=read_token(self._token.value, None),
            local_token_folders=local_token_folders(),
            insecure=insecure_from_environment() if self._insecure is None else self._insecure,
            credentials=channel_credentials(tls) if tls else None,
            server_name=tls.server_name if tls else None,
        )
        receiver = self._receiver if can_start_receiver() else None
        agreement = Agreement(request, known)
        return self._prefetch.transport(self._targets, options, agreement, assembler, ranks, receiver)

    def close(self) -> None:
        self._receiver.stop()
