"""What is known about a snapshot besides its records: data warnings, class labels and corrections.

Findings are worked out when a snapshot is built, and are stored beside it. They never enter its fingerprint.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from batchproto.doubts import Doubt, Doubts
from batchserver.index.selection import Selection
from batchserver.sources.base import FIRST_SCAN_RULES, Contents, Source

OLDER_RULES = 0
"""The `rules` of an open snapshot that was scanned under any rules before the current ones."""


@dataclass(frozen=True)
class Findings:
    rules: int = FIRST_SCAN_RULES
    """The version of the scan rules when the snapshot was scanned."""
    doubts: list[Doubt] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    corrections: list[str] = field(default_factory=list)
    spot_check: str = ""
    """Of the files that were scanned. Empty says nothing."""

    def to_json(self) -> dict[str, Any]:
        return {
            "rules": self.rules,
            "doubts": doubts_to_json(self.doubts),
            # As pairs, because documents are written with sorted keys, and these are in the labels' order.
            "classes": list(self.classes.items()),
            "corrections": self.corrections,
            "spot_check": self.spot_check,
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Findings":
        doubts = doubts_from_json(value["doubts"])
        return cls(value["rules"], doubts, dict(value["classes"]), value["corrections"], value["spot_check"])


def doubts_to_json(doubts: Iterable[Doubt]) -> list[Any]:
    return [[doubt.what, doubt.fix, doubt.count, doubt.names] for doubt in doubts]


def doubts_from_json(rows: list[Any]) -> list[Doubt]:
    return [Doubt(what, fix, count, tuple(names)) for what, fix, count, names in rows]


def findings_of(source: Source, selection: Selection, stored: Contents, doubts: Iterable[Doubt]) -> Findings:
    return Findings(
        selection.rules,
        list(Doubts(doubts)),
        source.class_labels(stored),
        source.corrections(stored, selection.stored_needs),
    )
