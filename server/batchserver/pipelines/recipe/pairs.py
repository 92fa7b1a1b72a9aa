"""Keeping the images and videos of one record aligned, such as a photograph and its mask."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from batchserver.core.errors import BadRecord
from batchserver.formats.images.headers import QUARTER_TURNS, UPRIGHT
from batchserver.pipelines.recipe.canvas import Size

Orientation = Literal["stored", "upright"]

_RATIO_TOLERANCE = 0.01


class Pose(NamedTuple):
    """The upright size of an image or video, and the EXIF number of the turn that makes it upright."""

    height: int
    width: int
    orientation: int


def have_one_shape(first: Size, second: Size) -> bool:
    """Whether the aspect ratios agree, apart from rounding."""
    narrower, wider = sorted((first.width * second.height, second.width * first.height))
    return wider <= narrower * (1 + _RATIO_TOLERANCE)


def turn_to_match(
    name: str, file: Pose, partners: Iterable[tuple[str, Pose]], stated: Orientation | None
) -> int:
    """The EXIF orientation to apply to a file that has none, so that it lies as its turned partner does.

    A mask seldom has an orientation tag, and may have been drawn over either the stored or the upright
    photograph. After a quarter turn the sizes usually show which. Otherwise only `stated` can.
    """
    if file.orientation != UPRIGHT:
        return UPRIGHT
    turned = next(((other, pose) for other, pose in partners if pose.orientation != UPRIGHT), None)
    if turned is None:
        return UPRIGHT
    other, partner = turned
    own = Size(file.height, file.width)
    upright = Size(partner.height, partner.width)
    stored = Size(partner.width, partner.height) if partner.orientation in QUARTER_TURNS else upright
    sizes: dict[Orientation, Size] = {"stored": stored, "upright": upright}
    fitting = [way for way, size in sizes.items() if size == own]
    fitting = fitting or [way for way, size in sizes.items() if have_one_shape(own, size)]
    if len(fitting) == 2:
        if stated is None:
            raise BadRecord(
                f"{other} is turned by its orientation tag ({partner.orientation}), {name} has none, and "
                f"their sizes do not show which way it lies; in batch.{name}, write `orientation: stored` if "
                "it matches the pixels as they are stored, or `orientation: upright` if it matches what a "
                "viewer shows"
            )
        fitting = [stated]
    return partner.orientation if fitting == ["stored"] else UPRIGHT
