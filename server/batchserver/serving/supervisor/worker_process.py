"""The supervisor's handle on one worker process, and the events that the handle posts."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import psutil

from batchproto.processes import ChildProcess
from batchserver.core.runtime.processes import worker_environment
from batchserver.serving.crashes import CurrentRecord
from batchserver.serving.messages import RecordName, Start, ToSupervisor, ToWorker
from batchserver.telemetry.counters import Gauges

# It is given by name, so that the supervisor does not wait for the imports of a worker.
_MAIN = "batchserver.serving.worker.main:run_worker"
# An idle process also uses a little memory and I/O, so a smaller increase does not count as work.
_SIGN_OF_WORK_BYTES = 1 << 20


@dataclass(frozen=True)
class WorkerMessage:
    worker: "WorkerProcess"
    message: ToSupervisor


@dataclass(frozen=True)
class WorkerEnded:
    """The last event that is posted for a worker."""

    worker: "WorkerProcess"
    status: int


WorkerEvent = WorkerMessage | WorkerEnded


@dataclass(frozen=True)
class WorkerDeath:
    """Why a worker died or was killed, and the record that gets a strike for it."""

    reason: str
    culprit: RecordName | None = None


class WorkerProcess:
    """Its own threads only send messages and `post` events. Only the pool's thread changes its attributes."""

    def __init__(
        self,
        start: Start,
        post: Callable[[WorkerEvent], None],
        environment: Mapping[str, str],
        folder: str | None,
    ) -> None:
        self.index = start.index
        self.private_target = start.endpoint.private_target
        self.is_ready = False
        self.opening_since: float | None = None
        """When the worker was told to open the datasets."""
        self.heard_at = time.monotonic()
        self.gauges = Gauges()
        self.killed_for: WorkerDeath | None = None
        self.current_record = CurrentRecord(start.crash_fd, start.index)
        self._most_work = 0
        self._post = post
        self._outbox: queue.SimpleQueue[ToWorker | None] = queue.SimpleQueue()
        self._child = ChildProcess(
            _MAIN,
            environment=worker_environment(start.memory.share, environment),
            folder=folder,
            shared_fds=[start.crash_fd, start.oversize_fd, *start.cache_fds.values(), *start.other_fds],
        )
        self.send(start)
        self._thread = threading.Thread(target=self._run_until_exit, name=f"worker-{self.index}", daemon=True)
        self._thread.start()

    def send(self, message: ToWorker) -> None:
        """Queue a message for the worker. This never blocks, even if the worker is frozen."""
        self._outbox.put(message)

    def kill(self, death: WorkerDeath | None = None) -> None:
        self.killed_for = self.killed_for or death
        self._child.kill()

    def join(self, timeout: float) -> None:
        """Wait until the worker has ended and its connection is closed."""
        self._thread.join(timeout)

    def has_advanced(self) -> bool:
        """Return whether the starting worker has done any work since the last call.

        Users' code does not report its progress. But code that loads, lists or downloads allocates memory
        or does I/O, while code that waits or spins does neither.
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

    def _run_until_exit(self) -> None:
        sender = threading.Thread(target=self._send_all, daemon=True)
        receiver = threading.Thread(target=self._receive_all, daemon=True)
        sender.start()
        receiver.start()
        status = self._child.wait()
        # Post the worker's last messages before `WorkerEnded`.
        receiver.join(1)
        self._post(WorkerEnded(self, status))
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
                self._post(WorkerMessage(self, self._child.connection.recv()))


def _work_done(process: psutil.Process) -> int:
    """Return the process's resident bytes plus, on Linux, the bytes that it has read and written."""
    work = process.memory_info().rss
    with contextlib.suppress(AttributeError, psutil.AccessDenied):
        counters = process.io_counters()
        work += counters.read_chars + counters.write_chars
    return work
