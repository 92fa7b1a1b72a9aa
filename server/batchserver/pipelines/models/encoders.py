"""`Vae` and `TextEncoder`: a diffusers autoencoder, and a transformers text encoder.

Each has *traits*, the few facts about the model that `sample` and `collate` need. A prepared copy stores
them, so that its readers need neither the model's files nor torch.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from batchproto.dtypes import narrow, widen
from batchproto.values import Pixels
from batchserver.core.draws import Draws
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.pipelines.models.folders import import_models_extra, weight_patterns
from batchserver.pipelines.models.latent_scale import LatentScale, latent_scale
from batchserver.pipelines.models.running import Encoder
from batchserver.pipelines.models.tokenizers import Tokenizer
from batchserver.simd.noise import standard_normal

_CLIP_TYPES = ("clip", "clip_text_model")
# The families of diffusers pipelines that pass T5 no attention mask. PixArt, IF and most others pass one.
_UNMASKED_T5_FAMILIES = ("Flux", "StableDiffusion3", "CogView3", "CogVideoX")
# The families that replace the embeddings of the padding with zeros.
_ZERO_PADDED_FAMILIES = ("Wan", "SkyReelsV2", "Lucy", "ChronoEdit", "Helios", "AnyFlow")


class Vae(Encoder):
    """An input is normalized `Pixels` or float32, as a batch of one: `[1, C, H, W]` or `[1, C, T, H, W]`.

    Its *moments* are the unscaled latent's mean and log variance, stacked on a new first axis. If the model
    gives no distribution, that axis holds only the latent.
    """

    role = "VAE"
    content_files = weight_patterns("diffusion_pytorch_model")

    @cached_property
    def _model(self) -> Any:
        import torch

        name = self._config.get("_class_name")
        kind: Any = getattr(import_models_extra("diffusers"), str(name), None)
        if not hasattr(kind, "encode"):
            raise ConfigError(
                f"VAE {self.path} holds a {name}, not an AutoencoderKL or another of diffusers' "
                "autoencoders; correct its subfolder"
            )
        # Like diffusers' pipelines, keep a model in float32 if it says that it may overflow in float16.
        must_upcast = self._config.get("force_upcast", name == "AutoencoderKL")
        dtype = "float32" if self.dtype == "float16" and must_upcast else self.dtype
        safetensors = any(file.suffix == ".safetensors" for file in self.files)
        model = self._load(kind, dtype, use_safetensors=safetensors)
        if not hasattr(model, "batchserver_scale"):
            # The scale is kept with the shared model, because the next line rounds the buffers that hold it.
            model.batchserver_scale = latent_scale(model, self.path)
            torch.nn.Module.to(model, getattr(torch, dtype))
        if name == "AutoencoderKLAllegro":  # It cannot encode otherwise.
            model.enable_tiling()
        return model

    @cached_property
    def _scale(self) -> LatentScale:
        return LatentScale(*self._restored["scale"]) if self._restored else self._model.batchserver_scale

    def open(self) -> None:
        _ = self._scale

    def traits(self) -> dict[str, Any]:
        return {**super().traits(), "scale": list(self._scale)}

    def corrections(self) -> list[str]:
        """See `corrections_of`. The first release applied only the scaling factor."""
        shift, _, spread = self._scale
        return ["normalised latents"] if shift.any() or (spread != 1).any() else []

    def _forward(self, inputs: Sequence[Pixels | np.ndarray]) -> Any:
        import torch

        model = self._model
        floats = np.concatenate([each.widen() if isinstance(each, Pixels) else each for each in inputs])
        pixels = torch.from_numpy(floats).to(model.device, model.dtype)
        if type(model).__name__ == "AutoencoderRAE":  # It alone takes pixels in [0, 1].
            pixels = pixels / 2 + 0.5
        layers = getattr(model, "encoder", model).modules()
        takes_clips = any(isinstance(layer, torch.nn.Conv3d) for layer in layers)
        if pixels.ndim == 4:
            return self._moments_of(pixels.unsqueeze(2) if takes_clips else pixels)
        if takes_clips:
            return self._moments_of(pixels)
        return torch.stack([self._moments_of(frames) for frames in pixels.unbind(2)], dim=3)

    def _moments_of(self, pixels: Any) -> Any:
        import torch

        if type(self._model).__name__ == "AutoencoderKLAllegro":
            self._require_whole_tiles(tuple(pixels.shape[2:]))
        result = self._model.encode(pixels)[0]
        if hasattr(result, "logvar"):
            return torch.stack([result.mean, result.logvar], dim=1)
        return (result if isinstance(result, torch.Tensor) else result.mode()).unsqueeze(1)

    def _require_whole_tiles(self, shape: tuple[int, ...]) -> None:
        """Allegro's VAE silently skips any part of a clip that its tiles do not cover."""
        tile, stride = self._model.kernel, self._model.stride
        if any(
            size < least or (size - least) % step
            for size, least, step in zip(shape, tile, stride, strict=True)
        ):
            raise ConfigError(
                f"VAE {self.path} cannot encode clips of {list(shape)}; make their frames, height and width "
                f"{list(tile)} plus any multiples of {list(stride)}"
            )

    @staticmethod
    def input_of(image: np.ndarray) -> Pixels:
        """Convert uint8 `[H, W, 3]` to an input in [-1, 1]."""
        return Pixels(image.transpose(2, 0, 1)[None], (0.5,), (0.5,))

    def moments(self, image: np.ndarray) -> np.ndarray:
        """Encode an image for an `EncodingCache`, which stores a usual VAE's moments as `[2 * C, H, W]`."""
        moments = self.encode(self.input_of(image))
        return np.concatenate(moments) if len(moments) == 2 and moments.ndim == 4 else moments

    def latent(self, moments: np.ndarray, draws: Draws | None, least_std: float = 0) -> np.ndarray:
        """Draw a latent, or take the mean if there are no `draws`, and scale it. The result is float32."""
        latent, *log_variance = np.split(widen(moments), 2) if _are_joined(moments) else widen(moments)
        if draws and log_variance:
            std = np.maximum(np.exp(log_variance[0].clip(-30, 20) / 2), np.float32(least_std))
            latent = latent + std * standard_normal(draws, latent.shape)
        return self._scale.apply(latent)

    def rounded(self, latent: np.ndarray) -> np.ndarray:
        """Convert a float32 latent to `dtype`, as the batch holds it."""
        if self.dtype == "float32":
            return latent
        return self.as_served(narrow(np.ascontiguousarray(latent, np.float32), self.dtype))


