"""The `image` entry. `pictures.py` gives an overview of how it works.

An image takes one of two routes, and the result of `prepare` shows which:

- `{"picture": key}`: the usual route. The image is an 8-bit `Picture`, stored under `key` in the state.
- `{"numbers": array}`: the route for values that do not fit in 8 bits, which are int32 or int64 labels, and
  high-bit-depth files in a float entry. A `Canvas` holds only 8-bit pictures, so the steps run on a blank
  picture of the same size. The canvas records their *moves* (resizes, crops, pads and flips), which are then
  applied to the array.

On the usual route, `sample_all` draws the leading random crop and flip of all the samples as arrays, in a
`Framing`. A canvas is made for each sample only for the steps after those, or to record the moves for another
entry.
"""

import json
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np
import xxhash
from pydantic import model_validator

from batchserver.core.draws import Visit, streams
from batchserver.imaging import Picture
from batchserver.imaging.decode import SharedImage
from batchserver.imaging.numbers import moved
from batchserver.imaging.picture import Framing
from batchserver.pipelines.recipe.arguments import FieldNames
from batchserver.pipelines.recipe.canvas import Canvas
from batchserver.pipelines.recipe.entries.image_settings import LABEL_DTYPES
from batchserver.pipelines.recipe.entries.pictures import PictureEntry
from batchserver.pipelines.recipe.entries.stacking import collate_pictures, normalized, stack_8_bit_images
from batchserver.pipelines.recipe.entry import Ahead, PrepareState, SampleState
from batchserver.pipelines.recipe.steps.geometry import FramingStep
from batchserver.pipelines.recipe.steps.schedule import ScheduledStep
from batchserver.simd.draws import uniforms

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The weights of red, green and blue in a conversion to grey."""


class ImageEntry(PictureEntry):
    kind: ClassVar[str] = "image"
    label_dtype: ClassVar[str] = "int64"

    image: FieldNames
    """The field to read. The name `image` also finds `jpg`, `png`, `jpeg` and `webp`."""

    @model_validator(mode="after")
    def _check_patches(self) -> "ImageEntry":
        if self.patchify and self.patchify.frames != 1:
            raise ValueError("patchify.frames is for a `video` entry, which takes images too; remove it")
        return self

    def prepare_identity(self) -> dict[str, Any]:
        return super().prepare_identity() | ({"keeps_bit_depth": True} if self._keeps_bit_depth else {})

    def prepare(self, state: PrepareState) -> dict[str, Any]:
        field = self.field_of(state.record)
        file = None if field is None else self._opener.open(field, state)
        if self.dtype in LABEL_DTYPES or (file and file.has_deep_numbers and self._keeps_bit_depth):
            return self._prepare_numbers(file, state)
        canvas = self._run_prepare_steps(self._picture_of(file, state), state)

        # Entries that prepare a field in the same way, such as DINO's global and local crops, get the same
        # key, so the cache stores one picture for all of them.
        key = f"entry {self.name}"
        if field and not self.follows and not self._opener.has_own_decoding:
            key = f"field {field} {self.palette} {self._prepare_steps_identity}"
        state.pictures.setdefault(key, canvas.picture())
        return {"picture": key, **self._geometry_for_derived_entries(canvas)}

    @cached_property
    def _framing_steps(self) -> list[ScheduledStep]:
        """The steps at the start of `sample` that `sample_all` runs."""
        is_followed = any(entry.leader == self.name for entry in self.context.entries.values())
        if is_followed or self.follows or self.role.is_mask or not self.serves_pixels:
            return []
        steps: list[ScheduledStep] = []
        for step in self.schedule.per_visit:
            stage, *others = step.stages
            if others or not isinstance(stage, FramingStep) or not stage.can_frame(is_first=not steps):
                break
            steps.append(step)
        return steps

    def sample_all(self, records: list[dict[str, Any]], visits: list[Visit]) -> Ahead | None:
        """The unfinished value of a sample is a list with a picture for each view."""
        keys = (
            [record["entries"][self.name].get("picture") for record in records] if self._framing_steps else ()
        )
        if not keys or not all(keys):
            return None
        pictures = [record[key] for record, key in zip(records, keys, strict=True)]
        views = []
        for view in range(self.view_count or 1):
            framing = Framing(pictures)
            for step in self._framing_steps:
                draws = streams(visits, self._draw_key(f"{step.draw_key}/{view}"))
                chosen = step.p == 1 or uniforms(draws) < step.p
                if not cast(FramingStep, step.stages[0]).frame(framing, draws, chosen):
                    return None
            if framing.most_pixels > self.context.decoding.max_pixels:
                return None
            views.append(framing.pictures(self.context.exact, self.context.decoding.max_pixels))
        is_finished = len(self._framing_steps) == len(self.schedule.per_visit) and not self.schedule.on_floats
        if is_finished and not self.view_count:
            return Ahead(views[0], is_finished)
        return Ahead(list(map(list, zip(*views, strict=True))), is_finished)

    def _sample_view(self, prepared: dict[str, Any], state: SampleState, view: int) -> Picture | np.ndarray:
        if "numbers" in prepared:
            return self._sample_numbers(prepared["numbers"], state, view)
        if framed := state.ahead.get(self.name):
            canvas = self._run_sample_steps(framed[view], state, view, done=len(self._framing_steps))
        else:
            canvas = self._run_sample_steps(state.pictures[prepared["picture"]], state, view)
        if self.schedule.on_floats:
            return self._run_float_steps(normalized(self, canvas.pixels()), state, view)
        return canvas.picture()

    def collate(self, values: list[Any]) -> dict[str, Any]:
        return {self.name: collate_pictures(self, values, stack_8_bit_images)}

    @cached_property
    def _prepare_steps_identity(self) -> str:
        steps = json.dumps([[type(step).__name__, step.identity()] for step in self.schedule.fixed])
        return xxhash.xxh3_64_hexdigest(steps.encode())  # It is short, because each cache hit parses it.

    @cached_property
    def _keeps_bit_depth(self) -> bool:
        """Whether a file of more than 8 bits keeps its precision. Colour steps need it reduced to 8 bits."""
        return self.dtype == "float32" and self.palette in (None, "values") and not self.colour_steps()

    def _prepare_numbers(self, file: SharedImage | None, state: PrepareState) -> dict[str, Any]:
        numbers = file.numbers() if file else self._default_pixels(state, np.int32)[..., : self.channels]
        canvas = self._run_prepare_steps(self._blank_like(numbers), state)
        numbers = np.ascontiguousarray(_apply_moves(canvas, numbers))
        return {"numbers": numbers, **self._geometry_for_derived_entries(canvas)}

    def _sample_numbers(self, numbers: np.ndarray, state: SampleState, view: int) -> np.ndarray:
        """Return labels as `[H, W, C]`, or other values as normalized float32 `[C, H, W]`."""
        canvas = self._run_sample_steps(self._blank_like(numbers), state, view)
        numbers = _apply_moves(canvas, numbers)
        shape = (*numbers.shape[:2], self.channels)
        if self.dtype in LABEL_DTYPES:
            return np.array(np.broadcast_to(numbers[..., : self.channels], shape), self.dtype, order="C")
        if numbers.shape[2] > self.channels:
            numbers = (numbers * _LUMA).sum(axis=2, keepdims=True)
        values = np.array(np.moveaxis(np.broadcast_to(numbers, shape), -1, 0), order="C")
        if self.normalize:
            values -= np.array(self.normalize.mean, np.float32)[:, None, None]
            values /= np.array(self.normalize.std, np.float32)[:, None, None]
        return self._run_float_steps(values, state, view)

    def _blank_like(self, numbers: np.ndarray) -> Picture:
        """Return a picture of the array's size. It takes no memory, and is never rendered."""
        return self.context.at_fidelity(Picture.of(np.broadcast_to(np.uint8(0), (*numbers.shape[:2], 3))))


def _apply_moves(canvas: Canvas, numbers: np.ndarray) -> np.ndarray:
    for move in canvas.applied_moves():
        numbers = moved(numbers, move)
    return numbers
