"""Steps that change 8-bit colours. Their arguments and distributions match torchvision's v2 transforms."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from batchserver.core.draws import Draws
from batchserver.imaging import colour
from batchserver.imaging.blur import gaussian_blur
from batchserver.pipelines.recipe.arguments import Bounds, Probability, as_tuple
from batchserver.pipelines.recipe.canvas import Canvas
from batchserver.pipelines.recipe.step import Step

MAX_FACTOR = 255  # This factor already stretches a difference of one level over the whole range.
MAX_KERNEL_SIZE = 1001

Adjustment = Callable[[np.ndarray, float], np.ndarray]


def _one_for_both(value: Any) -> Any:
    values = as_tuple(value)
    return values * 2 if len(values) == 1 else values


def _must_be_odd(side: int) -> int:
    if side % 2 == 0:
        raise ValueError(f"must be odd, such as {side + 1}")
    return side


KernelSide = Annotated[int, Field(ge=1, le=MAX_KERNEL_SIZE), AfterValidator(_must_be_odd)]


class ColorJitter(Step):
    # Each argument is the range `[least, most]` of a factor, or its largest deviation from no change.
    brightness: tuple[float, float] | None = None
    """The range of the brightness factor, where 1 is no change."""
    contrast: tuple[float, float] | None = None
    """The range of the contrast factor, where 1 is no change."""
    saturation: tuple[float, float] | None = None
    """The range of the saturation factor, where 1 is no change."""
    hue: tuple[float, float] | None = None
    """The range of the hue's shift, between -0.5 and 0.5 of a full turn."""

    @field_validator("brightness", "contrast", "saturation", "hue", mode="before")
    @classmethod
    def _as_bounds(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or isinstance(value, list | tuple):
            return value
        if type(value) not in (int, float) or value < 0:
            raise ValueError(f"must be a number from 0 up, or [least, most], not {value!r:.60}")
        if info.field_name == "hue":
            return -value, value
        return max(1 - value, 0), 1 + value

    @field_validator("brightness", "contrast", "saturation", "hue")
    @classmethod
    def _check_bounds(cls, bounds: tuple[float, float] | None, info: ValidationInfo) -> Any:
        if info.field_name == "hue":
            lowest, neutral, highest = -0.5, 0, 0.5
        else:
            lowest, neutral, highest = 0, 1, MAX_FACTOR
        # Drop an adjustment that changes nothing, because even a hue shift of 0 would round the pixels.
        if bounds is None or bounds == (neutral, neutral):
            return None
        if not lowest <= bounds[0] <= bounds[1] <= highest:
            raise ValueError(f"must be [least, most] within {lowest} to {highest}, not {list(bounds)}")
        return bounds

    def draw(self, draws: Draws) -> list[tuple[Adjustment, float]]:
        """Draw the order of the adjustments, and a factor for each."""
        choices = [
            (colour.adjust_brightness, self.brightness),
            (colour.adjust_contrast, self.contrast),
            (colour.adjust_saturation, self.saturation),
            (colour.adjust_hue, self.hue),
        ]
        return [(adjust, draws.between(*bounds)) for adjust, bounds in draws.shuffled(choices) if bounds]

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        pixels = canvas.pixels()
        for adjust, factor in self.draw(draws):
            pixels = adjust(pixels, factor)
        canvas.paint(pixels)


class RandomGrayscale(Step):
    p: Probability = 0.1
    """The probability that the step runs."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.paint(colour.to_grey(canvas.pixels()))


class RandomSolarize(Step):
    """`threshold` is a level from 0 to 255."""

    threshold: float = Field(ge=0, le=256)
    """Levels at or above this are inverted."""
    p: Probability = 0.5
    """The probability that the step runs."""

    @field_validator("threshold")
    @classmethod
    def _must_be_a_level(cls, threshold: float) -> float:
        if 0 < threshold < 1:
            raise ValueError(f"is a level from 0 to 255, not a fraction; write {round(threshold * 255)}")
        return threshold

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.paint(colour.solarize(canvas.pixels(), self.threshold))


class GaussianBlur(Step):
    kernel_size: Annotated[tuple[KernelSide, KernelSide], BeforeValidator(_one_for_both)]
    """One number, or `[width, height]`. The width comes first here, as it does in torchvision."""
    sigma: Annotated[Bounds, BeforeValidator(_one_for_both)] = (0.1, 2.0)
    """The standard deviation, or its range `[least, most]`."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.paint(gaussian_blur(canvas.pixels(), *self.kernel_size, draws.between(*self.sigma)))
