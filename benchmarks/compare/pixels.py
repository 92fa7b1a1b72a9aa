"""Finds each delivered sample in Pillow's resize of the file that its label names."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from benchmarks.compare.job import BATCH_SIZE, IMAGENET, PYRAMID_RESIZE, SIDE, Job

PER_BATCH = BATCH_SIZE // 4  # as many as the pyramid delivers at full size
SEARCH_STRIDE = 16
# In 8-bit levels. Other resamplers and sub-pixel offsets cost up to 4; another picture is tens away.
TOLERANCE = 8


class Crop(NamedTuple):
    label: int
    pixels: np.ndarray
    """Height, width and colour, from 0 to 255."""


class Match(NamedTuple):
    error: float
    flipped: bool
    centred: bool
    in_corner: bool


def crops_of(workload: str, batch: Mapping[str, Any]) -> list[Crop]:
    if workload == "pyramid":
        labels, images = batch["input_ids"], (_finest_stage(batch).permute(0, 2, 3, 1) + 1) / 2
    elif workload == "sdxl-shards":
        labels, images = [text.split()[-1] for text in batch["captions"]], (batch["images"] + 1) / 2
    else:
        labels, images = batch["class_id"], batch["image"].permute(0, 2, 3, 1)
    if workload == "random-resized-crop":
        images = images * torch.tensor(IMAGENET["std"]) + torch.tensor(IMAGENET["mean"])
    elif images.dtype == torch.uint8:
        images = images / 255
    return [Crop(int(labels[place]), 255 * images[place].numpy()) for place in range(PER_BATCH)]


def _finest_stage(batch: Mapping[str, Any]) -> torch.Tensor:
    """That stage ends at the clean image, so the rest of the way along the target leads to it."""
    grid = SIDE // 4
    inputs, targets = (
        batch[key][: PER_BATCH * grid * grid]
        .float()
        .view(PER_BATCH, grid, grid, 3, 4, 4)
        .permute(0, 3, 1, 4, 2, 5)
        .reshape(PER_BATCH, 3, SIDE, SIDE)
        for key in ("pixel_values", "target_values")
    )
    t = (batch["timesteps"][:PER_BATCH].float().view(-1, 1, 1, 1) - 719) / (999 - 719) * 0.999
    images = inputs + (1 - t) * targets
    coarse = torch.nn.functional.avg_pool2d(images, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)
    noise = (images - targets - 0.6 * coarse) / 0.4
    if abs(noise.mean()) > 0.02 or abs(noise.std() - 1) > 0.02:
        raise ValueError(f"the noise has mean {noise.mean():.3f} and deviation {noise.std():.3f}")
    return images


def check_crops(job: Job, crops: Sequence[Crop]) -> float:
    matches = [_best_match(_resized(job, crop.label), crop.pixels) for crop in crops]
    if (error := statistics.median(match.error for match in matches)) > TOLERANCE:
        raise ValueError(f"the images are {error:.1f} levels away from any crop of their files")
    flips = statistics.mean(match.flipped for match in matches)
    # The wide margins keep chance from failing an honest loader.
    if flips > 0.25 if job.workload == "sdxl-shards" else not 0.05 < flips < 0.95:
        raise ValueError(f"{flips:.0%} of the images are flipped")
    if all(match.centred for match in matches) or all(match.in_corner for match in matches):
        raise ValueError("the crops are not random")
    return error


def _resized(job: Job, label: int) -> np.ndarray:
    pyramid = job.workload == "pyramid"
    shorter, method = (PYRAMID_RESIZE, Image.LANCZOS) if pyramid else (SIDE, Image.BICUBIC)
    with Image.open(job.original(label)) as image:
        width, height = (shorter * side // min(image.size) for side in image.size)
        return np.asarray(image.convert("RGB").resize((width, height), method), np.float32)


def _best_match(resized: np.ndarray, crop: np.ndarray) -> Match:
    windows = sliding_window_view(resized, crop.shape)[:, :, 0]
    sparse = np.s_[..., ::SEARCH_STRIDE, ::SEARCH_STRIDE, 1]
    candidates = []
    for flipped, pixels in ((False, crop), (True, crop[:, ::-1])):
        errors = np.abs(windows[sparse] - pixels[sparse]).sum(axis=(2, 3))
        top, left = np.unravel_index(errors.argmin(), errors.shape)
        centred = abs(2 * top - len(errors)) <= 4 and abs(2 * left - errors.shape[1]) <= 4
        error = float(np.abs(windows[top, left] - pixels).mean())
        candidates.append(Match(error, flipped, bool(centred), bool(top == left == 0)))
    return min(candidates)
