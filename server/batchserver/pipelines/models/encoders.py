"""Runs a diffusers VAE or a transformers text encoder on the CPU, in float32.

Inputs are encoded one at a time. torch chooses its kernels by shape, so an input's result would otherwise
depend on the batch that it happened to be in.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from batchproto.values import Pixels
from batchserver.core.draws import Draws
from batchserver.core.errors import ConfigError
from batchserver.pipelines.models.folders import ModelFolder, import_models_extra, weight_patterns
from batchserver.pipelines.models.tokenizers import Tokenizer
from batchserver.pipelines.torch_state import repeatable

_CLIP_TYPES = ("clip", "clip_text_model")
# The families of diffusers pipelines that pass T5 no attention mask. PixArt, IF and most others pass one.
_UNMASKED_T5_FAMILIES = ("Flux", "StableDiffusion3", "CogView3", "CogVideoX")


class _Encoder(ModelFolder):
    settings_files = ("config.json", "*.safetensors.index.json", "*.bin.index.json")

    @cached_property
    def _config(self) -> dict[str, Any]:
        with self.loading():
            return dict(json.loads(Path(self.folder, "config.json").read_bytes()))

    def _load(self, kind: Any, **options: Any) -> Any:
        with self.loading(), repeatable(Draws("load")):
            model, report = kind.from_pretrained(self.folder, output_loading_info=True, **options)
        # The libraries initialise missing weights at random. Only the pooler may be missing, as it is unused.
        missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
        if missing:
            raise ConfigError(
                f"{self.role} {self.path} has no weights for {missing[0]}; save the model again"
            )
        return model.float().eval().requires_grad_(False)


class Vae(_Encoder):
    role = "VAE"
    content_files = weight_patterns("diffusion_pytorch_model")

    @cached_property
    def _model(self) -> Any:
        kind = self._config.get("_class_name")
        if kind != "AutoencoderKL":
            raise ConfigError(f"VAE {self.path} holds a {kind}, not an AutoencoderKL; correct its subfolder")
        safetensors = any(file.suffix == ".safetensors" for file in self.files)
        return self._load(import_models_extra("diffusers").AutoencoderKL, use_safetensors=safetensors)

    @cached_property
    def _shift_and_spread(self) -> tuple[np.ndarray, np.ndarray]:
        """The latents' offset and scale. Flux and SD3 have a `shift_factor`; others set them by channel."""
        config = self._model.config
        shift = config.get("shift_factor") or 0
        mean = config.get("latents_mean")
        std = config.get("latents_std")
        # diffusers ignores either of the two without the other.
        if mean is None or std is None:
            return np.array(shift, np.float32), np.array(1, np.float32)
        if shift:
            raise ConfigError(
                f"VAE {self.path} has both a shift_factor and a latents_mean, and no model uses both; "
                "remove the one that yours does not from its config.json"
            )
        if not np.size(mean) == np.size(std) == config.latent_channels or not np.all(std):
            raise ConfigError(
                f"VAE {self.path} needs a latents_mean and a latents_std other than 0 for each of its "
                f"{config.latent_channels} channels; correct its config.json"
            )
        return np.array(mean, np.float32).reshape(-1, 1, 1), np.array(std, np.float32).reshape(-1, 1, 1)

    def open(self) -> None:
        _ = self._shift_and_spread

    def corrections(self) -> list[str]:
        """See `corrections_of`. The first release applied only the scaling factor."""
        shift, spread = self._shift_and_spread
        return ["normalised latents"] if shift.any() or (spread != 1).any() else []

    def moments(self, image: np.ndarray) -> np.ndarray:
        """Encode an image to the latent's mean and log variance, joined along the first axis and unscaled."""
        import torch

        scaled = Pixels(image.transpose(2, 0, 1)[None], (0.5,), (0.5,)).widen()
        with repeatable(Draws("encode")), torch.autocast("cpu", enabled=False):
            return self._model.encode(torch.from_numpy(scaled)).latent_dist.parameters[0].numpy()

    def normalised(self, latent: np.ndarray) -> np.ndarray:
        """Shift and scale a latent for training, as diffusers' pipelines do."""
        shift, spread = self._shift_and_spread
        return (latent - shift) * np.float32(self._model.config.scaling_factor) / spread


class TextEncoder(_Encoder):
    role = "text encoder"
    content_files = weight_patterns("model")

    tokenizer: Tokenizer | None = None
    """By default it is read from the same folder, or from `tokenizer_2` for `text_encoder_2` and so on."""
    attention_mask: bool | None = None
    """Whether padding is masked. By default, as the checkpoint's pipeline in diffusers does it."""

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        subfolder = self.subfolder.replace("text_encoder", "tokenizer")
        return self.tokenizer or Tokenizer(path=self.path, subfolder=subfolder)

    @property
    def _is_clip(self) -> bool:
        return self._config.get("model_type") in _CLIP_TYPES

    @property
    def _is_t5(self) -> bool:
        return self._config.get("model_type") == "t5"

    @cached_property
    def _model(self) -> Any:
        transformers = import_models_extra("transformers")
        if self._is_clip:
            return self._load(transformers.CLIPTextModel)
        with self.loading():
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        encoder_only = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = transformers.AutoModelForTextEncoding if encoder_only else transformers.AutoModel
        return self._load(kind, trust_remote_code=False)

    @cached_property
    def _masks_padding(self) -> bool:
        if self.attention_mask is not None:
            return self.attention_mask
        if self._is_clip:
            return bool(self._config.get("use_attention_mask"))
        if self._is_t5:
            family = self.pipeline_class
            if family is None and self._pads:
                raise ConfigError(
                    f"the T5 text encoder {self.path} has no model_index.json beside its folder, so it is "
                    "unknown whether padding must be masked. In `text_encoder`, write "
                    "`attention_mask: false` for Flux, SD3 and CogVideoX, or `attention_mask: true` for "
                    "PixArt and most other models"
                )
            return family is not None and not family.startswith(_UNMASKED_T5_FAMILIES)
        return True

    @property
    def _pads(self) -> bool:
        """Whether any padding is added. Each text is encoded alone, so `padding: longest` adds none."""
        return self._tokenizer.padding == "max_length"

    def open(self) -> None:
        self._tokenizer.open()
        _ = self._masks_padding, self._model

    def identity(self) -> dict[str, Any]:
        return {"content": self.digest, "tokenizer": self._tokenizer.identity()}

    def corrections(self) -> list[str]:
        """See `corrections_of`. The first release masked the padding for every model but CLIP."""
        masked_at_first = not self._is_clip
        if not self._pads or self._masks_padding == masked_at_first:
            return []
        return ["masked padding" if self._masks_padding else "unmasked padding"]

    def embedding(self, text: str) -> np.ndarray:
        """Encode a text, and return the last hidden state as `[tokens, dim]`."""
        import torch

        tokens = self._tokenizer.encode([text])
        names = ["input_ids"]
        if self._masks_padding and "attention_mask" in tokens:
            names.append("attention_mask")
        inputs = {name: torch.from_numpy(tokens[name]) for name in names}
        with repeatable(Draws("encode")), torch.autocast("cpu", enabled=False):
            return self._model(**inputs).last_hidden_state[0].numpy()
