"""A DataLoader of clips, around any decoder."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset
from torchvision.transforms import v2

from benchmarks.compare.clips import centre
from benchmarks.compare.job import Job
from benchmarks.compare.plain import endless_loader

Decode = Callable[[str], torch.Tensor]
"""From a path to its clip's frames: uint8 `[T, 3, H, W]`, of the covering size."""


class Clips(Dataset):
    def __init__(self, folder: Path, decode: Decode, as_floats: bool) -> None:
        self._paths = sorted(map(str, folder.iterdir()))
        self._decode = decode
        self._as_floats = as_floats

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, number: int) -> torch.Tensor:
        frames = centre(self._decode(self._paths[number]))
        if self._as_floats:
            frames = v2.functional.to_dtype(frames, torch.float32, scale=True)
            frames = v2.functional.normalize(frames, [0.5] * 3, [0.5] * 3, inplace=True)
        return frames.transpose(0, 1)


def clip_loader(job: Job, decode: Decode) -> Iterator[dict[str, Any]]:
    """The workers make floats, as in torchvision's manual, unless the options say otherwise.

    With `widen_in_trainer`, a quarter of the bytes cross shared memory, which costs less in all.
    """
    widen = job.options.get("widen_in_trainer", False)
    as_floats = not (widen or job.options.get("uint8"))
    for clips in endless_loader(job, Clips(job.videos, decode, as_floats)):
        yield {"video": clips.float().div_(127.5).sub_(1) if widen else clips}
