"""A folder of class folders, in the order and with the labels of torchvision's ImageFolder."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import field_validator

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, Report
from batchserver.formats.image_headers import probe_image
from batchserver.sources.base import Entry, Found, Part, Source
from batchserver.sources.folders.sample_images import sample_folder
from batchserver.sources.folders.walking import (
    is_folder,
    list_folder,
    printable,
    read_files,
    refuse_url,
    require_folder,
    settled_times,
    usable_size,
)
from batchserver.storage import open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.local import absolute_path

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_FIELDS = ("image", "cls", "txt")
_LISTING_THREADS = 16
# The last part, which only counts the files that lie in no class folder.
_ROOT_PART = "."


class ImageFolder(Source):
    """A part is a class folder, so its number is the label. A locator is the file's size."""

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
        return self._path

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        root_times = settled_times(require_folder(self._path))
        classes = [entry.name for entry in list_folder(self._path) if is_folder(entry)]
        if not classes:
            raise ConfigError(
                f"{self._path} has no class folders; set `root` to a folder with one sub-folder of images "
                "per class, or use `caption_folder` for a flat one"
            )
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            parts = list(pool.map(self._class_part, classes, map(known.get, classes)))
        return [*parts, Part(_ROOT_PART, 0, json.dumps(root_times))]

    def _class_part(self, name: str, known: Part | None) -> Part:
        """The stamp names each folder of the class with its times, so an unchanged class is not listed."""
        if known and all(
            settled_times(os.path.join(self._path, folder)) == times
            for folder, times in json.loads(known.stamp).items()
        ):
            return known
        folders = {folder: times for folder, times, _ in self._walk(name, lambda reason, culprit: None)}
        return Part(name, 0, json.dumps(folders, sort_keys=True))

    def _walk(self, name: str, report: Report) -> Iterator[tuple[str, list[int], list[os.DirEntry[str]]]]:
        """Each folder of a class, in no particular order, with its times and its files."""
        waiting = [(name, frozenset([os.path.realpath(self._path)]))]
        while waiting:
            folder, above = waiting.pop()
            path = os.path.join(self._path, folder)
            real = os.path.realpath(path)
            if real in above:
                report("it is a link back to a folder above it", printable(folder))
                continue
            times, files = settled_times(path), []
            for entry in list_folder(path):
                if is_folder(entry):
                    waiting.append((f"{folder}/{entry.name}", above | {real}))
                else:
                    files.append(entry)
            yield folder, times, files

    def scan(self, part: Part, needs: Needs, report: Report) -> Iterator[Found]:
        if part.name == _ROOT_PART:
            for entry in list_folder(self._path):
                if not is_folder(entry):
                    report("it lies in no class folder", printable(entry.name))
            return
        is_empty = True
        for folder, _, files in sorted(self._walk(part.name, report), key=lambda found: found[0]):
            for entry in files:
                name = f"{folder}/{entry.name}"
                shown = printable(name)
                if not name.lower().endswith(EXTENSIONS):
                    report("it has no image extension", shown)
                elif (size := usable_size(entry, shown, report)) is not None:
                    is_empty = False
                    metadata = {"key": shown}
                    if needs.image_size:
                        with open_store(self._path).open(name) as file:
                            metadata |= probe_image(file) or {}
                    yield Found(shown, _FIELDS, size if shown == name else [size, name], metadata)
        if is_empty:
            report("it is a class folder with no images, yet takes a label", printable(part.name))

    def files_of(self, entries: Iterable[Entry]) -> Iterator[tuple[Store, str]]:
        store = open_store(require_folder(self._path))
        return ((store, _span(entry).name) for entry in entries)

    def check_index_dir(self, path: str) -> None:
        if Path(path).resolve().is_relative_to(Path(self._path).resolve()):
            raise ConfigError(f"index_dir {path} lies in `root`, where it would count as a class; move it")

    def read(self, entries: Sequence[Entry], needs: Needs) -> list[Record | BadRecord]:
        wanted = needs.wanted(_FIELDS)
        spans = [_span(entry) for entry in entries]
        images = read_files(self._path, spans) if "image" in wanted else [b""] * len(entries)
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
    """A file whose name is not UTF-8 has its true name in its locator."""
    size, name = entry.locator if isinstance(entry.locator, list) else (entry.locator, entry.name)
    return Span(name, file_size=size)
