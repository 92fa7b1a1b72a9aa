"""FFCV, from a file in its raw or its JPEG format: a thread in the trainer's process runs compiled code."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip, Squeeze, ToTensor, ToTorchImage
from ffcv.writer import DatasetWriter
from torchvision.datasets import ImageFolder

from benchmarks.compare.job import BATCH_SIZE, CROP_SIDE, JPEG_QUALITY, Job

VERSION = f"FFCV {version('ffcv')}"
PASSES_IN_AN_EPOCH = 1000  # It allocates its buffers at each epoch, which a real epoch's length hides.


class _Batches:
    def __init__(self, loader: Loader) -> None:
        self._reader = loader.reader
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for images, labels in self._batches:
            yield {"image": images, "class_id": labels}

    def figures(self) -> dict[str, float]:
        """The images alone are counted, without the file's tables and the padding of its pages."""
        return {"stored_bytes": float(self._reader.alloc_table["size"].sum() / self._reader.num_samples)}


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    path = job.data / f"{os.getpid()}.beton"
    dataset = ImageFolder(job.folder)
    fields = {"image": RGBImageField(job.options["format"], jpeg_quality=JPEG_QUALITY), "label": IntField()}
    DatasetWriter(str(path), fields, num_workers=1).from_indexed_dataset(dataset)
    crop = RandomResizedCropRGBImageDecoder((CROP_SIDE, CROP_SIDE))
    flip = [RandomHorizontalFlip()] if job.options.get("flip", True) else []
    loader = Loader(
        str(path),
        BATCH_SIZE,
        num_workers=1,  # More threads would spin between batches, and be charged for that.
        os_cache=True,
        order=OrderOption.RANDOM,
        indices=np.tile(np.arange(len(dataset), dtype=np.uint64), PASSES_IN_AN_EPOCH),
        pipelines={
            "image": [crop, *flip, ToTensor(), ToTorchImage(channels_last=True)],
            "label": [IntDecoder(), ToTensor(), Squeeze()],
        },
    )
    yield _Batches(loader)
