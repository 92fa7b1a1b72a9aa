"""Decodes one page of a binary column.

    header | repetition levels | definition levels | values

Everything after the header is the page's *body*. Repetition levels mark where lists begin, and definition
levels mark which entries are null. A column that has no lists, or cannot be null, omits the corresponding
levels, and a dictionary page has neither.

In a version 1 data page, each section of levels starts with its length, and the whole body is compressed. In
version 2, the header has those lengths, and only the values are compressed.

Values are either *plain*, each preceded by its length in four bytes, or indices into the dictionary page.
"""

import enum
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchserver.core.errors import raise_if_out_of_memory
from batchserver.formats.parquet.thrift import ParquetDamage, Struct, ThriftReader

Bytes = bytes | memoryview

LENGTH = struct.Struct("<I")
MAX_COMPRESSED_PAGE_BYTES = 32 << 20
"""The limit before and after decompression. A larger page is too costly to decompress for a single value."""

_DATA_PAGE = 0
_DICTIONARY_PAGE = 2
_DATA_PAGE_V2 = 3
_PLAIN = 0
_PLAIN_DICTIONARY = 2
_RLE = 3
_RLE_DICTIONARY = 8
# fastparquet appends this many zero bytes to a page's values.
_PADDING = 8
_GZIP_WINDOW = 31
_WRONG_LENGTH = "a page's length differs from the length in its header"


class Unsupported(Exception):
    """The file may be valid, but it uses a feature that is not implemented here. pyarrow must read it."""


class Codec(enum.IntEnum):
    """The supported codecs, by their numbers in the format.

    For these, we can verify the decompressed length.
    """

    NONE = 0
    SNAPPY = 1
    GZIP = 2
    ZSTD = 6


class PageHeader(NamedTuple):
    header_length: int
    stored_length: int
    """The length of the body in the file."""
    full_length: int
    """The length of the body after decompression."""
    checksum: int | None
    codec: Codec
    entry_count: int
    """The number of entries, including nulls and empty lists."""
    is_dictionary: bool
    has_indices: bool
    """Whether the values are indices into the dictionary page, rather than plain values."""
    level_sections: int
    """The column's sections of levels: 0 if it is required, 1 if it is nullable, and 2 if it holds lists."""
    level_lengths: tuple[int, int] | None
    """The lengths of the repetition and definition levels, or None if they are stored in the body."""

    @property
    def length(self) -> int:
        return self.header_length + self.stored_length


def read_page_header(data: Bytes, codec: Codec, level_sections: int) -> PageHeader:
    """Parse the page header at the start of `data`. `codec` and `level_sections` are the column's."""
    reader = ThriftReader(data)
    header = reader.struct()
    kind = header.size(1)
    level_lengths = None
    if kind == _DICTIONARY_PAGE:
        details = header.field(7, Struct)
        encoding = details.size(2)
        if encoding == _PLAIN_DICTIONARY:  # Older writers use this name for a plain dictionary.
            encoding = _PLAIN
        level_lengths = (0, 0)
    elif kind == _DATA_PAGE:
        details = header.field(5, Struct)
        encoding = details.size(2)
        level_encodings = [details.size(3), details.size(4)][:level_sections]
        if any(level_encoding != _RLE for level_encoding in level_encodings):
            raise Unsupported
    elif kind == _DATA_PAGE_V2:
        details = header.field(8, Struct)
        encoding = details.size(4)
        level_lengths = (details.size(6), details.size(5))
        if not details.field(7, bool, True):
            codec = Codec.NONE
    else:
        raise Unsupported
    has_indices = encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY) and kind != _DICTIONARY_PAGE
    if encoding != _PLAIN and not has_indices:
        raise Unsupported

    full_length = header.size(2)
    stored_length = header.size(3)
    if codec is Codec.NONE and full_length != stored_length:
        raise ParquetDamage("an uncompressed page states two different lengths")
    if codec is not Codec.NONE and max(full_length, stored_length) > MAX_COMPRESSED_PAGE_BYTES:
        raise Unsupported
    if sum(level_lengths or ()) > min(full_length, stored_length):
        raise ParquetDamage("a page's levels are longer than the page")
    return PageHeader(
        header_length=reader.position,
        stored_length=stored_length,
        full_length=full_length,
        checksum=header.field(4, int) & 0xFFFFFFFF if 4 in header else None,
        codec=codec,
        entry_count=details.size(1),
        is_dictionary=kind == _DICTIONARY_PAGE,
        has_indices=has_indices,
        level_sections=level_sections,
        level_lengths=level_lengths,
    )


def full_body(page: PageHeader, stored: Bytes) -> memoryview:
    """Verify the page's checksum, and return its body with the values decompressed."""
    if page.checksum is not None and page.checksum != zlib.crc32(stored):
        raise ParquetDamage("a page fails its checksum")
    stored = memoryview(stored)
    if page.codec is Codec.NONE:
        return stored
    levels = sum(page.level_lengths or ())
    values = _decompressed(stored[levels:], page.codec, page.full_length - levels)
    return memoryview(b"".join([stored[:levels], values])) if levels else values


