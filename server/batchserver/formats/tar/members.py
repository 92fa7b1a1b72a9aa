"""The members of a tar file (v7, ustar, GNU, PAX), in one pass that only moves forward.

`tarfile` is several times slower, and takes a damaged header for the end of the archive.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

BLOCK = 512
MAX_EXTENDED_HEADER = 1 << 20
# More than the padding of any usual blocking factor.
_MAX_PADDING = 1 << 20

_END = bytes(BLOCK)
_FILES = b"0\x007"
_WITHOUT_DATA = b"123456"
_EXTENSIONS = b"xXgLK"
_FOLDER, _SPARSE, _LONG_NAME = b"5SL"
_PAX = b"xX"


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def seek(self, position: int, /) -> int: ...
    def tell(self) -> int: ...


class Member(NamedTuple):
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
        self.reason, self.cut_member = reason, cut_member


def padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


def is_header(block: bytes) -> bool:
    if len(block) < BLOCK:
        return False
    try:
        stated = _number(block[148:156])
    except ValueError:
        return False
    # The checksum counts its own field as spaces. Adler-32's low half is 1 + the sum of bytes, modulo 65521.
    correction = 256 - sum(block[148:156])
    if stated == (zlib.adler32(block) & 0xFFFF) - 1 + correction:
        return True
    unsigned = sum(block) + correction
    return stated in (unsigned, unsigned - 256 * sum(byte > 127 for byte in block))


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _pax_values(data: bytes) -> dict[bytes, bytes]:
    values, position = {}, 0
    while position < len(data) and data[position]:
        space = data.index(b" ", position)
        end = position + int(data[position:space])
        if not space < end <= len(data):
            raise ValueError("a PAX record has an impossible length")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        values[key], position = value, end
    return values


def read_member(file: Stream, start: int) -> Member | None:
    """The member whose headers begin at `start`, leaving `file` at its data. None at the end marker."""
    file.seek(start)
    position = start
    extended: dict[bytes, bytes] = {}
    while True:
        header = file.read(BLOCK)
        if not is_header(header):
            if header == _END:
                return None
            raise TarDamage("shard is truncated" if len(header) < BLOCK else "shard has a damaged header")
        position += BLOCK
        kind = header[156]
        try:
            size = _number(header[124:136])
            if kind not in _EXTENSIONS:
                size = int(extended.get(b"size", size))
            if size < 0 or size > (MAX_EXTENDED_HEADER if kind in _EXTENSIONS else 1 << 62):
                raise ValueError("impossible size")
            if kind not in _EXTENSIONS:
                break
            data = file.read(padded(size))
            position += len(data)
            if len(data) < size:
                raise TarDamage("shard is truncated")
            if kind == _LONG_NAME:
                extended[b"path"] = data[:size].partition(b"\0")[0]
            elif kind in _PAX and (b"path=" in data or b"size=" in data):  # most hold only times
                extended.update(_pax_values(data[:size]))
        except ValueError:
            raise TarDamage("shard has a damaged header") from None

    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    if kind == _SPARSE:
        more = header[482]
        while more:
            more = file.read(BLOCK).ljust(BLOCK, b"\0")[504]
            position += BLOCK
    if extended:
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
        if any(key.startswith(b"GNU.sparse.") for key in extended):
            kind = _SPARSE
    if kind == 0 and name.endswith(b"/"):
        kind = _FOLDER
    return Member(
        name.decode("utf-8", "backslashreplace"), kind, start, position, 0 if kind in _WITHOUT_DATA else size
    )


def members(file: Stream) -> Iterator[Member]:
    """Each member, with `file` at its data. That a member was cut short shows only at the next step."""
    start = 0
    while member := read_member(file, start):
        yield member
        end = member.data_start + member.size
        if file.tell() < end:
            file.seek(end - 1)
            if not file.read(1):
                raise TarDamage("shard is truncated", member.name)
        start = padded(end)
    rest = file.read(_MAX_PADDING + 1)
    if len(rest) > _MAX_PADDING or rest.count(0) < len(rest):
        raise TarDamage("shard goes on after its end marker")
