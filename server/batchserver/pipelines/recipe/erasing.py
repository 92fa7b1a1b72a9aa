"""torchvision's `RandomErasing`, before or after `normalize`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from batchserver.core.draws import Draws
from batchserver.core.errors import BatchServerError
from batchserver.imaging.picture import Box
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.geometry import Bounds
from batchserver.pipelines.recipe.step import Probability, Step
from batchserver.simd.noise import standard_normal

_ATTEMPTS = 10

Share = Annotated[float, Field(ge=0, le=1)]


class _FloatErasing(Step):
    """All of the step but its form on 8 bits, which not every `value` has."""

    p: Probability = 0.5
    scale: tuple[Share, Share] = (0.02, 0.33)
    """The share of the image's area."""
    ratio: Bounds = (0.3, 3.3)
    """Height over width."""
    value: tuple[float, ...] | Literal["random"] = (0.0,)
    """One number, one for each channel, or `random` for standard normal noise."""
    inplace: bool = Field(default=False, exclude=True)
    """It makes no difference."""

    @field_validator("scale")
    @classmethod
    def _must_ascend(cls, scale: tuple[float, float]) -> tuple[float, float]:
        if scale[0] > scale[1]:
            raise ValueError(f"must be [least, most]; write [{scale[1]}, {scale[0]}]")
        return scale

    @field_validator("value", mode="before")
    @classmethod
    def _as_channels(cls, value: Any) -> Any:
        if value == "random":
            return value
        numbers = tuple(value) if isinstance(value, list | tuple) else (value,)
        if len(numbers) not in (1, 3) or any(type(number) not in (int, float) for number in numbers):
            raise ValueError(f"must be a number, [R, G, B] or random, not {value!r:.60}")
        return numbers

    def box(self, image: Size, draws: Draws) -> Box | None:
        """None if no attempt fits, and then nothing is erased."""
        flattest, tallest = self.ratio
        for _ in range(_ATTEMPTS):
            area = image.height * image.width * draws.between(*self.scale)
            ratio = flattest * (tallest / flattest) ** draws.uniform()
            height = round(math.sqrt(area * ratio))
            width = round(math.sqrt(area / ratio))
            if height < image.height and width < image.width:
                top = draws.below(image.height - height + 1)
                left = draws.below(image.width - width + 1)
                return Box(left, top, width, height)
        return None

    def apply_to_floats(self, values: np.ndarray, draws: Draws) -> np.ndarray:
        channels, height, width = values.shape
        if self.value != "random" and len(self.value) > channels:
            raise BatchServerError("random_erasing: the image has one channel; give `value` one number")
        box = self.box(Size(height, width), draws)
        if box:
            erased = values[:, box.top : box.top + box.height, box.left : box.left + box.width]
            if self.value == "random":
                erased[:] = standard_normal(draws, erased.shape)
            else:
                erased[:] = np.reshape(self.value, (-1, 1, 1))
        return values


class RandomErasing(_FloatErasing):
    def stages(self, evaluation: bool) -> Sequence[Step]:
        # torchvision would cast noise or a fraction to 8 bits without a word. This way the recipe refuses.
        if not all(number in range(256) for number in self.value):
            return _FloatErasing(**dict(self)).stages(evaluation)
        return super().stages(evaluation)

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        box = self.box(canvas.size, draws)
        if box:
            # A whole row at a time, since NumPy is slow when the last axis has three entries.
            row = np.full((box.width, 3), self.value, np.uint8)
            box.cut(canvas.pixels())[:] = row
