"""The `video` entry, and the entries that describe a clip's timing.

Each frame goes through the steps as an image does (see `pictures.py`), and all frames get the same draws.
Steps that measure an image, such as contrast, measure each frame on its own, as torchvision's do.
Frames are decoded one at a time, so only the finished clip is ever in memory whole.

A clip's length is computed from the metadata in the index, so that it agrees with the record's bucket. The
result of `prepare` has one of three keys:

- `clip`, if the start is fixed. The clip has been cut, and the cache may store it.
- `video`, if the start is random. It is the whole video, still unread, so the pipeline cannot have a cache.
- `picture`, if the record is a still image, which counts as a clip of one frame.
"""

from collections.abc import Generator
from contextlib import closing
from functools import cached_property
from itertools import chain, repeat
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, cast

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from batchserver.core.errors import BadRecord, BatchServerError, UnequalShapes
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.formats.images.headers import QUARTER_TURNS, UPRIGHT
from batchserver.formats.videos.demuxing import require_av
from batchserver.formats.videos.timeline import frames_at
from batchserver.imaging import Picture
from batchserver.pipelines.base import Deferred
from batchserver.pipelines.recipe.arguments import FieldNames, as_tuple
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.entries.derived import DerivedEntry
from batchserver.pipelines.recipe.entries.image_settings import ImageSettings, find_image_entry
from batchserver.pipelines.recipe.entries.pictures import PictureEntry
from batchserver.pipelines.recipe.entries.stacking import collate_pictures, normalized, stack_8_bit_images
from batchserver.pipelines.recipe.entry import PrepareState, SampleState
from batchserver.pipelines.recipe.step import Step
from batchserver.pipelines.recipe.steps.geometry import GeometricStep
from batchserver.video import Clip
from batchserver.video.frames import write_planes
from batchserver.video.memory import empty_clip

MAX_FRAMES = 10_000
MAX_LENGTHS = 1000
MIN_FPS = 0.001
MAX_FPS = 1000
_TOLERANCE_SECONDS = 0.002  # Matroska rounds each time to a millisecond.
_MAX_TINT = 16  # Lossy codecs tint grey by a few levels.
_KEYS_OF_TIME = ("frames", "fps", "start")


def _ascending(lengths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(lengths)))


Lengths = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_FRAMES)], ...],
    BeforeValidator(as_tuple),
    Field(min_length=1, max_length=MAX_LENGTHS),
    AfterValidator(_ascending),
]


class ClipTimes(NamedTuple):
    """A clip's timing. Each field is named after the entry that serves it. A still image has zeros."""

    start_time: float
    """The time in seconds from the video's first frame."""
    frame_rate: float


