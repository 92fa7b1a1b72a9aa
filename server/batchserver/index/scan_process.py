"""A child process that scans parts.

The parent sends the scanner, and the child answers once it has unpickled it. Then each part that the parent
sends is answered by any number of heartbeats, and one outcome.
"""

import contextlib
import enum
import threading
from multiprocessing.connection import Connection

from batchserver.core.activity import Reporter, note_activity
from batchserver.core.errors import BatchServerError, ReadError
from batchserver.core.processes import ChildProcess, cause_of_death
from batchserver.index.scanning import Scan, Scanner, Stopped
from batchserver.sources.base import Part

_POLL_SECONDS = 0.1


class _Signal(enum.Enum):
    READY = enum.auto()
    ADVANCED = enum.auto()
    """The heartbeat. It is sent only if the scan has moved on since the last one."""
    BUG = enum.auto()
    """The scan raised an error that is not ours. The parent should meet it again, with its traceback."""


class ScanProcess:
    def __init__(self) -> None:
        self._child = ChildProcess(_serve)
        self._connection = self._child.connection

    def adopt(self, scanner: Scanner) -> bool:
        """False if the scanner cannot travel, as when its pipeline is defined in the main module."""
        try:
            self._connection.send(scanner)
            return self._connection.recv() is _Signal.READY
        except Exception:
            return False

    def scan(self, part: Part, stop: threading.Event) -> Scan | None:
        """None if the caller should scan the part itself."""
        try:
            self._connection.send(part)
            outcome = self._outcome(stop)
        except (EOFError, OSError):
            raise ReadError(
                f"the process that scanned {part.name} {cause_of_death(self._child.wait())}; "
                "check that file and the machine's memory"
            ) from None
        if isinstance(outcome, BatchServerError):
            raise outcome
        return outcome if isinstance(outcome, Scan) else None

    def _outcome(self, stop: threading.Event) -> object:
        while not stop.is_set():
            if self._connection.poll(_POLL_SECONDS):
                message = self._connection.recv()
                note_activity()
                if message is not _Signal.ADVANCED:
                    return message
        raise Stopped

    def close(self) -> None:
        self._child.close()


def _serve(connection: Connection) -> None:
    """The child's side."""
    try:
        scanner: Scanner = connection.recv()
    except Exception:
        return
    reporter = Reporter(connection)
    with contextlib.suppress(EOFError, OSError):
        reporter.send(_Signal.READY)
        reporter.start_heartbeats(_Signal.ADVANCED, _POLL_SECONDS)
        while True:
            reporter.send(_outcome_of(scanner, connection.recv()))


def _outcome_of(scanner: Scanner, part: Part) -> Scan | BatchServerError | _Signal:
    try:
        return scanner.scan(part, stop=threading.Event())  # The parent stops a child by killing it.
    except BatchServerError as error:
        return error
    except Exception:
        return _Signal.BUG
