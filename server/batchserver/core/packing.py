"""A dataset's `packing` settings. They are in `core` because both the config and the pipelines use them."""

from pydantic import Field

from batchserver.core.errors import ConfigError
from batchserver.core.settings import Settings

MAX_TOKENS = (1 << 31) - 1
"""FlashAttention counts a pack's tokens in int32."""


class Packing(Settings):
    """How samples are packed into batches with a budget of tokens."""

    tokens: int = Field(ge=1, le=MAX_TOKENS)
    """The maximum number of tokens in one pack, below 2**31."""
    patch_size: int | None = Field(default=None, ge=1, le=65536)
    """The side of one token in pixels: the model's patch size times the VAE's stride. Built-in pipelines
    require it.
    """
    frames_per_token: int = Field(default=1, ge=1, le=65536)
    """The stride in time. The first frame has tokens of its own, as in a causal VAE."""
    mix_shapes: bool = False
    """Whether one pack may hold samples from different buckets."""

    def tokens_of(self, height: int, width: int, frames: int = 1) -> int:
        """Return a sample's number of tokens. Raises `ConfigError` if tokens do not tile it exactly."""
        side = self.required_patch_size()
        if height % side or width % side:
            raise ConfigError(
                f"patches of {side} do not tile {height} x {width} pixels; "
                "make the buckets' sides multiples of packing.patch_size"
            )
        later_groups, rest = divmod(frames - 1, self.frames_per_token)
        if rest:
            raise ConfigError(
                f"{frames} frames are not one more than a multiple of packing.frames_per_token "
                f"({self.frames_per_token}); take {frames - rest} or {frames - rest + self.frames_per_token}"
            )
        return (height // side) * (width // side) * (1 + later_groups)

    def required_patch_size(self) -> int:
        if self.patch_size is None:
            raise ConfigError("give packing.patch_size, the side of a token in pixels, such as 16")
        return self.patch_size
