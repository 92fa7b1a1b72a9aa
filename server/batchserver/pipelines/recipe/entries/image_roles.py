"""Inferring from the config whether an image entry holds a picture, measurements or labels.

The three are read differently. Only pictures are converted to sRGB and laid over the background.
Measurements, such as depth, keep their stored values. Labels keep them too, and are never blended.

The key `palette` states what an entry holds. Without it, an entry is treated as data (measurements or labels)
if it accompanies another entry's file and has one channel, or if it is resized by nearest neighbour and is
either a follower of another file or has one channel. `image_files.py` adds one rule that depends on the file:
a grey file that accompanies another is read as measurements. Everything else is a picture.
"""

from collections.abc import Sequence
from typing import NamedTuple

from batchserver.imaging.picture import BLACK
from batchserver.pipelines.recipe.entries.image_settings import LABEL_DTYPES, ImageSettings, image_entries
from batchserver.pipelines.recipe.step import Step, WarpingStep
from batchserver.pipelines.recipe.steps.geometry import GeometricStep
from batchserver.pipelines.recipe.steps.transforms import TransformStep


class ImageRole(NamedTuple):
    """What an image or video entry holds, and how it relates to the entries that read other fields."""

    is_companion: bool = False
    """The entry's file accompanies another, as a mask or a control image accompanies a photograph."""
    is_data: bool = False
    """The entry holds measurements or labels."""
    is_mask: bool = False
    """The entry holds labels."""
    partners: tuple[str, ...] = ()
    """The entries of other fields that share this entry's geometry through `follows`."""
    neighbours: tuple[str, ...] = ()
    """The entries of other fields that may or may not be related, because neither entry has `follows`."""
    corrections: tuple[str, ...] = ()
    """How an earlier release's output was wrong for this entry. See `corrections_of` in `pipelines/hooks.py`.

    These texts are hashed into the signature, so they must not change.
    """


def infer_role(entry: ImageSettings) -> ImageRole:
    images = image_entries(entry.context.entries)
    others = [other for other in images if set(other.fields).isdisjoint(entry.fields)]
    group = entry.follows or entry.name
    partners = tuple(other.name for other in others if (other.follows or other.name) == group)
    neighbours = tuple(other.name for other in others if not (_sets_follows(entry) or _sets_follows(other)))
    has_one_channel = entry.channels == 1
    if entry.follows:
        is_companion = entry.follows in partners
        uses_nearest = is_companion and entry.interpolation == "nearest"
    else:
        is_beside_colour = has_one_channel and any(other.channels == 3 for other in others)
        is_companion = bool(neighbours) and (entry is not images[0] or is_beside_colour)
        uses_nearest = has_one_channel and _filters(entry.steps) == {"nearest"}

    looks_like_data = entry.palette is None and (uses_nearest or (is_companion and has_one_channel))
    looks_like_mask = looks_like_data and uses_nearest and has_one_channel and entry.dtype == "uint8"
    is_mask = entry.declares_labels or looks_like_mask
    is_data = is_mask or looks_like_data or entry.palette == "values"

    corrections = []
    if entry.palette == "indices":
        corrections.append("masks give their stored numbers, whatever their depth or transparency")
    if looks_like_data:
        corrections.append("masks and depth maps are not read as pictures")
    was_blended = _filters(entry.steps) - {"nearest"} or (entry.follows and not entry.interpolation)
    if is_mask and was_blended:
        corrections.append("labels are not blended")
    leader_steps = entry.followed.steps if entry.followed and entry.fill is None else ()
    if is_data and any(getattr(step, "fill", BLACK) != BLACK for step in leader_steps):
        corrections.append("masks and depth maps are padded with zeros")
    return ImageRole(is_companion, is_data, is_mask, partners, neighbours, tuple(corrections))


def check_role(entry: ImageSettings, role: ImageRole) -> None:
    """Raise ValueError if the entry's steps would change its labels, or misalign it with another entry."""
    if role.is_mask:
        _check_steps_keep_labels(entry)
    if entry.followed:
        require_visible_geometry(entry.followed, "follows")
    if entry.context.evaluation:
        return
    # Of two neighbours, the later one gets the error, which tells it to follow the earlier one.
    for other in image_entries(entry.context.entries):
        if other is entry:
            break
        if other.name in role.neighbours and _may_move_apart(entry, other):
            raise ValueError(
                f"random steps would crop or flip it apart from {other.name}. If the two are a pair, write "
                f"`follows: {other.name}` in place of this entry's geometric steps; if they are unrelated, "
                "write `follows: null`"
            )


def require_visible_geometry(leader: ImageSettings, key: str) -> None:
    """Raise ValueError if a step of `leader` may move pixels in a way that the canvas cannot record."""
    for step in filter(_hides_geometry, leader.steps):
        raise ValueError(
            f"{key}: {step.name} may move the pixels of {leader.name}, and batchserver cannot see how. Use "
            "a built-in step, or a function if it changes only colours; or transform both images in `map`"
        )


def _hides_geometry(step: Step) -> bool:
    return isinstance(step, TransformStep) and not step.changes_only_colours


def _check_steps_keep_labels(entry: ImageSettings) -> None:
    for step in entry.colour_steps():
        # Erasing writes a valid label, and a user's own step (`module:name`) may renumber the labels.
        if step.name != "random_erasing" and ":" not in step.name:
            raise ValueError(
                f"{step.name} would change the labels; give it to the photograph's entry, and let this "
                "entry follow that one"
            )
        if entry.dtype in LABEL_DTYPES:
            raise ValueError(f"{step.name} works on 8 bits; write `dtype: uint8`, or do its work in `map`")


def _sets_follows(entry: ImageSettings) -> bool:
    """This includes `follows: null`, which states that the entry is unrelated to the others."""
    return "follows" in entry.model_fields_set


def _may_move_apart(first: ImageSettings, second: ImageSettings) -> bool:
    # A random start misaligns two videos, but not a video and a still image.
    if first.kind == second.kind and (first.has_random_start or second.has_random_start):
        return True
    return any(map(_moves_at_random, (*first.steps, *second.steps)))


def _moves_at_random(step: Step) -> bool:
    if not step.p or not (isinstance(step, GeometricStep | WarpingStep) or _hides_geometry(step)):
        return False
    return step.p < 1 or any(stage.is_random for stage in step.stages(evaluation=False))


def _filters(steps: Sequence[Step]) -> set[str]:
    """Return the interpolations with which these steps resize."""
    filters = {
        getattr(step, "interpolation", "bicubic" if step.name == "adm_crop" else "")
        for step in steps
        if isinstance(step, GeometricStep) and not isinstance(step, WarpingStep)
    }
    return filters - {""}
