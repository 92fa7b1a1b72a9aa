"""The cores, the memory and the open files that this process may use."""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# macOS reports no hard limit on open files, yet refuses a soft one above this.
_MACOS_OPEN_FILES = 10_240


def usable_cores() -> int:
    """The one count of cores: those of the affinity mask, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """The machine's bytes, or fewer under a container's limit."""
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(values[0] for values in limits)])


def worker_count(configured: int | None) -> int:
    if sys.platform != "linux":
        # Only Linux spreads connections over the processes that share a port.
        return 1
    return configured or usable_cores()


def raise_file_limit() -> None:
    """Let this process and its children open as many files as they may. Each connection is one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MACOS_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _cgroup_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The integers in `files`, for this process's cgroup and each one above it that sets a limit.

    `controller` is empty for version 2 of cgroups, which has one tree for all controllers.
    """
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            # A group without a limit has no such file, or holds "max" or -1 in it.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((CGROUP_ROOT / controller / folder / name).read_text() for name in files)
                values = [int(word) for word in text.split()]
                if values and min(values) > 0:
                    yield values
