"""Scanning one part into its table."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchproto.doubts import Doubt, Doubts
from batchserver.core.digests import digest_of
from batchserver.core.doubts import collecting
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.runtime.activity import note_activity
from batchserver.index.exclusions import EXCLUDED, Matches
from batchserver.index.files import IndexFiles
from batchserver.index.findings import doubts_from_json, doubts_to_json
from batchserver.index.portion import OUTSIDE_PORTION
from batchserver.index.selection import Selection
from batchserver.index.tables import Counts, TableWriter, counts_from_json, table_name, table_problem
from batchserver.sources.base import (
    FIRST_SCAN_RULES,
    MISSING_FILE,
    NO_IMAGE_SIZE,
    Found,
    IndexEntry,
    LeftOut,
    Part,
    Source,
)

CULPRITS_KEPT = 5
MAX_REASONS = 100

# Pipelines are promised that calls never overlap.
_selector_lock = threading.Lock()


class Stopped(Exception):
    """The build has ended, for a reason that is reported elsewhere."""


class Scan(NamedTuple):
    """What a part's scan gave."""

    table: str
    """The digest of its records."""
    counts: Counts
    left_out: LeftOut
    exclusions_met: Matches
    doubts: Sequence[Doubt] = ()
    rules: int = FIRST_SCAN_RULES
    lost_files: Mapping[str, int | None] = {}
    """The listed files that were missing (None) or damaged (their size). See `Source.file_sizes`."""
    unmet_fields: Sequence[str] = ()
    """The stored fields that `fields` names, and that none of the part's records has."""

    def to_json(self) -> list[Any]:
        return list(self._replace(doubts=doubts_to_json(self.doubts)))

    @classmethod
    def from_json(cls, value: list[Any]) -> "Scan":
        """Earlier releases stored fewer items."""
        scan = cls(*value[: len(cls._fields)])
        return scan._replace(counts=counts_from_json(value[1]), doubts=doubts_from_json(list(scan.doubts)))


@dataclass
class ScanNotes:
    """What a part's scan learns besides its records."""

    left_out: LeftOut = field(default_factory=dict)
    exclusions_met: Matches = field(default_factory=dict)
    unmet_fields: set[str] = field(default_factory=set)
    missing_files: list[str] = field(default_factory=list)
    damaged_files: list[str] = field(default_factory=list)

    def report(self, reason: str, culprit: str) -> None:
        note_activity()
        _tally(self.left_out, reason, 1, [culprit])


def _tally(left_out: LeftOut, reason: str, count: int, culprits: Iterable[str]) -> None:
    if reason not in left_out and len(left_out) >= MAX_REASONS:
        reason = "other reasons"
    before, kept = left_out.get(reason, (0, []))
    if len(kept) < CULPRITS_KEPT:
        kept = [*kept, *culprits][:CULPRITS_KEPT]
    left_out[reason] = (before + count, kept)


def _is_damaged(found: Found, reason: str) -> bool:
    return reason == NO_IMAGE_SIZE or any(isinstance(value, BadRecord) for value in found.metadata.values())


def sum_left_out(scans: Sequence[Scan]) -> LeftOut:
    left_out: LeftOut = {}
    for scan in scans:
        for reason, (count, culprits) in sorted(scan.left_out.items()):
            _tally(left_out, reason, count, culprits)
    return left_out


