"""Steps that move pixels. Their arguments, sizes and distributions are those of torchvision's v2.

None computes a pixel: each draws its parameters, and tells the canvas of the resulting moves.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from batchserver.core.draws import Draws
from batchserver.core.errors import BadRecord
from batchserver.imaging import steps
from batchserver.imaging.decode import MAX_SIDE
from batchserver.imaging.picture import BLACK, Box, Interpolation, PaddingMode
from batchserver.pipelines.recipe.buckets import Side
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.step import Fill, PlannedSize, Probability, Step

_CROP_ATTEMPTS = 10


def _one_or_two(value: Any) -> Any:
    sides = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(sides) not in (1, 2) or any(isinstance(side, bool) for side in sides):
        raise ValueError(f"must be one number or [height, width], not {value!r:.60}")
    return sides


def _both_sides(value: Any) -> Any:
    sides = _one_or_two(value)
    return sides * (2 // len(sides))


def _four_sides(value: Any) -> Any:
    sides = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(sides) not in (1, 2, 4) or any(isinstance(side, bool) for side in sides):
        raise ValueError("must be one number, [left and right, top and bottom] or [left, top, right, bottom]")
    return sides * (4 // len(sides))


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"must be [least, most]; write [{bounds[1]}, {bounds[0]}]")
    return bounds


def _pillow_name(name: Any) -> Any:
    """On a Pillow image, torchvision's two kinds of nearest neighbour are one."""
    if not isinstance(name, str):
        return name
    return name.lower().replace("_", "-").removesuffix("-exact")


def _must_be_on(antialias: bool) -> bool:
    if not antialias:
        raise ValueError("Pillow images are always antialiased, in torchvision too; remove this key")
    return antialias


Border = Annotated[int, Field(ge=0, le=MAX_SIDE)]
Borders = Annotated[tuple[Border, Border, Border, Border], BeforeValidator(_four_sides)]
Sides = Annotated[tuple[Side, Side], BeforeValidator(_both_sides)]
Bounds = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ascending)]
InterpolationName = Annotated[Interpolation, BeforeValidator(_pillow_name)]
Antialias = Annotated[bool, AfterValidator(_must_be_on)]


class _FixedStep(Step):
    @property
    def is_random(self) -> bool:
        return False


class Resize(_FixedStep):
    size: Annotated[tuple[Side, ...], BeforeValidator(_one_or_two)] | None = None
    """The shorter side, or `[height, width]`."""
    interpolation: InterpolationName = "bilinear"
    max_size: Side | None = None
    """The most that the longer side may be. Without `size`, it is the longer side."""
    antialias: Antialias = True

    @model_validator(mode="after")
    def _check(self) -> "Resize":
        if self.size is None and self.max_size is None:
            raise ValueError("give `size`: the shorter side, or [height, width]")
        if self.size and self.max_size and (len(self.size) == 2 or self.max_size <= self.size[0]):
            raise ValueError("max_size needs a `size` that is one number, and smaller than it")
        return self

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(steps.Resize(*self._resized(canvas.size), self.interpolation))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        if isinstance(size, Size):
            return self._resized(size)
        if self.size and len(self.size) == 2:
            return Size(*self.size)
        return size

    def _resized(self, size: Size) -> Size:
        if self.size and len(self.size) == 2:
            return Size(*self.size)
        short, long = sorted(size)
        if self.size:
            long = int(self.size[0] * long / short)
            short = self.size[0]
        if self.max_size and (long > self.max_size or not self.size):
            short = int(self.max_size * short / long)
            long = self.max_size
        return Size(long, short) if size.width <= size.height else Size(short, long)


class CenterCrop(_FixedStep):
    size: Sides

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        _crop_centre(canvas, Size(*self.size))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return Size(*self.size)


class Pad(_FixedStep):
    padding: Borders
    fill: Fill = BLACK
    padding_mode: PaddingMode = "constant"

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(steps.Pad(self.padding, self.padding_mode, self.fill))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return _padded(size, self.padding) if isinstance(size, Size) else size


class RandomCrop(Step):
    size: Sides
    padding: Borders = (0, 0, 0, 0)
    pad_if_needed: bool = False
    fill: Fill = BLACK
    padding_mode: PaddingMode = "constant"

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        self._pad(canvas)
        height, width = self.size
        canvas.move(steps.Crop(canvas.picture().random_box(width, height, draws)))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        if isinstance(size, Size) and any(self._shortfall(size)) and not self.pad_if_needed:
            raise ValueError(
                f"cannot cut {list(self.size)} from the {list(size)} that the steps before it leave; "
                "crop less, resize to more, or set pad_if_needed"
            )
        return Size(*self.size)

    def stages(self, evaluation: bool) -> Sequence[Step]:
        return (_CentredCrop(**dict(self)) if evaluation else self,)

    def _shortfall(self, size: Size) -> Size:
        padded = _padded(size, self.padding)
        return Size(max(self.size[0] - padded.height, 0), max(self.size[1] - padded.width, 0))

    def _pad(self, canvas: Canvas) -> None:
        down, across = self._shortfall(canvas.size)
        if (down or across) and not self.pad_if_needed:
            raise BadRecord(
                f"its size is {list(canvas.size)}, too small for a random_crop of {list(self.size)}; "
                "resize it first, or set pad_if_needed"
            )
        # As in torchvision, the whole shortfall is added on both sides, and the crop chooses among them.
        left, top, right, bottom = self.padding
        sides = (left + across, top + down, right + across, bottom + down)
        if any(sides):
            canvas.move(steps.Pad(sides, self.padding_mode, self.fill))


