"""SPDL: threads in the trainer's process that decode, crop, scale and flip with FFmpeg."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import spdl.io
import spdl.io.utils
import torch
from spdl.pipeline import PipelineBuilder

from benchmarks.compare.job import BATCH_SIZE, CORES, PYRAMID_RESIZE, SIDE, Job

_FILTER_VERSION = ".".join(map(str, spdl.io.utils.get_ffmpeg_versions()["libavfilter"]))
VERSION = f"SPDL {version('spdl')} with libavfilter {_FILTER_VERSION}"


def _endless(files: list[tuple[str, int]]) -> Iterator[tuple[str, int]]:
    while True:
        yield from random.sample(files, len(files))


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    pyramid = job.workload == "pyramid"
    if pyramid:
        from benchmarks.compare.plain_pyramid import from_images
    shorter, method = (PYRAMID_RESIZE, "lanczos") if pyramid else (SIDE, "bicubic")
    side = f"'min(iw,ih)*{SIDE}/{shorter}'"  # cropping first leaves less to resample

    def decode(file: tuple[str, int]) -> tuple[Any, int]:
        filters = [
            f"crop={side}:{side}:(iw-ow)*{random.random():.4f}:(ih-oh)*{random.random():.4f}",
            f"scale=w={SIDE}:h={SIDE}:flags={method}",
            "format=pix_fmts=rgb24",
            *(["hflip"] if random.random() < 0.5 else []),
        ]
        return spdl.io.decode_packets(spdl.io.demux_image(file[0]), filter_desc=",".join(filters)), file[1]

    def collate(samples: list[tuple[Any, int]]) -> dict[str, Any]:
        frames, labels = zip(*samples, strict=True)
        pixels = spdl.io.to_torch(spdl.io.convert_frames(list(frames))).permute(0, 3, 1, 2)
        images = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        if pyramid:
            return from_images(images.div_(127.5).sub_(1), labels)
        return {"image": images.div_(255), "class_id": torch.tensor(labels)}

    pipeline = (
        PipelineBuilder()
        .add_source(_endless(job.files()))
        .pipe(decode, concurrency=CORES)
        .aggregate(BATCH_SIZE, drop_last=True)
        .pipe(collate)
        .add_sink(3)
        .build(num_threads=CORES + 1, max_failures=0)
    )
    with pipeline.auto_stop():
        yield iter(pipeline.get_iterator())
