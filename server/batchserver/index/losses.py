"""The account of the records that a scan left out, and the limit on how many may be lost.

A scan reports each record or file that it leaves out, with a reason. The reason is one of three kinds:

- Harmless. It was not a sample (junk, a README, a table's header), or the config left it out (`where`,
  `exclude`, `portion`, a size or length filter). These are counted, but never logged or refused.
- A missing or unreadable file. An unknown number of records is lost with it, so the source is refused.
- A lost record, which is missing, damaged or incomplete. Every reason that is not listed as one of the other
  kinds is of this kind. Evaluation tolerates none, and training tolerates `TRAINING_LOST_SHARE`.

The source's `max_lost_share` replaces both limits. Indexes store only the text of each reason, and the kind
is looked up at each start, so that key never changes an index or a fingerprint.
"""

import logging
import math
from collections.abc import Iterator
from fractions import Fraction

from batchserver.core.errors import ConfigError
from batchserver.formats.junk import JUNK
from batchserver.index.emptiness import READ_VIDEOS, is_unread_video, lacks_a_field
from batchserver.index.exclusions import EXCLUDED
from batchserver.index.portion import OUTSIDE_PORTION
from batchserver.index.selection import REFUSED
from batchserver.index.snapshot import Snapshot
from batchserver.sources.base import NO_IMAGE_SIZE, LeftOut, Source

logger = logging.getLogger(__name__)

TRAINING_LOST_SHARE = 0.05
_SHOWN = 3
_MISSING_PART = "file is missing from a numbered set"

# These hold the beginnings of reasons, in the order in which a scan applies them.
_UNSELECTED = (EXCLUDED, "it fails ", "its json has no ", "its json has null for ", OUTSIDE_PORTION)
_INCOMPLETE = ("it has no ", NO_IMAGE_SIZE)
_FILTERED = (
    REFUSED,
    "it is smaller than its bucket",
    "its bucket would have a side shorter than",
    "it is an image, and `frames`",
    "its video is too short",
)


def is_not_a_sample(source: Source, reason: str) -> bool:
    return reason == JUNK or reason in source.harmless_reasons


def lost_records(source: Source, snapshot: Snapshot) -> LeftOut:
    """The part of `snapshot.left_out` that counts as loss."""
    # Older scan rules gave harmless files the same reasons as lost ones.
    if snapshot.has_older_rules:
        return {}
    return {
        reason: counted
        for reason, counted in snapshot.left_out.items()
        if not is_not_a_sample(source, reason) and not reason.startswith(_UNSELECTED + _FILTERED)
    }


def check_losses(
    label: str, source: Source, snapshot: Snapshot, evaluation: bool, *, quiet: bool = False
) -> None:
    """Raise `ConfigError` if too many records are lost. Log a smaller loss, unless the config accepts it."""
    lost = lost_records(source, snapshot)
    if not source.pin and not snapshot.has_older_rules and (gaps := source.missing_parts(snapshot.parts())):
        lost[_MISSING_PART] = (len(gaps), gaps)
    if not lost:
        return
    file_reasons = {_MISSING_PART, *source.unreadable_file_reasons}
    files = sum(count for reason, (count, _) in lost.items() if reason in file_reasons)
    records = _count(lost) - files
    share = _lost_share(snapshot, lost, records, files)
    limit = source.max_lost_share
    if limit is None:
        limit = 0 if evaluation or files else TRAINING_LOST_SHARE

    if files:
        problem = f"the data is incomplete: {_described(lost)}"
    else:
        problem = f"{share:.1%} of the records are lost: {_described(lost)}"
    accepting = f"accept the loss with `max_lost_share: {math.ceil(share * 1000) / 1000:g}` in the source"
    fixes = ", or ".join([*_fixes(source, lost, files), accepting])
    if share > limit:
        raise ConfigError(f"{problem}. {_rule(source, evaluation, files)}; {fixes}")
    if source.max_lost_share is None and not quiet:
        logger.warning("%s: %s; %s", label, problem, fixes)


def _lost_share(snapshot: Snapshot, lost: LeftOut, records: int, files: int) -> float:
    """Each loss is measured against the records that reached its stage of the scan.

    So filters neither hide a loss nor magnify it.
    """
    incomplete = _count(lost, _INCOMPLETE)
    complete = len(snapshot) + _count(snapshot.left_out, _FILTERED)
    read = complete + incomplete + _count(snapshot.left_out, _UNSELECTED)
    # A file is assumed to have held as many records as the average file.
    unread = records - incomplete + Fraction(files * read, len(snapshot.manifest.filled_parts()))
    return float(1 - read / (read + unread) * Fraction(complete, complete + incomplete))


def _count(left_out: LeftOut, beginnings: tuple[str, ...] = ("",)) -> int:
    return sum(count for reason, (count, _) in left_out.items() if reason.startswith(beginnings))


def _described(lost: LeftOut) -> str:
    commonest = sorted(lost.items(), key=lambda item: -item[1][0])
    shown = [f"{count:,} x {reason} ({', '.join(names[:_SHOWN])})" for reason, (count, names) in commonest]
    if len(shown) > _SHOWN:
        shown[_SHOWN:] = ["and other reasons"]
    return "; ".join(shown)


def _rule(source: Source, evaluation: bool, files: int) -> str:
    if source.max_lost_share is not None:
        return f"That is more than `max_lost_share: {source.max_lost_share:g}` allows"
    if files:
        return "A download or a copy may have been interrupted"
    if evaluation:
        return "An evaluation dataset must be complete"
    return f"A training dataset may lose at most {TRAINING_LOST_SHARE:.0%}"


def _fixes(source: Source, lost: LeftOut, files: int) -> Iterator[str]:
    if files:
        yield "fetch the files again"
        yield "name only the complete ones, in a list or a brace pattern"
    elif any(map(lacks_a_field, lost)):
        yield "add the missing fields"
        yield "give a recipe's entry a `default`"
        if "it has no txt field" in lost and hasattr(source, "captions_from"):
            yield "set `captions_from: names` if the names of files or folders are the captions"
    elif all(is_unread_video(reason, name) for reason, (_, names) in lost.items() for name in names):
        yield READ_VIDEOS
    else:
        yield "restore or remove them"
