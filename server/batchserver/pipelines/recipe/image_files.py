"""The part of an image or video entry that decides what its file means, and how that file is opened.

A file holds a picture, measurements such as depth, or labels. Only pictures are converted to sRGB and laid
over the background, and labels are never blended. The key `palette` states which it is. Without that key, an
entry that accompanies another file is taken for data if it has one channel, takes the nearest pixel, or finds
a grey file. All other entries are pictures.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import SerializeAsAny, WrapValidator, field_validator, model_validator

from batchserver.core.records import IMAGE_FIELDS
from batchserver.imaging.decode import Content, SharedImage
from batchserver.imaging.picture import BLACK
from batchserver.pipelines.image_pipeline import ValueRange
from batchserver.pipelines.recipe.entry import Entry, Preparing
from batchserver.pipelines.recipe.geometry import MOVES, InterpolationName
from batchserver.pipelines.recipe.pairs import Orientation, Pose, turn_to_match
from batchserver.pipelines.recipe.step import Fill, Step, parse_steps
from batchserver.pipelines.recipe.tensors import Normalize, Patchify

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe

LABEL_DTYPES = ("int32", "int64")
_WARPING_STEPS = ("rand_augment", "trivial_augment_wide")


def _allow_any_label(value: Any, as_colour: Callable[[Any], Any]) -> Any:
    return (value,) * 3 if type(value) is int and abs(value) < 2**31 else as_colour(value)


FillOrLabel = Annotated[Fill, WrapValidator(_allow_any_label)]
"""A colour, or for a label type also a number outside 0 to 255, such as -100."""


class Role(NamedTuple):
    """What the rest of the recipe shows about an entry."""

    is_companion: bool = False
    """Its file accompanies another, as a mask or a condition accompanies a photograph."""
    is_data: bool = False
    """None of its files is a picture."""
    is_mask: bool = False
    """Its pixels are labels."""
    partners: tuple[str, ...] = ()
    """The entries of other files with which it shares its geometry through `follows`."""
    neighbours: tuple[str, ...] = ()
    """The entries of other files for which the config does not say whether they are related to it."""
    corrections: tuple[str, ...] = ()


class ImageFileEntry(Entry):
    label_dtype: ClassVar[str] = "uint8"
    """The default `dtype` under `palette: indices`."""

    steps: tuple[SerializeAsAny[Step], ...] = ()
    follows: str | None = None
    """The entry whose geometry this one takes before its own steps."""
    interpolation: InterpolationName | None = None
    """In place of the interpolation of the steps that it follows."""
    fill: FillOrLabel | None = None
    """In place of the fill of the steps that it follows."""
    palette: Content | None = None
    """What the file holds: `colors` for a picture, `values` for measurements, `indices` for labels."""
    value_range: ValueRange | None = None
    """In place of the pipeline's."""
    orientation: Orientation | None = None
    """How a file without an orientation tag lies beside a turned partner, if the sizes do not show it."""
    default: FillOrLabel | None = None
    dtype: Literal["float32", "uint8", "int32", "int64"] = "float32"
    channels: Literal[1, 3] = 3
    _role: Role = Role()

    @field_validator("steps", mode="before")
    @classmethod
    def _parse_steps(cls, written: Any) -> Any:
        return parse_steps(written, Step)

    @model_validator(mode="before")
    @classmethod
    def _give_labels_an_integer_type(cls, written: Any) -> Any:
        """As floats, labels would be divided by 255. That is left to entries that ask for floats."""
        if not isinstance(written, Mapping) or written.get("palette") != "indices" or "dtype" in written:
            return written
        steps = written.get("steps")
        if isinstance(steps, list | tuple) and any(
            isinstance(s, Mapping) and "normalize" in s for s in steps
        ):
            return written
        return {**written, "dtype": cls.label_dtype}

    @model_validator(mode="after")
    def _check_content(self) -> "ImageFileEntry":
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
        if self.holds_labels and self.interpolation not in (None, "nearest"):
            raise ValueError(
                f"`interpolation: {self.interpolation}` would blend the labels; remove it, "
                "or write `palette: values` if the file holds measurements"
            )
        if self.holds_labels and self.value_range:
            raise ValueError("labels are served as they are stored; remove value_range")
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
    def holds_labels(self) -> bool:
        """Whether its own keys say that it is a mask."""
        return self.palette == "indices" or self.dtype in LABEL_DTYPES

    @cached_property
    def role(self) -> Role:
        """It is known once `check` has run."""
        return self._role

    @cached_property
    def steps_on_levels(self) -> list[Step]:
        """The steps that read or change 8-bit levels, and do not only move them."""
        steps = []
        for step in self.steps:
            if isinstance(step, Normalize | Patchify):
                break
            if not isinstance(step, MOVES):
                steps.append(step)
        return steps

    @property
    def moves_at_random(self) -> bool:
        """Whether, in training, it draws a geometry or a time of its own."""
        return _draws_geometry(self.steps)

    def corrections(self) -> tuple[str, ...]:
        """Names each way in which an earlier release's output was wrong for this entry."""
        return self.role.corrections

    def check(self, recipe: "Recipe") -> None:
        if self.follows:
            leader = recipe.image_entry(self.follows, "follows")
            if leader.follows:
                raise ValueError(f"follows: {self.follows} follows too; name an entry that follows none")
        self._role = role = self._role_in(recipe.images)
        if role.is_mask:
            self._check_steps_keep_labels()
        if not recipe.evaluation:
            for name in role.neighbours:
                self._check_moves_with(recipe.images[name], recipe.images)

    def _role_in(self, entries: Mapping[str, "ImageFileEntry"]) -> Role:
        others = [other for other in entries.values() if set(other.fields).isdisjoint(self.fields)]
        group = self.follows or self.name
        partners = tuple(other.name for other in others if (other.follows or other.name) == group)
        neighbours = [other for other in others if not (self._states_follows or other._states_follows)]
        if self.follows:
            is_companion = self.follows in partners
            takes_nearest = is_companion and self.interpolation == "nearest"
        else:
            is_first = next(iter(entries)) == self.name
            is_beside_colour = self.channels == 1 and any(other.channels == 3 for other in others)
            is_companion = bool(neighbours) and (not is_first or is_beside_colour)
            takes_nearest = self.channels == 1 and _filters(self.steps) == {"nearest"}

        is_inferred = self.palette is None and (takes_nearest or (is_companion and self.channels == 1))
        is_mask = self.holds_labels or (
            is_inferred and takes_nearest and self.channels == 1 and self.dtype == "uint8"
        )
        is_data = is_mask or is_inferred or self.palette == "values"

        corrections = []
        if self.palette == "indices":
            corrections.append("masks give their stored numbers, whatever their depth or transparency")
        if is_inferred:
            corrections.append("masks and depth maps are not read as pictures")
        was_blended = _filters(self.steps) - {"nearest"} or (self.follows and not self.interpolation)
        if is_mask and was_blended:
            corrections.append("labels are not blended")
        followed = entries[self.follows].steps if self.follows and self.fill is None else ()
        if is_data and any(getattr(step, "fill", BLACK) != BLACK for step in followed):
            corrections.append("masks and depth maps are padded with zeros")
        names = tuple(other.name for other in neighbours)
        return Role(is_companion, is_data, is_mask, partners, names, tuple(corrections))

    @property
    def _states_follows(self) -> bool:
        """`follows: null` states that an entry is unrelated to the others."""
        return "follows" in self.model_fields_set

    def _check_steps_keep_labels(self) -> None:
        for step in self.steps_on_levels:
            # Erasing writes one label, and a user's own step may renumber them.
            if step.name != "random_erasing" and ":" not in step.name:
                raise ValueError(
                    f"{step.name} would change the labels; give it to the photograph's entry, and let this "
                    "entry follow that one"
                )
            if self.dtype in LABEL_DTYPES:
                raise ValueError(
                    f"{step.name} works on 8 bits; write `dtype: uint8`, or do its work in `map`"
                )

    def _check_moves_with(self, other: "ImageFileEntry", entries: Mapping[str, "ImageFileEntry"]) -> None:
        """Refuse the later of two entries that may be a pair, if chance would move one without the other."""
        names = list(entries)
        if names.index(other.name) > names.index(self.name):
            return
        if self.kind == other.kind:
            moves_apart = self.moves_at_random or other.moves_at_random
        else:
            moves_apart = _draws_geometry(self.steps) or _draws_geometry(other.steps)
        if moves_apart:
            raise ValueError(
                f"random steps would crop or flip it apart from {other.name}. If the two are a pair, write "
                f"`follows: {other.name}` in place of this entry's geometric steps; if they are unrelated, "
                "write `follows: null`"
            )

    def _file(self, preparing: Preparing, field: str) -> SharedImage:
        """The field's image, to be decoded as this entry needs it."""
        file = shared_file(preparing, field)
        if not self._has_own_decoding:
            return file
        content = self._content_of(file)
        # The brightness of a palette's colours would pass for labels, and so would that of a coloured mask.
        must_be_grey = self.channels == 1 and (
            self.role.is_mask or (file.has_palette and self.role.is_data and self.palette is None)
        )
        decoding = file.decoding._replace(
            content=content,
            must_be_grey=must_be_grey,
            value_range=self.value_range or file.decoding.value_range,
            orientation=self._turn_of(field, content != "colors", preparing),
        )
        if decoding == file.decoding:
            return file
        key = ("image", field, decoding)
        if key not in preparing.shared:
            preparing.shared[key] = file.with_decoding(decoding)
        return preparing.shared[key]

    @cached_property
    def _has_own_decoding(self) -> bool:
        return self.role != Role() or self.value_range is not None

    def _content_of(self, file: SharedImage) -> Content:
        if self.holds_labels:
            return "indices"
        if self.palette:
            return self.palette
        copies_levels = self.role.is_data and self.interpolation == "nearest" and self.dtype == "uint8"
        if (self.role.is_mask and file.has_palette) or (
            (self.role.is_mask or copies_levels) and file.is_deep_grey
        ):
            return "indices"
        return "values" if self.role.is_data or (self.role.is_companion and file.is_grey) else "colors"

    def _turn_of(self, field: str, is_data: bool, preparing: Preparing) -> int:
        """The EXIF number of the turn that aligns the field's file with the files of its partners."""
        # Two photographs that do not follow each other may be unrelated, but a mask belongs to its neighbour.
        names = self.role.partners + (self.role.neighbours if is_data else ())
        return turn_to_match(self.name, _pose(field, preparing), _poses(names, preparing), self.orientation)


