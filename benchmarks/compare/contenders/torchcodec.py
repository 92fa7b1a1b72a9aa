"""torchcodec in a DataLoader: no scan of the file, and one call for the clip.

Its manual advises resizing in the decoder. torchvision's resize of 8-bit frames can be faster, so both run.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torchcodec
from torchcodec.decoders import VideoDecoder
from torchcodec.transforms import Resize
from torchvision.transforms import v2

from benchmarks.compare.clips import covering_size
from benchmarks.compare.job import CLIP_FRAMES, Job
from benchmarks.compare.plain_clips import clip_loader

VERSION = f"torchcodec {torchcodec.__version__} with FFmpeg {torchcodec.ffmpeg_major_version}"


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    # All the files are of one size. A trainer would have the sizes in a table.
    stream = VideoDecoder(next(job.videos.iterdir())).metadata
    size = covering_size(stream.height, stream.width)
    in_decoder = not job.options.get("torchvision")
    transforms = [Resize(size)] if in_decoder else None

    def decode(path: str) -> torch.Tensor:
        decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1, transforms=transforms)
        frames = decoder.get_frames_in_range(0, CLIP_FRAMES).data
        return frames if in_decoder else v2.functional.resize(frames, list(size))

    yield clip_loader(job, decode)
