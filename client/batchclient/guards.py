"""Refusing to run inside wrappers that would repeat or lose batches without a word."""

import traceback

from torch.utils.data import get_worker_info

from batchclient.errors import LoaderError


def refuse_data_loader_worker() -> None:
    if get_worker_info() is not None:
        raise LoaderError(
            "each DataLoader worker would give the same batches; iterate over this loader itself, or "
            "wrap it with DataLoader(loader, batch_size=None, num_workers=0)"
        )


def refuse_second_sharding() -> None:
    """Accelerate tells a dataset nothing of what it does, so only the call stack shows it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            raise LoaderError(
                "Accelerate would shard this rank's share again, and the rest would be lost; pass the loader "
                "itself to prepare(), with no DataLoader around it"
            )
