"""Reads records from the cells in their locators. It imports pyarrow only to decompress or unpack."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, alternatives, json_metadata
from batchserver.formats.parquet.pages import LENGTH, Codec, PlainPage
from batchserver.formats.parquet.thrift import ParquetDamage
from batchserver.sources.base import IndexEntry, Part
from batchserver.sources.columnar import locators
from batchserver.sources.columnar.locators import Cell
from batchserver.sources.columns import JSON_FIELD, cell_bytes
from batchserver.sources.files.file_set import FileSet
from batchserver.sources.files.joined_reads import JoinedRead, JoinPolicy, fetch, plan_reads
from batchserver.sources.files.ranges import HEAD_BYTES, WHOLE_UP_TO_BYTES, left_in_storage
from batchserver.storage.base import Span
from batchserver.storage.changes import changed_file

_JOIN_POLICY = JoinPolicy(waste_share=1 / 16, max_disk_read=32 << 10)
# A batch may need hundreds of large pages, so they are fetched and released a few at a time.
_BYTES_PER_ROUND = 64 << 20
_RANGEABLE = (locators.BYTES, locators.PREFIXED)
"""The cells that can stay in storage. A value in a compressed page cannot."""

CellContent = bytes | RangedBytes | BadRecord | None
UnpackCells = Callable[[Part, str, Sequence[int]], Mapping[int, CellContent]]
"""The type of `Unpacker.cells`."""


@dataclass(slots=True)
class CellRequest:
    """A cell to read from a range of its file."""

    group: int
    cell: list[Any]
    start: int
    end: int
    """Where the read ends. It is before the end of the cell if the rest is to stay in storage."""
    content: CellContent = None


def read_records(
    files: FileSet, entries: Sequence[IndexEntry], needs: Needs, unpack: UnpackCells
) -> list[Record | BadRecord]:
    """Take each field from the locator itself, from a range of the file, or from the spool."""
    wanted = [alternatives(need) for need in (*needs.fields, *needs.optional)]
    if needs.json:
        wanted.append((JSON_FIELD,))
    contents: list[dict[str, CellContent]] = [{} for _ in entries]
    requests: dict[Part, list[CellRequest]] = defaultdict(list)
    destinations: list[tuple[int, str, CellRequest]] = []
    to_unpack: dict[tuple[Part, str], list[int]] = defaultdict(list)
    for number, entry in enumerate(entries):
        group, cells = entry.locator
        for field in _fields_to_read(cells, wanted):
            cell = cells.get(field, [locators.UNPACKED])
            if isinstance(cell, str):
                contents[number][field] = cell.encode()
            elif cell[0] == locators.UNPACKED:
                to_unpack[entry.part, field].append(number)
            else:
                form, start, length = cell[:3]
                if field in needs.ranged and length > WHOLE_UP_TO_BYTES and form in _RANGEABLE:
                    length = HEAD_BYTES
                request = CellRequest(group, cell, start, start + length)
                requests[entry.part].append(request)
                destinations.append((number, field, request))

    read_cells(files, requests)
    for number, field, request in destinations:
        contents[number][field] = request.content
    for (part, field), numbers in to_unpack.items():
        rows = [locators.row_of(entries[number].name) for number in numbers]
        unpacked = unpack(part, field, rows)
        for number, row in zip(numbers, rows, strict=True):
            contents[number][field] = unpacked[row]
    return [_record(entry.name, content, needs) for entry, content in zip(entries, contents, strict=True)]


def _fields_to_read(cells: Mapping[str, Cell], wanted: Iterable[tuple[str, ...]]) -> Iterator[str]:
    """For each need, yield the first alternative that the row has, or all if the scan recorded none."""
    for choices in wanted:
        scanned = [name for name in choices if name in cells]
        if not scanned:
            yield from choices
        for name in scanned:
            if cells[name] is not None:
                yield name
                break


def _record(name: str, contents: Mapping[str, CellContent], needs: Needs) -> Record | BadRecord:
    fields = {}
    for field, content in contents.items():
        if isinstance(content, BadRecord):
            return content
        if content is not None:
            fields[field] = content
    metadata = {"key": name}
    if needs.json and isinstance(document := fields.get(JSON_FIELD), bytes):
        metadata.update(json_metadata(document))
    return Record.of(name, {field: fields[field] for field in needs.wanted(fields)}, metadata)


def read_cells(files: FileSet, requests: Mapping[Part, list[CellRequest]]) -> None:
    """Fill in the `content` of each request."""
    reads = []
    for part, of_part in requests.items():
        reads += plan_reads(*files.locate(part), part, of_part, _JOIN_POLICY)
    fetch(reads, _deliver, _BYTES_PER_ROUND)


def _deliver(read: JoinedRead[CellRequest], data: bytes) -> None:
    page = None
    page_start = None
    for request in read.ranges:
        form, start, length, *details = request.cell
        begin = start - read.start
        end = request.end - read.start
        if form == locators.ARRAY:
            dtype, shape = details
            request.content = cell_bytes(np.frombuffer(data[begin:end], dtype).reshape(shape))
        elif form == locators.PAGE:
            codec, level_sections, value_count, number = details
            try:
                if page is None or page_start != start:
                    page = PlainPage(memoryview(data)[begin:end], Codec(codec), level_sections, value_count)
                    page_start = start
                request.content = page.value(number)
            except ParquetDamage as damage:
                where = locators.describe_group(read.store.url(read.path), request.group)
                request.content = BadRecord(f"{where} cannot be read: {damage}")
        else:
            prefix = LENGTH.size if form == locators.PREFIXED else 0
            if prefix and LENGTH.unpack_from(data, begin)[0] != length - prefix:
                where = locators.describe_group(read.store.url(read.path), request.group)
                raise changed_file(where, "has changed: a value is not as it was indexed")
            request.content = head = data[begin + prefix : end]
            if end - begin < length:
                assert read.part is not None
                span = Span(read.path, start + prefix, length - prefix, read.part.size, read.part.stamp)
                request.content = left_in_storage(read.store, span, head)
