"""Image entries, and all that video entries share with them.

The bytes of an entry depend on its own field, steps and draws, and on the geometry of an entry that it
follows. They do not depend on the cache: `prepare` may decode at reduced size, where a resize comes first,
but `sample` always starts from exactly the pixels that the cache would have kept.
"""

import dataclasses
import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from PIL import Image
from pydantic import Field, SerializeAsAny, field_validator, model_validator

from batchproto.values import Pixels
from batchserver.core.doubts import note_doubt
from batchserver.core.draws import Draws, Visit
from batchserver.core.errors import BadRecord
from batchserver.core.records import IMAGE_FIELDS
from batchserver.imaging import Picture, stack_images, steps
from batchserver.imaging.decode import EncodedImage
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.recipe.canvas import Canvas, Move, Size
from batchserver.pipelines.recipe.chain import Chain, Link, require_a_fitting_image, size_after
from batchserver.pipelines.recipe.entry import Entry, FieldNames, Preparing, Sampling
from batchserver.pipelines.recipe.geometry import RANDOM_MOVES, FillBucket, InterpolationName
from batchserver.pipelines.recipe.reports import Placement
from batchserver.pipelines.recipe.step import Fill, PlannedSize, Step, parse_steps
from batchserver.pipelines.recipe.tensors import Patchify

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe

MAX_VIEWS = 256
_VIEWS_ON_A_SHEET = 8
_RATIO_TOLERANCE = 0.01
_NO_DRAWS = Draws()


