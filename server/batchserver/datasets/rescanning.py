"""Scans single parts of a snapshot again while it is being served."""

import dataclasses
import math
import threading
from collections.abc import Sequence

from batchserver.core.errors import BatchServerError
from batchserver.index.files import Unusable
from batchserver.index.scanning import Scanner
from batchserver.index.selection import Selection, Selector
from batchserver.index.snapshot import Snapshot
from batchserver.index.tables import table_problem
from batchserver.sources.base import Part, Source


class Rescanner:
    """Thread-safe."""

    def __init__(self, snapshot: Snapshot, source: Source, selector: Selector) -> None:
        self._snapshot = snapshot
        self._source = source
        self._selector = selector
        self._scanner: Scanner | None = None
        self._lock = threading.Lock()
        self._repairing = threading.Lock()

    def gives_same_records(self, part_number: int, part: Part) -> bool:
        """Whether `part`, which has today's stamp, gives the table that the snapshot has for that number."""
        _, table = self._snapshot.manifest.part(part_number)
        return self._open_scanner().scan(part, threading.Event()).table == table

    def repair(self, numbers: Sequence[int]) -> bool:
        """Write again the damaged or missing tables of these records. Returns whether all can now be read."""
        with self._repairing:
            return all(map(self._repair_part, {self._snapshot.locate(int(number))[1] for number in numbers}))

    def _repair_part(self, part_number: int) -> bool:
        manifest = self._snapshot.manifest
        part, table = manifest.part(part_number)

        def problem() -> Unusable | None:
            return table_problem(self._snapshot.files, table, manifest.counts(part_number))

        if problem() is None:
            return True
        try:
            scanner = dataclasses.replace(self._open_scanner(), reuses=False)
            scanner.scan(self._source.restamped(part), threading.Event())
        except BatchServerError:
            return False
        return problem() is None

    def _open_scanner(self) -> Scanner:
        with self._lock:
            if self._scanner is None:
                files = self._snapshot.files
                selection = Selection(self._source, self._selector, files.options)
                stores = files.why_read_only() is None
                self._scanner = Scanner.of(
                    files, self._source, selection, reuses=True, stores=stores, stuck_seconds=math.inf
                )
            return self._scanner
