"""Entries of one number, and what they share with text and arrays: `key`, which looks inside a field."""

from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, model_validator

from batchserver.core.errors import BadRecord
from batchserver.core.records import Record
from batchserver.formats.arrays import parse_json
from batchserver.pipelines.fields import read_decimal, read_integer
from batchserver.pipelines.labels import LABEL_FIELDS, LabelRange
from batchserver.pipelines.recipe.entry import Entry, FieldNames, Preparing, Sampling

MAX_CLASSES = 1 << 20
_NAMES_SHOWN = 20


class ValueEntry(Entry):
    key: str | None = Field(default=None, min_length=1)
    """The name of the value in a field that holds several, with dots between the levels."""

    def takes_default(self, record: Record) -> bool:
        field = self.field_of(record)
        if field is None:
            return True
        return self.key is not None and self.under_key(self.parsed(record, field), field) is None

    def parsed(self, record: Record, field: str) -> Any:
        """All that the field holds."""
        return parse_json(record.fields[field], f"its {field} field")

    def under_key(self, whole: Any, field: str) -> Any:
        """The value that `key` names in a parsed field, or None if `default` stands in."""
        assert self.key
        value = _look_up(whole, self.key)
        if value is None and self.default is None:
            raise BadRecord(f"its {field} field has no {self.key!r}; it holds {names_in(whole)}")
        return value

    def json_value(self, preparing: Preparing, field: str) -> Any:
        """As `under_key`, for a field of JSON."""
        parsed = ("json", field)
        if parsed not in preparing.shared:
            preparing.shared[parsed] = self.parsed(preparing.record, field)
        return self.under_key(preparing.shared[parsed], field)


def _look_up(whole: Any, key: str) -> Any:
    """Names may have dots of their own, as they do in safetensors, so the whole key is tried first."""
    if not isinstance(whole, Mapping):
        return None
    if key in whole:
        return whole[key]
    first, _, rest = key.partition(".")
    if rest and first in whole:
        return _look_up(whole[first], rest)
    return None


def names_in(whole: Any) -> str:
    """For a message."""
    if not isinstance(whole, Mapping) or not whole:
        return "no named values"
    return ", ".join(f"{name!r:.40}" for name in islice(whole, _NAMES_SHOWN))


class _ScalarEntry(ValueEntry):
    def _written(self, preparing: Preparing) -> tuple[Record, str] | None:
        """A record and its field that hold the number as text, or None if `default` stands in."""
        record = preparing.record
        field = self.field_of(record)
        if field is None:
            return None
        if self.key is None:
            return record, field
        value = self.json_value(preparing, field)
        if value is None:
            return None
        if isinstance(value, bool):
            value = int(value)
        return Record(record.name, {self.key: str(value).encode(errors="replace")}), self.key


class IntegerEntry(_ScalarEntry):
    """int64 `[B]`."""

    kind: ClassVar[str] = "integer"

    integer: FieldNames
    default: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    one_hot: int | None = Field(default=None, ge=1, le=MAX_CLASSES)
    """The number of classes, for float32 `[B, classes]` with a 1 at the label."""

    @model_validator(mode="after")
    def _check(self) -> "IntegerEntry":
        if self.one_hot and self.default is not None and not 0 <= self.default < self.one_hot:
            raise ValueError(f"default must be one of the classes of one_hot, 0 to {self.one_hot - 1}")
        return self

    def label_range(self, count: int | None = None, key: str = "") -> LabelRange:
        """The entry's labels, if the config's `key` says that there are `count` classes."""
        is_in_index = self.key is None and self.fields[0] in LABEL_FIELDS
        return LabelRange(count, key, field=self.fields[0] if is_in_index else None)

    @cached_property
    def own_range(self) -> LabelRange | None:
        """None if it takes any number: it is no label, or a negative `default` marks unlabelled records."""
        if self.one_hot:
            return self.label_range(self.one_hot, f"batch.{self.name}.one_hot")
        is_label = (self.key or self.fields[0]) in LABEL_FIELDS
        return self.label_range() if is_label and (self.default or 0) >= 0 else None

    def prepare(self, preparing: Preparing) -> int | None:
        written = self._written(preparing)
        return self.default if written is None else read_integer(*written)

    def sample(self, prepared: int, sampling: Sampling) -> int:
        # A `map` comes next, and may be there to bring the labels into range.
        if self.own_range and sampling.recipe.map is None:
            self.own_range.check(prepared)
        return prepared

    def collate(self, values: list[Any]) -> dict[str, Any]:
        # A `map` may have put anything here, which must not be cut to a whole number.
        stacked = super().collate(values)
        if self.own_range:
            self.own_range.check_all(stacked[self.name])
        if self.one_hot is None:
            return stacked
        rows = np.zeros((len(values), self.one_hot), np.float32)
        rows[np.arange(len(values)), stacked[self.name]] = 1
        return {self.name: rows}


class NumberEntry(_ScalarEntry):
    """float32 `[B]`."""

    kind: ClassVar[str] = "number"

    number: FieldNames
    default: float | None = Field(default=None, ge=-3e38, le=3e38)

    def prepare(self, preparing: Preparing) -> float | None:
        written = self._written(preparing)
        return self.default if written is None else read_decimal(*written)

    def sample(self, prepared: float, sampling: Sampling) -> np.float32:
        return np.float32(prepared)
