"""Image entries, and all that video entries share with them.

The bytes of an entry depend on its own field, steps and draws, and on the geometry of an entry that it
follows. They do not depend on the cache: `prepare` may decode at reduced size, where a resize comes first,
but `sample` always starts from exactly the pixels that the cache would have kept.

Most images are 8-bit `Picture`s. Labels of a wide integer type, and deep files in a float entry, are kept as
arrays of numbers instead. Their steps run on a blank picture of the same size, which makes the draws and logs
the moves, and the array then repeats those moves.
"""

import dataclasses
import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image
from pydantic import Field, model_validator

from batchproto.values import Pixels
from batchserver.core.draws import Draws, Visit
from batchserver.core.errors import BadRecord
from batchserver.imaging import Picture, stack_images, steps
from batchserver.imaging.decode import SharedImage
from batchserver.imaging.numbers import moved
from batchserver.imaging.picture import BLACK
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.recipe.canvas import Canvas, Move, Size
from batchserver.pipelines.recipe.chain import Chain, Link, require_a_fitting_image, size_after
from batchserver.pipelines.recipe.entry import FieldNames, Preparing, Sampling
from batchserver.pipelines.recipe.geometry import FillBucket
from batchserver.pipelines.recipe.image_files import LABEL_DTYPES, ImageFileEntry, shared_file
from batchserver.pipelines.recipe.pairs import have_one_shape
from batchserver.pipelines.recipe.reports import Placement
from batchserver.pipelines.recipe.step import PlannedSize, Step
from batchserver.pipelines.recipe.tensors import Patchify

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe

MAX_VIEWS = 256
_VIEWS_ON_A_SHEET = 8
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_NO_DRAWS = Draws()


