"""The config keys that every source has.

The index applies them around the source, so a source's own code does not need to know about them.
"""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field, field_validator, model_validator

from batchserver.core.settings import Settings
from batchserver.sources.conditions import parse_condition
from batchserver.sources.join_keys import Join

WHOLE = (0.0, 1.0)
"""The `portion` that keeps every record."""
TIME_RANGE = ("start_time", "end_time")
"""The usual columns for the part of a video that a row describes."""
ROW_NUMBER = "__row__"
"""The `portion_by` that chooses records by their names, even if the names are row numbers."""
FINGERPRINT = re.compile("[0-9a-f]{32}")


class SourceKeys(Settings):
    version: str | None = None
    """Part of the fingerprint. Change it when files are edited but keep their names and sizes."""
    snapshot: str = "auto"
    """`auto` reindexes changed data, `stored` keeps the stored index, and a fingerprint pins a snapshot."""
    where: tuple[str, ...] = ()
    """Conditions on the `json` field, such as `aesthetic >= 5.5`. A record must meet all of them."""
    exclude: tuple[str, ...] = ()
    """Keys or record names to leave out."""
    exclude_file: str | None = None
    """A file with more keys or names to leave out, one on each line."""
    fields: dict[str, str] = Field(default_factory=dict)
    """Maps a pipeline's field name to the stored field or column. A source sees only the stored names."""
    join: tuple[Join, ...] = ()
    """Tables whose columns become fields of the records. See `sources/join/`."""
    portion: tuple[float, float] = WHOLE
    """Keeps the records whose key hashes into this part of [0, 1)."""
    portion_by: str | None = None
    """The field, or the value in `json`, that `portion` hashes. The default is the record's name."""
    time_range: tuple[str, str] | None = TIME_RANGE
    """The stored fields, or values such as `json.start`, between whose times a record's clips are taken."""
    max_lost_share: float | None = Field(default=None, ge=0, le=1)
    """The share of records that may be missing, damaged or incomplete. It changes no index or signature."""

    @field_validator("fields", mode="before")
    @classmethod
    def _check_fields(cls, fields: Any) -> Any:
        if fields in (None, ""):
            return {}
        if not isinstance(fields, Mapping) or not all(type(name) in (str, int) for name in fields.values()):
            raise ValueError("must map each of the pipeline's fields to one stored name, as in {txt: prompt}")
        return fields

    @field_validator("join", mode="before")
    @classmethod
    def _accept_single_join(cls, join: Any) -> Any:
        if join in (None, ""):
            return ()
        if isinstance(join, str):
            raise ValueError("must name a table and its column, as in {files: captions.parquet, by: key}")
        return join if isinstance(join, list | tuple) else (join,)

    @field_validator("portion", mode="before")
    @classmethod
    def _check_portion_is_pair(cls, portion: Any) -> Any:
        if portion in (None, ""):
            return WHOLE
        if not isinstance(portion, list | tuple) or len(portion) != 2:
            raise ValueError("must be a start and an end, such as [0, 0.98]")
        return portion

    @model_validator(mode="after")
    def _check_portion(self) -> "SourceKeys":
        start, end = self.portion
        if not 0 <= start < end <= 1:
            raise ValueError(
                f"portion [{start:g}, {end:g}] must rise from 0 or more to 1 or less, as [0.98, 1] does"
            )
        if self.portion_by and "portion" not in self.model_fields_set:
            raise ValueError("portion_by needs a `portion`, such as [0, 0.98]")
        return self

    @field_validator("where", "exclude", mode="before")
    @classmethod
    def _accept_single_value(cls, value: Any) -> Any:
        if value in (None, ""):
            return ()
        return (value,) if isinstance(value, (str, int)) else value

    @field_validator("where")
    @classmethod
    def _check_conditions(cls, conditions: tuple[str, ...]) -> tuple[str, ...]:
        for text in conditions:
            parse_condition(text)
        return conditions

    @field_validator("snapshot", mode="before")
    @classmethod
    def _check_snapshot(cls, value: Any) -> str:
        snapshot = "auto" if value in (None, "") else str(value).strip().lower()
        if snapshot not in ("auto", "stored") and not FINGERPRINT.fullmatch(snapshot):
            raise ValueError(
                f"must be auto, stored, or a fingerprint that `batchserver index` prints, not {value!r:.60}"
            )
        return snapshot

    @property
    def pin(self) -> str | None:
        """The fingerprint that the config pins, if any."""
        return None if self.snapshot in ("auto", "stored") else self.snapshot

    @property
    def portion_field(self) -> str | None:
        """The stored field or JSON value that `portion` hashes. None if it hashes the record's name."""
        if not self.portion_by or self.portion_by == ROW_NUMBER:
            return None
        return self.fields.get(self.portion_by, self.portion_by)
