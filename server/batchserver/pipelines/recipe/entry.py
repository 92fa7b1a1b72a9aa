"""`Entry`, the base class of the items under a recipe's `batch`, and the state that entries share.

An entry produces one key of the batch, or two if it adds a mask. It has the three phases of a pipeline:

1. `prepare` reads the record and does the work that needs no random draw. The cache may store the result,
   so the result must be made of values that a batch can hold.
2. `sample` turns the prepared value into the value of one sample. Its draws are keyed by the entry's name,
   so adding another entry does not change them. Before that, `sample_all` may do some or all of this work
   for many samples at once, as arrays.
3. `collate` stacks the values of a batch's samples.

An entry never sees the `Recipe`. It gets the recipe's settings from a `RecipeContext`, and shares work with
the other entries through a `PrepareState` for each record and a `SampleState` for each sample.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from batchserver.core.draws import Draws, Visit
from batchserver.core.records import Needs, Record
from batchserver.core.settings import Settings
from batchserver.imaging import Picture
from batchserver.imaging.decode import Decoding
from batchserver.pipelines.base import Deferred
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.hooks import ExpectedValue
from batchserver.pipelines.recipe.buckets import SizeBuckets
from batchserver.pipelines.recipe.canvas import Canvas, Size


@dataclass(frozen=True)
class RecipeContext:
    """The parts of a recipe's config that its entries depend on."""

    entries: Mapping[str, "Entry"] = field(compare=False, repr=False)
    """All entries by name, in the order of the config. They refer back to the context."""
    buckets: SizeBuckets | None
    evaluation: bool
    has_map: bool
    exact: bool
    """Whether the config has `fidelity: exact`."""
    decoding: Decoding

    def at_fidelity(self, picture: Picture) -> Picture:
        """Make later resizes of `picture` use the configured fidelity, and start from the full-size image."""
        return picture.with_settings(self.exact, self.decoding.max_pixels)


@dataclass
class PrepareState:
    """What the entries share while one record is prepared."""

    record: Record
    bucket: Size | None = None
    """The size of the record's bucket, if the recipe has `buckets`."""
    pictures: dict[str, Picture] = field(default_factory=dict)
    """Prepared images, which come back under the same keys in `SampleState.pictures`.

    An entry puts its image here and returns the key, because the cache renders only the images that it finds
    at the top level of a prepared record. Without a cache, they stay lazy.
    """
    clips: dict[str, Deferred | np.ndarray] = field(default_factory=dict)
    """Prepared clips and models' outputs, which come back in `SampleState.clips` in the same way."""
    canvases: dict[str, Canvas] = field(default_factory=dict)
    """The canvas of each image or video entry that has been prepared, for the entries that follow it."""
    shared: dict[Any, Any] = field(default_factory=dict)
    """Opened files and parsed fields, so that several entries can read a field for the cost of one."""


@dataclass
class SampleState:
    """What the entries share while one sample is made."""

    visit: Visit
    bucket: Size | None
    pictures: Mapping[str, Picture]
    clips: Mapping[str, Deferred | np.ndarray]
    """A clip that comes from the cache is an array."""
    prepared: Mapping[str, Any]
    """The result of each entry's `prepare`, by the entry's name."""
    ahead: Mapping[str, Any] = field(default_factory=dict)
    """The unfinished result of `sample_all` for this sample, by the entry's name."""
    canvases: dict[str, dict[int, Canvas]] = field(default_factory=dict)
    """The finished canvas of each image or video entry, by the entry's name and then by view."""


class Ahead(NamedTuple):
    """The work that `Entry.sample_all` has done."""

    values: list[Any]
    is_finished: bool
    """Whether the values are those of the samples. If not, `sample` finds its own in `SampleState.ahead`."""


