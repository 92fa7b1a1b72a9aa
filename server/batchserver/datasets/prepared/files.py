"""The files of a prepared copy. Users keep them across releases, so this format is frozen.

    datasets/NAME.json       the dataset's current copy: a `DatasetDocument`
    snapshots/KEY.FP.json    a `SourceDocument` for each snapshot that was ever current, for cursors
    index/                   an `index_dir` with the manifests and tables of those snapshots
    data/xx/DIGEST           entries, one after another in the order of their records
    blobs/xx/DIGEST          pages of rows, lists of data files, the models' export, and named files
    work/KEY/RUN/FIRST       the rows of one finished task. Only `batchserver prepare` reads these.

A document is the JSON `{"format": 1, "checksum": ..., "content": ...}`. A data file is named by the XXH3-64
of its bytes and a blob by the XXH3-128, so neither ever changes. A page has a `ROW` for each of
`PAGE_RECORDS` records, in the order of their numbers.

A row's `kind` is 0 for a good record, 1 for a bad one, whose entry holds the reason, and 2 for a denied one
that could not be prepared. `keys.py` defines its key and stamp, and `../cache/entries.py` defines the
entries. `work/` may be deleted while no `prepare` is running.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import canonical_json, digest_of
from batchserver.core.errors import ConfigError, ReadError, SourceChanged
from batchserver.core.runtime.threads import map_in_threads
from batchserver.index.stored.files import IndexFiles, UnusableFile
from batchserver.storage import is_remote
from batchserver.storage.base import Span

FORMAT = 1
PAGE_RECORDS = 1 << 14

GOOD, BAD, SKIPPED = 0, 1, 2
"""The `kind` of a row. A bad record's entry holds the reason. A skipped record has no entry: it could not be
prepared, and the config's `deny` named it."""

ROW = np.dtype(
    [
        ("file", "<u8"),  # The digest that names the data file.
        ("offset", "<u8"),
        ("length", "<u4"),
        ("kind", "<u4"),
        ("checksum", "<u8"),  # The entry's first 8 bytes, which are a checksum of the rest.
        ("key", "<u8", 2),  # A digest of the pipeline and the record's bytes. Its first half seeds the entry.
        ("stamp", "<u8", 2),  # A digest of the record's location and of the versions of its files.
    ]
)
MAX_ENTRY_BYTES = (1 << 32) - 1


@dataclass(frozen=True)
class SourceDocument:
    """One source of a copy, on one snapshot."""

    fingerprint: str
    settings: dict[str, Any]
    """See `settings.source_settings`."""
    selection: str
    """The index's key for the filters and exclusions."""
    summary: dict[str, Any]
    """The stored part of the `SnapshotSummary`. It is empty if the pipeline needs no source."""
    pages: list[str]
    files: str
    """The blob that lists each data file's digest and least size, as pairs of u64."""
    digest: str
    """A digest of the entries' checksums. It does not depend on how they are divided into files."""
    bytes: int
    bad: int
    skipped: list[str]
    label_columns: dict[str, list[str]] = field(default_factory=dict)
    """The class names of each field except `cls` that is read from a `ClassLabel` column."""


@dataclass(frozen=True)
class DatasetDocument:
    name: str
    pipeline: str
    """A digest of what decides the entries. See `settings.pipeline_key`."""
    pipeline_keys: dict[str, str]
    """A digest of each config key's value, with which an error can name the keys that differ."""
    models: str
    """The blob that `Models.export` gave."""
    named_files: dict[str, str]
    """The blob of each file that a key of the pipeline names, such as `names_file`."""
    other_numberings: list[str]
    """The training datasets that gave some of this held-out dataset's classes other labels."""
    sources: dict[str, SourceDocument]

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "DatasetDocument":
        sources: Any = {name: SourceDocument(**source) for name, source in value["sources"].items()}
        return cls(**value | {"sources": sources})

    def snapshot_name(self, source: str, fingerprint: str) -> str:
        """Name the document of a snapshot that was prepared with the current pipeline and selection."""
        key = digest_of([self.name, self.pipeline, source, self.sources[source].selection])
        return f"snapshots/{key}.{fingerprint}.json"


def data_name(digest: int) -> str:
    return f"data/{digest >> 56:02x}/{digest:016x}"


def blob_name(digest: str) -> str:
    return f"blobs/{digest[:2]}/{digest}"


def storage_options(config: DatasetConfig) -> dict[str, str]:
    """Return `prepared_storage_options`, or else the options of a source in the same bucket."""
    location = config.settings.prepared or ""
    if config.settings.prepared_storage_options or not is_remote(location):
        return config.settings.prepared_storage_options
    bucket = "/".join(location.split("/")[:3])
    for configured in config.sources:
        keys = configured.source.model_dump_json(exclude={"storage_options"})
        if f"{bucket}/" in keys or f'{bucket}"' in keys:
            return dict(getattr(configured.source, "storage_options", {}))
    return {}


