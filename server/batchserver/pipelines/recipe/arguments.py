"""The types of config values that several steps and entries take."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from batchserver.imaging.decode import MAX_SIDE
from batchserver.imaging.picture import Interpolation


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Let a config give a single value where a list is expected."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def require_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"must be [least, most]; write [{bounds[1]}, {bounds[0]}]")
    return bounds


def _as_rgb(colour: Any) -> tuple[Any, ...]:
    levels = as_tuple(colour)
    return levels * 3 if len(levels) == 1 else levels


def _as_pillow_filter(name: Any) -> Any:
    """Accept torchvision's spellings. On a Pillow image, its `nearest` and `nearest-exact` are the same."""
    if not isinstance(name, str):
        return name
    return name.lower().replace("_", "-").removesuffix("-exact")


Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
"""A width or a height, in pixels."""
Level = Annotated[int, Field(ge=0, le=255)]
Fill = Annotated[tuple[Level, Level, Level], BeforeValidator(_as_rgb)]
"""A colour, written as `[R, G, B]` or as one level for all channels."""
Probability = Annotated[float, Field(ge=0, le=1)]
Bounds = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(require_ascending)]
InterpolationName = Annotated[Interpolation, BeforeValidator(_as_pillow_filter)]
PerChannel = Annotated[tuple[float, ...], BeforeValidator(as_tuple), Field(min_length=1)]
"""One number for each channel, or one number for all of them."""
FieldNames = Annotated[tuple[str, ...], BeforeValidator(as_tuple), Field(min_length=1)]
"""The name of a field, or a list of names. An entry reads the first of them that the record has."""
