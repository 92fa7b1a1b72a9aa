"""Latents and text embeddings that NeMo's preprocessing has pickled into shards."""

from functools import cached_property
from typing import Any, ClassVar

from pydantic import model_validator

from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record
from batchserver.formats.arrays import require_finite
from batchserver.pipelines.base import Pipeline, StandIns, selects_by
from batchserver.pipelines.fields import array_entry, read_pickled_dict
from batchserver.pipelines.hooks import PipelineHooks
from batchserver.pipelines.papers.nemo.keys import Filterings, StageKey, require_distinct_stage_keys


class Precached(PipelineHooks, Pipeline):
    first_stage_key: StageKey | None = None
    """Without it, the batch is the whole pickled dict."""
    cond_stage_key: StageKey = "captions"
    filterings: Filterings | None = None
    trust_pickles: bool = False

    compared_by: ClassVar[StandIns] = {"filterings": lambda self: self._filter.identity()}

    @model_validator(mode="after")
    def _check(self) -> "Precached":
        if self._clip and self.first_stage_key is None:
            raise ValueError("a cond_stage_key that ends in clip_encoded needs a first_stage_key; add one")
        require_distinct_stage_keys(self.first_stage_key, self.cond_stage_key)
        return self

    @cached_property
    def _filter(self) -> Filterings:
        return self.filterings or Filterings()

    @property
    def _clip(self) -> bool:
        return self.cond_stage_key.endswith("clip_encoded")

    @property
    def _field(self) -> str:
        return "pyd" if self._clip else "pickle"

    def needs(self) -> Needs:
        return Needs(fields=(self._field,), image_size=self._filter.needs_image_size)

    @selects_by(lambda self: self._filter.selection_identity())
    def accept(self, metadata: dict[str, Any]) -> bool:
        return self._filter.accept(metadata)

    def prepare(self, record: Record) -> dict[str, Any]:
        entries = read_pickled_dict(record, self._field, self.trust_pickles)
        if self.first_stage_key is None:
            require_finite(entries, f"its {self._field} field")
            return entries
        if self._clip:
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
