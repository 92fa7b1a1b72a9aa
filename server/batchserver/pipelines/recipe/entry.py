"""What an entry of the batch is, and what it is given to work with.

An entry goes through a pipeline's three phases on its own. All that it keeps between `prepare` and `sample`
may have been through the cache, and all of its draws are keyed by its name.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field

from batchserver.core.draws import Draws, Visit
from batchserver.core.records import Needs, Record
from batchserver.core.settings import Settings
from batchserver.imaging import Picture
from batchserver.pipelines.base import Deferred, ExpectedValue
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.recipe.canvas import Move, Size

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe


def one_stands_for_a_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


FieldNames = Annotated[tuple[str, ...], BeforeValidator(one_stands_for_a_list), Field(min_length=1)]
"""A field, or a list of which the first that a record has is used."""


@dataclass
class Preparing:
    """One record, while its entries are prepared."""

    recipe: "Recipe"
    record: Record
    bucket: Size | None = None
    """From the recipe's `buckets`."""
    pictures: dict[str, Picture] = field(default_factory=dict)
    """They stay lazy unless there is a cache. `Sampling.pictures` has them under the same keys."""
    clips: dict[str, Deferred] = field(default_factory=dict)
    """The same, for `Sampling.clips`."""
    geometry: dict[str, tuple[Size, list[Move]]] = field(default_factory=dict)
    """By image entry: the file's size, and the moves so far."""
    shared: dict[Any, Any] = field(default_factory=dict)
    """For what several entries parse out of one field. It is not kept."""


@dataclass
class Sampling:
    """One visit, while its entries are sampled."""

    recipe: "Recipe"
    visit: Visit
    bucket: Size | None
    pictures: Mapping[str, Picture]
    clips: Mapping[str, Deferred | np.ndarray]
    prepared: Mapping[str, Any]
    """By entry, what its `prepare` gave."""
    moves: dict[str, dict[int, list[Move]]] = field(default_factory=dict)
    """By image or video entry and by view, the moves since `prepare`."""


class Entry(Settings):
    """Annotated attributes are its config keys. The one that `kind` names holds its `FieldNames`."""

    kind: ClassVar[str]
    """Its key in `ENTRY_TYPES`."""

    default: Any = None
    """For records that have none of the fields. Without it they are left out. Subclasses give it a type."""
    _name: str = ""

    @cached_property
    def name(self) -> str:
        """Its key in `batch`. It is not yet known to validators."""
        return self._name

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The fields that it can take, the preferred one first."""
        return getattr(self, self.kind)

    @property
    def leader(self) -> str | None:
        """The entry that must be prepared and sampled before this one."""
        return None

    def field_of(self, record: Record) -> str | None:
        """The field to read, or None if `default` stands in."""
        for name in self.fields:
            if record.has(name):
                return name
        if self.default is None:
            record.first(*self.fields)  # Raises BadRecord.
        return None

    def takes_default(self, record: Record) -> bool:
        return self.field_of(record) is None

    def expected_values(self, recipe: "Recipe") -> list[ExpectedValue]:
        """A `default` is for some of the records. If all of them take it, a name is probably mistyped."""
        if self.default is None:
            return []
        needs = Needs(optional=self.fields, ranged=self.needs().ranged)
        what = f"the {' or '.join(self.fields)} field"
        if key := getattr(self, "key", None):
            what = f"the key {key!r} in {what}"
        return [ExpectedValue(needs, lambda record: not self.takes_default(record), what, self._name_fix)]

    def _name_fix(self, example: Record) -> str:
        """What to change if all records take the default, as `example` does."""
        return f"correct the name in batch.{self.name}, or remove that entry"

    def draws(self, visit: Visit, purpose: str) -> Draws:
        """This entry's own draws. `purpose` is part of the cursor format."""
        return visit.draws(f"recipe/{self.name}/{purpose}")

    def check(self, recipe: "Recipe") -> None:
        """Raise ValueError, with the fix, if the entry does not suit the rest of the recipe."""

    def open(self) -> None:
        """Load models and files, once in each process."""

    def is_cacheable(self, evaluation: bool) -> bool:
        return True

    def needs(self) -> Needs:
        if self.default is None:
            return Needs(fields=(self.fields,))
        return Needs(optional=self.fields)

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...]:
        """What this entry adds to the record's bucket, from what `needs` asked the index for."""
        return ()

    def selection_identity(self) -> Any:
        """What `bucket` depends on besides `needs`, JSON-safe. None if nothing."""
        return None

    @abstractmethod
    def prepare(self, preparing: Preparing) -> Any:
        """The work that needs no draw, as values that a batch can hold. May raise `BadRecord`."""

    def sample(self, prepared: Any, sampling: Sampling) -> Any:
        """One sample's value. It must leave `prepared` as it is."""
        return prepared

    def keys(self) -> tuple[str, ...]:
        """The keys of what `collate` gives."""
        return (self.name,)

    def collate(self, values: list[Any]) -> dict[str, Any]:
        return {self.name: default_collate(values, self.name)}

    def sheet_pictures(self, stacked: Any, recipe: "Recipe") -> dict[str, list[np.ndarray]]:
        """By label, a uint8 `[H, W, 3]` picture of each sample, from this entry's value in a batch."""
        return {}

    def identity(self) -> dict[str, Any]:
        """The settings that decide the output, JSON-safe. Keys at their defaults are left out."""
        return self.model_dump(mode="json", exclude_defaults=True)
