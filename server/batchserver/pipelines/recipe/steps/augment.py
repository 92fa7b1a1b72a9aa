"""RandAugment, TrivialAugment and AutoAugment, with the operations and distributions of torchvision's v2.

The first two choose among the same fourteen operations by drawing an index, so the order of `_OPERATIONS`
must never change. A magnitude is one of several evenly spaced values, from no change to the strongest.
"""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from batchserver.core.draws import Draws
from batchserver.imaging import colour, warp
from batchserver.imaging.picture import BLACK
from batchserver.pipelines.recipe.arguments import Fill
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.step import WarpingStep
from batchserver.pipelines.recipe.steps.affine import WarpInterpolation
from batchserver.pipelines.recipe.steps.learned_policies import POLICIES

MAX_OPS = 100
MAX_BINS = 10_000
_AUTO_AUGMENT_BINS = 10

_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
ENHANCEMENTS = {
    "Brightness": colour.adjust_brightness,
    "Color": colour.adjust_saturation,
    "Contrast": colour.adjust_contrast,
    "Sharpness": colour.adjust_sharpness,
}
WITHOUT_MAGNITUDE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "AutoContrast": colour.autocontrast,
    "Equalize": colour.equalize,
    "Invert": np.invert,
}
_SIGNED = (*_WARPS, *ENHANCEMENTS)
_OPERATIONS = ("Identity", *_SIGNED, "Posterize", "Solarize", "AutoContrast", "Equalize")


class PolicyOperation(NamedTuple):
    """An operation that a policy drew. Its name and the unit of its magnitude are torchvision's."""

    name: str
    magnitude: float = 0.0


class _Limits(NamedTuple):
    """The largest magnitudes of a policy's operations."""

    shear: float
    shift_x: float
    shift_y: float
    degrees: float
    enhancement: float
    bits_dropped: int

    @classmethod
    def standard(cls, size: Size) -> "_Limits":
        """The limits of RandAugment and AutoAugment."""
        shift_x = 150 / 331 * size.width
        shift_y = 150 / 331 * size.height
        return cls(shear=0.3, shift_x=shift_x, shift_y=shift_y, degrees=30, enhancement=0.9, bits_dropped=4)


Bins = Annotated[int, Field(ge=2, le=MAX_BINS)]


class RandAugment(WarpingStep):
    num_ops: int = Field(default=2, ge=0, le=MAX_OPS)
    """The number of operations on each image."""
    magnitude: int = Field(default=9, ge=0)
    """The strength of every operation, below `num_magnitude_bins`."""
    num_magnitude_bins: Bins = 31
    """The number of magnitudes into which each operation's range is divided."""
    interpolation: WarpInterpolation = "nearest"
    """`nearest`, `bilinear` or `bicubic`, for shears, shifts and rotations."""
    fill: Fill = BLACK
    """The level or `[R, G, B]` of the area that a warp uncovers."""

    @model_validator(mode="after")
    def _check(self) -> "RandAugment":
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude must be less than num_magnitude_bins ({self.num_magnitude_bins})")
        return self

    def draw(self, size: Size, draws: Draws) -> list[PolicyOperation]:
        limits = _Limits.standard(size)
        return [_draw(limits, self.magnitude, self.num_magnitude_bins, draws) for _ in range(self.num_ops)]

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        for operation in self.draw(canvas.size, draws):
            _perform(operation, canvas, self.interpolation, self.fill)


class TrivialAugmentWide(WarpingStep):
    num_magnitude_bins: Bins = 31
    """The number of magnitudes into which each operation's range is divided."""
    interpolation: WarpInterpolation = "nearest"
    """`nearest`, `bilinear` or `bicubic`, for shears, shifts and rotations."""
    fill: Fill = BLACK
    """The level or `[R, G, B]` of the area that a warp uncovers."""

    def draw(self, size: Size, draws: Draws) -> list[PolicyOperation]:
        limits = _Limits(shear=0.99, shift_x=32, shift_y=32, degrees=135, enhancement=0.99, bits_dropped=6)
        return [_draw(limits, draws.below(self.num_magnitude_bins), self.num_magnitude_bins, draws)]

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        for operation in self.draw(canvas.size, draws):
            _perform(operation, canvas, self.interpolation, self.fill)


