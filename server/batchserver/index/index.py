"""Decides which snapshot a server uses. The package's docstring defines the terms.

At startup, `Index.ensure` follows the source's `snapshot` key:

- `auto` serves the data as it is now. It lists the parts, and reuses the last build at this location if no
  part has changed. Otherwise it builds a snapshot, scanning only the new and changed parts. It scans every
  part if the scan rules or the code of the user's `accept` or `bucket` have changed, or if a file's size has
  changed although its part's stamp has not. Sizes are compared only in small sources on a file system.
- `stored` serves the last build at this location without listing the parts, even if the data or the scan
  rules have changed since. If there has been no build, it builds a snapshot as `auto` does.
- A fingerprint, or *pin*, serves exactly that snapshot, wherever the data is mounted. The snapshot must
  exist, must have been built with the same selection, and must hold this source's records.

A client that resumes a job may name an older snapshot than the server's own. `Index.find` opens that one
under the conditions that its docstring lists, and never scans.

Any number of servers may start on one folder at once. They take no locks, and those that see the same data
reach the same fingerprint. A read-only folder serves all of the above that needs no build. If a build is
needed there, the parts are scanned without writing, and the start fails unless that gives a stored snapshot.
"""

import dataclasses
import json
import logging
import math
from collections.abc import Mapping

from batchproto.startup import rare_collections
from batchserver.core.errors import ConfigError
from batchserver.core.loaded_code import digest_of_methods
from batchserver.index import presence
from batchserver.index.building import SnapshotBuilder, check_joins, findings_of
from batchserver.index.joins import are_same
from batchserver.index.rescanning import Rescanner
from batchserver.index.scanning.pool import ScanProgress
from batchserver.index.scanning.scanner import Scanner
from batchserver.index.scanning.selection import Selector
from batchserver.index.snapshot import Snapshot, SnapshotSummary
from batchserver.index.stored.documents import SelectionDocuments
from batchserver.index.stored.files import IndexFiles
from batchserver.index.stored.manifest import has_manifest, open_manifest
from batchserver.index.stored.older_releases import OLDER_RULES
from batchserver.index.verifying import differences
from batchserver.sources.base import Source
from batchserver.sources.families import ListedSource, TreeSource
from batchserver.sources.hub import names_the_hub
from batchserver.sources.join.stored import JoinState
from batchserver.sources.keys import FINGERPRINT
from batchserver.sources.labelled import LabelledSource

logger = logging.getLogger(__name__)

_HOW_TO_PIN = "run `batchserver index` with `snapshot: auto`, and pin the fingerprint that it prints"


