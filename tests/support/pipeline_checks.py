"""Running a pipeline on records made by hand, and comparing batches."""

from collections.abc import Mapping

import numpy as np
import torch

from batchproto.values import Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.records import Record
from batchserver.core.settings import import_object
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.hooks import hooks_of


def pipeline(type, **keys):
    return import_object(PIPELINE_TYPES[type]).parse(keys, "pipeline")


def record(fields, key="0", **metadata):
    return Record(f"shard.tar/{key}", fields, {"key": key, **metadata})


def batch_of(made, records, seed=0, epoch=0):
    """What the pipeline collates from `records` at positions from 0, with 8-bit images widened."""
    made.open()
    samples = [
        made.sample(
            hooks_of(made).settle_prepared(made.prepare(record)),
            Visit(seed, epoch, position, record.name, record.metadata),
        )
        for position, record in enumerate(records)
    ]
    batch = made.collate(samples, BatchScope(seed, epoch, 0, len(samples)))
    if not isinstance(batch, dict):
        return batch
    return {key: value.widen() if isinstance(value, Pixels) else value for key, value in batch.items()}


def same(first, second):
    """Whether two batches have the same structure, dtypes and values."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, torch.Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    if isinstance(first, np.ndarray):
        return first.dtype == second.dtype and np.array_equal(first, second)
    return first == second


def layout(batch):
    """Each entry's dtype and shape; for a list, the type of its items and its length."""
    return {
        key: (type(value[0]), len(value)) if isinstance(value, list) else (value.dtype, *value.shape)
        for key, value in batch.items()
    }


def find_crop(crop, image):
    """Where `crop` lies in `image`, both `[H, W, 3]`: `(top, left, flipped)`, or None."""
    crop, image = np.asarray(crop), np.asarray(image)
    height, width = crop.shape[:2]
    for flipped, candidate in ((False, crop), (True, crop[:, ::-1])):
        for top, left in np.argwhere((image == candidate[0, 0]).all(axis=2)).tolist():
            if np.array_equal(image[top : top + height, left : left + width], candidate):
                return top, left, flipped
    return None
