"""Where each value of a binary column lies, found with few and small reads.

A *chunk* is one column of one row group. Each of its values is stored plain in some page: a data page, or the
dictionary page that data pages point into. In an uncompressed page the value has a byte range of its own. In
a compressed page it is known by its number, and the page is not opened unless its levels are needed.

The places depend on the file alone, never on how it is read, because they enter fingerprints.
"""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from batchserver.formats.parquet import pages
from batchserver.formats.parquet.pages import LENGTH, Bytes, Codec, Page, Unsupported
from batchserver.formats.parquet.thrift import EndedEarly, ParquetDamage, Struct, ThriftReader

_BYTE_ARRAY = 6
_TRAILER_BYTES = 8
_MAX_ENTRIES = 1 << 24
_HEAD_BYTES = 512
_MAX_HEADER_BYTES = 16 << 20
_KEPT_BYTES = 16 << 10
# A page is read whole, rather than a length at a time, if its values are this small on average.
_SMALL_VALUE_ON_DISK = 4 << 10
_SMALL_VALUE_OVER_NETWORK = 32 << 10
# Each length says where the next one lies, so a page costs a round trip for each of its values.
_MAX_ROUND_TRIPS = 64


class RangedFile(Protocol):
    size: int
    is_remote: bool

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> Sequence[bytes]:
        """Each range is a start and a length. They are read concurrently."""


class InRange(NamedTuple):
    """A value that can be read on its own. The range begins with its length."""

    start: int
    length: int


class InPage(NamedTuple):
    """A value in a compressed page. The range is the page's, with its header."""

    start: int
    length: int
    codec: int
    level_sections: int
    value_count: int
    number: int


ValueLocation = InRange | InPage


class LeafColumn(NamedTuple):
    """A column as Parquet stores it. A struct has one for each of its fields."""

    number: int
    max_definition: int
    max_repetition: int


def read_row_groups(file: RangedFile) -> list[Struct]:
    """From the footer, which pyarrow has accepted. It does not tell where the page index lies."""
    [trailer] = file.read_ranges([(file.size - _TRAILER_BYTES, _TRAILER_BYTES)])
    [length] = LENGTH.unpack_from(trailer)
    [footer] = file.read_ranges([(file.size - _TRAILER_BYTES - length, length)])
    return ThriftReader(footer).struct().structs(4)


