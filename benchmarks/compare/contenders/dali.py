"""NVIDIA DALI's CPU operators, in the trainer's process. The pyramid's collate step follows in torch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from nvidia import dali
from nvidia.dali import fn, types

from benchmarks.compare.job import BATCH_SIZE, CORES, PYRAMID_RESIZE, SIDE, Job

VERSION = f"DALI {dali.__version__}"


@dali.pipeline_def(batch_size=BATCH_SIZE, num_threads=CORES, device_id=None, exec_dynamic=True)
def _pipeline(folder: str, pyramid: bool) -> Any:
    files, labels = fn.readers.file(file_root=folder, random_shuffle=True)
    # Fused, so that only the pixels inside the crop are resampled.
    crops = fn.resize_crop_mirror(
        fn.decoders.image(files, device="cpu", output_type=types.RGB),
        resize_shorter=PYRAMID_RESIZE if pyramid else SIDE,
        interp_type=types.INTERP_LANCZOS3 if pyramid else types.INTERP_CUBIC,
        antialias=True,
        crop=(SIDE, SIDE),
        crop_pos_x=fn.random.uniform(range=(0, 1)),
        crop_pos_y=fn.random.uniform(range=(0, 1)),
        mirror=fn.random.coin_flip(),
    )
    mean, std = (127.5, 127.5) if pyramid else (0.0, 255.0)
    return fn.crop_mirror_normalize(crops, dtype=types.FLOAT, output_layout="CHW", mean=mean, std=std), labels


def _tensors(job: Job) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    pipeline = _pipeline(str(job.folder), job.workload == "pyramid")
    while True:
        # The dynamic executor gives its outputs away, so torch can take them without a copy.
        images, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
        yield images, labels.flatten().long()


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    if job.workload == "pyramid":
        from benchmarks.compare.plain_pyramid import from_images

        yield (from_images(images, labels.tolist()) for images, labels in _tensors(job))
    else:
        yield ({"image": images, "class_id": labels} for images, labels in _tensors(job))
