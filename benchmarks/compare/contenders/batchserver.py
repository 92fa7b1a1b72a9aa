"""A batchserver process with a worker for each core, and a RemoteLoader in the trainer."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import torch
from PIL import Image

from batchclient import RemoteLoader
from benchmarks.compare.job import BATCH_SIZE, CORES, PYRAMID_RESIZE, SIDE, Job
from benchmarks.measuring import serving

VERSION = f"batchserver {version('batchserver')}"


def _dataset(job: Job) -> dict[str, Any]:
    folder = {"type": "image_folder", "root": str(job.folder)}
    shards = {"type": "webdataset", "shards": job.shards}
    if job.workload == "pyramid":
        pipeline = {"type": "pyramid_flow", "fidelity": job.options.get("fidelity", "fast")}
        dataset: dict[str, Any] = {"source": folder, "pipeline": pipeline}
        if share := job.options.get("cache_share"):
            dataset["cache"] = {"size": int(share * _resized_bytes(job))}
        return dataset
    if job.workload == "own-dataset":
        code = "benchmarks.compare.plain"
        adapter = {"factory": f"{code}:jittered_folder", "collate_fn": f"{code}:mixup_collate"}
        return {"pipeline": {"type": "torch_dataset", "kwargs": {"root": str(job.folder)}, **adapter}}
    if job.workload == "sdxl-shards":
        sdxl = {"type": "sdxl", "augmentations": {"resize_smallest_side": SIDE}}
        return {"source": shards, "pipeline": sdxl}
    source = shards if job.workload == "tokenizer-shards" else folder
    return {"source": source, "pipeline": {"type": "tokenizer_images"}}


def _resized_bytes(job: Job) -> float:
    """The size of what the pyramid caches: every image in 8-bit RGB, resized."""
    total = 0.0
    for path, _ in job.files():
        with Image.open(path) as image:
            total += 3 * PYRAMID_RESIZE**2 * max(image.size) / min(image.size)
    return total


class _Turns:
    """A new loader for each turn: a request that was stopped midway would look like a failing server."""

    def __init__(self, address: str, job: Job) -> None:
        self._address = address
        self._job = job
        self._seeds = itertools.count()
        self._loader: RemoteLoader | None = None

    def __iter__(self) -> Iterator[Any]:
        name = self._job.options.get("float_dtype")
        narrowing = {"float_dtype": getattr(torch, name)} if name else {}
        with RemoteLoader(
            self._address, dataset="train", batch_size=BATCH_SIZE, seed=next(self._seeds), **narrowing
        ) as self._loader:
            while True:
                yield from self._loader

    def figures(self) -> dict[str, float]:
        assert self._loader is not None
        cached = "cache_share" in self._job.options
        return {"hit_rate": self._loader.stats()["cache_hit_rate"]} if cached else {}


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    with serving({"datasets": {"train": _dataset(job)}}, job.options.get("workers", CORES)) as server:
        turns = _Turns(server.address, job)
        if share := job.options.get("cache_share"):
            # A little more than fills the cache.
            for _ in itertools.islice(turns, int(min(1, 2 * share) * len(job.files()) / BATCH_SIZE) + 1):
                pass
        yield turns
