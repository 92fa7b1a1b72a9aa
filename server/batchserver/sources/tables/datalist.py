"""Images or latents under a root, named with their labels by a list file."""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

from pydantic import Field

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, Report
from batchserver.core.text import text_lines
from batchserver.formats.image_headers import probe_image
from batchserver.formats.lists import class_names, is_latent, listed_files
from batchserver.sources.base import MAX_RECORD_BYTES, TOO_LARGE, Entry, Found, Part, Source
from batchserver.sources.folders.walking import require_folder
from batchserver.storage import StorageOptions, is_remote, open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.named_files import full_name, read_named_file

_PROBING_THREADS = 32
_PROBED_AT_ONCE = 1024


class DataList(Source):
    """The list is the one part. A record's name is its path as listed; its locator, `[id, label, name]`."""

    lists_unchecked_files: ClassVar[bool] = True

    root: str = Field(min_length=1)
    list_file: str = Field(min_length=1)
    names_file: str | None = None
    storage_options: StorageOptions = Field(default_factory=dict)

    @cached_property
    def _store(self) -> Store:
        return open_store(self.root, self.storage_options)

    def location(self) -> Any:
        return [full_name(path) if path else None for path in (self.root, self.list_file, self.names_file)]

    def _read(self, key: str) -> bytes:
        location = getattr(self, key)
        return read_named_file(location, key, self.storage_options) if location else b""

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        if not is_remote(self.root):
            require_folder(self.root)
        digests = [hashlib.sha256(self._read(key)).hexdigest() for key in ("list_file", "names_file")]
        # Neither the list's name nor its size is here, so the fingerprint follows only what it says.
        return [Part("list_file", 0, " ".join(digests))]

    def scan(self, part: Part, needs: Needs, report: Report) -> Iterator[Found]:
        listed = self._listed(report)
        if not needs.image_size:
            yield from listed
            return
        with ThreadPoolExecutor(_PROBING_THREADS) as pool:
            while some := list(islice(listed, _PROBED_AT_ONCE)):
                yield from pool.map(self._with_size, some)

    def _listed(self, report: Report) -> Iterator[Found]:
        names_file = self.names_file or ""
        names = class_names(text_lines(self._read("names_file"), names_file), names_file)
        lines = text_lines(self._read("list_file"), self.list_file)
        for number, (path, label) in enumerate(listed_files(lines, self.list_file, report)):
            if number == 0 and re.search("[,;\t|]", path) and not self._store.stat(_file_name(path)):
                raise ConfigError(
                    f"{self.list_file}: there is no file {path!r:.80} under `root`; "
                    "if that is two columns, keep only `path label`"
                )
            name = None if label is None else names.get(label) if names_file else str(label)
            if name is None and label is not None and not is_latent(path):
                raise ConfigError(f"{names_file} has no name for label {label}, of {path}; add one")
            locator = [number, label, name]
            yield Found(path, _field_names(path, label, name), locator, _metadata(path, locator))

    def _with_size(self, found: Found) -> Found:
        with self._store.open(_file_name(found.name)) as file:
            found.metadata.update(probe_image(file) or {})
        return found

    def files_of(self, entries: Iterable[Entry]) -> Iterator[tuple[Store, str]]:
        return ((self._store, _file_name(entry.name)) for entry in entries)

    def read(self, entries: Sequence[Entry], needs: Needs) -> list[Record | BadRecord]:
        records: list[Record | BadRecord] = []
        files: list[tuple[int, dict[str, bytes], str]] = []
        for entry in entries:
            _, label, name = entry.locator
            content, *_ = present = _field_names(entry.name, label, name)
            wanted = needs.wanted(present)
            texts = {"cls": label, "txt": name}
            fields = {field: str(texts[field]).encode() for field in wanted if field != content}
            if content in wanted:
                if self._is_too_large(entry.name):
                    records.append(BadRecord(TOO_LARGE))
                    continue
                files.append((len(records), fields, content))
            records.append(Record(entry.name, fields, _metadata(entry.name, entry.locator)))
        spans = [Span(_file_name(entries[number].name)) for number, _, _ in files]
        for (number, fields, content), data in zip(files, self._store.read(spans), strict=True):
            fields[content] = data
            if len(data) > MAX_RECORD_BYTES:
                records[number] = BadRecord(TOO_LARGE)
        return records

    def _is_too_large(self, path: str) -> bool:
        """In object storage, asking first would double the requests, so a file is measured when read."""
        info = None if is_remote(self.root) else self._store.stat(_file_name(path))
        return info is not None and info.size > MAX_RECORD_BYTES


def _file_name(path: str) -> str:
    """Lists written on Windows have backslashes, and `find` starts its paths with `./`."""
    return posixpath.normpath(path.replace("\\", "/"))


def _field_names(path: str, label: int | None, name: str | None) -> tuple[str, ...]:
    content = "latent" if is_latent(path) else "image"
    return (content,) if label is None else (content, "cls") if name is None else (content, "cls", "txt")


def _metadata(path: str, locator: list[Any]) -> dict[str, Any]:
    number, _, name = locator
    return {"key": path, "id": number} if name is None else {"key": path, "id": number, "name": name}
