"""Tracks what each of a worker's threads is working on, to name a record that crashes or hangs the worker.

The record that is being computed is written to memory that the supervisor can read (see
`serving/crashes.py`), because the worker may die on it, or hang while holding the GIL. A thread that waits
for storage does not hold the GIL, so the worker times its reads itself.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from batchserver.core.errors import BuildFailed
from batchserver.core.runtime.activity import activity
from batchserver.serving.crashes import STRIKES, CurrentRecord
from batchserver.serving.memory.admission import MAX_ADMITTED, WorkerFull
from batchserver.serving.messages import Crashes, RecordName

# A cancelled request is no longer admitted, but may still be blocked in a read. This limits how many can be.
_MAX_READS = 2 * MAX_ADMITTED
# A longer gap between two checks means that the process was suspended, which must not count against reads.
_LONGEST_GAP_SECONDS = 2


@dataclass(eq=False)
class WatchedRead:
    """One thread's wait for storage."""

    dataset: str
    name: str | None = None
    """The file that the thread waits for, if it is known."""
    seconds: float = 0
    """How long the thread has been seen waiting for that one file."""


class RecordWatch:
    """Thread-safe."""

    def __init__(self, current: CurrentRecord) -> None:
        self.crashes = Crashes([], {})
        """The supervisor's latest message about crashes."""
        self._current = current
        self._lock = threading.Lock()
        self._cleared: set[RecordName] = set()
        self._reads: set[WatchedRead] = set()
        self._checked_at = time.monotonic()
        self._activity_seen = activity()

    def computing(self, dataset: str, record: str | None) -> None:
        """Publish the record that is about to be computed, or None for `collate`.

        Only the thread that has the turn may call this. It raises for a record with too many strikes.
        """
        self._check_strikes(dataset, record)
        self._current.set(dataset, record)

    def stop_computing(self) -> None:
        self._current.clear()

    @contextmanager
    def reading(self, read: WatchedRead) -> Iterator[None]:
        """Time the block as a wait for storage."""
        self.waiting_for(read, None)
        with self._lock:
            if len(self._reads) >= _MAX_READS:
                raise WorkerFull
            self._reads.add(read)
        try:
            yield
        finally:
            with self._lock:
                self._reads.remove(read)

    def waiting_for(self, read: WatchedRead, name: str | None) -> None:
        """Restart the read's timer for the next file. Raises for a record with too many strikes."""
        self._check_strikes(read.dataset, name)
        read.seconds = 0
        read.name = name

    def find_hung_read(self, limit: float) -> RecordName | None:
        """Return a read that has waited over `limit` seconds. One thread must call this every second."""
        now = time.monotonic()
        gap = min(now - self._checked_at, _LONGEST_GAP_SECONDS)
        self._checked_at = now
        # Reads may be waiting for a large shard that is still being downloaded or unpacked.
        has_advanced = activity() != self._activity_seen
        self._activity_seen = activity()
        with self._lock:
            reads = list(self._reads)
        for read in reads:
            # A read may have begun just now, so this gap counts against it only at the next check.
            if read.seconds > limit:
                return RecordName(read.dataset, read.name)
            read.seconds = 0 if has_advanced else read.seconds + gap
        return None

    def served(self, dataset: str, records: Iterable[str]) -> None:
        """Note that these records were served successfully, which clears any strikes against them."""
        if suspects := self.crashes.strikes:
            names = {RecordName(dataset, record) for record in records}
            with self._lock:
                self._cleared |= names.intersection(suspects)

    def take_cleared_records(self) -> list[RecordName]:
        with self._lock:
            cleared = list(self._cleared)
            self._cleared.clear()
        return cleared

    def _check_strikes(self, dataset: str, record: str | None) -> None:
        strikes = self.crashes.strikes
        if strikes and strikes.get(RecordName(dataset, record), 0) >= STRIKES:
            raise BuildFailed(
                f"record {record} has killed or hung {STRIKES} workers; add it to datasets.{dataset}.deny "
                "(or source.exclude for evaluation) and restart the servers"
            )
