"""Batches as JSON that is short enough to commit, and how two such summaries are compared."""

import hashlib
import math
from collections.abc import Mapping

import numpy as np
import torch

LISTED_ELEMENTS = 16
STRETCHES = 16
# Rounding moves a projection by about 1e-7, or 1e-6 behind a model. Other noise or another crop: about 0.5.
TOLERANCE = 1e-4


def summarise(batch, approximate=()):
    """`approximate` names the entries of the batch that CPUs may round differently."""
    if not isinstance(batch, Mapping):
        return _summary(batch, exact=True)
    assert set(approximate) <= set(batch), f"the batch has only {list(batch)}"
    return _mapping_summary(batch, {key: key not in approximate for key in batch})


def _mapping_summary(mapping, exact_by_key):
    return {
        "keys": list(mapping),
        "by_attribute": all(hasattr(mapping, key) for key in mapping),
        "entries": {key: _summary(value, exact_by_key[key]) for key, value in mapping.items()},
    }


def _summary(value, exact):
    if isinstance(value, torch.Tensor):
        return _tensor_summary(value, exact)
    if isinstance(value, Mapping):
        return _mapping_summary(value, dict.fromkeys(value, exact))
    if isinstance(value, list):
        return [_summary(item, exact) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_summary(item, exact) for item in value]}
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}
    assert isinstance(value, str | int | float | None), f"there is no summary of a {type(value)}"
    return value


def _tensor_summary(tensor, exact):
    summary = {"tensor": f"{tensor.dtype} {list(tensor.shape)}"}
    elements = tensor.contiguous().flatten()
    if not exact:
        summary["projections"] = _projections(elements.double().numpy())
    elif len(elements) <= LISTED_ELEMENTS and not tensor.is_floating_point():
        summary["values"] = elements.tolist()
    else:
        summary["sha256"] = hashlib.sha256(elements.view(torch.uint8).numpy()).hexdigest()[:32]
    return summary


def _projections(elements):
    """A weighted sum of each stretch. Every element counts, and so does its place."""
    projections = []
    for stretch in np.array_split(elements, min(STRETCHES, len(elements))):
        weights = np.cos(np.arange(len(stretch), dtype=np.float64) ** 2)
        projection = (stretch * weights).sum() / math.sqrt(len(stretch))
        projections.append(float(f"{projection:.7g}"))
    return projections


def differences(found, expected, place=""):
    """A line for each place where two summaries differ."""
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        children = list(expected)
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        children = range(len(expected))
    elif _agree(found, expected, place):
        return []
    else:
        return [f"{place}: {found!r}, but the release gave {expected!r}"]
    return [line for key in children for line in differences(found[key], expected[key], f"{place}/{key}")]


def _agree(found, expected, place):
    if "/projections/" in place:
        return math.isclose(found, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return type(found) is type(expected) and found == expected


def assert_same(found, expected):
    lines = differences(found, expected)
    assert not lines, "\n".join([f"{len(lines)} differences", *lines[:20]])
