"""Finds the record that crashes or hangs a worker.

Each worker writes the name of the record that it is computing into a file that it shares with the supervisor.
When the worker dies, that record gets a *strike*. Workers refuse a record that has `STRIKES` strikes with no
success in between, so that it cannot keep killing them.

When a container runs out of memory, Kubernetes kills the supervisor too. So the file is on disk and also
holds the strikes, and the next start of the same server reads it. A clean shutdown deletes it. Its layout is:

    the strikes, as JSON padded with zeros | one `CurrentRecord` slot for each worker
"""

import contextlib
import fcntl
import json
import logging
import mmap
import os
import socket
import struct
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from batchproto.rpc import bytes_text, text_bytes
from batchserver.config.schema import Config
from batchserver.core.digests import digest_of
from batchserver.core.files import anonymous_file, cache_home, make_private_folder
from batchserver.serving.messages import Crashes, RecordName

logger = logging.getLogger(__name__)

STRIKES = 3
# Strikes expire, because the record may not be the cause: the worker may have been killed, or a disk hung.
_EXPIRES_AFTER_SECONDS = 600
_ABANDONED_AFTER_SECONDS = 30 * 24 * 3600
_SHOWN_MESSAGES = 3

# Both sizes are multiples of the page size.
_STRIKES_BYTES = 64 << 10
_SLOT_BYTES = 16 << 10
_SLOT_HEAD = struct.Struct("<dI")
"""When the work began (0 while idle), and the length of the text "dataset/record" that follows."""
_MAX_NAME_CHARACTERS = 4000


class CurrentRecord:
    """The record that one worker is computing, in shared memory. Writing it needs no system call."""

    def __init__(self, fd: int, worker: int) -> None:
        self._memory = mmap.mmap(fd, _STRIKES_BYTES + (worker + 1) * _SLOT_BYTES)
        self._start = _STRIKES_BYTES + worker * _SLOT_BYTES

    def set(self, dataset: str, record: str | None) -> None:
        text = text_bytes(f"{dataset}/{record or ''}"[:_MAX_NAME_CHARACTERS])
        data = _SLOT_HEAD.pack(time.monotonic(), len(text)) + text
        self._memory[self._start : self._start + len(data)] = data

    def clear(self) -> None:
        _SLOT_HEAD.pack_into(self._memory, self._start, 0.0, 0)

    def since(self) -> float | None:
        """Return when the work began, by the monotonic clock, or None if the worker is not computing."""
        return _SLOT_HEAD.unpack_from(self._memory, self._start)[0] or None

    def name(self) -> RecordName | None:
        return _name_in(self._memory[self._start : self._start + _SLOT_BYTES])


def _name_in(slot: bytes) -> RecordName | None:
    try:
        _, length = _SLOT_HEAD.unpack_from(slot)
        dataset, _, record = bytes_text(slot[_SLOT_HEAD.size :][:length]).partition("/")
    except (struct.error, UnicodeDecodeError):  # the worker was killed while it wrote
        return None
    return RecordName(dataset, record or None) if dataset else None


class _Strikes(NamedTuple):
    number: int
    latest_at: float
    """By the wall clock, so that it stays valid after a restart."""


class CrashLog:
    """The supervisor's record of worker deaths and strikes."""

    def __init__(self, path: Path | None, workers: int) -> None:
        """Without a `path`, the log is kept in memory and does not survive a restart."""
        self._messages: deque[tuple[float, str]] = deque(maxlen=_SHOWN_MESSAGES)
        self._strikes: dict[RecordName, _Strikes] = {}
        self._path = None
        size = _STRIKES_BYTES + workers * _SLOT_BYTES
        previous = b""
        if path:
            # The folder may be read-only, or an identical server may run beside this one.
            with contextlib.suppress(OSError):
                self.fd, previous = _take_over(path, size)
                self._path = path
        if not self._path:
            self.fd = anonymous_file()
            os.ftruncate(self.fd, size)
        self._memory = mmap.mmap(self.fd, _STRIKES_BYTES)
        self._load_previous(previous)

    def close(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._memory.close()
        os.close(self.fd)

    def add(self, message: str, culprit: RecordName | None) -> None:
        now = time.time()
        self._messages.append((now, message))
        if culprit and culprit.record:
            earlier = self._strikes.pop(culprit, _Strikes(0, now))
            self._strikes[culprit] = _Strikes(earlier.number + 1, now)
            self._save()

    def clear_strikes(self, name: RecordName) -> None:
        if self._strikes.pop(name, None):
            self._save()

    def recent(self) -> Crashes:
        self._expire_strikes()
        oldest = time.time() - _EXPIRES_AFTER_SECONDS
        return Crashes(
            messages=[message for when, message in self._messages if when > oldest],
            strikes={name: strikes.number for name, strikes in self._strikes.items()},
        )

    def _expire_strikes(self) -> None:
        oldest = time.time() - _EXPIRES_AFTER_SECONDS
        self._strikes = {name: each for name, each in self._strikes.items() if each.latest_at > oldest}

    def _save(self) -> None:
        rows = [[*name, *strikes] for name, strikes in self._strikes.items()]
        while len(text := json.dumps(rows).encode()) > _STRIKES_BYTES:
            rows = rows[(len(rows) + 1) // 2 :]
        self._memory[:] = text.ljust(_STRIKES_BYTES, b"\0")

    def _load_previous(self, previous: bytes) -> None:
        with contextlib.suppress(ValueError, TypeError):
            for dataset, record, number, latest_at in json.loads(previous[:_STRIKES_BYTES].rstrip(b"\0")):
                self._strikes[RecordName(dataset, record)] = _Strikes(int(number), float(latest_at))
        self._expire_strikes()
        self._save()
        starts = range(_STRIKES_BYTES, len(previous), _SLOT_BYTES)
        names = [_name_in(previous[start : start + _SLOT_BYTES]) for start in starts]
        for name in dict.fromkeys(filter(None, names)):
            message = f"this server was killed (out of memory?) with a worker {describe_work(name)}"
            logger.warning("before this start, %s", message)
            self.add(message, name)


def describe_work(name: RecordName) -> str:
    """Describe what a worker was doing, in words that can end a sentence."""
    if name.record:
        return f"on record {name.record!r} of {name.dataset}"
    return f"collating a batch of {name.dataset}"


def crash_file_of(config: Config) -> Path:
    """Return a path that is the same for each start of one server, but differs between replicas."""
    settings = config.server
    identity = [socket.gethostname(), settings.port, settings.index_dir, list(config.datasets)]
    return cache_home() / "crashes" / digest_of(identity)


def _take_over(path: Path, size: int) -> tuple[int, bytes]:
    """Lock the file and fill it with `size` zeros. Return its descriptor and its previous content."""
    make_private_folder(path.parent)
    for other in path.parent.iterdir():
        with contextlib.suppress(OSError):
            if other.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                other.unlink()
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        previous = file.read()
        file.seek(0)
        # Write real zeros. On a full disk, a write to a mapped sparse file would kill the process.
        file.write(bytes(size))
        file.truncate()
        return os.dup(file.fileno()), previous
