"""Steps that change 8-bit colours. Their arguments and distributions are those of torchvision's v2."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from batchserver.core.draws import Draws
from batchserver.imaging import colour
from batchserver.imaging.blur import gaussian_blur
from batchserver.pipelines.recipe.canvas import Canvas
from batchserver.pipelines.recipe.geometry import Bounds
from batchserver.pipelines.recipe.step import Probability, Step

MAX_FACTOR = 255  # at which a difference of one level already spans them all
MAX_KERNEL_SIZE = 1001

Adjustment = Callable[[np.ndarray, float], np.ndarray]


def _one_for_both(value: Any) -> Any:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * 2 if len(values) == 1 else values


def _must_be_odd(side: int) -> int:
    if side % 2 == 0:
        raise ValueError(f"must be odd, such as {side + 1}")
    return side


KernelSide = Annotated[int, Field(ge=1, le=MAX_KERNEL_SIZE), AfterValidator(_must_be_odd)]


class ColorJitter(Step):
    """Each argument is `[least, most]`, or the most by which the factor differs from no change."""

    brightness: tuple[float, float] | None = None
    contrast: tuple[float, float] | None = None
    saturation: tuple[float, float] | None = None
    hue: tuple[float, float] | None = None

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
        # Even a hue that does not move would be rounded, so an adjustment that does nothing is left out.
        if bounds is None or bounds == (neutral, neutral):
            return None
        if not lowest <= bounds[0] <= bounds[1] <= highest:
            raise ValueError(f"must be [least, most] within {lowest} to {highest}, not {list(bounds)}")
        return bounds

    def draw(self, draws: Draws) -> list[tuple[Adjustment, float]]:
        """The adjustments in their order, each with its factor."""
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

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.paint(colour.to_grey(canvas.pixels()))


class RandomSolarize(Step):
    threshold: float = Field(ge=0, le=256)
    """The level from which pixels are inverted."""
    p: Probability = 0.5

    @field_validator("threshold")
    @classmethod
    def _must_be_a_level(cls, threshold: float) -> float:
        if 0 < threshold < 1:
            raise ValueError(f"is a level from 0 to 255, not a share; write {round(threshold * 255)}")
        return threshold

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.paint(colour.solarize(canvas.pixels(), self.threshold))


class GaussianBlur(Step):
    kernel_size: Annotated[tuple[KernelSide, KernelSide], BeforeValidator(_one_for_both)]
    """One number, or as torchvision has it here, `[width, height]`."""
    sigma: Annotated[Bounds, BeforeValidator(_one_for_both)] = (0.1, 2.0)

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.paint(gaussian_blur(canvas.pixels(), *self.kernel_size, draws.between(*self.sigma)))
