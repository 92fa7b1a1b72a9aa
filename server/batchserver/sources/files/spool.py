"""The spool: a size-limited folder of unpacked files, shared by the threads and processes of a machine.

Compressed shards and some columns cannot be read at random, so they are unpacked here once.

- A writer creates `KEY.partial` and holds a lock on it. An unlocked partial file was left by a killed
  process. When the file is complete, the writer renames it to `KEY.spooled`.
- A writer reserves space by growing its file before it writes, while it holds the folder's lock. It removes
  the least recently used files to make room. Readers keep their file open, so a removal does not affect them.
- Every read is verified by checksums (`core/checked_files.py`). A file that fails is unpacked again, as is
  a file from release 0.2.0, which has no checksums.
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
_MAX_RESERVED_AHEAD = 64 << 20
_POLL_SECONDS = 0.01

T = TypeVar("T")
Unpack = Callable[[], Iterator[bytes]]


class _SpaceReserved(Exception):
    """Other writers have reserved the space. `writer` is the largest of their files."""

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
        """Return the spool for a source's `spool_dir` and `spool_size` keys."""
        return cls(Path(os.path.expanduser(spool_dir or cache_home() / "spool")), size)

    def read(self, key: str, url: str, unpack: Unpack, reader: Callable[[SpooledFile], T]) -> T:
        """Call `reader` on the file stored under `key` (32 hex digits). `url` names the original in errors.

        The file is written from `unpack()` if it is missing or damaged, so `reader` may be called twice.
        """
        try:
            for _ in range(2):
                with self._open(key, url, unpack) as file:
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
            if _is_still_at(file, path):  # Another reader may have replaced it already.
                path.unlink()

    def _find(self, key: str) -> BinaryIO | None:
        try:
            found = (self._folder / f"{key}.spooled").open("rb", buffering=0)
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):
            os.utime(found.fileno())  # Eviction goes by this time.
        return found

    def _open(self, key: str, url: str, unpack: Unpack) -> BinaryIO:
        spooled = self._folder / f"{key}.spooled"
        partial = self._folder / f"{key}.partial"
        while True:
            if found := self._find(key):
                return found
            make_private_folder(self._folder)
            try:
                with open(partial, "ab", opener=open_private) as lock:
                    _wait_for_writer(lock, fcntl.LOCK_EX)
                    # While we waited for the lock, the previous writer renamed or removed this file.
                    if not _is_still_at(lock, partial):
                        continue
                    try:
                        if not spooled.exists():
                            return self._fill(partial, spooled, url, with_checksums(key, unpack()))
                    finally:
                        if _is_still_at(lock, partial):
                            partial.unlink()
            except _SpaceReserved as reserved:
                with contextlib.suppress(FileNotFoundError), reserved.writer.open("rb") as other:
                    _wait_for_writer(other, fcntl.LOCK_SH)

    def _fill(self, partial: Path, spooled: Path, url: str, pieces: Iterator[bytes]) -> BinaryIO:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(partial.open("w+b"))
            written = 0
            reserved = 0
            for piece in pieces:
                note_activity()
                written += len(piece)
                if written > self._size:
                    raise too_large(url, self._size)
                if written > reserved:
                    # Each reservation lists the whole folder, so reserve some space in advance.
                    ahead = min(written // 8, _MAX_RESERVED_AHEAD)
                    reserved = min(self._size, written + ahead)
                    self._reserve(partial, reserved)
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

    def _reserve(self, own: Path, size: int) -> None:
        """Grow the file `own` to `size`, and remove the least recently used files to make room."""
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
                # Give up while the folder is still locked, so that two writers never both give up.
                own.unlink()
                raise _SpaceReserved(max(writers, key=writers.__getitem__))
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
    """Take the file's lock. Report activity while its writer progresses, so as not to appear hung."""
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


def _is_still_at(file: BinaryIO, path: Path) -> bool:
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
        if _is_still_at(file, partial):
            partial.unlink()
        return True
