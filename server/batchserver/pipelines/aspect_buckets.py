"""Aspect-ratio buckets: image sizes of nearly equal area, one for each range of aspect ratios."""

from bisect import bisect_left
from functools import cached_property
from itertools import pairwise

from pydantic import Field, PositiveInt, model_validator

from batchserver.core.settings import Settings


class AspectBuckets(Settings):
    resolution: int = Field(default=1024, gt=0, le=16384)
    """The side of the square bucket. No bucket has a larger area."""
    step: PositiveInt = 64
    """Every side is a multiple of this number."""
    max_ratio: float = Field(default=4, ge=1)
    """The largest ratio of the longer side to the shorter. More extreme images get the nearest bucket."""

    @model_validator(mode="after")
    def _check(self) -> "AspectBuckets":
        if self.resolution % self.step:
            raise ValueError(f"resolution ({self.resolution}) must be a multiple of step ({self.step})")
        return self

    @cached_property
    def sizes(self) -> list[tuple[int, int]]:
        """Each bucket's width and height, from the tallest to the widest."""
        sizes = set()
        for short in range(self.step, self.resolution + 1, self.step):
            long = self.resolution**2 // short // self.step * self.step
            if long <= self.max_ratio * short:
                sizes |= {(short, long), (long, short)}
        return sorted(sizes, key=lambda size: size[0] / size[1])

    @cached_property
    def _squared_boundaries(self) -> list[float]:
        return squared_boundaries(self.sizes)

    def nearest(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of the bucket whose aspect ratio is closest to the image's."""
        return self.sizes[bisect_left(self._squared_boundaries, width**2 / height**2)]


def squared_boundaries(sizes: list[tuple[int, int]]) -> list[float]:
    """Return the square of the aspect ratio that lies halfway between each two neighbouring sizes.

    Sizes are `(width, height)`. Halfway on a log scale is the geometric mean, so comparing squares needs only
    division. Division rounds in the same way on every CPU, while `log` may not.
    """
    return [(w1 * w2) / (h1 * h2) for (w1, h1), (w2, h2) in pairwise(sizes)]
