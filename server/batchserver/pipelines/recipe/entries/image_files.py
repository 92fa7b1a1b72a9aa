"""Opening an image entry's file with the decoding options that its role calls for.

Entries that read a field with the same options share one `SharedImage`, so the file is decoded only once.
This module also rotates a file that has no EXIF orientation, such as a mask, to match its photograph.
"""

from typing import NamedTuple

from batchserver.core.errors import BadRecord
from batchserver.formats.images.headers import QUARTER_TURNS, UPRIGHT
from batchserver.imaging.decode import Content, SharedImage
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.entries.image_roles import ImageRole
from batchserver.pipelines.recipe.entries.image_settings import ImageSettings, Orientation
from batchserver.pipelines.recipe.entry import PrepareState

_RATIO_TOLERANCE = 0.01


class _Pose(NamedTuple):
    """The upright size of an image or video, and the EXIF orientation that makes it upright."""

    size: Size
    orientation: int


class ImageOpener:
    """Opens the files of one image or video entry."""

    def __init__(self, entry: ImageSettings, role: ImageRole) -> None:
        self._entry = entry
        self._role = role
        self.has_own_decoding = role != ImageRole() or entry.value_range is not None
        """Whether the entry may decode a file differently from the pipeline's settings."""

    def open_as_picture(self, field: str, state: PrepareState) -> SharedImage:
        """Open the field with the pipeline's settings. Only the file's header is read."""
        key = ("image", field)
        if key not in state.shared:
            state.shared[key] = SharedImage(field, state.record.first(field), self._entry.context.decoding)
        return state.shared[key]

    def open(self, field: str, state: PrepareState) -> SharedImage:
        """Open the field with the entry's own decoding options."""
        file = self.open_as_picture(field, state)
        if not self.has_own_decoding:
            return file
        entry = self._entry
        role = self._role
        content = self._content_of(file)
        # Converting colours to one channel would give their brightness, which would be mistaken for labels.
        must_be_grey = entry.channels == 1 and (
            role.is_mask or (file.has_palette and role.is_data and entry.palette is None)
        )
        decoding = file.decoding._replace(
            content=content,
            must_be_grey=must_be_grey,
            value_range=entry.value_range or file.decoding.value_range,
            orientation=self.extra_orientation(field, content != "colors", state),
        )
        if decoding == file.decoding:
            return file
        key = ("image", field, decoding)
        if key not in state.shared:
            state.shared[key] = file.with_decoding(decoding)
        return state.shared[key]

    def _content_of(self, file: SharedImage) -> Content:
        entry = self._entry
        role = self._role
        if entry.declares_labels:
            return "indices"
        if entry.palette:
            return entry.palette
        keeps_values = role.is_data and entry.interpolation == "nearest" and entry.dtype == "uint8"
        if (role.is_mask and file.has_palette) or ((role.is_mask or keeps_values) and file.is_deep_grey):
            return "indices"
        return "values" if role.is_data or (role.is_companion and file.is_grey) else "colors"

    def extra_orientation(self, field: str, is_data: bool, state: PrepareState) -> int:
        """Return the EXIF orientation to give a file that has none, so that it matches a rotated partner."""
        own = self._pose(field, state)
        if own.orientation != UPRIGHT:
            return UPRIGHT
        # Two photographs that do not follow each other may be unrelated, but a mask belongs to its neighbour.
        for name in self._role.partners + (self._role.neighbours if is_data else ()):
            other_field = self._entry.context.entries[name].field_of(state.record)
            if other_field is not None and (other := self._pose(other_field, state)).orientation != UPRIGHT:
                return other.orientation if self._matches_stored(own.size, name, other) else UPRIGHT
        return UPRIGHT

    def _matches_stored(self, own: Size, partner_name: str, partner: _Pose) -> bool:
        """Return whether the file matches its partner's stored pixels, and not the upright image.

        A mask may have been drawn over either. If the partner is rotated by 90 degrees, the sizes usually
        show which. Otherwise the entry's `orientation` key must say.
        """
        upright = partner.size
        stored = Size(upright.width, upright.height) if partner.orientation in QUARTER_TURNS else upright
        sizes: dict[Orientation, Size] = {"stored": stored, "upright": upright}
        matches = [way for way, size in sizes.items() if size == own]
        matches = matches or [way for way, size in sizes.items() if have_same_ratio(own, size)]
        if len(matches) < 2:
            return matches == ["stored"]
        if self._entry.orientation is None:
            name = self._entry.name
            raise BadRecord(
                f"{partner_name} is turned by its orientation tag ({partner.orientation}), {name} has none, "
                f"and their sizes do not show which way it lies; in batch.{name}, write "
                "`orientation: stored` if it matches the pixels as they are stored, or "
                "`orientation: upright` if it matches what a viewer shows"
            )
        return self._entry.orientation == "stored"

    def _pose(self, field: str, state: PrepareState) -> _Pose:
        if probe := state.record.metadata.get("videos", {}).get(field):
            return _Pose(Size(probe["height"], probe["width"]), probe["orientation"])
        file = self.open_as_picture(field, state)
        return _Pose(Size(file.height, file.width), file.orientation)


def have_same_ratio(first: Size, second: Size) -> bool:
    """Return whether the aspect ratios agree, apart from rounding."""
    narrower, wider = sorted((first.width * second.height, second.width * first.height))
    return wider <= narrower * (1 + _RATIO_TOLERANCE)
