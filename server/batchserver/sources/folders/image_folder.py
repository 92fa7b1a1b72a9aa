"""The `image_folder` source: class folders, in the order and with the labels of torchvision's ImageFolder.

Each image is a record, named by its path under the root. Each class is a part, and the part's number is its
label. A final part, `_ROOT_PART`, has no records: it reports the files that lie in no class, and runs the
checks that need all classes.

A locator has one of three forms:

- `size`, the image's size in bytes. The record's caption is the name of its class.
- `[size, name]`, the same for an image whose name is not UTF-8, and so differs from the record's name.
- `{"image": [name, size], "txt": [name, size]}`, if the pipeline reads caption files. `txt` may be absent.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

from pydantic import Field, field_validator

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, ScanReporter, ignore_report
from batchserver.core.runtime.threads import in_turns, map_in_threads
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES
from batchserver.formats.images.headers import probe_image
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.base import (
    NO_IMAGE_EXTENSION,
    UNNUMBERED,
    Contents,
    EntryFile,
    Found,
    IndexEntry,
    Part,
    SourceTraits,
)
from batchserver.sources.files import walking
from batchserver.sources.files.reader import FieldRequest, FileReader, FileRef, read_fields
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    SIDECAR,
    is_caption,
    is_metadata_table,
    is_picture,
)
from batchserver.sources.files.walking import HIDDEN, LISTING_THREADS, LOOP, ListedFolder, printable
from batchserver.sources.folders.base import (
    FolderSource,
    check_local_root,
    check_no_pairs,
    refuse_index_under,
)
from batchserver.sources.folders.captions import USUAL_NAMES, CaptionFinder, clean_caption
from batchserver.sources.folders.label_files import refuse_other_labels
from batchserver.sources.folders.pairs import may_be_pairs, refuse_shared_stems, refuse_unpaired
from batchserver.sources.folders.sample_images import sample_folder
from batchserver.sources.folders.stems import split_extension
from batchserver.sources.folders.trees.disk import MAX_FILES_CHECKED_AT_STARTUP
from batchserver.sources.labelled import NOT_IN_CLASSES, labels_in_order
from batchserver.storage import open_store
from batchserver.storage.local import absolute_path

_FIELDS = ("image", "cls", "txt")
_ROOT_PART = "."
# The stamp of a class that `classes` names but that has no folder. Its part exists only to take up a label.
_NO_FOLDER = ""

_EMPTY_CLASS = "it is a class folder with no images, yet takes a label"
_IN_NO_CLASS = "it lies in no class folder"
_OTHER_EXTENSION = "its extension is not in `extensions`"
_NO_CAPTION = "it has no caption file, and the source does not say `captions_from: names`"


class ImageFolder(FolderSource):
    stored_name: ClassVar[str] = "ImageFolder"
    traits = SourceTraits(
        scan_rules=4, harmless_reasons={SIDECAR, HIDDEN, NOT_IN_CLASSES, LOOP, _EMPTY_CLASS, _OTHER_EXTENSION}
    )

    root: str | None
    """A folder with one sub-folder for each class. If it is empty or null, the source serves 256 generated
    images.

    The server and each client then warn, and a server beyond loopback requires `server.generated_images`.
    """
    extensions: tuple[str, ...] = Field(default=ANY_IMAGE_EXTENSIONS, min_length=1)
    """The extensions that count as images, in any letter case."""

    _check_root = field_validator("root")(check_local_root)
    _check_paired = field_validator("paired")(check_no_pairs)

    @field_validator("extensions")
    @classmethod
    def _with_dots(cls, extensions: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f".{extension.lower().lstrip('.')}" for extension in extensions)

    @cached_property
    def _path(self) -> str:
        return absolute_path(self.root) if self.root else str(sample_folder())

    @cached_property
    def _reader(self) -> FileReader:
        return FileReader(open_store(self._path))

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
        """Keys that change a scan. They go into the stamps, since a new `location` would lose old indexes."""
        extensions = None if self.extensions == ANY_IMAGE_EXTENSIONS else list(self.extensions)
        return [self.captions_from, extensions, self.denies_pairs]

    def _top_folders(self, report: ScanReporter) -> list[str]:
        """Return the folders that can be classes. A hidden folder can be one only if `classes` names it."""
        folders = []
        for entry in filter(walking.is_folder, walking.list_folder(self._path)):
            name = printable(entry.name)
            if is_junk(name):
                report(JUNK, name)
            elif walking.is_hidden(name) and name not in self._fixed_labels:
                report(HIDDEN, name)
            else:
                folders.append(entry.name)
        return folders

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        root_times = walking.settled_times(walking.require_folder(self._path))
        folders = self._top_folders(ignore_report)
        if not folders:
            raise ConfigError(
                f"{self._path} has no class folders; set `root` to a folder with one sub-folder of images "
                "per class. For a flat one, use `folder`, or `table` with a list of labels"
            )
        self.refuse_splits(self._path, folders)
        if self.classes:
            folders = self._listed_folders(folders)
        class_part = in_turns(partial(self._class_part, MAX_FILES_CHECKED_AT_STARTUP // max(1, len(folders))))
        parts = list(map_in_threads(lambda name: class_part(name, known.get(name)), folders, LISTING_THREADS))
        if self.classes:
            by_name = {printable(part.name): part for part in parts}
            parts = [by_name.get(name, Part(name, 0, _NO_FOLDER)) for name in self._fixed_labels]
        return [*parts, Part(_ROOT_PART, 0, json.dumps([self._scan_settings, root_times]))]

    def _listed_folders(self, folders: list[str]) -> list[str]:
        """Return the folders that `classes` names, after checking that key for typos."""
        listed = [name for name in folders if printable(name) in self._fixed_labels]
        if len(listed) < len(self._fixed_labels):
            others = sorted(set(folders) - set(listed))
            left_out = [printable(name) for name in others if any(self._images_under(name))]
            self.refuse_mistyped_classes(set(map(printable, listed)), left_out)
        return listed

    def _class_part(self, max_captions: int, name: str, known: Part | None) -> Part:
        """Return the part of one class, without listing the class if its `known` stamp still holds.

        The stamp has the times of every folder in the class. Captions are often edited in place, which does
        not change those, so the stamp also has the captions' times, if there are at most `max_captions`.
        """
        if known and known.stamp != _NO_FOLDER:
            settings, stamped = json.loads(known.stamp)
            if settings == self._scan_settings and walking.times_unchanged(self._path, stamped):
                return known
        stamped, captions = {}, []
        for folder in walking.walk(self._path, name, ignore_report):
            stamped[folder.name] = folder.times
            captions += [f"{folder.name}/{entry.name}" for entry in folder.files if is_caption(entry.name)]
        if len(captions) <= max_captions:
            stamped |= {path: walking.settled_times(os.path.join(self._path, path)) for path in captions}
        return Part(name, 0, json.dumps([self._scan_settings, stamped], sort_keys=True))

    def _is_image(self, name: str) -> bool:
        return name.lower().endswith(self.extensions)

    def _images_in(self, folders: Iterable[ListedFolder]) -> Iterator[str]:
        for folder in folders:
            yield from (f"{folder.name}/{entry.name}" for entry in folder.files if self._is_image(entry.name))

    def _images_under(self, folder: str) -> Iterator[str]:
        return self._images_in(walking.walk(self._path, folder, ignore_report))

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        if part.stamp == _NO_FOLDER:
            return
        if part.name == _ROOT_PART:
            self._scan_root(needs, report)
            return
        folders = sorted(walking.walk(self._path, part.name, report), key=lambda folder: folder.name)
        images = list(self._images_in(folders))
        if not images:
            report(_EMPTY_CLASS, printable(part.name))
        elif not self.denies_pairs:
            refuse_unpaired(self._path, images, are_classes="cls" in needs.asked())
            refuse_shared_stems(self._path, images)
        for folder in folders:
            yield from self._scan_folder(folder, needs, report)

    def _scan_folder(self, folder: ListedFolder, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        images = [entry for entry in folder.files if self._is_image(entry.name)]
        others = {entry.name: entry for entry in folder.files if not self._is_image(entry.name)}
        stems = {split_extension(entry.name)[0] for entry in images} if others else set()
        for other in others:
            name = f"{folder.name}/{other}"
            is_sidecar = split_extension(other)[0] in stems
            report(SIDECAR if is_sidecar else self._skip_reason(name, NO_IMAGE_EXTENSION), printable(name))
        # The generated sample images have no caption files.
        reads_captions = "txt" in needs.asked() and self.captions_from == "files" and self.root
        captions = CaptionFinder(others, USUAL_NAMES) if reads_captions else None
        for entry in images:
            name = f"{folder.name}/{entry.name}"
            shown = printable(name)
            if (size := walking.usable_size(entry, shown, report)) is None:
                continue
            locator: Any = size if shown == name else [size, name]
            fields: Sequence[str] = _FIELDS
            if captions:
                locator = {"image": [name, size]}
                for caption in captions.find(entry.name, split_extension(entry.name)[0]):
                    if (
                        caption_size := walking.regular_size(others[caption], shown, ignore_report)
                    ) is not None:
                        locator["txt"] = [f"{folder.name}/{caption}", caption_size]
                        break
                fields = ["cls", *locator]
                if needs.missing(fields) and not needs.missing(_FIELDS):
                    report(_NO_CAPTION, shown)
                    continue
                if "txt" in locator and locator["txt"][1] > MAX_CAPTION_BYTES:
                    report(CAPTION_TOO_LARGE, shown)
                    continue
            metadata = {"key": shown}
            if needs.image_size:
                with self._reader.store.open(name) as file:
                    metadata |= probe_image(file) or {}
            yield Found(shown, fields, locator, metadata)

    def _skip_reason(self, name: str, reason_if_lost: str) -> str:
        """Return the reason to report for a skipped file. Only a picture that is wanted counts as lost."""
        path = os.path.join(self._path, name)
        if not os.path.isfile(path) or not is_picture(name, partial(self._reader.store.open, name)):
            return SIDECAR
        is_chosen = "extensions" not in self.model_fields_set or self._is_image(name)
        return reason_if_lost if is_chosen else _OTHER_EXTENSION

    def _scan_root(self, needs: Needs, report: ScanReporter) -> None:
        classes = []
        for folder in self._top_folders(report):
            if self.classes and printable(folder) not in self._fixed_labels:
                report(NOT_IN_CLASSES, printable(folder))
            else:
                classes.append(folder)
        reads_labels = "cls" in needs.asked()
        if not self.denies_pairs and may_be_pairs(classes, has_own_pictures=False):
            images = [name for folder in classes for name in self._images_under(folder)]
            refuse_unpaired(self._path, images, are_classes=reads_labels)
        labels = labels_in_order(map(printable, classes))
        for name in (entry.name for entry in walking.list_folder(self._path) if not walking.is_folder(entry)):
            report(JUNK if is_junk(name) else self._skip_reason(name, _IN_NO_CLASS), printable(name))
            if reads_labels and not self.classes and is_metadata_table(name) and not is_junk(name):
                refuse_other_labels(self._path, name, partial(self._reader.store.open, name), labels)

    def label_of(self, entry: IndexEntry) -> Any:
        return entry.part_number

    def class_labels(self, stored: Contents) -> dict[str, int]:
        *classes, _root = stored.parts()
        return labels_in_order(printable(part.name) for part in classes)

    def entry_files(self, entry: IndexEntry) -> list[EntryFile]:
        return [(self._reader.store, name, size) for _, (name, size) in sorted(_files_of(entry).items())]

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        """Refuse another source's locators, which `read` would turn into records with empty fields."""
        return (not isinstance(entry.locator, dict) or "image" in entry.locator for entry in entries)

    def check_index_dir(self, path: str) -> None:
        refuse_index_under(self._path, path)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        if entries and entries[0].part_number == UNNUMBERED and needs.wanted(("cls",)):
            raise ConfigError("a folder's label can shift as classes are added; use its name, `txt`, instead")
        wanted_with_caption = needs.wanted(_FIELDS)
        records: list[Record | BadRecord] = []
        requests: list[FieldRequest] = []
        for position, entry in enumerate(entries):
            files = _files_of(entry)
            # The empty values are placeholders for the content of files.
            values = {"image": b"", "cls": b"%d" % entry.part_number, "txt": b""}
            wanted = wanted_with_caption
            if not isinstance(entry.locator, dict):
                values["txt"] = printable(entry.part.name).encode()
            elif "txt" not in files:
                wanted = needs.wanted(("image", "cls"))
            fields = {}
            for field in wanted:
                fields[field] = values[field]
                if field in files:
                    requests.append((position, field, self._reader, files[field]))
            records.append(Record(entry.name, fields, {"key": entry.name}))
        read_fields(records, requests)
        for position, field, _, _ in requests:
            if field == "txt" and isinstance(record := records[position], Record):
                record.fields["txt"] = clean_caption(record.fields["txt"])
        return records


def _files_of(entry: IndexEntry) -> Mapping[str, FileRef]:
    """Convert any form of locator to the third, which has the name and size of each field's file."""
    locator = entry.locator
    if isinstance(locator, int):
        return {"image": (entry.name, locator)}
    return {"image": (locator[1], locator[0])} if isinstance(locator, list) else locator
