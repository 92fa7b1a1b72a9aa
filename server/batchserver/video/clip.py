"""`Clip`, a lazy sequence of video frames that all get the same crops, resizes and flips.

Methods return a new clip and decode nothing. Only `pictures` and `pixels` decode frames. A clip can be cut in
time only once, because frames are selected from the timeline of the whole video.
"""

import contextlib
import operator
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, BinaryIO, Literal

import numpy as np

from batchserver.core.draws import Draws
from batchserver.core.errors import BadRecord
from batchserver.formats.videos.probing import probe_video
from batchserver.formats.videos.timeline import MICROSECONDS, Timeline, exact_rate, frames_at
from batchserver.imaging import operations
from batchserver.imaging.decode import MAX_PIXELS, check_size
from batchserver.imaging.picture import Box, Colour, Interpolation, Picture
from batchserver.video.decode import EncodedVideo
from batchserver.video.display import WHITE, Display
from batchserver.video.frames import Frame, fitted_frame, write_planes
from batchserver.video.memory import empty_clip

MAX_CLIP_BYTES = 16 << 30

Pictures = Generator[Picture, None, None]


@dataclass(frozen=True, eq=False)
class Clip:
    """An immutable sequence of RGB frames.

    A newly opened clip is a whole video, or its record's time range, upright with square pixels.
    """

    outline: Picture
    """A picture with the frames' size but no pixels, from which random steps can draw their parameters."""
    _timeline: Timeline
    _decode: Callable[[np.ndarray], Pictures]
    """Yields the frames with the given numbers."""
    _frame_numbers: np.ndarray | None = None
    """The frames that a cut has selected, or None for the whole video."""
    _fps: float | None = None
    _transforms: tuple[Callable[[Picture], Picture], ...] = ()

    @classmethod
    def open(
        cls,
        file: BinaryIO,
        probe: Mapping[str, Any] | None = None,
        exact: bool = False,
        max_pixels: int = MAX_PIXELS,
        *,
        background: Colour | None = WHITE,
        as_stored: bool = False,
    ) -> "Clip":
        """Open a video. `file` must stay open until the pixels have been read.

        `probe` is the index's description of the video; without it, the file is probed now. Frames look as
        they do in a player, with transparent pixels blended over `background`, unless `as_stored` is set.
        """
        video = EncodedVideo(file, probe or probe_video(file), Display(background, as_stored))
        width = video.probe["width"]
        height = video.probe["height"]
        check_size(width, height, max_pixels)
        outline = Picture(width, height, _no_pixels, max_pixels, exact)
        first = video.first_frame_box

        def decode(frames: np.ndarray) -> Pictures:
            with contextlib.closing(video.decode(frames)) as decoded:
                for planes in decoded:
                    if planes.whole == first:
                        yield Frame.of_planes(planes, width, height, exact, max_pixels)
                    else:
                        yield fitted_frame(planes, first, outline, as_stored, exact, max_pixels)

        return cls(outline, video.shown, decode)

    @classmethod
    def of(cls, pixels: np.ndarray, rate: float = 0.0) -> "Clip":
        """Wrap uint8 `[frames, height, width, 3]` without copying.

        The default `rate` is a frame per second.
        """
        return cls._of_pictures([Picture.of(frame) for frame in pixels], rate)

    @classmethod
    def still(cls, picture: Picture) -> "Clip":
        """Return a clip with one frame."""
        return cls._of_pictures([picture], 0.0)

    @classmethod
    def _of_pictures(cls, pictures: list[Picture], rate: float) -> "Clip":
        if not pictures:
            raise ValueError("a clip needs at least one frame")
        tick = 1 / exact_rate(rate or 1)
        length = round(len(pictures) * tick * MICROSECONDS) if rate or len(pictures) > 1 else 0
        timeline = Timeline(tick, np.arange(len(pictures)), length)
        return cls(pictures[0], timeline, lambda frames: (pictures[frame] for frame in frames))

    @property
    def width(self) -> int:
        return self.outline.width

    @property
    def height(self) -> int:
        return self.outline.height

    @property
    def frames(self) -> int:
        return len(self._timeline.times if self._frame_numbers is None else self._frame_numbers)

    @property
    def times(self) -> np.ndarray:
        """The presentation time of each frame, in seconds from the video's first frame."""
        return self._timeline.seconds(self._numbers())

    @property
    def start_time(self) -> float:
        return float(self.times[0])

    @property
    def rate(self) -> float:
        """Frames per second: the `fps` of the cut, or else the clip's mean rate.

        It is 0 for a still image.
        """
        if self._fps is not None:
            return float(self._fps)
        times = self.times
        if times[-1] > times[0]:
            return float((len(times) - 1) / (times[-1] - times[0]))
        length = self._timeline.microseconds
        return len(self._timeline.times) * MICROSECONDS / length if length else 0.0

    @property
    def duration(self) -> float:
        """The clip's length in seconds."""
        if self._frame_numbers is None:
            return self._timeline.microseconds / MICROSECONDS
        return self.frames / self.rate if self.rate else 0.0

    def fills(self, fps: float | None = None) -> int:
        """Return the largest number of frames that a cut at `fps` can have."""
        timeline = self._uncut_timeline()
        return frames_at({"frames": len(timeline.times), "microseconds": timeline.microseconds}, fps)

    def starts(self, count: int, fps: float | None = None) -> int:
        """Return how many frames a cut of `count` frames can start at. Those are the video's first frames."""
        if operator.index(count) < 1:
            raise ValueError(f"a clip needs at least one frame, not {count}")
        return self._uncut_timeline().starts(count, fps)

    def cut(
        self, count: int, fps: float | None = None, start: int | Literal["first", "middle"] = 0
    ) -> "Clip":
        """Select `count` frames from frame `start`: consecutive frames, or frames sampled at `fps`.

        Raises `BadRecord` if the video is too short.
        """
        starts = self.starts(count, fps)
        if isinstance(start, str):
            if start not in ("first", "middle"):
                raise ValueError(f"start must be a frame's number, 'first' or 'middle', not {start!r}")
            start = max(starts - 1, 0) // 2 if start == "middle" else 0
        if start < 0:
            raise ValueError(f"start must not be negative, but is {start}")
        if start >= starts:
            at_rate = f" at {fps:g} a second" if fps else ""
            raise BadRecord(f"the video is too short for {count} frames{at_rate} from frame {start}")
        return replace(self, _frame_numbers=self._timeline.chosen(start, count, fps), _fps=fps)

    def randomly_cut(self, count: int, draws: Draws, fps: float | None = None) -> "Clip":
        """Like `cut`, with a start drawn uniformly from all possible starts."""
        return self.cut(count, fps, draws.below(max(self.starts(count, fps), 1)))

    def at_times_of(self, leader: "Clip") -> "Clip":
        """Select the frames displayed at the times of `leader`'s frames, measured from each video's start."""
        timeline = self._uncut_timeline()
        leader_timeline = leader._timeline
        ticks = leader_timeline.times[leader._numbers()] - leader_timeline.times[0]
        lead = leader_timeline.start - timeline.start
        moments = [max(lead + tick * leader_timeline.tick, Fraction(0)) for tick in ticks.tolist()]
        if moments[-1] and moments[-1] >= Fraction(timeline.microseconds, MICROSECONDS):
            raise BadRecord("the video ends before the clip that it follows does")
        # If the leader has longer ticks, it may have rounded a time down to just before our frame starts.
        slack = min(leader_timeline.tick, Fraction(1, 1000)) if leader_timeline.tick > timeline.tick else 0
        chosen = timeline.on_show([moment + slack for moment in moments])
        return replace(self, _frame_numbers=chosen, _fps=leader.rate or None)

    def moved(self, operation: operations.Operation) -> "Clip":
        """Apply a resize, crop or flip to every frame."""
        return self._with_transform(operation.apply)

    def resized(self, width: int, height: int, filter: Interpolation) -> "Clip":
        return self.moved(operations.Resample(height, width, filter))

    def resized_shorter(self, side: int, filter: Interpolation) -> "Clip":
        return self._with_transform(lambda picture: picture.resized_shorter(side, filter))

    def cropped(self, left: int, top: int, width: int, height: int) -> "Clip":
        return self.moved(operations.Crop(Box(left, top, width, height)))

    def centre_cropped(self, width: int, height: int) -> "Clip":
        return self.cropped(*self.outline.centre_box(width, height))

    def randomly_cropped(self, width: int, height: int, draws: Draws) -> "Clip":
        return self.cropped(*self.outline.random_box(width, height, draws))

    def flipped(self) -> "Clip":
        return self.moved(operations.HorizontalFlip())

    def pictures(self) -> Pictures:
        """Decode and yield the frames one at a time. May raise `BadRecord`."""
        with contextlib.closing(self._decode(self._numbers())) as decoded:
            for picture in decoded:
                for transform in self._transforms:
                    picture = transform(picture)
                yield picture

    def pixels(self, channels_first: bool = False) -> np.ndarray:
        """Return uint8 `[frames, height, width, 3]` or `[3, frames, height, width]`.

        May raise `BadRecord`.
        """
        size = (self.frames, self.height, self.width)
        shape = (3, *size) if channels_first else (*size, 3)
        if 3 * self.frames * self.height * self.width > MAX_CLIP_BYTES:
            raise BadRecord(f"a clip of {list(shape)} is over {MAX_CLIP_BYTES >> 30} GiB; cut or resize it")
        out = empty_clip(shape)
        planes = out if channels_first else np.moveaxis(out, 3, 0)
        with contextlib.closing(self.pictures()) as pictures:
            for index, picture in enumerate(pictures):
                write_planes(picture, planes[:, index])
        return out

    def _numbers(self) -> np.ndarray:
        return np.arange(self.frames) if self._frame_numbers is None else self._frame_numbers

    def _uncut_timeline(self) -> Timeline:
        if self._frame_numbers is not None:
            raise ValueError("this clip is cut already; choose frames from the one that was opened")
        return self._timeline

    def _with_transform(self, transform: Callable[[Picture], Picture]) -> "Clip":
        return replace(self, outline=transform(self.outline), _transforms=(*self._transforms, transform))


def _no_pixels(box: Box) -> np.ndarray:
    raise ValueError("a clip's outline has no pixels; take those of the clip")
