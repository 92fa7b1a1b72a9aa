"""Undoes collation: splits any batch into columns, each of which has a value for every sample.

A batch does not say which of its axes is the batch axis, so this module guesses. An array or a list is split
if its length is the batch size. Anything else is left off the sheet.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from batchproto.tree import children, leaves, map_leaves
from batchproto.values import Constant, Pixels

Columns = dict[str, dict[int, Any]]
"""Values by the path of their leaf, then by sample. A value is an array, a string, bytes or a number."""

_SampleValue = tuple[str, int, Any]
"""A leaf's path, a sample's index, and that sample's value."""


def columns_of(batch: Any, size: int) -> tuple[Columns, int]:
    """Return the columns and their length, which is `size` unless collation has added or dropped samples."""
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
    """Convert a leaf to a real-valued array with an axis, to Python values, or to None to skip it."""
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


def _split(node: Any, path: str, size: int) -> Iterator[_SampleValue]:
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
    """Yield the leaves of one sample. A list of numbers, such as token ids, counts as one leaf."""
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
    """Return whether `node` has one item per sample. `(images, labels)` does not, even at batch size 2."""
    if not isinstance(node, list | tuple) or len(node) != size:
        return False
    if isinstance(node, tuple) and all(
        isinstance(item, list | np.ndarray) and len(item) == size for item in node
    ):
        return False
    # At these batch sizes, `_is_batched` would mistake an image's channels for the batch axis.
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