class VideoEntry(PictureEntry):
    kind: ClassVar[str] = "video"
    cacheable_steps: ClassVar[type[Step]] = GeometricStep

    video: FieldNames
    """The field to read. `[video, image]` also serves still images and animations."""
    frames: Lengths = ()
    """The clip's length. Given a list, each video takes the longest length that fits in it."""
    fps: float | None = Field(default=None, ge=MIN_FPS, le=MAX_FPS)
    """The rate at which frames are sampled. A slower video repeats frames. Without it, frames are
    consecutive.
    """
    start: Literal["first", "middle", "random"] = "first"
    """Where the clip starts: `first`, `middle` or `random`. Evaluation replaces `random` with `middle`."""
    as_stored: bool = False
    """Serve the stored samples, without tone mapping, gamut conversion, deinterlacing or alpha.

    All untagged video is then read as BT.601. Rotation, pixel shape and the container's crop still apply.
    """

    @model_validator(mode="after")
    def _check_times(self) -> "VideoEntry":
        if self.follows:
            for key in _KEYS_OF_TIME:
                if key in self.model_fields_set:
                    raise ValueError(f"it has the times of {self.follows}, which it follows; remove `{key}`")
        elif not self.frames:
            raise ValueError("give `frames`: a clip's length, or a list of lengths such as [1, 17, 33]")
        elif self.default is not None:
            raise ValueError("only a video that `follows` another can have a default; remove it")
        return self

    def check(self) -> None:
        if self.follows and find_image_entry(self.context.entries, self.follows, "follows").kind != "video":
            raise ValueError(
                f"follows: {self.follows} is an image, which has no times; make it follow this one"
            )
        super().check()
        if patchify := self.patchify:
            for length in self._timed_by.frames:
                patchify.require_whole_patches(length)

    def open(self) -> None:
        require_av()

    @property
    def has_random_start(self) -> bool:
        return self.start == "random"

    @cached_property
    def is_cacheable(self) -> bool:
        return self.context.evaluation or self.start != "random"

    def needs(self) -> Needs:
        own = super().needs()
        videos = tuple(name for name in self.fields if name not in IMAGE_FIELDS)
        images = tuple(name for name in self.fields if name in IMAGE_FIELDS)
        return Needs(own.fields, own.optional, ranged=videos, videos=videos, animations=images)

    def selection_identity(self) -> Any:
        if self.follows:
            return None
        return self.model_dump(mode="json", include={"video", "frames", "fps"})

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...]:
        if self.follows:
            return ()
        length = self.length(metadata)
        return (length,) if len(self.frames) > 1 else ()

    def length(self, metadata: dict[str, Any], short_as_still: bool = False) -> int:
        """Return the number of frames in a record's clip, or raise `BadRecord` if its video is too short.

        If `frames` has 1 and other lengths, then 1 is only for still images. With `short_as_still`, it is
        also for videos that are too short for the other lengths.
        """
        videos = metadata.get("videos", {})
        probe = next((videos[name] for name in self.fields if name in videos), None)
        if probe is None:
            if 1 not in self.frames:
                raise BadRecord("it is an image, and `frames` does not include 1")
            return 1
        lengths = self.frames
        if probe["frames"] > 1 and not short_as_still:
            lengths = tuple(length for length in lengths if length > 1) or lengths
        most = frames_at(probe, self.fps)
        filled = [length for length in lengths if length <= most]
        if not filled:
            rate = f" at {self.fps:g} fps" if self.fps else ""
            raise BadRecord(f"its video is too short for {lengths[0]} frames{rate}")
        return filled[-1]

    def file_size(self, state: PrepareState) -> Size:
        video = self._video(state)
        return Size(video.height, video.width) if video else super().file_size(state)

    def prepare(self, state: PrepareState) -> dict[str, Any]:
        timing = self._timed_by
        # An index from release 0.2.0 has short videos in the buckets of stills, and cursors may use it.
        length = timing.length(state.record.metadata, short_as_still=True)
        video = self._video(state)
        if self.follows and not self.takes_default(state.record):
            self._require_a_match(video, timing._video(state))
        if not self.follows and video is None and length > 1:
            # The record's first field is an image, but `length` used a video in one of the later fields.
            raise BadRecord(
                f"{self.name} takes an image, but has the length of a video in a later one of its fields; "
                "name the video's field first"
            )

        # Only geometric steps run here, so they can be applied to an outline of the video without a frame.
        if video:
            picture = video.outline
        else:
            field = self.field_of(state.record)
            picture = self._picture_of(None if field is None else self._opener.open(field, state), state)
        canvas = self._run_prepare_steps(picture, state)
        prepared = {"length": length, **self._geometry_for_derived_entries(canvas)}
        key = f"entry {self.name}"
        if video is None:
            state.pictures[key] = canvas.picture()
            return {**prepared, "picture": key}
        for move in canvas.applied_moves():
            video = video.moved(move)
        if not timing.is_cacheable:
            return {**prepared, "video": video}

        if self.follows:
            clip = self._synchronized(video, state.shared["clip", self.follows])
        else:
            clip = video.cut(length, self.fps, "first" if self.start == "first" else "middle")
        state.shared["clip", self.name] = clip
        state.clips[key] = Deferred(clip)
        return {**prepared, "clip": key, "times": (clip.start_time, clip.rate)}

    def times(self, state: SampleState, view: int) -> ClipTimes:
        """Return the timing of one view's clip. A follower has the timing of its leader."""
        timing = self._timed_by
        prepared = state.prepared[timing.name]
        if "video" in prepared:
            clip = timing._drawn_clip(state, view)
            return ClipTimes(clip.start_time, clip.rate)
        return ClipTimes(*prepared.get("times", (0, 0)))

    def _sample_view(self, prepared: dict[str, Any], state: SampleState, view: int) -> np.ndarray:
        """Return uint8 `[T, H, W, 3]`, or float32 `[C, T, H, W]` if there are steps after `normalize`."""
        with closing(self._frames(prepared, state, view)) as frames:
            at_fidelity = self.context.at_fidelity
            canvases = (self._run_sample_steps(at_fidelity(frame), state, view) for frame in frames)
            if self.schedule.on_floats:
                floats = (normalized(self, canvas.pixels()) for canvas in canvases)
                return np.stack([self._run_float_steps(frame, state, view) for frame in floats], axis=1)
            first = next(canvases)
            planes = self._empty_planes(prepared["length"], first.size)
            for index, canvas in enumerate(chain([first], canvases)):
                write_planes(canvas.picture(), planes[:, index])
        # The state keeps the last frame's canvas, which would keep that frame in memory at its full size.
        state.canvases[self.name][view].release_image()
        is_coloured = self.role.is_mask and self.channels == 1 and np.ptp(planes, axis=0).max() > _MAX_TINT
        if is_coloured and not self.as_stored:
            raise BadRecord(
                f"{self.name} is a video in colour, whose brightness is not a label; "
                "store the labels as grey levels, or write `channels: 3`"
            )
        return np.moveaxis(planes, 0, -1)

    def _frames(
        self, prepared: dict[str, Any], state: SampleState, view: int
    ) -> Generator[Picture, None, None]:
        """Yield each frame, with the steps of `prepare` applied."""
        if "picture" in prepared:
            yield from repeat(state.pictures[prepared["picture"]], prepared["length"])
            return
        if "video" in prepared:
            yield from self._drawn_clip(state, view).pictures()
            return
        kept = state.clips[prepared["clip"]]
        clip = kept.lazy if isinstance(kept, Deferred) else Clip.of(kept)
        has_more_steps = self.follows or self.schedule.per_visit
        with closing(clip.pictures()) as frames:
            for frame in frames:
                # Unless the frame is settled, a resize would start from the decoder's YUV planes. The cache
                # does not store those, so the result would depend on the cache.
                yield frame.settled() if has_more_steps else frame

    def _drawn_clip(self, state: SampleState, view: int) -> Clip:
        prepared = state.prepared[self.name]
        video: Clip = prepared["video"]
        if self.follows:
            return self._synchronized(video, self._timed_by._drawn_clip(state, view))
        return video.randomly_cut(prepared["length"], self.draws(state.visit, f"start/{view}"), self.fps)

    def _empty_planes(self, length: int, size: Size) -> np.ndarray:
        """Allocate `[3, T, H, W]` in the batch's memory layout, to spare `collate` a transpose."""
        if self.channels_last or self.patchify or self.channels == 1:
            return np.moveaxis(empty_clip((length, *size, 3)), -1, 0)
        return empty_clip((3, length, *size))

    def _video(self, state: PrepareState) -> Clip | None:
        """Open the whole video without reading it. Return None for a still image or the `default`."""
        record = state.record
        field = self.field_of(record)
        probe = record.metadata.get("videos", {}).get(field)
        if field is None or probe is None:
            return None
        as_stored = self.as_stored or self.role.is_data
        turn = self._opener.extra_orientation(field, self.role.is_data, state)
        if turn != UPRIGHT:
            probe = {**probe, "orientation": turn}
            if turn in QUARTER_TURNS:
                probe["width"], probe["height"] = probe["height"], probe["width"]
        key = ("video", field, as_stored, turn)
        if key not in state.shared:
            state.shared[key] = Clip.open(
                record.open(field),
                probe,
                self.context.exact,
                self.context.decoding.max_pixels,
                background=self.context.decoding.background,
                as_stored=as_stored,
            )
        return state.shared[key]

    @property
    def _timed_by(self) -> "VideoEntry":
        """The entry whose `frames`, `fps` and `start` apply to this one: its leader, or else itself."""
        return cast(VideoEntry, self.followed or self)

    def _require_a_match(self, video: Clip | None, leader: Clip | None) -> None:
        if video is None and leader is None:
            return
        if video is None or leader is None:
            raise BadRecord(f"of {self.name} and {self.follows}, one is a video and the other an image")
        # If the durations differ, there is no way to know which end was cut. A difference of one frame is
        # allowed, because a video of optical flow has no last frame.
        if abs(video.duration - leader.duration) > leader.duration / leader.frames + _TOLERANCE_SECONDS:
            raise BadRecord(
                f"{self.name} lasts {video.duration:.3f} s and {self.follows} lasts {leader.duration:.3f} s, "
                "so they cannot be aligned"
            )

    def _synchronized(self, video: Clip, leader: Clip) -> Clip:
        """Cut from a follower's video the frames at the times of its leader's clip."""
        clip = video.at_times_of(leader)
        is_missed = abs(clip.times - leader.times) > _TOLERANCE_SECONDS
        if is_missed.any():
            raise BadRecord(
                f"{self.follows} has a frame at {leader.times[is_missed][0]:.3f} s and {self.name} has none, "
                "so their rates disagree and they cannot be aligned"
            )
        return clip

    def collate(self, values: list[Any]) -> dict[str, Any]:
        return {self.name: collate_pictures(self, values, _stack_8_bit_clips)}


