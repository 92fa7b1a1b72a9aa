"""The files of an index folder. Each begins with the format's version, and is written atomically.

tables/<digest>           one part's records, named by its content, so no rebuild harms an old snapshot
scans/<key>               the outcome of scanning one state of one part, which a later build need not repeat
snapshots/<fingerprint>   the manifest: parts, their tables, and cumulative counts by bucket
selections/<key>          proof that certain filters gave a snapshot, what they left out, and its findings
latest/<key>              the listing last seen at a location, and the snapshot that it gave
"""

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from batchserver.core.digests import canonical_json, digest_of
from batchserver.core.errors import ConfigError, ReadError, SourceChanged
from batchserver.core.files import cache_home
from batchserver.core.text import load_json
from batchserver.storage import open_store
from batchserver.storage.base import Span

FORMAT_VERSION = 1
PREFIX = b"BSINDEX" + bytes([FORMAT_VERSION])
COPY_BYTES = 1 << 20


class Unusable(Exception):
    """An index file cannot be trusted. The message completes "the file ..."."""


def check_prefix(head: bytes) -> None:
    if len(head) < len(PREFIX) or not head.startswith(PREFIX[:-1]):
        raise Unusable("is damaged")
    if not head.startswith(PREFIX):
        raise Unusable(f"has format {head[len(PREFIX) - 1]}, and this release reads format {FORMAT_VERSION}")


class IndexFiles:
    """An index folder. Files in object storage are read through local copies, made on demand."""

    def __init__(self, index_dir: str, options: Mapping[str, str] | None) -> None:
        self._index_dir = index_dir
        self.options = dict(options or {})
        self.store = open_store(index_dir, options)
        self.is_remote = self.store.local_path(".") is None
        self._copies = cache_home() / "index-copies" / digest_of(index_dir)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexFiles, (self._index_dir, self.options)

    def read_document(self, name: str) -> Any:
        """None if there is no such file."""
        try:
            data = self.store.read([Span(name)])[0]
        except SourceChanged:
            return None
        check_prefix(data)
        try:
            return load_json(zlib.decompress(data[len(PREFIX) :]))
        except (zlib.error, ValueError):
            raise Unusable("is damaged") from None

    def recall(self, name: str) -> Any:
        """A document that can be made again: None if it is missing or unusable."""
        try:
            return self.read_document(name)
        except Unusable:
            return None

    def write_document(self, name: str, value: Any) -> None:
        self.write(name, [PREFIX, zlib.compress(canonical_json(value).encode(), 1)])

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        self.store.write(name, pieces)

    def why_read_only(self) -> str | None:
        try:
            self.write("format", [PREFIX])
        except (ReadError, ConfigError, SourceChanged) as error:
            return str(error)
        return None

    def is_at_hand(self, name: str) -> bool:
        return not self.is_remote or (self._copies / name).exists()

    def path(self, name: str, *, fresh: bool = False) -> str:
        """Where the file can be opened. With `fresh`, a local copy is made anew."""
        if path := self.store.local_path(name):
            return path
        if fresh or not self.is_at_hand(name):
            try:
                with self.store.open(name) as file:
                    open_store(str(self._copies)).write(name, iter(lambda: file.read(COPY_BYTES), b""))
            except SourceChanged:
                raise Unusable("is missing") from None
        return os.fspath(self._copies / name)

    def open(self, name: str, *, fresh: bool = False) -> int:
        try:
            return os.open(self.path(name, fresh=fresh), os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise Unusable("is missing") from None
        except OSError as error:
            raise self.read_error(name, error) from error

    def read_error(self, name: str, error: OSError) -> ReadError:
        return ReadError(f"cannot read the index file {self.store.url(name)}: {error.strerror or error}")

    def complaint(self, name: str, problem: Unusable) -> str:
        return f"the index file {self.store.url(name)} {problem}; rebuild it with `batchserver index --force`"
