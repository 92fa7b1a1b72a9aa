"""The `classes` key, which fixes labels that would otherwise shift with the classes that are there."""

import os
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic import field_validator

from batchserver.core.doubts import note_doubt
from batchserver.core.errors import ConfigError
from batchserver.core.records import Report
from batchserver.core.text import text_lines
from batchserver.formats.lists import class_list
from batchserver.sources.base import Source
from batchserver.storage.named_files import read_named_file

NOT_IN_CLASSES = "its class is not in `classes`"


class LabelledSource(Source):
    """`classes` is no filter. It shapes new snapshots, while a stored one keeps the labels that it holds."""

    classes: tuple[str, ...] | str | None = None
    """The names of the classes in the order of their labels, or a file of them."""

    @field_validator("classes", mode="before")
    @classmethod
    def _check_classes(cls, classes: Any) -> Any:
        if classes in (None, ""):
            return None
        if isinstance(classes, str | os.PathLike):
            return os.fspath(classes)
        if not isinstance(classes, list | tuple) or not classes:
            raise ValueError("must be a list of names, such as [cat, dog], or the path of a file of them")
        for name in classes:
            if type(name) not in (str, int):
                raise ValueError(f"a name is text, but YAML reads one as {name!r:.60}; put quotes round it")
        return tuple(map(str, classes))

    @cached_property
    def _fixed_labels(self) -> dict[str, int]:
        """The label of each class in `classes`. Empty without that key."""
        if isinstance(self.classes, str):
            data = read_named_file(self.classes, "classes", getattr(self, "storage_options", None))
            names = class_list(text_lines(data, self.classes), self.classes)
            if not names:
                raise ConfigError(f"{self.classes} names no class; write one on each line")
        else:
            names = list(self.classes or ())
        for name, count in Counter(names).items():
            if count > 1:
                raise ConfigError(f"`classes` has {name!r:.60} {count} times; give each class one place")
        return {name: label for label, name in enumerate(names)}

    def _with_classes(self, location: Any) -> Any:
        """Without `classes`, the location is the one that existing indexes are stored under."""
        return {"at": location, "classes": list(self._fixed_labels)} if self.classes else location

    def check_labels(self, labels: Mapping[str, int]) -> None:
        if not self.classes:
            return
        for name, label in labels.items():
            if self._fixed_labels.get(name) != label:
                raise ConfigError(
                    f"class {name!r:.60} has label {label} in the pinned snapshot, but not in `classes`; "
                    "correct `classes`, or run `batchserver index` with `snapshot: auto` and pin the new one"
                )


def report_unlisted(report: Report, name: str) -> None:
    """It is no error, so that a new class does not stop a server that a live job depends on."""
    report(NOT_IN_CLASSES, name)
    note_doubt(
        "folders or files left out because `classes` does not name their class",
        "add it at the end of `classes`, or take it out of the source",
        name,
    )
