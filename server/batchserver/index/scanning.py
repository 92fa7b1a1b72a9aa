"""Scanning one part into its table."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchproto.doubts import Doubt, Doubts
from batchserver.core.activity import note_activity
from batchserver.core.digests import digest_of
from batchserver.core.doubts import collecting
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Report
from batchserver.index.files import IndexFiles
from batchserver.index.findings import doubts_from_json, doubts_to_json
from batchserver.index.selection import EXCLUDED, Selection
from batchserver.index.tables import Counts, TableWriter, counts_from_json, table_name, table_problem
from batchserver.sources.base import (
    FIRST_SCAN_RULES,
    MISSING_FILE,
    NO_IMAGE_SIZE,
    Entry,
    Found,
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
    exclusions_met: list[str]
    doubts: Sequence[Doubt] = ()
    rules: int = FIRST_SCAN_RULES
    lost_files: Mapping[str, int | None] = {}
    """The listed files that were missing (None) or damaged (their size). See `Source.file_sizes`."""

    def to_json(self) -> list[Any]:
        doubts = doubts_to_json(self.doubts)
        return [
            self.table,
            self.counts,
            self.left_out,
            self.exclusions_met,
            doubts,
            self.rules,
            self.lost_files,
        ]

    @classmethod
    def from_json(cls, value: list[Any]) -> "Scan":
        """The first release wrote, and reads, only the first four items."""
        table, counts, left_out, exclusions_met = value[:4]
        doubts, rules = value[4:6] or ([], FIRST_SCAN_RULES)
        return cls(
            table,
            counts_from_json(counts),
            left_out,
            exclusions_met,
            doubts_from_json(doubts),
            rules,
            *value[6:7],
        )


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
        left_out: LeftOut = {}
        exclusions_met: set[str] = set()
        doubts = Doubts()
        lost_files: dict[str, int | None] = {}
        damaged: list[str] = []

        def report(reason: str, culprit: str) -> None:
            note_activity()
            _tally(left_out, reason, 1, [culprit])
            if reason == MISSING_FILE:
                lost_files[culprit] = None

        with closing(TableWriter()) as writer, collecting(doubts):
            for record in self.selected(part, report, exclusions_met, damaged):
                if stop.is_set():
                    raise Stopped
                note_activity()
                writer.add(*record)
            digest, counts = writer.finish()
            if self.stores and counts and not self._has_table(digest, counts):
                self.files.write(table_name(digest), writer.pieces(digest, counts))
        if damaged:
            lost_files |= self.source.file_sizes(part, damaged)
        return Scan(
            digest, counts, left_out, sorted(exclusions_met), list(doubts), self.selection.rules, lost_files
        )

    def _has_table(self, digest: str, counts: Counts) -> bool:
        """A sound table is left alone: over NFS, replacing it would break the hosts that have it open."""
        return not self.files.is_remote and table_problem(self.files, digest, counts) is None

    def selected(
        self, part: Part, report: Report, exclusions_met: set[str], damaged: list[str] | None = None
    ) -> Iterator[tuple[Any, ...]]:
        """The bucket, name, locator and any videos of each record that enters the index.

        `damaged` receives the names of listed files that could not be parsed.
        """
        selection = self.selection
        try:
            for found, portion_objection in selection.candidates(part, report):
                if selection.exclusions and (matches := selection.excluded_by(found)):
                    report(EXCLUDED, found.name)
                    if selection.tracks_exclusions:
                        exclusions_met |= matches
                    continue
                with _selector_lock:
                    verdict = selection.judge(found)
                if isinstance(verdict, str):
                    report(verdict, found.name)
                    if (
                        damaged is not None
                        and self.source.lists_unchecked_files
                        and _is_damaged(found, verdict)
                    ):
                        entry = Entry(part, 0, found.name, found.locator)
                        damaged += (name for _, name in self.source.files_of([entry]))
                elif portion_objection:
                    # It comes last, so that every other reason is counted over the whole source.
                    report(portion_objection, found.name)
                elif videos := found.metadata.get("videos"):
                    yield verdict, found.name, found.locator, videos
                else:
                    yield verdict, found.name, found.locator
        except PermissionError as error:
            raise ConfigError(f"cannot read {error.filename or part.name}; check its permissions") from error
