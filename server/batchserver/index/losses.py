"""Decides whether a source has lost too many records, and explains the loss.

A scan reports each record or file that it leaves out, with a reason. There are three kinds of reason:

- Harmless. The item is not a sample (junk, a README, a table's header), or the config leaves it out (`where`,
  `exclude`, `portion`, a size or length filter). These are counted, but never logged or refused.
- A missing or unreadable file. An unknown number of records is lost with it, so the source is refused.
- A lost record, which is missing, damaged or incomplete. Every reason that is not listed under another kind
  is of this kind. An evaluation dataset may lose none, and a training dataset may lose `TRAINING_LOST_SHARE`.

The source's `max_lost_share` replaces these limits. The index stores only the text of each reason, and its
kind is looked up at every start, so `max_lost_share` never changes an index or a fingerprint.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from batchserver.core.errors import ConfigError, MissingField
from batchserver.formats.junk import JUNK
from batchserver.index.scanning.exclusions import EXCLUDED
from batchserver.index.scanning.selection import OUTSIDE_PORTION, REFUSED
from batchserver.index.snapshot import Snapshot
from batchserver.sources.base import MISSING_FILE, NO_IMAGE_EXTENSION, NO_IMAGE_SIZE, LeftOut, Part, Source
from batchserver.sources.conditions import is_failed_condition
from batchserver.sources.files.sidecars import SIDECAR, UNREAD_VIDEO, VIDEO_EXTENSIONS
from batchserver.sources.files.walking import HIDDEN
from batchserver.sources.folders.folder.roots import NOT_FOR_KOHYA
from batchserver.sources.join.joined import SKIPPED
from batchserver.sources.labelled import NOT_IN_CLASSES

logger = logging.getLogger(__name__)

TRAINING_LOST_SHARE = 0.05
_SHOWN = 3
_MISSING_PART = "file is missing from a numbered set"

# The prefixes of the reasons at each stage of a scan, in the order of the stages.
_UNSELECTED = (EXCLUDED, "it fails ", "its json has no ", "its json has null for ", OUTSIDE_PORTION, SKIPPED)
_INCOMPLETE = ("it has no ", NO_IMAGE_SIZE)
_FILTERED = (
    REFUSED,
    "it is smaller than its bucket",
    "its bucket would have a side shorter than",
    "it is an image, and `frames`",
    "its video is too short",
)

_READ_VIDEOS = "read videos with `type: folder` and a recipe's `video` entry"
_REASONS_SHOWN = 6
_NOT_DATA = (JUNK, SIDECAR, HIDDEN)
_FIX_BY_REASON = {
    EXCLUDED: "take them out of `exclude` and `exclude_file`",
    SKIPPED: "check that the join's `by` names the column that holds the records' names",
    OUTSIDE_PORTION: "widen `portion`",
    REFUSED: "loosen the pipeline's filter keys, such as a smallest size, or its `accept`",
    NOT_IN_CLASSES: "write the names in `classes` as the data has them",
    NO_IMAGE_SIZE: "check that the field which the pipeline reads holds images",
    MISSING_FILE: "set the source's `root` to the folder that the paths start from",
    NOT_FOR_KOHYA: "set `root` to the folder that holds kohya's numbered folders, which is usually `img`",
    UNREAD_VIDEO: _READ_VIDEOS,
    **dict.fromkeys(_NOT_DATA, "point the source at the data itself"),
}


def is_not_a_sample(source: Source, reason: str) -> bool:
    return reason == JUNK or reason in source.traits.harmless_reasons


def lost_records(source: Source, snapshot: Snapshot) -> LeftOut:
    """Return the items of `snapshot.left_out` that count as lost."""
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
    file_reasons = {_MISSING_PART, *source.traits.unreadable_file_reasons}
    files = sum(count for reason, (count, _) in lost.items() if reason in file_reasons)
    records = _count(lost) - files
    share = _lost_share(snapshot, lost, records, files)
    limit = source.max_lost_share
    if limit is None:
        limit = 0 if evaluation or files else TRAINING_LOST_SHARE

    if files:
        problem = f"the data is incomplete: {_describe(lost)}"
    else:
        problem = f"{share:.1%} of the records are lost: {_describe(lost)}"
    accepting = f"accept the loss with `max_lost_share: {math.ceil(share * 1000) / 1000:g}` in the source"
    fixes = ", or ".join([*_fixes_for_loss(source, lost, files), accepting])
    if share > limit:
        raise ConfigError(f"{problem}. {_describe_limit(source, evaluation, files)}; {fixes}")
    if source.max_lost_share is None and not quiet:
        logger.warning("%s: %s; %s", label, problem, fixes)


def _lost_share(snapshot: Snapshot, lost: LeftOut, records: int, files: int) -> float:
    """Return the share of the records that is lost.

    Each loss is measured against the records that reached its stage of the scan, so that filters neither
    hide a loss nor magnify it.
    """
    incomplete = _count(lost, _INCOMPLETE)
    complete = len(snapshot) + _count(snapshot.left_out, _FILTERED)
    read = complete + incomplete + _count(snapshot.left_out, _UNSELECTED)
    # A file is assumed to have held as many records as the average file.
    unread = records - incomplete + Fraction(files * read, len(snapshot.manifest.filled_parts()))
    return float(1 - read / (read + unread) * Fraction(complete, complete + incomplete))


def _count(left_out: LeftOut, beginnings: tuple[str, ...] = ("",)) -> int:
    return sum(count for reason, (count, _) in left_out.items() if reason.startswith(beginnings))


def _describe(lost: LeftOut) -> str:
    commonest = sorted(lost.items(), key=lambda item: -item[1][0])
    shown = [f"{count:,} x {reason} ({', '.join(names[:_SHOWN])})" for reason, (count, names) in commonest]
    if len(shown) > _SHOWN:
        shown[_SHOWN:] = ["and other reasons"]
    return "; ".join(shown)


def _describe_limit(source: Source, evaluation: bool, files: int) -> str:
    if source.max_lost_share is not None:
        return f"That is more than `max_lost_share: {source.max_lost_share:g}` allows"
    if files:
        return "A download or a copy may have been interrupted"
    if evaluation:
        return "An evaluation dataset must be complete"
    return f"A training dataset may lose at most {TRAINING_LOST_SHARE:.0%}"


def _fixes_for_loss(source: Source, lost: LeftOut, files: int) -> Iterator[str]:
    if files:
        yield "fetch the files again"
        yield "name only the complete ones, in a list or a brace pattern"
    elif any(map(_lacks_a_field, lost)):
        yield "add the missing fields"
        yield "give a recipe's entry a `default`"
        if "it has no txt field" in lost and hasattr(source, "captions_from"):
            yield "set `captions_from: names` if the names of files or folders are the captions"
    elif all(_is_unread_video(reason, name) for reason, (_, names) in lost.items() for name in names):
        yield _READ_VIDEOS
    else:
        yield "restore or remove them"


def no_records_error(parts: Sequence[Part], left_out: LeftOut) -> ConfigError:
    """Explain why a source gave no records at all, and what the user can change."""
    if not left_out:
        return ConfigError(
            f"the source has no records; check that {parts[0].name if parts else 'it'} is not empty"
        )
    # List the reasons that concern samples first, and the most frequent of those first.
    reasons = sorted(left_out, key=lambda reason: (reason in _NOT_DATA, -left_out[reason][0]))
    listed = [f"{left_out[each][0]:,} because {each} ({left_out[each][1][0]})" for each in reasons]
    if len(listed) > _REASONS_SHOWN:
        listed[_REASONS_SHOWN:] = ["and for other reasons"]
    lost = [reason for reason in reasons[:_REASONS_SHOWN] if reason not in _NOT_DATA] or reasons[:1]
    fixes = dict.fromkeys(_fix_for_reason(reason, left_out[reason][1][0]) for reason in lost)
    error = MissingField if any(map(_lacks_a_field, reasons)) else ConfigError
    return error(
        f"the source has no records left. Left out: {'; '.join(listed)}. To keep them, {'; or '.join(fixes)}"
    )


def _lacks_a_field(reason: str) -> bool:
    return reason.startswith("it has no ") and reason.endswith(" field")


def _is_unread_video(reason: str, example: str) -> bool:
    return reason == NO_IMAGE_EXTENSION and example.lower().endswith(VIDEO_EXTENSIONS)


def _fix_for_reason(reason: str, example: str) -> str:
    if reason in _FIX_BY_REASON:
        return _FIX_BY_REASON[reason]
    if is_failed_condition(reason):
        return "loosen `where`"
    if reason.startswith("its json has "):
        return "correct the name or the value in `where`"
    if _lacks_a_field(reason):
        return "add that field, or name the stored one in `fields` (`batchserver init PATH` finds them)"
    if _is_unread_video(reason, example):
        return _READ_VIDEOS
    return "correct that in the files or in the config"
