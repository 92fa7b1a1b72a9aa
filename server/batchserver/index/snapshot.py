"""A stored index, open for reading."""

import contextlib
import json
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any

from batchproto.doubts import Doubt
from batchserver.core.digests import digest_of
from batchserver.core.errors import SourceChanged
from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.threads import map_in_threads
from batchserver.index.files import IndexFiles, Unusable
from batchserver.index.findings import OLDER_RULES, Findings
from batchserver.index.manifest import Manifest, manifest_name
from batchserver.index.tables import BLOCK_RECORDS, BlockId, Bucket, Table, table_name
from batchserver.sources.base import IndexEntry, LeftOut, Part

_CACHED_PARTS = 2048
# The bounds of `some_entries`. ImageNet fits into the first two.
_SOME_RECORDS = 2_000_000
_SOME_LOCAL_TABLES = 2048
_SOME_REMOTE_TABLES = 32


@dataclass(frozen=True)
class Summary:
    """All that a process needs, besides the index folder, to open a snapshot as another process has it."""

    fingerprint: str
    left_out: LeftOut
    findings: Findings | None = None
    spot_check: str = ""
    listed_manifest: str = ""
    """The manifest's checksum, if its parts have the stamps that this start's listing gave."""
    opened_ns: int = field(default_factory=time.time_ns)
    """When the server opened the snapshot. Files that are written later have changed under it."""
    numbering: dict[str, int] = field(default_factory=dict)
    """The label to serve for each class, if that comes from elsewhere, such as the training dataset."""

    def to_text(self) -> str:
        findings = self.findings and self.findings.to_json()
        others = [self.spot_check, self.listed_manifest, self.opened_ns, self.numbering]
        return json.dumps([self.fingerprint, self.left_out, findings, *others])

    @classmethod
    def from_text(cls, text: str) -> "Summary":
        fingerprint, left_out, findings, *others = json.loads(text)
        findings = findings and Findings.from_json(findings)
        return cls(fingerprint, left_out, findings, *others)


