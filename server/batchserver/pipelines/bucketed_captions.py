"""Uncropped images in size buckets with templated prompts, for hypernetworks and textual inversion."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from batchproto.values import AttrDict, Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import ConfigError
from batchserver.core.files import cache_home
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.core.text import text_lines, unix_newlines
from batchserver.imaging import stack_images
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.fields import read_text
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.models.captions import Captioned
from batchserver.pipelines.models.encoders import TextEncoder, Vae
from batchserver.pipelines.models.encoding_cache import EncodingCache
from batchserver.pipelines.selective import Selective
from batchserver.simd.noise import standard_normal
from batchserver.storage.named_files import read_named_file

SIDE_MULTIPLE = 64


class BucketedCaptions(Captioned, Selective, ImagePipeline):
    width: PositiveInt
    height: PositiveInt
    template_file: str = Field(min_length=1)
    placeholder_token: str = "*"
    shuffle_tags: bool = False
    tag_drop_out: float = Field(default=0, ge=0, le=1)
    include_cond: bool = False
    latent_sampling_method: Literal["once", "deterministic", "random"] = "once"
    latent_sampling_std: float = -1
    vae: Vae | None = None
    text_encoder: TextEncoder | None = None
    encoding_cache_dir: str | None = None

    @field_validator("vae", "text_encoder", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        """As an unset `${VARIABLE:-}` gives it."""
        return value or None

    @cached_property
    def _templates(self) -> list[str]:
        lines = text_lines(read_named_file(self.template_file, "template_file", None), self.template_file)
        templates = [line.strip() for line in lines if line.strip()]
        if not templates:
            raise ConfigError(f"{self.template_file} is empty; add a line such as `a photo of [name]`")
        return templates

    @cached_property
    def _encodings(self) -> EncodingCache:
        return EncodingCache(Path(os.path.expanduser(self.encoding_cache_dir or cache_home() / "encodings")))

    @property
    def _fixed_prompts(self) -> bool:
        return not (self.shuffle_tags or self.tag_drop_out)

    @property
    def _prompt_encoder(self) -> TextEncoder | None:
        return self.text_encoder if self.include_cond and self._fixed_prompts else None

    def open(self) -> None:
        super().open()
        _ = self._templates, [encoder.model for encoder in (self.vae, self._prompt_encoder) if encoder]

    def advice(self, batch_size: int) -> str | None:
        if self.include_cond and self._prompt_encoder is None:
            return (
                "cond will hold None: include_cond needs a text_encoder, and no shuffle_tags or tag_drop_out"
            )
        return None

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        for key in ("encoding_cache_dir", "vae", "text_encoder"):
            identity.pop(key, None)
        identity["template_file"] = hashlib.sha256("\n".join(self._templates).encode()).hexdigest()[:32]
        for key, encoder in (("vae", self.vae), ("text_encoder", self._prompt_encoder)):
            if encoder:
                identity[key] = encoder.identity()
        return identity

    def needs(self) -> Needs:
        return Needs(fields=(IMAGE_FIELDS, "txt"), image_size=True)

    def selection_keys(self) -> dict[str, Any]:
        return {"fit": [self.width, self.height], "exif_transpose": self.exif_transpose}

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, int]:
        return self._fitted(*self.stored_size(metadata))

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        scale = min(self.width / width, self.height / height)
        return _round_up(int(width * scale)), _round_up(int(height * scale))

    def prepare(self, record: Record) -> dict[str, Any]:
        prepared = {
            "caption": unix_newlines(read_text(record, "txt")),
            "filename": record.metadata.get("filename", record.name),
        }
        stored = self.picture(record)
        picture = stored.resized(*self._fitted(stored.width, stored.height), "lanczos")
        if (vae := self.vae) is None:
            return {**prepared, "image": picture}
        recipe = [
            vae.digest,
            self.revision,
            self.fidelity,
            self.exif_transpose,
            picture.width,
            picture.height,
        ]
        key = json.dumps(recipe).encode() + record.first(*IMAGE_FIELDS)
        return {**prepared, "moments": self._encodings.get(key, lambda: vae.moments(picture.pixels()))}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        prompt = self._prompt(prepared["caption"], visit)
        sample = {**self.caption_entries(prompt, visit), "filename": prepared["filename"]}
        if self.vae is None:
            return {**sample, "image": prepared["image"].pixels()}
        scale = np.float32(self.vae.model.config.scaling_factor)
        return {**sample, "latent": scale * self._latent(prepared["moments"], visit)}

    def _prompt(self, caption: str, visit: Visit) -> str:
        draws = visit.record_draws("prompt") if self._fixed_prompts else visit.draws("prompt")
        template = self._templates[draws.below(len(self._templates))]
        tags = [tag for tag in caption.split(",") if not draws.chance(self.tag_drop_out)]
        if self.shuffle_tags:
            tags = draws.shuffled(tags)
        return template.replace("[name]", self.placeholder_token).replace("[filewords]", ",".join(tags))

    def _latent(self, moments: np.ndarray, visit: Visit) -> np.ndarray:
        mean, log_variance = np.split(moments, 2)
        if self.latent_sampling_method == "deterministic":
            return mean
        std = np.exp(log_variance.clip(-30, 20) / 2)
        if self.latent_sampling_method == "once":
            return mean + std * standard_normal(visit.record_draws("latent"), mean.shape)
        std = np.maximum(std, np.float32(self.latent_sampling_std))
        return mean + std * standard_normal(visit.draws("latent"), mean.shape)

    def _embedding(self, prompt: str) -> np.ndarray | None:
        if (encoder := self._prompt_encoder) is None:
            return None
        key = json.dumps([encoder.identity(), self.revision, prompt]).encode()
        return self._encodings.get(key, lambda: encoder.embedding(prompt))

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> AttrDict:
        batch = AttrDict(filename=[sample["filename"] for sample in samples])
        if self.vae is None:
            images = stack_images([sample["image"] for sample in samples], channels_first=True)
            batch.pixel_values = Pixels(images, (0.5,), (0.5,))
        else:
            batch.latent_sample = default_collate([sample["latent"] for sample in samples], "latent")
        batch.cond = []
        self.add_captions(batch, "cond_text", samples)
        batch.cond += map(self._embedding, batch.cond_text)
        return batch


def _round_up(side: int) -> int:
    return max(1, -(-side // SIDE_MULTIPLE)) * SIDE_MULTIPLE
