"""A folder of class folders, in the order and with the labels of torchvision's ImageFolder."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from pydantic import Field, field_validator

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, ScanReporter, ignore_report
from batchserver.core.runtime.threads import map_in_threads
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES
from batchserver.formats.images.headers import probe_image
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.base import NO_IMAGE_EXTENSION, Contents, Found, IndexEntry, Part
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    SIDECAR,
    is_caption,
    is_metadata_table,
    is_picture,
)
from batchserver.sources.files.walking import (
    HIDDEN,
    LOOP,
    ListedFolder,
    is_folder,
    is_hidden,
    list_folder,
    printable,
    read_files,
    refuse_url,
    regular_size,
    require_folder,
    settled_times,
    usable_size,
    walk,
)
from batchserver.sources.folders.base import FolderSource, as_caption
from batchserver.sources.folders.metadata import refuse_other_labels
from batchserver.sources.folders.pairs import may_be_pairs, refuse_shared_stems, refuse_unpaired
from batchserver.sources.folders.sample_images import sample_folder
from batchserver.sources.folders.stems import split_extension
from batchserver.sources.folders.trees.disk import MAX_FILES_CHECKED_AT_STARTUP
from batchserver.sources.labelled import NOT_IN_CLASSES
from batchserver.storage import open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.local import absolute_path

_FIELDS = ("image", "cls", "txt")
_LISTING_THREADS = 16
# The last part, which reports what lies in no class folder, and checks the folder as a whole.
_ROOT_PART = "."
# The stamp of a class that `classes` names but that has no folder. It only holds its label.
_NO_FOLDER = ""

_EMPTY_CLASS = "it is a class folder with no images, yet takes a label"
_IN_NO_CLASS = "it lies in no class folder"
_OTHER_EXTENSION = "its extension is not in `extensions`"
_NO_CAPTION = "it has no caption file, and the source does not say `captions_from: names`"


class _Files(NamedTuple):
    """A record's image and its caption file, if it has one."""

    image: Span
    caption: Span | None = None
    is_captioned_by_name: bool = False

    @classmethod
    def of(cls, entry: IndexEntry) -> "_Files":
        locator = entry.locator
        if isinstance(locator, int):
            return cls(Span(entry.name, file_size=locator), None, True)
        if isinstance(locator, list):
            return cls(Span(locator[1], file_size=locator[0]), None, True)
        spans = {field: Span(name, file_size=size) for field, (name, size) in locator.items()}
        return cls(spans["image"], spans.get("txt"))


