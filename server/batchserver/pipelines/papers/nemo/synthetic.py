"""`synthetic`: random batches in the shapes of NeMo's text-to-image data, to time a trainer without files."""

from typing import Any

from pydantic import Field, PositiveInt, model_validator

from batchserver.core.draws import BatchScope, Visit
from batchserver.core.records import Record
from batchserver.pipelines.captions import CaptionPipeline
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.papers.nemo.augmentations import Augmentations, HeightWidth
from batchserver.pipelines.papers.nemo.keys import StageKey, require_distinct_stage_keys
from batchserver.simd.compiler import load_kernels
from batchserver.simd.noise import standard_normal


class Synthetic(CaptionPipeline):
    cacheable = False

    synthetic_data_length: PositiveInt = 100_000
    """The number of items."""
    center_crop_h_w: HeightWidth | None = None
    """The image size, by default 512 x 512."""
    augmentations: Augmentations = Field(default_factory=Augmentations)
    """Only its `center_crop_h_w` is used, as the default for that key."""
    seq_len: PositiveInt | None = None
    """The length of a text embedding: 80 by default, or 77 for `clip_encoded`."""
    context_dim: PositiveInt = 768
    """The width of a text embedding."""
    first_stage_key: StageKey = "images"
    """The batch's key for the images. If it ends in `encoded` or `moments`, they are latents of `[B, 8, H/8,
    W/8]`.

    With `moments`, the shape is `[B, 1, 8, H/8, W/8]`, unless `cond_stage_key` ends in `clip_encoded`.
    """
    cond_stage_key: StageKey = "captions"
    """The batch's key for the captions. If it ends in `encoded`, they are embeddings."""

    @model_validator(mode="after")
    def _check(self) -> "Synthetic":
        require_distinct_stage_keys(self.first_stage_key, self.cond_stage_key)
        if self.first_stage_key.endswith(("encoded", "moments")) != self._is_precached:
            raise ValueError(
                "image and text are both precached or neither: end first_stage_key in 'encoded' or "
                "'moments' exactly when cond_stage_key ends in 'encoded'"
            )
        if self._is_precached:
            self._captions.require_unused("the text is precached")
        if 0 in self._image_shape:
            raise ValueError("latents are an eighth of center_crop_h_w, so raise it to 8, 8 or more")
        return self

    @property
    def _is_precached(self) -> bool:
        return self.cond_stage_key.endswith("encoded")

    @property
    def _is_clip_encoded(self) -> bool:
        return self.cond_stage_key.endswith("clip_encoded")

    @property
    def _image_shape(self) -> tuple[int, ...]:
        height, width = self.center_crop_h_w or self.augmentations.center_crop_h_w or (512, 512)
        if not self._is_precached:
            return height, width, 3
        if self.first_stage_key.endswith("moments") and not self._is_clip_encoded:
            return 1, 8, height // 8, width // 8
        return 8, height // 8, width // 8

    @property
    def _text_shape(self) -> tuple[int, int]:
        usual_length = 77 if self._is_clip_encoded else 80
        return self.seq_len or usual_length, self.context_dim

    def open(self) -> None:
        super().open()
        load_kernels()

    def length(self) -> int:
        return self.synthetic_data_length

    def prepare(self, record: Record) -> dict[str, Any]:
        return {"index": record.metadata["index"]}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        image = standard_normal(visit.draws("image"), self._image_shape)
        if not self._is_precached:
            caption = f"synthetic caption {prepared['index']}"
            return {"image": image, **self._captions.entries(caption, visit)}
        return {"image": image, "text_embedding": standard_normal(visit.draws("text"), self._text_shape)}

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> dict[str, Any]:
        batch = {self.first_stage_key: default_collate([sample["image"] for sample in samples], "image")}
        if self._is_precached:
            batch[self.cond_stage_key] = default_collate([s["text_embedding"] for s in samples], "text")
        else:
            self._captions.add_to(batch, self.cond_stage_key, samples)
        return batch
