"""Finding the snapshot that a config or a client asks for, and building it if need be.

A snapshot never changes and is never deleted, so pins and live jobs outlast any rebuild. Every file is
written atomically, and after the files that it points to, so builds may race or be killed without locks.
A snapshot that older scan rules made still serves the cursors and pins that name it, and `snapshot: stored`.
Any other start scans the source again, which gives the same fingerprint if the data was read correctly.
"""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial

from batchserver.core.errors import ConfigError
from batchserver.core.loaded_code import digest_of_methods
from batchserver.index.building import Progress, scan_parts
from batchserver.index.comparing import differences
from batchserver.index.documents import Build, LatestBuild, Provenance
from batchserver.index.emptiness import no_records
from batchserver.index.exclusions import EXCLUDED
from batchserver.index.files import IndexFiles, Unusable
from batchserver.index.findings import OLDER_RULES, findings_of
from batchserver.index.manifest import Manifest, encode_manifest, fingerprint_of, manifest_name
from batchserver.index.presence import (
    is_of_source,
    missing_files,
    require_some_file,
    selects_most,
    spot_check,
)
from batchserver.index.repair import repair_table
from batchserver.index.scanning import Scan, Scanner, sum_left_out
from batchserver.index.selection import Selection, Selector
from batchserver.index.snapshot import Snapshot, Summary
from batchserver.index.tables import table_name
from batchserver.sources.base import FINGERPRINT, Part, Source
from batchserver.sources.folders.trees.disk import MAX_FILES_CHECKED_AT_STARTUP

logger = logging.getLogger(__name__)

_HOW_TO_PIN = "run `batchserver index` with `snapshot: auto`, and pin the fingerprint that it prints"


