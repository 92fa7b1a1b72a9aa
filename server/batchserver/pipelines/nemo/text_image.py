"""Images and captions as NeMo's Stable Diffusion takes them."""

from typing import Any

from pydantic import Field

from batchproto.values import Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.imaging import stack_images
from batchserver.pipelines.fields import read_text
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.models.captions import Captioned
from batchserver.pipelines.nemo.augmentations import Augmentations
from batchserver.pipelines.nemo.resolution_filter import ResolutionFiltered
from batchserver.pipelines.nemo.stage_keys import StageKeys


class TextImage(Captioned, ResolutionFiltered, StageKeys, ImagePipeline):
    augmentations: Augmentations = Field(default_factory=Augmentations)

    def needs(self) -> Needs:
        return Needs(fields=(IMAGE_FIELDS, "txt"), image_size=self.resolution_filter is not None)

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        identity.pop("augmentations", None)
        if steps := self.augmentations.steps:
            identity["augmentations"] = self.augmentations.model_dump(mode="json", exclude_defaults=True)
            # Two dicts are equal whatever the order of their keys.
            identity["augmentation_order"] = list(steps)
        return identity

    def prepare(self, record: Record) -> dict[str, Any]:
        caption = read_text(record, "txt")
        return {"image": self.augmentations.fixed_part(self.picture(record)), "caption": caption}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        return {
            "image": self.augmentations.random_part(prepared["image"], visit).pixels(),
            **self.caption_entries(prepared["caption"], visit),
        }

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> dict[str, Any]:
        images = stack_images([sample["image"] for sample in samples], channels_first=False)
        batch = {
            **self._conditioning(samples),
            self.first_stage_key: Pixels(images, (0.5,), (0.5,), channel_axis=3),
        }
        self.add_captions(batch, self.cond_stage_key, samples)
        return batch

    def _conditioning(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """The batch's entries besides images and captions."""
        return {}
