"""Helpers for files: the cache folder, private and atomic writes, temporary files, and a seekable reader.

Caches, spools and indexes hold copies of users' data, so only their owner may use them, whatever the umask.
The exception is a setgid folder, which is the usual way to share files: inside one, the group gets the same
permissions as it has on the folder.
"""

import contextlib
import io
import os
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from batchproto.memfd import memfd_create
from batchserver.core.errors import ConfigError


def cache_home() -> Path:
    """Return the default folder for data that the server can rebuild, such as indexes."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchserver"


def make_private_folder(folder: Path) -> None:
    """Create a folder and its missing parents as private. Existing folders keep their permissions."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        try:
            folder.mkdir(0o700)
        except FileExistsError:
            if not folder.is_dir():
                raise
        else:
            _restrict(folder, folder.parent, 0o777)


def open_private(path: str | Path, flags: int) -> int:
    """Like `os.open`, but makes the file private, even an existing one. It can be the `opener` of `open`."""
    descriptor = os.open(path, flags, 0o600)
    _restrict(descriptor, Path(path).parent, 0o666)
    return descriptor


def _restrict(file: int | Path, folder: Path, most: int) -> None:
    """Set private permissions on a file in `folder`. `most` masks the permission bits that it may get."""
    # Only the owner can change a mode, and some file systems have none.
    with contextlib.suppress(OSError):
        folder_mode = folder.stat().st_mode
        mode = most & (stat.S_IRWXU | (folder_mode & stat.S_IRWXG if folder_mode & stat.S_ISGID else 0))
        current = os.stat(file).st_mode
        if current & 0o777 != mode:
            os.chmod(file, mode | (current & stat.S_ISGID))


def write_atomically(
    path: Path, pieces: Iterable[bytes], *, durable: bool = False, private: bool = True
) -> None:
    """Write a file so that readers see all of it or none. Missing folders are created.

    With `durable`, the bytes reach the disk before the name does, so a power cut leaves no empty file.
    Without `private`, the umask decides who may read it.
    """
    if private:
        make_private_folder(path.parent)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb", opener=open_private if private else None) as file:
            file.writelines(pieces)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def anonymous_file() -> int:
    """Return the descriptor of a nameless file that child processes can share. The last close frees it."""
    with contextlib.suppress(OSError):
        return memfd_create("batchserver")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SeekableReader(io.RawIOBase):
    """A read-only file of `size` bytes over anything that can be read by range. Implement `read_range`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._position = 0

    def read_range(self, start: int, end: int) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("cannot seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self.size)

    def _take(self, most: int) -> bytes:
        end = min(self._position + most, self.size)
        if end <= self._position:
            return b""
        data = self.read_range(self._position, end)
        self._position += len(data)
        return data


_IN_MEMORY_BYTES = 8 << 20


class ScratchFile(tempfile.SpooledTemporaryFile[bytes]):
    """A file that stays in memory while it is small, and then moves to the temporary folder.

    If that folder is full or cannot be written, `write` and `seek` raise a `ConfigError` that names it.
    """

    def __init__(self) -> None:
        super().__init__(_IN_MEMORY_BYTES)

    def write(self, data: bytes) -> int:  # type: ignore[override]
        try:
            return super().write(data)
        except OSError as error:
            raise _unusable_folder(error) from None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return super().seek(offset, whence)  # This writes what is still buffered.
        except OSError as error:
            raise _unusable_folder(error) from None

    def close(self) -> None:
        # Closing also writes buffered data, which is no longer needed.
        with contextlib.suppress(OSError):
            super().close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def _unusable_folder(error: OSError) -> ConfigError:
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    return ConfigError(
        f"cannot write a temporary file in {folder}: {error.strerror or error}; "
        "free some space there, or set the environment variable TMPDIR to a larger folder"
    )


def open_ranges(
    size: int, read: Callable[[int, int], bytes], buffer_size: int = io.DEFAULT_BUFFER_SIZE
) -> BinaryIO:
    """Return a buffered, seekable file of `size` bytes, which gets its data from `read(start, end)`."""
    return io.BufferedReader(_FunctionReader(size, read), buffer_size)


class _FunctionReader(SeekableReader):
    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        super().__init__(size)
        self._read = read

    def read_range(self, start: int, end: int) -> bytes:
        return self._read(start, end)
