"""The batch steps MixUp and CutMix. As in torchvision's v2, each sample is mixed with the previous one.

One draw applies to the whole batch and to all of its image entries. The labels become float32 class
probabilities `[B, num_classes]`. That also happens when `p` skips the step, so all batches have one format.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from batchproto.values import Pixels
from batchserver.core.draws import Draws
from batchserver.core.errors import BatchServerError
from batchserver.core.settings import suggest
from batchserver.imaging.picture import Box
from batchserver.pipelines.labels import LabelRange
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.entries.image_settings import ImageSettings, image_entries
from batchserver.pipelines.recipe.entries.values import IntegerEntry
from batchserver.pipelines.recipe.entry import Entry
from batchserver.pipelines.recipe.step import BatchStep, BatchSteps, Entries

MAX_CLASSES = 1_000_000


def symmetric_beta(alpha: float, draws: Draws) -> float:
    """Draw from Beta(alpha, alpha), as in Devroye's "Random variate generation in one line of code"."""
    power = draws.uniform() ** (1 / alpha)
    leg = math.sqrt(1 - power) * math.cos(2 * math.pi * draws.uniform())
    return 0.5 + 0.5 * leg / math.hypot(leg, math.sqrt(power))


class _Mixing(BatchStep):
    alpha: float = Field(default=1.0, gt=0)
    """A sample's own share is drawn from Beta(`alpha`, `alpha`), once for each batch."""
    num_classes: int | None = Field(default=None, ge=1, le=MAX_CLASSES)
    """Required unless the labels are already one-hot or probabilities."""
    labels_getter: str = "default"
    """The entry with the labels. The default is `labels`, or else the only `integer` entry."""

    def check(self, entries: Entries) -> None:
        if not image_entries(entries):
            raise ValueError("the batch has no image to mix")
        for entry in image_entries(entries):
            if not entry.serves_pixels:
                raise ValueError(f"it mixes pixels, and {entry.name} has latents; remove it, or the `vae`")
        labels = self._labels(entries)
        if labels.kind not in ("integer", "array"):
            raise ValueError(f"{labels.name} is not an `integer` or `array` entry; name one in labels_getter")
        one_hot = getattr(labels, "one_hot", None)
        if one_hot and self.num_classes not in (None, one_hot):
            raise ValueError(f"{labels.name} has the {one_hot} classes of its one_hot; remove num_classes")
        if labels.kind == "integer" and not (one_hot or self.num_classes):
            raise ValueError("give num_classes, since mixed labels have a probability for each class")

    @cached_property
    def _range(self) -> LabelRange:
        return LabelRange(self.num_classes, f"{self.name}.num_classes")

    def label_ranges(self, entries: Entries) -> list[LabelRange]:
        labels = self._labels(entries)
        if not self.num_classes or not isinstance(labels, IntegerEntry):
            return []
        return [labels.label_range(self.num_classes, self._range.key)]

    def check_sample(self, sample: Mapping[str, Any], entries: Entries) -> None:
        label = sample[self._labels(entries).name]
        if self.num_classes and np.ndim(label) == 0:
            self._range.check(label)

    def skip(self, batch: dict[str, Any], entries: Entries) -> None:
        name = self._labels(entries).name
        batch[name] = self._as_probabilities(batch[name], name)

    def _labels(self, entries: Entries) -> Entry:
        if self.labels_getter != "default":
            if self.labels_getter not in entries:
                hint = suggest(self.labels_getter, entries)
                raise ValueError(
                    f"labels_getter: {self.labels_getter!r} is not an entry of the batch; {hint}"
                )
            return entries[self.labels_getter]
        if "labels" in entries:
            return entries["labels"]
        integers = [entry for entry in entries.values() if entry.kind == "integer"]
        if len(integers) != 1:
            raise ValueError("name the entry with the labels in labels_getter, such as {integer: cls}")
        return integers[0]

    def _mix_labels(self, batch: dict[str, Any], entries: Entries, own_share: float) -> None:
        name = self._labels(entries).name
        batch[name] = _blend(self._as_probabilities(batch[name], name), own_share)

    def _as_probabilities(self, labels: Any, name: str) -> np.ndarray:
        """Return the labels as a new float32 array `[B, classes]`."""
        labels = np.asarray(labels)
        if labels.ndim == 2 and self.num_classes in (None, labels.shape[1]):
            return labels.astype(np.float32)
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or self.num_classes is None:
            raise BatchServerError(
                f"{self.name}: {name} is {labels.dtype} {list(labels.shape)} and num_classes is "
                f"{self.num_classes}; it must be integers [B], or probabilities [B, num_classes]"
            )
        self._range.check_all(labels)
        probabilities = np.zeros((len(labels), self.num_classes), np.float32)
        probabilities[np.arange(len(labels)), labels] = 1
        return probabilities


