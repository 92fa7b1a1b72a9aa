"""A worker's side of finding the records that kill or hang it: what each of its threads is busy with.

The record that is being computed is written where the supervisor sees it, since the worker may die on it or
hang with the interpreter's lock. A thread that reads holds no such lock, so the worker times reads itself.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from batchserver.core.errors import BuildFailed
from batchserver.core.runtime.activity import activity
from batchserver.serving.crashes import STRIKES, CurrentRecord
from batchserver.serving.memory.admission import MAX_ADMITTED, Full
from batchserver.serving.messages import Crashes, RecordName

# A cancelled request has given up its place, but its read may go on. This bounds how many do.
_MAX_READS = 2 * MAX_ADMITTED
# A longer gap between two looks means that the process was paused, which is no fault of its reads.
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
        self._current = current
        self._lock = threading.Lock()
        self._crashes = Crashes([], {})
        self._acquitted: set[RecordName] = set()
        self._reads: set[WatchedRead] = set()
        self._looked_at = time.monotonic()
        self._activity_seen = activity()

    def hear_of(self, crashes: Crashes) -> None:
        self._crashes = crashes

    def crash_messages(self) -> list[str]:
        return self._crashes.messages

    def computing(self, dataset: str, record: str | None) -> None:
        """For the thread that has the turn, before each record. Refuses one that has had its strikes."""
        self._check(dataset, record)
        self._current.set(dataset, record)

    def stop_computing(self) -> None:
        self._current.clear()

    @contextmanager
    def reading(self, read: WatchedRead) -> Iterator[None]:
        """Time the block as a wait for storage."""
        self.waiting_for(read, None)
        with self._lock:
            if len(self._reads) >= _MAX_READS:
                raise Full
            self._reads.add(read)
        try:
            yield
        finally:
            with self._lock:
                self._reads.remove(read)

    def waiting_for(self, read: WatchedRead, name: str | None) -> None:
        """Restart the read's timer for the next file. Refuses a record that has had its strikes."""
        self._check(read.dataset, name)
        read.seconds = 0
        read.name = name

    def find_hung_read(self, limit: float) -> RecordName | None:
        """A read that has waited for over `limit` seconds. One thread must call this about once a second."""
        now = time.monotonic()
        gap = min(now - self._looked_at, _LONGEST_GAP_SECONDS)
        self._looked_at = now
        # Reads may be waiting for a large shard that is still being downloaded or unpacked.
        has_advanced = activity() != self._activity_seen
        self._activity_seen = activity()
        with self._lock:
            reads = list(self._reads)
        for read in reads:
            # A read may have begun just now, so this gap counts against it only at the next look.
            if read.seconds > limit:
                return RecordName(read.dataset, read.name)
            read.seconds = 0 if has_advanced else read.seconds + gap
        return None

    def served(self, dataset: str, records: Iterable[str]) -> None:
        """These records did no harm, whatever was suspected of them."""
        if suspects := self._crashes.strikes:
            names = {RecordName(dataset, record) for record in records}
            with self._lock:
                self._acquitted |= names.intersection(suspects)

    def take_acquitted(self) -> list[RecordName]:
        with self._lock:
            acquitted = list(self._acquitted)
            self._acquitted.clear()
        return acquitted

    def _check(self, dataset: str, record: str | None) -> None:
        strikes = self._crashes.strikes
        if strikes and strikes.get(RecordName(dataset, record), 0) >= STRIKES:
            raise BuildFailed(
                f"record {record} has killed or hung {STRIKES} workers; add it to datasets.{dataset}.deny "
                "(or source.exclude for evaluation) and restart the servers"
            )
