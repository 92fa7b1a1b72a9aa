"""Threads for blocking calls. They are used again, and end when there has been nothing to do for a while."""

import queue
import threading
from collections.abc import Callable

IDLE_SECONDS = 0.5
NAME = "batchclient"


class DaemonThreads:
    """No job waits for another: when all threads are busy, there is one more."""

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
        """Each thread ends after its job."""
        for _ in list(self.running):
            self._jobs.put(None)

    def _work(self) -> None:
        try:
            while job := self._next_job():
                job()
                # The job may refer to a batch, which must not live as long as this thread idles.
                del job
                self._idle.release()
        finally:
            self.running.discard(threading.current_thread())

    def _next_job(self) -> Callable[[], None] | None:
        while True:
            try:
                return self._jobs.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                # If this fails, `start` has just counted on us.
                if self._idle.acquire(blocking=False):
                    return None
