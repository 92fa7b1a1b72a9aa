"""A pipeline whose batch the config spells out, entry by entry."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

import numpy as np
from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import BadRecord, BatchServerError
from batchserver.core.packing import Packing
from batchserver.core.records import Needs, Record
from batchserver.core.settings import import_object, suggest
from batchserver.imaging import Picture
from batchserver.pipelines.base import Deferred, ExpectedValue, StandIns, selects_by
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.labels import LabelRange
from batchserver.pipelines.recipe import ENTRY_TYPES, mixing, packs
from batchserver.pipelines.recipe.buckets import Buckets
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.entry import Entry, Preparing, Sampling
from batchserver.pipelines.recipe.images import PictureEntry
from batchserver.pipelines.recipe.reports import Report
from batchserver.pipelines.recipe.step import BatchStep, keyed, parse_steps
from batchserver.pipelines.recipe.text import TextEntry
from batchserver.pipelines.recipe.values import IntegerEntry

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.videos import VideoEntry

MAX_ENTRIES = 256


def _parse_entry(written: Any) -> Entry:
    if not isinstance(written, Mapping):
        raise ValueError("must be a mapping that names a field, such as {image: image} or {text: txt}")
    if "audio" in written:
        raise ValueError("audio is not served; remove it")
    kinds = [key for key in written if key in ENTRY_TYPES]
    if not kinds:
        first = str(next(iter(written), ""))
        raise ValueError(
            f"needs a key that says what it is and names its field; {suggest(first, ENTRY_TYPES)}"
        )
    if len(kinds) > 1:
        raise ValueError(f"cannot be both {kinds[0]} and {kinds[1]}; make them two entries")
    return import_object(ENTRY_TYPES[kinds[0]]).model_validate(written)


class Recipe(ImagePipeline):
    compared_by: ClassVar[StandIns] = {
        "batch": lambda recipe: [[name, entry.identity()] for name, entry in recipe.batch.items()],
        "batch_steps": lambda recipe: [step.identity() for step in recipe.batch_steps] or None,
    }

    batch: dict[str, Annotated[SerializeAsAny[Entry], BeforeValidator(_parse_entry)]] = Field(
        min_length=1, max_length=MAX_ENTRIES
    )
    batch_steps: tuple[SerializeAsAny[BatchStep], ...] = ()
    """Steps on the stacked batch. Evaluation skips them."""
    buckets: Buckets | None = None
    as_tuple: bool = False
    """Give the entries' values in their order, for loops that unpack `images, labels`."""

    @field_validator("batch_steps", mode="before")
    @classmethod
    def _parse_batch_steps(cls, written: Any) -> Any:
        return parse_steps(written, BatchStep)

    @model_validator(mode="after")
    def _check(self) -> "Recipe":
        for name, entry in self.batch.items():
            entry._name = name
        makers: dict[str, str] = {}
        for entry in self._in_order:
            try:
                entry.check(self)
            except ValueError as error:
                raise ValueError(f"batch.{entry.name}: {error}") from None
            for key in entry.keys():  # noqa: SIM118
                if makers.setdefault(key, entry.name) != entry.name:
                    raise ValueError(f"batch: {makers[key]} and {entry.name} both give {key!r}; rename one")
        for step in self.batch_steps:
            try:
                step.check(self.batch)
            except ValueError as error:
                raise ValueError(f"batch_steps: {step.name}: {error}") from None
        if self.buckets and not self._bucket_entry:
            raise ValueError(
                "no entry chooses among `buckets`; add the step fill_bucket to an image that has no `default`"
            )
        return self

    @cached_property
    def _bucket_entry(self) -> PictureEntry | None:
        """The entry whose file's size chooses among `buckets`."""
        for entry in self._in_order:
            if isinstance(entry, PictureEntry) and entry.fills_bucket and entry.default is None:
                return entry
        return None

    @cached_property
    def images(self) -> dict[str, PictureEntry]:
        return {name: entry for name, entry in self.batch.items() if isinstance(entry, PictureEntry)}

    @cached_property
    def _texts_after_map(self) -> list[TextEntry]:
        entries = (entry for entry in self.batch.values() if isinstance(entry, TextEntry))
        return [entry for entry in entries if entry.has_work_after_map] if self.map else []

    @cached_property
    def main_video(self) -> "VideoEntry | None":
        """The entry whose length comes first in a bucket."""
        entries = filter(None, (self._bucket_entry, *self._in_order))
        leaders = (entry for entry in entries if entry.kind == "video" and not entry.leader)
        return cast("VideoEntry | None", next(leaders, None))

    @cached_property
    def reported(self) -> frozenset[str]:
        """The image entries whose sizes or offsets another entry reports."""
        return frozenset(entry.leader for entry in self.batch.values() if isinstance(entry, Report))

    @cached_property
    def _in_order(self) -> list[Entry]:
        """Each entry comes after its leader. A report may be of an image that follows."""
        entries = self.batch.values()
        return sorted(entries, key=lambda entry: (isinstance(entry, Report), entry.leader is not None))

    def image_entry(self, name: str, key: str) -> PictureEntry:
        """The entry that another names under `key`. Raises ValueError if it is no image."""
        if name not in self.images:
            raise ValueError(f"{key}: {name!r} is no image entry of the batch; {suggest(name, self.images)}")
        return self.images[name]

    def at_fidelity(self, picture: Picture) -> Picture:
        """The same pixels, for later steps of the config's fidelity. They never decode at reduced size."""
        return picture.with_settings(self.fidelity == "exact", self.max_image_pixels)

    def canvas(self, picture: Picture, bucket: Size | None) -> Canvas:
        return Canvas(picture, self.fidelity == "exact", self.max_image_pixels, bucket)

    def open(self) -> None:
        super().open()
        for entry in self.batch.values():
            entry.open()

    @property
    def cacheable(self) -> bool:  # type: ignore[override]
        return all(entry.is_cacheable(self.evaluation) for entry in self.batch.values())

    def needs(self) -> Needs:
        own = Needs(image_size=True, sized=self._bucket_entry.fields) if self._bucket_entry else Needs()
        return _merged([own, *(entry.needs() for entry in self.batch.values())])

    def expected_values(self) -> list[ExpectedValue]:
        return [expected for entry in self.batch.values() for expected in entry.expected_values(self)]

    def label_ranges(self) -> list[LabelRange]:
        ranges = [entry.own_range for entry in self.batch.values() if isinstance(entry, IntegerEntry)]
        mixed = () if self.evaluation else mixing.label_ranges(self.batch_steps, self.batch)
        return [*filter(None, ranges), *mixed]

    def explain_missing_field(self, problem: str) -> str:
        askers = [
            f"batch.{name} reads {' or '.join(getattr(entry, entry.kind))}"
            for name, entry in self.batch.items()
            if entry.needs().fields
        ]
        return (
            f"{problem}. In the recipe, {', '.join(askers)}; correct the field's name, "
            "map it with the source's `fields`, or give the entry a `default`"
        )

    def _bucket_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if self.buckets:
            settings = {"recipe_buckets": self.buckets.identity(), "exif_transpose": self.exif_transpose}
        elif size := self._size_of_all_clips:
            settings = {"recipe_clip_size": list(size)}
        of_entries = [entry.selection_identity() for entry in self.batch.values()]
        if any(of_entries):
            settings["recipe_entries"] = [identity for identity in of_entries if identity]
        return settings

    @selects_by(_bucket_settings)
    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...] | None:
        bucket = self._shape(metadata)
        for entry in self.batch.values():
            own = () if entry is self.main_video else entry.bucket(metadata)
            if bucket and own:
                bucket += (0,)  # Or the shapes (2, 3) and (4,) would share a bucket with (2,) and (3, 4).
            bucket += own
        return bucket or None

    def corrections(self) -> list[str]:
        corrections = sorted({each for entry in self.images.values() for each in entry.corrections()})
        if self._texts_after_map:
            corrections.append("captions are dropped and followed after map")
        return corrections

    def check_packing(self, packing: Packing) -> None:
        packs.check_packing(self, packing)

    def bucket_tokens(self, bucket: tuple[int, ...], packing: Packing) -> int:
        return packs.bucket_tokens(self, bucket, packing)

    def _shape(self, metadata: dict[str, Any]) -> tuple[int, ...]:
        """Height and width, after the frames if there is a video. Nothing if all records have one shape."""
        length = (self.main_video.length(metadata),) if self.main_video else ()
        if self.buckets:
            width, height = self.stored_size(metadata)
            return (*length, *self.buckets.of(Size(height, width)))
        if size := self._size_of_all_clips:
            return (*length, *size)
        return ()

    @cached_property
    def _size_of_all_clips(self) -> Size | None:
        """If only their lengths differ."""
        video = self.main_video
        if video is None or self.buckets or len(video.frames) == 1:
            return None
        return video.planned_size(self, None)

    def prepare(self, record: Record) -> dict[str, Any]:
        preparing = Preparing(self, record)
        if self.buckets and self._bucket_entry:
            preparing.bucket = self._bucket_of(self.buckets, self._bucket_entry.file_size(preparing), record)
        entries = {entry.name: entry.prepare(preparing) for entry in self._in_order}
        # The cache renders the pictures and clips that it finds at the top level.
        return {
            "entries": entries,
            "bucket": tuple(preparing.bucket or ()),
            **preparing.pictures,
            **preparing.clips,
        }

    def _bucket_of(self, buckets: Buckets, size: Size, record: Record) -> Size:
        """A record that the index put into another bucket could not be stacked with the rest of its batch."""
        bucket = buckets.of(size)
        if "turned" in record.metadata:
            width, height = self.stored_size(record.metadata)
            if (height, width) != size and buckets.of(Size(height, width)) != bucket:
                raise BadRecord(
                    f"its image is {size.width} x {size.height}, but was bucketed as {width} x {height}; "
                    "correct any `width` and `height` columns, and run `batchserver index --force`"
                )
        return bucket

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        pictures = {
            key: self.at_fidelity(value) for key, value in prepared.items() if isinstance(value, Picture)
        }
        bucket = Size(*prepared["bucket"]) if prepared["bucket"] else None
        entries = prepared["entries"]
        clips = {key: value for key, value in prepared.items() if isinstance(value, Deferred | np.ndarray)}
        sampling = Sampling(self, visit, bucket, pictures, clips, entries)
        sample = {entry.name: entry.sample(entries[entry.name], sampling) for entry in self._in_order}
        # A `map` comes next, and may be there to bring the labels into range.
        if not self.evaluation and self.map is None:
            for step in self.batch_steps:
                step.check_sample(sample, self.batch)
        return sample

    def apply_map(self, function: Callable[[Any], Any], sample: Any, visit: Visit) -> Any:
        if not self._texts_after_map:
            return function(sample)
        before = dict(sample)
        mapped = function(sample)
        if not isinstance(mapped, Mapping):
            raise BatchServerError(f"map {self.map} must return the sample as a dict")
        finished = dict(mapped)
        for entry in self._texts_after_map:
            leader = cast(TextEntry, self.batch[entry.follows or entry.name])
            caption = mapped.get(entry.name, before[entry.name])
            # An entry that follows keeps a caption that `map` wrote for it, and shares its leader's draws.
            if isinstance(caption, str) and caption == before[entry.name]:
                caption = mapped.get(leader.name, caption)
            finished[entry.name] = caption if self.evaluation else leader.augmented(caption, visit)
        return finished

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> Any:
        batch: dict[str, Any] = {}
        if scope.mix_shapes:
            batch = packs.collate_mixed(self, samples)
        else:
            for name, entry in self.batch.items():
                batch.update(entry.collate([sample[name] for sample in samples]))
        for key in samples[0]:
            if key not in self.batch:  # `map` added it.
                batch[key] = default_collate(
                    [sample.get(key) for sample in samples], key, stack=not scope.mix_shapes
                )
        if not self.evaluation:
            self._take_batch_steps(batch, scope)
        return tuple(batch.values()) if self.as_tuple else batch

    def _with_names(self, batch: Any) -> Any:
        return self.with_names(batch)

    def with_names(self, batch: Any) -> Any:
        if not self.as_tuple or not isinstance(batch, tuple):
            return batch
        keys = [key for entry in self.batch.values() for key in entry.keys()]  # noqa: SIM118
        # A mixed pack's description comes next, and only its max_seqlen is a plain number.
        if any(isinstance(value, int) for value in batch[len(keys) :]):
            keys += packs.SEQUENCE_KEYS
        # Only `map` knows what it has called the rest.
        keys += [f"batch[{place}]" for place in range(len(keys), len(batch))]
        return dict(zip(keys, batch, strict=False))

    def sheet_pictures(self, batch: Any, count: int) -> dict[str, list[np.ndarray]] | None:
        batch = self._with_names(batch)
        pictures = {}
        for entry in self.batch.values():
            for label, of_samples in packs.sheet_pictures(entry, batch, self).items():
                pictures[label] = of_samples[:count]
        return pictures or None

    def _take_batch_steps(self, batch: dict[str, Any], scope: BatchScope) -> None:
        for key, step in keyed(self.batch_steps):
            draws = scope.draws(f"recipe/{key}")
            if step.p == 1 or draws.chance(step.p):
                step.apply(batch, self.batch, draws)
            else:
                step.skip(batch, self.batch)


def _merged(needs: Iterable[Needs]) -> Needs:
    """All that any of them asks for. Each attribute is a switch or a tuple."""
    merged = dataclasses.asdict(Needs())
    for each in needs:
        for key, value in vars(each).items():
            if isinstance(value, tuple):
                merged[key] = tuple(dict.fromkeys((*merged[key], *value)))
            else:
                merged[key] = merged[key] or value
    return Needs(**merged)
