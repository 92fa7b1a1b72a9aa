"""Random rotations and affine transformations, with the arguments and distributions of torchvision's v2."""

import math
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from batchserver.core.draws import Draws
from batchserver.imaging import warp
from batchserver.imaging.decode import MAX_SIDE
from batchserver.imaging.picture import BLACK
from batchserver.pipelines.recipe.arguments import (
    Fill,
    InterpolationName,
    Probability,
    as_tuple,
    require_ascending,
)
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.step import PlannedSize, WarpingStep
from batchserver.pipelines.recipe.steps.geometry import GeometricStep

MAX_SCALE = 1000
MAX_SHEAR_DEGREES = 89.9


def _must_suit_a_warp(interpolation: str) -> str:
    if interpolation not in get_args(warp.Interpolation):
        raise ValueError("must be nearest, bilinear or bicubic, as in torchvision")
    return interpolation


def _either_way(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if type(value) not in (int, float) or value < 0:
        raise ValueError(f"must be a number of degrees from 0 up, or [least, most], not {value!r:.60}")
    return -value, value


def _for_both_axes(value: Any) -> Any:
    angles = as_tuple(_either_way(value))
    return (*angles, 0, 0) if len(angles) == 2 else angles


def _each_pair_ascends(angles: tuple[float, ...]) -> tuple[float, ...]:
    return (*require_ascending((angles[0], angles[1])), *require_ascending((angles[2], angles[3])))


WarpInterpolation = Annotated[InterpolationName, AfterValidator(_must_suit_a_warp)]
Degrees = Annotated[tuple[float, float], BeforeValidator(_either_way), AfterValidator(require_ascending)]
Coordinate = Annotated[float, Field(ge=-MAX_SIDE, le=MAX_SIDE)]
Scale = Annotated[float, Field(ge=1 / MAX_SCALE, le=MAX_SCALE)]
ShearAngle = Annotated[float, Field(ge=-MAX_SHEAR_DEGREES, le=MAX_SHEAR_DEGREES)]
ShearAngles = Annotated[
    tuple[ShearAngle, ShearAngle, ShearAngle, ShearAngle],
    BeforeValidator(_for_both_axes),
    AfterValidator(_each_pair_ascends),
]


class _AffineStep(GeometricStep, WarpingStep):
    degrees: Degrees
    """The range `[least, most]` of the angle, or its largest size in either direction."""
    interpolation: WarpInterpolation = "nearest"
    """`nearest`, `bilinear` or `bicubic`."""
    fill: Fill = BLACK
    """The level or `[R, G, B]` of the area that a warp uncovers."""
    center: tuple[Coordinate, Coordinate] | None = None
    """The point `[x, y]` that stays in place. By default it is the centre of the image."""

    def _centre_of(self, size: Size) -> tuple[float, float]:
        return self.center or (size.width / 2, size.height / 2)


class RandomRotation(_AffineStep):
    expand: bool = False
    """Enlarge the result so that it holds the whole rotated image."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        degrees = draws.between(*self.degrees)
        height, width = canvas.size
        matrix = warp.rotation(degrees, *self._centre_of(canvas.size))
        size = None
        if self.expand:
            corners = [matrix.source_of(x, y) for x in (0, width) for y in (0, height)]
            columns, rows = (math.ceil(max(at)) - math.floor(min(at)) for at in zip(*corners, strict=True))
            if degrees % 180 == 90 and not self.center:
                columns, rows = height, width  # Rounding the corners outwards could add a row and a column.
            matrix = matrix.with_origin_at((width - columns) / 2, (height - rows) / 2)
            size = (columns, rows)
        canvas.move(warp.Warp(matrix, self.interpolation, self.fill, size))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return None if self.expand else size


class AffineParameters(NamedTuple):
    """The draws of `RandomAffine`, named as the arguments of torchvision's `affine`."""

    angle: float
    translate: tuple[int, int]
    scale: float
    shear: tuple[float, float]


class RandomAffine(_AffineStep):
    translate: tuple[Probability, Probability] | None = None
    """The largest shifts, as fractions of the width and of the height."""
    scale: Annotated[tuple[Scale, Scale], AfterValidator(require_ascending)] | None = None
    """The range `[least, most]` of the zoom factor."""
    shear: ShearAngles | None = None
    """Like `degrees`, for a horizontal shear. Two more numbers are the range of a vertical one."""

    def draw(self, size: Size, draws: Draws) -> AffineParameters:
        across, down = self.translate or (0, 0)
        shear = self.shear or (0, 0, 0, 0)
        return AffineParameters(
            angle=draws.between(*self.degrees),
            translate=(
                round(draws.between(-across, across) * size.width),
                round(draws.between(-down, down) * size.height),
            ),
            scale=draws.between(*self.scale or (1, 1)),
            shear=(draws.between(*shear[:2]), draws.between(*shear[2:])),
        )

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        angle, translate, scale, shear = self.draw(canvas.size, draws)
        matrix = warp.affine(angle, scale, shear).about(*self._centre_of(canvas.size), *translate)
        canvas.move(warp.Warp(matrix, self.interpolation, self.fill))
