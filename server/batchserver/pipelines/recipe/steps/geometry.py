"""Steps that resize, crop, pad and flip. Their arguments and distributions match torchvision's v2 transforms.

These steps compute no pixels. Each one works out its operations and passes them to `Canvas.move`.
The random crops and the flip with which most recipes begin draw for a whole batch at once, in `frame`.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from batchserver.core.draws import Draws
from batchserver.core.errors import BadRecord
from batchserver.imaging import operations
from batchserver.imaging.decode import MAX_SIDE
from batchserver.imaging.picture import BLACK, Box, Framing, PaddingMode
from batchserver.pipelines.recipe.arguments import (
    Bounds,
    Fill,
    InterpolationName,
    Probability,
    Side,
    as_tuple,
)
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.step import DeterministicStep, PlannedSize, Step
from batchserver.simd import types
from batchserver.simd.compiler import kernel, writes
from batchserver.simd.draws import STREAMS, below, uniform

_CROP_ATTEMPTS = 10


def _one_or_two(value: Any) -> Any:
    sides = as_tuple(value)
    if len(sides) not in (1, 2) or any(isinstance(side, bool) for side in sides):
        raise ValueError(f"must be one number or [height, width], not {value!r:.60}")
    return sides


def _both_sides(value: Any) -> Any:
    sides = _one_or_two(value)
    return sides * (2 // len(sides))


def _four_sides(value: Any) -> Any:
    sides = as_tuple(value)
    if len(sides) not in (1, 2, 4) or any(isinstance(side, bool) for side in sides):
        raise ValueError("must be one number, [left and right, top and bottom] or [left, top, right, bottom]")
    return sides * (4 // len(sides))


def _must_be_on(antialias: bool) -> bool:
    if not antialias:
        raise ValueError("Pillow images are always antialiased, in torchvision too; remove this key")
    return antialias


Border = Annotated[int, Field(ge=0, le=MAX_SIDE)]
Borders = Annotated[tuple[Border, Border, Border, Border], BeforeValidator(_four_sides)]
Sides = Annotated[tuple[Side, Side], BeforeValidator(_both_sides)]
Antialias = Annotated[bool, AfterValidator(_must_be_on)]


class GeometricStep(Step):
    """A step that only moves pixels, without reading them. It can run on labels, and before decoding."""


class FramingStep(GeometricStep):
    """A random step that can do to the arrays of a `Framing` what `apply` does to each of its pictures."""

    def can_frame(self, is_first: bool) -> bool:
        """Return whether the step's result is still a `Framing`. A crop must be the first operation."""
        return is_first and self.p == 1

    def frame(self, framing: Framing, streams: np.ndarray, chosen: np.ndarray | bool) -> bool:
        """Change the pictures for which the draw of `p` is `chosen`, with a stream of draws for each.

        Return False if some picture needs `apply`, for example to be reported as a bad record.
        """
        raise NotImplementedError


class Resize(DeterministicStep, GeometricStep):
    """`interpolation` may be `nearest`, `bilinear`, `bicubic`, `lanczos` or `box`."""

    size: Annotated[tuple[Side, ...], BeforeValidator(_one_or_two)] | None = None
    """The length of the shorter side, or `[height, width]`."""
    interpolation: InterpolationName = "bilinear"
    """`nearest`, `bilinear`, `bicubic`, `lanczos` or `box`."""
    max_size: Side | None = None
    """The maximum length of the longer side. Without `size`, the longer side gets exactly this length."""
    antialias: Antialias = True
    """Accepted because torchvision has it. Resizing is always antialiased."""

    @model_validator(mode="after")
    def _check(self) -> "Resize":
        if self.size is None and self.max_size is None:
            raise ValueError("give `size`: the shorter side, or [height, width]")
        if self.size and self.max_size and (len(self.size) == 2 or self.max_size <= self.size[0]):
            raise ValueError("max_size needs a `size` that is one number, and smaller than it")
        return self

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(operations.Resample(*self._resized(canvas.size), self.interpolation))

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


