"""Walking a batch. This is the one place that says which values are containers, and what they hold."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from batchproto.values import Constant, Pixels

MAX_DEPTH = 24
"""How deep the containers of a batch may nest."""

Path = tuple[Any, ...]
"""The keys and indices that lead from a batch to one of its values."""


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's values, each with its key, field name or index. None if `value` is a leaf."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, Pixels | Constant):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, in order. A container below `MAX_DEPTH` counts as a leaf."""
    items = children(value)
    if items is None or len(path) > MAX_DEPTH:
        yield path, value
        return
    for key, item in items:
        yield from leaves(item, (*path, key))


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """A copy with `function` applied to each leaf. Containers that have names become plain dicts."""
    items = children(value)
    if items is None or depth > MAX_DEPTH:
        return function(value)
    mapped = {key: map_leaves(function, item, depth + 1) for key, item in items}
    if isinstance(value, list):
        return list(mapped.values())
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(mapped.values())
    return mapped
