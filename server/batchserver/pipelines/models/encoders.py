"""A diffusers VAE and a transformers text encoder, on the CPU in float32.

Inputs go in one at a time: kernels are chosen by shape, so a batch would round differently from its parts.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from batchproto.values import Pixels
from batchserver.core.draws import Draws
from batchserver.core.errors import ConfigError
from batchserver.pipelines.models.captions import Tokenizer
from batchserver.pipelines.models.folders import ModelFolder, import_models_extra, weight_patterns
from batchserver.pipelines.models.torch_state import repeatable

_CLIP_TYPES = ("clip", "clip_text_model")


class _Encoder(ModelFolder):
    settings_files = ("config.json", "*.safetensors.index.json", "*.bin.index.json")

    def _config(self) -> dict[str, Any]:
        with self.loading():
            return dict(json.loads(Path(self.folder, "config.json").read_bytes()))

    def _load(self, kind: Any, **options: Any) -> Any:
        with self.loading(), repeatable(Draws("load")):
            model, report = kind.from_pretrained(self.folder, output_loading_info=True, **options)
        # The libraries fill in what is missing with random weights. No pooler is ever run.
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise ConfigError(
                f"{self.role} {self.path} has no weights for {missing[0]}; save the model again"
            )
        return model.float().eval().requires_grad_(False)


class Vae(_Encoder):
    role = "VAE"
    content_files = weight_patterns("diffusion_pytorch_model")

    @cached_property
    def model(self) -> Any:
        if (kind := self._config().get("_class_name")) != "AutoencoderKL":
            raise ConfigError(f"VAE {self.path} holds a {kind}, not an AutoencoderKL; correct its subfolder")
        safetensors = any(file.suffix == ".safetensors" for file in self.files)
        return self._load(import_models_extra("diffusers").AutoencoderKL, use_safetensors=safetensors)

    def moments(self, image: np.ndarray) -> np.ndarray:
        """The latent's mean, then its log variance, along the first axis."""
        import torch

        scaled = Pixels(image.transpose(2, 0, 1)[None], (0.5,), (0.5,)).widen()
        with repeatable(Draws("encode")), torch.autocast("cpu", enabled=False):
            return self.model.encode(torch.from_numpy(scaled)).latent_dist.parameters[0].numpy()


class TextEncoder(_Encoder):
    role = "text encoder"
    content_files = weight_patterns("model")

    tokenizer: Tokenizer | None = None
    """By default in the same folder, or for the subfolder `text_encoder_2` in `tokenizer_2`, and so on."""

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        subfolder = self.subfolder.replace("text_encoder", "tokenizer")
        return self.tokenizer or Tokenizer(path=self.path, subfolder=subfolder)

    @cached_property
    def model(self) -> Any:
        self._tokenizer.encode([""])
        transformers = import_models_extra("transformers")
        if self._config().get("model_type") in _CLIP_TYPES:
            return self._load(transformers.CLIPTextModel)
        with self.loading():
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        encoder_only = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = transformers.AutoModelForTextEncoding if encoder_only else transformers.AutoModel
        return self._load(kind, trust_remote_code=False)

    def identity(self) -> dict[str, Any]:
        return {"content": self.digest, "tokenizer": self._tokenizer.identity()}

    def embedding(self, text: str) -> np.ndarray:
        """The last hidden state, `[tokens, dim]`."""
        import torch

        tokens = self._tokenizer.encode([text])
        # Stable Diffusion was trained on CLIP's output with the padding unmasked.
        names = (
            ["input_ids"] if self.model.config.model_type in _CLIP_TYPES else ["input_ids", "attention_mask"]
        )
        inputs = {name: torch.from_numpy(tokens[name]) for name in names if name in tokens}
        with repeatable(Draws("encode")), torch.autocast("cpu", enabled=False):
            return self.model(**inputs).last_hidden_state[0].numpy()
