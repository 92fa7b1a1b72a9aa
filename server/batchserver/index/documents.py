"""The small documents that lead from a config to its snapshot.

Indexes of earlier releases must still open, so a document only gains fields, and each may be absent.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchserver.core.errors import ConfigError
from batchserver.index.files import IndexFiles, Unusable
from batchserver.index.findings import Findings
from batchserver.index.scanning import Scan, Scanner
from batchserver.index.selection import Selection
from batchserver.sources.base import FIRST_SCAN_RULES, LeftOut, Part


@dataclass(frozen=True)
class Build:
    """A listing of a source, and the snapshot that it gave."""

    parts: list[Part]
    fingerprint: str
    left_out: LeftOut
    rescan: str | None
    """The value of `LatestBuild.rescan` when it began."""
    rules: int
    findings: Findings | None
    """Also here, because another location may give the same snapshot with other doubts."""

    def to_json(self) -> dict[str, Any]:
        return {
            "parts": [[part.name, part.size, part.stamp] for part in self.parts],
            "fingerprint": self.fingerprint,
            "left_out": self.left_out,
            "rescan": self.rescan,
            "rules": self.rules,
            "findings": self.findings and self.findings.to_json(),
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Build":
        findings = value.get("findings")
        return cls(
            parts=[Part(*row) for row in value["parts"]],
            fingerprint=value["fingerprint"],
            left_out=value["left_out"],
            rescan=value["rescan"],
            rules=value.get("rules", FIRST_SCAN_RULES),
            findings=findings and Findings.from_json(findings),
        )


class LatestBuild:
    """The documents under `latest/`, of one source at one location with one selection."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._files = scanner.files
        self._name = f"latest/{scanner.key}"

    def read(self) -> Build | None:
        """None if there has been no build. A damaged document is an error."""
        value = _read(self._files, self._name)
        return value and Build.from_json(value)

    def recall(self) -> Build | None:
        """None if there has been no build, or its document is damaged."""
        value = self._files.recall(self._name)
        return value and Build.from_json(value)

    def scans(self, rescan: str | None) -> dict[str, Scan]:
        """Its scans by their parts' keys, from one file rather than one for each part."""
        value = self._files.recall(f"{self._name}.scans")
        if not value or value["rescan"] != rescan:
            return {}
        return {key: Scan.from_json(scan) for key, scan in value["scans"].items()}

    def is_current(self, build: Build) -> bool:
        """Whether the listed files that its scans found missing or damaged are still as they were."""
        scanner = self._scanner
        if not scanner.source.lists_unchecked_files or not build.left_out:
            return True
        scans = self.scans(build.rescan)
        known = ((part, scans.get(scanner.part_key(part))) for part in build.parts)
        return all(scan and scanner.is_current(part, scan) for part, scan in known)

    def write(self, build: Build, scans: Sequence[Scan]) -> None:
        keys = map(self._scanner.part_key, build.parts)
        by_key = {key: scan.to_json() for key, scan in zip(keys, scans, strict=True)}
        self._files.write_document(f"{self._name}.scans", {"rescan": build.rescan, "scans": by_key})
        self._files.write_document(self._name, build.to_json())

    def rescan(self) -> str | None:
        """A token that changes when parts are scanned again by force, which a listing cannot show."""
        return self._files.recall(f"{self._name}.rescan")

    def note_rescan(self) -> None:
        self._files.write_document(f"{self._name}.rescan", uuid.uuid4().hex)

    def code(self) -> str | None:
        """The digest of the user's code that selected the records. Release 0.2.0 stored none."""
        return self._files.recall(f"{self._name}.code")

    def note_code(self, digest: str) -> None:
        if not self._files.why_read_only():
            self._files.write_document(f"{self._name}.code", digest)


class Provenance:
    """The documents under `selections/`: the proof that a selection gave a snapshot, and its findings."""

    def __init__(self, files: IndexFiles, fingerprint: str, selection: Selection) -> None:
        self._files = files
        self._name = f"selections/{fingerprint}-{selection.key}"

    def left_out(self) -> LeftOut | None:
        """None if this selection never gave the snapshot. A damaged document is an error."""
        return _read(self._files, self._name)

    def findings(self) -> Findings | None:
        value = self._files.recall(f"{self._name}.findings")
        return value and Findings.from_json(value)

    def write_findings(self, findings: Findings) -> None:
        self._files.write_document(f"{self._name}.findings", findings.to_json())

    def write(self, left_out: LeftOut, findings: Findings) -> None:
        # The proof comes last: a snapshot that has one but no findings is treated as one of older rules.
        self.write_findings(findings)
        self._files.write_document(self._name, left_out)


def _read(files: IndexFiles, name: str) -> Any:
    try:
        return files.read_document(name)
    except Unusable as problem:
        raise ConfigError(files.complaint(name, problem)) from None
