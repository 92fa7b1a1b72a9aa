"""`text_image`: images and captions, as NeMo's Stable Diffusion takes them."""

from typing import Any, ClassVar

from pydantic import Field, model_validator

from batchproto.values import Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.imaging import stack_images
from batchserver.imaging.layout import Layout
from batchserver.pipelines.base import StandIns
from batchserver.pipelines.captions import CaptionPipeline, read_caption
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.papers.nemo.augmentations import Augmentations
from batchserver.pipelines.papers.nemo.keys import FilteredPipeline, StageKey, require_distinct_stage_keys


class TextImage(FilteredPipeline, CaptionPipeline, ImagePipeline):
    augmentations: Augmentations = Field(default_factory=Augmentations)
    """NeMo's named transforms."""
    first_stage_key: StageKey = "images"
    """The batch's key for the images."""
    cond_stage_key: StageKey = "captions"
    """The batch's key for the captions."""

    keys_after_prepare: ClassVar[tuple[str, ...]] = ("caption_dropout", "first_stage_key", "cond_stage_key")
    compared_by: ClassVar[StandIns] = {
        "augmentations": lambda self: self.augmentations.identity(),
        # The order changes the output, but comparing dicts ignores it, so it is listed separately.
        "augmentation_order": lambda self: list(self.augmentations.order) or None,
    }

    @model_validator(mode="after")
    def _check_stage_keys(self) -> "TextImage":
        require_distinct_stage_keys(self.first_stage_key, self.cond_stage_key)
        return self

    def needs(self) -> Needs:
        return Needs(fields=(IMAGE_FIELDS, "txt"), image_size=self._size_filter is not None)

    def prepare(self, record: Record) -> dict[str, Any]:
        caption = read_caption(record)
        return {"image": self.augmentations.prepare(self.picture(record)), "caption": caption}

    def plan(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        return {
            "image": self.augmentations.sample(prepared["image"], visit),
            **self._captions.entries(prepared["caption"], visit),
        }

    def layout_of(self, key: Any) -> Layout:
        return Layout(channels_first=False)

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> dict[str, Any]:
        images = stack_images([sample["image"] for sample in samples], channels_first=False)
        batch = self._conditioning(samples)
        batch[self.first_stage_key] = Pixels(images, (0.5,), (0.5,), channel_axis=3)
        self._captions.add_to(batch, self.cond_stage_key, samples)
        return batch

    def _conditioning(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the batch's entries other than images and captions. `Sdxl` overrides this."""
        return {}
