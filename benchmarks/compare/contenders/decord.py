"""decord in a DataLoader: one call for the clip, the resize in the decoder, and no copy into torch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import decord
import torch

from benchmarks.compare.clips import covering_size
from benchmarks.compare.job import CLIP_FRAMES, Job
from benchmarks.compare.plain_clips import clip_loader

VERSION = f"decord {decord.__version__}"


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    decord.bridge.set_bridge("torch")
    # All the files are of one size. A trainer would have the sizes in a table.
    frame = decord.VideoReader(str(next(job.videos.iterdir())), num_threads=1)[0]
    height, width = covering_size(*frame.shape[:2])

    def decode(path: str) -> torch.Tensor:
        reader = decord.VideoReader(path, width=width, height=height, num_threads=1)
        return reader.get_batch(range(CLIP_FRAMES)).permute(0, 3, 1, 2)

    yield clip_loader(job, decode)
