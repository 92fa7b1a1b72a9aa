"""`Canvas`, the mutable image that an entry's steps work on.

A step changes the canvas in one of two ways:

- It changes the geometry by calling `move` with an operation such as a resize, a crop or a flip. No pixel is
  computed until a later step or the batch needs it. The canvas lists these operations in `moves`, so that a
  mask can repeat them and `crop_offset` can report them.
- It changes the colours by editing `pixels()` or by calling `paint`. This never changes the size.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from batchserver.core.errors import BatchServerError
from batchserver.imaging import Picture, operations
from batchserver.imaging.layout import require_image


class Size(NamedTuple):
    height: int
    width: int


class Canvas:
    def __init__(
        self, picture: Picture, exact: bool, max_pixels: int, bucket: Size | None, holds_labels: bool = False
    ) -> None:
        self.bucket = bucket
        """The size of the record's bucket, if the recipe has `buckets`."""
        self.size = Size(picture.height, picture.width)
        self.initial_size = self.size
        self.moves: list[operations.Operation] = []
        """The geometric operations so far, as the steps requested them. Also see `applied_moves`."""
        self._exact = exact
        self._max_pixels = max_pixels
        self._holds_labels = holds_labels
        self._content: Picture | np.ndarray = picture

    def picture(self) -> Picture:
        """Return the current image without computing its pixels."""
        if isinstance(self._content, np.ndarray):
            self._content = Picture.of(self._content).with_settings(self._exact, self._max_pixels)
        return self._content

    def pixels(self) -> np.ndarray:
        """Return the image as C-contiguous uint8 `[H, W, 3]`. Changing the array changes the canvas."""
        if isinstance(self._content, Picture):
            self._content = self._content.pixels()
        return self._content

    def paint(self, pixels: np.ndarray) -> None:
        """Replace the image with an array of the same size. The canvas takes ownership of the array."""
        require_image(pixels)
        if pixels.shape[:2] != self.size:
            raise BatchServerError(
                f"a step turned an image of {list(self.size)} into one of {list(pixels.shape[:2])}; "
                "keep the size, and use the built-in steps to resize and crop"
            )
        self.replace(pixels)

    def replace(self, pixels: np.ndarray) -> None:
        """Like `paint`, for an array of any size. `moves` no longer describes the geometry afterwards."""
        self._content = np.require(pixels, requirements=("C", "W"))
        self.size = Size(*pixels.shape[:2])

    def compress(self, quality: int) -> None:
        """Encode the image as a JPEG and decode it again. Entries that follow this one do not repeat it."""
        self._content = self.picture().compressed(quality)

    def move(self, operation: operations.Operation) -> None:
        """Apply a geometric operation. Entries that follow this one will repeat it."""
        applied = _for_labels(operation) if self._holds_labels else operation
        picture = applied.apply(self.picture())
        self.moves.append(operation)
        self.size = Size(picture.height, picture.width)
        self._content = picture

    def release_image(self) -> None:
        """Free the image. Only the sizes and the moves can be used afterwards."""
        del self._content

    def applied_moves(self) -> list[operations.Operation]:
        """Return `moves` with the filters that were really used, which differ on a canvas of labels."""
        return [_for_labels(move) for move in self.moves] if self._holds_labels else self.moves


def _for_labels(operation: Any) -> operations.Operation:
    """Switch to nearest-neighbour interpolation, because any other filter would blend the labels."""
    return dataclasses.replace(operation, filter="nearest") if hasattr(operation, "filter") else operation