class Index:
    """The snapshots in one `index_dir`, which may be of many sources.

    Most methods take a source and a `Selector`, which is the dataset's pipeline. Together they determine the
    selection. A scan fails if it does not advance for `stuck_seconds`.
    """

    def __init__(
        self,
        index_dir: str,
        storage_options: Mapping[str, str] | None = None,
        stuck_seconds: float = math.inf,
    ) -> None:
        self._files = IndexFiles(index_dir, storage_options)
        self.options = self._files.options
        self._stuck_seconds = stuck_seconds

    @rare_collections()
    def ensure(
        self, source: Source, selector: Selector, *, progress: ScanProgress | None = None, force: bool = False
    ) -> Snapshot:
        """Return the snapshot that `source.snapshot` asks for, and build it if necessary.

        `force` scans every part again, whatever `snapshot` says. The result must still match a pin.
        """
        scanner = self._reader(source, selector, source.snapshot)
        source = scanner.source
        self._check_index_dir(source)
        builder = SnapshotBuilder(scanner, progress)
        if not source.pin:
            scanner.selection.check_field_names()

        # The selection's key covers the pipeline's settings but not its code, so the code is compared here.
        # Its digest is None unless the user wrote one of the two methods.
        follows_changes = force or source.snapshot == "auto"
        code = digest_of_methods(type(selector), ("accept", "bucket")) if follows_changes else None
        stored_code = scanner.builds.code_digest() if code else None

        # With no stored digest, the code counts as unchanged.
        if force or stored_code not in (None, code):
            snapshot = builder.rebuild()
        elif source.pin:
            snapshot = self._open_pinned(scanner, source.pin)
        elif source.snapshot == "stored" and (build := scanner.builds.latest()):
            snapshot = Snapshot.open(self._files, SnapshotSummary.of_build(build))
        else:
            # Comparing the sizes reads the tables, so a damaged one must already be repairable.
            snapshot = _repairable(builder.update(), scanner, selector)
            if presence.has_resized_file(source, snapshot):
                snapshot = builder.rebuild()
        if code and code != stored_code:
            scanner.builds.write_code_digest(code)
        snapshot = _repairable(snapshot, scanner, selector)
        if source.snapshot != "auto":
            _require_joins_to_fit(scanner, snapshot)

        # Under `auto`, listing the parts has just shown that the files exist. That does not hold for a
        # `ListedSource`, whose parts are lists or tables that name other files.
        if source.snapshot != "auto" or isinstance(source, ListedSource):
            presence.require_some_file(source, snapshot)
        if source.pin and not presence.pin_is_of_source(scanner, snapshot):
            raise ConfigError(
                f"snapshot {source.pin} holds other records than this source does, perhaps those "
                f"of another split; {_HOW_TO_PIN}"
            )
        snapshot = _with_findings(snapshot, scanner)
        if isinstance(source, LabelledSource):
            source.check_labels(snapshot.classes)
        return snapshot

    def find(
        self, source: Source, selector: Selector, fingerprint: str, joins: tuple[JoinState, ...] = ()
    ) -> Snapshot | None:
        """Return the stored snapshot that a client names, or None if this source may not serve it.

        The snapshot may be of any age, but it must still be in the folder, it must have been built with the
        current selection, and it must belong to this source. To test that, five of its records are sampled,
        and the source must still select and be able to read a majority of them. Since `exclude` is part of
        the selection, no older snapshot can bring back an excluded record. The source's joined tables must
        also fit it. They are read now, unless `joins` has those that the server started with.
        """
        if not FINGERPRINT.fullmatch(fingerprint):  # It comes from a client, and becomes part of a path.
            return None
        scanner = self._scanner(source, selector)
        left_out = scanner.selection_documents(fingerprint).left_out()
        if left_out is None or not has_manifest(self._files, fingerprint):
            return None
        try:
            scanner = self._reader(source, selector, fingerprint, joins)
            # Files that are written after this count as changed, so any download comes first.
            snapshot = Snapshot.open(self._files, SnapshotSummary(fingerprint, left_out))
            _require_joins_to_fit(scanner, snapshot)
        except ConfigError as error:
            logger.warning("snapshot %s cannot be served: %s", fingerprint, error)
            return None
        if not presence.can_read_most(scanner.source, scanner.selection.stored_needs, snapshot):
            return None
        return _with_findings(snapshot, scanner)

    def stored(self, source: Source, selector: Selector) -> Snapshot | None:
        """Return the pinned or the last built snapshot, if any. It never scans, so this may be outdated."""
        if source.pin:
            return self.find(source, selector, source.pin)
        scanner = self._scanner(source, selector)
        if build := scanner.builds.latest_if_intact():
            if names_the_hub(source) or source.join:
                scanner = self._reader(
                    source, selector, "stored", build.findings.joins if build.findings else ()
                )
            return _with_findings(Snapshot.open(self._files, SnapshotSummary.of_build(build)), scanner)
        return None

    def fingerprints(self, source: Source, selector: Selector) -> list[str]:
        """List the stored snapshots that were built with this selection. Some may be of other sources."""
        built = SelectionDocuments.fingerprints(self._files, self._scanner(source, selector).selection.key)
        return sorted(fingerprint for fingerprint in built if has_manifest(self._files, fingerprint))

    def write_tag(self, tag: str, fingerprints: Mapping[str, str]) -> None:
        if why := self._files.why_read_only():
            raise ConfigError(f"--tag: index_dir cannot be written: {why}")
        self._files.write_document(f"tags/{tag}", dict(fingerprints))

    def read_tag(self, tag: str) -> dict[str, str]:
        """Return the fingerprint of each source under its label. An unknown tag has none."""
        return self._files.read_document(f"tags/{tag}") or {}

    def reopen(self, reference: str) -> Snapshot:
        """Open a snapshot from the `Snapshot.reference` of another process. This reads only the manifest."""
        summary = SnapshotSummary.from_json(json.loads(reference))
        return Snapshot.open(
            IndexFiles(*summary.files) if summary.files else self._files, summary, fresh=False
        )

    def load(self, fingerprint: str) -> Snapshot:
        """Open a snapshot that is known to exist, without its findings or a check against any source."""
        manifest = open_manifest(self._files, fingerprint, fresh=False)
        return Snapshot(self._files, manifest, SnapshotSummary(fingerprint, manifest.left_out))

    def build_share(
        self,
        source: Source,
        selector: Selector,
        share: int,
        shares: int,
        *,
        progress: ScanProgress | None = None,
        force: bool = False,
    ) -> None:
        """Scan one of several shares of the parts. A later `ensure` reuses the scans of all shares."""
        if not 0 <= share < shares:
            raise ConfigError(f"there is no share {share} of {shares}; shares count from 0")
        scanner = self._reader(source, selector, "auto")
        self._check_index_dir(scanner.source)
        SnapshotBuilder(scanner, progress).scan_share(share, shares, force=force)

    def verify(
        self, source: Source, selector: Selector, *, progress: ScanProgress | None = None
    ) -> list[str]:
        """Scan every part without writing, and list the differences from the pinned or the last snapshot."""
        return differences(self._reader(source, selector, "auto"), progress)

    def restore(self, source: Source, selector: Selector, snapshot: Snapshot) -> None:
        """Write an open snapshot's files again after they were deleted, so that its readers can continue."""
        findings = snapshot.summary.findings
        scanner = self._scanner(source, selector).downloaded(findings)
        scanner.joined()  # This stores the joined tables again, if they are unchanged.
        SnapshotBuilder(scanner.joined(findings.joins if findings else ())).restore(snapshot)

    def _scanner(self, source: Source, selector: Selector) -> Scanner:
        return Scanner(self._files, source, selector, self._stuck_seconds)

    def _reader(
        self, source: Source, selector: Selector, snapshot: str, joins: tuple[JoinState, ...] = ()
    ) -> Scanner:
        """Return a scanner that can read the files of a `snapshot`: `auto`, `stored` or a fingerprint."""
        scanner = self._scanner(source, selector)
        if names_the_hub(source):
            known = None
            if snapshot == "stored":
                known = build.findings if (build := scanner.builds.latest()) else None
            elif snapshot != "auto":
                known = scanner.selection_documents(snapshot).findings()
            scanner = scanner.downloaded(known)
        return scanner.joined(joins)

    def _check_index_dir(self, source: Source) -> None:
        """Refuse an `index_dir` inside the source's tree, where its files would be mistaken for data."""
        if isinstance(source, TreeSource) and (path := self._files.store.local_path("")):
            source.check_index_dir(path)

    def _open_pinned(self, scanner: Scanner, pin: str) -> Snapshot:
        folder = self._files.url
        if not has_manifest(self._files, pin):
            raise ConfigError(f"there is no snapshot {pin} in {folder}; check index_dir, or {_HOW_TO_PIN}")
        left_out = scanner.selection_documents(pin).left_out()
        if left_out is None:
            raise ConfigError(
                f"snapshot {pin} in {folder} was made with other fields, filters, buckets or "
                f"`version` than this dataset's; {_HOW_TO_PIN}"
            )
        return Snapshot.open(self._files, SnapshotSummary(pin, left_out))


