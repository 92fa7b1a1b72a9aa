"""A folder on a local or network file system."""

import builtins
import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import unquote

from batchserver.core.errors import ReadError, SourceChanged
from batchserver.core.files import write_atomically
from batchserver.core.runtime.activity import note_activity, note_reading
from batchserver.storage.base import FileInfo, Span, Store
from batchserver.storage.changes import latest_write_allowed, missing_file, require_size, require_unchanged

T = TypeVar("T")

_MISSING_FILE_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
# A network file system reports these errors while it recovers.
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.EBUSY)
_RETRY_PAUSES = (0.05, 0.2, 0.8)


def absolute_path(location: str) -> str:
    """Convert a path or a `file://` URL to an absolute path, and expand `~`."""
    if location.lower().startswith("file://"):
        location = unquote(location[len("file://") :].removeprefix("localhost"))
    return os.path.abspath(os.path.expanduser(location))


class LocalStore(Store):
    def __init__(self, root: str) -> None:
        self._root = absolute_path(root)
        self._prefix = os.path.join(self._root, "")

    def url(self, name: str) -> str:
        if not name:
            return self._root
        return name if name[0] == "/" else self._prefix + name  # `os.path.join` takes ten times as long.

    def local_path(self, name: str) -> str:
        return self.url(name)

    def stat(self, name: str) -> FileInfo | None:
        return self._describe(name, partial(os.stat, self.url(name)))

    def stat_all(self, names: Sequence[str]) -> Sequence[FileInfo | None]:
        infos = []
        for name in names:
            note_reading(name)
            infos.append(self.stat(name))
        return infos

    def _describe(self, name: str, get_status: Callable[[], os.stat_result]) -> FileInfo | None:
        """Return None if `name` is missing or is not a regular file."""
        try:
            status = self._retrying(name, get_status)
        except SourceChanged:
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        return FileInfo(name, status.st_size, str(status.st_mtime_ns), status.st_mtime_ns, status.st_ctime_ns)

    def list(
        self, folder: str = "", recursive: bool = False, keep: Callable[[str], object] | None = None
    ) -> Iterator[FileInfo]:
        # Each pending folder carries the real paths of its ancestors, to detect cycles of symbolic links.
        pending = [(folder.rstrip("/"), frozenset[str]())]
        while pending:
            folder, ancestors = pending.pop()
            real = os.path.realpath(self.url(folder))
            if real in ancestors:
                continue
            for entry in self._retrying(folder, partial(_entries, real)):
                note_activity()
                name = f"{folder}/{entry.name}" if folder else entry.name
                if recursive and entry.is_dir():
                    pending.append((name, ancestors | {real}))
                elif (keep is None or keep(name)) and (info := self._describe(name, entry.stat)):
                    yield info

    def read(self, spans: Sequence[Span]) -> Sequence[bytes]:
        pieces: builtins.list[bytes] = []
        for name, file_spans in groupby(spans, attrgetter("name")):
            note_reading(name)
            pieces.extend(self._retrying(name, partial(self._read_file, name, tuple(file_spans))))
        return pieces

    def _read_file(self, name: str, spans: Sequence[Span]) -> Sequence[bytes]:
        path = self.url(name)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            size = status.st_size
            # Use the earlier time: `chmod` advances only the change time, and a wrong clock may have set the
            # modification time in the future.
            written_ns = min(status.st_mtime_ns, status.st_ctime_ns)
            stamp = str(status.st_mtime_ns)
            since_ns = latest_write_allowed()
            pieces = []
            for span in spans:
                require_size(path, span, size)
                require_unchanged(path, span, stamp, written_ns, since_ns)
                length = size - span.start if span.length is None else span.length
                pieces.append(_read_exactly(descriptor, span.start, length))
            return pieces
        finally:
            os.close(descriptor)

    def open(self, name: str) -> BinaryIO:
        return self._retrying(name, lambda: open(self.url(name), "rb"))

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        path = self.url(name)
        try:
            write_atomically(Path(path), pieces, durable=True)
        except OSError as error:
            raise ReadError(
                f"cannot write {path}: {error.strerror or error}; check the folder's permissions and space"
            ) from error

    def _retrying(self, name: str, attempt: Callable[[], T]) -> T:
        """Call `attempt`, retry it after transient errors, and translate its `OSError`s."""
        pauses = iter(_RETRY_PAUSES)
        while True:
            try:
                return attempt()
            except _MISSING_FILE_ERRORS:
                raise missing_file(self.url(name)) from None
            except OSError as error:
                pause = next(pauses, None) if error.errno in _TRANSIENT_ERRNOS else None
                if pause is None:
                    raise ReadError(
                        f"cannot read {self.url(name)}: {error.strerror or error}; "
                        "check its permissions and its mount"
                    ) from error
                time.sleep(pause)


def _read_exactly(descriptor: int, start: int, length: int) -> bytes:
    data = os.pread(descriptor, length, start)
    while len(data) < length:  # One call returns at most 2 GiB.
        more = os.pread(descriptor, length - len(data), start + len(data))
        if not more:
            raise OSError(errno.EIO, "the file ended early")
        data += more
    return data


def _entries(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except _MISSING_FILE_ERRORS:
        return []
