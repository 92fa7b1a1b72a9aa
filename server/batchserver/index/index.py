"""Finding the snapshot that a config asks for, and building it if need be."""

import dataclasses
import logging
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from batchserver.core.digests import digest_of
from batchserver.core.errors import ConfigError
from batchserver.index.building import Progress, scan_parts
from batchserver.index.comparing import differences
from batchserver.index.files import IndexFiles, Unusable
from batchserver.index.manifest import Manifest, encode_manifest, fingerprint_of, manifest_name
from batchserver.index.presence import missing_files, require_some_file
from batchserver.index.scanning import EXCLUDED, MAX_TRACKED_EXCLUSIONS, LeftOut, Scan, Scanner, tally
from batchserver.index.selection import Selection, Selector
from batchserver.index.snapshot import Snapshot
from batchserver.sources.base import Part, Source

logger = logging.getLogger(__name__)

_HOW_TO_PIN = "run `batchserver index` with `snapshot: auto`, and pin the fingerprint that it prints"


class Index:
    """The snapshots in one folder. Any number of processes may build in it at once, and be killed."""

    def __init__(self, index_dir: str, storage_options: Mapping[str, str] | None = None) -> None:
        self._files = IndexFiles(index_dir, storage_options)
        self._storage_options = storage_options

    def ensure(
        self, source: Source, selector: Selector, *, progress: Progress | None = None, force: bool = False
    ) -> Snapshot:
        """The snapshot that `source.snapshot` asks for. `force` scans every part again.

        `progress(parts done, parts in all)` is called while parts are scanned.
        """
        self._check_place(source)
        snapshot = self._find_or_build(source, selector, progress, force)
        if source.lists_unchecked_files or source.snapshot != "auto":
            require_some_file(source, snapshot)
        return snapshot

    def _check_place(self, source: Source) -> None:
        if path := self._files.store.local_path(""):
            source.check_index_dir(path)

    def _find_or_build(
        self, source: Source, selector: Selector, progress: Progress | None, force: bool
    ) -> Snapshot:
        selection = Selection(source, selector, self._storage_options)
        pin = _pin(source)
        if pin and not force:
            return self._pinned(pin, selection)
        scanner = self._scanner(source, selection, force)
        name = f"latest/{scanner.key}"
        if source.snapshot == "stored" and not force and (kept := self._read_latest(scanner)):
            return self._open(kept["fingerprint"], kept["left_out"], fresh=True)
        latest = None if force else self._files.recall(name)
        parts = _list_parts(source, latest)
        listing = [[part.name, part.size, part.stamp] for part in parts]
        rescan = self._files.recall(f"{name}.rescan")
        known = None
        if latest and latest["rescan"] == rescan:
            if latest["parts"] == listing:
                try:
                    manifest = Manifest(self._files, latest["fingerprint"], fresh=True)
                    return Snapshot(self._files, manifest, latest["left_out"])
                except Unusable as problem:
                    logger.warning("snapshot %s %s; building it again", latest["fingerprint"], problem)
            else:
                known = self._known_scans(name, rescan)
        if why := self._files.why_read_only():
            return self._find_stored(scanner, parts, progress, known, why)
        scans = scan_parts(scanner, parts, progress, known)
        fingerprint, left_out = self._join(scanner, parts, scans)
        if pin and pin != fingerprint:
            raise ConfigError(
                f"the source now gives snapshot {fingerprint}, not the pinned {pin}; pin the new one, "
                "or see what differs with `batchserver index --verify`"
            )
        by_key = dict(zip(map(scanner.part_key, parts), scans, strict=True))
        self._files.write_document(f"{name}.scans", {"rescan": rescan, "scans": by_key})
        self._files.write_document(
            name, {"fingerprint": fingerprint, "left_out": left_out, "parts": listing, "rescan": rescan}
        )
        return self._open(fingerprint, left_out, fresh=True)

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
        if why := self._files.why_read_only():
            raise ConfigError(f"index_dir cannot be written: {why}")
        scanner = self._scanner(source, Selection(source, selector, self._storage_options), force)
        scan_parts(scanner, source.parts({})[share::shares], progress)
        if force:
            # The listing is unchanged, so the next `ensure` must be told that the scans are not.
            self._files.write_document(f"latest/{scanner.key}.rescan", uuid.uuid4().hex)

    def load(self, fingerprint: str) -> Snapshot:
        """A snapshot that is known to exist. Nothing is listed, and no table is read."""
        return self._open(fingerprint, None, fresh=False)

    def verify(self, source: Source, selector: Selector, *, progress: Progress | None = None) -> list[str]:
        """Scan everything, writing nothing, and give a line for each difference from the stored snapshot."""
        selection = Selection(source, selector, self._storage_options)
        scanner = dataclasses.replace(self._scanner(source, selection, force=True), stores=False)
        fingerprint = _pin(source) or (self._read_latest(scanner) or {}).get("fingerprint")
        if not fingerprint:
            folder = self._files.store.url("")
            return [f"no index of this source is stored in {folder}; run without --verify first"]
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
            lines += missing_files(source, Snapshot(self._files, manifest, {}))
        return lines

    def _scanner(self, source: Source, selection: Selection, force: bool) -> Scanner:
        key = digest_of([selection.key, type(source).__qualname__, source.location()])
        return Scanner(self._files, source, selection, key, reuses=not force)

    def _read_latest(self, scanner: Scanner) -> Any:
        name = f"latest/{scanner.key}"
        try:
            return self._files.read_document(name)
        except Unusable as problem:
            raise ConfigError(self._files.complaint(name, problem)) from None

    def _known_scans(self, latest_name: str, rescan: str | None) -> dict[str, Scan] | None:
        """The last build's scans, from one file rather than one for each part."""
        stored = self._files.recall(f"{latest_name}.scans")
        if not stored or stored["rescan"] != rescan:
            return None
        return {key: Scan.from_json(scan) for key, scan in stored["scans"].items()}

    def _open(self, fingerprint: str, left_out: LeftOut | None, *, fresh: bool) -> Snapshot:
        try:
            manifest = Manifest(self._files, fingerprint, fresh=fresh)
        except Unusable as problem:
            if self._files.is_remote and not fresh:
                return self._open(fingerprint, left_out, fresh=True)
            raise ConfigError(self._files.complaint(manifest_name(fingerprint), problem)) from None
        return Snapshot(self._files, manifest, manifest.left_out if left_out is None else left_out)

    def _pinned(self, fingerprint: str, selection: Selection) -> Snapshot:
        folder = self._files.store.url("")
        if not self._files.store.stat(manifest_name(fingerprint)):
            raise ConfigError(
                f"there is no snapshot {fingerprint} in {folder}; check index_dir, or {_HOW_TO_PIN}"
            )
        name = _selection_name(fingerprint, selection)
        try:
            left_out = self._files.read_document(name)
        except Unusable as problem:
            raise ConfigError(self._files.complaint(name, problem)) from None
        if left_out is None:
            raise ConfigError(
                f"snapshot {fingerprint} in {folder} was made with other fields, filters, buckets or "
                f"`version` than this dataset's; {_HOW_TO_PIN}"
            )
        return self._open(fingerprint, left_out, fresh=True)

    def _find_stored(
        self,
        scanner: Scanner,
        parts: Sequence[Part],
        progress: Progress | None,
        known: dict[str, Scan] | None,
        why_read_only: str,
    ) -> Snapshot:
        """Nothing can be stored, but the records may be a stored snapshot's, at a new time or place."""
        if self._files.store.stat("format"):
            scans = scan_parts(dataclasses.replace(scanner, stores=False), parts, progress, known)
            fingerprint = fingerprint_of(scanner.source.version, parts, scans)
            if self._files.store.stat(manifest_name(fingerprint)):
                logger.warning("index_dir is read-only; `snapshot: %s` would spare this scan", fingerprint)
                return self._open(fingerprint, _sum_left_out(scans), fresh=True)
        raise ConfigError(
            "the source has no up-to-date index, and index_dir is read-only; choose another index_dir, "
            f"run `batchserver index` where it can be written, or pin a stored snapshot ({why_read_only})"
        )

    def _join(self, scanner: Scanner, parts: Sequence[Part], scans: Sequence[Scan]) -> tuple[str, LeftOut]:
        left_out = _sum_left_out(scans)
        if not any(scan.counts for scan in scans):
            reasons = "; ".join(
                f"{count:,} because {reason} ({names[0]})" for reason, (count, names) in left_out.items()
            )
            raise ConfigError(
                f"the source has no records left. Left out: {reasons}. Check the source and its filters"
                if reasons
                else f"the source has no records; check that {parts[0].name if parts else 'it'} is not empty"
            )
        _warn_of_idle_exclusions(scanner.selection, scans, left_out)
        fingerprint = fingerprint_of(scanner.source.version, parts, scans)
        manifest = encode_manifest(fingerprint, parts, scans, left_out)
        try:
            is_stored = manifest.endswith(Manifest(self._files, fingerprint, fresh=True).checksum)
        except Unusable:
            is_stored = False
        if not is_stored:
            self._files.write(manifest_name(fingerprint), [manifest])
        self._files.write_document(_selection_name(fingerprint, scanner.selection), left_out)
        return fingerprint, left_out


