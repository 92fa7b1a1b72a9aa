"""The webdataset library: resampled shards, a shuffle buffer, and batches made in the workers."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import webdataset
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from benchmarks.compare import plain
from benchmarks.compare.job import BATCH_SIZE, CORES, Job

VERSION = f"webdataset {webdataset.__version__}"


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    transform = plain.image_transform(job.workload)

    def process(sample: dict[str, Any]) -> Any:
        image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
        if job.workload == "sdxl-shards":
            return plain.sdxl_sample(image, sample["txt"].decode())
        if job.workload == "tokenizer-shards":
            return plain.tokenizer_sample(transform(image), sample)
        return transform(image), int(sample["cls"])

    collate = default_collate if job.workload.endswith("-shards") else plain.collate_function(job.workload)
    # The buffer fills during the warm-up. A larger one would be read at twice the rate during the turns.
    shuffled = webdataset.WebDataset(job.shards, resampled=True, shardshuffle=False).shuffle(200, initial=200)
    batched = shuffled.map(process).batched(BATCH_SIZE, collation_fn=collate, partial=False)
    yield iter(DataLoader(batched, batch_size=None, num_workers=CORES))
