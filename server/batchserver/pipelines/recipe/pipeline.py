"""`Recipe`, a pipeline whose config lists the entries of the batch.

A recipe runs each phase of a pipeline (`prepare`, `sample` and `collate`) by calling the same method of each
entry. Entries run in an order in which each one comes after its leader, the entry that it depends on. The
recipe itself does only what concerns several entries: it chooses the record's bucket, and runs `batch_steps`.

A bucket is a tuple of integers. It starts with the main video's number of frames, if there is a video, and
the height and width. Those are left out if all records have the same shape. Then come the numbers that other
entries add, such as an array's shape.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

import numpy as np
from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.packing import Packing
from batchserver.core.records import Needs, Record
from batchserver.core.settings import import_object, suggest
from batchserver.imaging import Picture
from batchserver.imaging.layout import Layout
from batchserver.pipelines.base import Deferred, StandIns, selects_by
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.hooks import ExpectedValue, Planned
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.labels import LabelRange
from batchserver.pipelines.recipe import ENTRY_TYPES, packs
from batchserver.pipelines.recipe.buckets import SizeBuckets
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.entries.derived import DerivedEntry
from batchserver.pipelines.recipe.entries.pictures import PictureEntry
from batchserver.pipelines.recipe.entries.values import IntegerEntry
from batchserver.pipelines.recipe.entry import Ahead, Entry, PrepareState, RecipeContext, SampleState
from batchserver.pipelines.recipe.previews import preview_pictures
from batchserver.pipelines.recipe.step import BatchSteps, Step, with_draw_keys

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.entries.videos import VideoEntry

MAX_ENTRIES = 256
_CLIP_TYPES = (Deferred, np.ndarray)
_MODEL_ENTRY_TYPES = {
    "image": ("vae", "latents:ImageLatentEntry"),
    "video": ("vae", "latents:VideoLatentEntry"),
    "text": ("text_encoder", "embeddings:EmbeddingEntry"),
}
"""For each kind of entry, the key that names a model, and the entry's class if it has that key."""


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
    entry_type = ENTRY_TYPES[kinds[0]]
    model_key, with_model = _MODEL_ENTRY_TYPES.get(kinds[0], (None, ""))
    if written.get(model_key):
        entry_type = f"batchserver.pipelines.recipe.entries.{with_model}"
    else:  # An unset `${VARIABLE:-}` gives an empty string, which means no model.
        written = {key: value for key, value in written.items() if key != model_key}
    return import_object(entry_type).model_validate(written)


