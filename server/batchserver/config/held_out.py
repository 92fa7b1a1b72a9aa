"""Checks that `portion` keeps evaluation records apart from training records. They read no data."""

import os
from collections.abc import Mapping

from batchserver.core.errors import ConfigError
from batchserver.sources.base import ROW_NUMBER, WHOLE, Source
from batchserver.storage import is_remote

_LOCATION_KEYS = ("root", "files", "shards", "path", "list_file")


def check_portion_key(source: Source, where: str) -> None:
    """Deleting one row renumbers the rows after it, and so moves them between portions."""
    if source.names_are_row_numbers and source.portion != WHOLE and not (source.portion_by or source.pin):
        raise ConfigError(
            f"{where}.portion: records are named by their row numbers, so rewriting the files would move "
            "training rows into validation. Set `portion_by: COLUMN`, naming a column that identifies a "
            f"record, or `portion_by: {ROW_NUMBER}` if the files never change"
        )


def check_disjoint_portions(training: Mapping[str, Source], held_out: Mapping[str, Source]) -> None:
    """Both are by the source's dotted key in the config."""
    for held_out_key, held_out_source in held_out.items():
        for training_key, training_source in training.items():
            if _is_split_by_portion(training_source, held_out_source):
                _check_pair(training_source, training_key, held_out_source, held_out_key)


def _is_split_by_portion(training: Source, held_out: Source) -> bool:
    if training.portion == held_out.portion == WHOLE:
        return False
    if training.where and held_out.where and set(training.where) != set(held_out.where):
        return False  # The conditions may be what separates them.
    return _location(training) == _location(held_out)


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
            f"{held_out_key}: it hashes other keys than {training_key}, so their portions overlap; give both "
            "the same `type` and `portion_by`"
        )


def _hashed_field(source: Source) -> str | None:
    return source.portion_field and source.portion_field.removeprefix("json.")


def _location(source: Source) -> tuple[set[str], str | None]:
    """The paths that the source names, in one spelling, and its split."""
    paths = set()
    for key in _LOCATION_KEYS:
        value = getattr(source, key, None) or ()
        for path in (value,) if isinstance(value, str) else value:
            paths.add(path.rstrip("/") if is_remote(path) else os.path.realpath(os.path.expanduser(path)))
    return paths, getattr(source, "split", None)
