"""The loader that takes its batches from servers."""

import logging
import math
import os
import random
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from batchclient.errors import FORKED_AFTER_USE, LoaderError
from batchclient.link import Transport
from batchclient.loader import Loader
from batchclient.network.calls import Dialler
from batchclient.network.credentials import Tls, channel_credentials, tls_from_environment, token_metadata
from batchclient.network.discovery import Host, Target, parse_targets
from batchclient.network.driver import RemoteTransport
from batchclient.network.policy.agreement import Agreement
from batchclient.network.policy.machine import Policy
from batchclient.network.policy.pacing import MAX_WINDOW, Pacing
from batchclient.options import OnMismatch, whole_number
from batchclient.ranks import Ranks
from batchclient.secret import Secret
from batchclient.tensors.assembly import Assembler
from batchproto import batch_pb2 as pb

logger = logging.getLogger("batchclient")

DEFAULT_PREFETCH_BYTES = 1 << 30
DEFAULT_TIMEOUT = 120.0

_grpc_owner: int | None = None


class Flow:
    """How far a loader asks ahead and how long it waits, checked."""

    def __init__(
        self,
        prefetch: int | None = None,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is a positive number of seconds or None, not {timeout!r}")
        self._prefetch = None if prefetch is None else whole_number("prefetch", prefetch, 1, MAX_WINDOW)
        self.prefetch_bytes = whole_number("prefetch_bytes", prefetch_bytes, 1)
        self._timeout = timeout or math.inf

    def transport(
        self,
        targets: Sequence[Target],
        dialler: Dialler,
        agreement: Agreement,
        assembler: Assembler,
        ranks: Ranks,
    ) -> Transport:
        _claim_grpc()
        client = f"rank {ranks.rank}/{ranks.world_size} at {socket.gethostname()[:50]}, {os.urandom(4).hex()}"
        assembler.limit_memory(self.prefetch_bytes)
        pacing = Pacing(self._prefetch, self.prefetch_bytes)
        policy = Policy(targets, agreement, pacing, self._timeout, random.Random())
        dialler = dialler.within(self.prefetch_bytes)
        return RemoteTransport(policy, dialler, assembler, client, self._timeout)


class RemoteLoader(Loader):
    """Finished batches of one dataset, for this rank. It connects at first use.

    `servers` is `HOST:PORT`, several of them in a list or joined by commas, or `dir:FOLDER` for servers that
    register there. A DNS name stands for all its addresses. docs/client.md describes the keywords.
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
    ) -> None:
        super().__init__(
            dataset=dataset,
            batch_size=batch_size,
            seed=seed,
            rank=rank,
            world_size=world_size,
            process_group=process_group,
            shuffle=shuffle,
            drop_last=drop_last,
            pad=pad,
            endless=endless,
            global_batch_size=global_batch_size,
            device=device,
            float_dtype=float_dtype,
            expect=expect,
            max_bad_share=max_bad_share,
            on_mismatch=on_mismatch,
        )
        self._flow = Flow(prefetch, prefetch_bytes, timeout)
        if not isinstance(tls, Tls | None):
            raise TypeError("tls is a batchclient.Tls, such as Tls(ca='ca.pem')")
        self._targets = parse_targets(servers)
        self._metadata = Secret(token_metadata(token))
        self._tls = tls or tls_from_environment()
        is_local = all(
            isinstance(t, Host) and t.name in ("localhost", "127.0.0.1", "::1") for t in self._targets
        )
        if self._metadata.value and not self._tls and not is_local:
            logger.warning("the token crosses the network in the clear; set `tls` as well")

    def _connect(
        self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks, known: pb.Description | None
    ) -> Transport:
        agreement = Agreement(request, known)
        return self._flow.transport(self._targets, self._dialler(), agreement, assembler, ranks)

    def _dialler(self) -> Dialler:
        # A loader that comes out of a pickle has no token, and finds one in the environment.
        metadata = self._metadata.value or token_metadata(None)
        if self._tls is None:
            return Dialler(None, None, metadata)
        return Dialler(channel_credentials(self._tls), self._tls.server_name, metadata)


def _claim_grpc() -> None:
    """gRPC would hang or crash in a fork of a process that has used it, even after all was closed."""
    global _grpc_owner
    if _grpc_owner not in (None, os.getpid()):
        raise LoaderError(FORKED_AFTER_USE)
    _grpc_owner = os.getpid()
