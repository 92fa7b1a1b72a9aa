"""torchvision's `RandomErasing`, which can come before or after `normalize`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field, field_validator

from batchserver.core.draws import Draws
from batchserver.core.errors import BatchServerError
from batchserver.imaging.picture import Box
from batchserver.pipelines.recipe.arguments import Bounds, Probability, as_tuple, require_ascending
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.step import Step
from batchserver.simd.noise import standard_normal

_ATTEMPTS = 10


class _FloatErasing(Step):
    """Erasing that only works after `normalize`. `RandomErasing` adds the form on 8-bit pixels."""

    p: Probability = 0.5
    """The probability that the step runs."""
    scale: Annotated[tuple[Probability, Probability], AfterValidator(require_ascending)] = (0.02, 0.33)
    """The range of the erased fraction of the image's area."""
    ratio: Bounds = (0.3, 3.3)
    """The range of the box's height divided by its width."""
    value: tuple[float, ...] | Literal["random"] = (0.0,)
    """One number, one for each channel, or `random` for standard normal noise."""
    inplace: bool = Field(default=False, exclude=True)
    """Accepted because torchvision has it, and ignored."""

    @field_validator("value", mode="before")
    @classmethod
    def _as_channels(cls, value: Any) -> Any:
        if value == "random":
            return value
        numbers = as_tuple(value)
        if len(numbers) not in (1, 3) or any(type(number) not in (int, float) for number in numbers):
            raise ValueError(f"must be a number, [R, G, B] or random, not {value!r:.60}")
        return numbers

    def box(self, image: Size, draws: Draws) -> Box | None:
        """Draw the box to erase. Return None if no attempt fits in the image."""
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
    """Before `normalize`, `value` is a level from 0 to 255. After it, `value` may also be `random`."""

    def stages(self, evaluation: bool) -> Sequence[Step]:
        # Noise and fractions do not fit in 8 bits, and torchvision would silently truncate them. The stage
        # returned here has no `apply`, so the recipe refuses it before `normalize`.
        if not all(number in range(256) for number in self.value):
            return _FloatErasing(**dict(self)).stages(evaluation)
        return super().stages(evaluation)

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        box = self.box(canvas.size, draws)
        if box:
            # Assign whole rows, because NumPy is slow to broadcast over a last axis of length 3.
            row = np.full((box.width, 3), self.value, np.uint8)
            box.cut(canvas.pixels())[:] = row
