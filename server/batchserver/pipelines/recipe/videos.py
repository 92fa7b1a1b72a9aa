"""Video entries.

Each frame goes through the steps as an image does, with the same draws. Frames are decoded one at a time, so
only the result is ever held whole. A still image is a clip of one frame.

A clip's length comes from the index, which is where its bucket comes from. If its start is fixed, `prepare`
cuts it and the cache may keep it. If its start is random, `prepare` passes on the whole video, unread, and
the pipeline has no cache.
"""

from collections.abc import Generator
from contextlib import closing
from itertools import chain, repeat
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, cast

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from batchserver.core.errors import BadRecord, BatchServerError, UnequalShapes
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.formats.images.headers import QUARTER_TURNS, UPRIGHT
from batchserver.formats.videos.demuxing import require_av
from batchserver.formats.videos.timeline import frames_at
from batchserver.imaging import Picture
from batchserver.pipelines.base import Deferred
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.entry import FieldNames, Preparing, Sampling, one_stands_for_a_list
from batchserver.pipelines.recipe.geometry import FIXED_MOVES
from batchserver.pipelines.recipe.images import PictureEntry
from batchserver.pipelines.recipe.reports import Report
from batchserver.pipelines.recipe.step import Step
from batchserver.pipelines.recipe.tensors import Patchify
from batchserver.video import Clip
from batchserver.video.frames import write_planes
from batchserver.video.memory import empty_clip

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe

MAX_FRAMES = 10_000
MAX_LENGTHS = 1000
MIN_FPS = 0.001
MAX_FPS = 1000
_STRIP = {"first": 0, "1/3": 1 / 3, "2/3": 2 / 3, "last": 1}
_TOLERANCE_SECONDS = 0.002  # Matroska rounds each time to a millisecond.
_MAX_TINT = 16  # Lossy codecs tint grey by a few levels.
_KEYS_OF_TIME = ("frames", "fps", "start")


def _ascending(lengths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(lengths)))


Lengths = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_FRAMES)], ...],
    BeforeValidator(one_stands_for_a_list),
    Field(min_length=1, max_length=MAX_LENGTHS),
    AfterValidator(_ascending),
]


class Times(NamedTuple):
    """Of a clip, by the kinds of the entries that report them. A still image has zeros."""

    start_time: float
    """In seconds from the video's first frame."""
    frame_rate: float


