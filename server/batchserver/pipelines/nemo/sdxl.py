"""Images, captions and size conditioning as NeMo's SDXL takes them, in squares or in aspect buckets."""

from typing import Any

import numpy as np
from pydantic import model_validator

from batchserver.core.draws import Visit
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.fields import read_pickled_dict, read_text
from batchserver.pipelines.nemo.aspect_buckets import AspectBuckets
from batchserver.pipelines.nemo.text_image import TextImage

SIZE_KEYS = ("original_size_as_tuple", "target_size_as_tuple", "crop_coords_top_left")
PLACEHOLDER_CAPTION = "fake caption"
_PNG_FIRST = tuple(dict.fromkeys(("png", *IMAGE_FIELDS)))


class Sdxl(TextImage):
    true_original_size: bool = False
    """Report the file's size, not the size after the augmentations. Aspect buckets always do."""
    aspect_buckets: AspectBuckets | None = None
    precached_text: bool = False
    trust_pickles: bool = False

    @model_validator(mode="after")
    def _check(self) -> "Sdxl":
        if self.precached_text:
            self.refuse_caption_keys("the text is precached")
        sizing = [name for name in self.augmentations.steps if name != "horizontal_flip"]
        if self.aspect_buckets and sizing:
            raise ValueError(
                f"aspect_buckets resize and crop by themselves; remove augmentations.{sizing[0]}"
            )
        return self

    @property
    def _conditions_on_size(self) -> bool:
        return self.precached_text or self.augmentations.center_crop_h_w is None

    def needs(self) -> Needs:
        return Needs(
            fields=(_PNG_FIRST, "pickle") if self.precached_text else (IMAGE_FIELDS, "txt"),
            image_size=self.resolution_filter is not None or self.aspect_buckets is not None,
        )

    def selection_keys(self) -> dict[str, Any]:
        keys = super().selection_keys()
        if self.aspect_buckets:
            keys["aspect_buckets"] = [list(size) for size in self.aspect_buckets.sizes]
            keys["exif_transpose"] = self.exif_transpose
        return keys

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, int] | None:
        return self.aspect_buckets.nearest(*self.stored_size(metadata)) if self.aspect_buckets else None

    def prepare(self, record: Record) -> dict[str, Any]:
        prepared: dict[str, Any] = {"caption": PLACEHOLDER_CAPTION}
        if self.precached_text:
            prepared["precached"] = read_pickled_dict(record, "pickle", self.trust_pickles)
        else:
            prepared["caption"] = read_text(record, "txt")
        picture = self.picture(record)
        resize = self.aspect_buckets.covering if self.aspect_buckets else self.augmentations.fixed_part
        return {**prepared, "image": resize(picture), "width": picture.width, "height": picture.height}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        picture = self.augmentations.random_part(prepared["image"], visit)
        sample = self.caption_entries(prepared["caption"], visit)
        if self.precached_text:
            sample["precached"] = dict(prepared["precached"])
        if self._conditions_on_size:
            if self.aspect_buckets:
                width, height = self.aspect_buckets.nearest(prepared["width"], prepared["height"])
            else:
                width = height = min(picture.width, picture.height)
            draws = visit.draws("target_crop")
            top, left = draws.below(picture.height - height + 1), draws.below(picture.width - width + 1)
            if self.true_original_size or self.aspect_buckets:
                original = prepared["height"], prepared["width"]
            else:
                original = picture.height, picture.width
            sample.update(zip(SIZE_KEYS, (original, (height, width), (top, left)), strict=True))
            picture = picture.cropped(left, top, width, height)
        return {**sample, "image": picture.pixels()}

    def _conditioning(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        entries = {}
        if self.precached_text:
            entries = default_collate([sample["precached"] for sample in samples], "pickle")
        if self._conditions_on_size:
            entries.update({key: np.array([s[key] for s in samples], np.int64) for key in SIZE_KEYS})
        return entries
