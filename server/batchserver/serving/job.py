"""The making of one batch in a worker: reading beside other requests, and computing in turn with them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from batchserver.datasets import Dataset
from batchserver.datasets.building import Built
from batchserver.datasets.loading import Fetched
from batchserver.serving.admission import Admission, Ticket
from batchserver.serving.watch import RecordWatch


class Job:
    """For one thread. It is watched throughout, and a cancellation stops it at its next record."""

    def __init__(self, dataset: Dataset, ticket: Ticket, admission: Admission, watch: RecordWatch) -> None:
        self.dataset = dataset
        self.ticket = ticket
        self.read_seconds = 0.0
        self.compute_seconds = 0.0
        self._admission = admission
        self._watch = watch
        self._turn_began_at: float | None = None

    @contextmanager
    def reading(self) -> Iterator[Callable[[str], None]]:
        """Gives the `reading` argument for `Dataset.fetch`."""
        began_at = time.perf_counter()
        with self._watch.reading(self.dataset.name) as begin:

            def before_file(name: str) -> None:
                self.ticket.check()
                begin(name)

            yield before_file
        self.read_seconds += time.perf_counter() - began_at

    @contextmanager
    def turn(self) -> Iterator[None]:
        try:
            self._take_turn()
            yield
        finally:
            self._end_turn()

    def build(self, fetched: Fetched) -> Built:
        """Call it inside `turn`."""
        built = self.dataset.build(fetched, self._before_record, while_reading=self._reading_in_turn)
        self._watch.served(self.dataset.name, (record.full_name for record in fetched.records))
        return built

    def _before_record(self, name: str) -> None:
        self.ticket.check()
        self._watch.computing(self.dataset.name, name)

    @contextmanager
    def _reading_in_turn(self) -> Iterator[Callable[[str], None]]:
        """Storage may be slow, so other requests compute meanwhile."""
        self._end_turn()
        with self.reading() as before_file:
            yield before_file
        self._take_turn()

    def _take_turn(self) -> None:
        self._admission.take_turn(self.ticket)
        self._turn_began_at = time.perf_counter()

    def _end_turn(self) -> None:
        if self._turn_began_at is not None:
            self.compute_seconds += time.perf_counter() - self._turn_began_at
            self._turn_began_at = None
            self._watch.stop_computing()
        self._admission.end_turn(self.ticket)
