"""Hugging Face's `datasets` in a DataLoader. Its conversion of Parquet into its Arrow cache is not timed."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import datasets

from benchmarks.compare import plain
from benchmarks.compare.job import Job

VERSION = f"datasets {datasets.__version__}"


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    transform = plain.image_transform(job.workload)

    def process(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        images = [transform(image.convert("RGB")) for image in rows["image"]]
        return {"image": images, "class_id": rows["label"]}

    rows = datasets.load_dataset(str(job.parquet), split="train", cache_dir=tempfile.mkdtemp(dir=job.data))
    yield plain.endless_loader(job, rows.with_transform(process))
