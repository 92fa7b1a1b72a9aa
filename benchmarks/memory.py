"""Whether `server.memory` and `prefetch_bytes` hold: `python -m benchmarks.memory`. It needs Linux.

Growth is the kernel's own peak of resident memory, less what the process held before its first request.
"""

import argparse
import logging
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from batchserver import BatchScope, Pipeline
from benchmarks.measuring import process_tree, serving

MB = 1_000_000
TOLERANCE = 1.25
RANKS = 4
BATCHES_PER_RANK = 6
# The bound in MB, the workers, and the batch sizes to ask for, one after the other.
SERVER_CASES = [
    (200, 1, (128, 32, 4, 3, 2, 1)),
    (200, 2, (32, 4, 3, 2)),
    (300, 1, (32, 4, 5, 6)),
    (800, 1, (12,)),
]
PREFETCH_BYTES = 100 * MB
LARGEST_BATCH_MB = 100
TRAINER_BATCHES = 150


class Varying(Pipeline):
    """Batches of 4 to 100 MB."""

    def length(self) -> int:
        return 10_000

    def collate(self, samples: list[Any], scope: BatchScope) -> Any:
        megabytes = 4 + scope.draws("size").below(LARGEST_BATCH_MB - 3)
        return np.ones(megabytes * MB, np.uint8)


class Growth:
    """Of some processes, from now on."""

    def __init__(self, pids: list[int]) -> None:
        self._pids = pids
        for pid in pids:
            # This resets the peak to the present size.
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        self._before = self._sum_of_peaks()

    def bytes(self) -> int:
        return self._sum_of_peaks() - self._before

    def _sum_of_peaks(self) -> int:
        return sum(_status_bytes(pid, "VmHWM") for pid in self._pids)


def _status_bytes(pid: int, name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def train(address: str, batch_size: int, rank: int) -> str:
    """A rank that asks for far more than it takes."""
    # Not at the top: the server imports this module for `Varying`, and should not load torch.
    from batchclient import LoaderError, RemoteLoader

    with RemoteLoader(address, batch_size=batch_size, rank=rank, world_size=RANKS, prefetch=16) as loader:
        try:
            for _ in islice(loader, BATCHES_PER_RANK):
                time.sleep(0.1)
        except LoaderError as error:
            if "server.memory" not in str(error):
                raise
            return "refused"
    return "served"


def server_holds(images: str, bound_mb: int, workers: int, batch_sizes: tuple[int, ...]) -> bool:
    dataset = {
        "source": {"type": "image_folder", "root": images},
        "pipeline": {"type": "pyramid_flow", "resolution": 1024},
        "samples_per_epoch": 100_000,
    }
    config = {"server": {"memory": bound_mb * MB}, "datasets": {"train": dataset}}
    with serving(config, workers) as server, ThreadPoolExecutor(RANKS) as pool:
        growth = Growth([process.pid for process in process_tree(server.pid)])
        for batch_size in batch_sizes:
            ranks = [pool.submit(train, server.address, batch_size, rank) for rank in range(RANKS)]
            outcome = " and ".join(sorted({rank.result() for rank in ranks}))
            grown_mb = growth.bytes() / MB
            print(
                f"pyramid at 1024, memory {bound_mb} MB, workers {workers}, batch {batch_size:3}: "
                f"{outcome:7}; growth so far {grown_mb:4.0f} MB, {grown_mb / bound_mb:.2f} of the bound"
            )
        return growth.bytes() <= TOLERANCE * bound_mb * MB


def trainer_growth(address: str) -> int:
    """Of a fresh trainer, whose heap has no freed pages to reuse, and of its receiving process.

    The receiver maps all the shared memory, so only the trainer's private memory is added to its peak.
    """
    from batchclient import RemoteLoader

    with RemoteLoader(address, batch_size=1, prefetch_bytes=PREFETCH_BYTES) as loader:
        len(loader)
        _, receiver = process_tree(os.getpid())
        growth = Growth([receiver.pid])
        before = peak = _status_bytes(os.getpid(), "RssAnon")
        batches = iter(loader)
        for _ in range(TRAINER_BATCHES):
            # The batch is dropped at once, so that all the growth is the loader's.
            next(batches)
            peak = max(peak, _status_bytes(os.getpid(), "RssAnon"))
            time.sleep(0.05)
        return growth.bytes() + peak - before


def trainer_holds() -> bool:
    config = {"datasets": {"train": {"pipeline": {"type": "benchmarks.memory:Varying"}}}}
    with serving(config, 1) as server, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(trainer_growth, server.address).result()
    print(
        f"prefetch_bytes {PREFETCH_BYTES // MB} MB, batches of 4 to {LARGEST_BATCH_MB} MB: "
        f"both processes grow by {growth / MB:.0f} MB, {growth / PREFETCH_BYTES:.2f} of the bound"
    )
    return growth <= TOLERANCE * PREFETCH_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", default="", help="a folder of class folders; default: generated images")
    parser.add_argument("--only", choices=("server", "trainer"))
    arguments = parser.parse_args()
    logging.getLogger("batchclient").setLevel(logging.ERROR)
    results = []
    if arguments.only != "trainer":
        results += [server_holds(arguments.images, *case) for case in SERVER_CASES]
    if arguments.only != "server":
        results.append(trainer_holds())
    if not all(results):
        raise SystemExit(f"a bound was passed by more than {TOLERANCE} times")


if __name__ == "__main__":
    main()
