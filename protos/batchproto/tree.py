"""Walking a batch. This is the one place that says which values are containers, and what they hold."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Literal

import numpy as np

MAX_DEPTH = 24
"""How deep the containers of a batch may nest."""

Path = tuple[Any, ...]
"""The keys and indices that lead from a batch to one of its values."""

Kind = Literal["dict", "attribute_dict", "named_tuple", "list", "tuple", "dataclass"]
"""The containers, under the names that `Value` has for them in batch.proto."""

_PLAIN_LEAVES = frozenset({bool, int, float, str, bytes, type(None), np.ndarray})


class Leaf:
    """The base of dataclasses that are one value of a batch, not a container of their fields."""


def kind_of(value: Any) -> Kind | None:
    """None if `value` is a leaf."""
    # Most values are these, and the general tests below take ten times as long.
    if type(value) in _PLAIN_LEAVES:
        return None
    is_dataclass = dataclasses.is_dataclass(type(value))
    if isinstance(value, Mapping):
        # As the outputs of Hugging Face's tokenizers and models are.
        is_read_by_attribute = is_dataclass or hasattr(type(value), "__getattr__")
        return "attribute_dict" if is_read_by_attribute else "dict"
    if isinstance(value, tuple):
        return "named_tuple" if hasattr(value, "_fields") else "tuple"
    if isinstance(value, list):
        return "list"
    if is_dataclass and not isinstance(value, Leaf):
        return "dataclass"
    return None


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's values, each with its key, field name or index. None if `value` is a leaf."""
    match kind_of(value):
        case "dict" | "attribute_dict":
            return list(value.items())
        case "named_tuple":
            return list(zip(value._fields, value, strict=True))
        case "list" | "tuple":
            return list(enumerate(value))
        case "dataclass":
            return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def map_children(function: Callable[[Any], Any], value: Any) -> Any:
    """A container of the same kind, with `function` applied to what it holds. A leaf stays as it is."""
    mapped = {key: function(item) for key, item in children(value) or ()}
    match kind_of(value):
        case "dict" | "attribute_dict":
            if not isinstance(value, MutableMapping):
                return mapped
            mapping = copy.copy(value)
            for key, item in mapped.items():
                mapping[key] = item
            return mapping
        case "named_tuple":
            return value._make(mapped.values())
        case "list":
            return list(mapped.values())
        case "tuple":
            return tuple(mapped.values())
        case "dataclass":
            # Not through its constructor, which may compute the fields anew.
            instance = copy.copy(value)
            for name, item in mapped.items():
                object.__setattr__(instance, name, item)
            return instance
    return value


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
    match kind_of(value):
        case "list":
            return list(mapped.values())
        case "tuple":
            return tuple(mapped.values())
    return mapped
