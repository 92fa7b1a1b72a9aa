"""TurboLoader's fused path: C++ threads in the trainer's process decode, crop, flip and normalise."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import turboloader

from benchmarks.compare.job import BATCH_SIZE, CROP_SIDE, Job

VERSION = f"TurboLoader {turboloader.__version__}"


def _batches(loader: Any, labels: torch.Tensor) -> Iterator[dict[str, torch.Tensor]]:
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        for images, details in loader:
            if details["decode_failures"]:
                raise ValueError("it gave black images in place of files that it could not decode")
            yield {"image": images, "class_id": labels[details["indices"]]}


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    with turboloader.DataLoader(
        str(job.single_tar),
        batch_size=BATCH_SIZE,
        image_size=CROP_SIDE,
        output_format="pytorch",
        transform=turboloader.ImageNetNormalize(),
        shuffle=True,
        drop_last=True,
        train_aug=True,
        antialias=job.options["antialias"],
        pin_memory=True,  # a ring of reused tensors, which it keeps without a GPU too
    ) as loader:
        yield _batches(loader, torch.tensor([label for _, label in job.files()]))
