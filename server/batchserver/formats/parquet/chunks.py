"""Finds the location of every value in one chunk of a binary column, with few and small reads.

Each value is stored plain in some page: either a data page, or the dictionary page that data pages point
into. Its location has one of two forms:

- In an uncompressed page, the value has its own range of bytes (`InRange`).
- In a compressed page, the value is identified by its number within the page (`InPage`). Locating it does not
  decompress the page, unless the page's levels or indices are needed.

Locations are part of an index's fingerprint. So they must depend only on the file, and never on whether it is
local or remote, or on which reads were chosen.
"""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from batchserver.formats.parquet import pages
from batchserver.formats.parquet.pages import LENGTH, Bytes, Codec, PageHeader, Unsupported
from batchserver.formats.parquet.thrift import EndedEarly, ParquetDamage, Struct, ThriftReader

_BYTE_ARRAY = 6
_TRAILER_BYTES = 8
_MAX_ENTRIES = 1 << 24
_HEAD_BYTES = 512
_MAX_HEADER_BYTES = 16 << 20
_KEPT_BYTES = 16 << 10
# If a page's values are on average smaller than this, reading the whole page is cheaper than reading each
# length separately.
_SMALL_VALUE_ON_DISK = 4 << 10
_SMALL_VALUE_OVER_NETWORK = 32 << 10
# Each length gives the position of the next, so reading them separately costs a round trip per value.
_MAX_ROUND_TRIPS = 64


class RangedFile(Protocol):
    size: int
    is_remote: bool

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> Sequence[bytes]:
        """Read the ranges concurrently. Each is a start and a length."""


class InRange(NamedTuple):
    """The location of a value that can be read on its own. The range includes the four-byte length."""

    start: int
    length: int


class InPage(NamedTuple):
    """The location of a value in a compressed page. The range covers the whole page, including its header."""

    start: int
    length: int
    codec: int
    level_sections: int
    value_count: int
    number: int


ValueLocation = InRange | InPage


class LeafColumn(NamedTuple):
    """A physical column. Parquet stores a struct as one leaf column for each of its fields."""

    number: int
    max_definition: int
    max_repetition: int


def read_row_groups(file: RangedFile) -> list[Struct]:
    """Parse the row groups in a footer that pyarrow has accepted. pyarrow hides the page index's offset."""
    [trailer] = file.read_ranges([(file.size - _TRAILER_BYTES, _TRAILER_BYTES)])
    [length] = LENGTH.unpack_from(trailer)
    [footer] = file.read_ranges([(file.size - _TRAILER_BYTES - length, length)])
    return ThriftReader(footer).struct().structs(4)


