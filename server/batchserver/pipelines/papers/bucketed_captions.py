"""`bucketed_captions`: uncropped images with templated prompts, for hypernetworks and textual inversion.

Each image is scaled to fit `width` by `height`, and each side is rounded up to a multiple of 64. Images of
the same resulting size form a bucket. With a `vae`, the batch holds latents instead of pixels. With
`include_cond` and a `text_encoder`, it also holds the prompts' embeddings. Both kinds of encoding are slow on
a CPU, so they are kept on disk in an `EncodingCache`. A prepared copy holds them itself: the moments, and the
embedding of every prompt that the record may be given.
"""

import hashlib
import json
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from batchproto.values import AttrDict, Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import ConfigError
from batchserver.core.files import cache_home
from batchserver.core.packing import Packing
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.core.released_defaults import released_defaults
from batchserver.core.text import text_lines, unix_newlines
from batchserver.imaging import Picture, stack_images
from batchserver.pipelines.base import StandIns, selects_by
from batchserver.pipelines.captions import CaptionPipeline, Probability, caption_choices, read_caption
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.models.encoders import TextEncoder, Vae
from batchserver.pipelines.models.encoding_cache import EncodingCache
from batchserver.pipelines.models.running import computed
from batchserver.storage.named_files import read_named_file

SIDE_MULTIPLE = 64
_JPEG_START = b"\xff\xd8"
_TIFF_STARTS = (b"II", b"MM")


