"""Checks that `portion` keeps evaluation records apart from training records, without reading data."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase

from batchserver.core.errors import ConfigError
from batchserver.sources.base import Source
from batchserver.sources.files.braces import expand_braces
from batchserver.sources.keys import ROW_NUMBER, WHOLE
from batchserver.storage import is_remote

_FILE_KEYS = ("files", "shards", "path", "list_file")


def check_portion_key(source: Source, where: str) -> None:
    """Refuse a `portion` that hashes row numbers: deleting a row would move later rows between portions."""
    if (
        source.traits.names_are_row_numbers
        and source.portion != WHOLE
        and not (source.portion_by or source.pin)
    ):
        raise ConfigError(
            f"{where}.portion: records are named by their row numbers, so rewriting the files would move "
            "training rows into validation. Set `portion_by: COLUMN`, naming a column that identifies a "
            f"record, or `portion_by: {ROW_NUMBER}` if the files never change"
        )


def check_disjoint_portions(training: Mapping[str, Source], held_out: Mapping[str, Source]) -> None:
    """Refuse overlapping portions of the same data. Both mappings are keyed by the source's dotted key."""
    for held_out_key, held_out_source in held_out.items():
        for training_key, training_source in training.items():
            if _is_split_by_portion(training_source, held_out_source):
                _check_pair(training_source, training_key, held_out_source, held_out_key)


def _is_split_by_portion(training: Source, held_out: Source) -> bool:
    """Return whether the two sources read the same data, so that only `portion` can separate them."""
    if training.portion == held_out.portion == WHOLE:
        return False
    if training.where and held_out.where and set(training.where) != set(held_out.where):
        return False  # The conditions may be what separates them.
    if getattr(training, "split", None) != getattr(held_out, "split", None):
        return False
    if _paths(training, "root") != _paths(held_out, "root"):
        return False
    first, second = _paths(training, *_FILE_KEYS), _paths(held_out, *_FILE_KEYS)
    return first == second or _includes_some(first, second) or _includes_some(second, first)


def _includes_some(patterns: set[str], paths: set[str]) -> bool:
    """Return whether any of `patterns`, which are files, folders or wildcards, covers one of `paths`."""
    wildcards = [pattern for pattern in patterns if "*" in pattern or "?" in pattern]
    return any(
        path in patterns
        or os.path.dirname(path) in patterns
        or any(fnmatchcase(path, each) and path.count("/") == each.count("/") for each in wildcards)
        for path in paths
    )


def _check_pair(training: Source, training_key: str, held_out: Source, held_out_key: str) -> None:
    if max(training.portion[0], held_out.portion[0]) < min(training.portion[1], held_out.portion[1]):
        key, (start, end) = training_key, held_out.portion
        if held_out.portion == WHOLE:
            key, (start, end) = held_out_key, training.portion
        rest = f"[0, {start:g}]" if start > 1 - end else f"[{end:g}, 1]"
        raise ConfigError(
            f"{held_out_key}: its `portion` overlaps that of {training_key}, so it would evaluate on "
            f"training records. Set `portion: {rest}` in {key}. To evaluate on training records on purpose, "
            "put `train` in the dataset's name, as in `train_eval`"
        )
    if type(training) is not type(held_out) or _hashed_field(training) != _hashed_field(held_out):
        raise ConfigError(
            f"{held_out_key}: it hashes different keys from {training_key}, so their portions overlap; "
            "give both the same `type` and `portion_by`"
        )


def _hashed_field(source: Source) -> str | None:
    return source.portion_field and source.portion_field.removeprefix("json.")


def _paths(source: Source, *keys: str) -> set[str]:
    """Return the paths that these keys name, normalized and with their braces expanded."""
    paths: set[str] = set()
    for key in keys:
        value = getattr(source, key, None) or ()
        for path in (value,) if isinstance(value, str) else value:
            full = path.rstrip("/") if is_remote(path) else os.path.realpath(os.path.expanduser(path))
            paths.update([full] if key == "root" else expand_braces(full))
    return paths
