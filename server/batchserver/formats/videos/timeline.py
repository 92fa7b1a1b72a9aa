"""The presentation time of each frame of a video, and the keyframe from which each can be decoded.

Frames are numbered in presentation order. Times are whole *ticks* of the stream's time base, and all
arithmetic on them is exact. Which frames a clip takes, and how many start positions it has, are part of the
cursor format, so they must not change.
"""

import base64
import bz2
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

MICROSECONDS = 1_000_000
# Matroska rounds times to milliseconds. That rounding must not add a frame to a clip or repeat one.
TIME_TOLERANCE = Fraction(1, 1000)


def frames_at(probe: Mapping[str, Any], fps: float | None) -> int:
    """Return the number of frames in the longest clip at `fps`, given the result of `probe_video`."""
    if fps is None:
        return probe["frames"]
    seconds = Fraction(probe["microseconds"], MICROSECONDS)
    return max(1, math.ceil((seconds - TIME_TOLERANCE) * exact_rate(fps)))


def exact_rate(fps: float) -> Fraction:
    """Return the intended ratio for `fps`: 2997/100 for 29.97, and 30000/1001 for the float nearest that."""
    if not 0.001 <= fps <= 100_000:
        raise ValueError(f"fps must be from 0.001 to 100,000, not {fps}")
    return Fraction(fps).limit_denominator(100_000)


@dataclass(frozen=True, eq=False)
class Timeline:
    tick: Fraction
    """The length of a tick in seconds."""
    times: np.ndarray
    """The presentation time of each frame in ticks, as non-decreasing int64."""
    microseconds: int
    """The duration, from the start of the first frame to the end of the last."""
    key_times: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The time of each keyframe, in file order.

    Empty if frames can only be found by counting from the start.
    """
    key_frames: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """For each keyframe, the first frame that can be decoded from it. This starts at 0 and increases."""
    start: Fraction = Fraction(0)
    """The seconds from the video's first frame to the first of `times`, if these are only a range of it."""

    def seconds(self, frames: np.ndarray) -> np.ndarray:
        """Return the times of these frames, in seconds from the video's first frame."""
        ticks = self.times[frames] - self.times[0]
        return float(self.start) + ticks * float(self.tick.numerator) / self.tick.denominator

    def starts(self, count: int, fps: float | None) -> int:
        """Return how many frames a clip of `count` frames can start at.

        Those are the video's first frames.
        """
        if fps is None:
            return max(0, len(self.times) - count + 1)
        if count == 1:
            return len(self.times)
        seconds = Fraction(self.microseconds, MICROSECONDS)
        latest_start = seconds - TIME_TOLERANCE - (count - 1) / exact_rate(fps)
        return int(np.searchsorted(self.times, int(self.times[0]) + math.ceil(latest_start / self.tick)))

    def chosen(self, start: int, count: int, fps: float | None) -> np.ndarray:
        """Return the frame numbers of a clip: consecutive frames, or frames sampled at `fps`."""
        if fps is None:
            return np.arange(start, start + count)
        first = int(self.times[start] - self.times[0]) * self.tick
        step = 1 / exact_rate(fps)
        return self.on_show([first + index * step for index in range(count)])

    def on_show(self, moments: list[Fraction]) -> np.ndarray:
        """Return the frame that is displayed at each of `moments`, in seconds from the first frame."""
        # With short ticks, the writer has rounded each frame's time, possibly upwards, so round up to match.
        # With long ticks, a tick is a whole frame and the times are exact.
        rounded = math.ceil if self.tick <= TIME_TOLERANCE else math.floor
        ticks = self.times[0] + np.array([rounded(moment / self.tick) for moment in moments], np.int64)
        return np.searchsorted(self.times, ticks, side="right") - 1

    def keyframe_of(self, frame: int) -> int:
        """Return the index in `key_times` of the keyframe to decode `frame` from, or -1 if there is none."""
        return int(np.searchsorted(self.key_frames, frame, side="right")) - 1

    def packed(self) -> dict[str, Any]:
        """Encode the timeline for an index, as run-length encoded differences compressed with bzip2.

        The result is part of the index's fingerprint. That rules out zlib, whose output varies between
        builds.
        """
        steps = np.diff(np.concatenate([self.times, self.key_times, self.key_frames]), prepend=0)
        run_starts = np.flatnonzero(np.diff(steps, prepend=steps[0] + 1))
        runs = np.stack([steps[run_starts], np.diff(run_starts, append=len(steps))]).astype("<i8")
        return {
            "frames": len(self.times),
            "microseconds": self.microseconds,
            "tick": [self.tick.numerator, self.tick.denominator],
            "times": base64.b64encode(bz2.compress(runs.tobytes(), 1)).decode(),
        }

    @classmethod
    def unpacked(cls, probe: Mapping[str, Any]) -> "Timeline":
        """Decode the timeline from a probe that includes the result of `packed`."""
        steps, lengths = np.frombuffer(bz2.decompress(base64.b64decode(probe["times"])), "<i8").reshape(2, -1)
        times, keys = np.split(np.cumsum(np.repeat(steps, lengths)), [probe["frames"]])
        key_times, key_frames = keys.reshape(2, -1)
        return cls(Fraction(*probe["tick"]), times, probe["microseconds"], key_times, key_frames)
