"""A sign of life from long work, such as a scan, by which an advancing start is told from a hung one."""

import contextlib
import threading
import time
from multiprocessing.connection import Connection

# On a busy machine, even an import can go some seconds without a sign of work.
LEAST_START_PATIENCE_SECONDS = 10

_count = 0


def note_activity() -> None:
    """Call it after each step of the work. It is cheap enough for every record."""
    global _count
    # Racing threads may lose a step, which does no harm: only a change is looked for.
    _count += 1


def activity() -> int:
    """A number that changes whenever work in this process has advanced."""
    return _count


class Reporter:
    """A child process's side of a pipe, on which heartbeats go between its messages."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def start_heartbeats(self, heartbeat: object, seconds: float) -> None:
        """Send `heartbeat` after every interval in which this process's work has advanced."""
        threading.Thread(target=self._beat, args=(heartbeat, seconds), name="heartbeat", daemon=True).start()

    def _beat(self, heartbeat: object, seconds: float) -> None:
        reported = activity()
        with contextlib.suppress(OSError):
            while True:
                time.sleep(seconds)
                if activity() != reported:
                    reported = activity()
                    self.send(heartbeat)
