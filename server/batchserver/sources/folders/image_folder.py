"""A folder of class folders, in the order and with the labels of torchvision's ImageFolder."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic import field_validator

from batchserver.core.doubts import note_doubt
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, Report, ignore_report
from batchserver.formats.image_headers import probe_image
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.base import NO_IMAGE_EXTENSION, Contents, Entry, Found, Part
from batchserver.sources.folders.class_names import note_doubtful_classes
from batchserver.sources.folders.sample_images import sample_folder
from batchserver.sources.folders.sidecars import (
    SIDECAR,
    are_no_samples,
    is_caption,
    is_metadata_table,
    is_sidecar,
    note_metadata_table,
)
from batchserver.sources.folders.walking import (
    IMAGE_EXTENSIONS,
    LOOP,
    is_folder,
    list_folder,
    printable,
    read_files,
    refuse_url,
    require_folder,
    settled_times,
    usable_size,
    walk,
)
from batchserver.sources.labelled import NOT_IN_CLASSES, LabelledSource, report_unlisted
from batchserver.storage import open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.local import absolute_path

_FIELDS = ("image", "cls", "txt")
_LISTING_THREADS = 16
# The last part, which only reports what lies in no class folder.
_ROOT_PART = "."
# The stamp of a class that `classes` names but that has no folder. It only holds its label.
_NO_FOLDER = ""

_EMPTY_CLASS = "it is a class folder with no images, yet takes a label"
_IN_NO_CLASS = "it lies in no class folder"


class ImageFolder(LabelledSource):
    """A part is a class, and its number is the label. A locator is the file's size."""

    stored_name: ClassVar[str] = "ImageFolder"
    scan_rules: ClassVar[int] = 2
    harmless_reasons: ClassVar[frozenset[str]] = frozenset({SIDECAR, NOT_IN_CLASSES, _EMPTY_CLASS, LOOP})

    root: str | None
    """Empty or null serves generated sample images."""

    @field_validator("root")
    @classmethod
    def _check_root(cls, root: str | None) -> str | None:
        return refuse_url(root) if root else None

    @cached_property
    def _path(self) -> str:
        return absolute_path(self.root) if self.root else str(sample_folder())

    def notice(self) -> str | None:
        if self.root:
            return None
        return (
            "SERVING GENERATED SAMPLE IMAGES, NOT YOUR DATA: the source's `root` is empty. "
            "Set IMAGENET_ROOT (or `root`) to a folder with one sub-folder of images per class."
        )

    def location(self) -> Any:
        return self._with_classes(self._path)

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        root_times = settled_times(require_folder(self._path))
        folders = [entry.name for entry in list_folder(self._path) if is_folder(entry)]
        # The first rules took junk for a class, and their snapshot stands until the data changes.
        folders = [name for name in folders if not is_junk(name) or (name in known and not self.classes)]
        if not folders:
            raise ConfigError(
                f"{self._path} has no class folders; set `root` to a folder with one sub-folder of images "
                "per class. For a flat one, use `folder`, or `table` with a list of labels"
            )
        if self.classes:
            folders = [name for name in folders if printable(name) in self._fixed_labels]
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            parts = list(pool.map(self._class_part, folders, map(known.get, folders)))
        if self.classes:
            by_name = {printable(part.name): part for part in parts}
            parts = [by_name.get(name, Part(name, 0, _NO_FOLDER)) for name in self._fixed_labels]
        return [*parts, Part(_ROOT_PART, 0, json.dumps(root_times))]

    def _class_part(self, name: str, known: Part | None) -> Part:
        """The stamp names each folder of the class with its times, so an unchanged class is not listed."""
        if known and known.stamp != _NO_FOLDER:
            stamped = json.loads(known.stamp).items()
            if all(settled_times(os.path.join(self._path, folder)) == times for folder, times in stamped):
                return known
        folders = {folder.name: folder.times for folder in walk(self._path, name, ignore_report)}
        return Part(name, 0, json.dumps(folders, sort_keys=True))

    def scan(self, part: Part, needs: Needs, report: Report) -> Iterator[Found]:
        if part.stamp == _NO_FOLDER:
            return
        if part.name == _ROOT_PART:
            self._scan_root(needs, report)
            return
        is_empty = True
        for folder in sorted(walk(self._path, part.name, report), key=lambda folder: folder.name):
            for entry in folder.files:
                name = f"{folder.name}/{entry.name}"
                shown = printable(name)
                if not name.lower().endswith(IMAGE_EXTENSIONS):
                    report(SIDECAR if is_sidecar(name) else NO_IMAGE_EXTENSION, shown)
                    _note_if_unread(shown, needs)
                elif (size := usable_size(entry, shown, report)) is not None:
                    is_empty = False
                    metadata = {"key": shown}
                    if needs.image_size:
                        with open_store(self._path).open(name) as file:
                            metadata |= probe_image(file) or {}
                    yield Found(shown, _FIELDS, size if shown == name else [size, name], metadata)
        if is_empty:
            report(_EMPTY_CLASS, printable(part.name))

    def _scan_root(self, needs: Needs, report: Report) -> None:
        classes = []
        for entry in list_folder(self._path):
            name = printable(entry.name)
            if is_junk(name):
                report(JUNK, name)
            elif not is_folder(entry):
                report(SIDECAR if is_sidecar(name) else _IN_NO_CLASS, name)
                if is_metadata_table(name):
                    _note_if_unread(name, needs)
            elif self.classes and name not in self._fixed_labels:
                report_unlisted(report, name)
            else:
                classes.append(name)
        if not self.classes:
            note_doubtful_classes(classes, needs)

    def misread(self, stored: Contents, needs: Needs) -> Iterator[str]:
        self._scan_root(needs, ignore_report)
        _, passed_over = stored.left_out.get(NO_IMAGE_EXTENSION, (0, []))
        for name in passed_over:
            _note_if_unread(name, needs)
        return super().misread(stored, needs)

    def loses_samples(self, reason: str, culprits: Sequence[str]) -> bool:
        if reason in (NO_IMAGE_EXTENSION, _IN_NO_CLASS) and are_no_samples(culprits):
            return False
        return super().loses_samples(reason, culprits)

    def class_labels(self, stored: Contents) -> dict[str, int]:
        *classes, _root = stored.parts()
        return {printable(part.name): label for label, part in enumerate(classes)}

    def peek(self, part: Part, found: Sequence[Found], needs: Needs) -> list[Record | BadRecord]:
        if needs.wanted(("cls",)):
            raise ConfigError("a folder's label can shift as classes are added; use its name, `txt`, instead")
        return super().peek(part, found, needs)

    def files_of(self, entries: Iterable[Entry]) -> Iterator[tuple[Store, str]]:
        store = open_store(require_folder(self._path))
        return ((store, _span(entry).name) for entry in entries)

    def check_index_dir(self, path: str) -> None:
        if Path(path).resolve().is_relative_to(Path(self._path).resolve()):
            raise ConfigError(f"index_dir {path} lies in `root`, where it would count as a class; move it")

    def read(self, entries: Sequence[Entry], needs: Needs) -> list[Record | BadRecord]:
        wanted = needs.wanted(_FIELDS)
        spans = [_span(entry) for entry in entries]
        images = read_files(open_store(self._path), spans) if "image" in wanted else [b""] * len(entries)
        records: list[Record | BadRecord] = []
        for entry, image in zip(entries, images, strict=True):
            fields = {
                "image": image,
                "cls": b"%d" % entry.part_number,
                "txt": printable(entry.part.name).encode(),
            }
            records.append(Record(entry.name, {name: fields[name] for name in wanted}, {"key": entry.name}))
        return records


def _span(entry: Entry) -> Span:
    if isinstance(entry.locator, list):  # A name that is not UTF-8 has its true spelling here.
        size, name = entry.locator
        return Span(name, file_size=size)
    return Span(entry.name, file_size=entry.locator)


def _note_if_unread(name: str, needs: Needs) -> None:
    """Note a file that seems to hold labels or captions, if the pipeline gets folders' names instead."""
    wanted = needs.wanted(("cls", "txt"))
    if wanted and is_metadata_table(name):
        note_metadata_table(name)
    elif "txt" in wanted and is_caption(name):
        note_doubt(
            "caption files that go unused, since `image_folder` takes the folder's name for the caption",
            "use the `folder` source, or move them out of `root`",
            name,
        )
