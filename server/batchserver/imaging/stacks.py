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
            elif _is_list_of_pictures(value):
                views = enumerate(value, index * len(value))
                sample[key] = [self._rendered(view, key, place, len(value)) for place, view in views]

    def _rendered(self, picture: Picture, key: Any, index: int, per_sample: int) -> np.ndarray:
        shape = (per_sample, picture.height, picture.width)
        if key not in self._stacks:
            self._stacks[key] = self._new_stack(key, shape)
        stack = self._stacks[key]
        if stack is None or stack.shape != shape:
            return picture.pixels()
        picture.write(stack.array[index], stack.channels_first)
        image = stack.images[index]
        image.place = (stack.array, stack.channels_first, index)
        return image

    def _new_stack(self, key: Any, shape: tuple[int, int, int]) -> _Stack | None:
        layout = self._layout_of(key)
        if layout is None:
            return None
        per_sample, height, width = shape
        array = layout.empty(self._count * per_sample, height, width)
        images = array.transpose(0, 2, 3, 1) if layout.channels_first else array
        return _Stack(array, layout.channels_first, images.view(StackedImage), shape)


def source_pixels(sample: dict[Any, Any]) -> int:
    """Return the size of the images that a sample's lazy pictures may keep in memory."""
    total = 0
    for value in sample.values():
        if isinstance(value, Picture):
            total += value.source_pixels
        elif _is_list_of_pictures(value):
            total += sum([view.source_pixels for view in value])
    return total


def _is_list_of_pictures(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], Picture)
