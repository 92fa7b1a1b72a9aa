"""Images and captions as NeMo's Stable Diffusion takes them."""

from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field, model_validator

from batchproto.values import Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.imaging import stack_images
from batchserver.pipelines.base import StandIns, selects_by
from batchserver.pipelines.captions import CaptionPipeline, read_caption
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.papers.nemo.augmentations import Augmentations
from batchserver.pipelines.papers.nemo.keys import Filterings, StageKey, require_distinct_stage_keys


class TextImage(CaptionPipeline, ImagePipeline):
    augmentations: Augmentations = Field(default_factory=Augmentations)
    filterings: Filterings | None = None
    first_stage_key: StageKey = "images"
    cond_stage_key: StageKey = "captions"

    compared_by: ClassVar[StandIns] = {
        "augmentations": lambda self: self.augmentations.identity(),
        # Two dicts are equal whatever the order of their keys.
        "augmentation_order": lambda self: list(self.augmentations.order) or None,
        "filterings": lambda self: self._filter.identity(),
    }

    @model_validator(mode="after")
    def _check_stage_keys(self) -> "TextImage":
        require_distinct_stage_keys(self.first_stage_key, self.cond_stage_key)
        return self

    @cached_property
    def _filter(self) -> Filterings:
        return self.filterings or Filterings()

    def needs(self) -> Needs:
        return Needs(fields=(IMAGE_FIELDS, "txt"), image_size=self._filter.needs_image_size)

    @selects_by(lambda self: self._filter.selection_identity())
    def accept(self, metadata: dict[str, Any]) -> bool:
        return self._filter.accept(metadata)

    def prepare(self, record: Record) -> dict[str, Any]:
        caption = read_caption(record)
        return {"image": self.augmentations.prepare(self.picture(record)), "caption": caption}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        return {
            "image": self.augmentations.sample(prepared["image"], visit).pixels(),
            **self._captions.entries(prepared["caption"], visit),
        }

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> dict[str, Any]:
        images = stack_images([sample["image"] for sample in samples], channels_first=False)
        batch = self._conditioning(samples)
        batch[self.first_stage_key] = Pixels(images, (0.5,), (0.5,), channel_axis=3)
        self._captions.add_to(batch, self.cond_stage_key, samples)
        return batch

    def _conditioning(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """The batch's entries besides images and captions."""
        return {}
