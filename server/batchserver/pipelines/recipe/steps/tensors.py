"""`normalize` and `patchify`, the two steps that describe how pixels become a tensor.

They have no `apply`. The entry applies them when it collates, so that the pixels can be sent as 8 bits.
"""

from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from batchserver.pipelines.recipe.arguments import PerChannel, Side, as_tuple
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.step import DeterministicStep, PlannedSize

MAX_PATCH_FRAMES = 256


class Normalize(DeterministicStep):
    mean: PerChannel
    """One number, or one for each channel, to subtract from values in [0, 1]."""
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(as_tuple), Field(min_length=1)]
    """One number, or one for each channel, to divide by."""

    @model_validator(mode="after")
    def _check(self) -> "Normalize":
        if max(self.mean) > 1:
            raise ValueError("it works on values in [0, 1]; divide mean and std by 255")
        return self


class Patchify(DeterministicStep):
    """Gives `[B, patches, frames * size * size * C]`, with patches in row-major order and channels last.
    Clips must have `k * frames + 1` frames.

    A clip's patches span `frames` frames each, and are ordered by time first. The first frame is repeated to
    fill its patches alone, because a causal VAE also gives it a latent frame of its own.
    """

    size: Side
    """The side of a patch, in pixels."""
    frames: int = Field(default=1, ge=1, le=MAX_PATCH_FRAMES)
    """The number of a clip's frames in each patch."""

    def size_after(self, size: PlannedSize) -> PlannedSize:
        if isinstance(size, Size) and (size.height % self.size or size.width % self.size):
            raise ValueError(f"patches of {self.size} do not tile {list(size)}; choose a multiple of it")
        return size

    def require_whole_patches(self, length: int) -> None:
        if (length - 1) % self.frames:
            raise ValueError(
                f"patchify: after its first frame, a clip of {length} does not divide into patches of "
                f"{self.frames} frames; give lengths such as {self.frames + 1} and {4 * self.frames + 1}"
            )

    def patches(self, pixels: np.ndarray) -> np.ndarray:
        """Return the patches of images `[N, H, W, C]` or of clips `[N, T, H, W, C]`."""
        clips = pixels[:, None] if pixels.ndim == 4 else pixels
        count, length, height, width, channels = clips.shape
        self.size_after(Size(height, width))
        self.require_whole_patches(length)
        if self.frames > 1:
            clips = clips.repeat([self.frames] + [1] * (length - 1), axis=1)
        rows = height // self.size
        columns = width // self.size
        grid = clips.reshape(-1, self.frames, rows, self.size, columns, self.size * channels)
        return grid.transpose(0, 2, 4, 1, 3, 5).reshape(count, -1, self.frames * self.size**2 * channels)

    def clips(self, patches: np.ndarray, size: Size) -> np.ndarray:
        """Undo `patches`, keeping any leading axes. An image comes back as a clip of one frame."""
        rows = size.height // self.size
        columns = size.width // self.size
        channels = patches.shape[-1] // (self.frames * self.size**2)
        grid = patches.reshape(-1, rows, columns, self.frames, self.size, self.size * channels)
        clips = grid.transpose(0, 3, 1, 4, 2, 5).reshape(*patches.shape[:-2], -1, *size, channels)
        return clips[..., self.frames - 1 :, :, :, :]
