"""Narrows the probes of a record's videos to a range of time.

A narrowed probe describes only the frames in the range: its `frames` and `microseconds` are theirs. So
lengths, buckets and starts all follow from it as they do from a whole video's. Its `range` says where those
frames lie:

- `first` is the number of the first frame in the file;
- `frames` and `microseconds` are those of the whole file;
- `start` is the time of the first frame in seconds, as a numerator and a denominator.

A range that covers the whole video leaves the probe as it is, and with it the fingerprint.
A range that ends after the video keeps the frames up to its end, unless the video is already cut (`_is_cut`).
A record whose range is reversed or has no frame is left out. So is one whose range ends long after the video,
because its times are then in another unit, such as milliseconds or frames.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.videos.timeline import MICROSECONDS, TIME_TOLERANCE, Timeline

OUTSIDE_VIDEO = (
    "its time range does not fit its video; write `time_unit: ms` if the times are milliseconds, "
    "or `time_range: null` if the video is already cut"
)

# A cut without encoding starts at a keyframe, so its length only roughly equals that of its range.
_CUT_SLACK_SECONDS = Fraction(1, 4)
_CUT_SLACK_SHARE = Fraction(1, 10)
_MAX_OVERRUN_SECONDS = 60

Probe = Mapping[str, Any]


def narrowed(probes: Mapping[str, Probe], start: Fraction, end: Fraction | None) -> dict[str, Probe]:
    """Keep the frames that begin at or after `start` and before `end`, in seconds from the first frame."""
    ranged = {
        name: _narrowed(probe, start, end) for name, probe in probes.items() if not _is_cut(probe, start, end)
    }
    if (
        first_time := next((each["range"]["start"] for each in ranged.values() if "range" in each), None)
    ) is None:
        return dict(probes)
    # A control video may have been made for the range alone. Its times then continue from the range's start.
    return {
        name: ranged.get(name) or {**probe, "range": _range(probe, 0, Fraction(*first_time))}
        for name, probe in probes.items()
    }


def split_range(probe: Probe) -> tuple[Timeline, Timeline, int]:
    """Return the timeline of the whole file, that of the range, and the number of the range's first frame."""
    if not (place := probe.get("range")):
        whole = Timeline.unpacked(probe)
        return whole, whole, 0
    whole = Timeline.unpacked({**probe, **place})
    times = whole.times[place["first"] : place["first"] + probe["frames"]]
    return (
        whole,
        Timeline(whole.tick, times, probe["microseconds"], start=Fraction(*place["start"])),
        place["first"],
    )


def _is_cut(probe: Probe, start: Fraction, end: Fraction | None) -> bool:
    """Return whether the video is the range itself, so that the times refer to the video it was cut from."""
    if end is None:
        return False
    duration = Fraction(probe["microseconds"], MICROSECONDS)
    slack = max(_CUT_SLACK_SECONDS, _CUT_SLACK_SHARE * (end - start))
    return abs(end - start - duration) <= slack < end - duration


def _narrowed(probe: Probe, start: Fraction, end: Fraction | None) -> Probe:
    timeline = Timeline.unpacked(probe)
    ticks = timeline.times - timeline.times[0]
    duration = Fraction(timeline.microseconds, MICROSECONDS)
    if end is not None and end > duration + _MAX_OVERRUN_SECONDS:
        raise BadRecord(OUTSIDE_VIDEO)
    end = duration if end is None else min(end, duration)
    first, stop = (
        int(np.searchsorted(ticks, math.ceil((min(moment, duration) - TIME_TOLERANCE) / timeline.tick)))
        for moment in (start, end)
    )
    if first >= stop:
        raise BadRecord(OUTSIDE_VIDEO)
    if stop - first == len(ticks):
        return probe
    first_time = int(ticks[first]) * timeline.tick
    return {
        **probe,
        "frames": stop - first,
        "microseconds": round((end - first_time) * MICROSECONDS),
        "range": _range(probe, first, first_time),
    }


def _range(whole: Probe, first: int, start: Fraction) -> dict[str, Any]:
    return {
        "first": first,
        "frames": whole["frames"],
        "microseconds": whole["microseconds"],
        "start": [start.numerator, start.denominator],
    }