def _repairable(snapshot: Snapshot, scanner: Scanner, selector: Selector) -> Snapshot:
    """Let the snapshot scan a part again if it finds that part's table damaged."""
    snapshot.repair = Rescanner(snapshot, scanner.source, selector, scanner.joins).repair
    return snapshot


def _require_joins_to_fit(scanner: Scanner, snapshot: Snapshot) -> None:
    """Raise `ConfigError` if the joined tables have changed in a way that a stored snapshot cannot follow."""
    if not scanner.joins:
        return
    findings = snapshot.summary.findings or scanner.selection_documents(snapshot.fingerprint).findings()
    if not are_same(findings, scanner.joins, "selecting"):
        raise ConfigError(
            f"snapshot {snapshot.fingerprint} was chosen by other rows or values than the joined tables have "
            f"now; {_HOW_TO_PIN}"
        )
    if not are_same(findings, scanner.joins, "scanned"):
        check_joins(scanner, snapshot)


def _with_findings(snapshot: Snapshot, scanner: Scanner) -> Snapshot:
    """Add the stored findings, and a digest of a few files for servers to compare with each other."""
    source = scanner.source
    findings = snapshot.summary.findings or scanner.selection_documents(snapshot.fingerprint).findings()
    if findings is None or findings.rules < scanner.selection.rules:
        # An older release built the snapshot, so its data warnings are obsolete and are dropped. The class
        # labels and corrections are derived again from the stored records.
        findings = findings_of(scanner, snapshot, OLDER_RULES)
    # The fingerprint of a `ListedSource` does not cover the contents of the files that it names, so two
    # servers with the same fingerprint could have different files.
    spot_check = presence.spot_check(source, snapshot) if isinstance(source, ListedSource) else ""
    findings = dataclasses.replace(findings, commits=scanner.commits, joins=scanner.joins)
    return snapshot.with_summary(findings=findings, spot_check=spot_check)
