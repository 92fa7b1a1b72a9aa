"""`Snapshot`, which turns record numbers into index entries.

Records are numbered bucket by bucket, and in the source's order within a bucket. Only the manifest is held in
memory. Its counts lead from a number to a part, and one block of that part's table is then read.
"""

import contextlib
import json
import re
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate
from operator import methodcaller
from typing import Any

from batchproto.data_warnings import DataWarning
from batchserver.core.digests import digest_of
from batchserver.core.errors import SourceChanged
from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.threads import map_in_threads
from batchserver.core.text import load_json
from batchserver.index.stored.documents import Build, Findings
from batchserver.index.stored.files import IndexFiles, UnusableFile
from batchserver.index.stored.manifest import Manifest, has_manifest, manifest_name, open_manifest
from batchserver.index.stored.older_releases import OLDER_RULES
from batchserver.index.stored.tables import BLOCK_RECORDS, BlockId, PartTable, block_ids, table_name
from batchserver.sources.base import IndexEntry, LeftOut, Part
from batchserver.sources.hub import S, at_commits

_CACHED_PARTS = 2048
_BLOCKS_AT_ONCE = 32
# The limits on what `some_entries` reads. With a local index, it reads all of ImageNet.
_SOME_RECORDS = 2_000_000
_SOME_LOCAL_TABLES = 2048
_SOME_REMOTE_TABLES = 32


@dataclass(frozen=True)
class SnapshotSummary:
    """The state of an open snapshot besides its manifest. The supervisor sends it to its workers as text."""

    fingerprint: str
    left_out: LeftOut
    findings: Findings | None = None
    spot_check: str = ""
    listed_manifest: str = ""
    """The manifest's checksum if the listing at startup gave the same stamps, and otherwise empty."""
    opened_ns: int = field(default_factory=time.time_ns)
    """When the server opened the snapshot. A file with a later time has changed while being served."""
    numbering: dict[str, int] = field(default_factory=dict)
    """The label to serve for each class, if the labels come from elsewhere, such as the training dataset."""
    copy: dict[str, Any] = field(default_factory=dict, repr=False)
    """If the snapshot is that of a prepared copy, the copy's documents."""
    files: Sequence[Any] = field(default=(), repr=False)
    """The arguments of its `IndexFiles`, if those are not the server's. They may hold credentials."""

    @classmethod
    def of_build(cls, build: Build) -> "SnapshotSummary":
        return cls(build.fingerprint, build.left_out, build.findings)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"findings": self.findings and self.findings.to_json()}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "SnapshotSummary":
        findings: Any = value["findings"] and Findings.from_json(value["findings"])
        return cls(**value | {"findings": findings})


