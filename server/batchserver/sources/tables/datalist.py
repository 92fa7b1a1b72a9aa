"""The `datalist` source: images, videos or latents under a root, named by a list of `path label` lines.

The list is the only part. A record's name is its path as listed, and its locator is `[id, label, class
name]`, where the id is the number of its row. The locator has no file size, so a scan does not have to touch
the files, and size limits are enforced when a file is read.
"""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import (
    MAX_RANGED_BYTES,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Needs,
    Record,
    ScanReporter,
    ignore_report,
)
from batchserver.core.runtime.threads import map_in_threads
from batchserver.core.text import text_lines
from batchserver.formats.images.headers import probe_image
from batchserver.formats.junk import JUNK, is_junk
from batchserver.formats.tables.lists import (
    HEADER_OR_COMMENT,
    OR_USE_TABLE,
    class_names,
    is_latent,
    listed_files,
    may_be_two_columns,
)
from batchserver.sources.base import MISSING_FILE, Contents, EntryFile, Found, IndexEntry, Part, SourceTraits
from batchserver.sources.families import ListedSource
from batchserver.sources.files.reader import FieldRequest, FileReader, FileRef, read_fields
from batchserver.sources.files.sidecars import VIDEO_EXTENSIONS
from batchserver.sources.files.walking import require_folder
from batchserver.sources.labelled import NOT_IN_CLASSES, LabelledSource
from batchserver.sources.tables.sizes import sizes_now
from batchserver.storage import StorageOptions, is_remote, open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import missing_file
from batchserver.storage.named_files import full_name, read_named_file


class _UnsizedReader(FileReader):
    """Reads files whose `FileRef` has None for the size, and turns an oversized file into a bad record."""

    def read(self, files: Sequence[FileRef]) -> Sequence[bytes | BadRecord]:
        names = [name for name, _ in files]
        # In object storage, asking for the size first would double the requests, so it is checked afterwards.
        if self.store.local_path("") is not None:
            names = [
                name for name in names if not (info := self.store.stat(name)) or info.size <= MAX_RECORD_BYTES
            ]
        contents = zip(names, self.store.read([Span(name) for name in names]), strict=True)
        usable = {name: data for name, data in contents if len(data) <= MAX_RECORD_BYTES}
        return [usable[name] if name in usable else BadRecord(TOO_LARGE) for name, _ in files]

    def read_ranged(self, files: Sequence[FileRef]) -> Sequence[RangedBytes | bytes | BadRecord]:
        return list(map_in_threads(self._read_one_ranged, (name for name, _ in files)))

    def _read_one_ranged(self, name: str) -> RangedBytes | bytes | BadRecord:
        info = self.store.stat(name)
        if info is None:
            raise missing_file(self.store.url(name))
        if info.size > MAX_RANGED_BYTES:
            return BadRecord(f"it is over {MAX_RANGED_BYTES >> 30} GiB")
        return super().read_ranged([(name, info.size)])[0]


