"""A child process that scans parts.

It is not started by `multiprocessing`, which would run the main module again: that may be a trainer's script.
"""

import os
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from batchserver.core.errors import BatchServerError, ReadError
from batchserver.index.scanning import Scan, Scanner
from batchserver.sources.base import Part

_POLL_SECONDS = 0.1


class ScanProcess:
    def __init__(self) -> None:
        self._connection, far_end = Pipe()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({far_end.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[far_end.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent
            )

    def adopt(self, scanner: Scanner) -> bool:
        """False if the scanner cannot travel, as when its pipeline is defined in the main module."""
        try:
            self._connection.send(scanner)
            return self._connection.recv()
        except Exception:
            return False

    def scan(self, part: Part, stop: threading.Event) -> Scan | None:
        """None if the build was stopped, or a fault arose that is best met again with its traceback."""
        try:
            self._connection.send(part)
            while not self._connection.poll(_POLL_SECONDS):
                if stop.is_set():
                    return None
            outcome = self._connection.recv()
        except (EOFError, OSError):
            raise ReadError(
                f"the process that scanned {part.name} ended with status {self._process.wait()}; "
                "check that file and the machine's memory"
            ) from None
        if isinstance(outcome, BatchServerError):
            raise outcome
        return outcome

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._connection.close()


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    try:
        scanner: Scanner = connection.recv()
    except Exception:
        return
    never = threading.Event()
    try:
        connection.send(True)
        while True:
            part = connection.recv()
            outcome: Scan | BatchServerError | None
            try:
                outcome = scanner.scan(part, never)
            except BatchServerError as error:
                outcome = error
            except Exception:
                outcome = None
            connection.send(outcome)
    except (EOFError, OSError):
        return
