"""From cells to their bytes, in few reads that waste little. It loads pyarrow only to decompress."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.parquet.pages import LENGTH, Codec, PlainPage
from batchserver.formats.parquet.thrift import ParquetDamage
from batchserver.sources.base import Part
from batchserver.sources.columnar import locators
from batchserver.sources.columns import cell_bytes
from batchserver.sources.webdataset.reading import OVER_NETWORK
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import changed_file

# Bytes that nobody wants, such as a page's header, may add this share to a read.
_GAP_SHARE = 1 / 16
# On a disk, a read costs less than copying more than this out of a longer one.
_LARGEST_JOINED_ON_DISK = 32 << 10
# A batch may want hundreds of large pages, so they are fetched and dropped a few at a time.
_BYTES_A_ROUND = 64 << 20


@dataclass(slots=True)
class Wanted:
    """A cell that lies in a range of its file."""

    group: int
    cell: list[Any]
    content: bytes | BadRecord | None = None


@dataclass(slots=True)
class _Read:
    part: Part
    path: str
    start: int
    end: int
    cells: list[Wanted]


def read_cells(files: Sequence[tuple[Store, str, Part, list[Wanted]]]) -> None:
    """Fill in the content of each wanted cell of these files."""
    by_store: dict[Store, list[_Read]] = defaultdict(list)
    for store, path, part, cells in files:
        largest = _LARGEST_JOINED_ON_DISK if store.local_path("") else OVER_NETWORK.largest_read
        by_store[store] += _plan(part, path, cells, largest)
    for store, reads in by_store.items():
        for some in _rounds(reads):
            spans = [
                Span(one.path, one.start, one.end - one.start, one.part.size, one.part.stamp) for one in some
            ]
            for read, data in zip(some, store.read(spans), strict=True):
                _deliver(read, data, store)


def _plan(part: Part, path: str, cells: list[Wanted], largest: int) -> list[_Read]:
    reads: list[_Read] = []
    for wanted in sorted(cells, key=lambda wanted: wanted.cell[1]):
        start, length = wanted.cell[1:3]
        end = start + length
        if reads:
            last = reads[-1]
            is_close = start - last.end <= _GAP_SHARE * length and end - last.start <= largest
            if end <= last.end or is_close:
                last.end = max(last.end, end)
                last.cells.append(wanted)
                continue
        reads.append(_Read(part, path, start, end, [wanted]))
    return reads


def _rounds(reads: list[_Read]) -> Iterator[list[_Read]]:
    some: list[_Read] = []
    size = 0
    for read in reads:
        some.append(read)
        size += read.end - read.start
        if size >= _BYTES_A_ROUND:
            yield some
            some = []
            size = 0
    if some:
        yield some


def _deliver(read: _Read, data: bytes, store: Store) -> None:
    page = None
    page_start = None
    for wanted in read.cells:
        form, start, length, *details = wanted.cell
        begin = start - read.start
        end = begin + length
        if form == locators.BYTES:
            wanted.content = data[begin:end]
        elif form == locators.PREFIXED:
            if LENGTH.unpack_from(data, begin)[0] != length - LENGTH.size:
                where = locators.place_name(store.url(read.path), wanted.group)
                raise changed_file(where, "has changed: a value is not as it was indexed")
            wanted.content = data[begin + LENGTH.size : end]
        elif form == locators.ARRAY:
            dtype, shape = details
            wanted.content = cell_bytes(np.frombuffer(data[begin:end], dtype).reshape(shape))
        else:
            codec, level_sections, value_count, number = details
            try:
                if page is None or page_start != start:
                    page = PlainPage(memoryview(data)[begin:end], Codec(codec), level_sections, value_count)
                    page_start = start
                wanted.content = page.value(number)
            except ParquetDamage as damage:
                where = locators.place_name(store.url(read.path), wanted.group)
                wanted.content = BadRecord(f"{where} cannot be read: {damage}")
