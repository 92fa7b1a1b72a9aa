"""Manages the cache files in a `cache.dir`.

Each is named `DATASET.DIGEST.cache`, where the digest is of the records and the settings. A process holds a
shared lock on every cache that it has open. Only `batchserver warm --prune` deletes one, since a cache that
this config does not use may have taken hours to fill for another.
"""

import contextlib
import fcntl
import math
import os
from collections.abc import Iterator
from pathlib import Path

from batchserver.core.errors import ConfigError
from batchserver.core.files import make_private_folder, open_private

_DIGEST_PATTERN = "[0-9a-f]" * 32


class CacheFolder:
    """The caches of one dataset name."""

    def __init__(self, folder: str, dataset: str) -> None:
        self._folder = Path(os.path.expanduser(folder))
        self._dataset = dataset
        self._opened: set[Path] = set()

    def path_of(self, digest: str) -> Path:
        return self._folder / f"{self._dataset}.{digest}.cache"

    def open(self, digest: str, flags: int) -> int:
        path = self.path_of(digest)
        try:
            make_private_folder(self._folder)
            fd = open_private(path, flags)
            fcntl.flock(fd, fcntl.LOCK_SH)
        except OSError as error:
            raise ConfigError(
                f"datasets.{self._dataset}.cache.dir: cannot use {path}: {error.strerror}; choose a folder "
                "on a local disk that is your own, or that is shared with your group by `chmod g+rwxs`"
            ) from None
        self._opened.add(path)
        return fd

    def describe_unused(self) -> str | None:
        """Return a message that names the unused caches and how to delete them, if there are any."""
        files = [f"{path} ({format_size(size)})" for path, size in self._unused()]
        if not files:
            return None
        return (
            f"these caches of {self._dataset} are for other data or settings, and `batchserver warm --prune` "
            f"deletes them: {', '.join(files)}"
        )

    def prune(self) -> Iterator[tuple[Path, int]]:
        """Delete the unused caches, and yield the path and size of each."""
        for path, size in self._unused():
            try:
                path.unlink()
            except OSError as error:
                raise ConfigError(f"cannot delete {path}: {error.strerror}; check its permissions") from None
            yield path, size

    def _unused(self) -> Iterator[tuple[Path, int]]:
        """Yield the caches that no process has open. Each stays locked until the next is requested."""
        for path in sorted(set(self._folder.glob(f"{self._dataset}.{_DIGEST_PATTERN}.cache")) - self._opened):
            with contextlib.suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield path, os.fstat(file.fileno()).st_size


def format_size(count: float) -> str:
    """Format a number of bytes as a config would spell it, rounded up."""
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6)
    return f"{math.ceil(10 * count / scale) / 10:g}{unit}"
