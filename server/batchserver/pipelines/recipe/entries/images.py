"""The `image` entry. `pictures.py` gives an overview of how it works.

An image takes one of two routes, and the result of `prepare` shows which:

- `{"picture": key}`: the usual route. The image is an 8-bit `Picture`, stored under `key` in the state.
- `{"numbers": array}`: the route for values that do not fit in 8 bits, which are int32 or int64 labels, and
  high-bit-depth files in a float entry. A `Canvas` holds only 8-bit pictures, so the steps run on a blank
  picture of the same size. The canvas records their *moves* (resizes, crops, pads and flips), which are then
  applied to the array.
"""

import json
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from batchserver.imaging import Picture
from batchserver.imaging.decode import SharedImage
from batchserver.imaging.numbers import moved
from batchserver.pipelines.recipe.arguments import FieldNames
from batchserver.pipelines.recipe.canvas import Canvas
from batchserver.pipelines.recipe.entries.image_settings import LABEL_DTYPES
from batchserver.pipelines.recipe.entries.pictures import PictureEntry
from batchserver.pipelines.recipe.entries.stacking import collate_pictures, normalized, stack_8_bit_images
from batchserver.pipelines.recipe.entry import PrepareState, SampleState

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The weights of red, green and blue in a conversion to grey."""


class ImageEntry(PictureEntry):
    kind: ClassVar[str] = "image"
    label_dtype: ClassVar[str] = "int64"

    image: FieldNames

    @model_validator(mode="after")
    def _check_patches(self) -> "ImageEntry":
        if self.patchify and self.patchify.frames != 1:
            raise ValueError("patchify.frames is for a `video` entry, which takes images too; remove it")
        return self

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

    def _sample_view(self, prepared: dict[str, Any], state: SampleState, view: int) -> Picture | np.ndarray:
        if "numbers" in prepared:
            return self._sample_numbers(prepared["numbers"], state, view)
        canvas = self._run_sample_steps(state.pictures[prepared["picture"]], state, view)
        if self.schedule.on_floats:
            return self._run_float_steps(normalized(self, canvas.pixels()), state, view)
        return canvas.picture()

    def collate(self, values: list[Any]) -> dict[str, Any]:
        return {self.name: collate_pictures(self, values, stack_8_bit_images)}

    @cached_property
    def _prepare_steps_identity(self) -> str:
        return json.dumps([[type(step).__name__, step.identity()] for step in self.schedule.fixed])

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
