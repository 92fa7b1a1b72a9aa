"""The error for a source that gives no record: why each was left out, and what to change."""

from collections.abc import Sequence

from batchserver.core.errors import ConfigError, MissingField
from batchserver.formats.junk import JUNK
from batchserver.index.exclusions import EXCLUDED
from batchserver.index.portion import OUTSIDE_PORTION
from batchserver.index.selection import REFUSED
from batchserver.sources.base import MISSING_FILE, NO_IMAGE_EXTENSION, NO_IMAGE_SIZE, LeftOut, Part
from batchserver.sources.conditions import is_failed_condition
from batchserver.sources.files.sidecars import SIDECAR, VIDEO_EXTENSIONS
from batchserver.sources.folders.folder import NOT_FOR_KOHYA
from batchserver.sources.folders.trees.base import HIDDEN
from batchserver.sources.labelled import NOT_IN_CLASSES

READ_VIDEOS = "read videos with `type: folder` and a recipe's `video` entry"
_REASONS_SHOWN = 6
_NO_DATA = (JUNK, SIDECAR, HIDDEN)
_FIXES = {
    EXCLUDED: "take them out of `exclude` and `exclude_file`",
    OUTSIDE_PORTION: "widen `portion`",
    REFUSED: "loosen the pipeline's filter keys, such as a smallest size, or its `accept`",
    NOT_IN_CLASSES: "write the names in `classes` as the data has them",
    NO_IMAGE_SIZE: "check that the field which the pipeline reads holds images",
    MISSING_FILE: "set the source's `root` to the folder that the paths start from",
    NOT_FOR_KOHYA: "set `root` to the folder that holds those, which is usually `img`",
    **dict.fromkeys(_NO_DATA, "point the source at the data itself"),
}


def no_records(parts: Sequence[Part], left_out: LeftOut) -> ConfigError:
    if not left_out:
        return ConfigError(
            f"the source has no records; check that {parts[0].name if parts else 'it'} is not empty"
        )
    # What lost samples comes first, and the commonest of that.
    reasons = sorted(left_out, key=lambda reason: (reason in _NO_DATA, -left_out[reason][0]))
    listed = [f"{left_out[each][0]:,} because {each} ({left_out[each][1][0]})" for each in reasons]
    if len(listed) > _REASONS_SHOWN:
        listed[_REASONS_SHOWN:] = ["and for other reasons"]
    lost = [reason for reason in reasons[:_REASONS_SHOWN] if reason not in _NO_DATA] or reasons[:1]
    fixes = dict.fromkeys(_fix(reason, left_out[reason][1][0]) for reason in lost)
    error = MissingField if any(map(lacks_a_field, reasons)) else ConfigError
    return error(
        f"the source has no records left. Left out: {'; '.join(listed)}. To keep them, {'; or '.join(fixes)}"
    )


def lacks_a_field(reason: str) -> bool:
    return reason.startswith("it has no ") and reason.endswith(" field")


def is_unread_video(reason: str, culprit: str) -> bool:
    return reason == NO_IMAGE_EXTENSION and culprit.lower().endswith(VIDEO_EXTENSIONS)


def _fix(reason: str, culprit: str) -> str:
    if reason in _FIXES:
        return _FIXES[reason]
    if is_failed_condition(reason):
        return "loosen `where`"
    if reason.startswith("its json has "):
        return "correct the name or the value in `where`"
    if lacks_a_field(reason):
        return "add that field, or name the stored one in `fields` (`batchserver init PATH` finds them)"
    if is_unread_video(reason, culprit):
        return READ_VIDEOS
    return "correct that in the files or in the config"