class ImageFolder(FolderSource):
    """A part is a class, and its number is the label.

    A locator is the image's size, or `[size, name]` if the name is not UTF-8. The caption of such a record is
    the name of its class. If the pipeline reads caption files, a locator maps `image` and any `txt` to
    `[name, size]` instead.
    """

    stored_name: ClassVar[str] = "ImageFolder"
    scan_rules: ClassVar[int] = 3
    harmless_reasons: ClassVar[frozenset[str]] = frozenset(
        {SIDECAR, HIDDEN, NOT_IN_CLASSES, LOOP, _EMPTY_CLASS, _OTHER_EXTENSION}
    )

    root: str | None
    """Empty or null serves generated sample images."""
    extensions: tuple[str, ...] = Field(default=ANY_IMAGE_EXTENSIONS, min_length=1)
    """Those of the files that are images, as in torchvision. By default, of every format that is decoded."""

    @field_validator("root")
    @classmethod
    def _check_root(cls, root: str | None) -> str | None:
        return refuse_url(root) if root else None

    @field_validator("extensions")
    @classmethod
    def _with_dots(cls, extensions: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f".{extension.lower().lstrip('.')}" for extension in extensions)

    @field_validator("paired")
    @classmethod
    def _pairs_nothing(cls, paired: dict[str, str]) -> dict[str, str]:
        if paired:
            raise ValueError("an image_folder has no paired files; write `type: folder`")
        return paired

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

    @cached_property
    def _scan_settings(self) -> list[Any]:
        """They are in each stamp and not in the location, under which existing indexes are stored."""
        extensions = None if self.extensions == ANY_IMAGE_EXTENSIONS else list(self.extensions)
        return [self.captions_from, extensions, self._has_no_pairs]

    def _folders(self, report: ScanReporter) -> list[str]:
        """The folders at the top that can be classes. A hidden one is a class only if `classes` says so."""
        folders = []
        for entry in filter(is_folder, list_folder(self._path)):
            name = printable(entry.name)
            if is_junk(name):
                report(JUNK, name)
            elif is_hidden(name) and name not in self._fixed_labels:
                report(HIDDEN, name)
            else:
                folders.append(entry.name)
        return folders

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        root_times = settled_times(require_folder(self._path))
        folders = self._folders(ignore_report)
        if not folders:
            raise ConfigError(
                f"{self._path} has no class folders; set `root` to a folder with one sub-folder of images "
                "per class. For a flat one, use `folder`, or `table` with a list of labels"
            )
        self._refuse_splits(self._path, folders)
        if self.classes:
            folders = self._listed_folders(folders)
        class_part = partial(self._class_part, MAX_FILES_CHECKED_AT_STARTUP // max(1, len(folders)))
        parts = list(
            map_in_threads(lambda name: class_part(name, known.get(name)), folders, _LISTING_THREADS)
        )
        if self.classes:
            by_name = {printable(part.name): part for part in parts}
            parts = [by_name.get(name, Part(name, 0, _NO_FOLDER)) for name in self._fixed_labels]
        return [*parts, Part(_ROOT_PART, 0, json.dumps([self._scan_settings, root_times]))]

    def _listed_folders(self, folders: list[str]) -> list[str]:
        listed = [name for name in folders if printable(name) in self._fixed_labels]
        if len(listed) < len(self._fixed_labels):
            others = sorted(set(folders) - set(listed))
            left_out = [printable(name) for name in others if any(self._images_under(name))]
            self.refuse_mistyped_classes(set(map(printable, listed)), left_out)
        return listed

    def _class_part(self, max_captions: int, name: str, known: Part | None) -> Part:
        """The stamp names each folder of the class with its times, so an unchanged class is not listed.

        Captions are often edited in place, so it names them too, unless there are more than `max_captions`.
        """
        if known and known.stamp != _NO_FOLDER:
            settings, stamped = json.loads(known.stamp)
            if settings == self._scan_settings and stamped == {path: self._times(path) for path in stamped}:
                return known
        stamped, captions = {}, []
        for folder in walk(self._path, name, ignore_report):
            stamped[folder.name] = folder.times
            captions += [f"{folder.name}/{entry.name}" for entry in folder.files if is_caption(entry.name)]
        if len(captions) <= max_captions:
            stamped |= {path: self._times(path) for path in captions}
        return Part(name, 0, json.dumps([self._scan_settings, stamped], sort_keys=True))

    def _times(self, name: str) -> list[int]:
        return settled_times(os.path.join(self._path, name))

    def _is_image(self, name: str) -> bool:
        return name.lower().endswith(self.extensions)

    def _images_in(self, folders: Iterable[ListedFolder]) -> Iterator[str]:
        for folder in folders:
            yield from (f"{folder.name}/{entry.name}" for entry in folder.files if self._is_image(entry.name))

    def _images_under(self, folder: str) -> Iterator[str]:
        return self._images_in(walk(self._path, folder, ignore_report))

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        if part.stamp == _NO_FOLDER:
            return
        if part.name == _ROOT_PART:
            self._scan_root(needs, report)
            return
        folders = sorted(walk(self._path, part.name, report), key=lambda folder: folder.name)
        images = list(self._images_in(folders))
        if not images:
            report(_EMPTY_CLASS, printable(part.name))
        elif not self._has_no_pairs:
            refuse_unpaired(self._path, images, are_classes="cls" in needs.asked())
            refuse_shared_stems(self._path, images)
        for folder in folders:
            yield from self._scan_folder(folder, needs, report)

    def _scan_folder(self, folder: ListedFolder, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        store = open_store(self._path)
        images = [entry for entry in folder.files if self._is_image(entry.name)]
        others = [entry for entry in folder.files if not self._is_image(entry.name)]
        stems = {split_extension(entry.name)[0] for entry in images} if others else set()
        for entry in others:
            name = f"{folder.name}/{entry.name}"
            is_sidecar = split_extension(entry.name)[0] in stems
            report(
                SIDECAR if is_sidecar else self._why_passed_over(name, NO_IMAGE_EXTENSION), printable(name)
            )
        # The generated sample images have no caption files.
        reads_captions = "txt" in needs.asked() and self.captions_from == "files" and self.root
        captions = {split_extension(entry.name): entry for entry in others} if reads_captions else {}
        for entry in images:
            name = f"{folder.name}/{entry.name}"
            shown = printable(name)
            if (size := usable_size(entry, shown, report)) is None:
                continue
            locator: Any = size if shown == name else [size, name]
            fields: Sequence[str] = _FIELDS
            if reads_captions:
                locator = {"image": [name, size]}
                if caption := _caption_of(folder.name, entry.name, captions):
                    locator["txt"] = caption
                fields = ["cls", *locator]
                if needs.missing(fields) and not needs.missing(_FIELDS):
                    report(_NO_CAPTION, shown)
                    continue
                if caption and caption[1] > MAX_CAPTION_BYTES:
                    report(CAPTION_TOO_LARGE, shown)
                    continue
            metadata = {"key": shown}
            if needs.image_size:
                with store.open(name) as file:
                    metadata |= probe_image(file) or {}
            yield Found(shown, fields, locator, metadata)

    def _why_passed_over(self, name: str, reason_if_lost: str) -> str:
        path = os.path.join(self._path, name)
        if not os.path.isfile(path) or not is_picture(name, partial(open_store(self._path).open, name)):
            return SIDECAR
        is_chosen = "extensions" not in self.model_fields_set or self._is_image(name)
        return reason_if_lost if is_chosen else _OTHER_EXTENSION

    def _scan_root(self, needs: Needs, report: ScanReporter) -> None:
        classes = []
        for folder in self._folders(report):
            if self.classes and printable(folder) not in self._fixed_labels:
                report(NOT_IN_CLASSES, printable(folder))
            else:
                classes.append(folder)
        reads_labels = "cls" in needs.asked()
        if not self._has_no_pairs and may_be_pairs(classes, has_own_pictures=False):
            images = [name for folder in classes for name in self._images_under(folder)]
            refuse_unpaired(self._path, images, are_classes=reads_labels)
        labels = {printable(name): label for label, name in enumerate(classes)}
        for name in (entry.name for entry in list_folder(self._path) if not is_folder(entry)):
            report(JUNK if is_junk(name) else self._why_passed_over(name, _IN_NO_CLASS), printable(name))
            if reads_labels and not self.classes and is_metadata_table(name) and not is_junk(name):
                refuse_other_labels(self._path, name, partial(open_store(self._path).open, name), labels)

    def label_of(self, entry: IndexEntry) -> Any:
        return entry.part_number

    def class_labels(self, stored: Contents) -> dict[str, int]:
        *classes, _root = stored.parts()
        return {printable(part.name): label for label, part in enumerate(classes)}

    def peek(self, part: Part, found: Sequence[Found], needs: Needs) -> list[Record | BadRecord]:
        if needs.wanted(("cls",)):
            raise ConfigError("a folder's label can shift as classes are added; use its name, `txt`, instead")
        return super().peek(part, found, needs)

    def files_of(self, entries: Iterable[IndexEntry]) -> Iterator[tuple[Store, str]]:
        store = open_store(require_folder(self._path))
        return ((store, _Files.of(entry).image.name) for entry in entries)

    def sized_files(self, entry: IndexEntry) -> Iterator[tuple[Store, str, int]]:
        store = open_store(self._path)
        image, caption, _ = _Files.of(entry)
        return ((store, span.name, span.file_size or 0) for span in (image, caption) if span)

    def record_files(self, entry: IndexEntry) -> Iterator[tuple[Store, str]]:
        return ((store, name) for store, name, _ in self.sized_files(entry))

    def check_index_dir(self, path: str) -> None:
        self._refuse_index_under(self._path, path)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        store = open_store(self._path)
        wanted = needs.wanted(_FIELDS)
        files = [_Files.of(entry) for entry in entries]
        images = (
            read_files(store, [each.image for each in files]) if "image" in wanted else [b""] * len(files)
        )
        records: list[Record | BadRecord] = []
        for entry, image, (_, caption, is_captioned_by_name) in zip(entries, images, files, strict=True):
            fields = {"image": image, "cls": b"%d" % entry.part_number}
            if is_captioned_by_name:
                fields["txt"] = printable(entry.part.name).encode()
            elif caption and "txt" in wanted:
                fields["txt"] = as_caption(read_files(store, [caption])[0])
            names = wanted if "txt" in fields else needs.wanted(fields)
            records.append(Record(entry.name, {name: fields[name] for name in names}, {"key": entry.name}))
        return records


def _caption_of(
    folder: str, image: str, files: Mapping[tuple[str, str], os.DirEntry[str]]
) -> list[Any] | None:
    """The name and size of an image's caption file. `files` are its neighbours, by stem and extension."""
    stem, _ = split_extension(image)
    for key in ((stem, "txt"), (image, "txt"), (stem, "caption"), (image, "caption")):
        if key in files and (size := regular_size(files[key], image, ignore_report)) is not None:
            return [f"{folder}/{files[key].name}", size]
    return None