class BucketedCaptions(CaptionPipeline, ImagePipeline):
    width: PositiveInt
    """The width that each image is scaled to fit."""
    height: PositiveInt
    """The height that each image is scaled to fit."""
    template_file: str = Field(min_length=1)
    """A file with one prompt on each line, in which `[filewords]` stands for the caption.

    Each image keeps one prompt, unless `shuffle_tags` or `tag_drop_out` is set. A prompt is then drawn at
    each visit.
    """
    placeholder_token: str = "*"
    """The text that replaces `[name]` in a prompt."""
    shuffle_tags: bool = False
    """Shuffle the caption's comma-separated tags at each visit."""
    tag_drop_out: Probability = 0
    """The probability of dropping each tag."""
    trim_captions: bool = True
    """Remove white space from both ends of the caption."""
    require_captions: bool = False
    """Leave out records without a caption, even if no prompt has `[filewords]`."""
    include_cond: bool = False
    """Embed the prompts with `text_encoder`, unless tags are shuffled or dropped."""
    latent_sampling_method: Literal["once", "deterministic", "random"] = "once"
    """`once` keeps one latent for each image, `random` draws one at each visit, and `deterministic` takes the
    mean.
    """
    latent_sampling_std: float = -1
    """If positive, the smallest standard deviation for `random`."""
    vae: Vae | None = None
    """A diffusers autoencoder. The batch then holds latents."""
    text_encoder: TextEncoder | None = None
    """The model for `include_cond`."""
    encoding_cache_dir: str | None = None
    """Where the models' outputs are kept, by default `~/.cache/batchserver/encodings`. The folder has no size
    limit, and may be deleted at any time.
    """

    can_mix_shapes: ClassVar[bool] = False
    compared_by: ClassVar[StandIns] = {
        "template_file": lambda self: hashlib.sha256("\n".join(self._templates).encode()).hexdigest()[:32],
        # Release 0.2.0 always read the captions, so only a config that does not gets a new signature.
        "require_captions": lambda self: None if self._reads_captions else False,
        "vae": lambda self: self.vae and self.vae.identity(),
        "text_encoder": lambda self: self._prompt_encoder and self._prompt_encoder.identity(),
        "encoding_cache_dir": lambda self: None,
    }

    @field_validator("vae", "text_encoder", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        """Treat an empty string as no model, because that is what an unset `${VARIABLE:-}` expands to."""
        return value or None

    @cached_property
    def _templates(self) -> list[str]:
        data = read_named_file(self.template_file, "template_file", None)
        templates = [line.strip() for line in text_lines(data, self.template_file) if line.strip()]
        if not templates:
            raise ConfigError(f"{self.template_file} is empty; add a line such as `a photo of [name]`")
        return templates

    @cached_property
    def _reads_captions(self) -> bool:
        return self.require_captions or any("[filewords]" in template for template in self._templates)

    @property
    def _has_fixed_prompts(self) -> bool:
        """Whether a record has the same prompt at every visit."""
        return not (self.shuffle_tags or self.tag_drop_out)

    @cached_property
    def _encodings(self) -> EncodingCache:
        folder = self.encoding_cache_dir or cache_home() / "encodings"
        return EncodingCache(Path(os.path.expanduser(folder)))

    @property
    def _prompt_encoder(self) -> TextEncoder | None:
        """The text encoder, if it is used. Prompts that change at each visit are left to the trainer."""
        return self.text_encoder if self.include_cond and self._has_fixed_prompts else None

    @property
    def _encoders(self) -> list[Vae | TextEncoder]:
        return [encoder for encoder in (self.vae, self._prompt_encoder) if encoder]

    @property
    def unused_models(self) -> list[str]:
        """See `Models`."""
        return [] if self._prompt_encoder else ["text_encoder"]

    @property
    def why_not_storable(self) -> str | None:
        """See `Models.require_storable`."""
        if self.map and self._prompt_encoder:
            return "`map` may change the prompts before the text_encoder; remove one of the two"
        return None

    def open(self) -> None:
        super().open()
        templates = [template for template in self._templates if "[filewords]" not in template]
        if (encoder := self._prompt_encoder) and encoder.is_stored:
            encoder.add_common(["", *self._prompts(templates, "")])
        for model in self._encoders:
            model.open()

    def corrections(self) -> list[str]:
        return [correction for encoder in self._encoders for correction in encoder.corrections()]

    def needs(self) -> Needs:
        fields = (IMAGE_FIELDS, "txt") if self._reads_captions else (IMAGE_FIELDS,)
        return Needs(fields=fields, image_size=True)

    @selects_by(lambda self: {"fit": [self.width, self.height], "exif_transpose": self.exif_transpose})
    def bucket(self, metadata: dict[str, Any]) -> tuple[int, int]:
        return self._bucket_size(*self.stored_size(metadata))

    def bucket_tokens(self, bucket: tuple[int, ...], packing: Packing) -> int:
        width, height = bucket
        return packing.tokens_of(height, width)

    def _bucket_size(self, width: int, height: int) -> tuple[int, int]:
        scale = min(self.width / width, self.height / height)
        return _round_up(int(width * scale)), _round_up(int(height * scale))

    def prepare(self, record: Record) -> dict[str, Any]:
        prepared = {
            "caption": unix_newlines(read_caption(record)) if self._reads_captions else "",
            "filename": record.metadata.get("filename", record.name),
        }
        if (encoder := self._prompt_encoder) and encoder.is_stored:
            for prompt in self._prompts(self._templates, prepared["caption"]):
                if not encoder.is_common(prompt):
                    prepared[f"cond {prompt}"] = encoder.later(partial(encoder.input_of, prompt))
        stored = self.picture(record)
        picture = stored.resized(*self._bucket_size(stored.width, stored.height), "lanczos")
        if self.vae is None:
            return {**prepared, "image": picture}
        if self.vae.is_stored:
            return {**prepared, "moments": self.vae.later(lambda: Vae.input_of(picture.pixels()))}
        return {**prepared, "moments": self._moments(self.vae, record.first(*IMAGE_FIELDS), picture)}

    def _moments(self, vae: Vae, file: bytes, picture: Picture) -> np.ndarray:
        """Encode the picture, or load the stored result.

        The key consists of the file and of every setting that affects its pixels, so a stored result is
        found without decoding the image. Keys are stored on disk, and must not change.
        """
        settings: list[Any] = [vae.digest, self.revision, self.fidelity, self.exif_transpose]
        settings += [picture.width, picture.height]
        # Newer settings join the key only where they apply, so that older entries stay valid elsewhere.
        for name in ("background", "color_profile"):
            if getattr(self, name) != released_defaults(ImagePipeline)[name]:
                settings.append(self.model_dump(mode="json", include={name}))
        if vae.dtype != "float32":
            settings.append(vae.dtype)
        # The first release misread some TIFFs, and missed an orientation that is stored after the pixels.
        if file.startswith(_TIFF_STARTS) or (self.exif_transpose and not file.startswith(_JPEG_START)):
            settings.append("second decoder")
        key = json.dumps(settings).encode() + file
        return self._encodings.get(key, lambda: vae.moments(picture.pixels()))

    def plan(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        caption = self._captions.choose(prepared["caption"], visit)
        if self.trim_captions:
            caption = caption.strip()
        sample = self._captions.entries(self._draw_prompt(caption, visit), visit)
        sample["filename"] = prepared["filename"]
        if self.vae is None:
            sample["image"] = prepared["image"]
        else:
            sample["latent"] = self._latent(self.vae, computed(prepared["moments"]), visit)
        if (embedding := prepared.get(f"cond {sample['caption']}")) is not None:
            sample["stored_cond"] = computed(embedding)
        return sample

    def _draw_prompt(self, caption: str, visit: Visit) -> str:
        """Fill in a random template. The caption is treated as a list of tags, separated by commas."""
        draws = visit.record_draws("prompt") if self._has_fixed_prompts else visit.draws("prompt")
        template = self._templates[draws.below(len(self._templates))]
        tags = [tag for tag in caption.split(",") if not draws.chance(self.tag_drop_out)]
        if self.shuffle_tags:
            tags = draws.shuffled(tags)
        return self._filled(template, ",".join(tags))

    def _filled(self, template: str, caption: str) -> str:
        return template.replace("[name]", self.placeholder_token).replace("[filewords]", caption)

    def _prompts(self, templates: list[str], stored: str) -> list[str]:
        """Return every prompt that `plan` may make from these templates and a stored caption."""
        choices = partial(caption_choices, from_lists=self.choose == "list")
        captions = [caption.strip() if self.trim_captions else caption for caption in choices(stored)]
        filled = (self._filled(template, caption) for template in templates for caption in captions)
        return [prompt for text in filled for prompt in choices(text)]

    def _latent(self, vae: Vae, moments: np.ndarray, visit: Visit) -> np.ndarray:
        if self.latent_sampling_method == "random":
            return vae.latent(moments, visit.draws("latent"), self.latent_sampling_std)
        is_drawn = self.latent_sampling_method == "once"
        return vae.latent(moments, visit.record_draws("latent") if is_drawn else None)

    def _embedding(self, prompt: str, sample: dict[str, Any]) -> np.ndarray | None:
        encoder = self._prompt_encoder
        if encoder is None:
            return None
        if encoder.is_stored:
            is_common = encoder.is_common(prompt)
            return encoder.as_served(encoder.embedding(prompt).copy() if is_common else sample["stored_cond"])
        key = json.dumps([encoder.identity(), self.revision, prompt, *encoder.corrections()]).encode()
        return encoder.as_served(self._encodings.get(key, lambda: encoder.embedding(prompt)))

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> AttrDict:
        batch = AttrDict(filename=[sample["filename"] for sample in samples])
        if self.vae is None:
            images = stack_images([sample["image"] for sample in samples], channels_first=True)
            batch.pixel_values = Pixels(images, (0.5,), (0.5,))
        else:
            latents = default_collate([sample["latent"] for sample in samples], "latent")
            batch.latent_sample = self.vae.rounded(latents)
        # Set `cond` before `add_to`, so that `add_to` refuses a tokenizer with that name.
        batch.cond = None
        self._captions.add_to(batch, "cond_text", samples)
        batch.cond = list(map(self._embedding, batch.cond_text, samples))
        return batch


def _round_up(side: int) -> int:
    return max(1, -(-side // SIDE_MULTIPLE)) * SIDE_MULTIPLE
