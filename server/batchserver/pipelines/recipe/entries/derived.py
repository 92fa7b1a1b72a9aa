"""Entries that read no field, and instead describe the result of an image or video entry.

SDXL, for example, is conditioned on each image's original size, crop offset and target size. The entries
that describe a clip's timing are in `videos.py`.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from batchserver.core.records import Needs
from batchserver.imaging import operations
from batchserver.pipelines.recipe.canvas import Canvas
from batchserver.pipelines.recipe.entries.image_roles import require_visible_geometry
from batchserver.pipelines.recipe.entries.image_settings import ImageSettings, find_image_entry
from batchserver.pipelines.recipe.entry import Entry, PrepareState, SampleState


class _Margins(NamedTuple):
    """How much has been cropped from each side of an image, at its current scale. Padding is negative."""

    left: float = 0
    top: float = 0
    right: float = 0
    bottom: float = 0

    def after(self, canvas: Canvas) -> "_Margins":
        """Return the margins after the canvas's moves. A rotation, shear or translation is ignored."""
        left, top, right, bottom = self
        height, width = canvas.initial_size
        for move in canvas.moves:
            if isinstance(move, operations.Crop):
                left += move.box.left
                top += move.box.top
                right += width - move.box.width - move.box.left
                bottom += height - move.box.height - move.box.top
                height, width = move.box.height, move.box.width
            elif isinstance(move, operations.Padding):
                left -= move.sides[0]
                top -= move.sides[1]
                right -= move.sides[2]
                bottom -= move.sides[3]
                width += move.sides[0] + move.sides[2]
                height += move.sides[1] + move.sides[3]
            elif isinstance(move, operations.HorizontalFlip):
                left, right = right, left
            elif isinstance(move, operations.VerticalFlip):
                top, bottom = bottom, top
            elif isinstance(move, operations.Resample):
                left *= move.width / width
                right *= move.width / width
                top *= move.height / height
                bottom *= move.height / height
                height, width = move.height, move.width
            elif size := getattr(move, "size", None):  # A rotation with `expand` adds even margins.
                left -= (size[0] - width) / 2
                right -= (size[0] - width) / 2
                top -= (size[1] - height) / 2
                bottom -= (size[1] - height) / 2
                width, height = size
        return _Margins(left, top, right, bottom)


def prepared_geometry(canvas: Canvas) -> dict[str, Any]:
    """Return what derived entries need to know about an image's `prepare`. The cache stores these keys."""
    return {"original_size": tuple(canvas.initial_size), "placement": tuple(_Margins().after(canvas))}


class DerivedEntry(Entry):
    """The config key that `kind` names holds the name of the described entry, and not of a field."""

    default: None = None  # Not allowed, because the entry reads no field.

    @property
    def leader(self) -> str:
        return getattr(self, self.kind)

    def needs(self) -> Needs:
        return Needs()

    def prepare(self, state: PrepareState) -> None:
        return None


class _GeometryEntry(DerivedEntry):
    """A pair of numbers for each image. The batch holds int64 `[B, 2]`, or `[B, views, 2]`."""

    def check(self) -> None:
        find_image_entry(self.context.entries, self.leader, self.kind)

    def sample(self, prepared: None, state: SampleState) -> np.ndarray:
        leader = self.leader
        pairs = [self._pair(state.prepared[leader], canvas) for canvas in state.canvases[leader].values()]
        has_views = cast(ImageSettings, self.context.entries[leader]).view_count
        return np.array(pairs if has_views else pairs[0], np.int64)

    @abstractmethod
    def _pair(self, geometry: dict[str, Any], canvas: Canvas) -> tuple[int, int]:
        """`geometry` has the items of `prepared_geometry`, and `canvas` has the moves that `sample` made."""


class OriginalSize(_GeometryEntry):
    """The height and width of the upright file."""

    kind: ClassVar[str] = "original_size"
    original_size: str
    """Gives the height and width of the named entry's upright file."""

    def _pair(self, geometry: dict[str, Any], canvas: Canvas) -> tuple[int, int]:
        return geometry["original_size"]


class CropOffset(_GeometryEntry):
    """The top and left of the result within the whole image, which is scaled and flipped like the result."""

    kind: ClassVar[str] = "crop_offset"
    crop_offset: str
    """Gives the top and left of the named entry's crop, in the resized and flipped image.

    Padding makes them negative.
    """
    letterbox: bool = False
    """Make `crop_offset` give the margins of the whole image fitted into the result, as kohya does."""

    def check(self) -> None:
        require_visible_geometry(find_image_entry(self.context.entries, self.leader, self.kind), self.kind)

    def _pair(self, geometry: dict[str, Any], canvas: Canvas) -> tuple[int, int]:
        if self.letterbox:
            height, width = canvas.size
            file_height, file_width = geometry["original_size"]
            ratio = file_width / file_height
            return int(max(height - width / ratio, 0) // 2), int(max(width - height * ratio, 0) // 2)
        margins = _Margins(*geometry["placement"]).after(canvas)
        return round(margins.top), round(margins.left)


class TargetSize(_GeometryEntry):
    """The height and width of the result."""

    kind: ClassVar[str] = "target_size"
    target_size: str
    """Gives the height and width of the named entry's result."""

    def _pair(self, geometry: dict[str, Any], canvas: Canvas) -> tuple[int, int]:
        return canvas.size