class PictureEntry(Entry):
    """An image, or a clip, each of whose frames goes through the steps as an image does."""

    kept_stages: ClassVar[tuple[type[Step], ...]] = (Step,)
    """Those that `prepare` may take."""

    steps: tuple[SerializeAsAny[Step], ...] = ()
    views: int | None = Field(default=None, ge=1, le=MAX_VIEWS)
    """Run the steps this many times, with other draws, and stack the results on a new axis."""
    follows: str | None = None
    """The entry whose geometry this one takes before its own steps."""
    interpolation: InterpolationName | None = None
    """In place of the interpolation of the steps that it follows: `nearest` for a mask."""
    fill: Fill | None = None
    """In place of the fill of the steps that it follows."""
    palette: Literal["colors", "indices"] | None = None
    """`indices` gives a mask's stored numbers. Without it, colours, which may be doubtful for one channel."""
    default: Fill | None = None
    dtype: Literal["float32", "uint8"] = "float32"
    channels: Literal[1, 3] = 3
    channels_last: bool = False

    @field_validator("steps", mode="before")
    @classmethod
    def _parse_steps(cls, written: Any) -> Any:
        return parse_steps(written, Step)

    @model_validator(mode="after")
    def _check(self) -> "PictureEntry":
        chain = self._chains[False]
        if chain.normalize:
            if self.dtype == "uint8":
                raise ValueError("normalize gives floats; remove it, or `dtype: uint8`")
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

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """`image` also stands for the names that an image has in a tar."""
        groups = (IMAGE_FIELDS if name == "image" else (name,) for name in getattr(self, self.kind))
        return tuple(dict.fromkeys(name for group in groups for name in group))

    @property
    def leader(self) -> str | None:
        return self.follows

    @property
    def patchify(self) -> Patchify | None:
        return self._chains[False].patchify

    @property
    def fills_bucket(self) -> bool:
        return any(isinstance(step, FillBucket) for step in self.steps)

    @property
    def moves_at_random(self) -> bool:
        """Whether, in training, it draws a crop or a flip of its own."""
        stages = (stage for step in self.steps if step.p for stage in step.stages(evaluation=False))
        return any(isinstance(stage, RANDOM_MOVES) and stage.is_random for stage in stages)

    def check(self, recipe: "Recipe") -> None:
        if self.follows:
            leader = recipe.image_entry(self.follows, "follows")
            if leader.follows:
                raise ValueError(f"follows: {self.follows} follows too; name an entry that follows none")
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
        image = preparing.image(field)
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
        chain = self._chains[sampling.recipe.evaluation]
        values = self._pixels(self._stacked_images([image], channels_last=False), channel_axis=1).widen()[0]
        for step, draws in self._taken(chain.on_floats, sampling.visit, view):
            values = step.apply_to_floats(values, draws)
        return values

    def collate(self, values: list[Any]) -> dict[str, Any]:
        has_views = isinstance(values[0], list)
        images = [view for views in values for view in views] if has_views else values
        patchify = self._chains[False].patchify
        channels_last = self.channels_last or patchify is not None
        is_float = self._chains[False].on_floats and getattr(images[0], "dtype", None) == np.float32
        if is_float:
            data = default_collate(images, self.name)
            if channels_last:
                data = np.ascontiguousarray(np.moveaxis(data, 1, -1))
        else:
            data = self._stacked(images, channels_last)
        if patchify:
            data = patchify.patches(data)
        channel_axis = data.ndim - 1 if channels_last else 1
        if has_views:
            data = data.reshape(len(values), -1, *data.shape[1:])
            channel_axis += 1
        if is_float or self.dtype == "uint8":
            return {self.name: data}
        return {self.name: self._pixels(data, channel_axis)}

    def sheet_pictures(
        self, stacked: Any, recipe: "Recipe", size: PlannedSize = None
    ) -> dict[str, list[np.ndarray]]:
        """`size` is that of patchified samples, where the batch tells it."""
        images = self._unstacked(stacked, recipe, size)
        if images is None:
            return {}
        if self.dtype == "uint8" and self.channels == 1 and self.interpolation == "nearest":
            images = _spread(images)
        return self._panels(np.broadcast_to(images, (*images.shape[:-1], 3)), recipe)

    def _panels(self, images: np.ndarray, recipe: "Recipe") -> dict[str, list[np.ndarray]]:
        if not self.views_in(recipe):
            return {self.name: list(images)}
        shown = range(min(images.shape[1], _VIEWS_ON_A_SHEET))
        return {f"{self.name}[{view}]": list(images[:, view]) for view in shown}

    def _unstacked(self, stacked: Any, recipe: "Recipe", size: PlannedSize) -> np.ndarray | None:
        """uint8 `[..., H, W, C]`. None for patches of a bucket, whose shape the batch does not tell."""
        images = stacked.data if isinstance(stacked, Pixels) else stacked
        chain = self._chains[False]
        if chain.patchify:
            size = size or self.planned_size(recipe, None)
            if size is None:
                return None
            images = self._unpatched(images, chain.patchify, size)
        elif not self.channels_last:
            images = np.moveaxis(images, 2 if self.views_in(recipe) else 1, -1)
        if images.dtype == np.uint8:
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
        if field is None:
            return self._plain(preparing)
        image = preparing.image(field, palette_indices=self.palette == "indices")
        if self.channels == 1 and self.palette is None:
            self._doubt_lost_labels(image)
        # Whether a follower could be decoded at reduced size would depend on its leader's steps.
        may_reduce = preparing.recipe.fidelity == "fast" and not self.follows
        picture = Picture.encoded(image, exact=not may_reduce)
        return picture if may_reduce else preparing.recipe.at_fidelity(picture)

    def _doubt_lost_labels(self, image: EncodedImage) -> None:
        fix = "give the entry `palette: indices` for the labels, or `palette: colors` if this is meant"
        if image.has_palette:
            note_doubt(f"palette images that {self.name} serves as the brightness of their colours", fix)
        elif self.interpolation == "nearest" and image.is_deep_grey:
            note_doubt(f"16- or 32-bit images that {self.name} scales to 8 bits, as pictures", fix)
        elif self.interpolation == "nearest" and image.has_alpha:
            note_doubt(f"images with transparency that {self.name} lays over the background", fix)

    def _plain(self, preparing: Preparing) -> Picture:
        """What `default` stands for."""
        size: PlannedSize
        if self.follows:
            size, _ = preparing.geometry[self.follows]
        else:
            size = self.planned_size(preparing.recipe, preparing.bucket)
        assert size
        return Picture.of(np.broadcast_to(np.array(self.default, np.uint8), (*size, 3)))

    def _scale_to(self, size: Size, canvas: Canvas) -> None:
        own = canvas.size
        if own == size:
            return
        narrower, wider = sorted((own.width * size.height, size.width * own.height))
        if wider > narrower * (1 + _RATIO_TOLERANCE):
            raise BadRecord(
                f"{self.name} has the size {list(own)} and {self.follows} has {list(size)}, "
                "so their aspect ratios disagree and they cannot be aligned"
            )
        canvas.move(steps.Resize(*size, self.interpolation or "bicubic"))

    def _follow(self, moves: Sequence[Move], canvas: Canvas) -> None:
        for move in moves:
            step: Any = move.step
            if self.interpolation and hasattr(step, "filter"):
                step = dataclasses.replace(step, filter=self.interpolation)
            if self.fill and hasattr(step, "fill"):
                step = dataclasses.replace(step, fill=self.fill)
            canvas.move(step)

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

    image: FieldNames

    @model_validator(mode="after")
    def _check_patches(self) -> "ImageEntry":
        if self.patchify and self.patchify.frames != 1:
            raise ValueError("patchify.frames is for a `video` entry, which takes images too; remove it")
        return self

    def prepare(self, preparing: Preparing) -> dict[str, Any]:
        recipe = preparing.recipe
        canvas = self._before_draws(self._stored(preparing), preparing)
        if canvas.moves and self.views_in(recipe):
            canvas.pixels()  # Or each view would compute its part of them again.

        # Entries that have done nothing to a field yet, such as DINO's two, share one picture in the cache.
        key = f"entry {self.name}"
        field = self.field_of(preparing.record)
        if field and not self.follows:
            key = f"field {field} {self.palette} {self._fixed_identities[recipe.evaluation]}"
        preparing.pictures.setdefault(key, canvas.picture())
        return {"picture": key, **self._for_reports(preparing)}

    def prepared_size(self, prepared: dict[str, Any], sampling: Sampling) -> Size:
        picture = sampling.pictures[prepared["picture"]]
        return Size(picture.height, picture.width)

    def _view(self, prepared: dict[str, Any], sampling: Sampling, view: int) -> np.ndarray:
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


def _spread(labels: np.ndarray) -> np.ndarray:
    """Evenly spaced levels for the labels that occur, since 1 and 2 look as black as 0."""
    present = np.unique(labels)
    if len(present) == 1:
        return labels
    levels = np.zeros(256, np.uint8)
    levels[present] = np.linspace(0, 255, len(present))
    return levels[labels]
