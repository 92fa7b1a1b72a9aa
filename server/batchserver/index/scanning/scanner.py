"""Scans one part of a source into its table, or reuses the stored scan of an unchanged part."""

import copy
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from batchproto.startup import rare_collections
from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.json_columns import encode_each
from batchserver.core.runtime.activity import note_activity
from batchserver.index.joins import join_locations, joined_source, store_joins
from batchserver.index.scanning.exclusions import EXCLUDED
from batchserver.index.scanning.selection import OUTSIDE_PORTION, Selection, Selector, selector_lock
from batchserver.index.stored.documents import (
    BuildDocuments,
    ExclusionMatches,
    Findings,
    Scan,
    SelectionDocuments,
)
from batchserver.index.stored.files import IndexFiles
from batchserver.index.stored.tables import Counts, PartTableWriter, table_name, table_problem
from batchserver.sources.base import MISSING_FILE, NO_IMAGE_SIZE, Found, LeftOut, Part, Source
from batchserver.sources.families import Alike, ListedSource
from batchserver.sources.files.sidecars import likely_plugin
from batchserver.sources.hub import at_commits, download
from batchserver.sources.join.stored import JoinState

EXAMPLES_KEPT = 5
MAX_REASONS = 100


class ScanStopped(Exception):
    """The scan was abandoned because the build has failed. That failure is reported elsewhere."""


@dataclass
class ScanNotes:
    """What the scan of a part collects besides its records."""

    left_out: LeftOut = field(default_factory=dict)
    exclusion_matches: ExclusionMatches = field(default_factory=dict)
    unmet_fields: set[str] = field(default_factory=set)
    missing_files: list[str] = field(default_factory=list)
    damaged_files: list[str] = field(default_factory=list)
    plugin_records: list[list[Any]] = field(default_factory=list)

    def leave_out(self, reason: str, name: str) -> None:
        note_activity()
        _tally(self.left_out, reason, 1, [name])


