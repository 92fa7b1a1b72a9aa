"""Checking that class labels lie in the range that a pipeline can serve.

A label outside the range never makes its record bad, because substituting such records would keep a whole
class out of training. If the index holds the labels, the server refuses to start. Otherwise the request that
contains the label fails.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchserver.core.errors import BatchServerError

LABEL_FIELDS = ("cls", "label")


@dataclass(frozen=True)
class LabelRange:
    """The valid labels. They are never negative, because -1 means "no label" but indexes the last class."""

    count: int | None = None
    """The number of classes, if the config states it."""
    key: str = ""
    """The config key that states `count`."""
    reserved: int | None = None
    """The value of `negative_label`, which stands for no class."""
    field: str | None = "cls"
    """The field of the source that holds the label, or None if it lies inside another field."""

    def problem(self, label: int, largest: int | None = None) -> str | None:
        """Describe what is wrong with a label, if anything. `largest` is the dataset's largest, if known."""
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
        """Check a batch's labels. Skip the check if `map` has replaced them with non-integers."""
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu":
            for label in set(labels.ravel().tolist()):
                self.check(label)


ANY_LABEL = LabelRange()
