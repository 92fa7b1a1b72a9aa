"""Recognising a folder or a file of Parquet or Arrow, for `batchserver init`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from batchserver.sources.columnar.source import Arrow, Parquet
from batchserver.sources.columns import Kind
from batchserver.sources.files.globs import NoMatch


class Layout(NamedTuple):
    source: dict[str, Any]
    """The source's keys for a config. Of several splits it chooses `train`, or else the first."""
    splits: list[str]
    columns: dict[str, Kind]
    """Of the chosen split, by the names that ask for them."""
    classes: tuple[str, ...]
    """The names of the labels in `cls`."""


def recognise(location: str, storage_options: Mapping[str, str] | None = None) -> Layout | None:
    """None if there are no such files. Raises `ConfigError` if there are, but they cannot be read.

    A table of paths may be Parquet too. It has no column of the kinds `IMAGE`, `VIDEO`, `BYTES` or `ARRAY`.
    """
    for type_name, source_class in (("parquet", Parquet), ("arrow", Arrow)):
        source = source_class.parse({"files": location, "storage_options": storage_options}, "source")
        try:
            listed = source.parts_by_split({})
        except NoMatch:
            continue
        if not listed or not all(part.name.lower().endswith(source.suffix) for part in listed):
            continue
        keys = {"type": type_name, "files": location}
        splits = sorted({split for split in listed.values() if split is not None})
        if len(splits) > 1:
            keys["split"] = "train" if "train" in splits else splits[0]
        first = next(part for part, split in listed.items() if keys.get("split") in (None, split))
        schema = source.schema_of(first)
        return Layout(keys, splits, schema.kinds(), schema.classes("cls"))
    return None
