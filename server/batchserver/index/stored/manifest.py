"""The manifest: a snapshot's parts and their counts, laid out so that all workers can map and share it.

    prefix | u64 header length | header | counts | row offsets | rows | checksum

The header is JSON, padded to 8 bytes. `counts` is an int64 array of shape `[buckets, parts + 1]` with the
number of each bucket's records that lie before each part. There is a row for each part, which is the JSON
`[name, size, stamp, table]`, and `row offsets` is an int64 array of length `parts + 1`. The checksum is the
XXH3-64 of all preceding bytes. Integers are little-endian.
"""

import mmap
import os
import struct
from collections.abc import Sequence

import numpy as np
import xxhash

from batchserver.core.digests import canonical_json, digest_of
from batchserver.core.errors import ConfigError
from batchserver.core.text import load_json
from batchserver.index.stored.documents import Scan
from batchserver.index.stored.files import PREFIX, IndexFiles, UnusableFile, check_prefix
from batchserver.index.stored.tables import Bucket, Counts, bucket_from_json, bucket_order
from batchserver.sources.base import LeftOut, Part

MAX_BUCKETS = 10_000
_HEAD = struct.Struct(f"<{len(PREFIX)}sQ")
_CHECKSUM_BYTES = 8
# A smaller manifest is read into memory. Over NFS, a mapping breaks if another server replaces the file.
_MAPPED_FROM_BYTES = 4 << 20


def manifest_name(fingerprint: str) -> str:
    return f"snapshots/{fingerprint}"


def has_manifest(files: IndexFiles, fingerprint: str) -> bool:
    return files.exists(manifest_name(fingerprint))


def fingerprint_of(version: str | None, parts: Sequence[Part], scans: Sequence[Scan]) -> str:
    """Return a snapshot's fingerprint. Cursors hold it, so it is frozen.

    It includes each part's number, because that can be a class label.
    """
    rows = [
        (number, part.name, part.size, scan.table)
        for number, (part, scan) in enumerate(zip(parts, scans, strict=True))
        if scan.counts
    ]
    return digest_of([version, rows])


def encode_manifest(
    fingerprint: str, parts: Sequence[Part], scans: Sequence[Scan], left_out: LeftOut
) -> bytes:
    buckets = _buckets_of(scans)
    row_of = {bucket: row for row, bucket in enumerate(buckets)}
    counts = np.zeros((len(buckets), len(parts) + 1), "<i8")
    for number, scan in enumerate(scans, 1):
        for bucket, count in scan.counts:
            counts[row_of[bucket], number] = count
    rows = [
        canonical_json((part.name, part.size, part.stamp, scan.table)).encode()
        for part, scan in zip(parts, scans, strict=True)
    ]
    header = canonical_json(
        {"fingerprint": fingerprint, "buckets": buckets, "parts": len(parts), "left_out": left_out}
    ).encode()
    header += b" " * (-len(header) % 8)
    body = b"".join(
        [
            _HEAD.pack(PREFIX, len(header)),
            header,
            counts.cumsum(axis=1).astype("<i8").tobytes(),
            np.cumsum([0, *map(len, rows)]).astype("<i8").tobytes(),
            *rows,
        ]
    )
    return body + xxhash.xxh3_64_digest(body)


def _buckets_of(scans: Sequence[Scan]) -> list[Bucket]:
    buckets = {bucket for scan in scans for bucket, _ in scan.counts}
    if None in buckets and len(buckets) > 1:
        raise ConfigError("the pipeline gives some records a bucket and others None; give each record one")
    if len(buckets) > MAX_BUCKETS:
        raise ConfigError(
            f"the pipeline gives {len(buckets):,} buckets; round sizes to get {MAX_BUCKETS:,} at most"
        )
    return sorted(buckets, key=bucket_order)


def read_checked(files: IndexFiles, name: str, fresh: bool) -> bytes | mmap.mmap:
    data: bytes | mmap.mmap
    try:
        with open(files.open(name, fresh=fresh), "rb") as file:
            if os.fstat(file.fileno()).st_size >= _MAPPED_FROM_BYTES:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            else:
                data = file.read()
    except OSError as error:
        raise files.read_error(name, error) from error
    check_prefix(data[: len(PREFIX)])
    if xxhash.xxh3_64_digest(memoryview(data)[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        raise UnusableFile("is damaged")
    return data


class Manifest:
    """Reads a stored manifest. The constructor raises `UnusableFile` if it is missing or damaged.

    Unless `fresh` is false, a remote manifest is downloaded again, which shows that it is still stored.
    """

    def __init__(self, files: IndexFiles, fingerprint: str, *, fresh: bool = True) -> None:
        self._data = read_checked(files, manifest_name(fingerprint), fresh)
        self.checksum = self._data[-_CHECKSUM_BYTES:]

        _, header_length = _HEAD.unpack_from(self._data)
        header_end = _HEAD.size + header_length
        header = load_json(self._data[_HEAD.size : header_end])
        if header["fingerprint"] != fingerprint:
            raise UnusableFile(f"holds another snapshot, {header['fingerprint']}")
        self.left_out: LeftOut = header["left_out"]
        self.part_count: int = header["parts"]
        self.buckets = [bucket_from_json(bucket) for bucket in header["buckets"]]

        # The row offsets follow the counts, and are as long as one bucket's, so they are read as a last row.
        shape = (len(self.buckets) + 1, self.part_count + 1)
        integers = np.frombuffer(self._data, "<i8", shape[0] * shape[1], header_end).reshape(shape)
        self.records_before = integers[:-1]
        """At `[bucket, part]`, the number of the bucket's records that lie in earlier parts."""
        self._row_offsets = integers[-1]
        self._rows_start = header_end + integers.nbytes

    def part(self, number: int) -> tuple[Part, str]:
        """Return a part and the digest of its table."""
        start, end = self._row_offsets[number : number + 2].tolist()
        name, size, stamp, table = load_json(self._data[self._rows_start + start : self._rows_start + end])
        return Part(name, size, stamp), table

    def counts(self, number: int) -> Counts:
        sizes = self.records_before[:, number + 1] - self.records_before[:, number]
        return [(bucket, size) for bucket, size in zip(self.buckets, sizes.tolist(), strict=True) if size]

    def filled_parts(self) -> list[int]:
        """Return the numbers of the parts that have records. Only these have a table."""
        return np.flatnonzero(np.diff(self.records_before.sum(axis=0))).tolist()

    def encoded(self) -> bytes:
        return self._data[:]


def open_manifest(files: IndexFiles, fingerprint: str, *, fresh: bool) -> Manifest:
    """Open a manifest that must exist. Raise `ConfigError` if it is missing or damaged."""
    try:
        return Manifest(files, fingerprint, fresh=fresh)
    except UnusableFile as problem:
        if files.is_remote and not fresh:  # Perhaps only the local copy is damaged.
            return open_manifest(files, fingerprint, fresh=True)
        raise ConfigError(files.describe_problem(manifest_name(fingerprint), problem)) from None
