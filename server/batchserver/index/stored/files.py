"""Reads and writes the files in `index_dir`, which is a local folder or a prefix in object storage.

Every file begins with `PREFIX`, which holds the format's version, and the store writes it atomically.
A *document* is a file that holds one JSON value, compressed with zlib, whose checksum detects damage.
"""

import os
import zlib
from collections.abc import Mapping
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
_REBUILD = "rebuild it with `batchserver index --force`"


class UnusableFile(Exception):
    """An index file is missing, damaged or of another format. The message follows the file's name."""


def check_prefix(head: bytes) -> None:
    if len(head) < len(PREFIX) or not head.startswith(PREFIX[:-1]):
        raise UnusableFile("is damaged")
    if not head.startswith(PREFIX):
        raise UnusableFile(
            f"has format {head[len(PREFIX) - 1]}, and this release reads format {FORMAT_VERSION}"
        )


class IndexFiles:
    """One `index_dir`. Tables and manifests in object storage are read from local copies, made on demand."""

    def __init__(self, index_dir: str, options: Mapping[str, str] | None, fix: str = _REBUILD) -> None:
        """`fix` ends the message about an unusable file."""
        self.options = dict(options or {})
        self.arguments = index_dir, self.options, fix
        self._fix = fix
        self.store = open_store(index_dir, options)
        self.is_remote = self.store.local_path(".") is None
        self._copies = cache_home() / "index-copies" / digest_of(index_dir)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexFiles, self.arguments

    @property
    def url(self) -> str:
        return self.store.url("")

    def exists(self, name: str) -> bool:
        return self.store.stat(name) is not None

    def read_document(self, name: str) -> Any:
        """Return the document's value, or None if it is missing. Raise `ConfigError` if it is unusable."""
        try:
            return self._decoded(name)
        except UnusableFile as problem:
            raise ConfigError(self.describe_problem(name, problem)) from None

    def read_if_intact(self, name: str) -> Any:
        """Return None also for an unusable document. This is for documents that can be made again."""
        try:
            return self._decoded(name)
        except UnusableFile:
            return None

    def _decoded(self, name: str) -> Any:
        try:
            data = self.store.read([Span(name)])[0]
        except SourceChanged:  # Stores report a missing file in this way.
            return None
        check_prefix(data)
        try:
            return load_json(zlib.decompress(data[len(PREFIX) :]))
        except (zlib.error, ValueError):
            raise UnusableFile("is damaged") from None

    def write_document(self, name: str, value: Any) -> None:
        self.store.write(name, [PREFIX, zlib.compress(canonical_json(value).encode(), 1)])

    def why_read_only(self) -> str | None:
        """Try to write a small file. Return the error's text, or None if the folder is writable."""
        try:
            self.store.write("format", [PREFIX])
        except (ReadError, ConfigError, SourceChanged) as error:
            return str(error)
        return None

    def has_local_file(self, name: str) -> bool:
        return not self.is_remote or (self._copies / name).exists()

    def path(self, name: str, *, fresh: bool = False) -> str:
        """Return a local path of the file. With `fresh`, a remote file is always downloaded again."""
        if path := self.store.local_path(name):
            return path
        if fresh or not self.has_local_file(name):
            try:
                with self.store.open(name) as file:
                    open_store(str(self._copies)).write(name, iter(lambda: file.read(COPY_BYTES), b""))
            except SourceChanged:
                raise UnusableFile("is missing") from None
        return os.fspath(self._copies / name)

    def open(self, name: str, *, fresh: bool = False) -> int:
        """Return a file descriptor for `path(name)`, which the caller must close."""
        try:
            return os.open(self.path(name, fresh=fresh), os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise UnusableFile("is missing") from None
        except OSError as error:
            raise self.read_error(name, error) from error

    def read_error(self, name: str, error: OSError) -> ReadError:
        return ReadError(f"cannot read the index file {self.store.url(name)}: {error.strerror or error}")

    def describe_problem(self, name: str, problem: UnusableFile) -> str:
        return f"the index file {self.store.url(name)} {problem}; {self._fix}"
