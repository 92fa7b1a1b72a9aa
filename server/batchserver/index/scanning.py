"""Scanning one part into its table."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchserver.core.digests import digest_of
from batchserver.core.errors import ConfigError
from batchserver.core.records import Report
from batchserver.index.files import IndexFiles
from batchserver.index.selection import Selection
from batchserver.index.tables import (
    Bucket,
    Counts,
    TableWriter,
    counts_from_json,
    table_name,
    table_problem,
)
from batchserver.sources.base import Part, Source

LeftOut = dict[str, tuple[int, list[str]]]

CULPRITS_KEPT = 5
MAX_REASONS = 100
MAX_TRACKED_EXCLUSIONS = 100_000
EXCLUDED = "it is excluded"

_selector_lock = threading.Lock()


class Stopped(Exception):
    """The build has ended, for a reason that is reported elsewhere."""


class Scan(NamedTuple):
    """What a part's scan gave."""

    table: str
    counts: Counts
    left_out: LeftOut
    exclusions_met: list[str]

    @classmethod
    def from_json(cls, value: list[Any]) -> "Scan":
        return cls(value[0], counts_from_json(value[1]), value[2], value[3])


def tally(left_out: LeftOut, reason: str, count: int, culprits: Iterable[str]) -> None:
    if reason not in left_out and len(left_out) >= MAX_REASONS:
        reason = "other reasons"
    before, kept = left_out.get(reason, (0, []))
    if len(kept) < CULPRITS_KEPT:
        kept = [*kept, *culprits][:CULPRITS_KEPT]
    left_out[reason] = (before + count, kept)


@dataclass(frozen=True)
class Scanner:
    """Picklable, so that another process can do the work."""

    files: IndexFiles
    source: Source
    selection: Selection
    key: str
    """Of the selection and the source's location."""
    reuses: bool = True
    stores: bool = True

    def part_key(self, part: Part) -> str:
        return digest_of([self.key, part.name, part.size, part.stamp])

    def scan(self, part: Part, stop: threading.Event) -> Scan:
        key = self.part_key(part)
        name = f"scans/{key[:2]}/{key}"
        if self.reuses and (stored := self.files.recall(name)):
            scan = Scan.from_json(stored)
            if not scan.counts or self.files.store.stat(table_name(scan.table)):
                return scan
        left_out: LeftOut = {}
        met: set[str] = set()

        def report(reason: str, culprit: str) -> None:
            tally(left_out, reason, 1, [culprit])

        with closing(TableWriter()) as writer:
            for record in self.selected(part, report, met):
                if stop.is_set():
                    raise Stopped
                writer.add(*record)
            digest, counts = writer.finish()
            if self.stores and counts and not self._has_table(digest, counts):
                self.files.write(table_name(digest), writer.pieces(digest, counts))
        scan = Scan(digest, counts, left_out, sorted(met))
        if self.stores:
            self.files.write_document(name, scan)
        return scan

    def _has_table(self, digest: str, counts: Counts) -> bool:
        """A sound table is left alone: over NFS, replacing it would break the hosts that have it open."""
        return not self.files.is_remote and table_problem(self.files, digest, counts) is None

    def selected(self, part: Part, report: Report, met: set[str]) -> Iterator[tuple[Bucket, str, Any]]:
        selection = self.selection
        try:
            for found in self.source.scan(part, selection.needs, report):
                if selection.exclusions and (entries := selection.excluded_by(found)):
                    report(EXCLUDED, found.name)
                    if len(selection.exclusions) <= MAX_TRACKED_EXCLUSIONS:
                        met |= entries
                    continue
                with _selector_lock:
                    verdict = selection.judge(found)
                if isinstance(verdict, str):
                    report(verdict, found.name)
                else:
                    yield verdict, found.name, found.locator
        except PermissionError as error:
            raise ConfigError(f"cannot read {error.filename or part.name}; check its permissions") from error
