"""The environment of the server's child processes. `batchproto.processes` starts and ends them."""

import os
from collections.abc import Mapping

from batchproto.processes import ONE_THREAD


def worker_environment(memory_share: int, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the environment for a child that runs pipelines and may use `memory_share` bytes."""
    defaults = {
        **ONE_THREAD,
        # By default, glibc returns each batch's pages to the system and faults them in again for the next
        # batch, which costs a third of the CPU time.
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(min(memory_share // 2, 1 << 30)),
        # Otherwise gRPC keeps serving from a process that a user's dataset forks.
        "GRPC_ENABLE_FORK_SUPPORT": "0",
        # Otherwise anyone can fill the log with failed TLS handshakes, in lines that ignore `log_format`.
        "GRPC_VERBOSITY": "ERROR",
    }
    # Code that iterates over a set of strings must give the same batches on every worker.
    required = {"PYTHONHASHSEED": "0"}
    return {**defaults, **inherited, **required}
