"""A recipe's `buckets`: the rule that gives each image its output size.

The index stores each record's bucket, so the result for given settings must never change.
"""

import math
from bisect import bisect_left
from functools import cached_property
from typing import Any

from pydantic import Field, model_validator

from batchserver.core.errors import BadRecord
from batchserver.core.settings import Settings
from batchserver.pipelines.aspect_buckets import AspectBuckets, squared_boundaries
from batchserver.pipelines.recipe.arguments import Side
from batchserver.pipelines.recipe.canvas import Size

MAX_SIZES = 1000

# For each way to define buckets, the other keys that it uses.
_FORMS = {"resolution": ("step", "max_ratio"), "sizes": (), "max_pixels": ("step",)}


class SizeBuckets(Settings):
    """Exactly one of `resolution`, `sizes` and `max_pixels` is set."""

    resolution: int | None = Field(default=None, gt=0, le=16384)
    """Use sizes of nearly equal area. This is the side of the square one."""
    sizes: tuple[tuple[Side, Side], ...] | None = Field(default=None, min_length=1, max_length=MAX_SIZES)
    """Use these sizes, each of which is `[height, width]`.

    Of several with the nearest aspect ratio, an image takes the largest that it covers, or else the smallest.
    """
    max_pixels: int | None = Field(default=None, gt=0, le=16384**2)
    """Keep each image's own aspect ratio, and scale it to this area."""
    step: Side = 64
    """With `resolution` or `max_pixels`, every side is a multiple of this number."""
    max_ratio: float = Field(default=4, ge=1)
    """With `resolution`, the largest aspect ratio."""
    upscale: bool = True
    """With `false`, an image that is smaller than its bucket is left out, or with `max_pixels` keeps its
    scale.
    """

    @model_validator(mode="after")
    def _check(self) -> "SizeBuckets":
        forms = [form for form in _FORMS if getattr(self, form) is not None]
        if len(forms) != 1:
            raise ValueError("give exactly one of resolution, sizes and max_pixels")
        (form,) = forms
        for key in ("step", "max_ratio"):
            if key in self.model_fields_set and key not in _FORMS[form]:
                raise ValueError(f"{key} has no effect beside {form}; remove it")
        if self.resolution and self.resolution % self.step:
            raise ValueError(f"resolution ({self.resolution}) must be a multiple of step ({self.step})")
        if self.max_pixels and self.max_pixels < self.step**2:
            raise ValueError(f"max_pixels is an area, such as 1048576, and at least {self.step**2}")
        return self

    @cached_property
    def table(self) -> list[Size]:
        """The sizes from the tallest to the widest. Among sizes of one aspect ratio, the largest is first."""
        sizes = {Size(*size) for size in self.sizes or ()}
        if self.resolution:
            equal_area = AspectBuckets(resolution=self.resolution, step=self.step, max_ratio=self.max_ratio)
            sizes = {Size(height, width) for width, height in equal_area.sizes}
        return sorted(sizes, key=lambda size: (size.width / size.height, -size.height))

    def examples(self) -> list[Size]:
        """Return the sizes on which a recipe's steps are checked at startup."""
        if self.max_pixels:
            side = math.isqrt(self.max_pixels) // self.step * self.step
            return [Size(side, side), Size(side, side + self.step)]
        return self.table

    def of(self, image: Size) -> Size:
        """Return the bucket for an image of this size, or raise `BadRecord` if none fits."""
        if self.max_pixels:
            return self._own_shape(image, self.max_pixels)
        shapes, boundaries = self._shapes
        nearest = shapes[bisect_left(boundaries, image.width**2 / image.height**2)]
        for size in nearest:
            if size.height <= image.height and size.width <= image.width:
                return size
        if self.upscale:
            return nearest[-1]
        raise BadRecord("it is smaller than its bucket, and `upscale` is false")

    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    @cached_property
    def _shapes(self) -> tuple[list[list[Size]], list[float]]:
        """The sizes grouped by aspect ratio, and the boundaries between the groups."""
        by_ratio: dict[float, list[Size]] = {}
        for size in self.table:
            by_ratio.setdefault(size.width / size.height, []).append(size)
        shapes = list(by_ratio.values())
        return shapes, squared_boundaries([(sizes[0].width, sizes[0].height) for sizes in shapes])

    def _own_shape(self, image: Size, area: int) -> Size:
        if not self.upscale:
            area = min(area, image.height * image.width)
        height = math.isqrt(area * image.height // image.width) // self.step * self.step
        width = math.isqrt(area * image.width // image.height) // self.step * self.step
        if not height or not width:
            raise BadRecord("its bucket would have a side shorter than `step`")
        return Size(height, width)
