"""Stacking samples by the rules of torch's `default_collate`, without importing torch for arrays."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchserver.core.errors import UnequalShapes


def default_collate(samples: Sequence[Any], key: str = "sample", *, stack: bool = True) -> Any:
    """Stack arrays, tensors and numbers, collate dicts and sequences item by item, and list the rest.

    `key` names the samples in errors. If `stack` is false, arrays and tensors are listed too, even if their
    shapes happen to agree.
    """
    first = samples[0]
    if not stack and getattr(first, "ndim", 0) > 0:
        return list(samples)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(first, torch.Tensor):
        _require_equal_shapes(samples, key)
        return torch.stack([torch.as_tensor(sample) for sample in samples])
    if isinstance(first, np.ndarray):
        _require_equal_shapes(samples, key)
        return np.stack(samples)
    if isinstance(first, np.number | np.bool_ | int | float):
        return np.array(samples)
    if isinstance(first, Mapping):
        _require_equal([sorted(map(str, sample)) for sample in samples], key, "keys")
        return {
            name: default_collate([s[name] for s in samples], f"{key}[{name!r}]", stack=stack)
            for name in first
        }
    if isinstance(first, list | tuple):
        _require_equal([len(sample) for sample in samples], key, "lengths")
        columns = [
            default_collate([s[i] for s in samples], f"{key}[{i}]", stack=stack) for i in range(len(first))
        ]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    return list(samples)


def _require_equal_shapes(samples: Sequence[Any], key: str) -> None:
    _require_equal([tuple(np.shape(sample)) for sample in samples], key, "shapes")


def _require_equal(values: list[Any], key: str, what: str) -> None:
    for index, value in enumerate(values):
        if value != values[0]:
            raise UnequalShapes(
                f"cannot stack {key}: its {what} differ within a batch ({values[0]} and {value}); "
                "crop, pad or bucket the samples",
                samples=(0, index),
            )