class CenterCrop(DeterministicStep, GeometricStep):
    size: Sides
    """The side of a square, or `[height, width]`. A smaller image is padded with black."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        _crop_centre(canvas, Size(*self.size))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return Size(*self.size)


class Pad(DeterministicStep, GeometricStep):
    padding: Borders
    """One number, two (horizontal, vertical) or four (left, top, right, bottom)."""
    fill: Fill = BLACK
    """The level or `[R, G, B]` of constant padding."""
    padding_mode: PaddingMode = "constant"
    """`constant`, `edge`, `reflect` or `symmetric`."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(operations.Padding(self.padding, self.padding_mode, self.fill))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return _padded(size, self.padding) if isinstance(size, Size) else size


class RandomCrop(FramingStep):
    """Without `pad_if_needed`, an image that is smaller than the crop is a bad record."""

    size: Sides
    """The side of a square, or `[height, width]`."""
    padding: Borders = (0, 0, 0, 0)
    """One number, two (horizontal, vertical) or four (left, top, right, bottom)."""
    pad_if_needed: bool = False
    """Pad an image that is smaller than the crop. Otherwise it is a bad record."""
    fill: Fill = BLACK
    """The level or `[R, G, B]` of constant padding."""
    padding_mode: PaddingMode = "constant"
    """`constant`, `edge`, `reflect` or `symmetric`."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        self._pad(canvas)
        height, width = self.size
        canvas.move(operations.Crop(canvas.picture().random_box(width, height, draws)))

    def can_frame(self, is_first: bool) -> bool:
        is_constant = self.padding_mode == "constant" or not any(self.padding)
        return super().can_frame(is_first) and self.is_random and is_constant

    def frame(self, framing: Framing, streams: np.ndarray, chosen: np.ndarray | bool) -> bool:
        height, width = self.size
        return framing.crop_at_random(width, height, streams, self.padding, self.fill)

    def size_after(self, size: PlannedSize) -> PlannedSize:
        if isinstance(size, Size) and any(self._shortfall(size)) and not self.pad_if_needed:
            raise ValueError(
                f"cannot cut {list(self.size)} from the {list(size)} that the earlier steps produce; "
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
        # As in torchvision, each side is padded by the whole shortfall, so the crop's position is random.
        left, top, right, bottom = self.padding
        sides = (left + across, top + down, right + across, bottom + down)
        if any(sides):
            canvas.move(operations.Padding(sides, self.padding_mode, self.fill))


class _CentredCrop(DeterministicStep, RandomCrop):
    """Replaces `RandomCrop` in evaluation."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        self._pad(canvas)
        _crop_centre(canvas, Size(*self.size))


@kernel((writes("int64", 2), STREAMS, *[types.float64] * 4))
def _draw_crops(
    boxes: np.ndarray, streams: np.ndarray, least: float, most: float, narrowest: float, widest: float
) -> None:
    """Replace the box of each whole image by that of its `RandomResizedCrop`."""
    for index in range(len(boxes)):
        image_width = boxes[index, 2]
        image_height = boxes[index, 3]
        for _ in range(_CROP_ATTEMPTS):
            area = image_height * image_width * (least + (most - least) * uniform(streams, index))
            ratio = narrowest * (widest / narrowest) ** uniform(streams, index)
            width = np.rint(math.sqrt(area * ratio))
            height = np.rint(math.sqrt(area / ratio))
            if 0 < width <= image_width and 0 < height <= image_height:
                top = below(streams, index, image_height - int(height) + 1)
                left = below(streams, index, image_width - int(width) + 1)
                break
        else:  # No attempt fitted, so take the largest central crop whose ratio is allowed.
            width = float(image_width)
            height = float(image_height)
            if width / height < narrowest:
                height = np.rint(width / narrowest)
            elif width / height > widest:
                width = np.rint(height * widest)
            top = (image_height - int(height)) // 2
            left = (image_width - int(width)) // 2
        boxes[index, 0] = left
        boxes[index, 1] = top
        boxes[index, 2] = width
        boxes[index, 3] = height


