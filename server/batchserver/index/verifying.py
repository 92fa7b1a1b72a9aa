"""`batchserver index --verify`: scans a source again, and lists how it differs from its stored snapshot."""

from collections.abc import Iterator, Sequence
from itertools import islice

from batchserver.core.digests import canonical_json
from batchserver.core.runtime.threads import map_in_threads
from batchserver.index.presence import main_files
from batchserver.index.scanning.pool import ScanProgress, scan_parts
from batchserver.index.scanning.scanner import Scanner, ScanNotes
from batchserver.index.snapshot import Snapshot, SnapshotSummary
from batchserver.index.stored.documents import Scan
from batchserver.index.stored.files import UnusableFile
from batchserver.index.stored.manifest import Manifest, fingerprint_of, manifest_name
from batchserver.index.stored.tables import PartTable, table_name, table_problem
from batchserver.sources.base import Part, Source
from batchserver.sources.families import ListedSource
from batchserver.storage.base import Store

_MAX_LINES_PER_PART = 100
_FILES_CHECKED_AT_ONCE = 1024


def differences(scanner: Scanner, progress: ScanProgress | None) -> list[str]:
    """Return a line for each difference from the pinned or the last built snapshot. Nothing is written."""
    source, files = scanner.source, scanner.files
    fingerprint = source.pin
    if not fingerprint and (build := scanner.builds.latest()):
        fingerprint = build.fingerprint
    if not fingerprint:
        return [f"no index of this source is stored in {files.url}; run without --verify first"]
    try:
        manifest = Manifest(files, fingerprint)
    except UnusableFile as problem:
        return [files.describe_problem(manifest_name(fingerprint), problem)]

    parts = source.parts({})
    scans = scan_parts(scanner.variant(reuses=False, stores=False), parts, progress)
    lines = list(_compare_parts(scanner, manifest, parts, scans))
    if not lines and fingerprint_of(source.version, parts, scans) != fingerprint:
        lines.append(f"snapshot {fingerprint} was made with another `version` than {source.version!r}")
    if not lines and isinstance(source, ListedSource):
        missing = _missing_files(source, Snapshot(files, manifest, SnapshotSummary(fingerprint, {})))
        lines += _limited(missing, "", "files are missing")
    return lines


def _compare_parts(
    scanner: Scanner, manifest: Manifest, parts: Sequence[Part], scans: Sequence[Scan]
) -> Iterator[str]:
    """A part that has no records on either side does not count as a difference."""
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
        yield from _compare_part(scanner, manifest, old_number, part, scan)
    yield from (f"{name}: is gone" for name, number in unmatched.items() if manifest.counts(number))
    # One new part moves all the parts after it, so only the first move is named.
    if moves:
        yield moves[0] + (f"; {len(moves) - 1} more parts moved" if len(moves) > 1 else "")


def _compare_part(
    scanner: Scanner, manifest: Manifest, old_number: int, part: Part, scan: Scan
) -> Iterator[str]:
    files = scanner.files
    old_part, table = manifest.part(old_number)
    counts = manifest.counts(old_number)
    if counts and old_part.size != part.size:
        yield f"{part.name}: has {part.size} bytes, and had {old_part.size}"
    if counts and (problem := table_problem(files, table, counts)):
        yield f"{part.name}: {files.describe_problem(table_name(table), problem)}"
    elif table != scan.table:
        old_records = PartTable(files, table).records(counts) if counts else ()
        old = {name: (bucket, stored) for bucket, name, *stored in old_records}
        new = {name: (bucket, stored) for bucket, name, *stored in scanner.kept_records(part, ScanNotes())}
        lines = _limited(_compare_records(old, new), f"{part.name}: ", "records differ")
        yield from lines or [f"{part.name}: its records moved"]


def _compare_records(old: dict[str, tuple], new: dict[str, tuple]) -> Iterator[str]:
    for name, record in new.items():
        if name not in old:
            yield f"{name}: is new"
        elif canonical_json(old[name]) != canonical_json(record):  # Storing turns tuples into lists.
            yield f"{name}: has changed"
    yield from (f"{name}: is gone" for name in old if name not in new)


def _missing_files(source: Source, snapshot: Snapshot) -> Iterator[str]:
    numbers = range(len(snapshot))
    for start in numbers[::_FILES_CHECKED_AT_ONCE]:
        files = main_files(source, snapshot.entries(numbers[start : start + _FILES_CHECKED_AT_ONCE]))
        yield from filter(None, map_in_threads(_line_if_missing, files))


def _line_if_missing(file: tuple[Store, str]) -> str | None:
    store, name = file
    return None if store.stat(name) else f"{store.url(name)}: is missing"


def _limited(lines: Iterator[str], prefix: str, what: str) -> list[str]:
    """Return the first lines, and one more that counts the others."""
    shown = list(islice(lines, _MAX_LINES_PER_PART))
    if more := sum(1 for _ in lines):
        shown.append(f"{prefix}{more} more {what}")
    return shown
