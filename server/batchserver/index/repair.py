"""Repairs a damaged or missing table of a snapshot by scanning its part again."""

import contextlib
import dataclasses
import threading

from batchserver.core.errors import BatchServerError
from batchserver.index.manifest import Manifest
from batchserver.index.scanning import Scanner
from batchserver.index.tables import table_problem

# Many requests may meet the same table at once, and one scan is enough.
_repairing = threading.RLock()


def repair_table(scanner: Scanner, manifest: Manifest, part_number: int) -> bool:
    """Whether the table can be read afterwards. It needs an unchanged part and a writable index."""
    part, table = manifest.part(part_number)

    def is_sound() -> bool:
        return table_problem(scanner.files, table, manifest.counts(part_number)) is None

    with _repairing:
        if is_sound():
            return True
        if scanner.files.why_read_only():
            return False
        with contextlib.suppress(BatchServerError):
            # A table is named by its content, so a part that has changed cannot overwrite this one.
            dataclasses.replace(scanner, reuses=False).scan(scanner.source.restamped(part), threading.Event())
        return is_sound()
