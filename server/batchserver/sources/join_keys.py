"""The config keys of one join."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from batchserver.core.settings import Settings


class Join(Settings):
    files: tuple[str, ...] | dict[str, str]
    """Tables, or for each column a text file that has one value on each line."""
    by: str | dict[str, str]
    """The column that holds each record's name or tar key, or `{column: field}` to match another field."""
    columns: tuple[str, ...] = Field(default=())
    """The columns to join. The default is all but the one in `by`."""
    on_missing: Literal["error", "skip", "keep"] = "error"
    """What to do with a record that has no row: leave it out, or serve it with its own fields."""
    on_duplicate: Literal["error", "first", "last", "list"] = "error"
    """What to do with a record that has several rows. `list` makes each column a list of their cells."""

    @field_validator("files", mode="before")
    @classmethod
    def _check_files(cls, files: Any) -> Any:
        if isinstance(files, str | os.PathLike):
            files = [files]
        paths = list(files.values()) if isinstance(files, Mapping) else files
        is_list = isinstance(paths, list | tuple) and len(paths) > 0
        if not is_list or not all(path and isinstance(path, str | os.PathLike) for path in paths):
            raise ValueError("must be a table's path, a list of them, or {COLUMN: FILE} for parallel lists")
        paths = tuple(map(os.fspath, paths))
        return dict(zip(files, paths, strict=True)) if isinstance(files, Mapping) else paths

    @field_validator("by", mode="before")
    @classmethod
    def _check_by(cls, by: Any) -> Any:
        names = [*by, *by.values()] if isinstance(by, Mapping) else [by]
        if not 0 < len(names) <= 2 or not all(type(name) in (str, int) and name != "" for name in names):
            raise ValueError("must be one column, as in `by: key`, or {COLUMN: FIELD}, as in `by: {id: uid}`")
        return by

    @field_validator("columns", mode="before")
    @classmethod
    def _accept_single_column(cls, columns: Any) -> Any:
        return (columns,) if isinstance(columns, str) else columns or ()

    @property
    def key_column(self) -> str:
        return self.by if isinstance(self.by, str) else next(iter(self.by))

    @property
    def key_field(self) -> str | None:
        """The field, or the value in `json`, that `key_column` holds. None if it holds records' names."""
        return None if isinstance(self.by, str) else self.by[self.key_column]

    @property
    def locations(self) -> list[str]:
        return list(self.files.values() if isinstance(self.files, dict) else self.files)
