"""An image on its way through an entry's steps.

Geometry is only noted, and is computed when a step or the batch asks for pixels. Each move is also logged,
so that another entry can repeat it or report where the result lies in the file.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from batchserver.core.errors import BatchServerError
from batchserver.imaging import Picture, steps
from batchserver.imaging.layout import require_image


class Size(NamedTuple):
    height: int
    width: int


class Move(NamedTuple):
    """A geometric step that was taken, with the sizes on either side of it."""

    step: steps.Step
    before: Size
    after: Size
    requested: steps.Step
    """The step for followers. It keeps the filter that a canvas of labels replaces in `step`."""


class Canvas:
    def __init__(self, picture: Picture, exact: bool, max_pixels: int, bucket: Size | None) -> None:
        self.exact = exact
        """Whether the config asks for `fidelity: exact`."""
        self.bucket = bucket
        """The size of the record's bucket, if the recipe has `buckets`."""
        self.size = Size(picture.height, picture.width)
        self.moves: list[Move] = []
        self.holds_labels = False
        """If set, every move takes the nearest pixel, since any other filter would invent labels."""
        self._max_pixels = max_pixels
        self._content: Picture | np.ndarray = picture

    def picture(self) -> Picture:
        """The image as it is now, without computing it."""
        if isinstance(self._content, np.ndarray):
            self._content = Picture.of(self._content).with_settings(self.exact, self._max_pixels)
        return self._content

    def pixels(self) -> np.ndarray:
        """uint8 `[H, W, 3]`, C-contiguous. It is the image itself: a change in place takes effect."""
        if isinstance(self._content, Picture):
            self._content = self._content.pixels()
        return self._content

    def paint(self, pixels: np.ndarray) -> None:
        """Replace the pixels by others of the same size. The array is the canvas's from now on."""
        require_image(pixels)
        if pixels.shape[:2] != self.size:
            raise BatchServerError(
                f"a step turned an image of {list(self.size)} into one of {list(pixels.shape[:2])}; "
                "keep the size, and leave resizing and cropping to the steps for that"
            )
        self._content = np.require(pixels, requirements=("C", "W"))

    def move(self, step: steps.Step) -> None:
        """Take a geometric step. An entry that follows this one takes it too."""
        taken: Any = step
        if self.holds_labels and hasattr(step, "filter"):
            taken = dataclasses.replace(taken, filter="nearest")
        picture = taken.apply(self.picture())
        after = Size(picture.height, picture.width)
        self.moves.append(Move(taken, self.size, after, step))
        self.size = after
        self._content = picture
