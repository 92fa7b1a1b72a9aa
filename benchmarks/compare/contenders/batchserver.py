"""A batchserver process with a worker for each core, and a RemoteLoader; or a LocalLoader with as many."""

import collections
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from PIL import Image

from batchclient import RemoteLoader
from benchmarks.compare.job import (
    BATCH_SIZE,
    CLIP_FRAMES,
    CLIP_SIZE,
    CORES,
    CROP_SIDE,
    IMAGENET,
    PYRAMID_RESIZE,
    SIDE,
    Job,
)
from benchmarks.measuring import serving

VERSION = f"batchserver {version('batchserver')}"
LOCAL_WARM_UP_BATCHES = 100
AS_STORED = {"exif_transpose": False, "background": None, "color_profile": "ignore"}
"""The other loaders serve the stored pixels, and every loader's pixels are compared with Pillow's."""


def _dataset(job: Job) -> dict[str, Any]:
    folder = {"type": "image_folder", "root": str(job.folder)}
    shards = {"type": "webdataset", "shards": job.shards}
    if job.workload == "pyramid":
        pipeline = {"type": "pyramid_flow", "fidelity": job.options.get("fidelity", "fast"), **AS_STORED}
        dataset: dict[str, Any] = {"source": folder, "pipeline": pipeline}
        if share := job.options.get("cache_share"):
            dataset["cache"] = {"size": int(share * _resized_bytes(job))}
        return dataset
    if job.workload == "own-dataset":
        code = "benchmarks.compare.plain"
        adapter = {"factory": f"{code}:jittered_folder", "collate_fn": f"{code}:mixup_collate"}
        return {"pipeline": {"type": "torch_dataset", "kwargs": {"root": str(job.folder)}, **adapter}}
    if job.workload == "sdxl-shards":
        sdxl = {"type": "sdxl", "augmentations": {"resize_smallest_side": SIDE}, **AS_STORED}
        return {"source": shards, "pipeline": {**sdxl, "true_original_size": False}}
    if job.workload == "random-resized-crop":
        steps = [{"random_resized_crop": CROP_SIDE}, "random_horizontal_flip", {"normalize": IMAGENET}]
        return {"source": folder, "pipeline": _labelled_recipe(steps)}
    if job.workload == "parquet":
        resize = {"resize": {"size": SIDE, "interpolation": "bicubic"}}
        steps = [resize, {"random_crop": SIDE}, "random_horizontal_flip"]
        return {"source": {"type": "parquet", "files": str(job.parquet)}, "pipeline": _labelled_recipe(steps)}
    if job.workload == "video":
        return {"source": {"type": "folder", "root": str(job.videos)}, "pipeline": _clip_recipe(job)}
    source = shards if job.workload == "tokenizer-shards" else folder
    return {"source": source, "pipeline": {"type": "tokenizer_images", **AS_STORED}}


def _labelled_recipe(steps: list[Any]) -> dict[str, Any]:
    entries = {"image": {"image": "image", "steps": steps}, "class_id": {"integer": "cls"}}
    return {"type": "recipe", "batch": entries, **AS_STORED}


def _clip_recipe(job: Job) -> dict[str, Any]:
    steps: list[Any] = [{"fill_bucket": {"crop": "center", "interpolation": "bilinear"}}]
    entry = {"video": "video", "frames": CLIP_FRAMES, "start": "first", "steps": steps}
    if job.options.get("uint8"):
        entry["dtype"] = "uint8"
    else:
        steps.append({"normalize": {"mean": 0.5, "std": 0.5}})
    return {"type": "recipe", "buckets": {"sizes": [list(CLIP_SIZE)]}, "batch": {"video": entry}}


def _resized_bytes(job: Job) -> float:
    """The size of what the pyramid caches: every image in 8-bit RGB, resized."""
    total = 0.0
    for path, _ in job.files():
        with Image.open(path) as image:
            total += 3 * PYRAMID_RESIZE**2 * max(image.size) / min(image.size)
    return total


class _Turns:
    """A new loader for each turn: a request that was stopped midway would look like a failing server."""

    def __init__(self, new_loader: Callable[..., Any], job: Job) -> None:
        self._new_loader = new_loader
        self._job = job
        self._seeds = itertools.count()
        self._loader: Any = None

    def __iter__(self) -> Iterator[Any]:
        name = self._job.options.get("float_dtype")
        narrowing = {"float_dtype": getattr(torch, name)} if name else {}
        seed = next(self._seeds)
        with self._new_loader(batch_size=self._job.batch_size, seed=seed, **narrowing) as self._loader:
            batches = itertools.chain.from_iterable(itertools.repeat(self._loader))
            if self._job.options.get("local"):
                # Its workers are new, while those of all other contenders are warm.
                collections.deque(itertools.islice(batches, LOCAL_WARM_UP_BATCHES), maxlen=0)
            yield from batches

    def figures(self) -> dict[str, float]:
        cached = "cache_share" in self._job.options
        return {"hit_rate": self._loader.stats()["cache_hit_rate"]} if cached else {}


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    config = {"datasets": {"train": _dataset(job)}}
    workers = job.options.get("workers", CORES)
    if job.options.get("local"):
        from batchserver import LocalLoader  # other trainers have only the client

        config["server"] = {"index_dir": tempfile.mkdtemp(dir=job.data)}
        yield _Turns(partial(LocalLoader, config, workers=workers), job)
        return
    with serving(config, workers) as server:
        turns = _Turns(partial(RemoteLoader, server.address), job)
        if share := job.options.get("cache_share"):
            # A little more than fills the cache.
            for _ in itertools.islice(turns, int(min(1, 2 * share) * len(job.files()) / BATCH_SIZE) + 1):
                pass
        yield turns
