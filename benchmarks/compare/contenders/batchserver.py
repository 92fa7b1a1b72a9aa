"""A batchserver process with a worker for each core, and a RemoteLoader; or a LocalLoader with as many."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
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
    JPEG_QUALITY,
    PYRAMID_RESIZE,
    SIDE,
    STORED_SIDES,
    Job,
)
from benchmarks.measuring import serving

VERSION = f"batchserver {version('batchserver')}"
CANCELLING_SECONDS = 0.3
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
    if job.workload in STORED_SIDES:
        steps = [{"random_resized_crop": CROP_SIDE}, "random_horizontal_flip"]
        cache: dict[str, Any] = {"size": 4 * STORED_SIDES[job.workload] ** 2 * len(job.files())}
        if job.options.get("jpeg"):
            steps.insert(0, {"jpeg": {"quality": JPEG_QUALITY}})
            cache["dir"] = tempfile.mkdtemp(dir=job.data)  # so that its size can be seen
        return {"source": folder, "pipeline": _labelled_recipe(steps, dtype="uint8"), "cache": cache}
    if job.workload == "parquet":
        resize = {"resize": {"size": SIDE, "interpolation": "bicubic"}}
        steps = [resize, {"random_crop": SIDE}, "random_horizontal_flip"]
        return {"source": {"type": "parquet", "files": str(job.parquet)}, "pipeline": _labelled_recipe(steps)}
    if job.workload == "video":
        return {"source": {"type": "folder", "root": str(job.videos)}, "pipeline": _clip_recipe(job)}
    source = shards if job.workload == "tokenizer-shards" else folder
    return {"source": source, "pipeline": {"type": "tokenizer_images", **AS_STORED}}


def _labelled_recipe(steps: list[Any], **keys: Any) -> dict[str, Any]:
    entries = {"image": {"image": "image", "steps": steps, **keys}, "class_id": {"integer": "cls"}}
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
    """Ends all requests after each turn: one that was stopped midway would look like a failing server."""

    def __init__(self, open_loader: Callable[[], AbstractContextManager[Any]], job: Job, cache: Any) -> None:
        self._open_loader = open_loader
        self._job = job
        self._cache = cache
        self._loader: Any = None
        self._stats_before: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        try:
            with self._open_loader() as self._loader:
                self._stats_before = self._loader.stats()
                while True:
                    yield from self._loader
        finally:
            time.sleep(CANCELLING_SECONDS)

    def figures(self) -> dict[str, float]:
        if "cache_share" not in self._job.options:
            return {}
        stats = self._loader.stats()
        hits, samples = (stats[key] - self._stats_before[key] for key in ("cache_hits", "samples"))
        figures = {"hit_rate": hits / samples}
        if folder := self._cache.get("dir"):
            size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
            figures["stored_bytes"] = size / len(self._job.files())
        return figures


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    dataset = _dataset(job)
    config: dict[str, Any] = {"datasets": {"train": dataset}}
    workers = job.options.get("workers", CORES)
    options: dict[str, Any] = {"batch_size": job.batch_size}
    if name := job.options.get("float_dtype"):
        options["float_dtype"] = getattr(torch, name)
    with ExitStack() as stack:
        open_loader: Callable[[], AbstractContextManager[Any]]
        if job.options.get("local"):
            from batchserver import LocalLoader  # other trainers have only the client

            config["server"] = {"index_dir": tempfile.mkdtemp(dir=job.data)}
            # One loader serves all turns, since its workers and its cache end with it.
            loader = stack.enter_context(LocalLoader(config, workers=workers, **options))
            open_loader = partial(nullcontext, loader)
        else:
            address = stack.enter_context(serving(config, workers)).address
            seeds = itertools.count()

            def open_loader() -> RemoteLoader:
                return RemoteLoader(address, seed=next(seeds), **options)

        turns = _Turns(open_loader, job, dataset.get("cache", {}))
        if share := job.options.get("cache_share"):
            # A little more than fills the cache.
            for _ in itertools.islice(turns, int(min(1, 2 * share) * len(job.files()) / BATCH_SIZE) + 1):
                pass
        yield turns