class AutoAugment(WarpingStep):
    policy: Annotated[
        Literal["imagenet", "cifar10", "svhn"], BeforeValidator(lambda name: str(name).lower())
    ] = "imagenet"
    """The dataset on which the policy was learned: `imagenet`, `cifar10` or `svhn`."""
    interpolation: WarpInterpolation = "nearest"
    """`nearest`, `bilinear` or `bicubic`, for shears, shifts and rotations."""
    fill: Fill = BLACK
    """The level or `[R, G, B]` of the area that a warp uncovers."""

    def draw(self, size: Size, draws: Draws) -> list[PolicyOperation]:
        limits = _Limits.standard(size)
        choices = POLICIES[self.policy]
        return [
            _with_magnitude(name, limits, level, _AUTO_AUGMENT_BINS, draws)
            for name, probability, level in choices[draws.below(len(choices))]
            if draws.chance(probability)
        ]

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        for operation in self.draw(canvas.size, draws):
            _perform(operation, canvas, self.interpolation, self.fill)


def _draw(limits: _Limits, index: int, bins: int, draws: Draws) -> PolicyOperation:
    """Draw one of the operations, with the magnitude of bin `index`."""
    return _with_magnitude(_OPERATIONS[draws.below(len(_OPERATIONS))], limits, index, bins, draws)


def _with_magnitude(name: str, limits: _Limits, index: int, bins: int, draws: Draws) -> PolicyOperation:
    """Give an operation the magnitude of bin `index`, with a random sign if it can have either."""
    if name in _SIGNED:
        strongest = {
            "ShearX": limits.shear,
            "ShearY": limits.shear,
            "TranslateX": limits.shift_x,
            "TranslateY": limits.shift_y,
            "Rotate": limits.degrees,
        }.get(name, limits.enhancement)
        magnitude = _linspace(0, strongest, bins, index)
        return PolicyOperation(name, -magnitude if draws.chance(0.5) else magnitude)
    if name == "Posterize":
        dropped = np.float32(index) / np.float32((bins - 1) / limits.bits_dropped)
        return PolicyOperation(name, round(np.float32(8) - dropped))
    if name == "Solarize":
        return PolicyOperation(name, _linspace(1, 0, bins, index))
    return PolicyOperation(name)


def _linspace(first: float, last: float, count: int, index: int) -> float:
    """Return exactly `torch.linspace(first, last, count)[index]`.

    The last bit can change a translation by a whole pixel, so this copies torch's method, which counts from
    the nearer end in float32 with a fused multiply-add.
    """
    start = np.float32(first)
    end = np.float32(last)
    step = float((end - start) / np.float32(count - 1))
    if index < count // 2:
        return float(np.float32(float(start) + step * index))
    return float(np.float32(float(end) - step * (count - 1 - index)))


def _perform(
    operation: PolicyOperation, canvas: Canvas, interpolation: str, fill: tuple[int, int, int]
) -> None:
    name, magnitude = operation
    if name in _WARPS:
        canvas.move(warp.Warp(_matrix(operation, canvas.size), interpolation, fill))
    elif name in ENHANCEMENTS:
        canvas.paint(ENHANCEMENTS[name](canvas.pixels(), 1 + magnitude))
    elif name == "Posterize":
        canvas.paint(colour.posterize(canvas.pixels(), int(magnitude)))
    elif name == "Solarize":
        canvas.paint(colour.solarize(canvas.pixels(), 255 * magnitude))
    elif name in WITHOUT_MAGNITUDE:
        canvas.paint(WITHOUT_MAGNITUDE[name](canvas.pixels()))


def _matrix(operation: PolicyOperation, size: Size) -> warp.Matrix:
    name, magnitude = operation
    if name == "ShearX":
        return warp.shear_x(magnitude)
    if name == "ShearY":
        return warp.shear_y(magnitude)
    if name == "TranslateX":
        return warp.translation(int(magnitude), 0)
    if name == "TranslateY":
        return warp.translation(0, int(magnitude))
    return warp.rotation(magnitude, size.width / 2, size.height / 2)
