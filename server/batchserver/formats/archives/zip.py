"""Zip archives, read in place. `zipfile` reads the directory; a member then costs one range of bytes.

Nothing is ever extracted, so a member's name is only a name. No member is given out whole unless it has the
size and the CRC that the directory stated when it was indexed.
"""

import contextlib
import stat
import struct
import zipfile
import zlib
from typing import BinaryIO, NamedTuple

from batchserver.core.errors import BadRecord, ConfigError, raise_if_out_of_memory

# The signature, the CRC, and the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<4s10xI8xHH")
LOCAL_HEADER_BYTES = _LOCAL_HEADER.size
_SIGNATURE = b"PK\x03\x04"
# A header with the longest name and extra field, and the descriptor that may follow the data.
_MOST_AROUND_DATA = LOCAL_HEADER_BYTES + 2 * 0xFFFF + 24
_ENCRYPTED = 0x1
_NAME_IS_UTF8 = 0x800


class ZipMember(NamedTuple):
    """Indexes store it as a list, so the order is frozen."""

    name: str
    size: int
    start: int
    end: int
    """The range that holds its header, its data and its descriptor."""
    packed_size: int
    is_deflated: bool
    crc: int


class NotTheMember(Exception):
    """The bytes at a member's place are those of something else."""


def directory(file: BinaryIO, url: str) -> tuple[list[ZipMember], list[str]]:
    """The files of a zip in their stored order, and the names of its links."""
    damaged = f"{url} is no zip, or is cut short or damaged; fetch or write it again, as a single file"
    starts_with_member = file.read(len(_SIGNATURE)) == _SIGNATURE
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        raise ConfigError(damaged) from None
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    bounds = [*(info.header_offset for info in infos), archive.start_dir]
    # A zip that is cut short just after an .npz ends like a zip, but with the directory of that member.
    if bounds[0] < 0 or (starts_with_member and bounds[0] > 0):
        raise ConfigError(damaged)

    members = []
    links = []
    for info, next_start in zip(infos, bounds[1:], strict=True):
        name = _name_of(info)
        if not name or info.filename.endswith(("/", "\\")):
            continue
        if stat.S_ISLNK(info.external_attr >> 16):
            links.append(name)
            continue
        _require_readable(info, f"{url}/{name}")
        start = info.header_offset
        if start + LOCAL_HEADER_BYTES + info.compress_size > next_start:
            raise ConfigError(damaged)
        end = min(next_start, start + info.compress_size + _MOST_AROUND_DATA)
        is_deflated = info.compress_type == zipfile.ZIP_DEFLATED
        members.append(ZipMember(name, info.file_size, start, end, info.compress_size, is_deflated, info.CRC))
    return members, links


def _name_of(info: zipfile.ZipInfo) -> str:
    """Relative and with `/`. As in `unzip`, what would lead out of the archive is dropped."""
    name = info.filename
    if not info.flag_bits & _NAME_IS_UTF8 and not name.isascii():
        # macOS writes UTF-8 without saying so, which `zipfile` takes for code page 437.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    steps = name.replace("\\", "/").split("/")
    return "/".join(step for step in steps if step not in ("", ".", ".."))


def _require_readable(info: zipfile.ZipInfo, url: str) -> None:
    if info.flag_bits & _ENCRYPTED:
        raise ConfigError(f"{url} is encrypted; unpack the zip, or write it again without a password")
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ConfigError(
            f"{url} is neither stored nor deflated; unpack the zip, or write it again with `zip -r -0`"
        )


def header_length(head: bytes | memoryview) -> int:
    """Of the local header that `head` begins with."""
    signature, _, name_length, extra_length = _LOCAL_HEADER.unpack_from(head)
    if signature != _SIGNATURE:
        raise NotTheMember
    return LOCAL_HEADER_BYTES + name_length + extra_length


def data_offset(member: ZipMember, head: bytes) -> int:
    """Where a member's data begins in `head`, which was read from its `start`."""
    offset = header_length(head)
    _, stated_crc, _, _ = _LOCAL_HEADER.unpack_from(head)
    # A writer that cannot seek leaves the header's CRC at 0.
    if stated_crc not in (member.crc, 0) or member.start + offset + member.packed_size > member.end:
        raise NotTheMember
    return offset


def content(member: ZipMember, stored: memoryview) -> bytes:
    """A member's data, from the bytes between its `start` and its `end`."""
    data_start = header_length(stored)
    data_end = data_start + member.packed_size
    packed = stored[data_start:data_end]
    data = _inflated(packed, member.size) if member.is_deflated else bytes(packed)
    if len(data) == member.size and zlib.crc32(data) == member.crc:
        return data
    # The CRC is stated again in the header or after the data. If that is the indexed one, so is the member.
    _, stated_crc, _, _ = _LOCAL_HEADER.unpack_from(stored)
    descriptor = bytes(stored[data_end : data_end + 8])
    if stated_crc != member.crc and struct.pack("<I", member.crc) not in descriptor:
        raise NotTheMember
    raise BadRecord(f"{member.name} does not have the size and checksum that its zip states")


def _inflated(packed: memoryview, size: int) -> bytes:
    """It stops one byte after `size`, whatever the stream would give. Empty if that is damaged."""
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, size + 1)
    except zlib.error as error:
        raise_if_out_of_memory(error)
        return b""
