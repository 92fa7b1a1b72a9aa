"""`PictureEntry`, which runs the steps of an image entry, or of a video entry on each of its frames.

The work of these entries is divided among these modules:

- `image_settings.py` has the config keys, and `steps/schedule.py` decides when each step runs.
- `image_roles.py` infers whether the entry holds a picture, measurements or labels.
- `image_files.py` opens the file accordingly.
- This module runs the steps, and `images.py` and `videos.py` call it from their `prepare` and `sample`.
- `stacking.py` collates the samples.

`prepare` runs the steps that come before the first one that is random or has a `p` below 1, and the cache may
store the result. `sample` runs the rest, once for each *view*: `views: 2` gives two results from one image,
each with its own *draws* (random numbers). A follower (an entry with `follows`) repeats its leader's *moves*
(resizes, crops, pads and flips) in each of the two phases. Its own steps come after all of those, so they
always run in `sample`.

An entry's bytes depend only on its field, its steps, its draws and its leader's geometry. In particular they
do not depend on the cache: `prepare` may decode a JPEG at reduced size if the first step is a resize, but
`sample` always starts from exactly the pixels that the cache would have stored.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from batchserver.core.draws import Draws, Visit
from batchserver.core.errors import BadRecord
from batchserver.imaging import Picture, operations
from batchserver.imaging.decode import SharedImage
from batchserver.imaging.picture import BLACK
from batchserver.pipelines.image_pipeline import warn_if_size_changed
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.entries.derived import DerivedEntry, prepared_geometry
from batchserver.pipelines.recipe.entries.image_files import ImageOpener, have_same_ratio
from batchserver.pipelines.recipe.entries.image_roles import ImageRole, check_role, infer_role
from batchserver.pipelines.recipe.entries.image_settings import ImageSettings, find_image_entry
from batchserver.pipelines.recipe.entry import PrepareState, SampleState
from batchserver.pipelines.recipe.step import Step
from batchserver.pipelines.recipe.steps.schedule import ScheduledStep

_NO_DRAWS = Draws()


class PictureEntry(ImageSettings):
    keys_after_prepare: ClassVar[tuple[str, ...]] = ("views", "channels_last", "dtype")

    @property
    def prepare_steps(self) -> Sequence[Step]:
        """The entry's steps that have a part in the result of `prepare`."""
        return () if self.follows else self.schedule.fixed_steps

    def prepare_identity(self) -> dict[str, Any]:
        """The later steps and `dtype` are left out, apart from the ways in which they affect `prepare`."""
        role = self.role
        effects = {
            "fixed_stages": 0 if self.follows else len(self.schedule.fixed),
            "dtype": role.is_data and self.dtype,
            "is_companion": role.is_companion,
            "is_mask": role.is_mask,
            "neighbours": role.neighbours,
            "corrections": role.corrections,
            # A record without the file gets a plain image of the final size.
            "default_size": self.default is not None and not self.follows and self._final_sizes(),
        }
        steps = [step.identity() for step in self.prepare_steps]
        return super().prepare_identity() | {"steps": steps} | {k: v for k, v in effects.items() if v}

    def _final_sizes(self) -> list[Any]:
        """Describe the final size. With buckets it varies, so all the steps are listed instead."""
        if self.context.buckets:
            return [step.identity() for step in self.steps]
        return list(self.planned_size(None) or ())

    @cached_property
    def role(self) -> ImageRole:
        return infer_role(self)

    @cached_property
    def _opener(self) -> ImageOpener:
        return ImageOpener(self, self.role)

    def check(self) -> None:
        if self.follows and find_image_entry(self.context.entries, self.follows, "follows").follows:
            raise ValueError(f"follows: {self.follows} follows too; name an entry that has no `follows`")
        check_role(self, self.role)
        self._check_sizes()

    def file_size(self, state: PrepareState) -> Size:
        """Return the upright size of the entry's file. The entry must have no `default`."""
        field = self.field_of(state.record)
        assert field
        image = self._opener.open_as_picture(field, state)
        warn_if_size_changed(image, state.record.metadata, self.context.decoding.exif_transpose)
        return Size(image.height, image.width)

    def sample(self, prepared: dict[str, Any], state: SampleState) -> Any:
        """Return the result of `_sample_view`, or a list of them if the entry has views."""
        state.canvases[self.name] = {}
        if self.view_count:
            return [self._sample_view(prepared, state, view) for view in range(self.view_count)]
        return self._sample_view(prepared, state, 0)

    @abstractmethod
    def _sample_view(self, prepared: dict[str, Any], state: SampleState, view: int) -> Picture | np.ndarray:
        """Return one view: integers with the channels last, or normalized float32 with the channels first.

        A lazy picture is rendered before `map` and `collate` see it.
        """

    def _picture_of(self, file: SharedImage | None, state: PrepareState) -> Picture:
        """Return the file as a lazy picture. Without a file, return the entry's `default`."""
        if file is None:
            return Picture.of(self._default_pixels(state, np.uint8))
        # A follower is always decoded at full size. Otherwise its pixels would depend on whether its
        # leader's first step is a resize.
        may_reduce = not self.context.exact and not self.follows
        picture = Picture.encoded(file, exact=not may_reduce)
        return picture if may_reduce else self.context.at_fidelity(picture)

    def _default_pixels(self, state: PrepareState, dtype: type[np.generic]) -> np.ndarray:
        """Return an image that is filled with `default`, for a record that has no file."""
        size = state.canvases[self.follows].initial_size if self.follows else self.planned_size(state.bucket)
        assert size
        return np.broadcast_to(np.array(self.default, dtype), (*size, 3))

    def _run_prepare_steps(self, picture: Picture, state: PrepareState) -> Canvas:
        """Run the steps whose result the cache may store. For a follower, those are its leader's moves."""
        context = self.context
        canvas = Canvas(picture, context.exact, context.decoding.max_pixels, state.bucket, self.role.is_mask)
        if self.follows:
            leader = state.canvases[self.follows]
            self._scale_to(leader.initial_size, canvas)
            self._repeat_moves(leader, canvas)
        else:
            for step in self.schedule.fixed:
                step.apply(canvas, _NO_DRAWS)
        state.canvases[self.name] = canvas
        return canvas

    def _run_sample_steps(self, picture: Picture, state: SampleState, view: int, done: int = 0) -> Canvas:
        """Run the remaining steps on 8-bit pixels, after the first `done` of them.

        All frames of one view of a video get the same draws.
        """
        context = self.context
        canvas = Canvas(picture, context.exact, context.decoding.max_pixels, state.bucket, self.role.is_mask)
        if self.follows:
            self._repeat_moves(state.canvases[self.follows][view], canvas)
            for step in self.schedule.fixed:
                step.apply(canvas, _NO_DRAWS)
        for step, draws in self._drawn_stages(self.schedule.per_visit[done:], state.visit, view):
            step.apply(canvas, draws)
        state.canvases[self.name][view] = canvas
        return canvas

    def _run_float_steps(self, values: np.ndarray, state: SampleState, view: int) -> np.ndarray:
        """Run the steps that come after `normalize`, on normalized float32 `[C, H, W]`."""
        for step, draws in self._drawn_stages(self.schedule.on_floats, state.visit, view):
            values = step.apply_to_floats(values, draws)
        return values

    def _drawn_stages(
        self, scheduled: Sequence[ScheduledStep], visit: Visit, view: int
    ) -> Iterator[tuple[Step, Draws]]:
        """Draw each step's `p`, and yield the stages (see `Step.stages`) that run, each with its draws."""
        for step in scheduled:
            draws = self.draws(visit, f"{step.draw_key}/{view}")
            if step.p == 1 or draws.chance(step.p):
                for stage in step.stages:
                    yield stage, draws

    def _scale_to(self, leader_size: Size, canvas: Canvas) -> None:
        """Resize a follower's image to the size of its leader's file, so the same moves apply to both."""
        if canvas.size == leader_size:
            return
        if not have_same_ratio(canvas.size, leader_size):
            raise BadRecord(
                f"{self.name} has the size {list(canvas.size)} and {self.follows} has {list(leader_size)}, "
                "so their aspect ratios disagree and they cannot be aligned"
            )
        canvas.move(operations.Resample(*leader_size, self.interpolation or "bicubic"))

    def _repeat_moves(self, leader: Canvas, canvas: Canvas) -> None:
        """Repeat the leader's moves, with this entry's own interpolation and fill."""
        # The photograph's padding colour would be a made-up label or depth, so data is padded with zeros.
        fill = self.fill or (BLACK if self.role.is_data else None)
        move: Any
        for move in leader.moves:
            if self.interpolation and hasattr(move, "filter"):
                move = dataclasses.replace(move, filter=self.interpolation)
            if fill and hasattr(move, "fill"):
                move = dataclasses.replace(move, fill=fill)
            canvas.move(move)

    def _geometry_for_derived_entries(self, canvas: Canvas) -> dict[str, Any]:
        """Return the items that `prepare` must add to its result for entries such as `crop_offset`."""
        return prepared_geometry(canvas) if self._has_derived_entries else {}

    @cached_property
    def _has_derived_entries(self) -> bool:
        entries = self.context.entries.values()
        return any(isinstance(entry, DerivedEntry) and entry.leader == self.name for entry in entries)