class DataList(ListedSource, LabelledSource):
    stored_name: ClassVar[str] = "DataList"
    traits = SourceTraits(scan_rules=4, harmless_reasons={HEADER_OR_COMMENT, NOT_IN_CLASSES})

    root: str = Field(min_length=1)
    """The folder or URL that the paths start from."""
    list_file: str = Field(min_length=1)
    """A file of `path label` lines. The label of a `.pt` or `.pth` latent is optional.

    A space, tab, comma, semicolon or bar may come before the label. Paths may contain those too, and may be
    quoted. Blank lines, `#` comments and up to ten header lines take no `id`, but a row that is left out
    does. A list may not mix images and latents.
    """
    names_file: str | None = None
    """A file of class names, with lines such as `0: 'tench',`."""
    storage_options: StorageOptions = Field(default_factory=dict)
    """Credentials and other settings for object storage."""

    @cached_property
    def _store(self) -> Store:
        return open_store(self.root, self.storage_options)

    def location(self) -> Any:
        paths = (self.root, self.list_file, self.names_file)
        return self._with_classes([full_name(path) if path else None for path in paths])

    def _read(self, key: str) -> bytes:
        """Return the content of the file that this config key names, or nothing if the key is not set."""
        location = getattr(self, key)
        return read_named_file(location, key, self.storage_options) if location else b""

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        if not is_remote(self.root):
            require_folder(self.root)
        digests = [hashlib.sha256(self._read(key)).hexdigest() for key in ("list_file", "names_file")]
        # The part has neither the list's name nor its size, so that only its rows affect the fingerprint.
        return [Part("list_file", 0, " ".join(digests))]

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        listed = self._listed(needs, report)
        if "video" in needs.asked():
            listed = self._without_missing_videos(listed, report)
        return map_in_threads(self._with_size, listed) if needs.image_size else listed

    def _without_missing_videos(self, listed: Iterable[Found], report: ScanReporter) -> Iterator[Found]:
        """Skip missing videos, which lists from the web nearly always have, before the index opens them."""

        def looked_for(found: Found) -> tuple[Found, bool]:
            return found, "video" in found.fields and self._store.stat(_file_name(found.name)) is None

        for found, is_missing in map_in_threads(looked_for, listed):
            if is_missing:
                report(MISSING_FILE, found.name)
            else:
                yield found

    def _rows(self, report: ScanReporter) -> Iterator[tuple[str, int | None]]:
        return listed_files(text_lines(self._read("list_file"), self.list_file), self.list_file, report)

    def _listed(self, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        """Yield a record for each row. A row that is left out still uses up an id, so ids are row numbers."""
        names = self._class_names()
        for number, (path, label) in enumerate(self._rows(report)):
            if number == 0:
                self._check_first_row(path)
            if is_junk(_with_slashes(path)):
                report(JUNK, path)
                continue
            name = self._name_of(label, path, names)
            if self.classes:
                if name not in self._fixed_labels:
                    report(NOT_IN_CLASSES, path)
                    continue
                label = self._fixed_labels[name]
            locator = [number, label, name]
            yield Found(path, _field_names(path, label, name, needs), locator, _metadata(path, locator))

    def _class_names(self) -> dict[int, str]:
        if not self.names_file:
            return {}
        names = class_names(text_lines(self._read("names_file"), self.names_file), self.names_file)
        for name, count in Counter(names.values()).items():
            if count > 1 and name in self._fixed_labels:
                raise ConfigError(
                    f"{self.names_file} gives {count} labels the name {name!r:.60}, "
                    "so `classes` would merge them; give each a name of its own"
                )
        return names

    def _check_first_row(self, path: str) -> None:
        if may_be_two_columns(path) and not self._store.stat(_file_name(path)):
            raise ConfigError(
                f"{self.list_file}: there is no file {path!r:.80} under `root`; "
                f"if that is two columns, keep only `path label`, in that order, {OR_USE_TABLE}"
            )
        if self.classes and is_latent(path):
            raise ConfigError(
                "a latent may hold its own label, which `classes` cannot change; remove that key"
            )

    def _name_of(self, label: int | None, path: str, names: Mapping[int, str]) -> str | None:
        if label is None:
            return None
        if not self.names_file:
            return str(label)
        if label not in names and not is_latent(path):
            raise ConfigError(f"{self.names_file} has no name for label {label}, of {path}; add one")
        return names.get(label)

    def _with_size(self, found: Found) -> Found:
        if "video" in found.fields:
            return found
        with self._store.open(_file_name(found.name)) as file:
            found.metadata.update(probe_image(file) or {})
        return found

    def entry_files(self, entry: IndexEntry) -> list[EntryFile]:
        return [(self._store, _file_name(entry.name), None)]

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        paths = (path for path, _ in self._rows(ignore_report))
        unseen = {entry.name for entry in entries}
        for entry in entries:
            # Read the list only as far as this entry, since a list may have millions of rows.
            while entry.name in unseen and (path := next(paths, None)) is not None:
                unseen.discard(path)
            yield entry.name not in unseen

    def file_sizes(self, part: Part, names: Collection[str]) -> dict[str, int | None]:
        sizes = sizes_now(self._store, set(map(_file_name, names)))
        return {name: sizes[_file_name(name)] for name in names}

    def label_of(self, entry: IndexEntry) -> Any:
        return entry.locator[1]

    def class_labels(self, stored: Contents) -> dict[str, int]:
        classes = {tuple(entry.locator[1:]) for entry in stored.some_entries()}
        labels: dict[str, int] = {}
        for label, name in sorted(pair for pair in classes if None not in pair):
            labels.setdefault(name, label)  # ImageNet has two classes named "crane".
        return labels

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        reader = _UnsizedReader(self._store)
        records: list[Record | BadRecord] = []
        requests: list[FieldRequest] = []
        for position, entry in enumerate(entries):
            _, label, name = entry.locator
            present = _field_names(entry.name, label, name, needs)
            file_field = present[0]
            wanted = needs.wanted(present)
            texts = {"cls": label, "txt": name}
            fields = {field: str(texts[field]).encode() for field in wanted if field != file_field}
            if file_field in wanted:
                requests.append((position, file_field, reader, (_file_name(entry.name), None)))
            records.append(Record(entry.name, fields, _metadata(entry.name, entry.locator)))
        read_fields(records, requests, needs.ranged)
        return records


def _with_slashes(path: str) -> str:
    """Lists written on Windows have backslashes."""
    return path.replace("\\", "/")


def _file_name(path: str) -> str:
    return posixpath.normpath(_with_slashes(path))


def _field_names(path: str, label: int | None, name: str | None, needs: Needs) -> tuple[str, ...]:
    """Return the record's fields, starting with the one that its file fills."""
    file_field = "latent" if is_latent(path) else "image"
    # A video is offered as `image` unless the pipeline asks for `video`, as stored indexes expect.
    if path.lower().endswith(VIDEO_EXTENSIONS) and "video" in needs.asked():
        file_field = "video"
    if label is None:
        return (file_field,)
    if name is None:
        return file_field, "cls"
    return file_field, "cls", "txt"


def _metadata(path: str, locator: list[Any]) -> dict[str, Any]:
    number, _, name = locator
    return {"key": path, "id": number} if name is None else {"key": path, "id": number, "name": name}
