"""Sources whose classes have names, and the `classes` key that gives each name its label.

This module is the only one that reads `classes`. A *class* is a name, and a *label* is the number that the
pipeline gets for it. The `datasets` package compares the classes of a config's sources with each other and
with the pipeline.
"""

import json
import os
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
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
# If this many records at the start have no label, assume that the pipeline reads none, and skip the rest.
_RECORDS_WITHOUT_LABELS = 10_000


class LabelledSource(Source):
    """A source with a `classes` key. The key affects new scans; a stored snapshot keeps its own labels."""

    counts_folders: ClassVar[bool] = False
    """Whether, without `classes`, a label is the position of a folder rather than a number in the data."""
    scan_applies_classes: ClassVar[bool] = True
    """If False, the index holds the files' own labels, and `classes` renumbers them as they are read."""

    classes: tuple[str, ...] | str | None = None
    """The class names in the order of their labels, or a file that lists them. Not for `webdataset`, `jsonl`
    or `caption_folder`.

    The file has one name on each line, and lines that start with `# ` are comments. It may instead be a JSON
    list, a JSON object from names to labels or the reverse, or a `names_file` that counts from 0.

    - A name without data reserves its label, and the name `unused 3` reserves one for no class.
    - In `parquet` and `arrow`, the list must have every class that the files name.
    - In a `datalist` without a `names_file`, a class's name is its label as text, so `[1, 2, 3]` makes labels
      that count from 1 count from 0. Lists of latents refuse the key, since a latent may hold its own label.
    - A list that changes no label changes no fingerprint. A list that contradicts a pinned snapshot is an
      error.
    """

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
                raise ValueError(
                    f"YAML reads a class name as {name!r:.60}, which is not text; put quotes around it"
                )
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
                raise ConfigError(f"`classes` has {name!r:.60} {count} times; list each class once")
        return labels_in_order(names)

    def written_labels(self) -> dict[str, int]:
        """Return the label of each class in `classes`, or an empty mapping if the key is not set."""
        return self._fixed_labels

    def _with_classes(self, location: Any) -> Any:
        """Add `classes` to a source's location, but only if set, so that existing indexes are still found."""
        return {"at": location, "classes": list(self._fixed_labels)} if self.classes else location

    @abstractmethod
    def class_labels(self, stored: Contents) -> dict[str, int]:
        """Return the label of each class in a snapshot."""

    def label_of(self, entry: IndexEntry) -> Any:
        """Return the label that the index holds for a record, or None."""
        return None

    def _numbered_classes(self, stored: Contents, key: str | None = None) -> dict[str, int]:
        """Return the classes of data whose labels have no names. Each label's number serves as its name.

        If locators are dicts, giving the label's `key` saves most of the time.
        """
        found = map(self.label_of, stored.some_entries())
        first = next((label for label in islice(found, _RECORDS_WITHOUT_LABELS) if label is not None), None)
        if first is None:
            return {}
        labels = (
            stored.some_integers(key)
            if key
            else {each for each in chain([first], found) if type(each) is int}
        )
        return {str(label): label for label in sorted(labels)}

    def check_labels(self, labels: Mapping[str, int]) -> None:
        """Raise `ConfigError` if `classes` contradicts the `class_labels` of the snapshot to be served."""
        if not self.classes or not self.scan_applies_classes:
            return
        for name, label in labels.items():
            if self._fixed_labels.get(name) != label:
                raise ConfigError(
                    f"class {name!r:.60} has label {label} in the pinned snapshot, but not in `classes`; "
                    "correct `classes`, or run `batchserver index` with `snapshot: auto` and pin the new one"
                )

    def refuse_mistyped_classes(self, present: Collection[str], left_out: Sequence[str]) -> None:
        """Raise `ConfigError` if `classes` seems to have a typo.

        `present` are the classes that have data, and `left_out` names the data whose class is not listed.
        The list may omit classes, and it may reserve labels for classes without data. If it does both, a name
        is probably misspelled.
        """
        labels = self._fixed_labels
        absent = [name for name in labels if name not in present and not _PLACEHOLDER.fullmatch(name)]
        if absent and left_out:
            kept = {name: label for name, label in labels.items() if name in present}
            raise ConfigError(
                f"`classes` names {some_of(absent)}, which the data does not have, and leaves out "
                f"{some_of(left_out)}. Correct the spelling. If both are intended, write {classes_line(kept)}"
            )


def labels_in_order(classes: Iterable[str]) -> dict[str, int]:
    return {name: label for label, name in enumerate(classes)}


def classes_line(labels: Mapping[str, int]) -> str:
    """Return the config line that gives these labels. A label without a class gets a placeholder name.

    The list is written as JSON, so that YAML reads names such as `010` and `no` as text.
    """
    count = max(labels.values(), default=0) + 1
    by_label = {label: name for name, label in labels.items()}
    names = [by_label.get(label, f"unused {label}") for label in range(min(count, MAX_CLASSES_IN_A_LINE))]
    if count > MAX_CLASSES_IN_A_LINE:
        return f"`classes: FILE`, where FILE lists the {count:,} names, one a line, from {some_of(names)}"
    return f"classes: {json.dumps(names, ensure_ascii=False)}"


def some_of(names: Sequence[str]) -> str:
    """Format the first few names for an error message."""
    shown = ", ".join(f"{name!r:.60}" for name in names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else shown
