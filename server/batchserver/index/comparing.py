"""How a source differs from its stored snapshot."""

from collections.abc import Iterator, Mapping, Sequence

from batchserver.core.digests import canonical_json
from batchserver.index.files import IndexFiles
from batchserver.index.manifest import Manifest
from batchserver.index.scanning import Scan, Scanner, ScanNotes
from batchserver.index.tables import Table, table_name, table_problem
from batchserver.sources.base import Part

MAX_LINES_PER_PART = 100


def differences(
    files: IndexFiles, manifest: Manifest, scanner: Scanner, parts: Sequence[Part], scans: Sequence[Scan]
) -> Iterator[str]:
    """A line for each. Parts that give no record on either side are no difference."""
    unmatched = {manifest.part(number)[0].name: number for number in range(manifest.part_count)}
    moves = []
    for number, (part, scan) in enumerate(zip(parts, scans, strict=True)):
        old_number = unmatched.pop(part.name, None)
        if old_number is None:
            if scan.counts:
                yield f"{part.name}: is new, with {sum(count for _, count in scan.counts)} records"
            continue
        if old_number != number and manifest.counts(old_number):
            moves.append(f"{part.name}: is now part {number}, and was part {old_number}")
        yield from _part_differences(files, manifest, old_number, scanner, part, scan)
    yield from (f"{name}: is gone" for name, number in unmatched.items() if manifest.counts(number))
    # One new part moves all that follow it, so only the first move is named.
    if len(moves) == 1:
        yield moves[0]
    elif moves:
        yield f"{moves[0]}; {len(moves) - 1} more parts moved"


def _part_differences(
    files: IndexFiles, manifest: Manifest, old_number: int, scanner: Scanner, part: Part, scan: Scan
) -> Iterator[str]:
    old_part, table = manifest.part(old_number)
    counts = manifest.counts(old_number)
    if counts and old_part.size != part.size:
        yield f"{part.name}: has {part.size} bytes, and had {old_part.size}"
    if counts and (problem := table_problem(files, table, counts)):
        yield f"{part.name}: {files.complaint(table_name(table), problem)}"
    elif table != scan.table:
        old_records = Table(files, table).records(counts) if counts else ()
        old = {name: (bucket, stored) for bucket, name, *stored in old_records}
        lines = list(_record_differences(old, scanner, part)) or [f"{part.name}: its records moved"]
        yield from lines[:MAX_LINES_PER_PART]
        if len(lines) > MAX_LINES_PER_PART:
            yield f"{part.name}: {len(lines) - MAX_LINES_PER_PART} more records differ"


def _record_differences(old: Mapping[str, object], scanner: Scanner, part: Part) -> Iterator[str]:
    records = scanner.selected(part, ScanNotes())
    new = {name: (bucket, stored) for bucket, name, *stored in records}
    for name, record in new.items():
        if name not in old:
            yield f"{name}: is new"
        elif canonical_json(old[name]) != canonical_json(record):  # Storing turns tuples into lists.
            yield f"{name}: has changed"
    yield from (f"{name}: is gone" for name in old if name not in new)
