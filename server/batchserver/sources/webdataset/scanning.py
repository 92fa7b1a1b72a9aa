"""One pass over a shard: its samples, where their fields lie, and what filters want to know.

A locator is 1 if the shard is compressed, else 0; then `[field, first block, header blocks, size]` a member.
"""

import io
from collections.abc import Iterator
from typing import Any

from batchserver.core.errors import BadRecord
from batchserver.core.records import IMAGE_FIELDS, Needs, Report
from batchserver.formats.image_headers import probe_image
from batchserver.formats.tar.members import BLOCK, Member, Stream, TarDamage, members
from batchserver.sources.base import MAX_RECORD_BYTES, Found
from batchserver.sources.webdataset.fields import (
    field_content,
    is_meta,
    json_metadata,
    key_and_field,
    offered_fields,
)

_IMAGE_HEAD = 4096
# Formats whose size and orientation come before their pixels.
_SIZE_COMES_FIRST = (b"\xff\xd8", b"\x89PNG")


class ShardScan:
    def __init__(self, shard: str, file: Stream, compressed: bool, needs: Needs, report: Report) -> None:
        self._shard, self._file, self._compressed = shard, file, compressed
        self._needs, self._report = needs, report
        asked = [name for need in (*needs.fields, *needs.optional) for name in _choices(need)]
        images = [name for name in asked if name in IMAGE_FIELDS] or IMAGE_FIELDS
        self._image_fields = tuple(images) if needs.image_size else ()
        self._inspected = {
            name + suffix for name in (*self._image_fields, *["json"] * needs.json) for suffix in ("", ".gz")
        }

    def samples(self) -> Iterator[Found]:
        key: str | None = None
        places: dict[str, list[Any]] = {}
        facts: dict[str, dict[str, Any]] = {}
        seen: set[str] = set()
        last = None
        try:
            for member in members(self._file):
                last = member.name
                named = self._key_and_field(member)
                if named is None:
                    continue
                if named[0] != key:
                    if key is not None:
                        yield self._found(key, places, facts)
                    key, places, facts = named[0], {}, {}
                    if key in seen:
                        self._note("key appears again in its shard (both samples are kept)", member.name)
                    seen.add(key)
                field = named[1]
                if field in places:
                    self._note("field is repeated in its sample (the first is kept)", member.name)
                    continue
                header_blocks = (member.data_start - member.start) // BLOCK
                places[field] = [field, member.start // BLOCK, header_blocks, member.size]
                if field in self._inspected:
                    facts[field] = self._inspect(field, member.size)
        except TarDamage as damage:
            if damage.cut_member is not None:
                self._note(damage.reason, damage.cut_member)
                cut = key_and_field(damage.cut_member)
                if cut is not None and cut[0] == key:
                    key = None
            elif last is None:
                self._report("file is empty or not a tar (plain, gzip, bzip2 or xz)", self._shard)
            else:
                self._report(damage.reason, f"{self._shard}, after {last}")
        if key is not None:
            yield self._found(key, places, facts)

    def _note(self, reason: str, member_name: str) -> None:
        self._report(reason, f"{self._shard}/{member_name}")

    def _key_and_field(self, member: Member) -> tuple[str, str] | None:
        if member.is_folder or is_meta(member.name):
            return None
        if not member.is_file:
            self._note("member is a link, a device or a sparse file (skipped)", member.name)
            return None
        if member.size > MAX_RECORD_BYTES:
            self._note(f"member is over {MAX_RECORD_BYTES >> 30} GiB (skipped)", member.name)
            return None
        named = key_and_field(member.name)
        if named is None:
            self._note("member's name has no dot or starts with one (skipped)", member.name)
        return named

    def _inspect(self, field: str, size: int) -> dict[str, Any]:
        """What the member at the file's position adds to a sample's metadata."""
        data = b""
        if field in self._image_fields:
            data = self._file.read(min(size, _IMAGE_HEAD))
            while data.startswith(_SIZE_COMES_FIRST):
                if facts := probe_image(io.BytesIO(data)):
                    return facts
                more = self._file.read(min(size - len(data), 15 * len(data)))
                if not more:
                    return {}
                data += more
        # In pieces, because a damaged header may claim any size.
        pieces, left = [data], size - len(data)
        while left and (more := self._file.read(min(left, 1 << 24))):
            pieces.append(more)
            left -= len(more)
        try:
            data = field_content(field, b"".join(pieces))
        except BadRecord:
            return {}
        return json_metadata(data) if field.startswith("json") else probe_image(io.BytesIO(data)) or {}

    def _found(self, key: str, places: dict[str, list[Any]], facts: dict[str, dict[str, Any]]) -> Found:
        offered = offered_fields(places)
        metadata: dict[str, Any] = {"key": key}
        for name in self._image_fields:
            if name in offered:
                metadata.update(facts[offered[name]])
                break
        if self._needs.json and "json" in offered:
            metadata.update(facts[offered["json"]])
            if "json" not in metadata:
                self._note("json field is not valid JSON (ignored)", f"{key}.{offered['json']}")
        locator = [int(self._compressed), *places.values()]
        return Found(f"{self._shard}/{key}", tuple(offered), locator, metadata)


def _choices(need: str | tuple[str, ...]) -> tuple[str, ...]:
    return (need,) if isinstance(need, str) else need
