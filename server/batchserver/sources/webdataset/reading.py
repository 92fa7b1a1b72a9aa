"""From index entries of one shard to a few byte ranges, and from those bytes to records."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record
from batchserver.formats.tar.members import BLOCK, TarDamage, padded, read_member
from batchserver.sources.base import Entry
from batchserver.sources.webdataset.fields import field_content, json_metadata, key_and_field, offered_fields
from batchserver.storage.changes import changed_file

# Bytes of records that nobody asked for may add this share to a read.
_FOREIGN_SHARE = 0.2


class Joining(NamedTuple):
    """When one read is cheaper than two."""

    largest_gap: int
    largest_read: int


ON_DISK = Joining(largest_gap=16 << 10, largest_read=256 << 10)
OVER_NETWORK = Joining(largest_gap=1 << 20, largest_read=32 << 20)


class Place(NamedTuple):
    start: int
    end: int
    field: str
    size: int


class WantedRecord:
    """The members to read for one entry, and their data once it has come."""

    def __init__(self, entry: Entry, needs: Needs) -> None:
        self.name, self.key = entry.name, entry.name[len(entry.part.name) + 1 :]
        stored = {
            field: Place(block * BLOCK, (block + header_blocks) * BLOCK + size, field, size)
            for field, block, header_blocks, size in entry.locator[1:]
        }
        offered = offered_fields(stored)
        self.start, self.end = min(stored.values()).start, padded(max(stored.values()).end)
        self._fields = {name: offered[name] for name in needs.wanted(offered)}
        self._json = offered.get("json") if needs.json else None
        self.places = [
            place for field, place in stored.items() if field in (self._json, *self._fields.values())
        ]
        self.data: dict[str, bytes] = {}

    def record(self) -> Record | BadRecord:
        try:
            content = {field: field_content(field, data) for field, data in self.data.items()}
        except BadRecord as bad:
            return bad
        metadata: dict[str, Any] = {"key": self.key}
        if self._json is not None:
            metadata.update(json_metadata(content[self._json]))
        return Record(self.name, {name: content[field] for name, field in self._fields.items()}, metadata)


@dataclass
class RangeRead:
    start: int
    end: int
    members: list[tuple[WantedRecord, Place]]
    foreign: int = 0

    def deliver(self, data: bytes, url: str) -> None:
        """Hand each member's data to its record, once its header shows that it is the one indexed."""
        file = io.BytesIO(data)
        for record, place in self.members:
            try:
                member = read_member(file, place.start - self.start)
            except TarDamage:
                member = None
            if (
                member is None
                or not member.is_file
                or key_and_field(member.name) != (record.key, place.field)
                or (member.size, self.start + member.data_start + member.size) != (place.size, place.end)
                or len(content := file.read(member.size)) != place.size
            ):
                raise changed_file(url, f"has changed: {record.key}.{place.field} is not as it was indexed")
            record.data[place.field] = content


def plan_reads(records: Iterable[WantedRecord], joining: Joining) -> list[RangeRead]:
    reads: list[RangeRead] = []
    members = sorted(((record, place) for record in records for place in record.places), key=lambda m: m[1])
    for record, place in members:
        if reads:
            read = reads[-1]
            foreign = read.foreign + max(0, record.start - read.members[-1][0].end)
            length = place.end - read.start
            if (
                place.start - read.end <= joining.largest_gap
                and length <= joining.largest_read
                and foreign <= _FOREIGN_SHARE * (length - foreign)
            ):
                read.end, read.foreign = place.end, foreign
                read.members.append((record, place))
                continue
        reads.append(RangeRead(place.start, place.end, [(record, place)]))
    return reads
