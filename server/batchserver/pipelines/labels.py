"""The class labels that a pipeline can serve.

A label outside them is never a bad record: substituting it would keep a whole class out of training. The
server refuses it at startup if the index holds the labels, and otherwise fails the request that meets it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchserver.core.errors import BatchServerError

LABEL_FIELDS = ("cls", "label")


@dataclass(frozen=True)
class LabelRange:
    """No label may be negative: datasets write -1 for none, and indexing with it takes the last class."""

    count: int | None = None
    """The number of classes, if the config states it."""
    key: str = ""
    """The config key that states it."""
    reserved: int | None = None
    """The value of `negative_label`, which stands for no class."""
    field: str | None = "cls"
    """The field of the source that holds the label, or None if it lies inside another field."""

    def problem(self, label: int, largest: int | None = None) -> str | None:
        """What is wrong with a label, and the fix. `largest` is the dataset's largest label, if known."""
        enough = "the number of classes" if largest is None else largest + 1
        if label < 0:
            return (
                "a negative label usually means that there is none. Leave such records out with the source's "
                "`where` or `exclude`. To serve them, give a recipe's `integer` entry `default: -1`"
            )
        if self.count is not None and label >= self.count:
            return f"{self.key} allows only 0 to {self.count - 1}. Set it to {enough}"
        if label == self.reserved:
            return f"that is the `negative_label`, which stands for no class. Set it to {enough}, or to null"
        return None

    def check(self, label: int) -> int:
        if problem := self.problem(label):
            raise BatchServerError(f"it has the label {label}, but {problem}")
        return label

    def check_all(self, labels: Any) -> None:
        """Check a batch's labels. If a `map` has made them something other than integers, they pass."""
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu":
            for label in set(labels.ravel().tolist()):
                self.check(label)


ANY_LABEL = LabelRange()