class VideoEntry(PictureEntry):
    kind: ClassVar[str] = "video"
    kept_stages: ClassVar[tuple[type[Step], ...]] = FIXED_MOVES

    video: FieldNames
    frames: Lengths = ()
    """A video takes the longest of these that it fills."""
    fps: float | None = Field(default=None, ge=MIN_FPS, le=MAX_FPS)
    """Without it, frames are consecutive."""
    start: Literal["first", "middle", "random"] = "first"
    as_stored: bool = False
    """Do not tone-map, deinterlace or apply alpha, and take untagged frames of any size for BT.601."""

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

    def check(self, recipe: "Recipe") -> None:
        if self.follows and not isinstance(recipe.image_entry(self.follows, "follows"), VideoEntry):
            raise ValueError(
                f"follows: {self.follows} is an image, which has no times; make it follow this one"
            )
        super().check(recipe)
        if patchify := self.patchify:
            for length in self._timed_by(recipe).frames:
                patchify.require_whole_patches(length)

    def open(self) -> None:
        require_av()

    @property
    def moves_at_random(self) -> bool:
        return self.start == "random" or super().moves_at_random

    def is_cacheable(self, evaluation: bool) -> bool:
        return evaluation or self.start != "random"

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
        """The frames of a record's clip. Raises `BadRecord` if it is too short for any.

        Among other lengths, 1 is for still images, unless `short_as_still` is set.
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

    def file_size(self, preparing: Preparing) -> Size:
        video = self._video(preparing)
        return Size(video.height, video.width) if video else super().file_size(preparing)

    def prepare(self, preparing: Preparing) -> dict[str, Any]:
        """It has `picture` for a still, `video` if the start is yet to be drawn, and otherwise `clip`."""
        timing = self._timed_by(preparing.recipe)
        # A snapshot of release 0.2.0 holds short videos in the buckets of stills, and cursors still name it.
        length = timing.length(preparing.record.metadata, short_as_still=True)
        video = self._video(preparing)
        if self.follows and not self.takes_default(preparing.record):
            self._require_a_match(video, timing._video(preparing))
        if not self.follows and video is None and length > 1:
            # The index probed a later field for another entry, and `length` could not tell.
            raise BadRecord(
                f"{self.name} takes an image, but has the length of a video in a later one of its fields; "
                "name the video's field first"
            )

        # The steps before the first draw are all moves, so they can be worked out without a frame.
        canvas = self._before_draws(video.outline if video else self._stored(preparing), preparing)
        prepared = {"length": length, "size": tuple(canvas.size), **self._for_reports(preparing)}
        key = f"entry {self.name}"
        if video is None:
            preparing.pictures[key] = canvas.picture()
            return {**prepared, "picture": key}
        for move in canvas.moves:
            video = video.moved(move.step)
        if not timing.is_cacheable(preparing.recipe.evaluation):
            return {**prepared, "video": video}

        if self.follows:
            clip = self._in_step(video, preparing.shared["clip", self.follows])
        else:
            clip = video.cut(length, self.fps, "first" if self.start == "first" else "middle")
        preparing.shared["clip", self.name] = clip
        preparing.clips[key] = Deferred(clip)
        return {**prepared, "clip": key, "times": (clip.start_time, clip.rate)}

    def prepared_size(self, prepared: dict[str, Any], sampling: Sampling) -> Size:
        return Size(*prepared["size"])

    def times(self, sampling: Sampling, view: int) -> Times:
        """Those of a video that follows are its leader's."""
        timing = self._timed_by(sampling.recipe)
        prepared = sampling.prepared[timing.name]
        if "video" in prepared:
            clip = timing._drawn_clip(sampling, view)
            return Times(clip.start_time, clip.rate)
        return Times(*prepared.get("times", (0, 0)))

    def _view(self, prepared: dict[str, Any], sampling: Sampling, view: int) -> np.ndarray:
        """uint8 `[T, H, W, 3]`, or after steps on floats float32 `[C, T, H, W]`."""
        recipe = sampling.recipe
        with closing(self._frames(prepared, sampling, view)) as frames:
            canvases = (self._after_draws(recipe.at_fidelity(frame), sampling, view) for frame in frames)
            if self._chains[recipe.evaluation].on_floats:
                floats = [self._after_normalize(canvas.pixels(), sampling, view) for canvas in canvases]
                return np.stack(floats, axis=1)
            first = next(canvases)
            planes = self._empty_planes(prepared["length"], first.size)
            for place, canvas in enumerate(chain([first], canvases)):
                write_planes(canvas.picture(), planes[:, place])
        is_coloured = self.role.is_mask and self.channels == 1 and np.ptp(planes, axis=0).max() > _MAX_TINT
        if is_coloured and not self.as_stored:
            raise BadRecord(
                f"{self.name} is a video in colour, whose brightness is no label; "
                "store the labels as grey levels, or write `channels: 3`"
            )
        return np.moveaxis(planes, 0, -1)

    def _frames(
        self, prepared: dict[str, Any], sampling: Sampling, view: int
    ) -> Generator[Picture, None, None]:
        """Each frame as `prepare` left it."""
        if "picture" in prepared:
            yield from repeat(sampling.pictures[prepared["picture"]], prepared["length"])
            return
        if "video" in prepared:
            yield from self._drawn_clip(sampling, view).pictures()
            return
        kept = sampling.clips[prepared["clip"]]
        clip = kept.lazy if isinstance(kept, Deferred) else Clip.of(kept)
        has_more_steps = self.follows or self._chains[sampling.recipe.evaluation].drawn
        with closing(clip.pictures()) as frames:
            for frame in frames:
                # A resize would start from the decoder's planes, which the cache does not have.
                yield frame.settled() if has_more_steps else frame

    def _drawn_clip(self, sampling: Sampling, view: int) -> Clip:
        prepared = sampling.prepared[self.name]
        video: Clip = prepared["video"]
        if self.follows:
            return self._in_step(video, self._timed_by(sampling.recipe)._drawn_clip(sampling, view))
        return video.randomly_cut(prepared["length"], self.draws(sampling.visit, f"start/{view}"), self.fps)

    def _empty_planes(self, length: int, size: Size) -> np.ndarray:
        """`[3, T, H, W]`, laid out in memory as the batch will be."""
        if self.channels_last or self.patchify or self.channels == 1:
            return np.moveaxis(empty_clip((length, *size, 3)), -1, 0)
        return empty_clip((3, length, *size))

    def _video(self, preparing: Preparing) -> Clip | None:
        """The whole of it, unread. None for a still image, or if `default` stands in."""
        record = preparing.record
        field = self.field_of(record)
        probe = record.metadata.get("videos", {}).get(field)
        if field is None or probe is None:
            return None
        as_stored = self.as_stored or self.role.is_data
        turn = self._turn_of(field, self.role.is_data, preparing)
        if turn != UPRIGHT:
            probe = {**probe, "orientation": turn}
            if turn in QUARTER_TURNS:
                probe["width"], probe["height"] = probe["height"], probe["width"]
        key = ("video", field, as_stored, turn)
        if key not in preparing.shared:
            recipe = preparing.recipe
            preparing.shared[key] = Clip.open(
                record.open(field),
                probe,
                recipe.fidelity == "exact",
                recipe.max_image_pixels,
                background=recipe.background,
                as_stored=as_stored,
            )
        return preparing.shared[key]

    def _timed_by(self, recipe: "Recipe") -> "VideoEntry":
        """The entry whose `frames`, `fps` and `start` hold for this one."""
        return cast(VideoEntry, recipe.images[self.follows]) if self.follows else self

    def _require_a_match(self, video: Clip | None, leader: Clip | None) -> None:
        if video is None and leader is None:
            return
        if video is None or leader is None:
            raise BadRecord(f"of {self.name} and {self.follows}, one is a video and the other an image")
        # Of two lengths, nothing says which end was cut. But a video of optical flow lacks its last frame.
        if abs(video.duration - leader.duration) > leader.duration / leader.frames + _TOLERANCE_SECONDS:
            raise BadRecord(
                f"{self.name} lasts {video.duration:.3f} s and {self.follows} lasts {leader.duration:.3f} s, "
                "so they cannot be aligned"
            )

    def _in_step(self, video: Clip, leader: Clip) -> Clip:
        clip = video.at_times_of(leader)
        is_missed = abs(clip.times - leader.times) > _TOLERANCE_SECONDS
        if is_missed.any():
            raise BadRecord(
                f"{self.follows} has a frame at {leader.times[is_missed][0]:.3f} s and {self.name} has none, "
                "so their rates disagree and they cannot be aligned"
            )
        return clip

    def _stacked(self, values: list[np.ndarray], channels_last: bool) -> np.ndarray:
        _require_clips(values, self.name)
        if self.channels == 1:
            values = [self._stacked_images(list(clip), channels_last=True) for clip in values]
        if not channels_last:
            values = [np.moveaxis(clip, -1, 0) for clip in values]
        if len(values) == 1:
            return np.require(values[0], requirements=("C", "W"))[None]
        return np.stack(values, out=empty_clip((len(values), *values[0].shape)))

    def _unpatched(self, patches: np.ndarray, patchify: Patchify, size: Size) -> np.ndarray:
        return patchify.clips(patches, size)

    def _panels(self, images: np.ndarray, recipe: "Recipe") -> dict[str, list[Any]]:
        """A strip of frames, of the first view. Every length has the same labels, since a pack mixes them."""
        clips = images[:, 0] if self.views_in(recipe) else images
        last = clips.shape[1] - 1
        strip = {}
        for label, share in _STRIP.items():
            frames = list(clips[:, round(share * last)])
            is_repeat = share > 0 and last == 0
            strip[f"{self.name} {label}"] = [None] * len(frames) if is_repeat else frames
        return strip