class Index:
    """The snapshots in one folder. Any number of processes may use it at once."""

    def __init__(
        self,
        index_dir: str,
        storage_options: Mapping[str, str] | None = None,
        stuck_seconds: float = math.inf,
    ) -> None:
        """A scan that does not advance for `stuck_seconds` fails."""
        self._stuck_seconds = stuck_seconds
        self._files = IndexFiles(index_dir, storage_options)
        self._storage_options = storage_options

    def ensure(
        self, source: Source, selector: Selector, *, progress: Progress | None = None, force: bool = False
    ) -> Snapshot:
        """The snapshot that `source.snapshot` asks for. `force` scans every part again.

        So does `snapshot: auto` after a change to the code of a user's `accept` or `bucket`.

        `progress(parts done, parts in all)` is called while parts are scanned.
        """
        self._check_place(source)
        scanner = self._scanner(source, selector, reuses=not force)
        if not source.pin:
            scanner.selection.check_field_names()
        latest = LatestBuild(scanner)
        code = digest_of_methods(type(selector), ("accept", "bucket"))
        stored_code = latest.code() if code else None
        if force or (source.snapshot == "auto" and stored_code not in (None, code)):
            snapshot = self._build(dataclasses.replace(scanner, reuses=False), source.parts({}), {}, progress)
        elif kept := self._kept(scanner):
            snapshot = kept
        else:
            snapshot = self._find_or_build(scanner, progress)
            snapshot.repair = partial(repair_table, scanner, snapshot.manifest)
            if _has_resized_file(source, snapshot):
                snapshot = self._build(
                    dataclasses.replace(scanner, reuses=False), source.parts({}), {}, progress
                )
        if code and code != stored_code and (force or source.snapshot == "auto"):
            latest.note_code(code)
        snapshot.repair = partial(repair_table, scanner, snapshot.manifest)
        if source.lists_unchecked_files or source.snapshot != "auto":
            require_some_file(source, snapshot)
        if source.pin:
            self._check_pin(snapshot, scanner)
        snapshot = self._completed(snapshot, scanner)
        source.check_labels(snapshot.classes)
        return snapshot

    def find(self, source: Source, selector: Selector, fingerprint: str) -> Snapshot | None:
        """A stored snapshot, if it was made of this source's records with today's filters and exclusions.

        The fingerprint may come from a client. Nothing is listed or scanned.
        """
        if not FINGERPRINT.fullmatch(fingerprint):
            return None
        scanner = self._scanner(source, selector)
        left_out = Provenance(self._files, fingerprint, scanner.selection).left_out()
        if left_out is None or not self._files.store.stat(manifest_name(fingerprint)):
            return None
        snapshot = self._open(Summary(fingerprint, left_out))
        if not is_of_source(source, scanner.selection.stored_needs, snapshot):
            return None
        return self._completed(snapshot, scanner)

    def stored(self, source: Source, selector: Selector) -> Snapshot | None:
        """The pinned or the latest snapshot, if there is one. It may be out of date: nothing is scanned."""
        scanner = self._scanner(source, selector)
        if source.pin:
            return self.find(source, selector, source.pin)
        build = LatestBuild(scanner).recall()
        return self._completed(self._open(_summary_of(build)), scanner) if build else None

    def fingerprints(self, source: Source, selector: Selector) -> list[str]:
        """Of the stored snapshots that were made with the same filters. Some may be of other sources."""
        ending = f"-{self._scanner(source, selector).selection.key}"
        proofs = self._files.store.list("selections", keep=lambda name: name.endswith(ending))
        found = (proof.name.removeprefix("selections/").removesuffix(ending) for proof in proofs)
        return sorted(each for each in found if self._files.store.stat(manifest_name(each)))

    def reopen(self, reference: str) -> Snapshot:
        """The snapshot that has this `reference` in another process. Only its manifest is read."""
        summary = Summary.from_text(reference)
        return Snapshot(self._files, self._manifest(summary.fingerprint, fresh=False), summary)

    def load(self, fingerprint: str) -> Snapshot:
        """The records of a snapshot that is known to exist, without its findings."""
        manifest = self._manifest(fingerprint, fresh=False)
        return Snapshot(self._files, manifest, Summary(fingerprint, manifest.left_out))

    def build_share(
        self,
        source: Source,
        selector: Selector,
        share: int,
        shares: int,
        *,
        progress: Progress | None = None,
        force: bool = False,
    ) -> None:
        """Scan every `shares`-th part, from part `share`. A later `ensure` only has to join the shares."""
        if not 0 <= share < shares:
            raise ConfigError(f"there is no share {share} of {shares}; shares count from 0")
        self._check_place(source)
        self._require_writable()
        scanner = self._scanner(source, selector, reuses=not force)
        scan_parts(scanner, source.parts({})[share::shares], progress)
        if force:
            LatestBuild(scanner).note_rescan()

    def verify(self, source: Source, selector: Selector, *, progress: Progress | None = None) -> list[str]:
        """Scan everything, writing nothing, and give a line for each difference from the stored snapshot."""
        scanner = self._scanner(source, selector, reuses=False, stores=False)
        fingerprint = source.pin
        if not fingerprint and (build := LatestBuild(scanner).read()):
            fingerprint = build.fingerprint
        if not fingerprint:
            return [f"no index of this source is stored in {self._folder()}; run without --verify first"]
        try:
            manifest = Manifest(self._files, fingerprint, fresh=True)
        except Unusable as problem:
            return [self._files.complaint(manifest_name(fingerprint), problem)]
        parts = source.parts({})
        scans = scan_parts(scanner, parts, progress)
        lines = list(differences(self._files, manifest, scanner, parts, scans))
        if not lines and fingerprint_of(source.version, parts, scans) != fingerprint:
            lines.append(f"snapshot {fingerprint} was made with another `version` than {source.version!r}")
        if not lines and source.lists_unchecked_files:
            lines += missing_files(source, Snapshot(self._files, manifest, Summary(fingerprint, {})))
        return lines

    def restore(
        self, source: Source, selector: Selector, snapshot: Snapshot, *, progress: Progress | None = None
    ) -> None:
        """Write an open snapshot again after its files were deleted. Those who have it open can go on."""
        self._require_writable()
        scanner = self._scanner(source, selector)
        manifest = snapshot.manifest
        stored = map(manifest.part, manifest.filled_parts())
        lost = {part: table for part, table in stored if not self._files.store.stat(table_name(table))}
        scans = scan_parts(scanner, list(map(source.restamped, lost)), progress)
        for (part, table), scan in zip(lost.items(), scans, strict=True):
            if scan.table != table:
                raise ConfigError(
                    f"snapshot {snapshot.fingerprint} was deleted from {self._folder()}, and {part.name} no "
                    "longer gives the same records; copy the folder from another server, or restart this one"
                )
        self._files.write(manifest_name(snapshot.fingerprint), [manifest.encoded()])
        if findings := snapshot.summary.findings:
            Provenance(self._files, snapshot.fingerprint, scanner.selection).write(
                snapshot.left_out, findings
            )

    # Finding

    def _kept(self, scanner: Scanner) -> Snapshot | None:
        """The snapshot that the config asks for whatever has become of the data."""
        source = scanner.source
        if source.pin:
            return self._pinned(source.pin, scanner.selection)
        if source.snapshot == "stored" and (build := LatestBuild(scanner).read()):
            return self._open(_summary_of(build))
        return None

    def _pinned(self, fingerprint: str, selection: Selection) -> Snapshot:
        if not self._files.store.stat(manifest_name(fingerprint)):
            raise ConfigError(
                f"there is no snapshot {fingerprint} in {self._folder()}; check index_dir, or {_HOW_TO_PIN}"
            )
        left_out = Provenance(self._files, fingerprint, selection).left_out()
        if left_out is None:
            raise ConfigError(
                f"snapshot {fingerprint} in {self._folder()} was made with other fields, filters, buckets or "
                f"`version` than this dataset's; {_HOW_TO_PIN}"
            )
        return self._open(Summary(fingerprint, left_out))

    def _check_pin(self, snapshot: Snapshot, scanner: Scanner) -> None:
        """Refuse a pin of another dataset's snapshot."""
        source = scanner.source
        is_own = selects_most(source, scanner.selection.stored_needs, snapshot)
        # Splits may share file names, so contents are compared too, unless it was scanned at this location.
        if is_own:
            build = LatestBuild(scanner).recall()
            if not build or build.fingerprint != snapshot.fingerprint:
                findings = Provenance(self._files, snapshot.fingerprint, scanner.selection).findings()
                spot_checks = {findings and findings.spot_check, spot_check(source, snapshot)}
                is_own = len(spot_checks - {None, ""}) < 2
        if not is_own:
            source.part_file(snapshot.manifest.part(0)[0])  # It raises if an ambiguous name is the cause.
            raise ConfigError(
                f"snapshot {snapshot.fingerprint} holds other records than this source does, perhaps those "
                f"of another split; {_HOW_TO_PIN}"
            )

    def _find_or_build(self, scanner: Scanner, progress: Progress | None) -> Snapshot:
        """The snapshot of the data as it is now."""
        source = scanner.source
        latest = LatestBuild(scanner)
        build = latest.recall()
        if build is None or build.rules != scanner.selection.rules:
            return self._build(scanner, source.parts({}), {}, progress)

        parts = source.parts({part.name: part for part in build.parts})
        rescan = latest.rescan()
        is_unchanged = parts == build.parts and rescan == build.rescan and latest.is_current(build)
        if is_unchanged:
            try:
                manifest = Manifest(self._files, build.fingerprint, fresh=True)
                return Snapshot(self._files, manifest, _summary_of(build)).with_listing(parts)
            except Unusable as problem:
                logger.warning("snapshot %s %s; building it again", build.fingerprint, problem)

        # Known scans are taken without a look at their tables, so not from a folder that has lost a file.
        known = {} if is_unchanged else latest.scans(rescan)
        return self._build(scanner, parts, known, progress)

    def _completed(self, snapshot: Snapshot, scanner: Scanner) -> Snapshot:
        """The snapshot with its findings, and with what is checked anew at each start."""
        source = scanner.source
        selection = scanner.selection
        provenance = Provenance(self._files, snapshot.fingerprint, selection)
        findings = snapshot.summary.findings or provenance.findings()
        if findings is None or findings.rules < selection.rules:
            # The warnings of older rules are dropped. Classes and corrections follow from the stored records.
            findings = dataclasses.replace(findings_of(source, selection, snapshot, ()), rules=OLDER_RULES)
        summary = dataclasses.replace(
            snapshot.summary,
            findings=findings,
            # Servers compare it only where the fingerprint says nothing of the files.
            spot_check=spot_check(source, snapshot) if source.lists_unchecked_files else "",
        )
        return snapshot.with_summary(summary)

    # Building

    def _build(
        self, scanner: Scanner, parts: list[Part], known: Mapping[str, Scan], progress: Progress | None
    ) -> Snapshot:
        source = scanner.source
        if why := self._files.why_read_only():
            return self._match_stored(scanner, parts, known, progress, why)
        latest = LatestBuild(scanner)
        rescan = latest.rescan()
        scans = scan_parts(scanner, parts, progress, known)
        if not any(scan.counts for scan in scans):
            raise no_records(parts, sum_left_out(scans))
        fingerprint = fingerprint_of(source.version, parts, scans)
        self._write_manifest(fingerprint, parts, scans)
        snapshot = self._open_scanned(scanner, fingerprint, scans)
        findings = snapshot.summary.findings
        assert findings is not None
        Provenance(self._files, fingerprint, scanner.selection).write(snapshot.left_out, findings)
        if source.pin and source.pin != fingerprint:
            raise ConfigError(
                f"the source now gives snapshot {fingerprint}, not the pinned {source.pin}; pin the new one, "
                "or see what differs with `batchserver index --verify`"
            )
        latest.write(
            Build(parts, fingerprint, snapshot.left_out, rescan, scanner.selection.rules, findings), scans
        )
        return snapshot.with_listing(parts)

    def _match_stored(
        self,
        scanner: Scanner,
        parts: Sequence[Part],
        known: Mapping[str, Scan],
        progress: Progress | None,
        why_read_only: str,
    ) -> Snapshot:
        """Nothing can be stored, but the records may be a stored snapshot's, at a new time or place."""
        if self._files.store.stat("format"):
            scans = scan_parts(dataclasses.replace(scanner, stores=False), parts, progress, known)
            fingerprint = fingerprint_of(scanner.source.version, parts, scans)
            if self._files.store.stat(manifest_name(fingerprint)):
                logger.warning("index_dir is read-only; `snapshot: %s` would spare this scan", fingerprint)
                return self._open_scanned(scanner, fingerprint, scans)
        raise ConfigError(
            "the source has no up-to-date index, and index_dir is read-only; choose another index_dir, "
            f"run `batchserver index` where it can be written, or pin a stored snapshot ({why_read_only})"
        )

    def _write_manifest(self, fingerprint: str, parts: Sequence[Part], scans: Sequence[Scan]) -> None:
        """An equal one is left alone: over NFS, replacing it would break the hosts that have it open."""
        manifest = encode_manifest(fingerprint, parts, scans, sum_left_out(scans))
        with contextlib.suppress(Unusable):
            if manifest.endswith(Manifest(self._files, fingerprint, fresh=True).checksum):
                return
        self._files.write(manifest_name(fingerprint), [manifest])

    def _open_scanned(self, scanner: Scanner, fingerprint: str, scans: Sequence[Scan]) -> Snapshot:
        """A stored snapshot, with the findings of the scans that have just given it."""
        selection = scanner.selection
        left_out = sum_left_out(scans)
        snapshot = self._open(Summary(fingerprint, left_out))
        doubts = [doubt for scan in scans for doubt in scan.doubts]
        doubts += selection.exclusions.check([scan.exclusions_met for scan in scans], EXCLUDED in left_out)
        if unmet := set.intersection(*(set(scan.unmet_fields) for scan in scans)):
            raise ConfigError(f"fields: no record has the field {min(unmet)!r}; correct it, or remove it")
        findings = findings_of(scanner.source, selection, snapshot, doubts)
        if scanner.source.is_spot_checked():
            findings = dataclasses.replace(findings, spot_check=spot_check(scanner.source, snapshot))
        return Snapshot(self._files, snapshot.manifest, Summary(fingerprint, left_out, findings))

    # Shared steps

    def _scanner(
        self, source: Source, selector: Selector, *, reuses: bool = True, stores: bool = True
    ) -> Scanner:
        selection = Selection(source, selector, self._storage_options)
        return Scanner.of(
            self._files, source, selection, reuses=reuses, stores=stores, stuck_seconds=self._stuck_seconds
        )

    def _open(self, summary: Summary) -> Snapshot:
        return Snapshot(self._files, self._manifest(summary.fingerprint, fresh=True), summary)

    def _manifest(self, fingerprint: str, *, fresh: bool) -> Manifest:
        try:
            return Manifest(self._files, fingerprint, fresh=fresh)
        except Unusable as problem:
            if self._files.is_remote and not fresh:  # Perhaps only the local copy is damaged.
                return self._manifest(fingerprint, fresh=True)
            raise ConfigError(self._files.complaint(manifest_name(fingerprint), problem)) from None

    def _folder(self) -> str:
        return self._files.store.url("")

    def _check_place(self, source: Source) -> None:
        if path := self._files.store.local_path(""):
            source.check_index_dir(path)

    def _require_writable(self) -> None:
        if why := self._files.why_read_only():
            raise ConfigError(f"index_dir cannot be written: {why}")


def _has_resized_file(source: Source, snapshot: Snapshot) -> bool:
    """Whether a file was overwritten in place. Only a small source on a file system is examined."""
    if type(source).sized_files is Source.sized_files or len(snapshot) > MAX_FILES_CHECKED_AT_STARTUP:
        return False
    for entry in snapshot.some_entries():
        for store, name, size in source.sized_files(entry):
            path = store.local_path(name)
            if path is None:
                return False
            with contextlib.suppress(OSError):  # A missing file fails the requests that need it.
                if os.stat(path).st_size != size:
                    return True
    return False


def _summary_of(build: Build) -> Summary:
    return Summary(build.fingerprint, build.left_out, build.findings)
