"""Reads the records of a batch from byte ranges of their shards.

1. A `RecordRequest` works out from an index entry which tar members to read.
2. `files/joined_reads.py` joins nearby members into single reads. The members of a wanted record never count
   as waste, so consecutive records make one read even if some of their fields are not needed.
3. `deliver` checks each member's tar header against the index, and stores the data in its request.
4. `finish_records` gunzips `.gz` fields and builds the records.

A compressed shard is read from its unpacked copy in the spool.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from batchserver.core.errors import BadRecord, BuildFailed
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, json_metadata
from batchserver.formats.archives.compression import unpacked
from batchserver.formats.archives.tar import BLOCK, TarDamage, padded, read_member
from batchserver.sources.base import IndexEntry, Part
from batchserver.sources.files.joined_reads import JoinedRead, JoinPolicy
from batchserver.sources.files.ranges import HEAD_BYTES, WHOLE_UP_TO_BYTES
from batchserver.sources.files.spool import Spool
from batchserver.sources.webdataset.fields import field_content, is_gzipped, key_and_field, offered_fields
from batchserver.storage.base import Store
from batchserver.storage.changes import changed_file, missing_file, resized_file, rewritten_file

MAX_GUNZIPPED_BYTES_A_BATCH = 1 << 30
"""Only bytes beyond `ORDINARY_RATIO` times the stored size count, so normal data never reaches it."""
ORDINARY_RATIO = 8
JOIN_POLICY = JoinPolicy(waste_share=0.2, waste_between=lambda last, new: new.own_start - last.own_end)

# A gap up to this size between a record's members is an archiver's junk file, or too small to matter.
_GAP_WITHIN_RECORD = 16 << 10
_UNPACKED_PIECE = 1 << 20


class IndexedMember(NamedTuple):
    """A member's position according to the index, from its first header to the end of its data."""

    start: int
    end: int
    field: str
    size: int


LeaveInStorage = Callable[[IndexEntry, IndexedMember, bytes], RangedBytes]
"""Makes a `RangedBytes` from an entry, one of its members, and the head of that member."""


class RecordRequest:
    """The members to read for one entry, and their data by stored field once it has been read."""

    def __init__(self, entry: IndexEntry, needs: Needs) -> None:
        self.name = entry.name
        self._entry = entry
        self.key = entry.name[len(entry.part.name) + 1 :]
        stored = [
            IndexedMember(block * BLOCK, (block + header_blocks) * BLOCK + size, field, size)
            for field, block, header_blocks, size in entry.locator[1:]
        ]
        offered = offered_fields([one.field for one in stored])
        self._fields = {name: offered[name] for name in needs.wanted(offered)}
        self._json = offered.get("json") if needs.json else None
        self.data: dict[str, bytes] = {}
        wanted = (self._json, *self._fields.values())
        self._ranged = [one for one in stored if self._is_ranged(one, needs)] if needs.ranged else []
        self.members = [
            MemberRequest(
                one.start,
                one.end - one.size + HEAD_BYTES if one in self._ranged else one.end,
                one,
                group[0].start,
                padded(group[-1].end),
                self.key,
                self.data,
            )
            for group in _adjacent_groups(stored)
            for one in group
            if one.field in wanted
        ]

    def _is_ranged(self, stored: IndexedMember, needs: Needs) -> bool:
        if stored.size <= WHOLE_UP_TO_BYTES or is_gzipped(stored.field) or stored.field == self._json:
            return False
        names = [name for name, field in self._fields.items() if field == stored.field]
        return bool(names) and all(name in needs.ranged for name in names)

    def record(self, content: dict[str, bytes], leave_in_storage: LeaveInStorage) -> Record:
        metadata: dict[str, Any] = {"key": self.key}
        if self._json is not None:
            metadata.update(json_metadata(content[self._json]))
        if not self._ranged:
            return Record(self.name, {name: content[field] for name, field in self._fields.items()}, metadata)
        ranged = {one.field: leave_in_storage(self._entry, one, content[one.field]) for one in self._ranged}
        whole_or_ranged = content | ranged
        fields = {name: whole_or_ranged[field] for name, field in self._fields.items()}
        return Record.of(self.name, fields, metadata)


