"""Traverses a batch. Only this module defines which values are containers, and what their children are."""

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
"""The kinds of container, named as the fields of `Value` in batch.proto."""

_PLAIN_LEAVES = frozenset({bool, int, float, str, bytes, type(None), np.ndarray})


class Leaf:
    """The base class of dataclasses that count as one value of a batch, and not as a container."""


def kind_of(value: Any) -> Kind | None:
    """Return the kind of container that `value` is, or None for a leaf."""
    # This is a fast path for the most common values. The tests below take ten times as long.
    if type(value) in _PLAIN_LEAVES:
        return None
    is_dataclass = dataclasses.is_dataclass(type(value))
    if isinstance(value, Mapping):
        # The outputs of Hugging Face's tokenizers and models are mappings that are also read by attribute.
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
    """Return a container's items as pairs of a key, field name or index and a value, or None for a leaf."""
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
    """Return a container of the same kind with `function` applied to each child. A leaf is unchanged."""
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
            # Copy the instance instead of calling its constructor, which may recompute the fields.
            instance = copy.copy(value)
            for name, item in mapped.items():
                object.__setattr__(instance, name, item)
            return instance
    return value


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield every leaf with its path, in order. A container deeper than `MAX_DEPTH` counts as a leaf."""
    items = children(value)
    if items is None or len(path) > MAX_DEPTH:
        yield path, value
        return
    for key, item in items:
        yield from leaves(item, (*path, key))


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """Return a copy with `function` applied to each leaf. Containers with keys or fields become dicts."""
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
