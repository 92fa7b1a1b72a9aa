"""Lists folders on a file system, and takes the times by which later changes are noticed.

`walk` is the only recursive listing that the sources of folders use. It returns `os.DirEntry` objects without
calling `stat` on any file, because a large dataset has millions of them.
"""

import os
import stat
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from batchserver.core.errors import ConfigError, ReadError, SourceChanged
from batchserver.core.records import MAX_RECORD_BYTES, TOO_LARGE, ScanReporter
from batchserver.core.runtime.activity import note_activity
from batchserver.formats.junk import JUNK, is_junk
from batchserver.storage.local import absolute_path

LISTING_THREADS = 16
LOOP = "it is a link back to a folder above it"
HIDDEN = "it is hidden"
_SECOND = 10**9


class ListedFolder(NamedTuple):
    name: str
    """The folder's path under the root."""
    times: list[int]
    """The folder's `settled_times`, which change when an entry is added, removed or renamed."""
    files: list[os.DirEntry[str]]
    """The entries that are not folders, sorted by name."""


def require_folder(root: str, key: str = "root") -> str:
    """Return the absolute path of a folder that the config's `key` names. It must exist."""
    path = absolute_path(root)
    if not os.path.isdir(path):
        raise ConfigError(f"there is no folder {path}; correct `{key}`, or mount it")
    return path


def list_folder(path: str) -> list[os.DirEntry[str]]:
    """Return the folder's entries, sorted by name."""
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


def walk(root: str, name: str, report: ScanReporter, *, best_effort: bool = False) -> Iterator[ListedFolder]:
    """Yield the folder `name` of `root` and every folder below it, in no particular order.

    Junk, hidden folders and links that form a loop are reported and skipped. Hidden files are kept. With
    `best_effort`, links to folders are not followed, and a folder that cannot be listed is skipped.
    """
    waiting = [(name, frozenset([os.path.realpath(root)]))]
    while waiting:
        folder, ancestors = waiting.pop()
        path = os.path.join(root, folder)
        real_path = os.path.realpath(path)
        if real_path in ancestors:
            report(LOOP, printable(folder))
            continue
        if best_effort and not os.access(path, os.R_OK):
            continue
        # Take the times first. A file that is added during the listing then shows up as a change next time.
        times = settled_times(path)
        files = []
        for entry in list_folder(path):
            if is_junk(entry.name):
                report(JUNK, printable(f"{folder}/{entry.name}"))
            elif not is_folder(entry):
                files.append(entry)
            elif is_hidden(entry.name):
                report(HIDDEN, printable(f"{folder}/{entry.name}"))
            elif not (best_effort and entry.is_symlink()):
                waiting.append((f"{folder}/{entry.name}", ancestors | {real_path}))
        yield ListedFolder(folder, times, files)


def is_hidden(path: str) -> bool:
    """Return whether a name in the path starts with a dot, or is Spark's and Hadoop's `_temporary`."""
    return path.startswith(".") or "/." in path or "/_temporary/" in f"/{path}/"


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # The entry is a link to itself.
        return False


def settled_times(path: str) -> list[int]:
    """Return a file's modification and change times, or an empty list if it is missing.

    File times advance in ticks, of up to two seconds on some file systems, so a second edit within the same
    tick would go unnoticed. If the file has just changed, this function therefore waits for the tick to end.
    The change time is included because some tools restore the modification time.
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


def times_unchanged(root: str, times_by_name: Mapping[str, list[int]]) -> bool:
    """Return whether these files or folders under `root` still have the given `settled_times`."""
    return all(settled_times(os.path.join(root, name)) == times for name, times in times_by_name.items())


def usable_size(entry: os.DirEntry[str], name: str, report: ScanReporter) -> int | None:
    """Like `regular_size`, but also report and reject a file that is too large to read whole."""
    size = regular_size(entry, name, report)
    if size is not None and size > MAX_RECORD_BYTES:
        report(TOO_LARGE, name)
        return None
    return size


def regular_size(entry: os.DirEntry[str], name: str, report: ScanReporter) -> int | None:
    """Return the size of a regular file. Report any other entry as `name`, and return None."""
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


def printable(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, so that the name can be logged and sent."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
