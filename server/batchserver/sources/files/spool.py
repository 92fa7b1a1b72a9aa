"""A bounded folder of unpacked shards, shared by the threads and processes of a machine.

`KEY.partial` is being written, and its writer holds a lock on it; one that nobody has locked was left by a
killed process. A rename makes it `KEY.spooled`. A writer claims room, under the folder's lock, by growing its
file before it writes. Readers keep the file open, so removing it does not disturb them.

Every read is verified; see `core/checked_files.py`. A file that fails is removed and unpacked again. So is
one from release 0.2.0, which has no checksums.
"""

import contextlib
import fcntl
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from batchserver.core.checked_files import DamagedFile, content_length, read_checked, with_checksums
from batchserver.core.errors import ConfigError, ReadError
from batchserver.core.files import cache_home, make_private_folder, open_private
from batchserver.core.runtime.activity import note_activity

log = logging.getLogger(__name__)

DEFAULT_SPOOL_SIZE = 20 << 30

_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(partial|spooled)")
_LARGEST_CLAIM = 64 << 20
_POLL_SECONDS = 0.01

T = TypeVar("T")
Content = Callable[[], Iterator[bytes]]


class _Crowded(Exception):
    """Other writers hold the room; `writer` is the file of one."""

    def __init__(self, writer: Path) -> None:
        self.writer = writer


def too_large(url: str, size: int) -> ConfigError:
    return ConfigError(f"{url} unpacks to more than spool_size ({size} bytes); raise it, or unpack the shard")


class SpooledFile:
    """The content of an open file of the spool. Its methods raise `DamagedFile`."""

    def __init__(self, key: str, descriptor: int) -> None:
        self._key = key
        self._descriptor = descriptor
        self.length = content_length(descriptor)

    def read(self, start: int, end: int) -> bytes:
        return read_checked(self._descriptor, self._key, self.length, start, end)


class Spool:
    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self._size = size
        self._warned = False

    @classmethod
    def at(cls, spool_dir: str | None, size: int) -> "Spool":
        """The spool that a source's keys name."""
        return cls(Path(os.path.expanduser(spool_dir or cache_home() / "spool")), size)

    def read(self, key: str, url: str, content: Content, reader: Callable[[SpooledFile], T]) -> T:
        """What `reader` takes from the file kept under `key` (32 hex digits), which is unpacked from `url`.

        The file is written from `content()` if it is missing or damaged, so `reader` may be called twice.
        """
        try:
            for _ in range(2):
                with self._open(key, url, content) as file:
                    try:
                        return reader(SpooledFile(key, file.fileno()))
                    except DamagedFile:
                        self._discard(key, file)
            problem = "a new copy is damaged too"
        except OSError as error:
            problem = str(error)
        raise ReadError(
            f"cannot unpack {url} into {self._folder}: {problem}; check that folder's disk, free space and "
            "permissions, or set another spool_dir"
        )

    def _discard(self, key: str, file: BinaryIO) -> None:
        path = self._folder / f"{key}.spooled"
        with self._locked():
            if _still_named(file, path):  # Another reader may have replaced it already.
                path.unlink()

    def _find(self, key: str) -> BinaryIO | None:
        try:
            found = (self._folder / f"{key}.spooled").open("rb", buffering=0)
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):
            os.utime(found.fileno())  # the least recently used file is removed first
        return found

    def _open(self, key: str, url: str, content: Content) -> BinaryIO:
        spooled = self._folder / f"{key}.spooled"
        partial = self._folder / f"{key}.partial"
        while True:
            if found := self._find(key):
                return found
            make_private_folder(self._folder)
            try:
                with open(partial, "ab", opener=open_private) as lock:
                    _wait_for_writer(lock, fcntl.LOCK_EX)
                    # The writer whom we waited for has renamed or removed the file that we have locked.
                    if not _still_named(lock, partial):
                        continue
                    try:
                        if not spooled.exists():
                            return self._fill(partial, spooled, url, with_checksums(key, content()))
                    finally:
                        if _still_named(lock, partial):
                            partial.unlink()
            except _Crowded as crowded:
                with contextlib.suppress(FileNotFoundError), crowded.writer.open("rb") as other:
                    _wait_for_writer(other, fcntl.LOCK_SH)

    def _fill(self, partial: Path, spooled: Path, url: str, pieces: Iterator[bytes]) -> BinaryIO:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(partial.open("w+b"))
            written = 0
            claimed = 0
            for piece in pieces:
                note_activity()
                written += len(piece)
                if written > self._size:
                    raise too_large(url, self._size)
                if written > claimed:
                    # A claim looks at the whole folder, so each one takes some room in advance.
                    ahead = min(written // 8, _LARGEST_CLAIM)
                    claimed = min(self._size, written + ahead)
                    self._claim(partial, claimed)
                file.write(piece)
            file.truncate()
            os.fsync(file.fileno())
            with self._locked():
                partial.rename(spooled)
            on_failure.pop_all()
            return file

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with open(self._folder / "lock", "ab", opener=open_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _claim(self, own: Path, size: int) -> None:
        """Grow our file to `size`, and remove the least recently used shards to make that room."""
        with self._locked():
            kept: list[tuple[float, int, Path]] = []
            writers: dict[Path, int] = {}
            for path in self._folder.iterdir():
                if path == own or not _OWN_FILE.fullmatch(path.name):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    if path.suffix == ".spooled":
                        kept.append((status.st_mtime, status.st_size, path))
                    elif not _remove_if_abandoned(path):
                        writers[path] = status.st_size
            room = self._size - size - sum(writers.values())
            if room < 0:
                # Giving way while the folder is locked means that the last writer left always finishes.
                own.unlink()
                raise _Crowded(max(writers, key=writers.__getitem__))
            excess = sum(kept_size for _, kept_size, _ in kept) - room
            for _, kept_size, path in sorted(kept):
                if excess <= 0:
                    break
                path.unlink(missing_ok=True)
                excess -= kept_size
                self._warn_once()
            os.truncate(own, size)

    def _warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "%s is full, so compressed files may be unpacked again and again; "
                "raise spool_size, or store the data uncompressed, as in plain .tar",
                self._folder,
            )


def _wait_for_writer(partial: BinaryIO, lock: int) -> None:
    """Take the file's lock. While its writer advances, this worker must not be taken for a hung one."""
    last_write = None
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(partial, lock | fcntl.LOCK_NB)
            return
        written_at = os.fstat(partial.fileno()).st_mtime_ns
        if written_at != last_write:
            last_write = written_at
            note_activity()
        time.sleep(_POLL_SECONDS)


def _still_named(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _remove_if_abandoned(partial: Path) -> bool:
    with partial.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if _still_named(file, partial):
            partial.unlink()
        return True
