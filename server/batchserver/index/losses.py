"""The account of the records that a scan left out, and the limit on how many may be lost.

A scan reports each record or file that it leaves out, with a reason. The reason is one of three kinds:

- Harmless. It was not a sample (junk, a README, a table's header), or the config left it out (`where`,
  `exclude`, `portion`, a size or length filter). These are counted, but never logged or refused.
- An unreadable file. An unknown number of records is lost with it, so the source is refused.
- A lost record, which is missing, damaged or incomplete. Every reason that is not listed as one of the other
  kinds is of this kind. Evaluation tolerates none, and training tolerates `TRAINING_LOST_SHARE`.

The source's `max_lost_share` replaces both limits. Indexes store only the text of each reason, and the kind
is looked up at each start, so that key never changes an index or a fingerprint.
"""

import logging
import math

from batchserver.core.errors import ConfigError
from batchserver.formats.junk import JUNK
from batchserver.index.portion import OUTSIDE_PORTION
from batchserver.index.selection import EXCLUDED, REFUSED
from batchserver.index.snapshot import Snapshot
from batchserver.sources.base import LeftOut, Source
from batchserver.sources.conditions import is_failed_condition

logger = logging.getLogger(__name__)

TRAINING_LOST_SHARE = 0.05
_REASONS_SHOWN = 3

_HARMLESS_IN_ANY_SOURCE = (
    JUNK,
    EXCLUDED,
    OUTSIDE_PORTION,
    # `where`, on a value that a record does not have
    "its json has no ",
    "its json has null for ",
    # The pipelines' filters
    REFUSED,
    "it is smaller than its bucket",
    "its bucket would have a side shorter than",
    "it is an image, and `frames`",
    "its video is too short",
)
"""The beginnings of the reasons."""


def is_loss(source: Source, reason: str) -> bool:
    return not (
        reason in source.harmless_reasons
        or reason.startswith(_HARMLESS_IN_ANY_SOURCE)
        or is_failed_condition(reason)
    )


def check_losses(
    label: str, source: Source, snapshot: Snapshot, evaluation: bool, *, quiet: bool = False
) -> None:
    """Raise `ConfigError` if too many records are lost. Log a smaller loss, unless the config accepts it."""
    lost = {reason: counted for reason, counted in snapshot.left_out.items() if is_loss(source, reason)}
    # A pin may name a snapshot of older scan rules, which gave harmless files the reasons of lost ones.
    if not lost or snapshot.rules < source.scan_rules:
        return
    files = sum(count for reason, (count, _) in lost.items() if reason in source.unreadable_file_reasons)
    records = sum(count for count, _ in lost.values()) - files
    # An unreadable file is assumed to have held as many records as the average file.
    estimate = records + files * len(snapshot) / len(snapshot.manifest.filled_parts())
    share = estimate / (estimate + len(snapshot))

    limit = source.max_lost_share
    if limit is None:
        limit = 0 if evaluation or files else TRAINING_LOST_SHARE
    amount = f"{files:,} of its files cannot be read completely" if files else ""
    if records:
        amount = " and ".join(
            filter(None, (amount, f"{records:,} of {records + len(snapshot):,} records are lost"))
        )
    accepting = f"`max_lost_share: {math.ceil(share * 1000) / 1000:g}`"
    if share > limit:
        raise ConfigError(
            f"{amount}: {_described(lost)}. {_rule(source, evaluation, files)}. Restore them, or leave them "
            f"out by setting {accepting} in the source"
        )
    if source.max_lost_share is None and not quiet:
        logger.warning(
            "%s: %s: %s. Restore them, or accept the loss with %s", label, amount, _described(lost), accepting
        )


def _described(lost: LeftOut) -> str:
    commonest = sorted(lost.items(), key=lambda item: -item[1][0])
    shown = [f"{count:,} because {reason} ({', '.join(names[:3])})" for reason, (count, names) in commonest]
    if len(shown) > _REASONS_SHOWN:
        shown[_REASONS_SHOWN:] = ["others for other reasons"]
    return "; ".join(shown)


def _rule(source: Source, evaluation: bool, files: int) -> str:
    if source.max_lost_share is not None:
        return f"That is more than `max_lost_share: {source.max_lost_share:g}` allows"
    if files:
        return "The download or the copy may have been interrupted"
    if evaluation:
        return "An evaluation dataset must be complete"
    return f"A training dataset may lose at most {TRAINING_LOST_SHARE:.0%}"
