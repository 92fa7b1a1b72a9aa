"""The `integer` and `number` entries, and the base classes that they share with `text` and `array`."""

from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, model_validator

from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord
from batchserver.core.records import Record
from batchserver.formats.arrays import parse_json
from batchserver.pipelines.fields import read_decimal, read_integer
from batchserver.pipelines.labels import LABEL_FIELDS, LabelRange
from batchserver.pipelines.recipe.arguments import FieldNames
from batchserver.pipelines.recipe.entry import Ahead, Entry, PrepareState, SampleState

MAX_CLASSES = 1 << 20
_NAMES_SHOWN = 20


class ValueEntry(Entry):
    """An entry that reads either a whole field, or one named value inside it."""

    key: str | None = Field(default=None, min_length=1)
    """The name of the value, in a field that holds several. Dots separate levels, as in `alt.en`."""

    def takes_default(self, record: Record) -> bool:
        field = self.field_of(record)
        if field is None:
            return True
        return self.key is not None and self.under_key(self.parsed(record, field), field) is None

    def parsed(self, record: Record, field: str) -> Any:
        """Parse the whole field."""
        return parse_json(record.fields[field], f"its {field} field")

    def under_key(self, whole: Any, field: str) -> Any:
        """Return the value that `key` names in a parsed field, or None if the record takes the `default`."""
        assert self.key
        value = _look_up(whole, self.key)
        if value is None and self.default is None:
            raise BadRecord(f"its {field} field has no {self.key!r}; it holds {names_in(whole)}")
        return value

    def read_value(self, state: PrepareState, field: str) -> Any:
        """Return the parsed field, or with `key` the value in it. A field is parsed once for all entries."""
        shared_key = (type(self).parsed, field)
        if shared_key not in state.shared:
            state.shared[shared_key] = self.parsed(state.record, field)
        whole = state.shared[shared_key]
        return self.under_key(whole, field) if self.key else whole


class SequenceEntry(ValueEntry):
    """An entry whose values may be padded, and which can add a mask of the padding to the batch."""

    mask: str | None = Field(default=None, min_length=1)
    """The batch's key for a mask `[B, length]`, which is 0 or false at the padding."""

    @property
    def batch_keys(self) -> tuple[str, ...]:
        return (self.name, self.mask) if self.mask else (self.name,)

    def check(self) -> None:
        if self.mask == self.name:
            raise ValueError(f"mask is the entry's own name; choose another, such as {self.name}_mask")


def _look_up(whole: Any, key: str) -> Any:
    """Find a dotted key. A name may itself contain dots, as in safetensors, so try the whole key first."""
    if not isinstance(whole, Mapping):
        return None
    if key in whole:
        return whole[key]
    first, _, rest = key.partition(".")
    if rest and first in whole:
        return _look_up(whole[first], rest)
    return None


def names_in(whole: Any) -> str:
    """List the names in a parsed field, for an error message."""
    if not isinstance(whole, Mapping) or not whole:
        return "no named values"
    return ", ".join(f"{name!r:.40}" for name in islice(whole, _NAMES_SHOWN))


class _ScalarEntry(ValueEntry):
    def _number_field(self, state: PrepareState) -> tuple[Record, str] | None:
        """Return a record and the field in which it holds the number as text, or None for the `default`."""
        record = state.record
        field = self.field_of(record)
        if field is None:
            return None
        if self.key is None:
            return record, field
        value = self.read_value(state, field)
        if value is None:
            return None
        if isinstance(value, bool):
            value = int(value)
        return Record(record.name, {self.key: str(value).encode(errors="replace")}), self.key


class IntegerEntry(_ScalarEntry):
    """The batch holds int64 `[B]`."""

    kind: ClassVar[str] = "integer"
    keys_after_prepare: ClassVar[tuple[str, ...]] = ("one_hot",)

    integer: FieldNames
    """The field that holds an integer."""
    default: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    one_hot: int | None = Field(default=None, ge=1, le=MAX_CLASSES)
    """The number of classes. If it is set, the batch holds one-hot float32 `[B, classes]`."""

    @model_validator(mode="after")
    def _check(self) -> "IntegerEntry":
        if self.one_hot and self.default is not None and not 0 <= self.default < self.one_hot:
            raise ValueError(f"default must be one of the classes of one_hot, 0 to {self.one_hot - 1}")
        return self

    def label_range(self, count: int | None = None, key: str = "") -> LabelRange:
        """Return the range for this entry's labels, given that the config key `key` sets `count` classes."""
        is_in_index = self.key is None and self.fields[0] in LABEL_FIELDS
        return LabelRange(count, key, field=self.fields[0] if is_in_index else None)

    @cached_property
    def own_range(self) -> LabelRange | None:
        """The range that the entry's own keys require.

        It is None if the entry is not a label, or if a negative `default` marks unlabelled records.
        """
        if self.one_hot:
            return self.label_range(self.one_hot, f"batch.{self.name}.one_hot")
        is_label = (self.key or self.fields[0]) in LABEL_FIELDS
        return self.label_range() if is_label and (self.default or 0) >= 0 else None

    def prepare(self, state: PrepareState) -> int | None:
        found = self._number_field(state)
        return self.default if found is None else read_integer(*found)

    def sample_all(self, records: list[dict[str, Any]], visits: list[Visit]) -> Ahead | None:
        labels = self._prepared_in(records)
        if self.own_range and any(map(self.own_range.problem, set(labels))):
            return None
        return Ahead(labels, is_finished=True)

    def sample(self, prepared: int, state: SampleState) -> int:
        # A `map` may bring the labels into range, so with one they are checked only in `collate`.
        if self.own_range and not self.context.has_map:
            self.own_range.check(prepared)
        return prepared

    def collate(self, values: list[Any]) -> dict[str, Any]:
        # Do not force int64, because a `map` may have replaced the integers with floats or arrays.
        stacked = super().collate(values)
        if self.own_range:
            self.own_range.check_all(stacked[self.name])
        if self.one_hot is None:
            return stacked
        rows = np.zeros((len(values), self.one_hot), np.float32)
        rows[np.arange(len(values)), stacked[self.name]] = 1
        return {self.name: rows}


class NumberEntry(_ScalarEntry):
    """The batch holds float32 `[B]`."""

    kind: ClassVar[str] = "number"

    number: FieldNames
    """The field that holds a float."""
    default: float | None = Field(default=None, ge=-3e38, le=3e38)

    def prepare(self, state: PrepareState) -> float | None:
        found = self._number_field(state)
        return self.default if found is None else read_decimal(*found)

    def sample(self, prepared: float, state: SampleState) -> np.float32:
        return np.float32(prepared)
