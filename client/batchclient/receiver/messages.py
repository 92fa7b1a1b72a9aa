"""The messages between a trainer and its receiver, and the socket that carries them.

Messages are pickled, since only these two processes have the socket. The receiver numbers the batches that it
announces, and the trainer numbers the addresses that it predicts.
"""

import array
import pickle
import socket
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchclient.network.settings import NetworkSettings
from batchproto import batch_pb2 as pb
from batchproto.segments import Offer

PACKET_BYTES = 100_000
_MORE = b"+"
_LAST = b"."
_RIGHTS_BYTES = socket.CMSG_SPACE(4)


# From the trainer


class Start(NamedTuple):
    """The first message. It holds the token and the TLS key."""

    settings: NetworkSettings
    encodings: list[pb.Encoding]
    widens: bool
    """Whether the receiver should convert pixels to floats. If the loader has a device, that does it."""


class Update(NamedTuple):
    """What has changed in the trainer. The receiver applies the fields in this order."""

    taken: int
    """The number of the last batch that the trainer has taken."""
    returned: Sequence[tuple[int, bool]]
    """The batches that the trainer no longer uses, each with whether its segment may be written again."""
    current: int | None = None
    """The number of the trainer's current address. It needs no earlier one."""
    addresses: Sequence[tuple[int, bytes]] = ()
    """Further predicted addresses, with their numbers."""
    wait: int | None = None
    """Identifies a wait that has begun: for the current address, or without one for the description."""


class StatsWanted(NamedTuple):
    """Comes with a socket for the answer, because the asking thread may not be the trainer's."""


# From the receiver, which also sends the policy's `Withdraw` and `Warn`


class Described(NamedTuple):
    """The description in force has been settled or has changed."""

    description: bytes


class Ready(NamedTuple):
    """Announces the next batch.

    Its segment holds a pickle of the header's bytes and the buffers' sizes, followed by the buffers.
    """

    number: int
    address: bytes
    latency: float
    segment: Offer
    head_bytes: int
    constants: Sequence[tuple[bytes, Offer, int]]
    """The digest, the segment and the size of each constant in the batch."""
    dropped: Sequence[str]
    """The names of the segments that the receiver has freed since its last announcement."""
    window: int
    totals: dict[str, float]
    """The totals of `stats()`, which the trainer keeps in case the receiver dies."""


class ReceiverTraceback(Exception):
    """Holds the text of a traceback in the receiver."""


class Failed(NamedTuple):
    """Ends a wait with an error. If `wait` is None, the error ends every wait."""

    wait: int | None
    error: BaseException
    cause: ReceiverTraceback | None
    """Where the error began. Pickling drops the error's own traceback and `__cause__`."""

    @classmethod
    def of(cls, wait: int | None, error: BaseException) -> "Failed":
        origin = error if error.__traceback__ else error.__cause__
        cause = ReceiverTraceback("\n" + "".join(traceback.format_exception(origin))) if origin else None
        return cls(wait, error, cause)


class Alive(NamedTuple):
    """Sent regularly while the trainer waits."""


class MessageSocket:
    """One end of a SOCK_SEQPACKET pair.

    Sending a message of one packet is atomic, so any thread may do it. A longer message needs the only
    sender. One thread receives, and loses nothing if it is interrupted at any line.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # The process may have a default timeout.
        self.socket = end
        self._packets: list[tuple[Any, ...]] = []

    def send(self, message: object, attached: socket.socket | None = None) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        rights = []
        if attached:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [attached.fileno()]))]
        for start in range(0, len(data), PACKET_BYTES):
            end = start + PACKET_BYTES
            parts = [_MORE if end < len(data) else _LAST, data[start:end]]
            self.socket.sendmsg(parts, rights, socket.MSG_NOSIGNAL)

    def peek(self, block: bool) -> Any:
        """Return the next message, or None if it has not arrived. Raises EOFError after the last one."""
        packets = self._packets
        while not packets or packets[-1][0].startswith(_MORE):
            flags = 0 if block else socket.MSG_DONTWAIT
            try:
                # No bytecode runs between receiving the packet and storing it, so no signal handler does.
                packets.extend(map(self.socket.recvmsg, [PACKET_BYTES + 1], [_RIGHTS_BYTES], [flags]))
            except BlockingIOError:
                return None
        if not packets[-1][0]:
            raise EOFError
        return pickle.loads(b"".join([packet[0][1:] for packet in packets]))

    def attachment(self) -> "MessageSocket":
        """Return the socket that came with the message from `peek`."""
        ((_, _, rights),) = self._packets[0][1]
        return MessageSocket(socket.socket(fileno=array.array("i", rights)[0]))

    def pop(self) -> None:
        """Discard the message from `peek`."""
        self._packets.clear()


def socket_pair() -> tuple[MessageSocket, socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return MessageSocket(ours), theirs
