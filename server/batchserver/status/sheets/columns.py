"""Undoing collation: from any batch to its leaves, each with a value for every sample."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchproto.tree import MAX_DEPTH
from batchproto.values import Constant, Pixels

Columns = dict[str, dict[int, Any]]
"""By a leaf's path, then by sample. Values are arrays, strings, bytes and numbers."""


def columns_of(batch: Any, size: int) -> tuple[Columns, int]:
    """The columns and their length, which is `size` unless collation has added or dropped samples."""
    tree = _plain(batch, 0)
    arrays = [leaf for _, leaf in _leaves(tree, "") if isinstance(leaf, np.ndarray) and leaf.ndim]
    entries = list(_split(tree, "", size))
    if not entries and arrays:
        size = len(max(arrays, key=np.size))
        entries = list(_split(tree, "", size))
    columns: Columns = {}
    for path, sample, value in entries:
        columns.setdefault(path or "batch", {})[sample] = value
    return columns, size


def _plain(value: Any, depth: int) -> Any:
    """Dicts, lists and leaves, with None for what cannot be shown."""
    torch = sys.modules.get("torch")
    if depth > MAX_DEPTH or isinstance(value, Constant):
        return None
    if isinstance(value, Pixels):
        return np.moveaxis(value.data, value.channel_axis, -1) if value.data.ndim > 3 else value.data
    if torch is not None and isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_meta or value.is_quantized:
            return None
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if is_narrow else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        if not value.ndim or value.dtype.kind in "US":
            return _plain(value.tolist(), depth + 1)
        return value if value.dtype.kind in "biuf" else None
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(type(value)) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return value if isinstance(value, str | bytes | int | float) else None


def _children(node: dict[str, Any] | list[Any], path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        return ((f"{path}.{key}" if path else key, item) for key, item in node.items())
    return ((f"{path or 'batch'}[{index}]", item) for index, item in enumerate(node))


def _leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, list) and node and all(isinstance(item, int | float) for item in node):
        yield path, np.array(node)
    elif isinstance(node, dict | list):
        for child_path, child in _children(node, path):
            yield from _leaves(child, child_path)
    elif node is not None:
        yield path, node


def _split(node: Any, path: str, size: int) -> Iterator[tuple[str, int, Any]]:
    if isinstance(node, np.ndarray):
        if len(node) == size:
            yield from ((path, i, row if row.ndim else row.item()) for i, row in enumerate(node))
    elif isinstance(node, list) and len(node) == size and not _holds_fields(node, size):
        for sample, item in enumerate(node):
            yield from ((leaf_path, sample, leaf) for leaf_path, leaf in _leaves(item, path))
    elif isinstance(node, dict | list):
        for child_path, child in _children(node, path):
            yield from _split(child, child_path, size)


def _holds_fields(items: list[Any], size: int) -> bool:
    """Tells `(images, labels)` at batch size 2 from a list of two samples."""
    are_images = size in (1, 3, 4) and all(isinstance(item, np.ndarray) and item.ndim == 3 for item in items)
    return not are_images and all(_is_batched(item, size) for item in items)


def _is_batched(node: Any, size: int) -> bool:
    if isinstance(node, dict):
        return all(_is_batched(item, size) for item in node.values() if item is not None)
    if isinstance(node, list) and any(isinstance(item, np.ndarray | dict | list) for item in node):
        return all(_is_batched(item, size) for item in node)
    return isinstance(node, np.ndarray | list) and len(node) == size
