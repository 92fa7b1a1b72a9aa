"""What is known about a snapshot besides its records: doubts, class labels and corrections.

Findings are worked out once, when a snapshot is built or when one of older rules is first opened, and are
stored beside it. They never enter its fingerprint.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from batchproto.doubts import Doubt, Doubts
from batchserver.core.doubts import collecting, note_doubt
from batchserver.core.records import Needs
from batchserver.formats.junk import JUNK
from batchserver.index.portion import OUTSIDE_PORTION
from batchserver.index.selection import EXCLUDED, REFUSED
from batchserver.sources.base import FIRST_SCAN_RULES, Contents, LeftOut, Source
from batchserver.sources.conditions import is_failed_condition

LARGE_SHARE_LOST = 0.1
LARGE_SHARE_REFUSED = 0.5


@dataclass(frozen=True)
class Findings:
    rules: int = FIRST_SCAN_RULES
    """The source's `scan_rules` when these were worked out."""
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
        spot_check = value.get("spot_check", "")
        return cls(value["rules"], doubts, dict(value["classes"]), value["corrections"], spot_check)


def doubts_to_json(doubts: Iterable[Doubt]) -> list[Any]:
    return [[doubt.what, doubt.fix, doubt.count, doubt.names] for doubt in doubts]


def doubts_from_json(rows: list[Any]) -> list[Doubt]:
    return [Doubt(what, fix, count, tuple(names)) for what, fix, count, names in rows]


def findings_of(source: Source, needs: Needs, stored: Contents, doubts: Iterable[Doubt]) -> Findings:
    return Findings(
        source.scan_rules,
        list(Doubts(doubts)),
        source.class_labels(stored),
        source.corrections(stored, needs),
    )


def review(source: Source, needs: Needs, stored: Contents) -> Findings:
    """The findings of a snapshot that today's rules have not scanned. The data is not scanned again."""
    doubts = Doubts()
    if source.scan_rules > FIRST_SCAN_RULES:
        with collecting(doubts):
            for name in source.misread(stored, needs):
                note_doubt(
                    "files that the stored index, made by an earlier release, may have misread",
                    "run `batchserver index --force` between runs, since records and labels may change",
                    name,
                )
    return findings_of(source, needs, stored, doubts)


def large_shares_left_out(source: Source, left_out: LeftOut, records: int) -> Iterator[Doubt]:
    """What `where` and `exclude` leave out was asked for by name, and so is never doubtful."""
    refused: LeftOut = {}
    lost: LeftOut = {}
    for reason, (count, culprits) in left_out.items():
        if reason == EXCLUDED or is_failed_condition(reason):
            continue
        if reason == OUTSIDE_PORTION:
            records += count
        elif reason == REFUSED:
            refused[reason] = (count, culprits)
        elif reason != JUNK and source.loses_samples(reason, culprits):
            lost[reason] = (count, culprits)
    yield from _if_large(lost, records, LARGE_SHARE_LOST, "mend or remove them, or correct the source's keys")
    yield from _if_large(refused, records, LARGE_SHARE_REFUSED, "check the pipeline's filter keys")


def _if_large(left_out: LeftOut, records: int, large_share: float, fix: str) -> Iterator[Doubt]:
    count = sum(count for count, _ in left_out.values())
    share = count / (count + records)
    if share > large_share:
        reason = max(left_out, key=lambda reason: left_out[reason][0])
        _, names = left_out[reason]
        what = f"samples left out ({share:.0%} of the source), most often because {reason}"
        yield from Doubts([Doubt(what, fix, count, tuple(names))])