class Snapshot:
    """Records are numbered bucket by bucket, and in the source's order within a bucket. Thread-safe."""

    def __init__(self, files: IndexFiles, manifest: Manifest, summary: Summary) -> None:
        findings = summary.findings or Findings()
        self.manifest = manifest
        self.summary = summary
        self.fingerprint = summary.fingerprint
        self.buckets: list[tuple[int, ...]] = [bucket for bucket in manifest.buckets if bucket is not None]
        """Sorted; empty if the records have no buckets."""
        self.bucket_sizes: list[int] = manifest.records_before[:, -1].tolist()
        """One entry, the length, if the records have no buckets."""
        self.left_out: LeftOut = {
            reason: (count, names) for reason, (count, names) in summary.left_out.items()
        }
        self.doubts: list[Doubt] = findings.doubts
        self.classes: dict[str, int] = findings.classes
        """The label of each class, in the labels' order. Empty if the source does not name its classes."""
        self.corrections: list[str] = findings.corrections
        """How its records' bytes differ from the first release's. If any do, they enter the signature."""
        self.has_older_rules = findings.rules == OLDER_RULES
        self.served_labels: dict[int, int] = {}
        """The label to serve for each stored one. Empty if labels are served as they are stored."""
        if summary.numbering and not self.classes.items() <= summary.numbering.items():
            self.served_labels = {label: summary.numbering[name] for name, label in self.classes.items()}
            moves = digest_of(sorted(self.served_labels.items()))
            self.corrections = [*self.corrections, f"renumbered classes {moves}"]
        self.classes = summary.numbering or self.classes
        self.spot_check = summary.spot_check
        """A digest of a few files that the fingerprint takes on trust. Empty says nothing."""
        self.repair: Callable[[int], bool] = lambda part_number: False
        """Writes a part's damaged table again, and says whether it could. Set by whoever knows the source."""

        self._files = files
        self._bucket_starts = [0, *accumulate(self.bucket_sizes)]
        self._part = lru_cache(_CACHED_PARTS)(manifest.part)
        self._table = lru_cache(_CACHED_PARTS)(partial(Table, files))

    def __len__(self) -> int:
        return self._bucket_starts[-1]

    @property
    def reference(self) -> str:
        """For `Index.reopen`."""
        return self.summary.to_text()

    @property
    def files(self) -> IndexFiles:
        return self._files

    @property
    def is_listed(self) -> bool:
        """Whether its parts' stamps are known to be those that the files had when the server started."""
        return self.summary.listed_manifest == self.manifest.checksum.hex()

    def with_listing(self, parts: list[Part]) -> "Snapshot":
        """`parts` were just listed. The manifest may have other stamps, from a server with its own copy."""
        listed = self.manifest.checksum.hex() if self.parts() == parts else ""
        return self.with_summary(replace(self.summary, listed_manifest=listed))

    def renumbered(self, numbering: dict[str, int]) -> "Snapshot":
        """The same records and fingerprint, with these labels. `numbering` must have each of its classes."""
        return self.with_summary(replace(self.summary, numbering=numbering))

    def with_summary(self, summary: Summary) -> "Snapshot":
        snapshot = Snapshot(self._files, self.manifest, summary)
        snapshot.repair = self.repair
        return snapshot

    def is_stored(self) -> bool:
        """Whether the index folder still has it, by a look at its manifest and its first table."""
        _, part_number, _ = self._locate(0)
        _, table = self._part(part_number)
        return all(map(self._files.store.stat, (manifest_name(self.fingerprint), table_name(table))))

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        # By part and block, the (index in `numbers`, row in the block) of each record: a block is read once.
        wanted: dict[int, dict[BlockId, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        for slot, number in enumerate(numbers):
            bucket, part_number, within = self._locate(int(number))
            block_number, row = divmod(within, BLOCK_RECORDS)
            wanted[part_number][bucket, block_number].append((slot, row))
        if self._files.is_remote:
            self._fetch({self._part(part_number)[1] for part_number in wanted})
        entries = {}
        for part_number, by_block in wanted.items():
            part, digest = self._part(part_number)
            for rows, block in zip(
                by_block.values(), self._blocks(part_number, digest, by_block), strict=True
            ):
                for slot, row in rows:
                    entries[slot] = IndexEntry(part, part_number, *block[row])
        return [entries[slot] for slot in range(len(entries))]

    def parts(self) -> list[Part]:
        return [self.manifest.part(number)[0] for number in range(self.manifest.part_count)]

    def parts_in_use(self) -> int:
        return self.manifest.filled_parts()[-1] + 1

    def some_entries(self) -> Iterator[IndexEntry]:
        """The entries of evenly spread parts: of all, unless the snapshot is very large."""
        filled = self.manifest.filled_parts()
        tables = _SOME_REMOTE_TABLES if self._files.is_remote else _SOME_LOCAL_TABLES
        step = 1 + max(len(filled) // tables, len(self) // _SOME_RECORDS)
        return self.entries_of(filled[::step])

    def entries_of(self, part_numbers: Sequence[int]) -> Iterator[IndexEntry]:
        """All entries of these parts, which must have records."""
        for number in part_numbers:
            part, digest = self._part(number)
            given = 0
            for is_first_try in (True, False):
                try:
                    table = Table(self._files, digest, fresh=True)
                    for _, *row in islice(table.records(self.manifest.counts(number)), given, None):
                        note_activity()
                        given += 1
                        yield IndexEntry(part, number, *row)
                    break
                except Unusable as problem:
                    if not (is_first_try and self.repair(number)):
                        raise SourceChanged(self._files.complaint(table_name(digest), problem)) from None

    def _locate(self, number: int) -> tuple[Bucket, int, int]:
        """A record's bucket, its part, and its number among that part's records of that bucket."""
        if not 0 <= number < len(self):
            raise IndexError(f"there is no record {number} among {len(self)}")
        row = bisect_right(self._bucket_starts, number) - 1
        number -= self._bucket_starts[row]
        before = self.manifest.records_before[row]
        part_number = int(before.searchsorted(number, "right")) - 1
        return self.manifest.buckets[row], part_number, number - int(before[part_number])

    def _fetch(self, digests: set[str]) -> None:
        """Copy these tables from object storage at once, rather than one by one as they are read."""
        absent = [name for name in map(table_name, digests) if not self._files.is_at_hand(name)]
        if len(absent) > 1:
            # A missing table is reported when it is read.
            with contextlib.suppress(Unusable):
                list(map_in_threads(self._files.path, absent))

    def _blocks(self, part_number: int, digest: str, ids: Collection[BlockId]) -> list[list[Any]]:
        try:
            return list(self._table(digest).blocks(ids))
        except (Unusable, OSError):
            # The file may have been replaced since it was first read, or only its local copy be damaged.
            self._table.cache_clear()
        self.repair(part_number)
        try:
            return list(Table(self._files, digest, fresh=True).blocks(ids))
        except Unusable as problem:
            raise SourceChanged(self._files.complaint(table_name(digest), problem)) from None
        except OSError as error:
            raise self._files.read_error(table_name(digest), error) from error
