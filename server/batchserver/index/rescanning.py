"""Scans single parts of an open snapshot again, to repair a table or to check a file that has a new stamp."""

import contextlib
import threading
from functools import cached_property

from batchserver.core.errors import BatchServerError
from batchserver.index.scanning.scanner import Scanner
from batchserver.index.scanning.selection import Selector
from batchserver.index.snapshot import Snapshot
from batchserver.index.stored.tables import table_problem
from batchserver.sources.base import Part, Source
from batchserver.sources.families import restamped
from batchserver.sources.join.stored import JoinState

# Many requests may find the same damaged table at once, and one scan is enough.
_repair_lock = threading.RLock()


class Rescanner:
    """Scans the parts of one snapshot on demand. Its methods are thread-safe."""

    def __init__(
        self, snapshot: Snapshot, source: Source, selector: Selector, joins: tuple[JoinState, ...] = ()
    ) -> None:
        """`joins` is needed only if the snapshot does not have its findings yet."""
        self._joins = joins or snapshot.joins
        self._files = snapshot.files
        self._manifest = snapshot.manifest
        self._source = source
        self._selector = selector

    def gives_same_records(self, part_number: int, part: Part) -> bool:
        """Whether `part`, which has its file's current stamp, still gives the snapshot's table."""
        _, table = self._manifest.part(part_number)
        return self._scanner.scan(part).table == table

    def repair(self, part_number: int) -> bool:
        """Write a part's table again if it is damaged or missing, and return whether it is now intact.

        This succeeds only if the part still has the same records and `index_dir` is writable.
        """
        part, table = self._manifest.part(part_number)
        counts = self._manifest.counts(part_number)
        with _repair_lock:
            if table_problem(self._files, table, counts) is None:
                return True
            if self._files.why_read_only():
                return False
            with contextlib.suppress(BatchServerError):
                # A table is named by its content, so a part that has changed cannot overwrite this one.
                self._scanner.variant(reuses=False).scan(restamped(self._source, part))
            return table_problem(self._files, table, counts) is None

    @cached_property
    def _scanner(self) -> Scanner:
        """The scanner stores its scans if it can, so that other workers need not repeat them."""
        scanner = Scanner(self._files, self._source, self._selector).joined(self._joins)
        return scanner.variant(reuses=True, stores=self._files.why_read_only() is None)
