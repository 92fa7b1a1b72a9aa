"""Undoing collation: from any batch to its leaves, each with a value for every sample.

Nothing says which axis of a batch counts its samples, so this guesses: an array or a list is split if it is
as long as the batch, and what is not is left off the sheet.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from batchproto.tree import children, leaves, map_leaves
from batchproto.values import Constant, Pixels

Columns = dict[str, dict[int, Any]]
"""By a leaf's path, then by sample. Values are arrays, strings, bytes and numbers."""

_Entry = tuple[str, int, Any]
"""A path, a sample, and its value there."""


def columns_of(batch: Any, size: int) -> tuple[Columns, int]:
    """The columns and their length, which is `size` unless collation has added or dropped samples."""
    tree = map_leaves(_showable, batch)
    entries = list(_split(tree, "", size))
    arrays = [leaf for _, leaf in leaves(tree) if isinstance(leaf, np.ndarray)]
    if arrays and not entries:
        size = len(max(arrays, key=np.size))
        entries = list(_split(tree, "", size))
    columns: Columns = {}
    for path, sample, value in entries:
        columns.setdefault(path or "batch", {})[sample] = value
    return columns, size


def _showable(leaf: Any) -> Any:
    """An array of real numbers with at least one axis, plain Python values, or None to leave it out."""
    if isinstance(leaf, Constant):
        return None
    if isinstance(leaf, Pixels):
        has_channels = leaf.data.ndim > 3
        return np.moveaxis(leaf.data, leaf.channel_axis, -1) if has_channels else leaf.data
    if not isinstance(leaf, np.ndarray | np.generic):
        return leaf
    if leaf.dtype.kind == "c":
        return None
    if leaf.ndim == 0 or leaf.dtype.kind in "US":
        return leaf.tolist()
    return leaf


def _split(node: Any, path: str, size: int) -> Iterator[_Entry]:
    if isinstance(node, np.ndarray):
        if len(node) == size:
            for sample, row in enumerate(node):
                yield path, sample, row if row.ndim else row.item()
    elif _lists_samples(node, size):
        for sample, item in enumerate(node):
            for leaf_path, leaf in _values_of_sample(item, path):
                yield leaf_path, sample, leaf
    else:
        for child_path, child in _named_children(node, path):
            yield from _split(child, child_path, size)


def _values_of_sample(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Its leaves, except that a list of numbers, such as token ids, is one value."""
    is_list = isinstance(node, list | tuple)
    if is_list and node and all(isinstance(item, int | float) for item in node):
        yield path, np.array(node)
    elif children(node) is not None:
        for child_path, child in _named_children(node, path):
            yield from _values_of_sample(child, child_path)
    elif node is not None:
        yield path, node


def _named_children(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    for key, child in children(node) or ():
        if not isinstance(node, dict):
            yield f"{path or 'batch'}[{key}]", child
        elif path:
            yield f"{path}.{key}", child
        else:
            yield str(key), child


def _lists_samples(node: Any, size: int) -> bool:
    """Tells a list of two samples from `(images, labels)` at batch size 2."""
    if not isinstance(node, list | tuple) or len(node) != size:
        return False
    if isinstance(node, tuple) and all(
        isinstance(item, list | np.ndarray) and len(item) == size for item in node
    ):
        return False
    # An image's channels would pass for the samples of a batch of this size.
    if size in (1, 3, 4) and all(isinstance(item, np.ndarray) and item.ndim == 3 for item in node):
        return True
    return not all(_is_batched(item, size) for item in node)


def _is_batched(node: Any, size: int) -> bool:
    if isinstance(node, dict):
        return all(_is_batched(item, size) for item in node.values() if item is not None)
    if isinstance(node, list | tuple):
        is_nested = any(isinstance(item, np.ndarray | dict | list | tuple) for item in node)
        if is_nested:
            return all(_is_batched(item, size) for item in node)
    return isinstance(node, np.ndarray | list | tuple) and len(node) == size
