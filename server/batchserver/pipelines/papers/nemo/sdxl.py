"""`sdxl`: images, captions and size conditioning, as NeMo's SDXL takes them.

After the augmentations, each image is cropped at random to its aspect bucket, or else to its largest square.
The batch reports the original size, the cropped size and the crop's offset, on which SDXL is conditioned. As
in NeMo, a config with `center_crop_h_w` gets neither that crop nor those sizes, unless its text is precached.
"""

from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from batchserver.core.draws import Visit
from batchserver.core.packing import Packing
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.formats.arrays import require_finite
from batchserver.imaging.operations import Resample
from batchserver.pipelines.aspect_buckets import AspectBuckets
from batchserver.pipelines.base import selects_by
from batchserver.pipelines.captions import read_caption
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.fields import read_pickled_dict
from batchserver.pipelines.papers.nemo.text_image import TextImage

SIZE_KEYS = ("original_size_as_tuple", "target_size_as_tuple", "crop_coords_top_left")
PLACEHOLDER_CAPTION = "fake caption"
_PNG_FIRST = tuple(dict.fromkeys(("png", *IMAGE_FIELDS)))


class Sdxl(TextImage):
    can_mix_shapes: ClassVar[bool] = False

    true_original_size: bool = True
    """Report the file's size. `false` reports the size after the augmentations, as NeMo does.

    With `aspect_buckets`, the file's size is always reported.
    """
    aspect_buckets: AspectBuckets | None = None
    """Crop to buckets of nearly equal area instead of squares.

    An image is resized to cover the bucket of the nearest aspect ratio, and cropped at a random offset.
    `horizontal_flip` is then the only augmentation allowed.
    """
    precached_text: bool = False
    """Add the entries of the `pickle` field's dict to the batch, instead of reading captions.

    The `png` field is then preferred for the image, and every caption is `fake caption`.
    """
    trust_pickles: bool = False
    """Allow pickled fields to run code."""

    @model_validator(mode="after")
    def _check(self) -> "Sdxl":
        if self.precached_text:
            self._captions.require_unused("the text is precached")
        sizing = [name for name in self.augmentations.order if name != "horizontal_flip"]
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
            image_size=self._size_filter is not None or self.aspect_buckets is not None,
        )

    def _bucket_settings(self) -> dict[str, Any]:
        if self.aspect_buckets is None:
            return {}
        sizes = [list(size) for size in self.aspect_buckets.sizes]
        return {"aspect_buckets": sizes, "exif_transpose": self.exif_transpose}

    @selects_by(_bucket_settings)
    def bucket(self, metadata: dict[str, Any]) -> tuple[int, int] | None:
        if self.aspect_buckets is None:
            return None
        return self.aspect_buckets.nearest(*self.stored_size(metadata))

    def bucket_tokens(self, bucket: tuple[int, ...], packing: Packing) -> int:
        width, height = bucket
        return packing.tokens_of(height, width)

    def prepare(self, record: Record) -> dict[str, Any]:
        prepared: dict[str, Any] = {"caption": PLACEHOLDER_CAPTION}
        if self.precached_text:
            prepared["precached"] = read_pickled_dict(record, "pickle", self.trust_pickles)
            require_finite(prepared["precached"], "its pickle field")
        else:
            prepared["caption"] = read_caption(record)
        stored = self.picture(record)
        if self.aspect_buckets:
            width, height = self.aspect_buckets.nearest(stored.width, stored.height)
            picture = Resample.to_cover(stored, height, width, "bicubic").apply(stored)
        else:
            picture = self.augmentations.prepare(stored)
        return {**prepared, "image": picture, "width": stored.width, "height": stored.height}

    def plan(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        picture = self.augmentations.sample(prepared["image"], visit)
        sample = self._captions.entries(prepared["caption"], visit)
        if self.precached_text:
            sample["precached"] = dict(prepared["precached"])
        if self._conditions_on_size:
            if self.aspect_buckets:
                width, height = self.aspect_buckets.nearest(prepared["width"], prepared["height"])
            else:
                width = height = min(picture.width, picture.height)
            box = picture.random_box(width, height, visit.draws("target_crop"))
            if self.true_original_size or self.aspect_buckets:
                sample["original_size_as_tuple"] = (prepared["height"], prepared["width"])
            else:
                sample["original_size_as_tuple"] = (picture.height, picture.width)
            sample["target_size_as_tuple"] = (box.height, box.width)
            sample["crop_coords_top_left"] = (box.top, box.left)
            picture = picture.cropped(*box)
        return {**sample, "image": picture}

    def _conditioning(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        entries = {}
        if self.precached_text:
            entries = default_collate([sample["precached"] for sample in samples], "pickle")
        if self._conditions_on_size:
            for key in SIZE_KEYS:
                entries[key] = np.array([sample[key] for sample in samples], np.int64)
        return entries
