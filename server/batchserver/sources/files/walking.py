"""What the sources that walk a folder of loose files share."""

import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchserver.core.errors import ConfigError, ReadError, SourceChanged
from batchserver.core.records import MAX_RECORD_BYTES, TOO_LARGE, ScanReporter
from batchserver.core.runtime.activity import note_activity
from batchserver.formats.junk import JUNK, is_junk
from batchserver.storage import is_remote
from batchserver.storage.base import Span, Store
from batchserver.storage.local import absolute_path

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
"""Those of torchvision's ImageFolder."""
LOOP = "it is a link back to a folder above it"
HIDDEN = "it is hidden"
_SECOND = 10**9


class ListedFolder(NamedTuple):
    name: str
    times: list[int]
    files: list[os.DirEntry[str]]


def refuse_url(root: str) -> str:
    if is_remote(root):
        raise ValueError(
            "must be a folder on a file system; in object storage use `folder`, `datalist` or `webdataset`"
        )
    return root


def require_folder(root: str, key: str = "root") -> str:
    path = absolute_path(root)
    if not os.path.isdir(path):
        raise ConfigError(f"there is no folder {path}; correct `{key}`, or mount it")
    return path


def list_folder(path: str) -> list[os.DirEntry[str]]:
    """Sorted by name."""
    listed = []
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                note_activity()
                listed.append(entry)
    except (FileNotFoundError, NotADirectoryError):
        raise SourceChanged(f"{path} went missing while it was indexed; start again") from None
    except OSError as error:
        raise ReadError(f"cannot list {path}: {error.strerror}; check its permissions and mount") from error
    return sorted(listed, key=lambda entry: entry.name)


def walk(root: str, name: str, report: ScanReporter) -> Iterator[ListedFolder]:
    """The folder `name` of `root` and each one below it, in any order, less junk and hidden folders."""
    waiting = [(name, frozenset([os.path.realpath(root)]))]
    while waiting:
        folder, ancestors = waiting.pop()
        path = os.path.join(root, folder)
        real_path = os.path.realpath(path)
        if real_path in ancestors:
            report(LOOP, printable(folder))
            continue
        # Before the listing, so that a file added in between changes them.
        times = settled_times(path)
        files = []
        for entry in list_folder(path):
            if is_junk(entry.name):
                report(JUNK, printable(f"{folder}/{entry.name}"))
            elif not is_folder(entry):
                files.append(entry)
            elif is_hidden(entry.name):
                report(HIDDEN, printable(f"{folder}/{entry.name}"))
            else:
                waiting.append((f"{folder}/{entry.name}", ancestors | {real_path}))
        yield ListedFolder(folder, times, files)


def is_hidden(path: str) -> bool:
    """Spark and Hadoop hide the output of a job that has not finished in `_temporary`."""
    return path.startswith(".") or "/." in path or "/_temporary/" in f"/{path}/"


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def settled_times(path: str) -> list[int]:
    """A file's times, once any further edit is sure to change them. Empty if it is missing.

    Times advance in ticks, of up to two seconds on some file systems, so this waits out the current one.
    The change time is there for tools that restore the modification time.
    """
    note_activity()
    try:
        status = os.stat(path)
    except OSError:
        return []
    times = [status.st_mtime_ns, status.st_ctime_ns]
    counts_whole_seconds = status.st_ctime_ns % _SECOND == 0
    tick = 2 * _SECOND if counts_whole_seconds else _SECOND // 50
    age = time.time_ns() - status.st_ctime_ns
    if -tick < age < tick:
        time.sleep((tick - max(age, 0)) / _SECOND)
    return times


def usable_size(entry: os.DirEntry[str], name: str, report: ScanReporter) -> int | None:
    """The size of a file that can be a record. Any other is reported."""
    size = regular_size(entry, name, report)
    if size is not None and size > MAX_RECORD_BYTES:
        report(TOO_LARGE, name)
        return None
    return size


def regular_size(entry: os.DirEntry[str], name: str, report: ScanReporter) -> int | None:
    """The size of a regular file. Anything else is reported."""
    try:
        status = entry.stat()
    except OSError as error:
        if not entry.is_symlink():
            raise ReadError(f"cannot read {entry.path}: {error.strerror}; check its permissions") from error
        report("it is a broken link", name)
        return None
    if not stat.S_ISREG(status.st_mode):
        report("it is not a regular file", name)
        return None
    return status.st_size


def read_files(store: Store, spans: Sequence[Span]) -> Sequence[bytes]:
    try:
        return store.read(spans)
    except SourceChanged as error:
        # A restart is enough for any change but that of a file's size, which the index holds.
        if "when it was indexed" not in str(error):
            raise
        raise SourceChanged(f"{error}; a file overwritten in place is noticed only with --force") from None


def printable(name: str) -> str:
    """A file name whose bytes need not be UTF-8, as text that can be logged and sent."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
