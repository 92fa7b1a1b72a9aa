"""The labels of a `folder` source's records.

The first of these rules that applies gives a record its label:

1. The record has a `.cls` file. That is an ordinary field, so this module and `classes` play no part.
2. The root has EDM's `dataset.json`, which lists the label of each file. Folders then give no labels at all.
3. The record's branch is its class. Each branch that holds an image, video or array is a class, except `TOP`,
   whose records have no label. The classes are numbered in the order of their names.

If the config sets `classes`, rules 2 and 3 give the class's position in that list instead, and a record whose
class is not listed is left out. Labels are computed only for a pipeline that reads `cls`.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from batchserver.core.records import Needs
from batchserver.sources.base import Part
from batchserver.sources.files.reader import FileRef
from batchserver.sources.files.sidecars import is_metadata_table
from batchserver.sources.files.walking import printable
from batchserver.sources.folders.base import FolderSource
from batchserver.sources.folders.folder.locators import BranchStamp
from batchserver.sources.folders.folder.roots import REPEATED_FOLDER, Roots
from batchserver.sources.folders.label_files import EDM_LABELS, edm_labels_of, refuse_other_labels
from batchserver.sources.folders.pairs import branches_of
from batchserver.sources.folders.trees.base import EVERY_BRANCH, TOP, branch_of
from batchserver.sources.labelled import labels_in_order

# If a part has more tables than this, each probably describes a single image.
_MAX_TABLES_COMPARED = 16

Label = tuple[Any, str | None]
"""A label and the name of its class, if that has one. The label is None if `classes` omits the class."""
Labeller = Callable[[Iterable[str]], Label | None]
"""Takes the names of a record's files, and returns its label, or None if it has none."""


class FolderLabels:
    def __init__(self, source: FolderSource, roots: Roots) -> None:
        self._source = source
        self._roots = roots
        self._edm_labels_by_stamp: dict[str, Mapping[str, Any] | None] = {}

    def class_names(self, branches_with_samples: Iterable[str]) -> list[str]:
        """Return the sorted names of the class folders. Raises `ConfigError` if they are named as splits."""
        classes = [printable(name) for name in sorted(set(branches_with_samples) - {TOP})]
        if self._roots.is_kohya:
            classes = [name for name in classes if REPEATED_FOLDER.match(f"{name}/")]
        self._source.refuse_splits(self._roots.location, classes)
        return classes

    def by_class(self, class_folders: list[str]) -> dict[str, int]:
        return self._source.written_labels() or labels_in_order(class_folders)

    def labeller(self, part: Part, files: dict[str, FileRef], needs: Needs) -> Labeller | None:
        """Return the function that labels the part's records, or None if the pipeline reads no label.

        In either case, this removes EDM's `dataset.json` from `files`, since that file is not a record.
        """
        if part.name == EVERY_BRANCH:
            edm_labels = edm_labels_of(self._roots.main_tree, files.get(EDM_LABELS))
            classes = self.class_names(branches_of(files))
            labels = self.by_class(classes)
        else:
            # `files` has only one branch, so what depends on the other branches comes from the stamp.
            stamp = BranchStamp.of(part)
            edm_labels = self._cached_edm_labels(stamp.edm_stamp) if stamp.edm_stamp else None
            classes = stamp.classes or []
            labels = {} if stamp.label is None else {printable(part.name): stamp.label}
        if edm_labels is not None:
            files.pop(EDM_LABELS, None)
        if "cls" not in needs.asked():
            return None
        if edm_labels is not None:
            return partial(self._edm_label, edm_labels)
        if not any(name.endswith(".cls") for name in files):
            self._check_class_folders(classes, labels, files)
        return partial(self._folder_label, labels)

    def _check_class_folders(
        self, classes: list[str], labels: Mapping[str, int], files: Mapping[str, FileRef]
    ) -> None:
        """Refuse a typo in the `classes` key, or without that key, a table that contradicts the folders.

        For the part of a single class, `classes` is empty and `labels` has only that class.
        """
        if written := self._source.written_labels():
            self._source.refuse_mistyped_classes(classes, [name for name in classes if name not in written])
            return
        for name in sorted(filter(is_metadata_table, files))[:_MAX_TABLES_COMPARED]:
            open_file = partial(self._roots.main_tree.open, files[name])
            refuse_other_labels(self._roots.location, name, open_file, labels_in_order(classes) or labels)

    def _cached_edm_labels(self, stamp: str) -> Mapping[str, Any] | None:
        """Parse `dataset.json` once for all parts."""
        if stamp not in self._edm_labels_by_stamp:
            size = int(stamp.partition(" ")[0])
            self._edm_labels_by_stamp[stamp] = edm_labels_of(self._roots.main_tree, (EDM_LABELS, size))
        return self._edm_labels_by_stamp[stamp]

    def _edm_label(self, labels: Mapping[str, Any], files: Iterable[str]) -> Label | None:
        label = next((labels[name] for name in files if name in labels), None)
        if label is None:
            return None
        if self._source.classes:
            return self._source.written_labels().get(str(label)), str(label)
        return label, None

    def _folder_label(self, labels: Mapping[str, int], files: Iterable[str]) -> Label | None:
        branch = printable(branch_of(next(iter(files))))
        if branch == TOP or (branch not in labels and not self._source.classes):
            return None
        return labels.get(branch), branch
