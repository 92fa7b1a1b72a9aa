"""The two steps that only say how pixels become a tensor, so that they can still travel as 8 bits."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from batchserver.pipelines.recipe.buckets import Side
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.step import PlannedSize, Step


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


class Normalize(Step):
    mean: Annotated[tuple[float, ...], BeforeValidator(_as_list), Field(min_length=1)]
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_as_list), Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> "Normalize":
        if max(self.mean) > 1:
            raise ValueError("it works on values in [0, 1]; divide mean and std by 255")
        return self

    @property
    def is_random(self) -> bool:
        return False


class Patchify(Step):
    """To `[patches, size * size * C]`: patches row by row, and in each its pixels with their channels."""

    size: Side

    @property
    def is_random(self) -> bool:
        return False

    def size_after(self, size: PlannedSize) -> PlannedSize:
        if isinstance(size, Size) and (size.height % self.size or size.width % self.size):
            raise ValueError(f"patches of {self.size} do not tile {list(size)}; choose a multiple of it")
        return size

    def patches(self, images: np.ndarray) -> np.ndarray:
        """From `[N, H, W, C]`."""
        count, height, width, channels = images.shape
        self.size_after(Size(height, width))
        grid = images.reshape(count, height // self.size, self.size, width // self.size, self.size * channels)
        return grid.swapaxes(2, 3).reshape(count, -1, self.size**2 * channels)

    def images(self, patches: np.ndarray, size: Size) -> np.ndarray:
        """Undo `patches`, under any leading axes."""
        leading = patches.shape[:-2]
        grid = patches.reshape(*leading, size.height // self.size, size.width // self.size, self.size, -1)
        return grid.swapaxes(-3, -2).reshape(*leading, *size, -1)