def _decompressed(data: memoryview, codec: Codec, length: int) -> memoryview:
    if length == 0:
        return memoryview(b"")
    try:
        if codec is Codec.GZIP:
            return memoryview(_gunzipped(data, length))
        # pyarrow does not notice if Snappy produces too few bytes, so check the length that starts the
        # stream.
        if codec is Codec.SNAPPY and ThriftReader(data).varint() != length:
            raise ParquetDamage(_WRONG_LENGTH)
        import pyarrow  # Imported late, so that a worker that serves uncompressed files never loads it.

        return memoryview(pyarrow.decompress(data, length, codec.name.lower())).cast("B")
    except (OSError, ValueError, zlib.error) as error:
        raise_if_out_of_memory(error)
        raise ParquetDamage(f"a page cannot be decompressed ({error})") from None


def _gunzipped(data: Bytes, length: int) -> bytes:
    """Decompress a page, which may consist of several concatenated gzip members."""
    content = b""
    while data and len(content) <= length:
        member = zlib.decompressobj(_GZIP_WINDOW)
        content += member.decompress(data, length + 1 - len(content))
        if not member.eof:
            raise ParquetDamage(_WRONG_LENGTH)
        data = member.unused_data
    if len(content) != length:
        raise ParquetDamage(_WRONG_LENGTH)
    return content


class PageSections(NamedTuple):
    """The positions of a page's sections within its decompressed body."""

    repetition: slice
    definition: slice
    values_start: int


def sections(page: PageHeader, body_slice: Callable[[slice], Bytes]) -> PageSections:
    """Locate the page's sections. `body_slice` returns a slice of the decompressed body."""
    if page.level_lengths is not None:
        middle = page.level_lengths[0]
        end = sum(page.level_lengths)
        return PageSections(slice(0, middle), slice(middle, end), end)
    found = [slice(0, 0)] * (2 - page.level_sections)
    end = 0
    for _ in range(page.level_sections):
        start = end + LENGTH.size
        end = value_end(body_slice(slice(end, start)), end, page.full_length)
        found.append(slice(start, end))
    return PageSections(found[0], found[1], end)


def value_end(prefix: Bytes, position: int, page_end: int) -> int:
    """Return the end offset of the value whose four-byte length, `prefix`, is stored at `position`."""
    end = position + LENGTH.size + int.from_bytes(prefix, "little")
    if end > page_end:
        raise ParquetDamage("a value runs past the end of its page")
    return end


def check_filled(values_end: int, page_end: int) -> None:
    """Require the values to fill the page.

    This catches most damaged lengths, which shift all later values.
    """
    if page_end - values_end not in (0, _PADDING):
        raise ParquetDamage("a page does not hold as many values as it should")


def value_bounds(body: memoryview, start: int, count: int) -> list[int]:
    """Return the offsets of the length prefixes of `count` plain values, and the end of the last value."""
    bounds = [start]
    position = start
    length_at = LENGTH.unpack_from
    try:
        for _ in range(count):
            position += LENGTH.size + length_at(body, position)[0]
            bounds.append(position)
    except struct.error:
        raise ParquetDamage("a value runs past the end of its page") from None
    check_filled(position, len(body))
    return bounds


class PlainPage:
    """A decompressed page of plain values. It must hold exactly `count` values, as the index recorded."""

    def __init__(self, data: Bytes, codec: Codec, level_sections: int, count: int) -> None:
        try:
            page = read_page_header(data, codec, level_sections)
        except Unsupported:
            page = None
        if page is None or page.has_indices or page.length != len(data):
            raise ParquetDamage("a page is not as it was indexed")
        self._body = full_body(page, memoryview(data)[page.header_length :])
        start = sections(page, self._body.__getitem__).values_start
        self._bounds = value_bounds(self._body, start, count)

    def value(self, number: int) -> bytes:
        return bytes(self._body[self._bounds[number] + LENGTH.size : self._bounds[number + 1]])


def read_rle_integers(data: Bytes, width: int, count: int) -> np.ndarray:
    """Decode `count` levels or dictionary indices from Parquet's hybrid of run lengths and bit packing.

    Each run is either one repeated number, or groups of eight numbers packed into `width` bits each.
    """
    if width > 32:
        raise ParquetDamage("a page's indices are too wide")
    numbers = np.empty(count, np.int64)
    reader = ThriftReader(data)
    filled = 0
    while filled < count:
        length, is_packed = divmod(reader.varint(), 2)
        if is_packed:
            run = min(8 * length, count - filled)
            # Some writers leave out the padding of the last run.
            packed = np.frombuffer(reader.take((run * width + 7) // 8), np.uint8)
            bits = np.unpackbits(packed, bitorder="little")[: run * width]
            numbers[filled : filled + run] = bits.reshape(run, width) @ (1 << np.arange(width))
        else:
            run = min(length, count - filled)
            numbers[filled : filled + run] = int.from_bytes(reader.take((width + 7) // 8), "little")
        if run == 0:
            raise ParquetDamage("a page has an empty run of levels or indices")
        filled += run
    return numbers
