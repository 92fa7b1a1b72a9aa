"""The interface to a folder, on a file system or in object storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from batchserver.core.errors import ReadError


class CannotList(ReadError):
    """A folder cannot be listed, although its files may be readable by name."""


@dataclass(frozen=True)
class FileInfo:
    """The metadata of one file. `name` is relative to the root of its store."""

    name: str
    size: int
    stamp: str
    """A value that changes whenever the file changes: its modification time or its ETag."""
    modified_ns: int = field(default=0, compare=False)
    """The modification time. Object storage reports whole seconds only."""
    changed_ns: int = field(default=0, compare=False)
    """On a file system, the inode's change time, which tools cannot set back. Otherwise `modified_ns`."""


@dataclass(slots=True)  # It is not frozen, since that triples the time to make one for each record.
class Span:
    """A request for `length` bytes of a file from offset `start`. A `length` of None reads to the end."""

    name: str
    start: int = 0
    length: int | None = None
    file_size: int | None = None
    """The size that the whole file must have, if it is known."""
    stamp: str | None = None
    """The stamp that the file must have, if it is known."""


class Store(ABC):
    """The files under one root, named by relative paths with `/`. A store is thread-safe.

    Transient failures are retried, and then raised as `ReadError`. Reading a file that is missing or has
    changed raises `SourceChanged`; see `storage/changes.py`.
    """

    can_list: bool = True
    """Whether `list` is supported. It is False for a web server."""

    @abstractmethod
    def url(self, name: str) -> str:
        """Return the file's full path or URL, for messages. It never contains credentials."""

    @abstractmethod
    def local_path(self, name: str) -> str | None:
        """Return the file's path, or None if this store is not a file system."""

    @abstractmethod
    def stat(self, name: str) -> FileInfo | None:
        """Return the file's metadata, or None if there is no such file."""

    @abstractmethod
    def stat_all(self, names: Sequence[str]) -> Sequence[FileInfo | None]:
        """Return the `stat` of each name. A remote store sends the requests concurrently."""

    @abstractmethod
    def list(
        self, folder: str = "", recursive: bool = False, keep: Callable[[str], object] | None = None
    ) -> Iterator[FileInfo]:
        """Yield the files in `folder` in no particular order, or nothing if the folder is missing.

        Names are relative to the store's root. `keep` filters by name, which saves a file system from calling
        `stat` on the other files. Raises `CannotList` if a bucket denies listing, or contains a key that
        makes listing fail.
        """

    @abstractmethod
    def read(self, spans: Sequence[Span]) -> Sequence[bytes]:
        """Return all the bytes of each span. A remote store sends one request for each, concurrently."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Return a seekable file that is buffered for sequential reading."""

    @abstractmethod
    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        """Create or replace a file atomically, so that readers see either the old or the new content."""
