"""Starts and ends the receiver of one loader."""

import functools
import os
import socket
import sys
import weakref
from multiprocessing.reduction import send_handle

from batchclient.network.segments import Segment
from batchproto.processes import ONE_THREAD, ChildProcess, cause_of_death
from batchproto.segments import open_segment

# It is given by name, because importing it would load gRPC into the trainer.
_MAIN = "batchclient.receiver.main:serve"
# grpcio allocates several large blocks for each chunk. By default, glibc would fault in fresh pages for many
# of them, and keep freed memory separately for each thread.
_MALLOC_SETTINGS = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}


def can_start_receiver() -> bool:
    """Return whether there is an interpreter to start, and whether its segments could be opened."""
    return sys.platform == "linux" and bool(sys.executable) and not hasattr(sys, "frozen") and _has_segments()


@functools.cache
def _has_segments() -> bool:
    try:
        segment = Segment()
        with open_segment(segment.offer):
            # If the interpreter has raised privileges, root owns its entries in /proc.
            return os.stat("/proc/self/fd").st_uid == os.geteuid()
    except OSError:
        return False


class ReceiverProcess:
    """Starts at the first `attach`, and ends at `stop` or when this object is garbage-collected.

    It outlives a transport, so a resume does not start another. A forked process starts its own.
    """

    def __init__(self) -> None:
        self._running: tuple[int, ChildProcess, weakref.finalize] | None = None

    def attach(self, end: socket.socket) -> None:
        """Have the receiver serve a transport on this socket."""
        if not self._running or self._running[0] != os.getpid():
            # The token travels on the socket, so it need not be visible in the receiver's environment.
            inherited = {name: value for name, value in os.environ.items() if name != "BATCHSERVER_TOKEN"}
            child = ChildProcess(_MAIN, environment={**inherited, **ONE_THREAD, **_MALLOC_SETTINGS})
            self._running = os.getpid(), child, weakref.finalize(self, _end, child, os.getpid())
        _, child, _ = self._running
        send_handle(child.connection, end.fileno(), child.pid)

    def stop(self) -> str:
        """End the receiver, and return how it ended, in words that can follow its name."""
        running, self._running = self._running, None
        status = running[2]() if running else None
        return "could not be started" if status is None else cause_of_death(status)


def _end(child: ChildProcess, parent: int) -> int | None:
    return child.close() if parent == os.getpid() else None
