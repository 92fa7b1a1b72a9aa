"""Scans single parts of an open snapshot again, to repair a table or to check a file that has a new stamp."""

import math
import threading
from functools import cached_property

from batchserver.index.repair import repair_table
from batchserver.index.scanning import Scanner
from batchserver.index.selection import Selection, Selector
from batchserver.index.snapshot import Snapshot
from batchserver.sources.base import Part, Source


class Rescanner:
    """Thread-safe."""

    def __init__(self, snapshot: Snapshot, source: Source, selector: Selector) -> None:
        self._files = snapshot.files
        self._manifest = snapshot.manifest
        self._source = source
        self._selector = selector

    def gives_same_records(self, part_number: int, part: Part) -> bool:
        """Whether `part`, which has today's stamp, gives the table that the snapshot has for that number."""
        _, table = self._manifest.part(part_number)
        return self._scanner.scan(part, threading.Event()).table == table

    def repair(self, part_number: int) -> bool:
        return repair_table(self._scanner, self._manifest, part_number)

    @cached_property
    def _scanner(self) -> Scanner:
        """It stores its scans if it can, so that other workers need not repeat them."""
        selection = Selection(self._source, self._selector, self._files.options)
        stores = self._files.why_read_only() is None
        return Scanner.of(
            self._files, self._source, selection, reuses=True, stores=stores, stuck_seconds=math.inf
        )
