"""`class_conditional`: labelled images or latents, as GMFlow and pi-Flow take them.

With `test_mode`, the pipeline reads no data. It generates the fixed labels and noise of those papers' FID
evaluations instead.
"""

import hashlib
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from batchproto.values import Pixels
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.core.text import text_lines
from batchserver.formats.tables.lists import class_names
from batchserver.imaging import stack_images
from batchserver.pipelines.base import StandIns
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.fields import array_entry, read_integer, read_pickled_dict
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.labels import LabelRange
from batchserver.storage.named_files import read_named_file

TEST_CLASSES = 1000
TEST_NOISE_SEED_OFFSET = 1000
_LABEL_LIMIT = 1 << 63


class ClassConditional(ImagePipeline):
    image_size: PositiveInt = 256
    """The side of the ADM centre crop."""
    flip: bool = True
    """Flip half of the images horizontally, except in evaluation."""
    negative_label: int | None = Field(default=1000, ge=-_LABEL_LIMIT, lt=_LABEL_LIMIT)
    """The value of `negative_labels`, which no record may have. `null` omits them."""
    names_file: str | None = None
    """A file of class names, for `test_mode` and for latents that hold their own label."""
    trust_pickles: bool = False
    """Allow pickled latents to run code."""

    test_mode: bool = False
    """Serve `noise` and labels without a source. They equal the original's, whatever the seed.

    Item `i` has torch's `randint(0, 1000)` seeded with `i // test_label_repeat`, and its `randn(latent_size)`
    seeded with `i + 1000`.
    """
    num_test_images: PositiveInt = 50_000
    """The number of items in `test_mode`."""
    test_label_repeat: PositiveInt = 1
    """The number of consecutive test items that share a label."""
    latent_size: tuple[PositiveInt, ...] = Field(default=(4, 32, 32), min_length=1)
    """The shape of a test item's noise."""

    keys_after_prepare: ClassVar[tuple[str, ...]] = ("flip", "negative_label")
    compared_by: ClassVar[StandIns] = {"names_file": lambda self: self._names_digest()}

    @model_validator(mode="after")
    def _test_mode_evaluates(self) -> "ClassConditional":
        if self.test_mode:
            object.__setattr__(self, "evaluation", True)
        return self

    @cached_property
    def _names(self) -> dict[int, str]:
        if not self.names_file:
            return {}
        data = read_named_file(self.names_file, "names_file", None)
        return class_names(text_lines(data, self.names_file), self.names_file)

    def _names_digest(self) -> str | None:
        if not self.names_file:
            return None
        names = "\n".join(f"{label} {name}" for label, name in sorted(self._names.items()))
        return hashlib.sha256(names.encode()).hexdigest()[:32]

    def open(self) -> None:
        if not self.test_mode:
            super().open()
        elif self.names_file:
            for label in range(TEST_CLASSES):
                self._name(label)

    def length(self) -> int | None:
        return self.num_test_images if self.test_mode else None

    def needs(self) -> Needs:
        if self.test_mode:
            return Needs()
        # A record with a latent needs no `cls`, because the pickled latent can hold its own label.
        return Needs(fields=(("latent", *IMAGE_FIELDS), ("cls", "latent")))

    @cached_property
    def _label_range(self) -> LabelRange:
        return LabelRange(reserved=self.negative_label)

    def label_ranges(self) -> list[LabelRange]:
        return [self._label_range]

    def _name(self, label: int) -> str:
        if self.names_file and label not in self._names:
            raise ConfigError(f"{self.names_file} has no name for label {label}; add one")
        return self._names.get(label, str(label))

    def prepare(self, record: Record) -> dict[str, Any]:
        metadata = record.metadata
        if self.test_mode:
            return self._test_item(metadata["index"])
        listed = read_integer(record, "cls") if "cls" in record.fields else None
        label = listed
        prepared: dict[str, Any] = {"id": metadata.get("id", -1), "path": metadata["key"]}
        if "latent" in record.fields:
            entries = read_pickled_dict(record, "latent", self.trust_pickles)
            prepared["latent"] = _float32(array_entry(entries, "x"))
            if entries.get("y") is not None:
                label = _stored_label(entries["y"])
        else:
            prepared["image"] = self.picture(record).adm_cropped(self.image_size)
        if label is None:
            raise BadRecord("it has no label, in the list or as `y`")
        if listed not in (None, label):
            raise BadRecord(
                f"its latent holds the label {label}, but {listed} is listed for it; "
                "correct the listed labels, or remove them"
            )
        named_by_source = label == listed and "name" in metadata and not self.names_file
        prepared["label"] = label
        prepared["name"] = metadata["name"] if named_by_source else self._name(label)
        return prepared

    def _test_item(self, index: int) -> dict[str, Any]:
        """Draw with torch's generator and the original seeds, so that published FID figures reproduce."""
        import torch

        generator = torch.Generator().manual_seed(index // self.test_label_repeat)
        label = int(torch.randint(0, TEST_CLASSES, (), generator=generator, device="cpu"))
        generator = torch.Generator().manual_seed(index + TEST_NOISE_SEED_OFFSET)
        noise = torch.randn(self.latent_size, generator=generator, dtype=torch.float32, device="cpu")
        return {"id": index, "label": label, "name": self._name(label), "noise": noise.numpy()}

    def plan(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        sample = dict(prepared)
        if not self.test_mode and self.map is None:
            self._label_range.check(sample["label"])
        if "image" in sample and self.flip and not self.evaluation and visit.draws("flip").chance(0.5):
            sample["image"] = sample["image"].flipped()
        return sample

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> dict[str, Any]:
        batch: dict[str, Any] = {
            "ids": [sample["id"] for sample in samples],
            "labels": np.array([sample["label"] for sample in samples], np.int64),
            "name": [sample["name"] for sample in samples],
        }
        if self.negative_label is not None:
            batch["negative_labels"] = np.full(len(samples), self.negative_label, np.int64)
        if self.test_mode:
            return {**batch, "noise": default_collate([sample["noise"] for sample in samples], "noise")}
        if self.map:
            self._label_range.check_all(batch["labels"])
        batch["paths"] = [sample["path"] for sample in samples]
        if len({"latent" in sample for sample in samples}) > 1:
            raise ConfigError("a batch has both images and latents; give each kind a dataset of its own")
        if "latent" in samples[0]:
            return {**batch, "latents": default_collate([sample["latent"] for sample in samples], "latent")}
        images = stack_images([sample["image"] for sample in samples], channels_first=True)
        return {**batch, "images": Pixels(images)}


def _float32(latent: Any) -> np.ndarray:
    if not isinstance(latent, np.ndarray):
        latent = latent.float()  # NumPy cannot read a tensor of bfloat16.
    return np.asarray(latent, np.float32)


def _stored_label(y: Any) -> int:
    """Convert a latent's `y` to a label. It may be a number, or an array or tensor with one element."""
    if hasattr(y, "item") and np.prod(y.shape) == 1:
        y = y.item()
    if isinstance(y, float) and y.is_integer():
        y = int(y)
    if type(y) is not int or abs(y) >= _LABEL_LIMIT:
        raise BadRecord(f"its y is a {type(y).__name__} that is not one whole number of 64 bits")
    return y
