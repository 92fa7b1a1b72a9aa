"""Sources whose classes have names, and the `classes` key that gives each name its label.

`datasets/records/labels.py` compares the classes of a config's sources with each other and with the pipeline.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any, ClassVar

from pydantic import field_validator

from batchserver.core.errors import ConfigError
from batchserver.core.text import text_lines
from batchserver.formats.tables.lists import class_list
from batchserver.sources.base import Contents, IndexEntry, Source
from batchserver.storage.named_files import read_named_file

NOT_IN_CLASSES = "its class is not in `classes`"
MAX_CLASSES_IN_A_LINE = 2000
_PLACEHOLDER = re.compile("unused [0-9]+")
_NAMES_SHOWN = 5
# If so many records in a row have no label, the pipeline reads none, and the rest are not looked at.
_RECORDS_WITHOUT_LABELS = 10_000


class LabelledSource(Source):
    """`classes` shapes new snapshots, while a stored one keeps the labels that it holds."""

    counts_folders: ClassVar[bool] = False
    """Whether a label is by default the place of its folder among the others, and not a stored number."""
    scan_applies_classes: ClassVar[bool] = True
    """If not, the index holds the files' own labels, and `classes` renumbers them as they are read."""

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

    def written_labels(self) -> dict[str, int]:
        """The label of each class in `classes`. Empty without that key."""
        return self._fixed_labels

    def _with_classes(self, location: Any) -> Any:
        """Without `classes`, the location is the one that existing indexes are stored under."""
        return {"at": location, "classes": list(self._fixed_labels)} if self.classes else location

    def label_of(self, entry: IndexEntry) -> Any:
        """The label that the index holds for a record, or None."""
        return None

    def _numbered_classes(self, stored: Contents) -> dict[str, int]:
        """For labels that have no names: those that the records have, each named by its number."""
        found = map(self.label_of, stored.some_entries())
        first = list(islice(found, _RECORDS_WITHOUT_LABELS))
        if all(label is None for label in first):
            return {}
        labels = {label for label in chain(first, found) if type(label) is int}
        return {str(label): label for label in sorted(labels)}

    def check_labels(self, labels: Mapping[str, int]) -> None:
        if not self.classes or not self.scan_applies_classes:
            return
        for name, label in labels.items():
            if self._fixed_labels.get(name) != label:
                raise ConfigError(
                    f"class {name!r:.60} has label {label} in the pinned snapshot, but not in `classes`; "
                    "correct `classes`, or run `batchserver index` with `snapshot: auto` and pin the new one"
                )

    def refuse_mistyped_classes(self, present: Collection[str], left_out: Sequence[str]) -> None:
        """`present` are the classes that have data, and `left_out` is data whose class is not in `classes`.

        A list may choose some of the classes, or hold a label for one that has no data. Both together are the
        sign of a typo.
        """
        labels = self._fixed_labels
        absent = [name for name in labels if name not in present and not _PLACEHOLDER.fullmatch(name)]
        if absent and left_out:
            kept = {name: label for name, label in labels.items() if name in present}
            raise ConfigError(
                f"`classes` names {some_of(absent)}, which the data does not have, and leaves out "
                f"{some_of(left_out)}. Correct the spelling. If both are intended, write {classes_line(kept)}"
            )


def classes_line(labels: Mapping[str, int]) -> str:
    """The config line that gives these labels. It is JSON, so that YAML takes `010` and `no` for text."""
    count = max(labels.values(), default=0) + 1
    by_label = {label: name for name, label in labels.items()}
    names = [by_label.get(label, f"unused {label}") for label in range(min(count, MAX_CLASSES_IN_A_LINE))]
    if count > MAX_CLASSES_IN_A_LINE:
        return f"`classes: FILE`, where FILE lists the {count:,} names, one a line, from {some_of(names)}"
    return f"classes: {json.dumps(names, ensure_ascii=False)}"


def some_of(names: Sequence[str]) -> str:
    """For a message."""
    shown = ", ".join(f"{name!r:.60}" for name in names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else shown
