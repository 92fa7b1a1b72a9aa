"""`tokenizer_images`: images for training an image tokenizer, such as TiTok.

Each image also gets a budget of tokens, which the batch holds as an attention mask. The budget is either
drawn uniformly or computed from the image's amount of detail.
"""

from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from batchproto.values import Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import BadRecord
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.imaging import Picture, stack_images
from batchserver.pipelines.base import selects_by
from batchserver.pipelines.captions import CaptionPipeline, read_caption
from batchserver.pipelines.fields import read_label, read_text
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.papers.titok.token_budget import laplacian_variance, piecewise_length, tanh_length


class TokenizerImages(CaptionPipeline, ImagePipeline):
    resize_shorter_edge: PositiveInt = 256
    """The shorter side after a bicubic resize. Evaluation uses `crop_size`."""
    crop_size: PositiveInt = 256
    """The side of the square crop."""
    random_crop: bool = True
    """Crop at random. Otherwise, and in evaluation, crop the centre."""
    flip: bool = True
    """Flip half of the images horizontally, except in evaluation."""
    normalize_mean: tuple[float, float, float] = (0, 0, 0)
    """Subtracted from values in [0, 1]."""
    normalize_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)
    """Divides the result."""
    labels: Literal["class", "text", "none"] = "class"
    """`class` adds `class_id` and any `filename`, `text` adds `text`, and `none` adds nothing."""
    res_ratio_filtering: bool = False
    """Keep samples whose `json` gives an original size with an aspect ratio of at most 2 and a longer side of
    at least 256.

    The size is read from `original_height` and `original_width`.
    """

    token_budget: Literal["uniform", "tanh", "piecewise"] = "uniform"
    """`uniform` draws a length at each visit. `tanh` and `piecewise` compute it from the variance of the
    image's Laplacian, which they add as `laplacian_var`.

    For the variance `v`, the centre `c` and the spread `d`, `tanh` gives `min + (1 + tanh(2 * (v - c) / d)) /
    2 * (max - min)`. `piecewise` is linear through `min` at 0, `mean` at `c` and `max` at `2c`, and is
    clamped. Both are rounded.
    """
    min_tokens: NonNegativeInt = 32
    """The smallest length."""
    mean_tokens: NonNegativeInt = 128
    """The length of `piecewise` at `laplacian_center`."""
    max_tokens: PositiveInt = 128
    """The largest length."""
    mask_size: PositiveInt | None = None
    """The mask's width, by default `max_tokens`."""
    laplacian_center: float = Field(default=2734, gt=0)
    """The variance at the middle of either curve."""
    laplacian_spread: float = 3239
    """The width of the `tanh` curve. If it is not positive, both curves give `mean_tokens`."""

    keys_after_prepare: ClassVar[tuple[str, ...]] = (
        "flip",
        "normalize_mean",
        "normalize_std",
        "caption_dropout",
        "min_tokens",
        "mean_tokens",
        "max_tokens",
        "mask_size",
    )

    @model_validator(mode="after")
    def _check(self) -> "TokenizerImages":
        if self._crops_at_random and self.crop_size > self.resize_shorter_edge:
            raise ValueError(
                f"a random crop of {self.crop_size} does not fit in an image resized to "
                f"{self.resize_shorter_edge}; raise resize_shorter_edge or lower crop_size"
            )
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.labels != "text":
            self._captions.require_unused("labels is not 'text'")
        return self

    @property
    def _crops_at_random(self) -> bool:
        return self.random_crop and not self.evaluation

    def needs(self) -> Needs:
        label_fields = {"class": ("cls",), "text": ("txt",), "none": ()}[self.labels]
        return Needs(
            fields=(IMAGE_FIELDS, *label_fields),
            optional=("filename",) if self.labels == "class" else (),
            json=self.res_ratio_filtering,
        )

    @selects_by(lambda self: {"res_ratio_filtering": True} if self.res_ratio_filtering else {})
    def accept(self, metadata: dict[str, Any]) -> bool:
        if not self.res_ratio_filtering:
            return True
        try:
            height = float(metadata["json"]["original_height"])
            width = float(metadata["json"]["original_width"])
        except (KeyError, TypeError, ValueError, OverflowError):
            raise BadRecord("`res_ratio_filtering` finds no original_height and original_width") from None
        return width <= 2 * height and height <= 2 * width and max(height, width) >= 256

    def prepare(self, record: Record) -> dict[str, Any]:
        prepared: dict[str, Any] = {"key": record.metadata["key"]}
        if self.labels == "class":
            prepared["label"] = read_label(record)
            if "filename" in record.fields:
                prepared["filename"] = read_text(record, "filename")
        elif self.labels == "text":
            prepared["caption"] = read_caption(record)
        picture = self.picture(record)
        if self.token_budget != "uniform":
            pixels = picture.pixels()
            prepared["laplacian_var"] = laplacian_variance(pixels)
            picture = Picture.of(pixels)
        side = self.crop_size if self.evaluation else self.resize_shorter_edge
        picture = picture.resized_shorter(side, "bicubic")
        if not self._crops_at_random:
            picture = picture.centre_cropped(self.crop_size, self.crop_size)
        return {**prepared, "image": picture}

    def plan(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        picture = prepared["image"]
        if self._crops_at_random:
            picture = picture.randomly_cropped(self.crop_size, self.crop_size, visit.draws("crop"))
        if self.flip and not self.evaluation and visit.draws("flip").chance(0.5):
            picture = picture.flipped()
        sample = {**prepared, "image": picture, "token_length": self._token_length(prepared, visit)}
        if self.labels == "text":
            sample |= self._captions.entries(prepared["caption"], visit)
        return sample

    def _token_length(self, prepared: dict[str, Any], visit: Visit) -> int:
        least = self.min_tokens
        most = self.max_tokens
        if self.token_budget == "uniform":
            return least + visit.draws("token_length").below(most - least + 1)
        if self.laplacian_spread <= 0:
            return self.mean_tokens
        variance = prepared["laplacian_var"]
        if self.token_budget == "tanh":
            return tanh_length(variance, self.laplacian_center, self.laplacian_spread, least, most)
        return piecewise_length(variance, self.laplacian_center, least, self.mean_tokens, most)

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> dict[str, Any]:
        images = stack_images([sample["image"] for sample in samples], channels_first=True)
        lengths = np.array([sample["token_length"] for sample in samples])
        mask = np.arange(self.mask_size or self.max_tokens) <= lengths[:, None]
        batch: dict[str, Any] = {
            "image": Pixels(images, self.normalize_mean, self.normalize_std),
            "attention_mask": mask.astype(np.float32),
            "__key__": [sample["key"] for sample in samples],
        }
        if self.token_budget != "uniform":
            batch["laplacian_var"] = np.array([sample["laplacian_var"] for sample in samples], np.float64)
        if self.labels == "class":
            batch["class_id"] = np.array([sample["label"] for sample in samples], np.int64)
            if any("filename" in sample for sample in samples):
                batch["filename"] = [sample.get("filename", "") for sample in samples]
        elif self.labels == "text":
            self._captions.add_to(batch, "text", samples)
        return batch