def _pin(source: Source) -> str | None:
    return None if source.snapshot in ("auto", "stored") else source.snapshot


def _selection_name(fingerprint: str, selection: Selection) -> str:
    return f"selections/{fingerprint}-{selection.key}"


def _list_parts(source: Source, latest: Any) -> list[Part]:
    return source.parts({row[0]: Part(*row) for row in latest["parts"]} if latest else {})


def _sum_left_out(scans: Sequence[Scan]) -> LeftOut:
    left_out: LeftOut = {}
    for scan in scans:
        for reason, (count, culprits) in sorted(scan.left_out.items()):
            tally(left_out, reason, count, culprits)
    return left_out


def _warn_of_idle_exclusions(selection: Selection, scans: Sequence[Scan], left_out: LeftOut) -> None:
    # Matches of a long list are not tracked, so it is known to be idle only if it excluded nothing.
    if len(selection.exclusions) > MAX_TRACKED_EXCLUSIONS and EXCLUDED in left_out:
        return
    if idle := selection.exclusions.difference(*(scan.exclusions_met for scan in scans)):
        logger.warning(
            "%d excluded entries match no key or record name, such as %s; "
            "write names as they are inside the source, and check for lost leading zeros",
            len(idle),
            ", ".join(map(repr, sorted(idle)[:3])),
        )
