"""A disk cache of models' outputs, shared by workers and kept across restarts.

An entry that is missing, damaged or cannot be written is simply computed again.
"""

import io
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from batchserver.core.files import write_atomically

log = logging.getLogger(__name__)
_CHECKSUM_BYTES = 16


class EncodingCache:
    """Each entry is one file: a checksum of the entry's name and content, followed by `.npy` data."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._warned = False

    def get(self, key: bytes, encode: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array stored under `key`. If there is none, call `encode` and store its result."""
        name = xxhash.xxh3_128_hexdigest(key)
        path = self._folder / name[:2] / name
        with suppress(OSError):
            entry = path.read_bytes()
            checksum = entry[:_CHECKSUM_BYTES]
            content = entry[_CHECKSUM_BYTES:]
            if checksum == _checksum(name, content):
                return np.load(io.BytesIO(content), allow_pickle=False)
        array = encode()
        self._store(path, array)
        return array

    def _store(self, path: Path, array: np.ndarray) -> None:
        file = io.BytesIO()
        np.save(file, array, allow_pickle=False)
        content = file.getvalue()
        try:
            write_atomically(path, [_checksum(path.name, content), content])
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning(
                    "cannot store encodings in %s (%s), so they will be computed again; "
                    "free some space or change encoding_cache_dir",
                    self._folder,
                    error.strerror,
                )


def _checksum(name: str, content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + content)
