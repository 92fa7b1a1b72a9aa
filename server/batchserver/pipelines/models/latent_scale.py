"""How each kind of diffusers autoencoder has its latents shifted and scaled for training.

`encode` returns unscaled latents, and each of diffusers' pipelines scales them itself. Their formulas are all
cases of `(latent - shift) * factor / spread`.
"""

from typing import Any, NamedTuple

import numpy as np

from batchserver.core.errors import ConfigError


class LatentScale(NamedTuple):
    """`shift` and `spread` are `[channels, frames, rows, columns]`, or 1 where they do not vary.

    Rows and columns are the positions within a patch, and repeat over the latent.
    """

    shift: np.ndarray
    factor: float
    spread: np.ndarray

    def apply(self, latent: np.ndarray) -> np.ndarray:
        """Scale a float32 latent of `[C, H, W]` or `[C, T, H, W]`."""
        clip = latent.reshape(len(latent), -1, *latent.shape[-2:]) if latent.ndim == 3 else latent
        shift, spread = _fitted(self.shift, clip), _fitted(self.spread, clip)
        return ((clip - shift) * np.float32(self.factor) / spread).reshape(latent.shape)


def _fitted(statistic: np.ndarray, clip: np.ndarray) -> np.ndarray:
    if statistic.shape[1:] == (1, 1, 1):
        return statistic.reshape(-1, *[1] * (clip.ndim - 1))
    _, frames, height, width = clip.shape
    rows = np.arange(height)[:, None] % statistic.shape[2]
    columns = np.arange(width) % statistic.shape[3]
    return statistic[:, :frames, rows, columns]


def latent_scale(model: Any, name: str) -> LatentScale:
    """Read the scale from a loaded autoencoder, whose weights must still be float32. `name` is for errors."""
    config = model.config
    kind = type(model).__name__
    if kind == "AutoencoderRAE":  # Its `encode` scales the latent itself.
        return _of(0, 1, 1)
    if "batch_norm_eps" in config:  # Flux 2 normalises each position in a patch of latents separately.
        spread = (model.bn.running_var + config.batch_norm_eps).sqrt()
        return _of(model.bn.running_mean.cpu(), 1, spread.cpu(), (-1, 1, *config.patch_size))

    factor = config.get("scaling_factor") or 1
    shift = config.get("shift_factor") or 0
    # LTX keeps the statistics among its weights.
    buffers = {key: buffer.tolist() for key, buffer in model.named_buffers(recurse=False)}
    mean, std = (buffers.get(key, config.get(key)) for key in ("latents_mean", "latents_std"))
    # diffusers ignores either of the two without the other.
    if mean is None or std is None:
        return _of(shift, factor, 1)
    if shift:
        raise ConfigError(
            f"VAE {name} has both a shift_factor and a latents_mean, and no model uses both; "
            "remove the one that yours does not from its config.json"
        )
    channels = config.get("latent_channels") or config.get("z_dim") or np.size(mean)
    frames = np.size(mean) // channels if kind == "AutoencoderKLCosmos" else 1
    if not np.size(mean) == np.size(std) == channels * frames or not np.all(std):
        raise ConfigError(
            f"VAE {name} needs a latents_mean and a latents_std other than 0 for each of its "
            f"{channels} channels; correct its config.json"
        )
    return _of(mean, factor, std, (channels, frames, 1, 1))


def _of(shift: Any, factor: float, spread: Any, shape: tuple[int, ...] = (1, 1, 1, 1)) -> LatentScale:
    shift, spread = (np.asarray(values, np.float32).reshape(shape) for values in (shift, spread))
    return LatentScale(shift, float(factor), spread)
