"""A loader's connection to where its batches come from: all that can be neither pickled nor forked."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from batchclient.errors import LoaderError
from batchclient.ranks import Ranks
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb


class TransportFailed(LoaderError):
    """The transport is of no more use, as when it could start no thread. A new one may work."""


class Transport(Protocol):
    """Serves one dataset, in one order and from one set of snapshots."""

    def describe(self) -> pb.Description:
        """The description in force. Only the first call may wait; a later one differs only in `deny`."""

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        """The staged batch and its latency. `following` predicts the next addresses.

        After an interruption the loader asks for the same address again, even if this call had returned.
        """

    def stats(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Connector(Protocol):
    """Creates a loader's transports. It is the only part in which `RemoteLoader` and `LocalLoader` differ.

    A connector is copied and pickled with its loader.
    """

    def connect(
        self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks, known: pb.Description | None
    ) -> Transport:
        """Create a transport. If an earlier one answered `request` with `known`, it must serve the same."""

    def close(self) -> None:
        """Stop anything that outlives a transport, such as worker processes. `connect` may follow."""


class OpenTransport:
    """Closes itself when it is forgotten, so a loader that is never closed still ends its threads."""

    def __init__(self, transport: Transport, assembler: Assembler) -> None:
        self.transport = transport
        self.assembler = assembler
        self.description: pb.Description | None = None
        """That of the plan which it serves. None until that is known."""
        self.close = weakref.finalize(self, _close, transport, assembler, os.getpid())


def _close(transport: Transport, assembler: Assembler, pid: int) -> None:
    if pid == os.getpid():
        transport.close()
        assembler.close()
    else:
        # Never freed, not even at exit: that can hang a forked child and end its parent's connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(transport))
