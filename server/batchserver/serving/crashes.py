"""Finding the record that kills a worker, or hangs it."""

import mmap
import os
import struct
import time
from collections import deque
from typing import Any

from batchproto.rpc import text_bytes

STRIKES = 3
# A record may have been unlucky: in a worker that was killed from outside, or on a disk that hung.
_FORGIVEN_AFTER_SECONDS = 600
_HEAD = struct.Struct("<dI")
_MARK_BYTES = 4096


class Mark:
    """What a worker is working on, in memory that outlives it."""

    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, _MARK_BYTES)
        self._memory = mmap.mmap(fd, _MARK_BYTES)

    def set(self, dataset: str, record: str) -> None:
        text = text_bytes(f"{dataset}/{record}")[: _MARK_BYTES - _HEAD.size]
        self._memory[: _HEAD.size + len(text)] = _HEAD.pack(time.monotonic(), len(text)) + text

    def clear(self) -> None:
        _HEAD.pack_into(self._memory, 0, 0.0, 0)

    def read(self) -> tuple[float, str, str]:
        """Since when (0 if idle), the dataset, and the record (empty while collating)."""
        since, length = _HEAD.unpack_from(self._memory)
        dataset, _, record = self._memory[_HEAD.size :][:length].decode(errors="replace").partition("/")
        return since, dataset, record


class CrashLog:
    """The supervisor's list of deaths. Workers refuse a record with `STRIKES` and no success in between."""

    def __init__(self) -> None:
        self._latest: deque[tuple[float, str]] = deque(maxlen=3)
        self._strikes: dict[tuple[str, str], tuple[int, float]] = {}

    def add(self, message: str, dataset: str, record: str) -> None:
        self._latest.append((time.monotonic(), message))
        if record:
            strikes, _ = self._strikes.get((dataset, record), (0, 0.0))
            self._strikes[dataset, record] = strikes + 1, time.monotonic()

    def acquit(self, dataset: str, record: str) -> None:
        self._strikes.pop((dataset, record), None)

    def summary(self) -> dict[str, Any]:
        oldest = time.monotonic() - _FORGIVEN_AFTER_SECONDS
        self._strikes = {key: entry for key, entry in self._strikes.items() if entry[1] > oldest}
        return {
            "messages": [message for when, message in self._latest if when > oldest],
            "suspects": [[*key, strikes] for key, (strikes, _) in self._strikes.items()],
        }
