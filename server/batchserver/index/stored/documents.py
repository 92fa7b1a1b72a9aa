"""The small JSON documents that lead from a config to its snapshot.

Users keep their indexes across releases, so a document may only gain items, and `older_releases.py` must
supply each new item for the documents that lack it. The names of the documents are frozen.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from batchproto.data_warnings import DataWarning
from batchserver.core.digests import digest_of
from batchserver.index.stored.files import IndexFiles
from batchserver.index.stored.older_releases import padded_scan, upgraded_build, upgraded_scan
from batchserver.index.stored.tables import Counts, counts_from_json
from batchserver.sources.base import FIRST_SCAN_RULES, LeftOut, Part
from batchserver.sources.join.stored import JoinState

ExclusionMatches = dict[str, dict[str, str]]
"""For each entry of `exclude` or `exclude_file`, up to two matching records, each with its kind of match."""


class Scan(NamedTuple):
    """The result of scanning one part."""

    table: str
    """The digest of the records that were kept, which names their table. An empty table is not stored."""
    counts: Counts
    left_out: LeftOut
    exclusion_matches: ExclusionMatches
    rules: int = FIRST_SCAN_RULES
    lost_files: Mapping[str, int | None] = {}
    """The listed files that were missing (None) or damaged (their size). See `ListedSource.file_sizes`."""
    unmet_fields: Sequence[str] = ()
    """The stored fields that the `fields` key names, but that no record of the part has."""
    plugin_records: Sequence[Sequence[Any]] = ()
    """A few records that seem to need one of Pillow's plugins: its module, and their name and locator."""

    def to_json(self) -> list[Any]:
        return padded_scan(list(self))

    @classmethod
    def from_json(cls, value: list[Any]) -> "Scan":
        table, counts, *others = upgraded_scan(value)[: len(cls._fields)]
        return cls(table, counts_from_json(counts), *others)