class Recipe(ImagePipeline):
    compared_by: ClassVar[StandIns] = {
        "batch": lambda recipe: [[name, entry.identity()] for name, entry in recipe.batch.items()],
        "batch_steps": lambda recipe: [step.identity() for step in recipe.batch_steps] or None,
    }

    keys_after_prepare: ClassVar[tuple[str, ...]] = ("batch_steps", "as_tuple", "as_list", "corrections")
    """Each entry lists those of its corrections that concern `prepare`."""

    batch: dict[str, Annotated[SerializeAsAny[Entry], BeforeValidator(_parse_entry)]] = Field(
        min_length=1, max_length=MAX_ENTRIES
    )
    """The entries, each under its key in the batch."""
    batch_steps: BatchSteps = ()
    """Steps on the collated batch, such as `mix_up`."""
    buckets: SizeBuckets | None = None
    """Group the images by shape, instead of cropping all to one size."""
    as_tuple: bool = False
    """Serve a tuple instead of a dict, for loops that unpack `images, labels`."""
    as_list: bool = False
    """Serve a list, as a `DataLoader` does for samples that are tuples."""

    @model_validator(mode="after")
    def _check(self) -> "Recipe":
        if self.as_tuple and self.as_list:
            raise ValueError("as_tuple and as_list exclude each other; keep one")
        for name, entry in self.batch.items():
            entry.attach(name, self._context)
        owners: dict[str, str] = {}
        for entry in self._in_order:
            try:
                entry.check()
            except ValueError as error:
                raise ValueError(f"batch.{entry.name}: {error}") from None
            for key in entry.batch_keys:
                if owners.setdefault(key, entry.name) != entry.name:
                    raise ValueError(f"batch: {owners[key]} and {entry.name} both give {key!r}; rename one")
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
    def _context(self) -> RecipeContext:
        exact = self.fidelity == "exact"
        return RecipeContext(self.batch, self.buckets, self.evaluation, bool(self.map), exact, self._decoding)

    @property
    def _picture_entries(self) -> list[PictureEntry]:
        return [entry for entry in self.batch.values() if isinstance(entry, PictureEntry)]

    @cached_property
    def _reuses_pictures(self) -> bool:
        """Whether a sample may render a prepared picture several times, so that it is best computed whole."""
        entries = self._picture_entries
        fields = [field for entry in entries for field in entry.fields]
        return len(set(fields)) < len(fields) or any(e.view_count or e.kind == "video" for e in entries)

    @cached_property
    def _bucket_entry(self) -> PictureEntry | None:
        """The entry whose file's size decides the record's bucket."""
        for entry in self._in_order:
            if isinstance(entry, PictureEntry) and entry.fills_bucket and entry.default is None:
                return entry
        return None

    @cached_property
    def _entries_after_map(self) -> list[Entry]:
        return [entry for entry in self.batch.values() if entry.has_work_after_map] if self.map else []

    @cached_property
    def _main_video(self) -> "VideoEntry | None":
        """The video entry whose number of frames is the first item of a bucket."""
        entries = filter(None, (self._bucket_entry, *self._in_order))
        leaders = (entry for entry in entries if entry.kind == "video" and not entry.leader)
        return cast("VideoEntry | None", next(leaders, None))

    @cached_property
    def _in_order(self) -> list[Entry]:
        """The entries, each after its leader. Derived entries are last, as they may describe a follower."""
        entries = self.batch.values()
        return sorted(entries, key=lambda entry: (isinstance(entry, DerivedEntry), entry.leader is not None))

    def open(self) -> None:
        super().open()
        for entry in self.batch.values():
            entry.open()

    @property
    def cacheable(self) -> bool:  # type: ignore[override]
        return all(entry.is_cacheable for entry in self.batch.values())

    def prepare_identity(self, identity: dict[str, Any]) -> dict[str, Any]:
        batch = [[name, entry.prepare_identity()] for name, entry in self.batch.items()]
        return super().prepare_identity(identity) | {"batch": batch}

    def prepare_steps(self) -> list[Step]:
        return [step for entry in self._picture_entries for step in entry.prepare_steps]

    def needs(self) -> Needs:
        own = Needs(image_size=True, sized=self._bucket_entry.fields) if self._bucket_entry else Needs()
        return _merged([own, *(entry.needs() for entry in self.batch.values())])

    def expected_values(self) -> list[ExpectedValue]:
        return [expected for entry in self.batch.values() for expected in entry.expected_values()]

    def label_ranges(self) -> list[LabelRange]:
        ranges = [entry.own_range for entry in self.batch.values() if isinstance(entry, IntegerEntry)]
        for step in () if self.evaluation else self.batch_steps:
            ranges += step.label_ranges(self.batch)
        return [allowed for allowed in ranges if allowed]

    def explain_missing_field(self, problem: str) -> str:
        readers = [
            f"batch.{name} reads {' or '.join(getattr(entry, entry.kind))}"
            for name, entry in self.batch.items()
            if entry.needs().fields
        ]
        return (
            f"{problem}. In the recipe, {', '.join(readers)}; correct the field's name, "
            "map it with the source's `fields`, or give the entry a `default`"
        )

    def _bucket_settings(self) -> dict[str, Any]:
        """Return the settings that `bucket` reads. They are hashed into the key of the stored index."""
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
        if not self._may_have_buckets:
            return None
        bucket = self._shape(metadata)
        for entry in self.batch.values():
            own = () if entry is self._main_video else entry.bucket(metadata)
            if bucket and own:
                # Without a separator, the shapes (2, 3) and (4,) would share a bucket with (2,) and (3, 4).
                bucket += (0,)
            bucket += own
        return bucket or None

    @cached_property
    def _may_have_buckets(self) -> bool:
        return bool(self.buckets) or any(
            type(each).bucket is not Entry.bucket for each in self.batch.values()
        )

    def corrections(self) -> list[str]:
        corrections = sorted({name for entry in self._picture_entries for name in entry.role.corrections})
        if any(entry.kind == "text" for entry in self._entries_after_map):
            corrections.append("captions are dropped and followed after map")
        return corrections

    def check_packing(self, packing: Packing) -> None:
        packing.required_patch_size()
        video = self._main_video
        if not self.buckets and not (video and len(video.frames) > 1):
            raise ConfigError(
                "a sample's tokens come from the size in pixels of its bucket; give the recipe `buckets`, or "
                "a list of `frames`, or remove `packing`"
            )
        if packing.mix_shapes:
            if self.batch_steps:
                raise ConfigError("batch_steps need samples of one shape; remove them, or mix_shapes")
            packs.check_sequences(self.batch, video, packing)

    def bucket_tokens(self, bucket: tuple[int, ...], packing: Packing) -> int:
        frames, height, width, *_ = bucket if self._main_video else (1, *bucket)
        sequences = (entry for entry, _ in packs.sequence_entries(self.batch) if packing.mix_shapes)
        if entry := next(sequences, self._main_video or self._bucket_entry):
            # Count the size that the model receives, which steps after `fill_bucket` may have changed.
            try:
                height, width = entry.planned_size(Size(height, width)) or (height, width)
            except ValueError as error:
                raise ConfigError(f"batch.{entry.name}: {error}") from None
        return packing.tokens_of(height, width, frames)

    def _shape(self, metadata: dict[str, Any]) -> tuple[int, ...]:
        """Return the start of the bucket: `(height, width)`, `(frames, height, width)` or nothing."""
        length = (self._main_video.length(metadata),) if self._main_video else ()
        if self.buckets:
            width, height = self.stored_size(metadata)
            return (*length, *self.buckets.of(Size(height, width)))
        if size := self._size_of_all_clips:
            return (*length, *size)
        return ()

    @cached_property
    def _size_of_all_clips(self) -> Size | None:
        """The size of every clip, if the clips differ only in length. Otherwise None."""
        video = self._main_video
        if video is None or self.buckets or len(video.frames) == 1:
            return None
        return video.planned_size(None)

    def prepare(self, record: Record) -> dict[str, Any]:
        state = PrepareState(record)
        if self.buckets and self._bucket_entry:
            state.bucket = self._bucket_of(self.buckets, self._bucket_entry.file_size(state), record)
        entries = {entry.name: entry.prepare(state) for entry in self._in_order}
        # Pictures and clips go at the top level, because the cache renders only those that it finds there.
        return {"entries": entries, "bucket": list(state.bucket or ()), **state.pictures, **state.clips}

    def _bucket_of(self, buckets: SizeBuckets, size: Size, record: Record) -> Size:
        """Return the bucket for the file's real size.

        If the index has the record in another bucket, it cannot be stacked with its batch, so it is bad.
        """
        bucket = buckets.of(size)
        if "turned" in record.metadata:  # The index has recorded the image's size.
            width, height = self.stored_size(record.metadata)
            if (height, width) != size and buckets.of(Size(height, width)) != bucket:
                raise BadRecord(
                    f"its image is {size.width} x {size.height}, but was bucketed as {width} x {height}; "
                    "correct any `width` and `height` columns, and run `batchserver index --force`"
                )
        return bucket

    def plan(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        (planned,) = self.plan_all([prepared], [visit])
        return planned() if callable(planned) else planned

    def plan_all(self, prepared: list[Any], visits: list[Visit]) -> list[Planned]:
        records = list(map(_with_shared_pictures, prepared)) if self._reuses_pictures else prepared
        ahead = {}
        for entry in self._in_order:
            if done := entry.sample_all(records, visits):
                ahead[entry.name] = done
        is_finished = len(ahead) == len(self.batch) and all(done.is_finished for done in ahead.values())
        if is_finished and not self.batch_steps:
            rows = zip(*(done.values for done in ahead.values()), strict=True)
            return [dict(zip(ahead, row, strict=True)) for row in rows]
        samples = enumerate(zip(records, visits, strict=True))
        return [partial(self._finish, record, visit, ahead, index) for index, (record, visit) in samples]

    def _finish(
        self, prepared: dict[str, Any], visit: Visit, ahead: dict[str, Ahead], index: int
    ) -> dict[str, Any]:
        """Do what `sample_all` has left of the sample at `index`."""
        at_fidelity = self._context.at_fidelity
        pictures = {}
        clips = {}
        for key, value in prepared.items():
            if isinstance(value, Picture):
                pictures[key] = at_fidelity(value)
            elif isinstance(value, _CLIP_TYPES):
                clips[key] = value
        bucket = Size(*prepared["bucket"]) if prepared["bucket"] else None
        entries = prepared["entries"]
        own = {name: done.values[index] for name, done in ahead.items()}
        state = SampleState(visit, bucket, pictures, clips, entries, own)
        sample = {}
        for entry in self._in_order:
            name = entry.name
            is_finished = name in ahead and ahead[name].is_finished
            sample[name] = own[name] if is_finished else entry.sample(entries[name], state)
        # The other samples keep `ahead` alive, and this one's pictures may now hold a decoded image.
        for done in ahead.values():
            done.values[index] = None
        # A `map` may bring the labels into range, so with one they are checked only in the batch.
        if not self.evaluation and self.map is None:
            for step in self.batch_steps:
                step.check_sample(sample, self.batch)
        return sample

    def layout_of(self, key: str) -> Layout | None:
        entry = self.batch[key]
        if not isinstance(entry, PictureEntry) or entry.channels != 3:
            return None
        channels_first = not (entry.channels_last or entry.patchify)
        return Layout(channels_first, is_sent=not entry.patchify, is_pixels=entry.dtype == "float32")

    def apply_map(self, function: Callable[[Any], Any], sample: Any, visit: Visit) -> Any:
        if not self._entries_after_map:
            return function(sample)
        before = dict(sample)
        mapped = function(sample)
        if not isinstance(mapped, Mapping):
            raise BatchServerError(f"map {self.map} must return the sample as a dict")
        finished = {entry.name: entry.after_map(before, mapped, visit) for entry in self._entries_after_map}
        return {**mapped, **finished}

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> Any:
        batch: dict[str, Any] = {}
        if scope.mix_shapes:
            batch = packs.collate_mixed(self.batch, samples)
        else:
            for name, entry in self.batch.items():
                batch.update(entry.collate([sample[name] for sample in samples]))
        for key in samples[0]:
            if key not in self.batch:  # `map` added it.
                batch[key] = default_collate(
                    [sample.get(key) for sample in samples], key, stack=not scope.mix_shapes
                )
        if not self.evaluation:
            self._run_batch_steps(batch, scope)
        if self.as_list:
            return list(batch.values())
        return tuple(batch.values()) if self.as_tuple else batch

    def with_names(self, batch: Any) -> Any:
        if not (self.as_tuple or self.as_list) or not isinstance(batch, tuple | list):
            return batch
        keys = [key for entry in self.batch.values() for key in entry.batch_keys]
        # A pack's `SEQUENCE_KEYS` may come next. They can be recognized by max_seqlen, a plain int.
        if any(isinstance(value, int) for value in batch[len(keys) :]):
            keys += packs.SEQUENCE_KEYS
        # Any other items were added by `map`, and their names are not known.
        keys += [f"batch[{index}]" for index in range(len(keys), len(batch))]
        return dict(zip(keys, batch, strict=False))

    def sheet_pictures(self, batch: Any, count: int) -> dict[str, list[np.ndarray]] | None:
        batch = self.with_names(batch)
        pictures = {
            label: of_samples[:count]
            for entry in self._picture_entries
            for label, of_samples in preview_pictures(entry, batch).items()
        }
        return pictures or None

    def _run_batch_steps(self, batch: dict[str, Any], scope: BatchScope) -> None:
        for key, step in with_draw_keys(self.batch_steps):
            draws = scope.draws(f"recipe/{key}")
            if step.p == 1 or draws.chance(step.p):
                step.apply(batch, self.batch, draws)
            else:
                step.skip(batch, self.batch)


def _with_shared_pictures(prepared: dict[str, Any]) -> dict[str, Any]:
    return {key: value.shared() if isinstance(value, Picture) else value for key, value in prepared.items()}


def _merged(needs: Iterable[Needs]) -> Needs:
    """Return the union of the needs. Each attribute of `Needs` is a bool or a tuple."""
    merged = dataclasses.asdict(Needs())
    for each in needs:
        for key, value in vars(each).items():
            if isinstance(value, tuple):
                merged[key] = tuple(dict.fromkeys((*merged[key], *value)))
            else:
                merged[key] = merged[key] or value
    return Needs(**merged)
