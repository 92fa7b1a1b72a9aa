"""Gathers one row for each real sample, in a step whose batches are short or contain padding.

Each rank drops its own padding, and the ranks then gather the remaining rows. The sequence of collective
calls must depend only on the data's structure, and never on one rank's batch. Otherwise the ranks would
deadlock.
"""

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from batchclient.loader import Loader, tracker_of


def gather_real_samples(accelerator: Accelerator, loader: Loader, data: Any, as_objects: bool) -> Any:
    """Gather `data` from all ranks, without padding.

    `data` is a list, or tensors in any containers, with one row for each sample of the loader's last batch.
    """
    if as_objects or not _holds_only_tensors(data):
        return gather_object(_real_rows(loader, data))
    return recursively_apply(partial(_gather_tensor, accelerator, loader), data)


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _gather_tensor(accelerator: Accelerator, loader: Loader, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.ndim:
        gathered: torch.Tensor = accelerator.gather(tensor)
        return gathered
    rows = _real_rows(loader, tensor)
    counts = accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    # A collective needs tensors of equal size, and some backends reject empty ones.
    size = max(*counts, 1)
    padded = torch.cat([rows, rows.new_zeros(size - len(rows), *rows.shape[1:])])
    shares = accelerator.gather(padded).split(size)
    return torch.cat([share[:count] for share, count in zip(shares, counts, strict=True)])


def _real_rows(loader: Loader, rows: Any) -> Any:
    """Drop the rows of padding samples.

    A dict is returned unchanged. Outside packs, so is a value whose length is neither the batch's nor
    `batch_size`, because its rows cannot be matched to samples.
    """
    assert loader.last_batch
    is_real = loader.last_batch.is_real
    if tracker_of(loader).ready_cursor().plan.description.packed and not isinstance(rows, dict):
        # A pack is entirely real or entirely padding, so it does not matter what its rows stand for.
        return rows if all(is_real) else rows[:0]
    # Trainer repeats a batch's loss `batch_size` times, even if the batch is shorter.
    if isinstance(rows, dict) or len(rows) not in (len(is_real), loader.batch_size):
        return rows
    kept = [index for index, real in enumerate(is_real) if real]
    if isinstance(rows, list | tuple):
        return [rows[index] for index in kept]
    return rows[kept]
