"""The cores and the memory that this process may use."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _cgroup_values(controller: str, *files: str) -> Iterator[list[int]]:
    """The integers in `files`, for this process's cgroup and each one above it that sets a limit."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):
                    text = " ".join((CGROUP_ROOT / controller / folder / name).read_text() for name in files)
                    values = [int(word) for word in text.split()]
                    if values and min(values) > 0:
                        yield values


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_cgroup_values("", "cpu.max"), *_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    limits = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(values[0] for values in limits)])


def worker_count(configured: int | None) -> int:
    # Only Linux spreads connections over the processes that share a port.
    return (configured or usable_cores()) if sys.platform == "linux" else 1