class ColumnChunk:
    """Raises `Unsupported` or `ParquetDamage`, as do its methods."""

    def __init__(self, file: RangedFile, row_group: Struct, leaf: LeafColumn) -> None:
        chunks = row_group.structs(1)
        if leaf.number >= len(chunks):
            raise ParquetDamage("it lacks a column")
        self._chunk = chunks[leaf.number]
        is_elsewhere = bool(self._chunk.get(1))
        is_encrypted = 8 in self._chunk
        if is_elsewhere or is_encrypted or leaf.max_repetition > 1:
            raise Unsupported
        metadata = self._chunk.field(3, Struct)
        self._entry_count = metadata.size(5)
        codec = metadata.size(4)
        if metadata.size(1) != _BYTE_ARRAY or codec not in tuple(Codec) or self._entry_count > _MAX_ENTRIES:
            raise Unsupported

        self._file = file
        self._leaf = leaf
        self._codec = Codec(codec)
        self._row_count = row_group.size(3)
        self._level_sections = bool(leaf.max_definition) + leaf.max_repetition
        null_count = metadata.field(12, Struct, Struct()).get(3)
        self._has_no_nulls = leaf.max_definition == 0 or null_count == 0
        # Writers give an offset of 0 for a page that is not there.
        self._start = min(filter(None, (metadata.size(9), metadata.size(11, 0))), default=0)
        self._end = self._start + metadata.size(7)
        if self._end > file.size:
            raise ParquetDamage("a column runs past the end of the file")
        if not leaf.max_repetition and self._entry_count != self._row_count:
            raise ParquetDamage("a column has another length than its row group")
        self._heads: dict[int, bytes] = {}
        """The first bytes of each page, by where it starts."""

    def places(self, item: int = 0) -> list[ValueLocation | None]:
        """For each row, where its value lies, or in a column of lists that `item`. None stands for null."""
        opened = [_OpenPage(self._file, start, page, self._heads[start]) for start, page in self._pages()]
        data_pages = [page for page in opened if not page.header.is_dictionary]
        if not data_pages:
            raise Unsupported
        is_present = [self._presence(page) for page in data_pages]
        value_counts = {page: int(mask.sum()) for page, mask in zip(data_pages, is_present, strict=True)}
        plain_counts = {
            page: value_counts.get(page, page.header.entry_count)
            for page in opened
            if not page.header.has_indices
        }
        plain = self._plain_places(plain_counts)

        values: list[ValueLocation] = []
        for page in data_pages:
            if not page.header.has_indices:
                values += plain[page]
            elif opened[0].header.is_dictionary:
                values += self._looked_up(page, value_counts[page], plain[opened[0]])
            else:
                raise ParquetDamage("a page points into a dictionary that is not there")
        remaining = iter(values)
        entries = [next(remaining) if present else None for present in np.concatenate(is_present).tolist()]
        return self._list_items(data_pages, entries, item) if self._leaf.max_repetition else entries

    def _pages(self) -> list[tuple[int, Page]]:
        self._fetch_indexed_heads()
        found: list[tuple[int, Page]] = []
        start = self._start
        entries_left = self._entry_count
        while entries_left > 0:
            page = self._header_at(start)
            if start + page.length > self._end:
                raise Unsupported  # Early writers understated a chunk's length, and pyarrow knows which.
            if page.is_dictionary and (found or page.entry_count > _MAX_ENTRIES):
                raise ParquetDamage("a dictionary page is out of place, or too long")
            found.append((start, page))
            start += page.length
            if not page.is_dictionary:
                entries_left -= page.entry_count
        if entries_left < 0:
            raise ParquetDamage("its pages hold more values than the footer states")
        return found

    def _fetch_indexed_heads(self) -> None:
        """With a page index, all headers come in one round trip. It is only a hint: nothing relies on it."""
        with contextlib.suppress(ParquetDamage):
            start = self._chunk.size(4)
            length = self._chunk.size(5)
            if start + length > self._file.size:
                return
            [page_index] = self._file.read_ranges([(start, length)])
            offsets = [location.size(1) for location in ThriftReader(page_index).struct().structs(1)]
            starts = [offset for offset in offsets if offset < self._end]
            heads = self._file.read_ranges([(at, min(_HEAD_BYTES, self._end - at)) for at in starts])
            self._heads.update(zip(starts, heads, strict=True))

    def _header_at(self, start: int) -> Page:
        limit = min(_MAX_HEADER_BYTES, self._end - start)
        while True:
            head = self._heads.get(start, b"")
            try:
                return pages.read_header(head, self._codec, self._level_sections)
            except EndedEarly:
                if len(head) >= limit:
                    raise
            # A header is long if its statistics hold whole values.
            length = min(limit, max(_HEAD_BYTES, 16 * len(head)))
            [self._heads[start]] = self._file.read_ranges([(start, length)])

    def _sections(self, page: "_OpenPage") -> pages.Sections:
        return pages.sections(page.header, self._level_sections, page.body)

    def _presence(self, page: "_OpenPage") -> np.ndarray:
        """Whether each of the page's entries has a value."""
        # The footer's count of nulls spares us the page's decompression. It is checked when the page is read.
        if self._has_no_nulls and not self._leaf.max_repetition:
            return np.ones(page.header.entry_count, bool)
        highest = self._leaf.max_definition
        levels = self._levels(page, self._sections(page).definition, highest)
        return np.equal(levels, highest)

    def _levels(self, page: "_OpenPage", section: slice, highest: int) -> np.ndarray:
        levels = pages.read_numbers(page.body(section), highest.bit_length(), page.header.entry_count)
        if levels.max(initial=0) > highest:
            raise ParquetDamage("a page has a level that its column cannot have")
        return levels

    def _looked_up(
        self, page: "_OpenPage", count: int, dictionary: Sequence[ValueLocation]
    ) -> list[ValueLocation]:
        if count == 0:
            return []
        reader = ThriftReader(page.body(slice(self._sections(page).values_start, page.header.full_length)))
        width = reader.byte()
        indices = pages.read_numbers(reader.rest(), width, count)
        if indices.max() >= len(dictionary):
            raise ParquetDamage("a page points past the end of its dictionary")
        return [dictionary[index] for index in indices.tolist()]

    def _list_items(
        self, data_pages: Sequence["_OpenPage"], entries: Sequence[ValueLocation | None], item: int
    ) -> list[ValueLocation | None]:
        """A row's entries begin at a repetition level of 0, and may run on into the next page."""
        levels = [self._levels(page, self._sections(page).repetition, 1) for page in data_pages]
        starts = np.flatnonzero(np.concatenate(levels) == 0).tolist()
        if len(starts) != self._row_count or starts[:1] != [0]:
            raise ParquetDamage("a column has another length than its row group")
        ends = [*starts[1:], len(entries)]
        return [
            entries[start + item] if start + item < end else None
            for start, end in zip(starts, ends, strict=True)
        ]

    def _plain_places(self, counts: dict["_OpenPage", int]) -> dict["_OpenPage", Sequence[ValueLocation]]:
        """The place of each value of these pages, given how many each has."""
        places: dict[_OpenPage, Sequence[ValueLocation]] = {}
        bounds: dict[_OpenPage, list[int]] = {}
        for page, count in counts.items():
            header = page.header
            if count * LENGTH.size > header.full_length:
                raise ParquetDamage("a page does not hold as many values as it should")
            if header.codec is not Codec.NONE:
                whole = (page.start, header.length, int(header.codec), self._level_sections, count)
                places[page] = [InPage(*whole, number) for number in range(count)]
                continue
            values_start = self._sections(page).values_start
            if self._is_cheaper_whole(header, count):
                bounds[page] = pages.value_bounds(page.whole_body(), values_start, count)
            else:
                bounds[page] = [values_start]
        self._follow_lengths(bounds, counts)
        for page, found in bounds.items():
            pages.check_filled(found[-1], page.header.full_length)
            places[page] = [InRange(page.body_start + start, end - start) for start, end in pairwise(found)]
        return places

    def _is_cheaper_whole(self, page: Page, count: int) -> bool:
        if self._file.is_remote:
            return count > _MAX_ROUND_TRIPS or page.full_length < count * _SMALL_VALUE_OVER_NETWORK
        return page.full_length < count * _SMALL_VALUE_ON_DISK

    def _follow_lengths(self, bounds: dict["_OpenPage", list[int]], counts: dict["_OpenPage", int]) -> None:
        """Complete the bounds of each page's values. All pages advance together, a value at a time."""
        unfinished = list(bounds)
        while unfinished := [page for page in unfinished if len(bounds[page]) <= counts[page]]:
            ranges = [(page.body_start + bounds[page][-1], LENGTH.size) for page in unfinished]
            if any(start + length > self._file.size for start, length in ranges):
                raise ParquetDamage("a value runs past the end of its page")
            for page, prefix in zip(unfinished, self._file.read_ranges(ranges), strict=True):
                bounds[page].append(pages.value_end(prefix, bounds[page][-1], page.header.full_length))


class _OpenPage:
    """A page whose body is read only as far as it is needed."""

    def __init__(self, file: RangedFile, start: int, header: Page, head: bytes) -> None:
        self.start = start
        self.header = header
        self.body_start = start + header.header_length
        self._file = file
        self._known: Bytes = b""
        """The beginning of the full body."""
        self._head = head

    def whole_body(self) -> memoryview:
        return pages.full_body(self.header, self._stored(self.header.stored_length))

    def body(self, section: slice) -> Bytes:
        """A section near the beginning of the full body."""
        header = self.header
        end = min(section.stop, header.full_length)
        if len(self._known) >= end:
            return self._known[section]
        is_stored_as_it_is = header.codec is Codec.NONE or end <= sum(header.level_lengths or ())
        if is_stored_as_it_is:
            self._known = self._stored(end)
        else:
            whole = self.whole_body()
            # The values are not kept, or a chunk would lie in memory whole.
            self._known = bytes(whole[: max(end, _KEPT_BYTES)])
        return self._known[section]

    def _stored(self, length: int) -> bytes:
        if self.header.header_length + length <= len(self._head):
            return self._head[self.header.header_length :][:length]
        return self._file.read_ranges([(self.body_start, length)])[0]
