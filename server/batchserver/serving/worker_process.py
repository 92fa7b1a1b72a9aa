"""The supervisor's handle on one worker."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import psutil

from batchserver.core.runtime.processes import ChildProcess, worker_environment
from batchserver.serving import worker
from batchserver.serving.crashes import CurrentRecord
from batchserver.serving.messages import RecordName, Start, ToSupervisor, ToWorker
from batchserver.telemetry.counters import Gauges

# Less than this may be the traffic of an idle process.
_SIGN_OF_WORK_BYTES = 1 << 20


@dataclass(frozen=True)
class Said:
    worker: "WorkerProcess"
    message: ToSupervisor


@dataclass(frozen=True)
class Ended:
    """The last event of a worker."""

    worker: "WorkerProcess"
    status: int


@dataclass(frozen=True)
class Verdict:
    """Why the supervisor killed a worker."""

    reason: str
    culprit: RecordName | None = None


class WorkerProcess:
    """Its threads only carry messages and `post` events. Its attributes belong to the supervisor's thread."""

    def __init__(
        self,
        start: Start,
        post: Callable[[Said | Ended], None],
        environment: Mapping[str, str] = os.environ,
        folder: str | None = None,
    ) -> None:
        self.index = start.index
        self.private_target = start.private_target
        self.is_ready = False
        self.opening_since: float | None = None
        """When it was told to open the datasets."""
        self.heard_at = time.monotonic()
        self.gauges = Gauges()
        self.verdict: Verdict | None = None
        self.current_record = CurrentRecord(start.crash_fd, start.index)
        self._most_work = 0
        self._post = post
        self._outbox: queue.SimpleQueue[ToWorker | None] = queue.SimpleQueue()
        self._child = ChildProcess(
            worker.main,
            environment=worker_environment(start.memory.share, environment),
            folder=folder,
            shared_fds=[start.crash_fd, start.oversize_fd, *start.cache_fds.values()],
        )
        self.send(start)
        threading.Thread(target=self._attend, name=f"worker-{self.index}", daemon=True).start()

    def send(self, message: ToWorker) -> None:
        """Never blocks, even if the worker is frozen."""
        self._outbox.put(message)

    def kill(self, verdict: Verdict | None = None) -> None:
        self.verdict = self.verdict or verdict
        self._child.kill()

    def has_advanced(self) -> bool:
        """Whether its start shows new signs of work since the last call.

        A user's code does not report its progress. But code that loads, lists or downloads takes up memory
        or moves bytes through files, while code that waits or spins does neither.
        """
        try:
            process = psutil.Process(self._child.pid)
            work = sum(map(_work_done, [process, *process.children(recursive=True)]))
        except psutil.Error:
            return False
        if work < self._most_work + _SIGN_OF_WORK_BYTES:
            return False
        self._most_work = work
        return True

    def _attend(self) -> None:
        sender = threading.Thread(target=self._send_all, daemon=True)
        receiver = threading.Thread(target=self._receive_all, daemon=True)
        sender.start()
        receiver.start()
        status = self._child.wait()
        # Its last words come before its end.
        receiver.join(1)
        self._post(Ended(self, status))
        self._outbox.put(None)
        sender.join()
        receiver.join()
        self._child.close()

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._child.connection.send(message)

    def _receive_all(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._post(Said(self, self._child.connection.recv()))


def _work_done(process: psutil.Process) -> int:
    """The bytes that it holds, and on Linux those that it has read and written."""
    work = process.memory_info().rss
    with contextlib.suppress(AttributeError, psutil.AccessDenied):
        counters = process.io_counters()
        work += counters.read_chars + counters.write_chars
    return work