class Scanner:
    """Scans the parts of one source with one selection. It can be pickled for a child process."""

    reuses = True
    """Whether a stored scan of an unchanged part is used instead of a new scan."""
    stores = True
    """Whether new tables and scans are written to `index_dir`."""

    def __init__(
        self, files: IndexFiles, source: Source, selector: Selector, stuck_seconds: float = math.inf
    ) -> None:
        self.files = files
        self.source = source
        self.commits: dict[str, str] = {}
        self.joins: tuple[JoinState, ...] = ()
        self.selection = Selection(source, selector, files.options)
        self._selector = selector
        self.stuck_seconds = stuck_seconds
        stored_name = vars(type(source)).get("stored_name", type(source).__qualname__)
        # Users' indexes are stored under this key, so it is frozen.
        self._key = digest_of([self.selection.key, stored_name, source.location(), *join_locations(source)])
        self.builds = BuildDocuments(files, self._key, self.selection.scanned_texts)

    def variant(self, *, reuses: bool, stores: bool = True) -> "Scanner":
        """Return a copy with these two settings."""
        scanner = copy.copy(self)
        scanner.reuses, scanner.stores = reuses, stores
        return scanner

    def downloaded(self, known: Findings | None) -> "Scanner":
        """Download what the source names on the Hub, at the commits of `known` or else at the newest.

        The result reads the downloaded files. Its builds are still stored under the names on the Hub.
        """
        scanner = copy.copy(self)
        scanner.commits = download(self.source, known.commits if known else {})
        scanner.source = at_commits(self.source, scanner.commits)
        scanner.selection = Selection(scanner.source, self._selector, self.files.options)
        return scanner

    def joined(self, joins: tuple[JoinState, ...] = ()) -> "Scanner":
        """Return a scanner that applies the source's joins. Without `joins`, it reads their tables now."""
        if not self.source.join:
            return self
        scanner = copy.copy(self)
        scanner.joins = joins or store_joins(self.files, self.source, self._selector.needs())
        joined = joined_source(self.files, self.source, scanner.joins)
        scanner.selection = Selection(self.source, self._selector, self.files.options, joined)
        scanner.builds = BuildDocuments(self.files, self._key, self.selection.scanned_texts, scanner.joins)
        return scanner

    def selection_documents(self, fingerprint: str) -> SelectionDocuments:
        return SelectionDocuments(self.files, fingerprint, self.selection.key)

    def current_scans(self, parts: Sequence[Part], known: Mapping[str, Scan]) -> dict[int, Scan]:
        """Return the scans of an earlier build that are still valid, by the number of their part."""
        return {
            number: scan
            for number, part in enumerate(parts)
            if (scan := known.get(self.builds.part_key(part))) and self._is_current(part, scan)
        }

    def scan(self, part: Part, stop: threading.Event | None = None) -> Scan:
        """Return the part's scan. Raise `ScanStopped` once `stop` is set."""
        note_activity()
        name = self.builds.scan_name(part)
        if self.reuses and (document := self.files.read_if_intact(name)):
            scan = Scan.from_json(document)
            if self._is_current(part, scan) and (
                not scan.counts or self.files.exists(table_name(scan.table))
            ):
                return scan
        scan = self._new_scan(part, stop)
        if self.stores:
            self.files.write_document(name, scan.to_json())
        return scan

    def _is_current(self, part: Part, scan: Scan) -> bool:
        """Whether a new scan of this unchanged part would give the same result as the stored one."""
        if scan.rules != self.selection.rules:
            return False
        return not scan.lost_files or self._file_sizes(part, scan.lost_files) == scan.lost_files

    def _file_sizes(self, part: Part, names: Iterable[str]) -> Mapping[str, int | None]:
        if isinstance(self.source, ListedSource):
            return self.source.file_sizes(part, list(names))
        return dict.fromkeys(names)

    @rare_collections()
    def _new_scan(self, part: Part, stop: threading.Event | None) -> Scan:
        notes = ScanNotes(unmet_fields=self.selection.renamed_fields())
        with closing(PartTableWriter()) as writer:
            for record in self.kept_records(part, notes, at_once=True):
                if stop and stop.is_set():
                    raise ScanStopped
                note_activity()
                if isinstance(record, Alike):
                    writer.add_encoded(None, encode_each([record.names, record.locator]))
                else:
                    writer.add(*record)
            digest, counts = writer.finish()
            if self.stores and counts and not self._has_intact_table(digest, counts):
                self.files.store.write(table_name(digest), writer.pieces(digest, counts))
        lost_files: dict[str, int | None] = dict.fromkeys(notes.missing_files)
        if notes.damaged_files:
            lost_files.update(self._file_sizes(part, notes.damaged_files))
        later = self.selection.rules, lost_files, sorted(notes.unmet_fields), notes.plugin_records
        return Scan(digest, counts, notes.left_out, notes.exclusion_matches, *later)

    def _has_intact_table(self, digest: str, counts: Counts) -> bool:
        """An intact table is kept, because replacing it over NFS would break the hosts that have it open."""
        return not self.files.is_remote and table_problem(self.files, digest, counts) is None

    def kept_records(
        self, part: Part, notes: ScanNotes, *, at_once: bool = False
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the bucket, name, locator and any video headers of each record that the selection keeps.

        With `at_once`, an `Alike` may come in place of many records that have no bucket.
        """
        selection = self.selection
        exclusions = selection.exclusions

        def report_skipped(reason: str, name: str) -> None:
            """A file that the source skips is not a loss if the config leaves it out anyway."""
            if exclusions.entries and exclusions.excludes_file(name, notes.exclusion_matches):
                reason = EXCLUDED
            elif reason == MISSING_FILE:
                notes.missing_files.append(name)
                # The file's path is also the record's name, unless the list lies in a sub-folder.
                if "/" not in part.name and selection.is_outside_portion(name):
                    reason = OUTSIDE_PORTION
            notes.leave_out(reason, name)

        try:
            candidates = selection.candidates(part, report_skipped, notes.unmet_fields, at_once=at_once)
            for found, portion_reason in candidates:
                if isinstance(found, Alike):
                    yield found
                    continue
                if exclusions.entries and exclusions.excludes(found, notes.exclusion_matches):
                    notes.leave_out(EXCLUDED, found.name)
                    continue
                with selector_lock:
                    verdict = selection.bucket_or_reason(found, portion_reason)
                if isinstance(verdict, str):
                    notes.leave_out(verdict, found.name)
                    if isinstance(self.source, ListedSource) and _is_damaged(found, verdict):
                        files = self.source.entry_files(found.entry(part))
                        notes.damaged_files += (name for _, name, _ in files)
                    continue
                if plugin := likely_plugin(found.name, found.fields):
                    keep_example(notes.plugin_records, [plugin.module, found.name, found.locator])
                if videos := found.metadata.get("videos"):
                    yield verdict, found.name, found.locator, videos
                else:
                    yield verdict, found.name, found.locator
        except PermissionError as error:
            raise ConfigError(f"cannot read {error.filename or part.name}; check its permissions") from error


def keep_example(examples: list[list[Any]], example: list[Any]) -> None:
    """Add an example, unless there are enough of its kind, which is its first item."""
    if sum(other[0] == example[0] for other in examples) < EXAMPLES_KEPT:
        examples.append(example)


def sum_left_out(scans: Sequence[Scan]) -> LeftOut:
    left_out: LeftOut = {}
    for scan in scans:
        for reason, (count, names) in sorted(scan.left_out.items()):
            _tally(left_out, reason, count, names)
    return left_out


def _tally(left_out: LeftOut, reason: str, count: int, names: Iterable[str]) -> None:
    if reason not in left_out and len(left_out) >= MAX_REASONS:
        reason = "other reasons"
    before, examples = left_out.get(reason, (0, []))
    if len(examples) < EXAMPLES_KEPT:
        examples = [*examples, *names][:EXAMPLES_KEPT]
    left_out[reason] = (before + count, examples)


def _is_damaged(found: Found, reason: str) -> bool:
    return reason == NO_IMAGE_SIZE or any(isinstance(value, BadRecord) for value in found.metadata.values())