class ColumnChunk:
    """One leaf column of one row group.

    Its constructor and methods raise `Unsupported` or `ParquetDamage`.
    """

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
        # Writers store an offset of 0 for a page that does not exist.
        self._start = min(filter(None, (metadata.size(9), metadata.size(11, 0))), default=0)
        self._end = self._start + metadata.size(7)
        if self._end > file.size:
            raise ParquetDamage("a column runs past the end of the file")
        if not leaf.max_repetition and self._entry_count != self._row_count:
            raise ParquetDamage("a column has another length than its row group")
        self._heads: dict[int, bytes] = {}
        """The first bytes of each page, keyed by the page's offset."""

    def places(self, item: int = 0) -> list[ValueLocation | None]:
        """Return the location of each row's value, or None for a null.

        In a column of lists, the value is the list's element number `item`.
        """
        all_pages = self._pages()
        data_pages = [page for page in all_pages if not page.header.is_dictionary]
        if not data_pages:
            raise Unsupported
        is_present = [self._presence(page) for page in data_pages]
        for page, mask in zip(data_pages, is_present, strict=True):
            page.value_count = int(mask.sum())
        self._locate_plain_values([page for page in all_pages if not page.header.has_indices])

        values: list[ValueLocation] = []
        for page in data_pages:
            if not page.header.has_indices:
                values += page.locations
            elif all_pages[0].header.is_dictionary:
                values += page.look_up(all_pages[0].locations)
            else:
                raise ParquetDamage("a page points into a dictionary that is not there")
        remaining = iter(values)
        entries = [next(remaining) if present else None for present in np.concatenate(is_present).tolist()]
        return self._list_items(data_pages, entries, item) if self._leaf.max_repetition else entries

    def _pages(self) -> list["_LazyPage"]:
        """Read the header of each page."""
        self._fetch_indexed_heads()
        found: list[_LazyPage] = []
        start = self._start
        entries_left = self._entry_count
        while entries_left > 0:
            page = self._header_at(start)
            if start + page.length > self._end:
                raise Unsupported  # Some old writers understated a chunk's length. pyarrow corrects for them.
            if page.is_dictionary and (found or page.entry_count > _MAX_ENTRIES):
                raise ParquetDamage("a dictionary page is out of place, or too long")
            found.append(_LazyPage(self._file, start, page, self._heads[start]))
            start += page.length
            if not page.is_dictionary:
                entries_left -= page.entry_count
        if entries_left < 0:
            raise ParquetDamage("its pages hold more values than the footer states")
        return found

    def _fetch_indexed_heads(self) -> None:
        """Prefetch all page headers in one round trip, if the file has a page index.

        The page index is only a hint. `_pages` still finds each page from the end of the previous one.
        """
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

    def _header_at(self, start: int) -> PageHeader:
        limit = min(_MAX_HEADER_BYTES, self._end - start)
        while True:
            head = self._heads.get(start, b"")
            try:
                return pages.read_page_header(head, self._codec, self._level_sections)
            except EndedEarly:
                if len(head) >= limit:
                    raise
            # Read more. A header can be long, because its statistics may contain whole values.
            length = min(limit, max(_HEAD_BYTES, 16 * len(head)))
            [self._heads[start]] = self._file.read_ranges([(start, length)])

    def _presence(self, page: "_LazyPage") -> np.ndarray:
        """Return a mask of the page's entries that have a value."""
        # If the footer says that there are no nulls, the page need not be decompressed. The number of values
        # is verified later, when the page is read.
        if self._has_no_nulls and not self._leaf.max_repetition:
            return np.ones(page.header.entry_count, bool)
        highest = self._leaf.max_definition
        return np.equal(page.levels(page.sections().definition, highest), highest)

    def _list_items(
        self, data_pages: Sequence["_LazyPage"], entries: Sequence[ValueLocation | None], item: int
    ) -> list[ValueLocation | None]:
        """Select the element `item` of each row's list.

        A row starts at an entry whose repetition level is 0, and may continue in the next page.
        """
        levels = [page.levels(page.sections().repetition, 1) for page in data_pages]
        starts = np.flatnonzero(np.concatenate(levels) == 0).tolist()
        if len(starts) != self._row_count or starts[:1] != [0]:
            raise ParquetDamage("a column has another length than its row group")
        rows = pairwise([*starts, len(entries)])
        return [entries[start + item] if start + item < end else None for start, end in rows]

    def _locate_plain_values(self, plain_pages: Sequence["_LazyPage"]) -> None:
        """Set the `locations` of each page."""
        bounds: dict[_LazyPage, list[int]] = {}
        for page in plain_pages:
            header, count = page.header, page.value_count
            if count * LENGTH.size > header.full_length:
                raise ParquetDamage("a page does not hold as many values as it should")
            if header.codec is not Codec.NONE:
                whole = (page.start, header.length, int(header.codec), self._level_sections, count)
                page.locations = [InPage(*whole, number) for number in range(count)]
                continue
            values_start = page.sections().values_start
            if self._is_cheaper_whole(header, count):
                bounds[page] = pages.value_bounds(page.whole_body(), values_start, count)
            else:
                bounds[page] = [values_start]
        self._walk_length_prefixes(bounds)
        for page, found in bounds.items():
            pages.check_filled(found[-1], page.header.full_length)
            page.locations = [InRange(page.body_start + start, end - start) for start, end in pairwise(found)]

    def _is_cheaper_whole(self, page: PageHeader, count: int) -> bool:
        if self._file.is_remote:
            return count > _MAX_ROUND_TRIPS or page.full_length < count * _SMALL_VALUE_OVER_NETWORK
        return page.full_length < count * _SMALL_VALUE_ON_DISK

    def _walk_length_prefixes(self, bounds: dict["_LazyPage", list[int]]) -> None:
        """Extend each page's `bounds` to all its values. Each round reads one length from every page."""
        unfinished = list(bounds)
        while unfinished := [page for page in unfinished if len(bounds[page]) <= page.value_count]:
            ranges = [(page.body_start + bounds[page][-1], LENGTH.size) for page in unfinished]
            if any(start + length > self._file.size for start, length in ranges):
                raise ParquetDamage("a value runs past the end of its page")
            for page, prefix in zip(unfinished, self._file.read_ranges(ranges), strict=True):
                bounds[page].append(pages.value_end(prefix, bounds[page][-1], page.header.full_length))


class _LazyPage:
    """A page whose body is read only as far as it is needed."""

    def __init__(self, file: RangedFile, start: int, header: PageHeader, head: bytes) -> None:
        self.start = start
        self.header = header
        self.body_start = start + header.header_length
        self.value_count = header.entry_count
        """The number of values. For a data page, `ColumnChunk.places` lowers it to leave out the nulls."""
        self.locations: Sequence[ValueLocation] = ()
        """For a plain page, the location of each value, once `ColumnChunk.places` has found them."""
        self._file = file
        self._head = head
        self._body_prefix: Bytes = b""
        """The start of the decompressed body, as far as it has been read."""

    def look_up(self, dictionary: Sequence[ValueLocation]) -> list[ValueLocation]:
        """Return the locations of the dictionary's values that this page's indices point to."""
        if self.value_count == 0:
            return []
        reader = ThriftReader(self.body(slice(self.sections().values_start, self.header.full_length)))
        width = reader.byte()
        indices = pages.read_rle_integers(reader.rest(), width, self.value_count)
        if indices.max() >= len(dictionary):
            raise ParquetDamage("a page points past the end of its dictionary")
        return [dictionary[index] for index in indices.tolist()]

    def sections(self) -> pages.PageSections:
        return pages.sections(self.header, self.body)

    def levels(self, section: slice, highest: int) -> np.ndarray:
        levels = pages.read_rle_integers(self.body(section), highest.bit_length(), self.header.entry_count)
        if levels.max(initial=0) > highest:
            raise ParquetDamage("a page has a level that its column cannot have")
        return levels

    def whole_body(self) -> memoryview:
        return pages.full_body(self.header, self._stored(self.header.stored_length))

    def body(self, section: slice) -> Bytes:
        """Return a section near the start of the decompressed body."""
        header = self.header
        end = min(section.stop, header.full_length)
        if len(self._body_prefix) >= end:
            return self._body_prefix[section]
        if header.codec is Codec.NONE or end <= sum(header.level_lengths or ()):
            self._body_prefix = self._stored(end)  # This part is not compressed.
        else:
            # Keep only the start. Otherwise the whole chunk would end up in memory.
            self._body_prefix = bytes(self.whole_body()[: max(end, _KEPT_BYTES)])
        return self._body_prefix[section]

    def _stored(self, length: int) -> bytes:
        if self.header.header_length + length <= len(self._head):
            return self._head[self.header.header_length :][:length]
        return self._file.read_ranges([(self.body_start, length)])[0]
