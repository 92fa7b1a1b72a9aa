"""Reads the disk caches of releases 0.1.0 and 0.2.0, which have format 1. They are never written to.

    u64 end of the data | slots of three u64: key, offset, length | blobs

A blob is `u64 length of the header | header | buffers | checksum`, with the header and each buffer padded to
16 bytes. The checksum is the XXH3-64 of the rest, seeded by the key.

An entry does not record what it was made from. It is therefore used only if neither the record's files nor
the user's code were modified after the cache file was.
"""

import os
import struct

import numpy as np
import xxhash

from batchproto import batch_pb2 as pb
from batchserver.core.errors import BadRecord
from batchserver.datasets.addressing import Pick
from batchserver.datasets.cache.entries import Origin, Prepared, Rendered, buffers_in, decoded
from batchserver.datasets.cache.file import PROBES, CacheFile, windows
from batchserver.datasets.cache.folder import CacheFolder
from batchserver.datasets.cache.prepared import Hit, PreparedCache
from batchserver.datasets.cache.user_code import CodeVersion
from batchserver.datasets.records.source_files import FileVersions
from batchserver.formats.arrays import require_finite

_U64 = struct.Struct("<Q")
_SLOT = struct.Struct("<QQQ")
_ALIGNMENT = 16


def open_with_format_1(
    file: CacheFile, folder: CacheFolder, code: CodeVersion, old_digest: str
) -> PreparedCache | None:
    """Return a cache that also reads the file of format 1, or None if the folder has no usable one."""
    path = folder.path_of(old_digest)
    if os.access(path, os.R_OK) and code.modified_ns <= path.stat().st_mtime_ns:
        return _CacheWithFormat1(file, folder, code.digest, folder.open(old_digest, os.O_RDONLY))
    return None


class _CacheWithFormat1(PreparedCache):
    """Looks in the old file for the entries that the current file lacks. It owns the descriptor `old_fd`."""

    def __init__(self, file: CacheFile, folder: CacheFolder, code: int, old_fd: int) -> None:
        super().__init__(file, folder, code)
        self._old_file = os.fdopen(old_fd, "rb", buffering=0)
        self._fd = old_fd
        self._modified_ns = os.fstat(old_fd).st_mtime_ns
        self._verified: dict[str, bytearray] = {}
        """For each snapshot of each source, a flag for each record. The old file has no room for these."""

    def close(self) -> None:
        super().close()
        self._old_file.close()

    def _get_elsewhere(self, pick: Pick, key: int) -> Hit | None:
        prepared = self._read(key)
        if prepared is None:
            return None
        is_verified = pick.source.files is None or self._flags_of(pick)[pick.number] == 1
        return Hit(prepared, is_verified, Origin(), slot=None)

    def _was_made_from(self, hit: Hit, version: FileVersions) -> bool:
        if hit.slot:
            return super()._was_made_from(hit, version)
        try:
            # Those releases cached NaNs and infinities, which now make a record bad.
            require_finite(hit.prepared.value, "it")
        except BadRecord:
            return False
        return version.modified_ns is not None and version.modified_ns <= self._modified_ns

    def _mark_verified(self, pick: Pick, hit: Hit, opened_ns: int) -> None:
        if hit.slot:
            super()._mark_verified(pick, hit, opened_ns)
        else:
            self._flags_of(pick)[pick.number] = 1

    def _flags_of(self, pick: Pick) -> bytearray:
        name = pick.source.name + pick.source.fingerprint
        if name not in self._verified:
            self._verified[name] = bytearray(pick.source.count)
        return self._verified[name]

    def _read(self, key: int) -> Prepared | None:
        offset, length = self._locate(key)
        if not 2 * _U64.size <= length <= self.file.size - offset:
            return None
        blob = np.empty(length, np.uint8)
        if os.preadv(self._fd, [blob.data], offset) != length:
            return None
        if xxhash.xxh3_64_digest(blob.data[: -_U64.size], key) != blob[-_U64.size :].tobytes():
            return None
        end = _U64.size + _U64.unpack_from(blob.data)[0]
        header = pb.Header.FromString(blob[_U64.size : end].tobytes())
        # The header's data warnings are dropped, because they describe the behaviour of the older release.
        name, metadata, value, pictures = decoded(header, buffers_in(blob, header, end, _ALIGNMENT))
        sizes = {key: value[key].shape[1::-1] for key in pictures}
        return Prepared(name, metadata, Rendered(value, sizes).with_pictures(), cached_bytes=length)

    def _locate(self, key: int) -> tuple[int, int]:
        """Return the blob's offset and length. Both formats have the same size and number of slots."""
        window_bytes = PROBES * _SLOT.size
        for first in windows(key, self.file.slots):
            window = os.pread(self._fd, window_bytes, _U64.size + first * _SLOT.size)
            for held, offset, length in _SLOT.iter_unpack(window.ljust(window_bytes, b"\0")):
                if held in (0, key):
                    return offset, length if held else 0
        return 0, 0
