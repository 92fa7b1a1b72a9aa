"""A DataLoader of clips, around any decoder."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from benchmarks.compare.clips import centre
from benchmarks.compare.job import Job
from benchmarks.compare.plain import endless_loader

Decode = Callable[[str], torch.Tensor]
"""From a path to its clip's frames: uint8 `[T, 3, H, W]`, of the covering size."""


class Clips(Dataset):
    def __init__(self, folder: Path, decode: Decode) -> None:
        self._paths = sorted(map(str, folder.iterdir()))
        self._decode = decode

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, number: int) -> torch.Tensor:
        return centre(self._decode(self._paths[number]))


def clip_loader(job: Job, decode: Decode) -> Iterator[dict[str, Any]]:
    """Clips leave the workers in 8 bits, and the trainer widens them: that costs less in all than floats."""
    for clips in endless_loader(job, Clips(job.videos, decode)):
        yield {"video": clips if job.options.get("uint8") else clips.float().div_(127.5).sub_(1)}