class MixUp(_Mixing):
    """Blends each image with the previous one. Images are then sent as floats. Masks cannot be blended."""

    def check(self, entries: Entries) -> None:
        super().check(entries)
        for entry in image_entries(entries):
            if entry.declares_labels:
                raise ValueError(
                    f"it would blend the labels of {entry.name}; use cut_mix, or remove that entry"
                )
            if entry.dtype != "float32":
                raise ValueError(
                    f"it gives floats; remove `dtype: {entry.dtype}` from {entry.name}, or use cut_mix"
                )

    def apply(self, batch: dict[str, Any], entries: Entries, draws: Draws) -> None:
        own_share = symmetric_beta(self.alpha, draws)
        self._mix_labels(batch, entries, own_share)
        for entry in image_entries(entries):
            images = batch[entry.name]
            if isinstance(images, Pixels):
                images = images.widen()
            batch[entry.name] = _blend(images, own_share)


class CutMix(_Mixing):
    """Pastes a box from the previous image into each image. Images are still sent as 8 bits."""

    def check(self, entries: Entries) -> None:
        super().check(entries)
        for entry in image_entries(entries):
            if entry.patchify:
                raise ValueError(f"it cuts a box out of whole images; remove patchify from {entry.name}")

    def box(self, image: Size, draws: Draws) -> Box:
        half_side = 0.5 * math.sqrt(1 - symmetric_beta(self.alpha, draws))
        across = int(half_side * image.width)
        down = int(half_side * image.height)
        x = draws.below(image.width)
        y = draws.below(image.height)
        return Box(x - across, y - down, 2 * across, 2 * down).within(image.width, image.height)

    def apply(self, batch: dict[str, Any], entries: Entries, draws: Draws) -> None:
        stacks = [_channels_first(batch[entry.name], entry) for entry in image_entries(entries)]
        size = Size(*stacks[0].shape[-2:])
        box = self.box(size, draws)
        self._mix_labels(batch, entries, own_share=1 - box.width * box.height / (size.width * size.height))
        for images in stacks:
            # The box was drawn for the first entry, so scale it to the size of this one.
            height, width = images.shape[-2:]
            top, bottom = (y * height // size.height for y in (box.top, box.top + box.height))
            left, right = (x * width // size.width for x in (box.left, box.left + box.width))
            patches = images[..., top:bottom, left:right]
            patches[:] = np.roll(patches, 1, axis=0)


class RandomChoice(BatchStep):
    """Runs one of `transforms` on each batch, chosen with equal probability."""

    transforms: BatchSteps = Field(min_length=1)
    """The steps to choose from."""

    def identity(self) -> list[Any]:
        return [self.name, self.revision, self.p, [step.identity() for step in self.transforms]]

    def check(self, entries: Entries) -> None:
        for step in self.transforms:
            try:
                step.check(entries)
            except ValueError as error:
                raise ValueError(f"{step.name}: {error}") from None

    def label_ranges(self, entries: Entries) -> list[LabelRange]:
        return [allowed for step in self.transforms for allowed in step.label_ranges(entries)]

    def check_sample(self, sample: Mapping[str, Any], entries: Entries) -> None:
        for step in self.transforms:
            step.check_sample(sample, entries)

    def apply(self, batch: dict[str, Any], entries: Entries, draws: Draws) -> None:
        chosen = draws.below(len(self.transforms))
        for index, step in enumerate(self.transforms):
            if index == chosen and draws.chance(step.p):
                step.apply(batch, entries, draws)
            else:
                step.skip(batch, entries)

    def skip(self, batch: dict[str, Any], entries: Entries) -> None:
        for step in self.transforms:
            step.skip(batch, entries)


def _channels_first(images: Pixels | np.ndarray, entry: ImageSettings) -> np.ndarray:
    """Return a view of the batch's array in which the last two axes are height and width."""
    data = images.data if isinstance(images, Pixels) else images
    return np.moveaxis(data, -1, -3) if entry.channels_last else data


def _blend(values: np.ndarray, own_share: float) -> np.ndarray:
    """Mix each row with the previous one, in place. Working row by row keeps the data in the CPU's cache."""
    other_share = np.float32(1 - own_share)
    from_previous = values[-1] * other_share
    for_next = np.empty_like(from_previous)
    for row in values:
        np.multiply(row, other_share, out=for_next)
        row *= np.float32(own_share)
        row += from_previous
        from_previous, for_next = for_next, from_previous
    return values
