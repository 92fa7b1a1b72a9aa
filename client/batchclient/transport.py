"""The interfaces through which a `Session` gets batches, and the cleanup of an open transport."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from batchclient.ranks import Ranks
from batchclient.receiver.transport import ChildTransport
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb


class Transport(Protocol):
    """Serves the batches of one dataset, in one order and from one set of snapshots.

    A transport can be neither pickled nor used in a forked child.
    """

    def describe(self) -> pb.Description:
        """Return the current description. Only the first call may block. Later ones differ only in `deny`."""

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        """Return the staged batch at `address`, and its latency. `following` predicts the next addresses.

        After a KeyboardInterrupt, the loader may ask for the same address again, even if this call had
        returned.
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
    """A transport with its assembler. Both are closed when this object is garbage-collected.

    So a loader that is never closed still ends its threads.
    """

    def __init__(self, transport: Transport, assembler: Assembler) -> None:
        self.transport = transport
        self.assembler = assembler
        self.description: pb.Description | None = None
        """The description of the plan that the transport serves. It is None until that is known."""
        self.allows_forks = isinstance(transport, ChildTransport)
        """Whether a forked process may open a transport of its own, since this one runs no gRPC here."""
        self.close = weakref.finalize(self, _close, transport, assembler, os.getpid())


def _close(transport: Transport, assembler: Assembler, pid: int) -> None:
    if pid == os.getpid():
        transport.close()
        assembler.close()
    elif not isinstance(transport, ChildTransport):
        # In a forked child, leak the transport. Freeing it, even at exit, can hang the child and end the
        # parent's connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(transport))