@dataclass(frozen=True)
class Scanner:
    """Picklable, so that another process can do the work."""

    files: IndexFiles
    source: Source
    selection: Selection
    key: str
    """Of the selection and the source's location. Users' indexes are stored under it, so it is frozen."""
    reuses: bool
    """Whether a stored scan of a part stands for a new one."""
    stores: bool
    stuck_seconds: float

    @classmethod
    def of(
        cls,
        files: IndexFiles,
        source: Source,
        selection: Selection,
        *,
        reuses: bool,
        stores: bool,
        stuck_seconds: float,
    ) -> "Scanner":
        source_class = type(source)
        stored_name = vars(source_class).get("stored_name", source_class.__qualname__)
        key = digest_of([selection.key, stored_name, source.location()])
        return cls(files, source, selection, key, reuses, stores, stuck_seconds)

    def part_key(self, part: Part) -> str:
        return digest_of([self.key, part.name, part.size, part.stamp])

    def is_current(self, part: Part, scan: Scan) -> bool:
        """Whether a stored scan of an unchanged part can stand for a new one."""
        if scan.rules != self.selection.rules:
            return False
        return not scan.lost_files or self.source.file_sizes(part, scan.lost_files) == scan.lost_files

    def scan(self, part: Part, stop: threading.Event) -> Scan:
        note_activity()
        key = self.part_key(part)
        name = f"scans/{key[:2]}/{key}"
        if self.reuses and (stored := self._stored_scan(part, name)):
            return stored
        scan = self._new_scan(part, stop)
        if self.stores:
            self.files.write_document(name, scan.to_json())
        return scan

    def _stored_scan(self, part: Part, name: str) -> Scan | None:
        document = self.files.recall(name)
        if not document:
            return None
        scan = Scan.from_json(document)
        if not self.is_current(part, scan):
            return None
        if scan.counts and not self.files.store.stat(table_name(scan.table)):
            return None
        return scan

    def _new_scan(self, part: Part, stop: threading.Event) -> Scan:
        notes = ScanNotes(unmet_fields=self.selection.renamed_fields())
        doubts = Doubts()
        with closing(TableWriter()) as writer, collecting(doubts):
            for record in self.selected(part, notes):
                if stop.is_set():
                    raise Stopped
                note_activity()
                writer.add(*record)
            digest, counts = writer.finish()
            if self.stores and counts and not self._has_table(digest, counts):
                self.files.write(table_name(digest), writer.pieces(digest, counts))
        lost_files: dict[str, int | None] = dict.fromkeys(notes.missing_files)
        if notes.damaged_files:
            lost_files |= self.source.file_sizes(part, notes.damaged_files)
        return Scan(
            digest,
            counts,
            notes.left_out,
            notes.exclusions_met,
            list(doubts),
            self.selection.rules,
            lost_files,
            sorted(notes.unmet_fields),
        )

    def _has_table(self, digest: str, counts: Counts) -> bool:
        """A sound table is left alone: over NFS, replacing it would break the hosts that have it open."""
        return not self.files.is_remote and table_problem(self.files, digest, counts) is None

    def selected(self, part: Part, notes: ScanNotes) -> Iterator[tuple[Any, ...]]:
        """The bucket, name, locator and any videos of each record that enters the index."""
        selection = self.selection
        exclusions = selection.exclusions

        def report_from_source(reason: str, culprit: str) -> None:
            """A missing or damaged file is not a loss if the config leaves it out anyway."""
            if exclusions.entries and exclusions.excludes_file(culprit, notes.exclusions_met):
                reason = EXCLUDED
            elif reason == MISSING_FILE:
                notes.missing_files.append(culprit)
                # The path is the record's name, unless the table's own folder precedes it there.
                if "/" not in part.name and selection.is_outside_portion(culprit):
                    reason = OUTSIDE_PORTION
            notes.report(reason, culprit)

        try:
            for found, portion_objection in selection.candidates(
                part, report_from_source, notes.unmet_fields
            ):
                key = found.metadata.get("key", found.name)
                if exclusions.entries and exclusions.excludes(
                    found.name, key, found.fields, notes.exclusions_met
                ):
                    notes.report(EXCLUDED, found.name)
                    continue
                with _selector_lock:
                    verdict = selection.judge(found, portion_objection)
                if isinstance(verdict, str):
                    notes.report(verdict, found.name)
                    if self.source.lists_unchecked_files and _is_damaged(found, verdict):
                        entry = IndexEntry(part, 0, found.name, found.locator)
                        notes.damaged_files += (name for _, name in self.source.files_of([entry]))
                elif videos := found.metadata.get("videos"):
                    yield verdict, found.name, found.locator, videos
                else:
                    yield verdict, found.name, found.locator
        except PermissionError as error:
            raise ConfigError(f"cannot read {error.filename or part.name}; check its permissions") from error
