"""torch's DataLoader over torchvision's ImageFolder, with a worker for each core."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import PIL
import torch
from torchvision.datasets import ImageFolder

from benchmarks.compare import plain
from benchmarks.compare.job import Job

VERSION = f"torch {torch.__version__}, Pillow {PIL.__version__}"


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    collate: plain.Collate
    if job.workload == "own-dataset":
        dataset, collate = plain.jittered_folder(str(job.folder)), plain.mixup_collate
    else:
        dataset = ImageFolder(job.folder, plain.image_transform(job.workload))
        collate = plain.collate_function(job.workload)
    yield plain.endless_loader(job, dataset, collate)
