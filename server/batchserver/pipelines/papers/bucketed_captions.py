"""Uncropped images in size buckets with templated prompts, for hypernetworks and textual inversion."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from batchproto.values import AttrDict, Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.files import cache_home
from batchserver.core.packing import Packing
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.core.released_defaults import released_defaults
from batchserver.core.text import unix_newlines
from batchserver.imaging import Picture, stack_images
from batchserver.pipelines.base import StandIns, selects_by
from batchserver.pipelines.captions import CaptionPipeline, Probability, read_caption
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.models.encoders import TextEncoder, Vae
from batchserver.pipelines.models.encoding_cache import EncodingCache
from batchserver.pipelines.papers.prompts import Prompts
from batchserver.simd.noise import standard_normal

SIDE_MULTIPLE = 64
_JPEG_START = b"\xff\xd8"
_TIFF_STARTS = (b"II", b"MM")


class BucketedCaptions(CaptionPipeline, ImagePipeline):
    width: PositiveInt
    height: PositiveInt
    template_file: str = Field(min_length=1)
    placeholder_token: str = "*"
    shuffle_tags: bool = False
    tag_drop_out: Probability = 0
    trim_captions: bool = True
    include_cond: bool = False
    latent_sampling_method: Literal["once", "deterministic", "random"] = "once"
    latent_sampling_std: float = -1
    vae: Vae | None = None
    text_encoder: TextEncoder | None = None
    encoding_cache_dir: str | None = None

    can_mix_shapes: ClassVar[bool] = False
    compared_by: ClassVar[StandIns] = {
        "template_file": lambda self: self._prompts.templates_digest(),
        "vae": lambda self: self.vae and self.vae.identity(),
        "text_encoder": lambda self: self._prompt_encoder and self._prompt_encoder.identity(),
        "encoding_cache_dir": lambda self: None,
    }

    @field_validator("vae", "text_encoder", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        """As an unset `${VARIABLE:-}` gives it."""
        return value or None

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.template_file, self.placeholder_token, self.shuffle_tags, self.tag_drop_out)

    @cached_property
    def _encodings(self) -> EncodingCache:
        folder = self.encoding_cache_dir or cache_home() / "encodings"
        return EncodingCache(Path(os.path.expanduser(folder)))

    @property
    def _prompt_encoder(self) -> TextEncoder | None:
        """The text encoder, if it is used."""
        return self.text_encoder if self.include_cond and self._prompts.are_fixed else None

    @property
    def _encoders(self) -> list[Vae | TextEncoder]:
        return [encoder for encoder in (self.vae, self._prompt_encoder) if encoder]

    def open(self) -> None:
        super().open()
        self._prompts.open()
        for encoder in self._encoders:
            encoder.open()

    def corrections(self) -> list[str]:
        return [correction for encoder in self._encoders for correction in encoder.corrections()]

    def needs(self) -> Needs:
        fields = (IMAGE_FIELDS, "txt") if self._prompts.use_captions else (IMAGE_FIELDS,)
        return Needs(fields=fields, image_size=True)

    @selects_by(lambda self: {"fit": [self.width, self.height], "exif_transpose": self.exif_transpose})
    def bucket(self, metadata: dict[str, Any]) -> tuple[int, int]:
        return self._fitted(*self.stored_size(metadata))

    def bucket_tokens(self, bucket: tuple[int, ...], packing: Packing) -> int:
        width, height = bucket
        return packing.tokens_of(height, width)

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        scale = min(self.width / width, self.height / height)
        return _round_up(int(width * scale)), _round_up(int(height * scale))

    def prepare(self, record: Record) -> dict[str, Any]:
        prepared = {
            "caption": unix_newlines(read_caption(record)) if self._prompts.use_captions else "",
            "filename": record.metadata.get("filename", record.name),
        }
        stored = self.picture(record)
        picture = stored.resized(*self._fitted(stored.width, stored.height), "lanczos")
        if self.vae is None:
            return {**prepared, "image": picture}
        return {**prepared, "moments": self._moments(self.vae, record.first(*IMAGE_FIELDS), picture)}

    def _moments(self, vae: Vae, file: bytes, picture: Picture) -> np.ndarray:
        """The key holds all that decides the pixels, so that a stored result spares decoding too."""
        recipe: list[Any] = [vae.digest, self.revision, self.fidelity, self.exif_transpose]
        recipe += [picture.width, picture.height]
        # What follows is added only where it applies, so that older entries which are right stay in use.
        for name in ("background", "color_profile"):
            if getattr(self, name) != released_defaults(ImagePipeline)[name]:
                recipe.append(self.model_dump(mode="json", include={name}))
        # The first release misread some TIFFs, and missed an orientation that is stored after the pixels.
        if file.startswith(_TIFF_STARTS) or (self.exif_transpose and not file.startswith(_JPEG_START)):
            recipe.append("second decoder")
        key = json.dumps(recipe).encode() + file
        return self._encodings.get(key, lambda: vae.moments(picture.pixels()))

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        caption = self._captions.choose(prepared["caption"], visit)
        if self.trim_captions:
            caption = caption.strip()
        sample = self._captions.entries(self._prompts.draw(caption, visit), visit)
        sample["filename"] = prepared["filename"]
        if self.vae is None:
            sample["image"] = prepared["image"].pixels()
        else:
            sample["latent"] = self.vae.normalised(self._latent(prepared["moments"], visit))
        return sample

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
        encoder = self._prompt_encoder
        if encoder is None:
            return None
        key = json.dumps([encoder.identity(), self.revision, prompt, *encoder.corrections()]).encode()
        return self._encodings.get(key, lambda: encoder.embedding(prompt))

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> AttrDict:
        batch = AttrDict(filename=[sample["filename"] for sample in samples])
        if self.vae is None:
            images = stack_images([sample["image"] for sample in samples], channels_first=True)
            batch.pixel_values = Pixels(images, (0.5,), (0.5,))
        else:
            batch.latent_sample = default_collate([sample["latent"] for sample in samples], "latent")
        # The key is claimed first, so that a tokenizer of that name is refused.
        batch.cond = None
        self._captions.add_to(batch, "cond_text", samples)
        batch.cond = [self._embedding(prompt) for prompt in batch.cond_text]
        return batch


def _round_up(side: int) -> int:
    return max(1, -(-side // SIDE_MULTIPLE)) * SIDE_MULTIPLE
