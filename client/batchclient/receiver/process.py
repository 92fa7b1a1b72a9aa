"""Starts and ends the receiver of one loader."""

import array
import contextlib
import functools
import os
import socket
import sys
import sysconfig
import weakref
from pathlib import Path

import batchproto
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
    if sys.platform != "linux" or hasattr(sys, "frozen"):
        return False
    # In a program that embeds Python, `sys.executable` may be empty, missing, or that program itself.
    program = sys.executable or ""
    return "python" in Path(program).name.lower() and os.access(program, os.X_OK) and _has_segments()


@functools.cache
def _has_segments() -> bool:
    try:
        segment = Segment()
        with open_segment(segment.offer):
            # If the interpreter has raised privileges, root owns its entries in /proc.
            return os.stat("/proc/self/fd").st_uid == os.geteuid()
    except OSError:
        return False


def _import_path() -> list[str]:
    """Return a path on which the receiver finds the modules that the trainer has already imported.

    The trainer may since have changed its directory, or put folders with any names in front of `sys.path`.
    """
    folders = [sysconfig.get_path("stdlib")]
    for entry in sys.path:
        with contextlib.suppress(FileNotFoundError):  # The working directory may have been deleted.
            folders.append(os.path.abspath(entry))
    return [*folders, str(Path(__file__).parents[2]), str(Path(batchproto.__file__).parents[1])]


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
            environment = {**inherited, **ONE_THREAD, **_MALLOC_SETTINGS}
            child = ChildProcess(_MAIN, environment=environment, import_path=_import_path())
            self._running = os.getpid(), child, weakref.finalize(self, _end, child, os.getpid())
        _, child, _ = self._running
        # Unlike `send_handle`, this cannot raise SIGPIPE, which would kill a script that does not ignore it.
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [end.fileno()]))]
        with socket.socket(fileno=os.dup(child.connection.fileno())) as connection:
            connection.sendmsg([b"\1"], rights, socket.MSG_NOSIGNAL)

    @property
    def was_ended_at_exit(self) -> bool:
        return self._running is not None and not self._running[2].alive

    def stop(self) -> str:
        """End the receiver, and return how it ended, in words that can follow its name."""
        running, self._running = self._running, None
        status = running[2]() if running else None
        return "could not be started" if status is None else cause_of_death(status)


def _end(child: ChildProcess, parent: int) -> int | None:
    return child.close() if parent == os.getpid() else None