def shared_file(preparing: Preparing, field: str) -> SharedImage:
    """The field's image as a picture. It is opened and decoded once for all entries."""
    key = ("image", field)
    if key not in preparing.shared:
        preparing.shared[key] = SharedImage(field, preparing.record.first(field), preparing.recipe._decoding)
    return preparing.shared[key]


def _pose(field: str, preparing: Preparing) -> Pose:
    if probe := preparing.record.metadata.get("videos", {}).get(field):
        return Pose(probe["height"], probe["width"], probe["orientation"])
    file = shared_file(preparing, field)
    return Pose(file.height, file.width, file.orientation)


def _poses(names: Sequence[str], preparing: Preparing) -> Iterator[tuple[str, Pose]]:
    for name in names:
        field = preparing.recipe.images[name].field_of(preparing.record)
        if field is not None:
            yield name, _pose(field, preparing)


def _filters(steps: Sequence[Step]) -> set[str]:
    """The interpolations with which these steps resize."""
    resizing = (step for step in steps if isinstance(step, MOVES))
    filters = {
        getattr(step, "interpolation", "bicubic" if step.name == "adm_crop" else "") for step in resizing
    }
    return filters - {""}


def _draws_geometry(steps: Sequence[Step]) -> bool:
    moves = (step for step in steps if step.p and (isinstance(step, MOVES) or step.name in _WARPING_STEPS))
    return any(
        step.p < 1 or any(stage.is_random for stage in step.stages(evaluation=False)) for step in moves
    )