class RandomResizedCrop(FramingStep):
    size: Sides
    """The side of a square, or `[height, width]`."""
    scale: Bounds = (0.08, 1.0)
    """The range of the crop's share of the image's area."""
    ratio: Bounds = (3 / 4, 4 / 3)
    """The range of the crop's width divided by its height."""
    interpolation: InterpolationName = "bilinear"
    """`nearest`, `bilinear`, `bicubic`, `lanczos` or `box`."""
    antialias: Antialias = True
    """Accepted because torchvision has it. Resizing is always antialiased."""

    @model_validator(mode="after")
    def _check(self) -> "RandomResizedCrop":
        if self.scale[0] > 1:
            raise ValueError("scale is a fraction of the image's area; give bounds such as [0.08, 1]")
        return self

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(operations.Crop(self.box(canvas.size, draws)))
        canvas.move(operations.Resample(*self.size, self.interpolation))

    def box(self, image: Size, draws: Draws) -> Box:
        boxes = np.array([(0, 0, image.width, image.height)], np.int64)
        with draws.as_streams() as streams:
            _draw_crops(boxes, streams, *self.scale, *self.ratio)
        return Box(*boxes[0].tolist())

    def can_frame(self, is_first: bool) -> bool:
        return super().can_frame(is_first) and self.interpolation != "nearest"

    def frame(self, framing: Framing, streams: np.ndarray, chosen: np.ndarray | bool) -> bool:
        assert self.interpolation != "nearest"
        _draw_crops(framing.boxes, streams, *self.scale, *self.ratio)
        height, width = self.size
        framing.resize = (width, height, self.interpolation)
        return bool(framing.boxes[:, 2:].all())

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return Size(*self.size)

    def stages(self, evaluation: bool) -> Sequence[Step]:
        if not evaluation:
            return (self,)
        height, width = self.size
        if height == width:
            # This is torchvision's usual evaluation transform. Unlike `_Cover`, it rounds down.
            return (Resize(size=(height,), interpolation=self.interpolation), CenterCrop(size=self.size))
        return (_Cover(size=self.size, interpolation=self.interpolation), CenterCrop(size=self.size))


class RandomHorizontalFlip(FramingStep):
    p: Probability = 0.5
    """The probability that the step runs."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(operations.HorizontalFlip())

    def can_frame(self, is_first: bool) -> bool:
        return True

    def frame(self, framing: Framing, streams: np.ndarray, chosen: np.ndarray | bool) -> bool:
        framing.mirrored ^= chosen
        return True


class RandomVerticalFlip(GeometricStep):
    p: Probability = 0.5
    """The probability that the step runs."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        canvas.move(operations.VerticalFlip())


class AdmCrop(DeterministicStep, GeometricStep):
    """The resize and square centre crop of OpenAI's guided-diffusion loader, which DiT and SiT use."""

    size: Side
    """The side of the square."""

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        resizes, box = canvas.picture().adm_plan(self.size)
        for width, height, filter in resizes:
            canvas.move(operations.Resample(height, width, filter))
        canvas.move(operations.Crop(box))

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return Size(self.size, self.size)


class FillBucket(GeometricStep):
    """Resizes the image to cover its bucket, and crops it. `crop` is `center` or `random`."""

    crop: Literal["center", "random"] = "center"
    """`center` or `random`."""
    interpolation: InterpolationName = "bicubic"
    """`nearest`, `bilinear`, `bicubic`, `lanczos` or `box`."""

    def stages(self, evaluation: bool) -> Sequence[Step]:
        is_centred = evaluation or self.crop == "center"
        return (_Cover(interpolation=self.interpolation), _CropToBucket(is_centred=is_centred))


class _Cover(DeterministicStep, GeometricStep):
    """Scale the image to the smallest size from which a crop of `size` can be taken."""

    size: Sides | None = None
    """None means the size of the record's bucket."""
    interpolation: InterpolationName

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        size = self.size or canvas.bucket
        assert size
        canvas.move(operations.Resample.to_cover(canvas.picture(), *size, self.interpolation))


class _CropToBucket(GeometricStep):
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
            canvas.move(operations.Crop(canvas.picture().random_box(bucket.width, bucket.height, draws)))


def _crop_centre(canvas: Canvas, size: Size) -> None:
    canvas.move(operations.Crop(canvas.picture().centre_box(size.width, size.height)))


def _padded(size: Size, padding: tuple[int, int, int, int]) -> Size:
    left, top, right, bottom = padding
    return Size(top + size.height + bottom, left + size.width + right)
