"""Images, videos or latents under a root, named with their labels by a list file."""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import MAX_RECORD_BYTES, TOO_LARGE, Needs, Record, ScanReporter, ignore_report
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
from batchserver.sources.base import MISSING_FILE, Contents, Found, IndexEntry, Part
from batchserver.sources.files.ranges import read_ranged
from batchserver.sources.files.sidecars import VIDEO_EXTENSIONS
from batchserver.sources.files.walking import require_folder
from batchserver.sources.labelled import NOT_IN_CLASSES, LabelledSource
from batchserver.sources.tables.sizes import sizes_now
from batchserver.storage import StorageOptions, is_remote, open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import missing_file
from batchserver.storage.named_files import full_name, read_named_file


class DataList(LabelledSource):
    """The list is the one part. A record's name is its path as listed; its locator, `[id, label, name]`."""

    stored_name: ClassVar[str] = "DataList"
    scan_rules: ClassVar[int] = 3
    harmless_reasons: ClassVar[frozenset[str]] = frozenset({HEADER_OR_COMMENT, NOT_IN_CLASSES})
    lists_unchecked_files: ClassVar[bool] = True

    root: str = Field(min_length=1)
    list_file: str = Field(min_length=1)
    names_file: str | None = None
    storage_options: StorageOptions = Field(default_factory=dict)

    @cached_property
    def _store(self) -> Store:
        return open_store(self.root, self.storage_options)

    def location(self) -> Any:
        paths = (self.root, self.list_file, self.names_file)
        return self._with_classes([full_name(path) if path else None for path in paths])

    def _read(self, key: str) -> bytes:
        location = getattr(self, key)
        return read_named_file(location, key, self.storage_options) if location else b""

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        if not is_remote(self.root):
            require_folder(self.root)
        digests = [hashlib.sha256(self._read(key)).hexdigest() for key in ("list_file", "names_file")]
        # Neither the list's name nor its size is here, so the fingerprint follows only what it says.
        return [Part("list_file", 0, " ".join(digests))]

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        listed = self._listed(needs, report)
        if "video" in needs.asked():
            listed = self._without_missing_videos(listed, report)
        return map_in_threads(self._with_size, listed) if needs.image_size else listed

    def _without_missing_videos(self, listed: Iterable[Found], report: ScanReporter) -> Iterator[Found]:
        """The index will open each. Lists of videos from the web nearly always name some that are gone."""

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
        """A row that is left out still takes its id, so that ids are the rows' numbers."""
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

    def files_of(self, entries: Iterable[IndexEntry]) -> Iterator[tuple[Store, str]]:
        return ((self._store, _file_name(entry.name)) for entry in entries)

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        paths = (path for path, _ in self._rows(ignore_report))
        unseen = {entry.name for entry in entries}
        for entry in entries:
            # The list is read no further than need be.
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
        records: list[Record | BadRecord] = []
        # For each file to read: its record's index, that record's fields, and the field that the file fills.
        files: list[tuple[int, dict[str, bytes], str]] = []
        ranged: list[tuple[int, str]] = []
        for entry in entries:
            _, label, name = entry.locator
            present = _field_names(entry.name, label, name, needs)
            file_field = present[0]
            wanted = needs.wanted(present)
            texts = {"cls": label, "txt": name}
            fields = {field: str(texts[field]).encode() for field in wanted if field != file_field}
            if file_field in wanted and file_field in needs.ranged:
                ranged.append((len(records), file_field))
            elif file_field in wanted:
                if self._is_too_large(entry.name):
                    records.append(BadRecord(TOO_LARGE))
                    continue
                files.append((len(records), fields, file_field))
            records.append(Record(entry.name, fields, _metadata(entry.name, entry.locator)))
        spans = [Span(_file_name(entries[number].name)) for number, _, _ in files]
        for (number, fields, file_field), data in zip(files, self._store.read(spans), strict=True):
            fields[file_field] = data
            if len(data) > MAX_RECORD_BYTES:
                records[number] = BadRecord(TOO_LARGE)
        contents = map_in_threads(self._ranged, (entries[number] for number, _ in ranged)) if ranged else ()
        for (number, file_field), content in zip(ranged, contents, strict=True):
            record = records[number]
            if reason := needs.too_large(content.size, file_field):
                records[number] = BadRecord(reason)
            elif isinstance(record, Record):
                record.put(file_field, content)
        return records

    def _ranged(self, entry: IndexEntry) -> RangedBytes:
        """The index holds no sizes."""
        name = _file_name(entry.name)
        info = self._store.stat(name)
        if info is None:
            raise missing_file(self._store.url(name))
        return read_ranged(self._store, [Span(name, file_size=info.size)])[0]

    def _is_too_large(self, path: str) -> bool:
        """In object storage, asking first would double the requests, so a file is measured when read."""
        info = None if is_remote(self.root) else self._store.stat(_file_name(path))
        return info is not None and info.size > MAX_RECORD_BYTES


def _with_slashes(path: str) -> str:
    """Lists written on Windows have backslashes."""
    return path.replace("\\", "/")


def _file_name(path: str) -> str:
    return posixpath.normpath(_with_slashes(path))


def _field_names(path: str, label: int | None, name: str | None, needs: Needs) -> tuple[str, ...]:
    """The file's field comes first."""
    file_field = "latent" if is_latent(path) else "image"
    # For other pipelines it stays the `image` that stored indexes took it for.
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