def _stack_8_bit_clips(entry: ImageSettings, clips: list[np.ndarray], channels_last: bool) -> np.ndarray:
    _require_clips(clips, entry.name)
    if entry.channels == 1:
        clips = [stack_8_bit_images(entry, list(clip), channels_last=True) for clip in clips]
    if not channels_last:
        clips = [np.moveaxis(clip, -1, 0) for clip in clips]
    if len(clips) == 1:
        return np.require(clips[0], requirements=("C", "W"))[None]
    return np.stack(clips, out=empty_clip((len(clips), *clips[0].shape)))


def _require_clips(values: list[Any], name: str) -> None:
    """Check the clips' types and shapes, because a `map` may have replaced them with anything."""
    for index, clip in enumerate(values):
        if not isinstance(clip, np.ndarray) or clip.dtype != np.uint8 or clip.shape[3:] != (3,):
            raise BatchServerError(
                f"{name} must be a NumPy uint8 array [frames, height, width, 3]; convert it back in `map`"
            )
        if clip.shape != values[0].shape:
            raise UnequalShapes(
                f"cannot stack clips of shapes {list(values[0].shape)} and {list(clip.shape)} in one batch; "
                "crop or bucket them to one size",
                samples=(0, index),
            )


class _TimingEntry(DerivedEntry):
    """One number for each clip of a video entry. The batch holds float32 `[B]`, or `[B, views]`."""

    def check(self) -> None:
        if not isinstance(self.context.entries.get(self.leader), VideoEntry):
            raise ValueError(f"{self.kind}: {self.leader!r} is not a video entry of the batch")

    def sample(self, prepared: None, state: SampleState) -> np.ndarray:
        video = cast(VideoEntry, self.context.entries[self.leader])
        views = video.view_count
        values = [getattr(video.times(state, view), self.kind) for view in range(views or 1)]
        return np.array(values if views else values[0], np.float32)


class StartTime(_TimingEntry):
    kind: ClassVar[str] = "start_time"
    start_time: str
    """Gives the seconds from the video's first frame to the start of the named entry's clip."""


class FrameRate(_TimingEntry):
    kind: ClassVar[str] = "frame_rate"
    frame_rate: str
    """Gives the named entry's `fps`, or else the mean frame rate of its clip."""
