"""Writes a recipe for videos, with clip lengths and a resolution that suit the first few of them."""

import math
from collections.abc import Iterable
from statistics import median_low
from typing import Any

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.formats.videos.timeline import frames_at
from batchserver.sources.tables.layout import folded

FPS = 16
_LENGTHS = (17, 33, 49)
# Video VAEs encode the first frame alone and the rest in groups of four, so a clip has 4k + 1 frames.
_FRAMES_PER_LATENT = 4
_LARGEST_RESOLUTION = 512
_STEP = 32
_TIME_COLUMNS = (
    *("{}_time", "{}time", "time_{}", "{}_seconds", "{}_sec", "{}_secs", "{}_s", "{}_timestamp"),
    *("timestamp_{}", "clip_{}", "segment_{}", "{}"),
    *("{}_ms", "{}_time_ms", "{}_msec", "{}_millis", "{}_milliseconds"),
)


def time_columns(columns: Iterable[str]) -> list[str] | None:
    """Return the two columns whose names suggest the start and the end of a clip."""
    named = {folded(column): column for column in columns}
    for pattern in _TIME_COLUMNS:
        for words in (("start", "end"), ("start", "stop"), ("begin", "end")):
            if all(pattern.format(word) in named for word in words):
                return [named[pattern.format(word)] for word in words]
    return None


def video_recipe(headers: list[Any], has_images: bool) -> tuple[dict[str, Any], list[str]]:
    """Return the pipeline's keys, and notes for the user. `headers` come from `first_videos`."""
    videos = [header for header in headers if isinstance(header, dict)]
    has_stills = has_images or None in headers
    if not videos and not has_stills:
        reason = next((str(each) for each in headers if isinstance(each, BadRecord)), "it is missing")
        raise ConfigError(f"found videos, but none of the first can be used: {reason}")

    lengths = _clip_lengths([frames_at(video, FPS) for video in videos]) if videos else []
    if has_stills:
        lengths = sorted({1, *lengths})
    entry = {
        "video": ["video", "image"] if has_images else "video",
        "frames": lengths if len(lengths) > 1 else lengths[0],
        "fps": FPS,
        "start": "random",
        "steps": ["fill_bucket", {"normalize": {"mean": 0.5, "std": 0.5}}],
    }
    buckets = {"resolution": _resolution(videos), "step": _STEP}
    notes = [
        f"Clips are at {FPS} fps, and as long as the first videos allow; set `frames`, `fps` and `buckets` "
        "to suit your model. Audio is not served."
    ]
    if has_stills:
        notes.append(
            "An image is a clip of one frame. A video that is too short for every other length is left out."
        )
    return {"type": "recipe", "buckets": buckets, "batch": {"pixel_values": entry}}, notes


def _clip_lengths(frame_counts: list[int]) -> list[int]:
    """Choose the lengths of clips, given how many frames each video has at `FPS`."""
    median = median_low(frame_counts)
    if median < _LENGTHS[0]:
        return [median - (median - 1) % _FRAMES_PER_LATENT]
    return [length for length in _LENGTHS if length <= max(frame_counts)]


def _resolution(videos: list[dict[str, Any]]) -> int:
    """Choose a resolution that does not upscale the median video."""
    sides = [math.isqrt(video["width"] * video["height"]) for video in videos] or [_LARGEST_RESOLUTION]
    return min(max(median_low(sides) // _STEP, 2) * _STEP, _LARGEST_RESOLUTION)
