"""NeMo's `augmentations`: named steps that run in the order in which the config gives them."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt, PrivateAttr, model_validator

from batchserver.core.settings import Settings
from batchserver.imaging import steps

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
        """The names of the steps that are switched on."""
        return self._order

    @cached_property
    def chain(self) -> steps.Chain:
        return steps.Chain(*map(self._step, self.order))

    def identity(self) -> dict[str, Any] | None:
        return self.model_dump(mode="json", exclude_defaults=True) if self.order else None

    def _step(self, name: str) -> steps.Step | steps.RandomStep:
        value = getattr(self, name)
        if name == "resize_smallest_side":
            return steps.ResizeShorterSide(value, "bicubic")
        if name == "center_crop_h_w":
            return steps.CenterCrop(*value)
        if name == "random_crop_h_w":
            return steps.RandomCrop(*value)
        return steps.RandomHorizontalFlip()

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
        """Whether some image still holds the random crop after the steps before it."""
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
