"""The manifest of a snapshot, laid out to be mapped and shared by all workers.

    prefix | u64 header length | header | counts | row offsets | rows | checksum

The header is JSON, padded to 8 bytes. `counts` is int64 `[buckets, parts + 1]`: each bucket's records before
each part. `row offsets` is int64 `[parts + 1]`, and a row is the JSON `[name, size, stamp, table]`. The
checksum is the XXH3-64 of all before it. Integers are little-endian.
"""

import mmap
import os
import struct
from collections.abc import Sequence

import numpy as np
import xxhash

from batchserver.core.errors import ConfigError
from batchserver.index.files import (
    PREFIX,
    IndexFiles,
    Unusable,
    canonical_json,
    check_prefix,
    digest_of,
    parse_json,
)
from batchserver.index.scanning import LeftOut, Scan
from batchserver.index.tables import Bucket, Counts
from batchserver.sources.base import Part

MAX_BUCKETS = 10_000
_HEAD = struct.Struct(f"<{len(PREFIX)}sQ")
_CHECKSUM_BYTES = 8
# A small manifest is copied: over NFS, a mapping dies when a racing replica replaces the file.
_MAPPED_FROM_BYTES = 4 << 20


def manifest_name(fingerprint: str) -> str:
    return f"snapshots/{fingerprint}"


def fingerprint_of(version: str | None, parts: Sequence[Part], scans: Sequence[Scan]) -> str:
    """Cursors hold it, so it is frozen. A part's number is in it because it can be a class label."""
    rows = [
        (number, part.name, part.size, scan.table)
        for number, (part, scan) in enumerate(zip(parts, scans, strict=True))
        if scan.counts
    ]
    return digest_of([version, rows])


def encode_manifest(
    fingerprint: str, parts: Sequence[Part], scans: Sequence[Scan], left_out: LeftOut
) -> bytes:
    found = {bucket for scan in scans for bucket, _ in scan.counts}
    if None in found and len(found) > 1:
        raise ConfigError("the pipeline gives some records a bucket and others None; give each record one")
    if len(found) > MAX_BUCKETS:
        raise ConfigError(
            f"the pipeline gives {len(found):,} buckets; round sizes to get {MAX_BUCKETS:,} at most"
        )
    buckets = {bucket: row for row, bucket in enumerate(sorted(found, key=lambda bucket: bucket or ()))}
    counts = np.zeros((len(buckets), len(parts) + 1), "<i8")
    for number, scan in enumerate(scans, 1):
        for bucket, count in scan.counts:
            counts[buckets[bucket], number] = count
    rows = [
        canonical_json((part.name, part.size, part.stamp, scan.table)).encode()
        for part, scan in zip(parts, scans, strict=True)
    ]
    header = canonical_json(
        {"fingerprint": fingerprint, "buckets": list(buckets), "parts": len(parts), "left_out": left_out}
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


class Manifest:
    def __init__(self, files: IndexFiles, fingerprint: str, *, fresh: bool = False) -> None:
        name = manifest_name(fingerprint)
        self._data: bytes | mmap.mmap
        try:
            with open(files.open(name, fresh=fresh), "rb") as file:
                mapped = os.fstat(file.fileno()).st_size >= _MAPPED_FROM_BYTES
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else file.read()
        except OSError as error:
            raise files.read_error(name, error) from error
        data = self._data
        check_prefix(data[: len(PREFIX)])
        self.checksum = data[-_CHECKSUM_BYTES:]
        if xxhash.xxh3_64_digest(memoryview(data)[:-_CHECKSUM_BYTES]) != self.checksum:
            raise Unusable("is damaged")
        start = _HEAD.size + _HEAD.unpack_from(data)[1]
        header = parse_json(data[_HEAD.size : start])
        if header["fingerprint"] != fingerprint:
            raise Unusable(f"holds another snapshot, {header['fingerprint']}")
        self.fingerprint = fingerprint
        self.left_out: LeftOut = header["left_out"]
        self.part_count: int = header["parts"]
        self.buckets: list[Bucket] = [None if b is None else tuple(b) for b in header["buckets"]]
        shape = (len(self.buckets) + 1, self.part_count + 1)
        integers = np.frombuffer(data, "<i8", shape[0] * shape[1], start).reshape(shape)
        self.records_before, self._row_offsets = integers[:-1], integers[-1]
        self._rows_start = start + integers.nbytes

    def part(self, number: int) -> tuple[Part, str]:
        """A part, and the digest of its table."""
        start, end = self._row_offsets[number : number + 2].tolist()
        name, size, stamp, table = parse_json(self._data[self._rows_start + start : self._rows_start + end])
        return Part(name, size, stamp), table

    def counts(self, number: int) -> Counts:
        sizes = self.records_before[:, number + 1] - self.records_before[:, number]
        return [(bucket, size) for bucket, size in zip(self.buckets, sizes.tolist(), strict=True) if size]
