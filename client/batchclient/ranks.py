"""Finds this process's rank and the world size, which determine its share of each step."""

import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from batchclient.errors import LoaderError


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    is_fallback: bool = False
    """Whether a single rank was only assumed. A process group that starts later then overrides it."""


def resolve_ranks(rank: int | None, world_size: int | None, process_group: Any) -> Ranks:
    """Use the arguments. Take any that are None from `torch.distributed`, or else from the environment."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        found = _detect(process_group)
        if found is None:
            if rank or world_size:
                raise LoaderError("pass both rank and world_size, or start torch.distributed first")
            _refuse_lone_slurm_task()
            return Ranks(0, 1, is_fallback=True)
        if rank is None:
            rank = found.rank
        if world_size is None:
            world_size = found.world_size
    if not 0 <= rank < world_size:
        raise LoaderError(f"there is no rank {rank} in a world of {world_size}; check rank and world_size")
    return Ranks(rank, world_size)


def _detect(process_group: Any) -> Ranks | None:
    if process_group is not None or (dist.is_available() and dist.is_initialized()):
        return Ranks(dist.get_rank(process_group), dist.get_world_size(process_group))
    rank = os.environ.get("RANK", "")
    world_size = os.environ.get("WORLD_SIZE", "")
    if not rank and world_size in ("", "1"):
        return None
    try:
        return Ranks(int(rank), int(world_size))
    except ValueError:
        raise LoaderError(
            f"RANK is {rank!r} and WORLD_SIZE is {world_size!r}; set both to integers, start "
            "torch.distributed before the loader's first use, or pass rank and world_size"
        ) from None


def _refuse_lone_slurm_task() -> None:
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")
    if tasks.isdigit() and int(tasks) > 1:
        raise LoaderError(
            f"this Slurm job has {tasks} tasks, and each would get the same batches; start torch.distributed "
            "before the loader's first use, or pass rank and world_size"
        )