class _CentredCrop(_FixedStep, RandomCrop):
    def apply(self, canvas: Canvas, draws: Draws) -> None:
        self._pad(canvas)
        _crop_centre(canvas, Size(*self.size))


class RandomResizedCrop(Step):
    size: Sides
    scale: Bounds = (0.08, 1.0)
    ratio: Bounds = (3 / 4, 4 / 3)
    interpolation: InterpolationName = "bilinear"
    antialias: Antialias = True

    @model_validator(mode="after")
    def _check(self) -> "RandomResizedCrop":
        if self.scale[0] > 1:
            raise ValueError("scale is a share of the image's area; give bounds such as [0.08, 1]")
        return self

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(steps.Crop(self.box(canvas.size, draws)))
        canvas.move(steps.Resize(*self.size, self.interpolation))

    def box(self, image: Size, draws: Draws) -> Box:
        least, most = self.scale
        narrowest, widest = self.ratio
        for _ in range(_CROP_ATTEMPTS):
            area = image.height * image.width * (least + (most - least) * draws.uniform())
            ratio = narrowest * (widest / narrowest) ** draws.uniform()
            width = round(math.sqrt(area * ratio))
            height = round(math.sqrt(area / ratio))
            if 0 < width <= image.width and 0 < height <= image.height:
                top = draws.below(image.height - height + 1)
                left = draws.below(image.width - width + 1)
                return Box(left, top, width, height)

        # No attempt fitted, so take the largest central crop whose ratio is allowed.
        height, width = image
        if width / height < narrowest:
            height = round(width / narrowest)
        elif width / height > widest:
            width = round(height * widest)
        return Box((image.width - width) // 2, (image.height - height) // 2, width, height)

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return Size(*self.size)

    def stages(self, evaluation: bool) -> Sequence[Step]:
        if not evaluation:
            return (self,)
        height, width = self.size
        if height == width:
            # This is how torchvision's users evaluate, and it rounds the longer side down.
            return (Resize(size=(height,), interpolation=self.interpolation), CenterCrop(size=self.size))
        return (_Cover(size=self.size, interpolation=self.interpolation), CenterCrop(size=self.size))


class RandomHorizontalFlip(Step):
    p: Probability = 0.5

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(steps.HorizontalFlip(flips=True))


class RandomVerticalFlip(Step):
    p: Probability = 0.5

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(steps.VerticalFlip())


class AdmCrop(_FixedStep):
    """The resize and centre square of OpenAI's guided-diffusion loader, which DiT and SiT use."""

    size: Side

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        resizes, box = canvas.picture().adm_plan(self.size)
        for width, height, filter in resizes:
            canvas.move(steps.Resize(height, width, filter))
        canvas.move(steps.Crop(box))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return Size(self.size, self.size)


class FillBucket(Step):
    """Resize to cover the record's bucket, and crop to it."""

    crop: Literal["center", "random"] = "center"
    interpolation: InterpolationName = "bicubic"

    def stages(self, evaluation: bool) -> Sequence[Step]:
        is_centred = evaluation or self.crop == "center"
        return (_Cover(interpolation=self.interpolation), _CropToBucket(is_centred=is_centred))


class _Cover(_FixedStep):
    size: Sides | None = None
    """By default, the bucket's."""
    interpolation: InterpolationName

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        size = self.size or canvas.bucket
        assert size
        canvas.move(steps.Resize.to_cover(canvas.picture(), *size, self.interpolation))


class _CropToBucket(Step):
    is_centred: bool

    @cached_property
    def is_random(self) -> bool:
        return not self.is_centred

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        bucket = canvas.bucket
        assert bucket
        if self.is_centred:
            _crop_centre(canvas, bucket)
        else:
            canvas.move(steps.Crop(canvas.picture().random_box(bucket.width, bucket.height, draws)))


FIXED_MOVES = (_FixedStep, _CropToBucket)
"""The stages that never look at a pixel, and may take no draw."""
MOVES = (_FixedStep, RandomCrop, RandomResizedCrop, RandomHorizontalFlip, RandomVerticalFlip, FillBucket)
"""The steps that only move pixels."""


def _crop_centre(canvas: Canvas, size: Size) -> None:
    canvas.move(steps.Crop(canvas.picture().centre_box(size.width, size.height)))


def _padded(size: Size, padding: tuple[int, int, int, int]) -> Size:
    left, top, right, bottom = padding
    return Size(top + size.height + bottom, left + size.width + right)
