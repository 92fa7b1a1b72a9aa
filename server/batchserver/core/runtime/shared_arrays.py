"""Arrays that one worker of a server computes, and that all its workers then map from one temporary file.

A file is `array | XXH3-64 of the array`, and is named by the server's id and the array's key. Its writer
holds an exclusive lock, and each process that uses it holds a shared one. A file that nobody has locked is
not needed: its last user deletes it, or after a crash the next writer on the machine does. If the temporary
folder cannot be used, each process keeps its own array.
"""

import contextlib
import fcntl
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from batchserver.core.digests import digest_of

_PREFIX = "batchserver-array-"
_CHECKSUM_BYTES = 8
_RETRY_SECONDS = 0.002

_server_id = ""
_locked_files: dict[int, Path] = {}
"""The files that this process uses, by their descriptors."""


def share_within(server_id: str) -> None:
    """From now on, share arrays with the other processes that give this id."""
    global _server_id
    _server_id = server_id


def release_all() -> None:
    """Delete the files that no other process uses. A worker calls this as it exits."""
    for descriptor in list(_locked_files):
        _release(descriptor)


class SharedArrays:
    """Keeps the `keep` most recently used arrays of one kind. It is thread-safe."""

    def __init__(self, name: Any, dtype: type[np.generic], keep: int) -> None:
        """`name` is a JSON value that no other kind of array has within the server."""
        self._name = name
        self._dtype = dtype
        self._keep = keep
        self._arrays: dict[Any, np.ndarray] = {}
        self._guard = threading.Lock()
        self._computing = threading.Lock()

    def get(self, key: tuple[Any, ...], compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array, and call `compute` only if no process of the server has it."""
        if (array := self._remembered(key)) is not None:
            return array
        with self._computing:
            if (array := self._remembered(key)) is not None:
                return array
            array = self._load(key, lambda: np.ascontiguousarray(compute(), self._dtype))
            with self._guard:
                self._arrays[key] = array
                if len(self._arrays) > self._keep:
                    del self._arrays[next(iter(self._arrays))]
            return array

    def _remembered(self, key: tuple[Any, ...]) -> np.ndarray | None:
        with self._guard:
            if key in self._arrays:
                self._arrays[key] = self._arrays.pop(key)
            return self._arrays.get(key)

    def _load(self, key: tuple[Any, ...], compute: Callable[[], np.ndarray]) -> np.ndarray:
        descriptor = _open(_PREFIX + digest_of([_server_id, self._name, key])) if _server_id else None
        if descriptor is None:
            return compute()
        computed = None
        try:
            while (mapping := _mapped_if_complete(descriptor)) is None:
                if computed is not None:  # It could not be written.
                    return computed
                if not _try_to_lock_alone(descriptor):
                    time.sleep(_RETRY_SECONDS)
                elif not _is_complete(_mapping_of(descriptor)):
                    computed = compute()
                    _write(descriptor, computed)
            weakref.finalize(mapping, _release, descriptor)
            descriptor = None
            return np.frombuffer(memoryview(mapping)[:-_CHECKSUM_BYTES], self._dtype)
        finally:
            if descriptor is not None:
                _release(descriptor)


def _open(name: str) -> int | None:
    """Return None unless the file is this user's own, and can be locked."""
    try:
        path = Path(tempfile.gettempdir(), name)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_uid == os.geteuid():
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            _locked_files[descriptor] = path
            return descriptor
    os.close(descriptor)
    return None


def _mapped_if_complete(descriptor: int) -> mmap.mmap | None:
    """Wait for any writer. The shared lock is kept only if a mapping is returned."""
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    mapping = _mapping_of(descriptor)
    if _is_complete(mapping):
        return mapping
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return None


def _mapping_of(descriptor: int) -> mmap.mmap | None:
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) if os.fstat(descriptor).st_size else None


def _is_complete(mapping: mmap.mmap | None) -> bool:
    if mapping is None:
        return False
    return xxhash.xxh3_64_digest(memoryview(mapping)[:-_CHECKSUM_BYTES]) == mapping[-_CHECKSUM_BYTES:]


def _try_to_lock_alone(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _write(descriptor: int, array: np.ndarray) -> None:
    for path in _locked_files[descriptor].parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            other = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            # An empty file may be one that its writer is about to lock.
            _close(other, path if os.fstat(other).st_size else None)
    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as file:
        file.seek(0)
        file.truncate()
        file.writelines([array.data, xxhash.xxh3_64_digest(array.data)])


def _release(descriptor: int) -> None:
    if path := _locked_files.pop(descriptor, None):
        _close(descriptor, path)


def _close(descriptor: int, path: Path | None) -> None:
    """Close a file, and delete it if no other process has a lock on it."""
    with contextlib.suppress(OSError):
        # A mapping has a duplicate of the descriptor, so closing alone would not end the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        if path and _try_to_lock_alone(descriptor):
            path.unlink()
    os.close(descriptor)