@dataclass(frozen=True)
class Findings:
    """What a build learned about a snapshot besides its records. None of it is in the fingerprint."""

    rules: int = FIRST_SCAN_RULES
    """The version of the scan rules under which the snapshot was scanned."""
    warnings: list[DataWarning] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    corrections: list[str] = field(default_factory=list)
    """See `Source.corrections`."""
    spot_check: str = ""
    """A digest of a few files at the time of the build, or empty. See `presence.spot_check`."""
    commits: dict[str, str] = field(default_factory=dict)
    """The commit of each revision on the Hugging Face Hub that the source names. See `sources/hub.py`."""
    joins: tuple[JoinState, ...] = ()
    """The joined tables of the build. In an open snapshot, they are the ones to serve it with."""
    plugin_records: list[list[Any]] = field(default_factory=list)
    """As in `Scan`, with the number of the record's part after the module."""

    def to_json(self) -> dict[str, Any]:
        return {
            "rules": self.rules,
            "doubts": list(map(astuple, self.warnings)),  # The stored name of the warnings.
            # Documents are written with sorted keys, so the classes are stored as pairs to keep their order.
            "classes": list(self.classes.items()),
            "corrections": self.corrections,
            "spot_check": self.spot_check,
            **({"commits": self.commits} if self.commits else {}),
            **({"joins": self.joins} if self.joins else {}),
            **({"plugin_records": self.plugin_records} if self.plugin_records else {}),
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Findings":
        warnings = [
            DataWarning(what, fix, count, tuple(names)) for what, fix, count, names in value["doubts"]
        ]
        classes = dict(value["classes"])
        commits = value.get("commits", {})
        joins = tuple(JoinState(*each) for each in value.get("joins", ()))
        optional = commits, joins, value.get("plugin_records", [])
        return cls(value["rules"], warnings, classes, value["corrections"], value["spot_check"], *optional)


@dataclass(frozen=True)
class Build:
    """A listing of a source's parts, and the snapshot that was built from it."""

    parts: list[Part]
    fingerprint: str
    left_out: LeftOut
    rescan: str | None
    """The value of `BuildDocuments.rescan_token` when the build began."""
    rules: int
    findings: Findings | None
    """A copy of the findings, since another location may give the same snapshot with different findings."""

    def to_json(self) -> dict[str, Any]:
        parts = [[part.name, part.size, part.stamp] for part in self.parts]
        return vars(self) | {"parts": parts, "findings": self.findings and self.findings.to_json()}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Build":
        value = upgraded_build(value)
        parts = [Part(*row) for row in value["parts"]]
        findings = value["findings"] and Findings.from_json(value["findings"])
        return cls(parts, value["fingerprint"], value["left_out"], value["rescan"], value["rules"], findings)


class BuildDocuments:
    """The documents under `latest/` and `scans/` for one source at one location with one selection.

    Scans also depend on the joined tables and on `Selection.scanned_texts`, which the key leaves out.
    """

    def __init__(
        self, files: IndexFiles, key: str, texts: list[str], joins: Sequence[JoinState] = ()
    ) -> None:
        self._files = files
        self._texts = texts
        other_inputs = [*(join.scanned for join in joins), *texts]
        self._key = digest_of([key, other_inputs]) if other_inputs else key
        self._name = f"latest/{key}"

    def latest(self) -> Build | None:
        """Return the last build, or None if there has been none. A damaged document is an error."""
        return self._matching_build(self._files.read_document(self._name))

    def latest_if_intact(self) -> Build | None:
        """Return the last build, or None if there has been none or its document is damaged."""
        return self._matching_build(self._files.read_if_intact(self._name))

    def _matching_build(self, value: dict[str, Any] | None) -> Build | None:
        """Ignore a build that read other columns as text. The builds of older releases do not state them."""
        if not value or value.get("texts", self._texts) != self._texts:
            return None
        return Build.from_json(value)

    def scans(self, rescan: str | None) -> dict[str, Scan]:
        """Return the last build's scans by `part_key`, unless parts have been scanned by force since.

        They are copies of the documents under `scans/`, which save reading one file for each part.
        """
        value = self._files.read_if_intact(f"{self._name}.scans")
        if not value or value["rescan"] != rescan:
            return {}
        return {key: Scan.from_json(scan) for key, scan in value["scans"].items()}

    def write(self, build: Build, scans: Sequence[Scan]) -> None:
        by_key = {self.part_key(part): scan.to_json() for part, scan in zip(build.parts, scans, strict=True)}
        self._files.write_document(f"{self._name}.scans", {"rescan": build.rescan, "scans": by_key})
        self._files.write_document(self._name, build.to_json() | {"texts": self._texts})

    def part_key(self, part: Part) -> str:
        return digest_of([self._key, part.name, part.size, part.stamp])

    def scan_name(self, part: Part) -> str:
        key = self.part_key(part)
        return f"scans/{key[:2]}/{key}"

    def rescan_token(self) -> str | None:
        """Return a random value that changes whenever a share of the parts is scanned by force.

        Such a scan may find other records although no stamp has changed, so it makes the last build outdated.
        """
        return self._files.read_if_intact(f"{self._name}.rescan")

    def renew_rescan_token(self) -> None:
        self._files.write_document(f"{self._name}.rescan", uuid.uuid4().hex)

    def code_digest(self) -> str | None:
        """Return the digest of the user's `accept` and `bucket` at the last build, if one was stored."""
        return self._files.read_if_intact(f"{self._name}.code")

    def write_code_digest(self, digest: str) -> None:
        if not self._files.why_read_only():
            self._files.write_document(f"{self._name}.code", digest)


class SelectionDocuments:
    """The documents under `selections/` for one snapshot and one selection.

    A fingerprint does not reveal which filters were applied. These documents exist only if the selection
    gave the snapshot, which lets the index refuse a snapshot that was built with other filters.
    """

    def __init__(self, files: IndexFiles, fingerprint: str, selection_key: str) -> None:
        self._files = files
        self._name = f"selections/{fingerprint}-{selection_key}"

    @staticmethod
    def fingerprints(files: IndexFiles, selection_key: str) -> list[str]:
        """List the snapshots that a selection has given."""
        ending = f"-{selection_key}"
        documents = files.store.list("selections", keep=lambda name: name.endswith(ending))
        return [document.name.removeprefix("selections/").removesuffix(ending) for document in documents]

    def left_out(self) -> LeftOut | None:
        """Return None if the selection never gave the snapshot. A damaged document is an error."""
        return self._files.read_document(self._name)

    def findings(self) -> Findings | None:
        value = self._files.read_if_intact(f"{self._name}.findings")
        return value and Findings.from_json(value)

    def write(self, left_out: LeftOut, findings: Findings) -> None:
        # The findings come first, because a snapshot without them is treated as one of an older release.
        self._files.write_document(f"{self._name}.findings", findings.to_json())
        self._files.write_document(self._name, left_out)