class PictureEntry(ImageFileEntry):
    """An image, or a clip, each of whose frames goes through the steps as an image does."""

    kept_stages: ClassVar[tuple[type[Step], ...]] = (Step,)
    """Those that `prepare` may take."""

    views: int | None = Field(default=None, ge=1, le=MAX_VIEWS)
    """Run the steps this many times, with other draws, and stack the results on a new axis."""
    channels_last: bool = False

    @model_validator(mode="after")
    def _check(self) -> "PictureEntry":
        chain = self._chains[False]
        if chain.normalize:
            if self.dtype != "float32":
                raise ValueError(f"normalize gives floats; remove it, or `dtype: {self.dtype}`")
            for key in ("mean", "std"):
                if len(getattr(chain.normalize, key)) not in (1, self.channels):
                    raise ValueError(f"normalize.{key}: give one number, or one a channel ({self.channels})")
        if chain.patchify and self.channels_last:
            raise ValueError("patchify has a layout of its own; remove channels_last")
        for key in ("interpolation", "fill"):
            if getattr(self, key) is not None and not self.follows:
                raise ValueError(f"{key} is for an entry that `follows`; give it to the step instead")
        if self.follows and self.views:
            raise ValueError(f"it has the views of {self.follows}, which it follows; remove `views`")
        return self

    @property
    def patchify(self) -> Patchify | None:
        return self._chains[False].patchify

    @property
    def fills_bucket(self) -> bool:
        return any(isinstance(step, FillBucket) for step in self.steps)

    def check(self, recipe: "Recipe") -> None:
        super().check(recipe)
        if self.fills_bucket and not recipe.buckets:
            raise ValueError("fill_bucket needs `buckets` beside `batch`, such as {resolution: 1024}")
        buckets: Sequence[PlannedSize] = recipe.buckets.examples() if recipe.buckets else [None]
        if not all(self.planned_size(recipe, bucket) for bucket in buckets):
            fix = "fill_bucket" if recipe.buckets else "center_crop, random_crop or `resize: [height, width]`"
            raise ValueError(
                f"its steps leave images of different sizes, which cannot be stacked; add {fix}, without `p`"
            )
        if not self.follows:
            require_a_fitting_image(self.steps, buckets[0], recipe.evaluation)

    def planned_size(self, recipe: "Recipe", bucket: PlannedSize) -> PlannedSize:
        """The size of the result for a record of this bucket."""
        size = recipe.images[self.follows].planned_size(recipe, bucket) if self.follows else None
        return size_after(self.steps, size, bucket, recipe.evaluation)

    def views_in(self, recipe: "Recipe") -> int | None:
        return recipe.images[self.follows].views if self.follows else self.views

    def identity(self) -> dict[str, Any]:
        keys = self.model_dump(mode="json", exclude_defaults=True, exclude={"steps"})
        return {**keys, "steps": [step.identity() for step in self.steps]}

    def file_size(self, preparing: Preparing) -> Size:
        """The upright size of the file, which the record must have."""
        field = self.field_of(preparing.record)
        assert field
        image = shared_file(preparing, field)
        preparing.recipe._doubt_a_stale_size(image, preparing.record.metadata)
        return Size(image.height, image.width)

    @abstractmethod
    def prepared_size(self, prepared: dict[str, Any], sampling: Sampling) -> Size:
        """As `prepare` left it."""

    def sample(self, prepared: dict[str, Any], sampling: Sampling) -> np.ndarray | list[np.ndarray]:
        """With views, a list of them."""
        sampling.moves[self.name] = {}
        if views := self.views_in(sampling.recipe):
            return [self._view(prepared, sampling, view) for view in range(views)]
        return self._view(prepared, sampling, 0)

    @abstractmethod
    def _view(self, prepared: dict[str, Any], sampling: Sampling, view: int) -> np.ndarray:
        """uint8 with the channels last, or after steps on floats, float32 with the channels first."""

    def _before_draws(self, picture: Picture, preparing: Preparing) -> Canvas:
        """Take the steps that the cache keeps."""
        recipe = preparing.recipe
        canvas = recipe.canvas(picture, preparing.bucket)
        canvas.holds_labels = self.role.is_mask
        original = canvas.size
        if self.follows:
            leader_size, moves = preparing.geometry[self.follows]
            self._scale_to(leader_size, canvas)
            self._follow(moves, canvas)
        else:
            for step in self._chains[recipe.evaluation].fixed:
                step.apply(canvas, _NO_DRAWS)
        preparing.geometry[self.name] = (original, canvas.moves)
        return canvas

    def _for_reports(self, preparing: Preparing) -> dict[str, Any]:
        if self.name not in preparing.recipe.reported:
            return {}
        original, moves = preparing.geometry[self.name]
        return {"original_size": tuple(original), "placement": tuple(Placement().after(moves))}

    def _after_draws(self, picture: Picture, sampling: Sampling, view: int) -> Canvas:
        """Take the other steps on 8 bits. Each call for a view makes the same draws."""
        chain = self._chains[sampling.recipe.evaluation]
        canvas = sampling.recipe.canvas(picture, sampling.bucket)
        canvas.holds_labels = self.role.is_mask
        if self.follows:
            self._follow(sampling.moves[self.follows][view], canvas)
            for step in chain.fixed:
                step.apply(canvas, _NO_DRAWS)
        for step, draws in self._taken(chain.drawn, sampling.visit, view):
            step.apply(canvas, draws)
        sampling.moves[self.name][view] = canvas.moves
        return canvas

    def _after_normalize(self, image: np.ndarray, sampling: Sampling, view: int) -> np.ndarray:
        """From uint8 `[H, W, 3]` to float32 `[C, H, W]`, through the steps on floats."""
        return self._on_floats(self._widened(image), sampling, view)

    def _widened(self, image: np.ndarray) -> np.ndarray:
        """Normalized float32 `[C, H, W]`, from uint8 `[H, W, 3]`."""
        return self._pixels(self._stacked_images([image], channels_last=False), channel_axis=1).widen()[0]

    def _on_floats(self, values: np.ndarray, sampling: Sampling, view: int) -> np.ndarray:
        for step, draws in self._taken(
            self._chains[sampling.recipe.evaluation].on_floats, sampling.visit, view
        ):
            values = step.apply_to_floats(values, draws)
        return values

    def _is_widened(self, image: Any) -> bool:
        """Whether a sample is floats with the channels first. A `map` may have put anything in its place."""
        if self.dtype != "float32" or getattr(image, "dtype", None) != np.float32:
            return False
        return bool(self._chains[False].on_floats) or (image.ndim == 3 and len(image) == self.channels)

    def collate(self, values: list[Any]) -> dict[str, Any]:
        has_views = isinstance(values[0], list)
        images = [view for views in values for view in views] if has_views else values
        patchify = self._chains[False].patchify
        channels_last = self.channels_last or patchify is not None
        is_float = any(map(self._is_widened, images))
        if is_float:
            images = [image if self._is_widened(image) else self._widened(image) for image in images]
            data = default_collate(images, self.name)
            if channels_last:
                data = np.ascontiguousarray(np.moveaxis(data, 1, -1))
        elif self.dtype in LABEL_DTYPES:
            data = default_collate(images, self.name)
            data = np.ascontiguousarray(data if channels_last else np.moveaxis(data, -1, 1), self.dtype)
        else:
            data = self._stacked(images, channels_last)
        if patchify:
            data = patchify.patches(data)
        channel_axis = data.ndim - 1 if channels_last else 1
        if has_views:
            data = data.reshape(len(values), -1, *data.shape[1:])
            channel_axis += 1
        if is_float or self.dtype != "float32":
            return {self.name: data}
        return {self.name: self._pixels(data, channel_axis)}

    def sheet_pictures(
        self, stacked: Any, recipe: "Recipe", size: PlannedSize = None
    ) -> dict[str, list[np.ndarray]]:
        """`size` is that of patchified samples, where the batch tells it."""
        images = self._unstacked(stacked, recipe, size)
        if images is None:
            return {}
        is_grey_mask = self.channels == 1 and (self.role.is_mask or self.interpolation == "nearest")
        if self.dtype in LABEL_DTYPES or (self.dtype == "uint8" and is_grey_mask):
            images = _spread(images)
        return self._panels(np.broadcast_to(images, (*images.shape[:-1], 3)), recipe)

    def _panels(self, images: np.ndarray, recipe: "Recipe") -> dict[str, list[np.ndarray]]:
        if not self.views_in(recipe):
            return {self.name: list(images)}
        shown = range(min(images.shape[1], _VIEWS_ON_A_SHEET))
        return {f"{self.name}[{view}]": list(images[:, view]) for view in shown}

    def _unstacked(self, stacked: Any, recipe: "Recipe", size: PlannedSize) -> np.ndarray | None:
        """uint8 or labels `[..., H, W, C]`. None for patches whose shape the batch does not tell."""
        images = stacked.data if isinstance(stacked, Pixels) else stacked
        chain = self._chains[False]
        if chain.patchify:
            size = size or self.planned_size(recipe, None)
            if size is None:
                return None
            images = self._unpatched(images, chain.patchify, size)
        elif not self.channels_last:
            images = np.moveaxis(images, 2 if self.views_in(recipe) else 1, -1)
        if images.dtype.kind in "iu":
            return images
        if chain.normalize:
            images = images * np.array(chain.normalize.std, np.float32)
            images += np.array(chain.normalize.mean, np.float32)
        return np.rint(np.nan_to_num(images).clip(0, 1) * 255).astype(np.uint8)

    def _unpatched(self, patches: np.ndarray, patchify: Patchify, size: Size) -> np.ndarray:
        return patchify.images(patches, size)

    @cached_property
    def _chains(self) -> dict[bool, Chain]:
        """For training and for evaluation."""
        return {evaluation: Chain(self.steps, evaluation, self.kept_stages) for evaluation in (False, True)}

    def _stored(self, preparing: Preparing) -> Picture:
        field = self.field_of(preparing.record)
        return self._picture_of(None if field is None else self._file(preparing, field), preparing)

    def _picture_of(self, image: SharedImage | None, preparing: Preparing) -> Picture:
        if image is None:
            return Picture.of(self._plain(preparing, np.uint8))
        # Whether a follower could be decoded at reduced size would depend on its leader's steps.
        may_reduce = preparing.recipe.fidelity == "fast" and not self.follows
        picture = Picture.encoded(image, exact=not may_reduce)
        return picture if may_reduce else preparing.recipe.at_fidelity(picture)

    def _plain(self, preparing: Preparing, dtype: type[np.generic]) -> np.ndarray:
        """The pixels that `default` stands for."""
        size: PlannedSize
        if self.follows:
            size, _ = preparing.geometry[self.follows]
        else:
            size = self.planned_size(preparing.recipe, preparing.bucket)
        assert size
        return np.broadcast_to(np.array(self.default, dtype), (*size, 3))

    def _scale_to(self, size: Size, canvas: Canvas) -> None:
        own = canvas.size
        if own == size:
            return
        if not have_one_shape(own, size):
            raise BadRecord(
                f"{self.name} has the size {list(own)} and {self.follows} has {list(size)}, "
                "so their aspect ratios disagree and they cannot be aligned"
            )
        canvas.move(steps.Resize(*size, self.interpolation or "bicubic"))

    def _follow(self, moves: Sequence[Move], canvas: Canvas) -> None:
        for move in moves:
            step: Any = move.requested
            if self.interpolation and hasattr(step, "filter"):
                step = dataclasses.replace(step, filter=self.interpolation)
            if self._own_fill and hasattr(step, "fill"):
                step = dataclasses.replace(step, fill=self._own_fill)
            canvas.move(step)

    @cached_property
    def _own_fill(self) -> tuple[int, int, int] | None:
        """The colour that pads a photograph would be an invented label or depth, so data is padded with 0."""
        return self.fill or (BLACK if self.role.is_data else None)

    def _taken(self, links: Sequence[Link], visit: Visit, view: int) -> Iterator[tuple[Step, Draws]]:
        """The stages that run at this visit, each with its draws."""
        for link in links:
            draws = self.draws(visit, f"{link.key}/{view}")
            if link.p == 1 or draws.chance(link.p):
                for stage in link.stages:
                    yield stage, draws

    def _stacked(self, values: list[np.ndarray], channels_last: bool) -> np.ndarray:
        """uint8, from what `_view` gave."""
        return self._stacked_images(values, channels_last)

    def _stacked_images(self, images: list[np.ndarray], channels_last: bool) -> np.ndarray:
        if self.channels == 3:
            return stack_images(images, channels_first=not channels_last)
        grey = default_collate([np.asarray(Image.fromarray(each).convert("L")) for each in images], self.name)
        return np.expand_dims(grey, -1 if channels_last else 1)

    def _pixels(self, data: np.ndarray, channel_axis: int) -> Pixels:
        normalize = self._chains[False].normalize
        if normalize is None:
            return Pixels(data, channel_axis=channel_axis)
        # Along a patch, the channels repeat.
        length = data.shape[channel_axis]
        mean = normalize.mean * (length // len(normalize.mean))
        std = normalize.std * (length // len(normalize.std))
        return Pixels(data, mean, std, channel_axis)


class ImageEntry(PictureEntry):
    kind: ClassVar[str] = "image"
    label_dtype: ClassVar[str] = "int64"

    image: FieldNames

    @model_validator(mode="after")
    def _check_patches(self) -> "ImageEntry":
        if self.patchify and self.patchify.frames != 1:
            raise ValueError("patchify.frames is for a `video` entry, which takes images too; remove it")
        return self

    def prepare(self, preparing: Preparing) -> dict[str, Any]:
        recipe = preparing.recipe
        field = self.field_of(preparing.record)
        file = None if field is None else self._file(preparing, field)
        if self.dtype in LABEL_DTYPES or (file and file.has_deep_numbers and self._keeps_precision):
            return self._prepare_numbers(file, preparing)
        canvas = self._before_draws(self._picture_of(file, preparing), preparing)
        if canvas.moves and self.views_in(recipe):
            canvas.pixels()  # Or each view would compute its part of them again.

        # Entries that have done nothing to a field yet, such as DINO's two, share one picture in the cache.
        key = f"entry {self.name}"
        if field and not self.follows and not self._has_own_decoding:
            key = f"field {field} {self.palette} {self._fixed_identities[recipe.evaluation]}"
        preparing.pictures.setdefault(key, canvas.picture())
        return {"picture": key, **self._for_reports(preparing)}

    @cached_property
    def _keeps_precision(self) -> bool:
        """Whether a file of more than 8 bits is served in full. The steps on colours need 8 bits."""
        return self.dtype == "float32" and self.palette in (None, "values") and not self.steps_on_levels

    def _prepare_numbers(self, file: SharedImage | None, preparing: Preparing) -> dict[str, Any]:
        numbers = file.numbers() if file else self._plain(preparing, np.int32)[..., : self.channels]
        canvas = self._before_draws(_blank(numbers, preparing.recipe), preparing)
        return {"numbers": np.ascontiguousarray(_moved(numbers, canvas)), **self._for_reports(preparing)}

    def prepared_size(self, prepared: dict[str, Any], sampling: Sampling) -> Size:
        if "numbers" in prepared:
            return Size(*prepared["numbers"].shape[:2])
        picture = sampling.pictures[prepared["picture"]]
        return Size(picture.height, picture.width)

    def _view_of_numbers(self, numbers: np.ndarray, sampling: Sampling, view: int) -> np.ndarray:
        """Labels `[H, W, C]`, or normalized float32 `[C, H, W]`."""
        numbers = _moved(numbers, self._after_draws(_blank(numbers, sampling.recipe), sampling, view))
        shape = (*numbers.shape[:2], self.channels)
        if self.dtype in LABEL_DTYPES:
            return np.array(np.broadcast_to(numbers[..., : self.channels], shape), self.dtype, order="C")
        if numbers.shape[2] > self.channels:
            numbers = (numbers * _LUMA).sum(axis=2, keepdims=True)
        values = np.array(np.moveaxis(np.broadcast_to(numbers, shape), -1, 0), order="C")
        if normalize := self._chains[False].normalize:
            values -= np.array(normalize.mean, np.float32)[:, None, None]
            values /= np.array(normalize.std, np.float32)[:, None, None]
        return self._on_floats(values, sampling, view)

    def _view(self, prepared: dict[str, Any], sampling: Sampling, view: int) -> np.ndarray:
        if "numbers" in prepared:
            return self._view_of_numbers(prepared["numbers"], sampling, view)
        image = self._after_draws(sampling.pictures[prepared["picture"]], sampling, view).pixels()
        if self._chains[sampling.recipe.evaluation].on_floats:
            return self._after_normalize(image, sampling, view)
        return image

    @cached_property
    def _fixed_identities(self) -> dict[bool, str]:
        return {
            evaluation: json.dumps([[type(step).__name__, step.identity()] for step in chain.fixed])
            for evaluation, chain in self._chains.items()
        }


def _blank(numbers: np.ndarray, recipe: "Recipe") -> Picture:
    """A picture of the array's size that takes no memory, and is never rendered."""
    return recipe.at_fidelity(Picture.of(np.broadcast_to(np.uint8(0), (*numbers.shape[:2], 3))))


def _moved(numbers: np.ndarray, canvas: Canvas) -> np.ndarray:
    for move in canvas.moves:
        numbers = moved(numbers, move.step)
    return numbers


def _spread(labels: np.ndarray) -> np.ndarray:
    """Evenly spaced levels for the labels that occur, since 1 and 2 look as black as 0."""
    present = np.unique(labels)
    if len(present) == 1:
        return labels.clip(0, 255).astype(np.uint8)
    return np.linspace(0, 255, len(present)).astype(np.uint8)[np.searchsorted(present, labels)]
