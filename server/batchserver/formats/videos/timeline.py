"""When each frame of a video is shown, and which keyframe leads to it.

Frames are numbered in the order in which they are shown. Times are in the stream's own ticks, and exact.
Which frames a clip takes, and how many starts it has, are part of the cursor format.
"""

import base64
import bz2
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

MICROSECONDS = 1_000_000
# Matroska rounds times to this, which must neither add a frame to a clip nor repeat one.
_ROUNDING = Fraction(1, 1000)


def frames_at(probe: Mapping[str, Any], fps: float | None) -> int:
    """The frames of the longest clip that a video fills, from what `probe_video` said of it."""
    if fps is None:
        return probe["frames"]
    seconds = Fraction(probe["microseconds"], MICROSECONDS)
    return max(1, math.ceil((seconds - _ROUNDING) * exact_rate(fps)))


def exact_rate(fps: float) -> Fraction:
    """The ratio that was meant: 2997/100 for 29.97, and 30000/1001 for the float nearest to that."""
    if not 0.001 <= fps <= 100_000:
        raise ValueError(f"fps must be from 0.001 to 100,000, not {fps}")
    return Fraction(fps).limit_denominator(100_000)


@dataclass(frozen=True, eq=False)
class Timeline:
    tick: Fraction
    """In seconds."""
    times: np.ndarray
    """int64, never falling: when each frame is shown."""
    microseconds: int
    """From the first frame's start to the last one's end."""
    key_times: np.ndarray
    """The time of each keyframe, in the file's order. Empty if frames can only be found by counting."""
    key_frames: np.ndarray
    """The first frame that each keyframe leads to. It starts at 0, and rises."""

    def seconds(self, frames: np.ndarray) -> np.ndarray:
        """From the first frame."""
        return (self.times[frames] - self.times[0]) * float(self.tick.numerator) / self.tick.denominator

    def starts(self, count: int, fps: float | None) -> int:
        """How many frames a clip can start at. They are the first ones."""
        if fps is None:
            return max(0, len(self.times) - count + 1)
        if count == 1:
            return len(self.times)
        room = Fraction(self.microseconds, MICROSECONDS) - _ROUNDING - (count - 1) / exact_rate(fps)
        return int(np.searchsorted(self.times, int(self.times[0]) + math.ceil(room / self.tick)))

    def chosen(self, start: int, count: int, fps: float | None) -> np.ndarray:
        """The frames of a clip."""
        if fps is None:
            return np.arange(start, start + count)
        first = int(self.times[start] - self.times[0]) * self.tick
        step = 1 / exact_rate(fps)
        return self.on_show([first + place * step for place in range(count)])

    def on_show(self, moments: list[Fraction]) -> np.ndarray:
        """The frame on show at each of these seconds from the first frame."""
        # A fine clock has rounded the frames' times, perhaps upwards. A coarse one counts whole frames.
        rounded = math.ceil if self.tick <= _ROUNDING else math.floor
        ticks = self.times[0] + np.array([rounded(moment / self.tick) for moment in moments], np.int64)
        return np.searchsorted(self.times, ticks, side="right") - 1

    def keyframe_of(self, frame: int) -> int:
        return int(np.searchsorted(self.key_frames, frame, side="right")) - 1

    def packed(self) -> dict[str, Any]:
        """For an index, where it is part of the fingerprint. zlib's bytes would vary with its build."""
        steps = np.diff(np.concatenate([self.times, self.key_times, self.key_frames]), prepend=0)
        firsts = np.flatnonzero(np.diff(steps, prepend=steps[0] + 1))
        runs = np.stack([steps[firsts], np.diff(firsts, append=len(steps))]).astype("<i8")
        return {
            "frames": len(self.times),
            "microseconds": self.microseconds,
            "tick": [self.tick.numerator, self.tick.denominator],
            "times": base64.b64encode(bz2.compress(runs.tobytes(), 1)).decode(),
        }

    @classmethod
    def unpacked(cls, probe: Mapping[str, Any]) -> "Timeline":
        steps, lengths = np.frombuffer(bz2.decompress(base64.b64decode(probe["times"])), "<i8").reshape(2, -1)
        times, keys = np.split(np.cumsum(np.repeat(steps, lengths)), [probe["frames"]])
        key_times, key_frames = keys.reshape(2, -1)
        return cls(Fraction(*probe["tick"]), times, probe["microseconds"], key_times, key_frames)
