"""`ImagePipeline`, the base class of pipelines that read images. It has the config keys for decoding."""

from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WrapValidator, model_validator

from batchserver.core.data_warnings import warn_about_data
from batchserver.core.records import IMAGE_FIELDS, Record
from batchserver.imaging import Picture
from batchserver.imaging.decode import MAX_PIXELS, Decoding, EncodedImage
from batchserver.imaging.profiles import require_colour_management
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.hooks import PipelineHooks
from batchserver.simd.compiler import load_kernels

_NAMED_COLOURS = {"white": (255, 255, 255), "black": (0, 0, 0)}


def _as_rgb(colour: Any) -> Any:
    """Convert a colour to a tuple, so that `white` and `[255, 255, 255]` give the same signature."""
    if colour is None:
        return None
    if isinstance(colour, str) and colour in _NAMED_COLOURS:
        return _NAMED_COLOURS[colour]
    is_three = isinstance(colour, list | tuple) and len(colour) == 3
    if is_three and all(type(level) is int and 0 <= level <= 255 for level in colour):
        return tuple(colour)
    raise ValueError(f"must be white, black or [R, G, B] in whole numbers from 0 to 255, not {colour!r:.60}")


Background = Annotated[tuple[int, int, int] | None, BeforeValidator(_as_rgb)]


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("must be [black, white], with the smaller value first")
    return bounds


ValueRange = Annotated[tuple[float, float], AfterValidator(_ascending)]
_AS_WRITTEN = PlainSerializer(lambda value: value)


def _allow_pillow(value: Any, as_range: Callable[[Any], Any]) -> Any:
    return value if value == "pillow" else as_range(value)


class ImagePipeline(PipelineHooks, Pipeline):
    fidelity: Literal["fast", "exact"] = "fast"
    """`exact` gives Pillow's pixels bit for bit. `fast` allows a small error."""
    exif_transpose: bool = True
    """Rotate and flip each image according to its EXIF or XMP orientation."""
    background: Background = _NAMED_COLOURS["white"]
    """The colour behind transparent pixels: `white`, `black` or `[R, G, B]`. `null` drops the alpha channel.
    """
    color_profile: Literal["ignore", "srgb"] = "srgb"
    """`srgb` converts each image from its ICC profile. `ignore` uses the stored values."""
    value_range: Annotated[ValueRange | None, WrapValidator(_allow_pillow), _AS_WRITTEN] = None
    """`[black, white]` for images of more than 8 bits. `pillow` clips them to 8 bits, as
    `Image.convert("RGB")` does.
    """
    max_image_pixels: int = Field(default=MAX_PIXELS, gt=0)
    """An image with more pixels, as stored or after a resize, is a bad record."""

    @model_validator(mode="after")
    def _check_decoding_keys(self) -> "ImagePipeline":
        """Refuse a subclass that declares these keys again with values that the decoder cannot use."""
        rename = "the decoder reads this key, so give the subclass's own key another name"
        try:
            _as_rgb(self.background)
        except ValueError as error:
            raise ValueError(f"background {error}; {rename}") from None
        if self.color_profile not in ("ignore", "srgb"):
            raise ValueError(f"color_profile must be ignore or srgb; {rename}")
        return self

    @cached_property
    def _decoding(self) -> Decoding:
        background = _as_rgb(self.background)
        to_srgb = self.color_profile == "srgb"
        decoding = Decoding(self.exif_transpose, self.max_image_pixels, background, to_srgb)
        if isinstance(self.value_range, str):
            return decoding._replace(reads_depth=False)
        return decoding._replace(value_range=self.value_range)

    def open(self) -> None:
        """Load the compiled kernels, so that the first batch does not wait for them."""
        load_kernels()
        if self._decoding.to_srgb:
            require_colour_management()

    def picture(self, record: Record) -> Picture:
        """Return the record's image as a lazy `Picture`. Only the file's header is read here."""
        image = EncodedImage(record.first(*IMAGE_FIELDS), self._decoding)
        warn_if_size_changed(image, record.metadata, self.exif_transpose)
        return Picture.encoded(image, exact=self.fidelity == "exact")

    def settle_prepared(self, prepared: Any) -> Any:
        if isinstance(prepared, dict):
            for key, value in prepared.items():
                if isinstance(value, Picture):
                    prepared[key] = value.settled()
        return prepared

    def stored_size(self, metadata: dict[str, Any]) -> tuple[int, int]:
        """Return the width and height that `picture` will have, from the metadata in the index."""
        return _indexed_size(metadata, self.exif_transpose)


def _indexed_size(metadata: dict[str, Any], exif_transpose: bool) -> tuple[int, int]:
    if exif_transpose and metadata.get("turned"):
        return metadata["height"], metadata["width"]
    return metadata["width"], metadata["height"]


def warn_if_size_changed(image: EncodedImage, metadata: dict[str, Any], exif_transpose: bool) -> None:
    """Report a data warning if the file was replaced by one of another size after it was indexed."""
    index_has_size = "turned" in metadata
    if index_has_size and _indexed_size(metadata, exif_transpose) != (image.width, image.height):
        warn_about_data(
            "images that the index filtered or bucketed by another size than they have",
            "run `batchserver index --force`",
        )
