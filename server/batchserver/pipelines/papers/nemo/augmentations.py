"""NeMo's `augmentations`: named steps that run in the order in which the config gives them."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt, PrivateAttr, model_validator

from batchserver.core.draws import Visit
from batchserver.core.settings import Settings
from batchserver.imaging import Picture

_FIXED_STEPS = ("resize_smallest_side", "center_crop_h_w")
_HEIGHT_WIDTH = re.compile(r"\s*([0-9]+)\s*[,x\s]\s*([0-9]+)\s*")


def _split_height_width(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) == 2:
        return value
    if isinstance(value, str) and (match := _HEIGHT_WIDTH.fullmatch(value)):
        return match.groups()
    raise ValueError(f"write the height and the width, as in '512, 512', not {value!r:.40}")


HeightWidth = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_split_height_width)]


class Augmentations(Settings):
    resize_smallest_side: PositiveInt | None = None
    """Resize the shorter side to this length, bicubically."""
    center_crop_h_w: HeightWidth | None = None
    """Crop the centre to `"height, width"`. A smaller image is padded with black."""
    random_crop_h_w: HeightWidth | None = None
    """Crop at random to `"height, width"`. A smaller image is a bad record."""
    horizontal_flip: bool = False
    """Flip half of the images."""

    _order: tuple[str, ...] = PrivateAttr(default=())

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, values: Any, validate: Any) -> "Augmentations":
        augmentations = validate({} if values is None else values)
        if isinstance(values, Mapping):
            augmentations._order = tuple(name for name in values if getattr(augmentations, name))
            augmentations._refuse_impossible_crop()
        return augmentations

    @property
    def order(self) -> tuple[str, ...]:
        """The names of the enabled steps, in the order in which they run."""
        return self._order

    def identity(self) -> dict[str, Any] | None:
        return self.model_dump(mode="json", exclude_defaults=True) if self.order else None

    @cached_property
    def _cacheable_steps(self) -> tuple[str, ...]:
        return tuple(takewhile(lambda name: name in _FIXED_STEPS, self.order))

    @cached_property
    def _remaining_steps(self) -> tuple[str, ...]:
        return self.order[len(self._cacheable_steps) :]

    def prepare(self, picture: Picture) -> Picture:
        """Apply the steps before the first random one. The result can be cached."""
        for name in self._cacheable_steps:
            picture = self._apply_fixed(name, picture)
        return picture

    def sample(self, picture: Picture, visit: Visit) -> Picture:
        """Apply the remaining steps to the result of `prepare`."""
        for name in self._remaining_steps:
            if name in _FIXED_STEPS:
                picture = self._apply_fixed(name, picture)
            elif name == "random_crop_h_w":
                height, width = getattr(self, name)
                picture = picture.randomly_cropped(width, height, visit.draws("crop"))
            elif visit.draws("flip").chance(0.5):
                picture = picture.flipped()
        return picture

    def _apply_fixed(self, name: str, picture: Picture) -> Picture:
        if name == "resize_smallest_side":
            return picture.resized_shorter(getattr(self, name), "bicubic")
        height, width = getattr(self, name)
        return picture.centre_cropped(width, height)

    def _refuse_impossible_crop(self) -> None:
        if self.random_crop_h_w is None:
            return
        height, width = self.random_crop_h_w
        if not self._may_fit(height, width):
            raise ValueError(
                f"random_crop_h_w ({height}, {width}) is larger than the steps before it leave any image; "
                "lower it, or raise resize_smallest_side or center_crop_h_w"
            )

    def _may_fit(self, height: int, width: int) -> bool:
        """Return whether any image can be large enough for the random crop after the steps before it."""
        shorter_side = None
        size = None  # Only a centre crop makes both sides the same for every image.
        for name in self.order[: self.order.index("random_crop_h_w")]:
            if name == "center_crop_h_w":
                size = self.center_crop_h_w
            elif name == "resize_smallest_side":
                shorter_side = getattr(self, name)
                if size is not None:
                    size = (int(shorter_side * size[0] / min(size)), int(shorter_side * size[1] / min(size)))
        if size is not None:
            return height <= size[0] and width <= size[1]
        return shorter_side is None or min(height, width) <= shorter_side
