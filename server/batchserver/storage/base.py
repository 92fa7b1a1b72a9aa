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
    name: str
    size: int
    stamp: str
    """Changes when the file does: a time or an ETag."""
    modified_ns: int = field(default=0, compare=False)
    """When it was last written, to the second in object storage."""
    changed_ns: int = field(default=0, compare=False)
    """On a file system, the change time, which no tool can set back. Otherwise the same as `modified_ns`."""


@dataclass(frozen=True)
class Span:
    """`length` bytes of a file from `start`, or with no length the whole file."""

    name: str
    start: int = 0
    length: int | None = None
    file_size: int | None = None
    """The size that the whole file must have, if it is known."""
    stamp: str | None = None
    """The stamp that the file must have, if it is known."""


class Store(ABC):
    """Files under one root, named by relative paths with `/`. Thread-safe.

    Passing failures are retried, then raised as `ReadError`. A file that is missing or has changed raises
    `SourceChanged`; see `storage/changes.py`.
    """

    can_list: bool = True
    """False for a web server."""

    @abstractmethod
    def url(self, name: str) -> str:
        """The file's full name, for messages. Never holds credentials."""

    @abstractmethod
    def local_path(self, name: str) -> str | None:
        """The file's path, if this store is a file system."""

    @abstractmethod
    def stat(self, name: str) -> FileInfo | None:
        """None if there is no such file."""

    @abstractmethod
    def stat_all(self, names: Sequence[str]) -> Sequence[FileInfo | None]:
        """`stat` of each name. Remote files are asked about concurrently."""

    @abstractmethod
    def list(
        self, folder: str = "", recursive: bool = False, keep: Callable[[str], object] | None = None
    ) -> Iterator[FileInfo]:
        """The files in `folder`, in no particular order, named from the root. Empty if it is missing.

        `keep` selects by that name, which spares a file system the `stat` of every other file.
        Raises `CannotList` if a bucket refuses listings, or holds a key that breaks them.
        """

    @abstractmethod
    def read(self, spans: Sequence[Span]) -> Sequence[bytes]:
        """The bytes of each span, whole. Remote spans are fetched concurrently, one request each."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """A seekable file, buffered for reading from front to back."""

    @abstractmethod
    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        """Create or replace a file atomically: readers see all of the old one or all of the new."""
