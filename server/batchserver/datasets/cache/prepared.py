"""What `Pipeline.prepare` gave for each record, kept in memory or on disk.

An entry is encoded as a batch is on the wire, with the header and each buffer padded to 16 bytes:

    u64 length of the header | header | buffers

The header also holds the doubts that arose while the record was prepared, so a hit reports what a miss does.
"""

import contextlib
import fcntl
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from batchproto import batch_pb2 as pb
from batchproto.decoding import decode, elements, pixels_of, plain_tensor
from batchproto.doubts import Doubt, Doubts
from batchproto.encoding import encode
from batchproto.errors import Unsendable
from batchproto.values import Constant
from batchserver.config.schema import CacheSettings
from batchserver.core.digests import digest_of
from batchserver.core.errors import ConfigError
from batchserver.core.files import anonymous_file
from batchserver.datasets.addressing import Pick
from batchserver.datasets.cache.file import CacheFile, Usage
from batchserver.pipelines.base import Deferred

FORMAT = 1
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 16


@dataclass(frozen=True)
class Prepared:
    name: str
    metadata: dict[str, Any]
    value: Any
    doubts: tuple[Doubt, ...] = ()
    """What `prepare` noted. Set only where it ran apart from `sample`, as for a cache hit."""
    cached_bytes: int = 0
    """For a cache hit, the memory that it holds."""


class PreparedCache:
    def __init__(self, name: str, settings: CacheSettings, recipe: Any, records: int, fd: int | None) -> None:
        """`recipe` is all that decides the content. `fd` is memory shared with other workers."""
        if settings.dir:
            fd = _open_on_disk(settings.dir, name, digest_of([FORMAT, recipe, records, settings.size]))
        elif fd is None:
            fd = anonymous_file()
        self._file = CacheFile(fd, settings.size, records)

    @property
    def has_room(self) -> bool:
        return self._file.has_room

    @property
    def failure(self) -> str | None:
        return self._file.failure

    def usage(self) -> Usage:
        return self._file.usage()

    def size_for(self, records: int) -> int:
        return self._file.size_for(records)

    def holds(self, pick: Pick) -> bool:
        return self._file.holds(_key(pick))

    def close(self) -> None:
        self._file.close()

    def get(self, pick: Pick) -> Prepared | None:
        blob = self._file.get(_key(pick))
        return None if blob is None else _unpack(blob)

    def keep(self, pick: Pick, prepared: Prepared, doubts: Doubts) -> Prepared:
        """Store it if there is room. Returns what to go on with, so that pictures are rendered only once.

        `doubts` is the record's tally, which rendering may still add to.
        """
        if not self._file.has_room:
            return prepared
        value, pictures = _render_pictures(prepared.value)
        try:
            self._file.put(_key(pick), _pack(prepared, value, pictures, doubts))
        except Unsendable as error:
            self._file.give_up(error)
        return Prepared(prepared.name, prepared.metadata, _wrap_pictures(value, pictures))


def _key(pick: Pick) -> int:
    # Two sources of a mixture may have one fingerprint: a list of files has the same under any root.
    text = f"{pick.source.name}{pick.source.fingerprint}/{pick.number}"
    return xxhash.xxh3_64_intdigest(text.encode()) or 1  # 0 marks an empty slot


def _render_pictures(value: Any) -> tuple[Any, list[Any]]:
    """The value with pixels in place of its pictures, and the keys that held them."""
    # Imported late, so that a server without a cache loads no image code.
    from batchserver.imaging import Picture

    if type(value) is not dict:
        return value, []
    rendered = {key: item.pixels() for key, item in value.items() if isinstance(item, Picture)}
    deferred = {key: item.lazy.pixels() for key, item in value.items() if isinstance(item, Deferred)}
    return {**value, **rendered, **deferred}, list(rendered)


def _wrap_pictures(value: Any, keys: list[Any]) -> Any:
    from batchserver.imaging import Picture

    return {**value, **{key: Picture.of(value[key]) for key in keys}} if keys else value


def _pack(prepared: Prepared, value: Any, pictures: list[Any], doubts: Doubts) -> bytes:
    header = pb.Header(doubts=[doubt.to_message() for doubt in doubts])
    content = (prepared.name, prepared.metadata, value, pictures)
    buffers = encode(content, header.batch, encodings=[pb.ENCODING_PIXELS], path="what `prepare` gave")
    header.buffer_sizes[:] = [buffer.nbytes for buffer in buffers]
    head = header.SerializeToString()
    pieces: list[bytes | memoryview] = []
    for piece in (memoryview(_LENGTH.pack(len(head)) + head), *(buffer.data for buffer in buffers)):
        pieces += [piece, bytes(-len(piece) % _ALIGNMENT)]
    return b"".join(pieces)


def _unpack(blob: np.ndarray) -> Prepared:
    end = _LENGTH.size + _LENGTH.unpack_from(blob.data)[0]
    header = pb.Header.FromString(blob[_LENGTH.size : end].tobytes())
    buffers = []
    for size in header.buffer_sizes:
        start = end + -end % _ALIGNMENT
        end = start + size
        buffers.append(blob[start:end])
    name, metadata, value, pictures = decode(header.batch, buffers, _as_prepared)
    doubts = tuple(map(Doubt.from_message, header.doubts))
    return Prepared(name, metadata, _wrap_pictures(value, pictures), doubts, blob.nbytes)


def _as_prepared(spec: pb.Array, buffer: np.ndarray | None) -> Any:
    if spec.HasField("pixels"):
        return pixels_of(spec, buffer)
    return Constant(elements(spec, buffer)) if spec.constant else plain_tensor(spec, buffer)


def _open_on_disk(folder: str, name: str, digest: str) -> int:
    path = Path(os.path.expanduser(folder)) / f"{name}.{digest}.cache"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        fcntl.flock(fd, fcntl.LOCK_SH)
    except OSError as error:
        raise ConfigError(
            f"datasets.{name}.cache.dir: cannot use {path}: {error.strerror}; choose a folder on a local disk"
        ) from None
    # The dataset's caches of other data or settings would break the bound on size.
    for other in path.parent.glob(f"{name}.{'[0-9a-f]' * len(digest)}.cache"):
        if other != path:
            _remove_unless_in_use(other)
    return fd


def _remove_unless_in_use(path: Path) -> None:
    """A server holds a shared lock on its cache for as long as it runs."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
