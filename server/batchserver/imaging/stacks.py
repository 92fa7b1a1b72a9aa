"""Computes the lazy pictures of a batch's samples straight into the arrays that the batch will hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchserver.imaging.layout import Layout, StackedImage
from batchserver.imaging.picture import Picture


class _Stack(NamedTuple):
    array: np.ndarray
    channels_first: bool
    images: np.ndarray
    """A view of `array` as `[B, H, W, 3]`."""
    planes: np.ndarray
    """A view of `array` whose items have the form of `as_planes`."""
    shape: tuple[int, int, int]
    """The number of pictures in each sample, and their height and width."""


class Stacks:
    """An array for each key of the samples that holds a `Picture`, or a list of them.

    The first picture of a key decides the array's shape. A picture of another size gets memory of its own,
    and `stack_images` then reports the difference or copies the images, as it does for any other list.
    """

    def __init__(self, count: int, layout_of: Callable[[Any], Layout | None]) -> None:
        """There are `count` samples. A key without a layout gets a contiguous array for each picture."""
        self._count = count
        self._layout_of = layout_of
        self._stacks: dict[Any, _Stack | None] = {}

    def render(self, sample: dict[Any, Any], index: int) -> None:
        """Replace the pictures in the sample at `index` by uint8 `[H, W, 3]`. May raise `BadRecord`."""
        for key, value in sample.items():
            if isinstance(value, Picture):
                sample[key] = self._rendered(value, key, index, 1)
            elif type(value) is list and value and isinstance(value[0], Picture):
                views = enumerate(value, index * len(value))
                sample[key] = [self._rendered(view, key, place, len(value)) for place, view in views]

    def _rendered(self, picture: Picture, key: Any, index: int, per_sample: int) -> np.ndarray:
        shape = (per_sample, picture.height, picture.width)
        if key not in self._stacks:
            self._stacks[key] = self._new_stack(key, shape)
        stack = self._stacks[key]
        if stack is None or stack.shape != shape:
            return picture.pixels()
        array, channels_first, images, planes, _ = stack
        picture.write_planes(planes[index])
        image = images[index]
        image.place = (array, channels_first, index)
        return image

    def _new_stack(self, key: Any, shape: tuple[int, int, int]) -> _Stack | None:
        layout = self._layout_of(key)
        if layout is None:
            return None
        per_sample, height, width = shape
        array = layout.empty(self._count * per_sample, height, width)
        images = array.transpose(0, 2, 3, 1) if layout.channels_first else array
        planes = array if layout.channels_first else array.reshape(len(array), 1, height, -1)
        return _Stack(array, layout.channels_first, images.view(StackedImage), planes, shape)


def source_pixels(prepared: Any) -> int:
    """Return the size of the images that the pictures in a result of `prepare` may keep in memory."""
    total = 0
    for value in prepared.values() if isinstance(prepared, dict) else ():
        if isinstance(value, Picture):
            total += value.source_pixels
    return total