class CopyFiles:
    """The folder that a dataset's `prepared` key names. It is thread-safe."""

    def __init__(self, config: DatasetConfig) -> None:
        assert config.settings.prepared
        location, options = config.settings.prepared, storage_options(config)
        self.command = f"`batchserver prepare --config FILE --dataset {config.name}`"
        fix = f"repair the prepared copy with {self.command}"
        self.index = IndexFiles(f"{location.rstrip('/')}/index", options, fix)
        self._root = IndexFiles(location, options, fix)
        self.store = self._root.store
        self.url = self._root.url
        self.is_remote = self._root.is_remote
        self._verified: dict[str, tuple[str, tuple[int, ...]]] = {}
        """For each blob that has been verified, its local path and that file's status at the time."""

    def problem(self, name: str, what: str) -> SourceChanged:
        """Return the error for an unusable file. `what` continues a sentence that starts with its URL."""
        return SourceChanged(f"{self.store.url(name)} {what}; repair the prepared copy with {self.command}")

    def read_if_present(self, name: str) -> bytes | None:
        try:
            return self.store.read([Span(name)])[0]
        except SourceChanged:  # Stores report a missing file in this way.
            return None

    def write_if_different(self, name: str, data: bytes) -> None:
        if self.read_if_present(name) != data:
            self.store.write(name, [data])

    def read_document(self, name: str) -> Any:
        """Return a document's content, or None if it is missing."""
        data = self.read_if_present(name)
        if data is None:
            return None
        try:
            document = json.loads(data)
            version = document["format"]
            is_intact = document["checksum"] == digest_of([version, document["content"]])
        except (ValueError, KeyError, TypeError):
            is_intact = False
        if not is_intact:
            raise self.problem(name, "is damaged")
        if version != FORMAT:
            raise ConfigError(
                f"{self.store.url(name)} has format {version}, and this release reads format {FORMAT}; "
                "upgrade batchserver"
            )
        return document["content"]

    def write_document(self, name: str, content: Any) -> None:
        content = json.loads(canonical_json(content))
        document = {"format": FORMAT, "checksum": digest_of([FORMAT, content]), "content": content}
        self.write_if_different(name, json.dumps(document, indent=1).encode())

    def dataset_names(self) -> list[str]:
        files = self.store.list("datasets", keep=lambda name: name.endswith(".json"))
        return sorted(file.name.removeprefix("datasets/").removesuffix(".json") for file in files)

    def read_dataset(self, name: str) -> DatasetDocument | None:
        content = self.read_document(f"datasets/{name}.json")
        return content and DatasetDocument.from_json(content)

    def write_blob(self, data: bytes) -> str:
        digest = xxhash.xxh3_128_hexdigest(data)
        self.write_if_different(blob_name(digest), data)
        return digest

    def read_blob(self, digest: str) -> bytes:
        with open(self._open_blob(digest), "rb") as file:
            return file.read()

    def pages(self, source: SourceDocument) -> Iterator[np.ndarray]:
        return (np.frombuffer(self.read_blob(page), ROW) for page in source.pages)

    def rows(self, pages: Sequence[str], numbers: Sequence[int]) -> np.ndarray:
        """Return the rows of the records with these numbers. No page is kept in memory."""
        wanted: dict[str, list[tuple[int, int]]] = {}
        for slot, number in enumerate(numbers):
            page, row = divmod(number, PAGE_RECORDS)
            wanted.setdefault(pages[page], []).append((slot, row))
        if self.is_remote and len(new := wanted.keys() - self._verified.keys()) > 1:
            list(map_in_threads(lambda page: os.close(self._open_blob(page)), new))
        pieces = [b""] * len(numbers)
        for digest, rows in wanted.items():
            descriptor = self._open_blob(digest)
            try:
                for slot, row in rows:
                    pieces[slot] = os.pread(descriptor, ROW.itemsize, row * ROW.itemsize)
            except OSError as error:
                raise self.read_error(blob_name(digest), error) from error
            finally:
                os.close(descriptor)
        return np.frombuffer(b"".join(pieces), ROW)

    def read_error(self, name: str, error: OSError) -> ReadError:
        reason = error.strerror or error
        return ReadError(f"cannot read {self.store.url(name)}: {reason}; check its permissions and its mount")

    def _open_blob(self, digest: str) -> int:
        """Open a local file with the blob. It is verified at its first use, and again if it has changed."""
        if known := self._verified.get(digest):
            try:
                descriptor = os.open(known[0], os.O_RDONLY)
            except OSError:
                pass
            else:
                if _status(descriptor) == known[1]:
                    return descriptor
                os.close(descriptor)
        name = blob_name(digest)
        # A remote blob is downloaded again if its local copy is damaged.
        for fresh in (False, True) if self.is_remote else (False,):
            try:
                descriptor = self._root.open(name, fresh=fresh)
            except UnusableFile as problem:
                raise self.problem(name, str(problem)) from None
            status = _status(descriptor)
            if xxhash.xxh3_128_hexdigest(os.pread(descriptor, status[0], 0)) == digest:
                self._verified[digest] = self._root.path(name), status
                return descriptor
            os.close(descriptor)
        raise self.problem(name, "is damaged")


def _status(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_ino, status.st_ctime_ns