def _require_clips(values: list[Any], name: str) -> None:
    """A `map` may have put anything in a clip's place."""
    for place, clip in enumerate(values):
        if not isinstance(clip, np.ndarray) or clip.dtype != np.uint8 or clip.shape[3:] != (3,):
            raise BatchServerError(
                f"{name} must be a NumPy uint8 array [frames, height, width, 3]; convert it back in `map`"
            )
        if clip.shape != values[0].shape:
            raise UnequalShapes(
                f"cannot stack clips of shapes {list(values[0].shape)} and {list(clip.shape)} in one batch; "
                "crop or bucket them to one size",
                samples=(0, place),
            )


class _TimeReport(Report):
    """float32 `[B]`, or `[B, views]`. Its `kind` names a video entry."""

    def check(self, recipe: "Recipe") -> None:
        if not isinstance(recipe.batch.get(self.leader), VideoEntry):
            raise ValueError(f"{self.kind}: {self.leader!r} is no video entry of the batch")

    def sample(self, prepared: None, sampling: Sampling) -> np.ndarray:
        video = cast(VideoEntry, sampling.recipe.images[self.leader])
        views = video.views_in(sampling.recipe)
        values = [getattr(video.times(sampling, view), self.kind) for view in range(views or 1)]
        return np.array(values if views else values[0], np.float32)


class StartTime(_TimeReport):
    kind: ClassVar[str] = "start_time"
    start_time: str


class FrameRate(_TimeReport):
    kind: ClassVar[str] = "frame_rate"
    frame_rate: str
