"""Builds a snapshot from the current data, and reuses as much of earlier builds as it can.

A build writes its files in this order: each part's table and scan, the manifest, the documents under
`selections/`, and those under `latest/`. A process that finds one of them can rely on the earlier ones.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from batchserver.core.errors import ConfigError
from batchserver.index.joins import are_same, check_matches, refuse_unmatched
from batchserver.index.losses import no_records_error
from batchserver.index.presence import spot_check
from batchserver.index.scanning.exclusions import EXCLUDED
from batchserver.index.scanning.pool import ScanProgress, scan_parts
from batchserver.index.scanning.scanner import Scanner, keep_example, sum_left_out
from batchserver.index.snapshot import Snapshot, SnapshotSummary
from batchserver.index.stored.documents import Build, Findings, Scan
from batchserver.index.stored.files import UnusableFile
from batchserver.index.stored.manifest import (
    Manifest,
    encode_manifest,
    fingerprint_of,
    has_manifest,
    manifest_name,
)
from batchserver.index.stored.tables import table_name
from batchserver.sources.base import Part
from batchserver.sources.families import ListedSource, restamped
from batchserver.sources.join.joined import JoinedSource
from batchserver.sources.labelled import LabelledSource

logger = logging.getLogger(__name__)


class SnapshotBuilder:
    """Builds the snapshots of the scanner's source and selection."""

    def __init__(self, scanner: Scanner, progress: ScanProgress | None = None) -> None:
        self._scanner = scanner
        self._files = scanner.files
        self._source = scanner.source
        self._builds = scanner.builds
        self._progress = progress

    def update(self) -> Snapshot:
        """Return the snapshot of the current data. Only the parts that have no current scan are scanned."""
        build = self._builds.latest_if_intact()
        if build is None or build.rules != self._scanner.selection.rules:
            return self._build(self._scanner, self._source.parts({}), {})

        parts = self._source.parts({part.name: part for part in build.parts})
        rescan = self._builds.rescan_token()
        # New values alone keep the scans, but the build must name the table that `stored` is to serve.
        joins = self._scanner.joins
        has_same_joins = are_same(build.findings, joins, "scanned") and are_same(
            build.findings, joins, "file"
        )
        has_changed = parts != build.parts or not has_same_joins
        if has_changed or rescan != build.rescan or self._has_lost_file_changed(build):
            return self._build(self._scanner, parts, self._builds.scans(rescan))
        try:
            manifest = Manifest(self._files, build.fingerprint)
        except UnusableFile as problem:
            logger.warning("snapshot %s %s; building it again", build.fingerprint, problem)
            # The folder may have lost tables too, and known scans would be trusted without checking that.
            return self._build(self._scanner, parts, {})
        return Snapshot(self._files, manifest, SnapshotSummary.of_build(build)).with_listing(parts)

    def rebuild(self) -> Snapshot:
        """Return the snapshot of the current data, after scanning every part again."""
        return self._build(self._scanner.variant(reuses=False), self._source.parts({}), {})

    def scan_share(self, share: int, shares: int, *, force: bool) -> None:
        """Scan and store every `shares`-th part, starting with part number `share`."""
        self._require_writable()
        parts = self._source.parts({})[share::shares]
        scan_parts(self._scanner.variant(reuses=not force), parts, self._progress)
        if force:
            self._builds.renew_rescan_token()

    def restore(self, snapshot: Snapshot) -> None:
        """Write an open snapshot again. The parts whose tables are gone must still give the same records."""
        self._require_writable()
        manifest = snapshot.manifest
        stored = map(manifest.part, manifest.filled_parts())
        lost = {part: table for part, table in stored if not self._files.exists(table_name(table))}
        scans = scan_parts(self._scanner, [restamped(self._source, part) for part in lost], self._progress)
        for (part, table), scan in zip(lost.items(), scans, strict=True):
            if scan.table != table:
                raise ConfigError(
                    f"snapshot {snapshot.fingerprint} was deleted from {self._files.url}, and {part.name} no "
                    "longer gives the same records; copy the folder from another server, or restart this one"
                )
        self._files.store.write(manifest_name(snapshot.fingerprint), [manifest.encoded()])
        if findings := snapshot.summary.findings:
            self._scanner.selection_documents(snapshot.fingerprint).write(snapshot.left_out, findings)

    def _has_lost_file_changed(self, build: Build) -> bool:
        """Whether a listed file that the build found missing or damaged has appeared or changed since."""
        if not isinstance(self._source, ListedSource) or not build.left_out:
            return False
        current = self._scanner.current_scans(build.parts, self._builds.scans(build.rescan))
        return len(current) < len(build.parts)

    def _build(self, scanner: Scanner, parts: list[Part], known: Mapping[str, Scan]) -> Snapshot:
        is_known = [self._builds.part_key(part) in known for part in parts]
        if changed := [part for part, skipped in zip(parts, is_known, strict=True) if not skipped]:
            checked = list(compress(parts, is_known))[:1]
            self._source.check_parts(checked + changed, scanner.selection.stored_needs)
        if why := self._files.why_read_only():
            return self._match_stored_snapshot(scanner, parts, known, why)
        # Read before scanning, so that a forced scan that runs meanwhile makes this build outdated.
        rescan = self._builds.rescan_token()
        scans = scan_parts(scanner, parts, self._progress, known)
        left_out = sum_left_out(scans)
        refuse_unmatched(self._source, scanner.joins, left_out)
        if not any(scan.counts for scan in scans):
            raise no_records_error(parts, left_out)
        fingerprint = fingerprint_of(self._source.version, parts, scans)
        self._write_manifest(fingerprint, encode_manifest(fingerprint, parts, scans, left_out))

        snapshot = Snapshot.open(self._files, SnapshotSummary(fingerprint, left_out))
        findings = self._check_scans(snapshot, scans)
        scanner.selection_documents(fingerprint).write(left_out, findings)
        if self._source.pin not in (None, fingerprint):
            raise ConfigError(
                f"the source now gives snapshot {fingerprint}, not the pinned {self._source.pin}; "
                "pin the new one, or see what differs with `batchserver index --verify`"
            )
        self._builds.write(Build(parts, fingerprint, left_out, rescan, findings.rules, findings), scans)
        return snapshot.with_summary(findings=findings).with_listing(parts)

    def _match_stored_snapshot(
        self, scanner: Scanner, parts: Sequence[Part], known: Mapping[str, Scan], why_read_only: str
    ) -> Snapshot:
        """Scan without writing. Data that was only copied or touched gives a snapshot that is stored."""
        # Every build writes the file `format` first. Without it, there is no snapshot that could match.
        if self._files.exists("format"):
            scans = scan_parts(
                scanner.variant(reuses=scanner.reuses, stores=False), parts, self._progress, known
            )
            refuse_unmatched(self._source, scanner.joins, sum_left_out(scans))
            fingerprint = fingerprint_of(self._source.version, parts, scans)
            if has_manifest(self._files, fingerprint):
                logger.warning("index_dir is read-only; set `snapshot: %s` to skip this scan", fingerprint)
                snapshot = Snapshot.open(self._files, SnapshotSummary(fingerprint, sum_left_out(scans)))
                return snapshot.with_summary(findings=self._check_scans(snapshot, scans))
        raise ConfigError(
            "the source has no up-to-date index, and index_dir is read-only; choose another index_dir, "
            f"run `batchserver index` where it can be written, or pin a stored snapshot ({why_read_only})"
        )

    def _write_manifest(self, fingerprint: str, encoded: bytes) -> None:
        """Skip an identical file, because replacing it over NFS would break the hosts that have it open."""
        with contextlib.suppress(UnusableFile):
            if encoded.endswith(Manifest(self._files, fingerprint).checksum):
                return
        self._files.store.write(manifest_name(fingerprint), [encoded])

    def _check_scans(self, snapshot: Snapshot, scans: Sequence[Scan]) -> Findings:
        """Refuse entries of `exclude` and `fields` that matched in no part, and return the findings."""
        selection = self._scanner.selection
        matches = [scan.exclusion_matches for scan in scans]
        warnings = selection.exclusions.check(matches, EXCLUDED in snapshot.left_out)
        if unmet := set.intersection(*(set(scan.unmet_fields) for scan in scans)):
            key = "fields" if min(unmet) in self._source.fields.values() else "time_range"
            raise ConfigError(f"{key}: no record has the field {min(unmet)!r}; correct it, or remove it")
        check_joins(self._scanner, snapshot)
        findings = findings_of(self._scanner, snapshot, selection.rules)
        digest = spot_check(self._source, snapshot) if self._source.is_spot_checked() else ""
        plugin_records: list[list[Any]] = []
        for number, scan in enumerate(scans):
            for module, *record in scan.plugin_records:
                keep_example(plugin_records, [module, number, *record])
        return dataclasses.replace(
            findings, plugin_records=plugin_records, warnings=warnings, spot_check=digest
        )

    def _require_writable(self) -> None:
        if why := self._files.why_read_only():
            raise ConfigError(f"index_dir cannot be written: {why}")


def check_joins(scanner: Scanner, snapshot: Snapshot) -> None:
    if isinstance(joined := scanner.selection.joined, JoinedSource):
        check_matches(joined, scanner.joins, snapshot.entries_of(snapshot.manifest.filled_parts()))


def findings_of(scanner: Scanner, snapshot: Snapshot, rules: int) -> Findings:
    """Return the findings that follow from the stored records alone, without a scan."""
    source = scanner.source
    joined = scanner.selection.joined
    classes = {}
    if isinstance(source, LabelledSource):
        has_joined_labels = isinstance(joined, JoinedSource) and joined.replaces_labels
        classes = source.written_labels() if has_joined_labels else source.class_labels(snapshot)
    corrections = source.corrections(snapshot, scanner.selection.stored_needs)
    return Findings(
        rules, classes=classes, corrections=corrections, commits=scanner.commits, joins=scanner.joins
    )
