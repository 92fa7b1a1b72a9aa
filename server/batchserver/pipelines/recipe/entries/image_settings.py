"""The config keys that image and video entries share, with their validation.

Everything here follows from the config alone. `pictures.py` has the subclass that processes records.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field, WrapValidator, model_validator

from batchserver.core.records import IMAGE_FIELDS
from batchserver.core.settings import suggest
from batchserver.imaging.decode import Content
from batchserver.pipelines.image_pipeline import ValueRange
from batchserver.pipelines.recipe.arguments import Fill, InterpolationName
from batchserver.pipelines.recipe.entry import Entry
from batchserver.pipelines.recipe.step import ImageSteps, PlannedSize, Step
from batchserver.pipelines.recipe.steps.geometry import FillBucket, GeometricStep
from batchserver.pipelines.recipe.steps.schedule import StepSchedule, require_some_image_fits, size_after
from batchserver.pipelines.recipe.steps.tensors import Normalize, Patchify

MAX_VIEWS = 256
LABEL_DTYPES = ("int32", "int64")
"""The dtypes that are only for labels. An entry of `uint8` may hold labels too."""


def _allow_any_label(value: Any, as_colour: Callable[[Any], Any]) -> Any:
    return (value,) * 3 if type(value) is int and abs(value) < 2**31 else as_colour(value)


FillOrLabel = Annotated[Fill, WrapValidator(_allow_any_label)]
"""A colour. With one of `LABEL_DTYPES`, it may also be a number outside 0 to 255, such as -100."""
Orientation = Literal["stored", "upright"]


class ImageSettings(Entry):
    label_dtype: ClassVar[str] = "uint8"
    """The default `dtype` with `palette: indices`."""
    cacheable_steps: ClassVar[type[Step]] = Step
    """Only steps of this class may run in `prepare`."""
    serves_pixels: ClassVar[bool] = True
    """False if the batch holds a model's outputs instead."""

    steps: ImageSteps = ()
    """The transforms. They must leave all images of a batch the same size."""
    follows: str | None = None
    """Repeat the resizes, crops and flips of this other entry, before any `steps` of its own."""
    interpolation: InterpolationName | None = None
    """Replaces the interpolation of the followed steps."""
    fill: FillOrLabel | None = None
    """Replaces the padding colour of the followed steps. For a mask, use the label that the loss ignores.

    For masks and measurements, the default is 0.
    """
    palette: Content | None = None
    """What the file holds: `colors` for a picture, `values` for measurements such as depth, or `indices` for
    labels.

    The labels of a palette image are its indices, those of a 1-bit image are 0 and 1, and those of a grey
    image are its unscaled values. An RGB mask gives three numbers, which must be equal with `channels: 1`.
    A fraction, or a label that `dtype` cannot hold, makes the record bad. With `dtype: float32`, labels are
    divided by 255. `image_roles.py` has the rules for an entry without this key.
    """
    value_range: ValueRange | None = None
    """Replaces the pipeline's `value_range`."""
    orientation: Orientation | None = None
    """Whether a mask was drawn over the `stored` or the `upright` photograph."""
    default: FillOrLabel | None = None
    """A level or `[R, G, B]`. A record without the field gets a plain image of this colour."""
    dtype: Literal["float32", "uint8", "int32", "int64"] = "float32"
    """`uint8` gives the unscaled levels. `int32` and `int64` are for labels."""
    channels: Literal[1, 3] = 3
    """With 1, the result is converted to grey, as by Pillow's `convert("L")`."""
    views: int | None = Field(default=None, ge=1, le=MAX_VIEWS)
    """Run the steps this many times with different draws, which gives `[B, views, C, H, W]`."""
    channels_last: bool = False
    """Serve `[B, H, W, C]`."""

    @model_validator(mode="before")
    @classmethod
    def _give_labels_an_integer_type(cls, written: Any) -> Any:
        """As floats, labels would be divided by 255, so they are floats only if the entry asks for that."""
        if not isinstance(written, Mapping) or written.get("palette") != "indices" or "dtype" in written:
            return written
        steps = written.get("steps")
        if isinstance(steps, list | tuple) and any(
            isinstance(step, Mapping) and "normalize" in step for step in steps
        ):
            return written
        return {**written, "dtype": cls.label_dtype}

    @model_validator(mode="after")
    def _check_labels(self) -> "ImageSettings":
        if self.dtype in LABEL_DTYPES:
            if self.label_dtype not in LABEL_DTYPES:
                raise ValueError(f"a {self.kind} has 8 bits; write `dtype: uint8`")
            if self.palette not in (None, "indices"):
                raise ValueError(
                    f"`dtype: {self.dtype}` is for labels; write `palette: indices`, or remove it"
                )
        for key in ("fill", "default"):
            colour = getattr(self, key)
            if colour and not 0 <= colour[0] <= 255 and self.dtype not in LABEL_DTYPES:
                raise ValueError(
                    f"{key} must be from 0 to 255, unless the entry has labels of `dtype: int64`"
                )
        if self.declares_labels and self.interpolation not in (None, "nearest"):
            raise ValueError(
                f"`interpolation: {self.interpolation}` would blend the labels; remove it, "
                "or write `palette: values` if the file holds measurements"
            )
        if self.declares_labels and self.value_range:
            raise ValueError("labels are served as they are stored; remove value_range")
        return self

    @model_validator(mode="after")
    def _check_steps(self) -> "ImageSettings":
        if self.normalize:
            if self.dtype != "float32":
                raise ValueError(f"normalize gives floats; remove it, or `dtype: {self.dtype}`")
            for key in ("mean", "std"):
                if len(getattr(self.normalize, key)) not in (1, self.channels):
                    raise ValueError(
                        f"normalize.{key}: give one number, or one per channel ({self.channels})"
                    )
        if self.patchify and self.channels_last:
            raise ValueError("patchify has a layout of its own; remove channels_last")
        for key in ("interpolation", "fill"):
            if getattr(self, key) is not None and not self.follows:
                raise ValueError(f"{key} is for an entry that `follows`; give it to the step instead")
        if self.follows and self.views:
            raise ValueError(f"it has the views of {self.follows}, which it follows; remove `views`")
        return self

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The name `image` stands for all of the usual image fields, such as `jpg` and `png`."""
        groups = (IMAGE_FIELDS if name == "image" else (name,) for name in getattr(self, self.kind))
        return tuple(dict.fromkeys(name for group in groups for name in group))

    @cached_property
    def followed(self) -> "ImageSettings | None":
        """The entry that `follows` names."""
        return cast(ImageSettings, self.context.entries[self.follows]) if self.follows else None

    @cached_property
    def view_count(self) -> int | None:
        """The entry's `views`, or its leader's. None means that the result has no axis for views."""
        return (self.followed or self).views

    @property
    def declares_labels(self) -> bool:
        """Whether the entry's own keys say that it is a mask. `ImageRole.is_mask` also infers that."""
        return self.palette == "indices" or self.dtype in LABEL_DTYPES

    @cached_property
    def training_schedule(self) -> StepSchedule:
        """The schedule without `evaluation`. Validators can use it, because it needs no context."""
        return StepSchedule(self.steps, False, self.cacheable_steps)

    @cached_property
    def schedule(self) -> StepSchedule:
        return StepSchedule(self.steps, self.context.evaluation, self.cacheable_steps)

    @cached_property
    def normalize(self) -> Normalize | None:
        return self.training_schedule.normalize

    @cached_property
    def patchify(self) -> Patchify | None:
        return self.training_schedule.patchify

    @property
    def fills_bucket(self) -> bool:
        return any(isinstance(step, FillBucket) for step in self.steps)

    @property
    def has_random_start(self) -> bool:
        """Whether the entry is a video whose clips start at a random time in training."""
        return False

    def colour_steps(self) -> list[Step]:
        """Return the steps that read or change 8-bit levels, as opposed to only moving pixels."""
        steps = []
        for step in self.steps:
            if isinstance(step, Normalize | Patchify):
                break
            if not isinstance(step, GeometricStep):
                steps.append(step)
        return steps

    def identity(self) -> dict[str, Any]:
        keys = self.model_dump(mode="json", exclude_defaults=True, exclude={"steps"})
        return {**keys, "steps": [step.identity() for step in self.steps]}

    def planned_size(self, bucket: PlannedSize) -> PlannedSize:
        """Return the size of the result for a record in `bucket`, or None if the config does not fix it."""
        size = self.followed.planned_size(bucket) if self.followed else None
        return size_after(self.steps, size, bucket, self.context.evaluation)

    def _check_sizes(self) -> None:
        """Require that all samples of a bucket get the same size, so that they can be stacked."""
        buckets = self.context.buckets
        if self.fills_bucket and not buckets:
            raise ValueError("fill_bucket needs `buckets` beside `batch`, such as {resolution: 1024}")
        examples: Sequence[PlannedSize] = buckets.examples() if buckets else [None]
        if not all(self.planned_size(bucket) for bucket in examples):
            fix = "fill_bucket" if buckets else "center_crop, random_crop or `resize: [height, width]`"
            raise ValueError(
                f"its steps leave images of different sizes, which cannot be stacked; add {fix}, without `p`"
            )
        if not self.follows:
            require_some_image_fits(self.steps, examples[0], self.context.evaluation)


def image_entries(entries: Mapping[str, Entry]) -> list[ImageSettings]:
    """Return the image and video entries, in the order of the config."""
    return [entry for entry in entries.values() if isinstance(entry, ImageSettings)]


def find_image_entry(entries: Mapping[str, Entry], name: str, key: str) -> ImageSettings:
    """Return the image or video entry `name`, which the config key `key` refers to, or raise ValueError."""
    entry = entries.get(name)
    if not isinstance(entry, ImageSettings):
        hint = suggest(name, [image.name for image in image_entries(entries)])
        raise ValueError(f"{key}: {name!r} is not an image entry of the batch; {hint}")
    return entry
