"""The config keys that every source has.

The index applies them around the source, so a source's own code does not need to know about them.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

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
    """Any text, which becomes part of the fingerprint. Change it if you edit files but keep their names and
    sizes.
    """
    snapshot: str = "auto"
    """`auto` scans the data that has changed. `stored` uses the last index without checking it. A fingerprint
    pins that snapshot.
    """
    where: tuple[str, ...] = ()
    """A condition on the `json` field, or a list of conditions that must all hold."""
    exclude: tuple[str, ...] = ()
    """Records to leave out. Give each one's name, its tar key, or the name of one of its files.

    A file name needs no folders unless several records have it, and a leading `/` means the top of the
    source. A leading `./` and backslashes make no difference.
    """
    exclude_file: str | None = None
    """A file or URL with more records to leave out, one on each line."""
    fields: dict[str, str] = Field(default_factory=dict)
    """Says which stored field or column the pipeline gets under a name, as in `{txt: prompt}`.

    The name then means that field alone: a record without `prompt` has no caption, even if it stores a `txt`.
    `json` can be renamed too. A source's own code sees only the stored names.
    """
    join: tuple[Join, ...] = ()
    """Tables whose columns are added to the records."""
    portion: tuple[float, float] = WHOLE
    """The part of the records to keep, for a split into training and validation."""
    portion_by: str | None = None
    """The field, or the value in `json`, that decides a record's portion. The default is the record's name.

    It is hashed as UTF-8 text, without the white space around it. Records that lack it are left out and
    counted.
    """
    time_range: tuple[str, str] | None = TIME_RANGE
    """The two fields, or values such as `json.start`, that select a part of a record's video."""
    time_unit: Literal["s", "ms"] | None = None
    """The unit of numbers in `time_range`: by default `s`, or `ms` for names such as `start_ms`."""
    max_lost_share: float | None = Field(default=None, ge=0, le=1)
    """The share of records, from 0 to 1, that may be missing, damaged or incomplete.

    It changes no index, fingerprint or signature. An unreadable file counts as a file with the average number
    of records.
    """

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
