"""Entries that report an image entry's sizes and crop, as SDXL is conditioned on them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from batchserver.core.records import Needs
from batchserver.imaging import steps
from batchserver.pipelines.recipe.canvas import Move
from batchserver.pipelines.recipe.entry import Entry, Preparing, Sampling

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe


class Placement(NamedTuple):
    """How many of its own pixels an image lacks on each side of the whole picture. Padding is negative."""

    left: float = 0
    top: float = 0
    right: float = 0
    bottom: float = 0

    def after(self, moves: Iterable[Move]) -> "Placement":
        left, top, right, bottom = self
        for step, before, after, _ in moves:
            if isinstance(step, steps.Crop):
                left += step.box.left
                top += step.box.top
                right += before.width - after.width - step.box.left
                bottom += before.height - after.height - step.box.top
            elif isinstance(step, steps.Pad):
                left -= step.sides[0]
                top -= step.sides[1]
                right -= step.sides[2]
                bottom -= step.sides[3]
            elif isinstance(step, steps.HorizontalFlip):
                left, right = right, left
            elif isinstance(step, steps.VerticalFlip):
                top, bottom = bottom, top
            else:
                left *= after.width / before.width
                right *= after.width / before.width
                top *= after.height / before.height
                bottom *= after.height / before.height
        return Placement(left, top, right, bottom)


class Report(Entry):
    """int64 `[B, 2]`, or `[B, views, 2]`. Its `kind` names an image entry, not a field."""

    default: None = None

    @property
    def leader(self) -> str:
        return getattr(self, self.kind)

    def check(self, recipe: "Recipe") -> None:
        recipe.image_entry(self.leader, self.kind)

    def needs(self) -> Needs:
        return Needs()

    def prepare(self, preparing: Preparing) -> None:
        return None

    def sample(self, prepared: None, sampling: Sampling) -> np.ndarray:
        image = sampling.prepared[self.leader]
        pairs = [self._pair(image, moves, sampling) for moves in sampling.moves[self.leader].values()]
        has_views = sampling.recipe.image_entry(self.leader, self.kind).views_in(sampling.recipe)
        return np.array(pairs if has_views else pairs[0], np.int64)

    def _pair(self, image: dict[str, Any], moves: list[Move], sampling: Sampling) -> tuple[int, int]:
        raise NotImplementedError

    def _result_size(self, image: dict[str, Any], moves: list[Move], sampling: Sampling) -> tuple[int, int]:
        if moves:
            return moves[-1].after
        return sampling.recipe.images[self.leader].prepared_size(image, sampling)


class OriginalSize(Report):
    """The upright file's height and width."""

    kind: ClassVar[str] = "original_size"
    original_size: str

    def _pair(self, image: dict[str, Any], moves: list[Move], sampling: Sampling) -> tuple[int, int]:
        return image["original_size"]


class CropOffset(Report):
    """The top and left of the result in the whole picture, scaled and flipped as the result is."""

    kind: ClassVar[str] = "crop_offset"
    crop_offset: str
    letterbox: bool = False
    """Report, as kohya does, the margins that the whole picture would have if fitted into the result."""

    def _pair(self, image: dict[str, Any], moves: list[Move], sampling: Sampling) -> tuple[int, int]:
        if self.letterbox:
            height, width = self._result_size(image, moves, sampling)
            file_height, file_width = image["original_size"]
            ratio = file_width / file_height
            return int(max(height - width / ratio, 0) // 2), int(max(width - height * ratio, 0) // 2)
        placement = Placement(*image["placement"]).after(moves)
        return round(placement.top), round(placement.left)


class TargetSize(Report):
    """The result's height and width."""

    kind: ClassVar[str] = "target_size"
    target_size: str

    def _pair(self, image: dict[str, Any], moves: list[Move], sampling: Sampling) -> tuple[int, int]:
        return self._result_size(image, moves, sampling)
