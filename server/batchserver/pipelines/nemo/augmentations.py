"""NeMo's `augmentations`: named steps that run in the order in which the config gives them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt, PrivateAttr, model_validator

from batchserver.core.draws import Visit
from batchserver.core.settings import Settings
from batchserver.imaging import Picture

_RANDOM_STEPS = ("random_crop_h_w", "horizontal_flip")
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
    center_crop_h_w: HeightWidth | None = None
    random_crop_h_w: HeightWidth | None = None
    horizontal_flip: bool = False

    _steps: tuple[str, ...] = PrivateAttr(default=())

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, values: Any, validate: Any) -> "Augmentations":
        augmentations = validate({} if values is None else values)
        if isinstance(values, Mapping):
            augmentations._steps = tuple(name for name in values if getattr(augmentations, name))
            augmentations._refuse_impossible_crop()
        return augmentations

    def _refuse_impossible_crop(self) -> None:
        if self.random_crop_h_w is None:
            return
        height, width = self.random_crop_h_w
        fits, size = True, None
        for name in self._steps[: self._steps.index("random_crop_h_w")]:
            if name == "center_crop_h_w":
                size = self.center_crop_h_w
            elif name == "resize_smallest_side" and self.resize_smallest_side:
                side = self.resize_smallest_side
                fits = min(height, width) <= side
                size = size and (int(side * size[0] / min(size)), int(side * size[1] / min(size)))
        if size is not None:
            fits = height <= size[0] and width <= size[1]
        if not fits:
            raise ValueError(
                f"random_crop_h_w ({height}, {width}) is larger than the steps before it leave any image; "
                "lower it, or raise resize_smallest_side or center_crop_h_w"
            )

    @property
    def steps(self) -> tuple[str, ...]:
        return self._steps

    def fixed_part(self, picture: Picture) -> Picture:
        """Apply the steps that come before the first random one."""
        for name in self._steps[: self._first_random_step()]:
            picture = self._apply_fixed(name, picture)
        return picture

    def random_part(self, picture: Picture, visit: Visit) -> Picture:
        """Apply the steps that `fixed_part` left."""
        for name in self._steps[self._first_random_step() :]:
            if name == "horizontal_flip":
                picture = picture.flipped() if visit.draws("flip").chance(0.5) else picture
            elif name == "random_crop_h_w":
                height, width = getattr(self, name)
                picture = picture.randomly_cropped(width, height, visit.draws("crop"))
            else:
                picture = self._apply_fixed(name, picture)
        return picture

    def _first_random_step(self) -> int:
        return next((i for i, name in enumerate(self._steps) if name in _RANDOM_STEPS), len(self._steps))

    def _apply_fixed(self, name: str, picture: Picture) -> Picture:
        if name == "resize_smallest_side":
            return picture.resized_shorter(getattr(self, name), "bicubic")
        height, width = getattr(self, name)
        return picture.centre_cropped(width, height)
