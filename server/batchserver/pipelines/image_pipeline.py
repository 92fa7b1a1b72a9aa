"""What pipelines that read images have in common."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field

from batchserver.core.records import IMAGE_FIELDS, Record
from batchserver.imaging import Picture
from batchserver.imaging.decode import MAX_PIXELS, EncodedImage
from batchserver.pipelines.base import Pipeline
from batchserver.simd.compiler import load_kernels


def _settling(prepare: Callable[[Any, Record], Any]) -> Callable[[Any, Record], Any]:
    """Give `sample` pictures that behave the same whether or not they have been through the cache."""

    @functools.wraps(prepare)
    def settled(self: Any, record: Record) -> Any:
        prepared = prepare(self, record)
        if isinstance(prepared, dict):
            prepared.update({k: v.settled() for k, v in prepared.items() if isinstance(v, Picture)})
        return prepared

    return settled


class ImagePipeline(Pipeline):
    fidelity: Literal["fast", "exact"] = "fast"
    """`exact` gives Pillow's pixels; `fast` stays within half a level of them on average."""
    exif_transpose: bool = False
    """Turn each image as its EXIF orientation asks."""
    max_image_pixels: int = Field(default=MAX_PIXELS, gt=0)
    """An image with more pixels, as stored or after a resize, is a bad record."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        owner = next(base for base in cls.__mro__ if "prepare" in vars(base))
        if owner is not Pipeline and (owner is cls or not issubclass(owner, ImagePipeline)):
            cls.prepare = _settling(cls.prepare)  # type: ignore[method-assign,assignment]

    def open(self) -> None:
        """Load the compiled kernels, so that the first batch does not wait for them."""
        load_kernels()

    def picture(self, record: Record) -> Picture:
        """The record's image. Only its header is read here."""
        image = EncodedImage(record.first(*IMAGE_FIELDS), self.exif_transpose, self.max_image_pixels)
        return Picture.encoded(image, exact=self.fidelity == "exact")

    def stored_size(self, metadata: dict[str, Any]) -> tuple[int, int]:
        """The width and height that `picture` will have, from the index alone."""
        if self.exif_transpose and metadata.get("turned"):
            return metadata["height"], metadata["width"]
        return metadata["width"], metadata["height"]
