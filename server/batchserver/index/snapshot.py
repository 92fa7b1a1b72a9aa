"""A stored index, open for reading."""

import contextlib
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from batchserver.errors import SourceChanged
from batchserver.index.files import IndexFiles, Unusable
from batchserver.index.manifest import Manifest
from batchserver.index.scanning import LeftOut
from batchserver.index.tables import BLOCK_RECORDS, Bucket, Table, table_name
from batchserver.sources.base import Entry

OPEN_TABLES = 32
_CACHED_PARTS = 1024
_CONCURRENT_FETCHES = 32


class Snapshot:
    """Records are numbered bucket by bucket, and in the source's order within a bucket. Thread-safe."""

    def __init__(self, files: IndexFiles, manifest: Manifest, left_out: LeftOut) -> None:
        self.fingerprint = manifest.fingerprint
        self.buckets: list[tuple[int, ...]] = [bucket for bucket in manifest.buckets if bucket is not None]
        """Sorted; empty if the records have no buckets."""
        self.bucket_sizes: list[int] = manifest.records_before[:, -1].tolist()
        """One entry, the length, if the records have no buckets."""
        self.left_out: LeftOut = {reason: (count, names) for reason, (count, names) in left_out.items()}
        """For each reason, how often it arose and the first few culprits."""
        self._files = files
        self._manifest = manifest
        self._bucket_starts = [0, *accumulate(self.bucket_sizes)]
        self._part = lru_cache(_CACHED_PARTS)(manifest.part)
        self._table = lru_cache(OPEN_TABLES)(partial(Table, files))

    def __len__(self) -> int:
        return self._bucket_starts[-1]

    def entries(self, numbers: Sequence[int]) -> list[Entry]:
        places = [self._place(int(number)) for number in numbers]
        if self._files.is_remote:
            self._fetch({self._part(part_number)[1] for _, part_number, _ in places})
        blocks: dict[tuple[Bucket, int, int], list[Any]] = {}
        entries = []
        for bucket, part_number, within in places:
            part, digest = self._part(part_number)
            block_number, row = divmod(within, BLOCK_RECORDS)
            key = (bucket, part_number, block_number)
            if key not in blocks:
                blocks[key] = self._block(digest, bucket, block_number)
            entries.append(Entry(part, part_number, *blocks[key][row]))
        return entries

    def _place(self, number: int) -> tuple[Bucket, int, int]:
        """A record's bucket, its part, and its number among that part's records of that bucket."""
        if not 0 <= number < len(self):
            raise IndexError(f"there is no record {number} among {len(self)}")
        row = bisect_right(self._bucket_starts, number) - 1
        number -= self._bucket_starts[row]
        before = self._manifest.records_before[row]
        part_number = int(before.searchsorted(number, "right")) - 1
        return self._manifest.buckets[row], part_number, number - int(before[part_number])

    def _fetch(self, digests: set[str]) -> None:
        absent = [name for name in map(table_name, digests) if not self._files.is_at_hand(name)]
        if len(absent) > 1:
            # A missing table is reported when it is read.
            with ThreadPoolExecutor(_CONCURRENT_FETCHES) as pool, contextlib.suppress(Unusable):
                list(pool.map(self._files.path, absent))

    def _block(self, digest: str, bucket: Bucket, number: int) -> list[Any]:
        try:
            return self._table(digest).block(bucket, number)
        except (Unusable, OSError):
            # The file may have been replaced since it was opened, or only the local copy may be damaged.
            self._table.cache_clear()
        try:
            return Table(self._files, digest, fresh=True).block(bucket, number)
        except Unusable as problem:
            raise SourceChanged(self._files.complaint(table_name(digest), problem)) from None
        except OSError as error:
            raise self._files.read_error(table_name(digest), error) from error
