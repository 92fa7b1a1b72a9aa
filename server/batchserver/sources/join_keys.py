"""The config keys of one join."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from batchserver.core.settings import Settings


class Join(Settings):
    files: tuple[str, ...] | dict[str, str]
    """Tables in any format that the `table` source reads. They may be in object storage, on the Hub or in a
    zip.

    A folder stands for its Parquet files. They are read with the source's `storage_options`, or else with the
    index's. `{COLUMN: FILE}` names a text file for each column, with one value on each line.
    """
    by: str | dict[str, str]
    """The column that holds each record's name or tar key. `{COLUMN: FIELD}` matches a field, or a value in
    `json`, instead.

    When a field is matched, any number of records may share a row, folders must be equal, and letter case
    counts unless the value names a file.
    """
    columns: tuple[str, ...] = Field(default=())
    """The columns to join. The default is all but the one in `by`."""
    on_missing: Literal["error", "skip", "keep"] = "error"
    """For a record without a row: `error` refuses to start, `skip` leaves the record out, and `keep` serves
    it unchanged.

    A skipped record does not count as lost. A record that `exclude`, `portion` or a condition on its own
    values leaves out needs no row. With `keep`, an empty cell also leaves the record's own field in place.
    """
    on_duplicate: Literal["error", "first", "last", "list"] = "error"
    """For a record with several rows: `error` refuses to start, `first` or `last` takes one, and `list` makes
    each column a list.
    """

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
