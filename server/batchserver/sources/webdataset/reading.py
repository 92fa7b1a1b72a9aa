"""From index entries to a few byte ranges of each shard, and from those bytes to records.

Members that lie close together are fetched in one read, as long as few of its bytes are *foreign*: bytes of
records that nobody asked for. Each member's header is checked against the index before its data is used.
A compressed shard is read from its unpacked copy in the spool.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from batchserver.core.errors import BadRecord, BuildFailed
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, json_metadata
from batchserver.formats.archives.compression import unpacked
from batchserver.formats.archives.tar import BLOCK, TarDamage, TarMember, padded, read_member
from batchserver.sources.base import IndexEntry, Part
from batchserver.sources.files.ranges import HEAD_BYTES, WHOLE_UP_TO_BYTES
from batchserver.sources.files.spool import Spool
from batchserver.sources.webdataset.fields import field_content, is_gzipped, key_and_field, offered_fields
from batchserver.storage.base import Store
from batchserver.storage.changes import changed_file, missing_file, resized_file, rewritten_file

MAX_GUNZIPPED_BYTES_A_BATCH = 1 << 30
"""Counts only what is beyond `ORDINARY_RATIO` times the stored size, so ordinary data never meets it."""
ORDINARY_RATIO = 8
# Foreign bytes may add this share to a read.
_FOREIGN_SHARE = 0.2
# A gap of this size between a record's members is junk that an archiver put there, or too small to matter.
_GAP_WITHIN_RECORD = 16 << 10
_UNPACKED_PIECE = 1 << 20


class Joining(NamedTuple):
    """When one read is cheaper than two."""

    largest_gap: int
    largest_read: int


ON_DISK = Joining(largest_gap=16 << 10, largest_read=256 << 10)
OVER_NETWORK = Joining(largest_gap=1 << 20, largest_read=32 << 20)


class StoredField(NamedTuple):
    """A member, from its first header to the end of its data."""

    start: int
    end: int
    field: str
    size: int


LeaveInStorage = Callable[[IndexEntry, StoredField, bytes], RangedBytes]
"""Gives an entry's member, of which only the head has been read."""


class WantedRecord:
    """The members to read for one entry, and their data once it has come."""

    def __init__(self, entry: IndexEntry, needs: Needs) -> None:
        self.name = entry.name
        self._entry = entry
        self.key = entry.name[len(entry.part.name) + 1 :]
        stored = [
            StoredField(block * BLOCK, (block + header_blocks) * BLOCK + size, field, size)
            for field, block, header_blocks, size in entry.locator[1:]
        ]
        offered = offered_fields([one.field for one in stored])
        self._fields = {name: offered[name] for name in needs.wanted(offered)}
        self._json = offered.get("json") if needs.json else None
        self.data: dict[str, bytes] = {}
        wanted = (self._json, *self._fields.values())
        self._ranged = [one for one in stored if self._is_ranged(one, needs)] if needs.ranged else []
        self.members = [
            WantedMember(
                one,
                one.end - one.size + HEAD_BYTES if one in self._ranged else one.end,
                stretch[0].start,
                padded(stretch[-1].end),
                self.key,
                self.data,
            )
            for stretch in _stretches(stored)
            for one in stretch
            if one.field in wanted
        ]

    def _is_ranged(self, stored: StoredField, needs: Needs) -> bool:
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


class WantedMember(NamedTuple):
    stored: StoredField
    end: int
    """Of what is read now, which is only the head of a member that is read by range."""
    own_start: int
    own_end: int
    """The bytes around the member that belong to its record, wanted or not."""
    key: str
    destination: dict[str, bytes]
    """Its record's `data`. The record itself would make a cycle, and keep the bytes until a collection."""


def _stretches(stored: Sequence[StoredField]) -> list[list[StoredField]]:
    """A record's members, split where other records lie between them. A sorted shard gives one stretch."""
    stretches = [[stored[0]]]
    for one in stored[1:]:
        if one.start - stretches[-1][-1].end > _GAP_WITHIN_RECORD:
            stretches.append([])
        stretches[-1].append(one)
    return stretches


def finish_records(
    wanted: Iterable[WantedRecord], leave_in_storage: LeaveInStorage
) -> list[Record | BadRecord]:
    """The records of one batch, once their data has come."""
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
            # Its traceback would keep all that was gunzipped.
            records.append(BadRecord(str(bad)))
            continue
        # No bad record, because what is bad must not depend on the rest of the batch.
        if excess > MAX_GUNZIPPED_BYTES_A_BATCH:
            raise BuildFailed(
                f"the .gz fields of one batch, up to {one.name}, gunzip to over the limit of "
                f"{MAX_GUNZIPPED_BYTES_A_BATCH >> 30} GiB; "
                "use smaller batches, or store the fields uncompressed"
            )
        records.append(one.record(content, leave_in_storage))
    return records


@dataclass
class RangeRead:
    start: int
    end: int
    members: list[WantedMember]
    foreign: int = 0

    def try_to_add(self, member: WantedMember, joining: Joining) -> bool:
        """Extend the read to a member that lies further on, if that is cheaper than a read of its own."""
        foreign = self.foreign + max(0, member.own_start - self.members[-1].own_end)
        length = member.end - self.start
        if (
            member.stored.start - self.end > joining.largest_gap
            or length > joining.largest_read
            or foreign > _FOREIGN_SHARE * (length - foreign)
        ):
            return False
        self.end = member.end
        self.foreign = foreign
        self.members.append(member)
        return True

    def deliver(self, data: bytes, url: str) -> None:
        """Hand each member's data to its record, once its header shows that it is the one indexed."""
        file = io.BytesIO(data)
        for stored, end, _, _, key, destination in self.members:
            try:
                found = read_member(file, stored.start - self.start)
            except TarDamage:
                found = None
            length = stored.size - (stored.end - end)
            content = file.read(length)
            if not self._is_indexed(found, key, stored) or len(content) != length:
                raise changed_file(url, f"has changed: {key}.{stored.field} is not as it was indexed")
            destination[stored.field] = content

    def _is_indexed(self, found: TarMember | None, key: str, stored: StoredField) -> bool:
        return (
            found is not None
            and found.is_file
            and key_and_field(found.name) == (key, stored.field)
            and found.size == stored.size
            and self.start + found.data_start + found.size == stored.end
        )


def plan_reads(records: Iterable[WantedRecord], joining: Joining) -> list[RangeRead]:
    """For records of one shard."""
    members = [member for record in records for member in record.members]
    members.sort(key=lambda member: member.stored.start)
    reads: list[RangeRead] = []
    for member in members:
        if not reads or not reads[-1].try_to_add(member, joining):
            reads.append(RangeRead(member.stored.start, member.end, [member]))
    return reads


def read_unpacked(
    spool: Spool, store: Store, path: str, part: Part, ranges: Sequence[tuple[int, int]]
) -> list[bytes]:
    """Each range, as a start and an end in the unpacked shard. A shard in the spool needs no request."""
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
