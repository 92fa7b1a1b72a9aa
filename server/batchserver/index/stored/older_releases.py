"""Everything in the index that exists only to open the files of older releases.

Tables and manifests have never changed. The documents have gained items, and these functions bring one that
was just read into the current form.
"""

from typing import Any

from batchserver.sources.base import FIRST_SCAN_RULES

OLDER_RULES = 0
"""The `Findings.rules` of an open snapshot that was scanned under any rules before the current ones."""


def upgraded_scan(items: list[Any]) -> list[Any]:
    """Release 0.1.0 stored four items, and 0.2.0 stored six. `Scan` has defaults for the others.

    Both stored the matches of exclusions as a list. A scan with exclusions has other rules by now and is not
    reused, so the list can be dropped. The fifth item held the data warnings of 0.2.0, and is now ignored.
    """
    table, counts, left_out, matches, *newer = items
    return [table, counts, left_out, matches if isinstance(matches, dict) else {}, *newer[1:]]


def padded_scan(items: list[Any]) -> list[Any]:
    """Keep an empty fifth item, so that each later item has the same position in every release."""
    return [*items[:4], [], *items[4:]]


def upgraded_build(document: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 stored no rules and no findings."""
    return {"rules": FIRST_SCAN_RULES, "findings": None} | document