class Snapshot:
    """A snapshot that is open for reading. Its methods are thread-safe."""

    def __init__(self, files: IndexFiles, manifest: Manifest, summary: SnapshotSummary) -> None:
        findings = summary.findings or Findings()
        self.files = files
        self.manifest = manifest
        self.summary = summary
        self.fingerprint = summary.fingerprint
        self.buckets: list[tuple[int, ...]] = [bucket for bucket in manifest.buckets if bucket is not None]
        """The buckets in sorted order, or an empty list if the records have no buckets."""
        self.bucket_sizes: list[int] = manifest.records_before[:, -1].tolist()
        """The number of records in each bucket. Without buckets, its one item is the total."""
        self.left_out: LeftOut = {
            reason: (count, names) for reason, (count, names) in summary.left_out.items()
        }
        self.warnings: list[DataWarning] = findings.warnings
        self.classes: dict[str, int] = findings.classes
        """The label of each class, in the labels' order. Empty if the source does not name its classes."""
        self.corrections: list[str] = findings.corrections
        """The bug fixes that change these records' bytes. They are part of the dataset's signature."""
        self.joins = findings.joins
        self.has_older_rules = findings.rules == OLDER_RULES
        self.served_labels: dict[int, int] = {}
        """The label to serve for each stored one. Empty if labels are served as they are stored."""
        if summary.numbering and not self.classes.items() <= summary.numbering.items():
            self.served_labels = {label: summary.numbering[name] for name, label in self.classes.items()}
            moves = digest_of(sorted(self.served_labels.items()))
            self.corrections = [*self.corrections, f"renumbered classes {moves}"]
        self.classes = summary.numbering or self.classes
        self.spot_check = summary.spot_check
        """A digest of a few files that the fingerprint does not cover, or empty. Servers compare it."""
        self.repair: Callable[[int], bool] = lambda part_number: False
        """Called with the number of a part whose table is damaged. Set it to `Rescanner.repair`."""

        self._bucket_starts = [0, *accumulate(self.bucket_sizes)]
        # Single items are read much faster from a memoryview than from an array.
        self._records_before = [row.view("B").data.cast("q") for row in manifest.records_before]
        self._part = lru_cache(_CACHED_PARTS)(manifest.part)
        self._table = lru_cache(_CACHED_PARTS)(partial(PartTable, files))

    @classmethod
    def open(cls, files: IndexFiles, summary: SnapshotSummary, *, fresh: bool = True) -> "Snapshot":
        """Raise `ConfigError` if the manifest is missing or damaged. `Manifest` explains `fresh`."""
        return cls(files, open_manifest(files, summary.fingerprint, fresh=fresh), summary)

    def __len__(self) -> int:
        return self._bucket_starts[-1]

    @property
    def reference(self) -> str:
        """The text with which `Index.reopen` opens this snapshot in another process."""
        return json.dumps(self.summary.to_json())

    @property
    def is_listed(self) -> bool:
        """Whether the parts' stamps are known to be the ones that the files had when the server started."""
        return self.summary.listed_manifest == self.manifest.checksum.hex()

    def local(self, source: S) -> S:
        """Return the source to read this snapshot with. It differs only if `source` names the Hub."""
        return at_commits(source, self.summary.findings.commits if self.summary.findings else {})

    def with_listing(self, parts: list[Part]) -> "Snapshot":
        """Set `is_listed` if the manifest has the parts that were just listed.

        Its stamps may differ, because a server with its own copy of the data may have written it.
        """
        listed = self.manifest.checksum.hex() if self.parts() == parts else ""
        return self.with_summary(listed_manifest=listed)

    def renumbered(self, numbering: dict[str, int]) -> "Snapshot":
        """Return the same snapshot with other labels. `numbering` must include each of its classes."""
        return self.with_summary(numbering=numbering)

    def with_summary(self, **changes: Any) -> "Snapshot":
        snapshot = Snapshot(self.files, self.manifest, replace(self.summary, **changes))
        snapshot.repair = self.repair
        return snapshot

    def is_stored(self) -> bool:
        """Whether `index_dir` still has the snapshot, judged by its manifest and its first table."""
        part_number, _, _ = self._locate(0)
        _, table = self._part(part_number)
        return has_manifest(self.files, self.fingerprint) and self.files.exists(table_name(table))

    def file_names(self) -> list[str]:
        """Name the snapshot's tables and its manifest."""
        tables = {self.manifest.part(number)[1] for number in self.manifest.filled_parts()}
        return [*map(table_name, sorted(tables)), manifest_name(self.fingerprint)]

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        """Return the entries of the records with these numbers, reading each block only once."""
        places = list(map(self._locate, map(int, numbers)))
        wanted: dict[int, dict[BlockId, list[int]]] = defaultdict(lambda: defaultdict(list))
        for part_number, block, row in places:
            wanted[part_number][block].append(row)
        if self.files.is_remote:
            self._fetch({self._part(part_number)[1] for part_number in wanted})
        entries = {}
        for part_number, by_block in wanted.items():
            part, digest = self._part(part_number)
            found = iter(self._read(part_number, digest, methodcaller("rows", by_block)))
            for block, rows in by_block.items():
                for row in rows:
                    entries[part_number, block, row] = IndexEntry(part, part_number, *next(found))
        return [entries[place] for place in places]

    def parts(self) -> list[Part]:
        return [self.manifest.part(number)[0] for number in range(self.manifest.part_count)]

    def some_entries(self) -> Iterator[IndexEntry]:
        """Yield all entries, or the entries of evenly spaced parts if the snapshot is very large."""
        return self.entries_of(self._some_parts())

    def some_integers(self, key: str) -> set[int]:
        """Return the integers that the locators of `some_entries`, which must be dicts, have under `key`."""
        candidates = re.compile(re.escape(json.dumps(key)).encode() + rb":(-?[0-9]+)")
        found: set[bytes] = set()
        for _, _, text in self._block_texts(self._some_parts()):
            # The key may also occur deeper in a locator, so the search only shows which blocks to parse.
            if not found.issuperset(candidates.findall(text)):
                values = (row[1].get(key) for row in load_json(text))
                found.update(b"%d" % value for value in values if type(value) is int)
        return set(map(int, found))

    def _some_parts(self) -> Sequence[int]:
        filled = self.manifest.filled_parts()
        tables = _SOME_REMOTE_TABLES if self.files.is_remote else _SOME_LOCAL_TABLES
        return filled[:: 1 + max(len(filled) // tables, len(self) // _SOME_RECORDS)]

    def entries_of(self, part_numbers: Sequence[int]) -> Iterator[IndexEntry]:
        """Yield all entries of these parts, each of which must have records."""
        for part, number, text in self._block_texts(part_numbers):
            for row in load_json(text):
                yield IndexEntry(part, number, *row)

    def _block_texts(self, part_numbers: Sequence[int]) -> Iterator[tuple[Part, int, bytes]]:
        """Yield the JSON of each block, after its part and the part's number."""
        for number in part_numbers:
            part, digest = self._part(number)
            ids = block_ids(self.manifest.counts(number))
            for start in range(0, len(ids), _BLOCKS_AT_ONCE):
                note_activity()
                read = methodcaller("texts", ids[start : start + _BLOCKS_AT_ONCE])
                for text in self._read(number, digest, read):
                    yield part, number, text

    def _locate(self, number: int) -> tuple[int, BlockId, int]:
        """Return a record's part, its block in that part's table, and its row in that block."""
        if not 0 <= number < self._bucket_starts[-1]:
            raise IndexError(f"there is no record {number} among {len(self)}")
        bucket = bisect_right(self._bucket_starts, number) - 1
        number -= self._bucket_starts[bucket]
        before = self._records_before[bucket]
        part_number = bisect_right(before, number) - 1
        block_number, row = divmod(number - before[part_number], BLOCK_RECORDS)
        return part_number, (self.manifest.buckets[bucket], block_number), row

    def _fetch(self, digests: set[str]) -> None:
        """Download these tables concurrently, rather than one by one as they are read."""
        absent = [name for name in map(table_name, digests) if not self.files.has_local_file(name)]
        if len(absent) > 1:
            # A missing table is reported when it is read.
            with contextlib.suppress(UnusableFile):
                list(map_in_threads(self.files.path, absent))

    def _read(self, part_number: int, digest: str, read: Callable[[PartTable], Iterator[Any]]) -> list[Any]:
        """Read from a part's table. If that fails, try to repair the table and read again."""
        try:
            return list(read(self._table(digest)))
        except (UnusableFile, OSError):
            # The file may have been replaced since it was first read, or its local copy may be damaged.
            self._table.cache_clear()
        self.repair(part_number)
        try:
            return list(read(PartTable(self.files, digest, fresh=True)))
        except UnusableFile as problem:
            raise SourceChanged(self.files.describe_problem(table_name(digest), problem)) from None
        except OSError as error:
            raise self.files.read_error(table_name(digest), error) from error