def _are_joined(moments: np.ndarray) -> bool:
    """Return whether moments have the form that `Vae.moments` gives them."""
    return moments.ndim == 3 and len(moments) > 1


class Embedded(NamedTuple):
    embedding: np.ndarray
    mask: np.ndarray | None
    """The tokenizer's attention mask. It may be None if nothing needs it."""


class TextEncoder(Encoder):
    """An input is `[2, tokens]`: the token ids, and the attention mask."""

    role = "text encoder"
    content_files = weight_patterns("model")

    output: Literal["last", "penultimate", "pooled"] = "last"
    """`last` is the last hidden state, and `penultimate` is `hidden_states[-2]`, which SDXL and SD3 take from
    CLIP. Both are `[B, tokens, dim]`. `pooled` is `[B, dim]`.

    `pooled` is `text_embeds` for a model that was saved as `CLIPTextModelWithProjection`, and otherwise
    `pooler_output`.
    """
    tokenizer: Tokenizer | None = None
    """By default it is read from the same folder, or from `tokenizer_2` for `text_encoder_2` and so on."""
    attention_mask: bool | None = None
    """Whether padding is masked. The default follows the checkpoint's pipeline in diffusers.

    CLIP is masked only if its config has `use_attention_mask`. T5 is masked unless the checkpoint's
    `model_index.json` names one of `_UNMASKED_T5_FAMILIES`. Without that file, T5 is masked if it is a whole
    model or the entry has a `mask`, and otherwise this key is required. Other models are always masked.
    """
    _serves_mask: bool = False

    def serve_mask(self) -> None:
        """Note that the trainer asks for the attention mask, which suggests that its model uses one."""
        self._serves_mask = True

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        subfolder = self.subfolder.replace("text_encoder", "tokenizer")
        return self.tokenizer or Tokenizer(path=self.path, subfolder=subfolder)

    @property
    def _is_clip(self) -> bool:
        return self._config.get("model_type") in _CLIP_TYPES

    def _was_saved_as(self, class_name: str) -> bool:
        return class_name in (self._config.get("architectures") or ())

    @cached_property
    def _model(self) -> Any:
        transformers = import_models_extra("transformers")
        options: dict[str, Any] = {}
        if self.dtype != "float32":
            import torch

            version = tuple(map(int, transformers.__version__.split(".")[:2]))
            options["dtype" if version >= (4, 56) else "torch_dtype"] = getattr(torch, self.dtype)
        if self._was_saved_as("CLIPTextModelWithProjection"):
            return self._load(transformers.CLIPTextModelWithProjection, self.dtype, **options)
        if self._is_clip:
            return self._load(transformers.CLIPTextModel, self.dtype, **options)
        with self.loading():
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        encoder_only = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = transformers.AutoModelForTextEncoding if encoder_only else transformers.AutoModel
        unused = None if self.output == "pooled" else "pooler"
        return self._load(kind, self.dtype, unused, trust_remote_code=False, **options)

    @cached_property
    def masks_padding(self) -> bool:
        if self._restored:
            return self._restored["masks_padding"]
        if self.attention_mask is not None:
            return self.attention_mask
        if self._is_clip:
            return bool(self._config.get("use_attention_mask"))
        if self._config.get("model_type") != "t5":
            return True
        if self.pipeline_class is not None:
            return not self.pipeline_class.startswith(_UNMASKED_T5_FAMILIES)
        if not self._pads:
            return False
        # A whole T5 is used as transformers documents it. An encoder alone was taken out of some checkpoint.
        if self._serves_mask or self._was_saved_as("T5ForConditionalGeneration"):
            return True
        raise ConfigError(
            f"the T5 text encoder {self.path} has no model_index.json beside its folder, so it is "
            "unknown whether padding must be masked. In `text_encoder`, write "
            "`attention_mask: false` for Flux, SD3 and CogVideoX, or `attention_mask: true` for "
            "PixArt and most other models"
        )

    @cached_property
    def pads_with_zeros(self) -> bool:
        """Whether the checkpoint's pipeline in diffusers gives the padding embeddings of zeros."""
        if self._restored:
            return self._restored["pads_with_zeros"]
        return self.output != "pooled" and (self.pipeline_class or "").startswith(_ZERO_PADDED_FAMILIES)

    @property
    def _pads(self) -> bool:
        """Whether any padding is added. Each text is tokenized alone, so `padding: longest` adds none."""
        return self._tokenizer.padding == "max_length"

    def open(self) -> None:
        self._tokenizer.open()
        if not self._restored:
            _ = self.masks_padding, self._model
            if self.output == "pooled" and not (self._is_clip or self._has_pooler):
                raise ConfigError(
                    f"the text encoder {self.path} has no pooled output; write `output: last`, or name "
                    "another model, such as CLIP"
                )

    @property
    def _has_pooler(self) -> bool:
        return any(name.endswith(("pooler", "head")) for name, _ in self._model.named_modules())

    def _identity(self) -> dict[str, Any]:
        keys = self.model_dump(mode="json", exclude_defaults=True, include={"dtype", "output"})
        return {**keys, "content": self.digest, "tokenizer": self._tokenizer.identity()}

    def corrections(self) -> list[str]:
        """See `corrections_of`. The first release masked the padding for every model but CLIP."""
        if self._restored:
            return self._restored["corrections"]
        masked_at_first = not self._is_clip
        if not self._pads or self.masks_padding == masked_at_first:
            return []
        return ["masked padding" if self.masks_padding else "unmasked padding"]

    def traits(self) -> dict[str, Any]:
        return {
            **super().traits(),
            "tokenizer": self._tokenizer.traits(),
            "masks_padding": self.masks_padding,
            "pads_with_zeros": self.pads_with_zeros,
            "corrections": self.corrections(),
            "common": [[text, *self.embedded(text)] for text in self._common],
        }

    def matches(self, traits: dict[str, Any]) -> bool:
        if not super().matches(traits):
            return False
        if self.attention_mask == traits["keys"].get("attention_mask"):
            return True
        return self.masks_padding == traits["masks_padding"]

    def restore(self, traits: dict[str, Any]) -> None:
        super().restore(traits)
        self._tokenizer.restore(traits["tokenizer"])
        self._common.update({text: Embedded(*arrays) for text, *arrays in traits["common"]})

    @cached_property
    def _common(self) -> dict[str, Embedded | None]:
        return {}

    def add_common(self, texts: Iterable[str]) -> None:
        """Name texts that many records have. Each is encoded once, and a prepared copy stores it once."""
        for text in texts:
            self._common.setdefault(text, None)

    def is_common(self, text: str) -> bool:
        return text in self._common

    def input_of(self, text: str) -> np.ndarray:
        tokens = self._tokenizer.encode([text])
        ids = tokens["input_ids"]
        return np.concatenate([ids, tokens.get("attention_mask", np.ones_like(ids))])

    def embedded(self, text: str) -> Embedded:
        if known := self._common.get(text):
            return known
        if self._restored:
            raise BatchServerError(
                f"the prepared copy has no embedding of {text!r:.40}; run `batchserver prepare` again"
            )
        tokens = self.input_of(text)
        embedded = Embedded(self.encode(tokens), tokens[1])
        if text in self._common:
            self._common[text] = embedded
        return embedded

    def embedding(self, text: str) -> np.ndarray:
        return self.embedded(text).embedding

    def _forward(self, inputs: Sequence[np.ndarray]) -> Any:
        import torch

        ids, mask = torch.from_numpy(np.stack(inputs, axis=1)).to(self._model.device)
        options = {"attention_mask": mask} if self.masks_padding else {}
        outputs = self._model(input_ids=ids, output_hidden_states=self.output == "penultimate", **options)
        if self.output == "pooled":
            return outputs.text_embeds if "text_embeds" in outputs else outputs.pooler_output
        return outputs.last_hidden_state if self.output == "last" else outputs.hidden_states[-2]
