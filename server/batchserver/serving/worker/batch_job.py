"""Makes one batch in a worker. Its reads overlap with other requests, but only one request computes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchserver.datasets import Dataset
from batchserver.datasets.batches.building import Built
from batchserver.datasets.batches.loading import Fetched
from batchserver.datasets.batches.observer import Observer
from batchserver.serving.memory.admission import Admission, Ticket
from batchserver.serving.worker.watch import RecordWatch, WatchedRead

# A read that takes longer is probably waiting for storage. A quick one can wait 5 ms for the GIL alone.
_HEAD_START_SECONDS = 0.01


class BatchJob(Observer):
    """Observes the dataset for one request, on that request's thread.

    It tells the `RecordWatch` which record is being read or computed, stops at the next record once the
    request is cancelled, and gives up the turn to compute while it waits for storage.
    """

    def __init__(self, dataset: Dataset, ticket: Ticket, admission: Admission, watch: RecordWatch) -> None:
        self.dataset = dataset
        self.ticket = ticket
        self.read_seconds = 0.0
        self.compute_seconds = 0.0
        self._admission = admission
        self._watch = watch
        self._turn_began_at: float | None = None
        self._read = WatchedRead(dataset.name)
        self._record: str | None = None
        """The record that the pipeline worked on last, or None once it collates."""

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for this worker's turn to compute, and hold it during the block."""
        try:
            self._take_turn()
            yield
        finally:
            self._end_turn()

    def build(self, fetched: Fetched) -> Built:
        """Build the batch. The caller must be inside `turn`."""
        built = self.dataset.build(fetched, self)
        self._watch.served(self.dataset.name, (record.full_name for record in fetched.records))
        return built

    @contextmanager
    def reading(self, record: str | None = None) -> Iterator[None]:
        had_turn = self._turn_began_at is not None
        if had_turn:
            self._end_turn()
        began_at = time.perf_counter()
        try:
            with self._watch.reading(self._read):
                if record:
                    self.before_file(record)
                yield
        finally:
            self.read_seconds += time.perf_counter() - began_at
            # The turn is taken back after a failure too, because the pipeline may catch it and continue.
            if had_turn:
                self._take_turn()
                self._watch.computing(self.dataset.name, self._record)

    def before_lookup(self) -> None:
        self.ticket.check()
        self._watch.waiting_for(self._read, None)

    def before_file(self, name: str) -> None:
        self.ticket.check()
        self._watch.waiting_for(self._read, name)

    def before_record(self, name: str) -> None:
        self.ticket.check()
        self._record = name
        self._watch.computing(self.dataset.name, name)

    def before_collate(self) -> None:
        self.ticket.check()
        self._record = None
        self._watch.computing(self.dataset.name, None)

    def _take_turn(self) -> None:
        self._admission.take_turn(self.ticket)
        self._turn_began_at = time.perf_counter()

    def _end_turn(self) -> None:
        if self._turn_began_at is not None:
            self.compute_seconds += time.perf_counter() - self._turn_began_at
            self._turn_began_at = None
            self._watch.stop_computing()
        self._admission.end_turn(self.ticket)


class Stagger:
    """Starts the jobs' reads one after another, so that they overlap only if they are slow. Thread-safe.

    A read from the page cache is CPU work. Dozens at once compete for the GIL, which wastes CPU and makes
    each look slow. A client would conclude that the storage is slow, and send even more requests.
    """

    def __init__(self, head_start: float = _HEAD_START_SECONDS) -> None:
        self._head_start = head_start
        self._line = threading.Lock()
        self._last_has_ended = threading.Event()
        self._head_start_ends_at = 0.0

    @contextmanager
    def read(self) -> Iterator[None]:
        """Enter the block once the previous read has ended or has had its head start."""
        has_ended = threading.Event()
        with self._line:
            self._last_has_ended.wait(self._head_start_ends_at - time.monotonic())
            self._last_has_ended = has_ended
            self._head_start_ends_at = time.monotonic() + self._head_start
        try:
            yield
        finally:
            has_ended.set()
