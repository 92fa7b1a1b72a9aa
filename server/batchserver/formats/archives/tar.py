"""Reads the members of a tar file (v7, ustar, GNU or PAX) in one forward pass.

We do not use `tarfile`, because it is several times slower and treats a damaged header as the end of the
archive.

    extended headers (optional) | header | data | ...next member... | end marker

An extended header has data of its own, such as a long name, which applies to the member that follows. Headers
and data are padded to blocks of 512 bytes, and the end marker is a block of zeros. If more archives follow
the marker, they are read too.

Every header's checksum is verified. Anything that stops the pass before a clean end raises `TarDamage`.
"""

import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Protocol

from batchserver.core.files import open_ranges

BLOCK = 512
MAX_EXTENDED_HEADER = 1 << 20
# This is more than the zero padding that any common blocking factor leaves after the end marker.
_MAX_PADDING = 1 << 20

# The reasons for a `TarDamage`. Indexes store these texts, so they must not change.
TRUNCATED = "shard is truncated"
DAMAGED_HEADER = "shard has a damaged header"
DATA_AFTER_END = "shard goes on after its end marker"

_END_MARKER = bytes(BLOCK)
_MAX_SIZE = 1 << 62

# The offsets of a header's fields.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_KIND = 156
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)
_HEADER_HAS_MORE_SPARSE_MAP = 482
_BLOCK_HAS_MORE_SPARSE_MAP = 504

# The values of a header's type flag.
_FILE_KINDS = b"0\x007"
_KINDS_WITHOUT_DATA = b"123456"
_EXTENSION_KINDS = b"xXgLK"
_FOLDER = ord("5")
_SPARSE = ord("S")
_LONG_NAME = ord("L")
_PAX_KINDS = b"xX"


class TarStream(Protocol):
    """The methods that this module needs of a plain or decompressed file. Seeks only move forward."""

    def read(self, size: int, /) -> bytes: ...
    def seek(self, position: int, /) -> int: ...
    def tell(self) -> int: ...


class TarMember(NamedTuple):
    name: str
    kind: int
    start: int
    """The offset of the member's first header, including extended headers."""
    data_start: int
    size: int

    @property
    def is_file(self) -> bool:
        return self.kind in _FILE_KINDS

    @property
    def is_folder(self) -> bool:
        return self.kind == _FOLDER


class TarDamage(Exception):
    """The rest of the file cannot be read."""

    def __init__(self, reason: str, cut_member: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.cut_member = cut_member
        """The member's name, if the file ends in the middle of a member's data."""


def padded(size: int) -> int:
    """Round `size` up to whole blocks."""
    return (size + BLOCK - 1) & -BLOCK


def is_header(block: bytes) -> bool:
    """Return whether `block` is a tar header with a correct checksum."""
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
    signed = unsigned - 256 * sum(byte > 127 for byte in block)  # Some old writers sum signed bytes.
    return stated in (unsigned, signed)


def _number(field: bytes) -> int:
    """Parse a numeric field: octal digits, or GNU's base-256 form for large values."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _pax_values(data: bytes) -> dict[bytes, bytes]:
    """Parse PAX records. Each is `LENGTH key=value` and a newline, where LENGTH counts the whole record."""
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
    """Read the member whose headers begin at `start`, and leave `file` at the start of its data.

    Returns None at the end marker. Pass the block at `start` as `first_block` if it has already been read.
    """
    file.seek(start + len(first_block))
    position = start
    extended: dict[bytes, bytes] = {}
    while True:
        header = first_block if first_block and position == start else file.read(BLOCK)
        if not is_header(header):
            if header == _END_MARKER:
                return None
            raise TarDamage(TRUNCATED if len(header) < BLOCK else DAMAGED_HEADER)
        position += BLOCK
        kind = header[_KIND]
        try:
            size = _number(header[_SIZE])
            if kind not in _EXTENSION_KINDS:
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
        has_more = header[_HEADER_HAS_MORE_SPARSE_MAP]
        while has_more:
            has_more = file.read(BLOCK).ljust(BLOCK, b"\0")[_BLOCK_HAS_MORE_SPARSE_MAP]
            position += BLOCK
    if extended:
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
        if any(key.startswith(b"GNU.sparse.") for key in extended):
            kind = _SPARSE
    if kind == 0 and name.endswith(b"/"):  # v7 has no type flag for folders.
        kind = _FOLDER
    if kind in _KINDS_WITHOUT_DATA:
        size = 0
    return TarMember(name.decode("utf-8", "backslashreplace"), kind, start, position, size)


def _read_extension(file: TarStream, kind: int, size: int) -> dict[bytes, bytes]:
    """Read an extended header's data, and return the next member's attributes under their PAX keys."""
    if not 0 <= size <= MAX_EXTENDED_HEADER:
        raise ValueError("impossible size")
    data = file.read(padded(size))[:size]
    if len(data) < size:
        raise TarDamage(TRUNCATED)
    if kind == _LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    # Most PAX headers hold only times, and are not worth parsing.
    if kind in _PAX_KINDS and (b"path=" in data or b"size=" in data):
        return _pax_values(data)
    return {}


def members(file: TarStream) -> Iterator[TarMember]:
    """Yield each member, with `file` positioned at its data.

    A member whose data is truncated is still yielded. The next iteration then raises `TarDamage`.
    """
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
    """Return the first member of the next archive, as after `cat a.tar b.tar`, or None if there is none."""
    for start in range(marker + BLOCK, marker + _MAX_PADDING + 2 * BLOCK, BLOCK):
        block = file.read(BLOCK)
        if is_header(block):
            return read_member(file, start, block)
        if block.count(0) < len(block):
            break
        if len(block) < BLOCK:
            return None
    # Too many zeros also count as damage, because an unfinished download may have preallocated the file.
    raise TarDamage(DATA_AFTER_END)


def member_file(file: TarStream, member: TarMember) -> BinaryIO:
    """Open a member of an uncompressed tar as a seekable file, which reads only the parts that are used."""

    def read_range(start: int, end: int) -> bytes:
        file.seek(member.data_start + start)
        return file.read(end - start)

    return open_ranges(member.size, read_range, buffer_size=4096)