class MemberRequest(NamedTuple):
    """The bytes to read for one member."""

    start: int
    end: int
    """Where the read ends. It is before the end of the member if the rest is to stay in storage."""
    stored: IndexedMember
    own_start: int
    own_end: int
    """The range around the member that holds members of the same record, whether they are wanted or not."""
    key: str
    destination: dict[str, bytes]
    """The `data` of the `RecordRequest`. A reference to the request would be a cycle that keeps the bytes."""


def _adjacent_groups(stored: Sequence[IndexedMember]) -> list[list[IndexedMember]]:
    """Split a record's members where other records lie between them. A sorted shard gives one group."""
    groups = [[stored[0]]]
    for one in stored[1:]:
        if one.start - groups[-1][-1].end > _GAP_WITHIN_RECORD:
            groups.append([])
        groups[-1].append(one)
    return groups


def finish_records(
    wanted: Iterable[RecordRequest], leave_in_storage: LeaveInStorage
) -> list[Record | BadRecord]:
    """Build the records of one batch after their data has been delivered."""
    records: list[Record | BadRecord] = []
    excess = 0
    for one in wanted:
        content = {}
        try:
            for field, data in one.data.items():
                content[field] = field_content(field, data)
                if content[field] is not data:
                    excess += max(0, len(content[field]) - ORDINARY_RATIO * len(data))
        except BadRecord as bad:
            # Copy the error, because its traceback would keep the gunzipped bytes in memory.
            records.append(BadRecord(str(bad)))
            continue
        # This fails the batch, because whether a record is bad must not depend on its batch.
        if excess > MAX_GUNZIPPED_BYTES_A_BATCH:
            raise BuildFailed(
                f"the .gz fields of one batch, up to {one.name}, gunzip to over the limit of "
                f"{MAX_GUNZIPPED_BYTES_A_BATCH >> 30} GiB; "
                "use smaller batches, or store the fields uncompressed"
            )
        records.append(one.record(content, leave_in_storage))
    return records


def deliver(read: JoinedRead[MemberRequest], data: bytes) -> None:
    """Store each member's data in its record's request. Raise `SourceChanged` if its header has changed."""
    file = io.BytesIO(data)
    for start, end, stored, _, _, key, destination in read.ranges:
        try:
            found = read_member(file, start - read.start)
        except TarDamage:
            found = None
        length = stored.size - (stored.end - end)
        content = file.read(length)
        if not (
            found is not None
            and found.is_file
            and key_and_field(found.name) == (key, stored.field)
            and found.size == stored.size
            and read.start + found.data_start + found.size == stored.end
            and len(content) == length
        ):
            what = f"has changed: {key}.{stored.field} is not as it was indexed"
            raise changed_file(read.store.url(read.path), what)
        destination[stored.field] = content


def read_unpacked(
    spool: Spool, store: Store, path: str, part: Part, ranges: Sequence[tuple[int, int]]
) -> list[bytes]:
    """Read `(start, end)` ranges of the unpacked shard. It is fetched only if it is not in the spool."""
    url = store.url(path)

    def pieces() -> Iterator[bytes]:
        require_listed_file(store, path, part)
        with store.open(path) as file:
            content = unpacked(file)
            if content is None:
                raise changed_file(url, "is no longer compressed")
            while piece := content.read(_UNPACKED_PIECE):
                yield piece
        require_listed_file(store, path, part)

    key = xxhash.xxh3_128_hexdigest(ascii((url, part.size, part.stamp)).encode())
    return spool.read(key, url, pieces, lambda file: [file.read(start, end) for start, end in ranges])


def require_listed_file(store: Store, path: str, part: Part) -> None:
    """Raise `SourceChanged` unless the file has the part's size and stamp."""
    info = store.stat(path)
    if info is None:
        raise missing_file(store.url(path))
    if info.size != part.size:
        raise resized_file(store.url(path), info.size, part.size)
    if info.stamp != part.stamp:
        raise rewritten_file(store.url(path))
