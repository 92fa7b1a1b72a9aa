"""Everything in the index that exists only to open the files of older releases.

Tables and manifests have never changed. The documents have gained items. The `upgraded_...` functions bring a
document that was just read into the current form, and `padded_scan` keeps the layout of one that is written.
"""

from typing import Any

from batchserver.sources.base import FIRST_SCAN_RULES

OLDER_RULES = 0
"""The `Findings.rules` of an open snapshot that was scanned under any rules before the current ones."""


def upgraded_scan(items: list[Any]) -> list[Any]:
    """Convert the stored items of a scan from any release to the fields of `Scan`.

    Release 0.1.0 stored four items, and 0.2.0 stored six. `Scan` has defaults for the others. Both stored the
    matches of exclusions as a list. That list can be dropped: the scan rules for exclusions have changed
    since, so such a scan is never reused. The fifth item held the data warnings of 0.2.0, and is now ignored.
    """
    table, counts, left_out, matches, *newer = items
    return [table, counts, left_out, matches if isinstance(matches, dict) else {}, *newer[1:]]


def padded_scan(items: list[Any]) -> list[Any]:
    """Insert an empty fifth item before writing, so that later items keep their position in every release."""
    return [*items[:4], [], *items[4:]]


def upgraded_build(document: dict[str, Any]) -> dict[str, Any]:
    """Add defaults for the rules and the findings, which release 0.1.0 did not store."""
    return {"rules": FIRST_SCAN_RULES, "findings": None} | document