class Entry(Settings):
    """One item of a recipe's `batch`. Annotated attributes are its config keys."""

    kind: ClassVar[str]
    """The entry's key in `ENTRY_TYPES`. The config key of that name holds the fields to read."""
    keys_after_prepare: ClassVar[tuple[str, ...]] = ()
    """The config keys that cannot change the result of `prepare`."""

    default: Any = None
    """The value for records that have none of the fields. Without it, those records are left out."""
    _name: str = ""
    _context: RecipeContext

    def attach(self, name: str, context: RecipeContext) -> None:
        """Set `name` and `context`. The recipe calls this after the entry's validators and before `check`."""
        self._name = name
        self._context = context

    # These two are cached because pydantic's private attributes are too slow to read for every sample.
    @cached_property
    def name(self) -> str:
        """The entry's key in `batch`."""
        return self._name

    @cached_property
    def context(self) -> RecipeContext:
        return self._context

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The fields that the entry can read, in order of preference."""
        return getattr(self, self.kind)

    @property
    def leader(self) -> str | None:
        """The name of the entry that must be prepared and sampled before this one, if there is one."""
        return getattr(self, "follows", None)

    @property
    def batch_keys(self) -> tuple[str, ...]:
        """The keys of the dict that `collate` returns."""
        return (self.name,)

    @property
    def is_cacheable(self) -> bool:
        """Whether the cache can store the result of `prepare`."""
        return True

    @property
    def has_work_after_map(self) -> bool:
        """Whether `after_map` must be called, if the recipe has a `map`."""
        return False

    def check(self) -> None:
        """Raise ValueError, with the fix, if the entry conflicts with the rest of the recipe."""

    def open(self) -> None:
        """Load models and files. This is called once in each process."""

    def identity(self) -> dict[str, Any]:
        """Return the settings that decide the output, as JSON-safe values. Defaults are left out."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def prepare_identity(self) -> dict[str, Any]:
        """Return the settings that decide the result of `prepare`. See `PipelineHooks.prepare_identity`."""
        return {key: value for key, value in self.identity().items() if key not in self.keys_after_prepare}

    def needs(self) -> Needs:
        if self.default is None:
            return Needs(fields=(self.fields,))
        return Needs(optional=self.fields)

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...]:
        """Return the numbers that this entry adds to the record's bucket."""
        return ()

    def selection_identity(self) -> Any:
        """Return the settings that `bucket` depends on, as JSON-safe values, or None if there are none."""
        return None

    def expected_values(self) -> list[ExpectedValue]:
        """Require a record that does not take the `default`. If all do, a name is probably mistyped."""
        if self.default is None:
            return []
        needs = Needs(optional=self.fields, ranged=self.needs().ranged)
        what = f"the {' or '.join(self.fields)} field"
        if key := getattr(self, "key", None):
            what = f"the key {key!r} in {what}"
        return [ExpectedValue(needs, lambda record: not self.takes_default(record), what, self._suggest_fix)]

    def _suggest_fix(self, example: Record) -> str:
        """Say what to change in the config if all records take the default. `example` is one of them."""
        return f"correct the name in batch.{self.name}, or remove that entry"

    def field_of(self, record: Record) -> str | None:
        """Return the field to read from this record, or None if the record takes the `default`."""
        for name in self.fields:
            if record.has(name):
                return name
        if self.default is None:
            record.first(*self.fields)  # Raises BadRecord.
        return None

    def takes_default(self, record: Record) -> bool:
        return self.field_of(record) is None

    def draws(self, visit: Visit, purpose: str) -> Draws:
        """Return this entry's draws for `purpose`. Changing that string would change users' samples."""
        return visit.draws(self._draw_key(purpose))

    def _draw_key(self, purpose: str) -> str:
        return f"recipe/{self.name}/{purpose}"

    @abstractmethod
    def prepare(self, state: PrepareState) -> Any:
        """Do the work that needs no random draw. Raise `BadRecord` if the record cannot be used."""

    def sample_all(self, records: list[dict[str, Any]], visits: list[Visit]) -> Ahead | None:
        """Work on the results of `Recipe.prepare` for many samples, or return None to leave it to `sample`.

        It must neither raise nor compute pixels, since no one record could be blamed for a failure.
        """
        if type(self).sample is Entry.sample:
            return Ahead(self._prepared_in(records), is_finished=True)
        return None

    def _prepared_in(self, records: list[dict[str, Any]]) -> list[Any]:
        """Return the result of this entry's `prepare` from each result of the recipe's."""
        name = self.name
        return [record["entries"][name] for record in records]

    def sample(self, prepared: Any, state: SampleState) -> Any:
        """Return the entry's value for one sample, without changing `prepared`."""
        return prepared

    def after_map(self, before: Mapping[str, Any], mapped: Mapping[str, Any], visit: Visit) -> Any:
        """Return the entry's final value, given the sample before and after the user's `map`."""
        raise NotImplementedError

    def collate(self, values: list[Any]) -> dict[str, Any]:
        return {self.name: default_collate(values, self.name)}
