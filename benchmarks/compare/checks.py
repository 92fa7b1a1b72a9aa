"""What a batch of each workload must hold, so that no contender wins by doing less."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.compare.clips import check_clip
from benchmarks.compare.job import BATCH_SIZE, CLIP_FRAMES, CLIP_SIZE, CROP_SIDE, SIDE, STORED_SIDES, Job
from benchmarks.compare.pixels import check_crops, crops_of
from benchmarks.compare.resized_crops import check_resized_crops

PYRAMID_TOKENS = BATCH_SIZE // 4 * sum((SIDE // 4 >> halvings) ** 2 for halvings in range(4))
ROUNDING = 1e-3
CHECKED_BATCHES = 3


@dataclass(frozen=True)
class Expected:
    shape: tuple[int, ...]
    bounds: tuple[float, float] | None = None
    """The values lie within these and span `share` of them. None means int64."""
    share: float = 0.75


IMAGES = Expected((BATCH_SIZE, 3, SIDE, SIDE), (0, 1))
EIGHT_BIT_CROPS = Expected((BATCH_SIZE, 3, CROP_SIDE, CROP_SIDE), (0, 255))
LABELS = Expected((BATCH_SIZE,))
PAIRS = Expected((BATCH_SIZE, 2))
CLIP = (1, 3, CLIP_FRAMES, *CLIP_SIZE)
NOISED = Expected((PYRAMID_TOKENS, 48), (-7, 7), share=0.2)
EXPECTED = {
    "pyramid": {
        "pixel_values": NOISED,
        "target_values": NOISED,
        "pos_embed": Expected((PYRAMID_TOKENS, 72, 2), (-1, 1)),
        "timesteps": Expected((BATCH_SIZE,), (0, 1000), share=0.5),
    },
    "resize-crop-flip": {"image": IMAGES, "class_id": LABELS},
    "tokenizer-shards": {
        "image": IMAGES,
        "class_id": LABELS,
        "attention_mask": Expected((BATCH_SIZE, 128), (0, 1)),
    },
    "sdxl-shards": {
        "images": Expected((BATCH_SIZE, SIDE, SIDE, 3), (-1, 1)),
        "original_size_as_tuple": PAIRS,
        "target_size_as_tuple": PAIRS,
        "crop_coords_top_left": PAIRS,
    },
    "own-dataset": {"image": IMAGES, "target": Expected((BATCH_SIZE, 1000), (0, 1), share=0.4)},
    "random-resized-crop": {
        "image": Expected((BATCH_SIZE, 3, CROP_SIDE, CROP_SIDE), (-2.118, 2.64)),
        "class_id": LABELS,
    },
    **{key: {"image": EIGHT_BIT_CROPS, "class_id": LABELS} for key in STORED_SIDES},
    "parquet": {"image": IMAGES, "class_id": LABELS},
    "video": {"video": Expected(CLIP, (-1, 1), share=0.5)},
}
EIGHT_BIT_CLIP = {"video": Expected(CLIP, (0, 255), share=0.5)}


def check_work(job: Job, batches: Iterable[Mapping[str, Any]]) -> float | None:
    """Takes the batches that it needs. Returns their distance from Pillow's pixels, in 8-bit levels."""
    if job.workload == "video":
        batch = next(iter(batches))
        _check_tensors(job, batch)
        return check_clip(job, batch["video"][0])
    crops = []
    for batch in itertools.islice(batches, CHECKED_BATCHES):
        _check_tensors(job, batch)
        if job.workload != "own-dataset":  # its pixels are mixed, and both sides run the very same code
            crops += crops_of(job.workload, batch)
    if job.workload in ("random-resized-crop", *STORED_SIDES):
        return check_resized_crops(job, crops)
    return check_crops(job, crops) if crops else None


def _check_tensors(job: Job, batch: Mapping[str, Any]) -> None:
    entries = EXPECTED[job.workload]
    is_stored = job.workload in STORED_SIDES  # FFCV's batches are channels-last
    pixel_dtypes = {torch.float32, getattr(torch, job.options.get("float_dtype", "float32"))}
    if job.options.get("uint8"):
        entries = EIGHT_BIT_CLIP
    if job.options.get("uint8") or is_stored:
        pixel_dtypes = {torch.uint8}
    for key, expected in entries.items():
        value = batch.get(key)
        if not isinstance(value, torch.Tensor):
            raise ValueError(f"{key} is {type(value).__name__}, not a tensor")
        is_dense = value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last)
        if value.shape != expected.shape or not (is_dense if is_stored else value.is_contiguous()):
            raise ValueError(f"{key} must be a contiguous {expected.shape}, not {tuple(value.shape)}")
        dtypes = pixel_dtypes if expected.bounds else {torch.int64}
        if value.dtype not in dtypes:
            raise ValueError(f"{key} is {value.dtype}")
        if expected.bounds:
            low, high = expected.bounds
            least, most = float(value.min()), float(value.max())
            inside = low - ROUNDING <= least and most <= high + ROUNDING
            if not inside or most - least < expected.share * (high - low):
                raise ValueError(f"{key} spans {least:.3g} to {most:.3g}, but should span {low} to {high}")
