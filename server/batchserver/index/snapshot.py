"""A stored index, open for reading."""

import contextlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from batchserver.core.errors import SourceChanged
from batchserver.index.files import IndexFiles, Unusable
from batchserver.index.manifest import Manifest
from batchserver.index.scanning import LeftOut
from batchserver.index.tables import BLOCK_RECORDS, BlockPlace, Bucket, Table, table_name
from batchserver.sources.base import Entry

_CACHED_PARTS = 2048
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
        self._table = lru_cache(_CACHED_PARTS)(partial(Table, files))

    def __len__(self) -> int:
        return self._bucket_starts[-1]

    def entries(self, numbers: Sequence[int]) -> list[Entry]:
        wanted: dict[int, dict[BlockPlace, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        for slot, number in enumerate(numbers):
            bucket, part_number, within = self._place(int(number))
            block_number, row = divmod(within, BLOCK_RECORDS)
            wanted[part_number][bucket, block_number].append((slot, row))
        if self._files.is_remote:
            self._fetch({self._part(part_number)[1] for part_number in wanted})
        entries = {}
        for part_number, by_block in wanted.items():
            part, digest = self._part(part_number)
            for rows, block in zip(by_block.values(), self._blocks(digest, by_block), strict=True):
                for slot, row in rows:
                    entries[slot] = Entry(part, part_number, *block[row])
        return [entries[slot] for slot in range(len(entries))]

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

    def _blocks(self, digest: str, places: Collection[BlockPlace]) -> list[list[Any]]:
        try:
            return list(self._table(digest).blocks(places))
        except (Unusable, OSError):
            # The file may have been replaced since it was first read, or only its local copy be damaged.
            self._table.cache_clear()
        try:
            return list(Table(self._files, digest, fresh=True).blocks(places))
        except Unusable as problem:
            raise SourceChanged(self._files.complaint(table_name(digest), problem)) from None
        except OSError as error:
            raise self._files.read_error(table_name(digest), error) from error
