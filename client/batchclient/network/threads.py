"""A pool of threads for blocking calls.

`ThreadPoolExecutor` does not fit: its threads never end while idle, and the interpreter waits for them at
exit, even if they are blocked in a call.
"""

import queue
import threading
from collections.abc import Callable

IDLE_SECONDS = 0.5
NAME = "batchclient"


class DaemonThreads:
    """Runs each job at once, in an idle thread or a new one.

    Threads end after `IDLE_SECONDS` without a job.
    """

    def __init__(self) -> None:
        self.running: set[threading.Thread] = set()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def start(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if not self._idle.acquire(blocking=False):
            thread = threading.Thread(target=self._work, name=NAME, daemon=True)
            self.running.add(thread)
            thread.start()

    def close(self) -> None:
        """Make each thread end after its current job."""
        for _ in list(self.running):
            self._jobs.put(None)

    def _work(self) -> None:
        try:
            while job := self._next_job():
                job()
                # The job may refer to a batch, which must not stay alive while this thread is idle.
                del job
                self._idle.release()
        finally:
            self.running.discard(threading.current_thread())

    def _next_job(self) -> Callable[[], None] | None:
        while True:
            try:
                return self._jobs.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                # If the semaphore is taken, `start` has just queued a job for this thread, so keep waiting.
                if self._idle.acquire(blocking=False):
                    return None
