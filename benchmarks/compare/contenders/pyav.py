"""PyAV in a DataLoader: each frame goes to RGB at full size, and torchvision resizes the clip in 8 bits."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
import torch
import torchvision
from torchvision.transforms import v2

from benchmarks.compare.clips import covering_size
from benchmarks.compare.job import CLIP_FRAMES, Job
from benchmarks.compare.plain_clips import clip_loader

VERSION = f"PyAV {av.__version__}, torchvision {torchvision.__version__}"


def _decode(path: str) -> torch.Tensor:
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1  # there is a worker for each core
        frames = itertools.islice(container.decode(video=0), CLIP_FRAMES)
        pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    clip = torch.from_numpy(pixels).permute(0, 3, 1, 2)  # channels last is torchvision's fast path
    return v2.functional.resize(clip, list(covering_size(*clip.shape[2:])))


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    yield clip_loader(job, _decode)
