"""The members of a tar file (v7, ustar, GNU, PAX), in one pass that only moves forward.

`tarfile` is several times slower, and takes a damaged header for the end of the archive.

A member is any number of extended headers (each with data of its own, such as a long name), then its own
header, then its data. All are padded to blocks of 512 bytes, and a block of zeros ends the archive. Further
archives may follow it, and are read too. Every header's checksum is verified, and whatever stops the pass
before a clean end raises `TarDamage`.
"""

import io
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Protocol

from batchserver.core.files import SeekableReader

BLOCK = 512
MAX_EXTENDED_HEADER = 1 << 20
# More than the padding of any usual blocking factor.
_MAX_PADDING = 1 << 20

# The reasons of `TarDamage`. Indexes store them.
TRUNCATED = "shard is truncated"
DAMAGED_HEADER = "shard has a damaged header"
DATA_AFTER_END = "shard goes on after its end marker"

_END = bytes(BLOCK)
_MAX_SIZE = 1 << 62

# Where a header keeps its fields.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_KIND = 156
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)
_SPARSE_MAP_GOES_ON = 482
_SPARSE_BLOCK_GOES_ON = 504

# The kinds of member.
_FILES = b"0\x007"
_WITHOUT_DATA = b"123456"
_EXTENSIONS = b"xXgLK"
_FOLDER = ord("5")
_SPARSE = ord("S")
_LONG_NAME = ord("L")
_PAX = b"xX"


class TarStream(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def seek(self, position: int, /) -> int: ...
    def tell(self) -> int: ...


class TarMember(NamedTuple):
    name: str
    kind: int
    start: int
    """Where its first header begins, extended ones included."""
    data_start: int
    size: int

    @property
    def is_file(self) -> bool:
        return self.kind in _FILES

    @property
    def is_folder(self) -> bool:
        return self.kind == _FOLDER


class TarDamage(Exception):
    """The file cannot be read on from here."""

    def __init__(self, reason: str, cut_member: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.cut_member = cut_member
        """The member inside whose data the file ends, if it does."""


def padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


def is_header(block: bytes) -> bool:
    if len(block) < BLOCK:
        return False
    try:
        stated = _number(block[_CHECKSUM])
    except ValueError:
        return False
    # The checksum is the sum of the header's bytes, with its own field counted as eight spaces.
    correction = 256 - sum(block[_CHECKSUM])
    # Adler-32 adds bytes faster than `sum` does: its low half is 1 + their sum, modulo 65521.
    if stated == (zlib.adler32(block) & 0xFFFF) - 1 + correction:
        return True
    unsigned = sum(block) + correction
    signed = unsigned - 256 * sum(byte > 127 for byte in block)  # as some old writers add them
    return stated in (unsigned, signed)


def _number(field: bytes) -> int:
    """Octal digits, or GNU's base 256 for what does not fit in them."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _pax_values(data: bytes) -> dict[bytes, bytes]:
    """Each record is `LENGTH key=value` and a line end, where the length counts all of it."""
    values = {}
    position = 0
    while position < len(data) and data[position]:
        space = data.index(b" ", position)
        end = position + int(data[position:space])
        if not space < end <= len(data):
            raise ValueError("a PAX record has an impossible length")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        values[key] = value
        position = end
    return values


def read_member(file: TarStream, start: int, first_block: bytes = b"") -> TarMember | None:
    """The member whose headers begin at `start`, leaving `file` at its data. None at the end marker.

    `first_block` is the block at `start`, if it has been read already.
    """
    file.seek(start + len(first_block))
    position = start
    extended: dict[bytes, bytes] = {}
    while True:
        header = first_block if first_block and position == start else file.read(BLOCK)
        if not is_header(header):
            if header == _END:
                return None
            raise TarDamage(TRUNCATED if len(header) < BLOCK else DAMAGED_HEADER)
        position += BLOCK
        kind = header[_KIND]
        try:
            size = _number(header[_SIZE])
            if kind not in _EXTENSIONS:
                size = int(extended.get(b"size", size))
                if not 0 <= size <= _MAX_SIZE:
                    raise ValueError("impossible size")
                break
            extended.update(_read_extension(file, kind, size))
            position += padded(size)
        except ValueError:
            raise TarDamage(DAMAGED_HEADER) from None

    name = header[_NAME].partition(b"\0")[0]
    if header[_NAME_PREFIX.start] and header[_MAGIC] == b"ustar\0":
        name = header[_NAME_PREFIX].partition(b"\0")[0] + b"/" + name
    if kind == _SPARSE:
        goes_on = header[_SPARSE_MAP_GOES_ON]
        while goes_on:
            goes_on = file.read(BLOCK).ljust(BLOCK, b"\0")[_SPARSE_BLOCK_GOES_ON]
            position += BLOCK
    if extended:
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
        if any(key.startswith(b"GNU.sparse.") for key in extended):
            kind = _SPARSE
    if kind == 0 and name.endswith(b"/"):  # v7 has no kind for a folder
        kind = _FOLDER
    if kind in _WITHOUT_DATA:
        size = 0
    return TarMember(name.decode("utf-8", "backslashreplace"), kind, start, position, size)


def _read_extension(file: TarStream, kind: int, size: int) -> dict[bytes, bytes]:
    """What an extended header says of the next member, under PAX's keys."""
    if not 0 <= size <= MAX_EXTENDED_HEADER:
        raise ValueError("impossible size")
    data = file.read(padded(size))[:size]
    if len(data) < size:
        raise TarDamage(TRUNCATED)
    if kind == _LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    # Most PAX headers hold only times, and are not worth parsing.
    if kind in _PAX and (b"path=" in data or b"size=" in data):
        return _pax_values(data)
    return {}


def members(file: TarStream) -> Iterator[TarMember]:
    """Each member, with `file` at its data. That a member was cut short shows only at the next step."""
    start = 0
    while member := read_member(file, start) or _after_end_marker(file, start):
        yield member
        end = member.data_start + member.size
        if file.tell() < end:
            file.seek(end - 1)
            if not file.read(1):
                raise TarDamage(TRUNCATED, member.name)
        start = padded(end)


def _after_end_marker(file: TarStream, marker: int) -> TarMember | None:
    """The first member of the next archive, as `cat a.tar b.tar` leaves it. None if only padding follows."""
    for start in range(marker + BLOCK, marker + _MAX_PADDING + 2 * BLOCK, BLOCK):
        block = file.read(BLOCK)
        if is_header(block):
            return read_member(file, start, block)
        if block.count(0) < len(block):
            break
        if len(block) < BLOCK:
            return None
    # A download that reserves its file's size leaves a long stretch of zeros.
    raise TarDamage(DATA_AFTER_END)


def member_file(file: TarStream, member: TarMember) -> BinaryIO:
    """A member of an uncompressed tar as a file of its own, of which only what is asked for is read."""
    return io.BufferedReader(_MemberData(file, member), 4096)


class _MemberData(SeekableReader):
    def __init__(self, file: TarStream, member: TarMember) -> None:
        super().__init__(member.size)
        self._file = file
        self._data_start = member.data_start

    def read_range(self, start: int, end: int) -> bytes:
        self._file.seek(self._data_start + start)
        return self._file.read(end - start)
