"""`precached`: latents and text embeddings that NeMo's preprocessing has pickled into shards."""

from typing import Any

from pydantic import model_validator

from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record
from batchserver.formats.arrays import require_finite
from batchserver.pipelines.fields import array_entry, read_pickled_dict
from batchserver.pipelines.papers.nemo.keys import FilteredPipeline, StageKey, require_distinct_stage_keys


class Precached(FilteredPipeline):
    first_stage_key: StageKey | None = None
    """The batch's key for the latents. Without it, the batch has every entry of the pickled dicts."""
    cond_stage_key: StageKey = "captions"
    """The batch's key for the text embeddings."""
    trust_pickles: bool = False
    """Allow pickled fields to run code."""

    @model_validator(mode="after")
    def _check(self) -> "Precached":
        if self._is_clip_encoded and self.first_stage_key is None:
            raise ValueError("a cond_stage_key that ends in clip_encoded needs a first_stage_key; add one")
        require_distinct_stage_keys(self.first_stage_key, self.cond_stage_key)
        return self

    @property
    def _is_clip_encoded(self) -> bool:
        return self.cond_stage_key.endswith("clip_encoded")

    @property
    def _field(self) -> str:
        return "pyd" if self._is_clip_encoded else "pickle"

    def needs(self) -> Needs:
        return Needs(fields=(self._field,), image_size=self._size_filter is not None)

    def prepare(self, record: Record) -> dict[str, Any]:
        entries = read_pickled_dict(record, self._field, self.trust_pickles)
        if self.first_stage_key is None:
            require_finite(entries, f"its {self._field} field")
            return entries
        if self._is_clip_encoded:
            image = array_entry(entries, "image_embed")
            text = array_entry(entries, "captions_embed")
            if image.ndim == 4 and len(image) == 1:
                image = image[0]
            if image.ndim != 3:
                raise BadRecord(f"its image_embed is {list(image.shape)}, not [C, h, w] or [1, C, h, w]")
        else:
            image = array_entry(entries, "autoencoderkl_image")
            text = array_entry(entries, "clip-vit-large-patch14_text")
        return {self.first_stage_key: image, self.cond_stage_key: text}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        return dict(prepared)
