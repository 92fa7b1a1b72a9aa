"""A dataset's `packing` keys. Pipelines read them, and the order is named after them."""

from pydantic import Field

from batchserver.core.errors import ConfigError
from batchserver.core.settings import Settings

MAX_TOKENS = (1 << 31) - 1
"""FlashAttention counts a pack's tokens in int32."""


class Packing(Settings):
    tokens: int = Field(ge=1, le=MAX_TOKENS)
    """The most that one pack may have."""
    patch_size: int | None = Field(default=None, ge=1, le=65536)
    """A token's side in pixels, the VAE's stride included."""
    frames_per_token: int = Field(default=1, ge=1, le=65536)
    """The first frame has tokens of its own, and the others share them in groups of so many."""
    mix_shapes: bool = False

    def tokens_of(self, height: int, width: int, frames: int = 1) -> int:
        """Raises `ConfigError` if tokens do not tile the sample exactly."""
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
