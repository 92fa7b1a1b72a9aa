"""What pipelines that read images have in common."""

import functools
import inspect
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from batchserver.core.doubts import note_doubt
from batchserver.core.records import IMAGE_FIELDS, Record
from batchserver.imaging import Picture
from batchserver.imaging.decode import MAX_PIXELS, Decoding, EncodedImage
from batchserver.imaging.profiles import require_colour_management
from batchserver.pipelines.base import Pipeline
from batchserver.simd.compiler import load_kernels

_NAMED_COLOURS = {"white": (255, 255, 255), "black": (0, 0, 0)}


def _as_rgb(colour: Any) -> Any:
    """One form for each colour, so that `white` and `[255, 255, 255]` have one signature."""
    if colour is None:
        return None
    if isinstance(colour, str) and colour in _NAMED_COLOURS:
        return _NAMED_COLOURS[colour]
    is_three = isinstance(colour, list | tuple) and len(colour) == 3
    if is_three and all(type(level) is int and 0 <= level <= 255 for level in colour):
        return colour
    raise ValueError(f"must be white, black or [R, G, B] in whole numbers from 0 to 255, not {colour!r:.60}")


Background = Annotated[tuple[int, int, int] | None, BeforeValidator(_as_rgb)]


class ImagePipeline(Pipeline):
    fidelity: Literal["fast", "exact"] = "fast"
    """`exact` gives Pillow's pixels; `fast` stays within half a level of them on average."""
    exif_transpose: bool = False
    """Turn each image as its EXIF orientation asks."""
    background: Background = None
    """`white`, `black` or `[R, G, B]`, to lay transparent images over. Without it, alpha is dropped."""
    color_profile: Literal["ignore", "srgb"] = "ignore"
    """`srgb` converts each image from its embedded ICC profile."""
    max_image_pixels: int = Field(default=MAX_PIXELS, gt=0)
    """An image with more pixels, as stored or after a resize, is a bad record."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _settle_overridden_prepares(cls)

    def open(self) -> None:
        """Load the compiled kernels, so that the first batch does not wait for them."""
        load_kernels()
        if _decoding_of(self).to_srgb:
            require_colour_management()

    def picture(self, record: Record) -> Picture:
        """The record's image. Only its header is read here."""
        image = EncodedImage(record.first(*IMAGE_FIELDS), _decoding_of(self))
        self._doubt_a_stale_size(image, record.metadata)
        return Picture.encoded(image, exact=self.fidelity == "exact")

    def settle_prepared(self, prepared: Any) -> Any:
        if isinstance(prepared, dict):
            for key, value in prepared.items():
                if isinstance(value, Picture):
                    prepared[key] = value.settled()
        return prepared

    def undecoded_files(self, prepared: Any) -> list[EncodedImage]:
        if not isinstance(prepared, dict):
            return []
        return [value._file for value in prepared.values() if isinstance(value, Picture) and value._file]

    def stored_size(self, metadata: dict[str, Any]) -> tuple[int, int]:
        """The width and height that `picture` will have, from the index alone."""
        if self.exif_transpose and metadata.get("turned"):
            return metadata["height"], metadata["width"]
        return metadata["width"], metadata["height"]

    def _doubt_a_stale_size(self, image: EncodedImage, metadata: dict[str, Any]) -> None:
        """The file was replaced, or the index was made by an older release that misread it."""
        is_indexed = "turned" in metadata
        if is_indexed and self.stored_size(metadata) != (image.width, image.height):
            note_doubt(
                "images that the index filtered or bucketed by another size than they have",
                "run `batchserver index --force`",
            )


def _decoding_of(pipeline: ImagePipeline) -> Decoding:
    theirs = _redefined_keys(type(pipeline))
    background = None if "background" in theirs else pipeline.background
    to_srgb = "color_profile" not in theirs and pipeline.color_profile == "srgb"
    return Decoding(pipeline.exif_transpose, pipeline.max_image_pixels, background, to_srgb)


@functools.cache
def _redefined_keys(cls: type[ImagePipeline]) -> frozenset[str]:
    """A user's class may be older than these two keys, and mean something else by their names."""
    return frozenset(
        name
        for name in ("background", "color_profile")
        for base in cls.__mro__
        if base is not ImagePipeline and name in inspect.get_annotations(base)
    )


def _settle_overridden_prepares(cls: type[ImagePipeline]) -> None:
    """Where `cls` replaces a parent's `prepare`, make `super().prepare(record)` give settled pictures.

    The dataset settles what the outermost `prepare` returns, but cannot reach a call between two of them.
    What a subclass does to its parent's pictures has always been exact, and its pixels must stay as they are.
    """
    for parent in cls.__mro__[1:]:
        if not issubclass(parent, ImagePipeline) or parent.prepare in (cls.prepare, Pipeline.prepare):
            continue
        author = next(base for base in parent.__mro__ if "prepare" in vars(base))
        is_mixin = not issubclass(author, ImagePipeline)
        if (author is parent or is_mixin) and not hasattr(parent.prepare, "settles"):
            parent.prepare = _settling(parent.prepare)  # type: ignore[method-assign]


def _settling(prepare: Any) -> Any:
    @functools.wraps(prepare)
    def settling(self: ImagePipeline, record: Record) -> Any:
        return self.settle_prepared(prepare(self, record))

    settling.settles = True  # type: ignore[attr-defined]
    return settling
