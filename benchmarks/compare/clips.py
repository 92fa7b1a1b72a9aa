"""The clip that every contender must deliver: a file's first frames, resized to cover, and their centre."""

import itertools
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.compare.job import CLIP_FRAMES, CLIP_SIZE, Job
from benchmarks.compare.pixels import TOLERANCE

STRIDE = 8  # between the pixels that are compared


def covering_size(height: int, width: int) -> tuple[int, int]:
    scale = max(CLIP_SIZE[0] / height, CLIP_SIZE[1] / width)
    return round(height * scale), round(width * scale)


def centre(frames: torch.Tensor) -> torch.Tensor:
    """A view of `[T, 3, H, W]` frames of the covering size."""
    height, width = CLIP_SIZE
    top = round((frames.shape[2] - height) / 2)
    left = round((frames.shape[3] - width) / 2)
    return frames[:, :, top : top + height, left : left + width]


def reference(video: Path) -> np.ndarray:
    """A plain sequential decode, resized by Pillow."""
    import av  # its FFmpeg must stay out of the processes of decoders that bring their own

    with av.open(video) as container:
        images = (frame.to_image() for frame in itertools.islice(container.decode(video=0), CLIP_FRAMES))
        frames = [
            image.resize(covering_size(image.height, image.width)[::-1], Image.BILINEAR) for image in images
        ]
    if len(frames) < CLIP_FRAMES:
        raise SystemExit(f"--video: the file has {len(frames)} frames, but a clip takes {CLIP_FRAMES}")
    clip = centre(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))
    return clip[..., ::STRIDE, ::STRIDE].transpose(0, 1).numpy()


def check_clip(job: Job, clip: torch.Tensor) -> float:
    levels = clip[..., ::STRIDE, ::STRIDE].numpy().astype(np.float32)
    if clip.is_floating_point():
        levels = (levels + 1) * 127.5
    expected = np.load(job.reference_clip)
    # Each delivered frame against each expected one.
    errors = np.stack([np.abs(expected - levels[:, [at]]).mean(axis=(0, 2, 3)) for at in range(CLIP_FRAMES)])
    if (error := float(errors.diagonal().mean())) > TOLERANCE:
        raise ValueError(f"the frames are {error:.1f} levels away from the file's first")
    if error > errors.min(axis=1).mean() + 0.1:
        raise ValueError(f"the frames are most like the file's {errors.argmin(axis=1).tolist()}")
    return error
