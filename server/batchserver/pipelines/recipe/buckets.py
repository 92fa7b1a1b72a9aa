"""The size of each image's bucket. The index stores it, so for given settings it never changes."""

import math
from bisect import bisect_left
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field, model_validator

from batchserver.core.errors import BadRecord
from batchserver.core.settings import Settings
from batchserver.imaging.decode import MAX_SIDE
from batchserver.pipelines.aspect_buckets import AspectBuckets
from batchserver.pipelines.recipe.canvas import Size

MAX_SIZES = 1000
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]

_FORMS = {"resolution": ("step", "max_ratio"), "sizes": (), "max_pixels": ("step",)}


class Buckets(Settings):
    resolution: int | None = Field(default=None, gt=0, le=16384)
    """Sizes of nearly equal area: the side of the square one."""
    sizes: tuple[tuple[Side, Side], ...] | None = Field(default=None, min_length=1, max_length=MAX_SIZES)
    """A table of `[height, width]`."""
    max_pixels: int | None = Field(default=None, gt=0, le=16384**2)
    """Each image at its own shape, scaled to this area."""
    step: Side = 64
    max_ratio: float = Field(default=4, ge=1)
    upscale: bool = True

    @model_validator(mode="after")
    def _check(self) -> "Buckets":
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
        """From the tallest to the widest, and the largest first among those of one shape."""
        sizes = {Size(*size) for size in self.sizes or ()}
        if self.resolution:
            equal_area = AspectBuckets(resolution=self.resolution, step=self.step, max_ratio=self.max_ratio)
            sizes = {Size(height, width) for width, height in equal_area.sizes}
        return sorted(sizes, key=lambda size: (size.width / size.height, -size.height))

    def examples(self) -> list[Size]:
        """Sizes on which to try a recipe's steps at startup. A table gives all of its own."""
        if self.max_pixels:
            side = math.isqrt(self.max_pixels) // self.step * self.step
            return [Size(side, side), Size(side, side + self.step)]
        return self.table

    def of(self, image: Size) -> Size:
        """Raises `BadRecord` if no bucket will do."""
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
        """The table's sizes by shape, and the squares of the ratios that lie halfway between those."""
        by_ratio: dict[float, list[Size]] = {}
        for size in self.table:
            by_ratio.setdefault(size.width / size.height, []).append(size)
        shapes = list(by_ratio.values())
        # Halfway on a log scale is the geometric mean. Division rounds alike on every CPU; `log` may not.
        pairs = pairwise(sizes[0] for sizes in shapes)
        return shapes, [(a.width * b.width) / (a.height * b.height) for a, b in pairs]

    def _own_shape(self, image: Size, area: int) -> Size:
        if not self.upscale:
            area = min(area, image.height * image.width)
        height = math.isqrt(area * image.height // image.width) // self.step * self.step
        width = math.isqrt(area * image.width // image.height) // self.step * self.step
        if not height or not width:
            raise BadRecord("its bucket would have a side shorter than `step`")
        return Size(height, width)
