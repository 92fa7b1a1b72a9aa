"""Reads zip archives in place. `zipfile` parses the directory, and each member is then one range of bytes.

    local header | data, stored or deflated | optional descriptor | ...next member... | directory

The directory states each member's offset, sizes and CRC, and the index keeps them. The CRC is repeated in the
local header, or in the descriptor if the writer could not seek. `content` returns a member only if it has the
indexed size and CRC. If it does not, the repeated CRC tells a damaged member (`BadRecord`) from an archive
that was rewritten (`NotTheMember`).

Nothing is extracted to disk, so a member's name is never used as a path.
"""

import stat
import struct
import threading
import zipfile
import zlib
from typing import BinaryIO, NamedTuple

from batchserver.core.errors import BadRecord, ConfigError, raise_if_out_of_memory
from batchserver.formats.archives import zip_names

# The signature, the CRC, and the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<4s10xI8xHH")
LOCAL_HEADER_BYTES = _LOCAL_HEADER.size
ZIP_SIGNATURE = b"PK\x03\x04"
SUPPORTED_COMPRESSION = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""The methods that both this module and `zipfile` can read."""
_DEFLATE64 = 9  # Windows Explorer uses this method for large archives.
_COMPRESSION_BY_METHOD = {zipfile.ZIP_STORED: False, zipfile.ZIP_DEFLATED: True, _DEFLATE64: _DEFLATE64}
# Deflate64 expands up to 30,000 times and its decoder takes no limit, so it gets this much at a time.
_DEFLATE64_PIECE_BYTES = 1024
_of_thread = threading.local()
# The size of a header with the longest name and extra field, plus the descriptor.
_MAX_OVERHEAD_BYTES = LOCAL_HEADER_BYTES + 2 * 0xFFFF + 24
_ENCRYPTED = 0x1


class ZipMember(NamedTuple):
    """A file in a zip. Indexes store it as a list, so the order of the fields must not change."""

    name: str
    size: int
    start: int
    end: int
    """`start` and `end` enclose the member's local header, data and descriptor."""
    packed_size: int
    compression: int
    """False if it is stored, True for Deflate, or else the number of its method."""
    crc: int


class NotTheMember(Exception):
    """The bytes at a member's offset do not belong to that member, so the archive has changed."""


def _damaged(url: str) -> ConfigError:
    return ConfigError(
        f"{url} is not a zip, or is cut short or damaged; fetch or write it again, as a single file"
    )


def _opened(file: BinaryIO, url: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        raise _damaged(url) from None


def guess_encoding(file: BinaryIO, url: str) -> tuple[str, str] | None:
    """See `zip_names.guess_encoding`."""
    return zip_names.guess_encoding(_opened(file, url).infolist())


def directory(file: BinaryIO, url: str, encoding: str | None = None) -> tuple[list[ZipMember], list[str]]:
    """Return the files of a zip in the order of their offsets, and the names of its symbolic links.

    `encoding` is that of the names for which the zip states none.
    """
    starts_with_member = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
    archive = _opened(file, url)
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    bounds = [*(info.header_offset for info in infos), archive.start_dir]
    # If a zip is truncated just after a nested zip (such as an .npz), `zipfile` finds the nested directory
    # instead. The first member then does not start at offset 0.
    if bounds[0] < 0 or (starts_with_member and bounds[0] > 0):
        raise _damaged(url)

    members = []
    links = []
    paths = zip_names.member_names(infos, encoding, url)
    for info, path, next_start in zip(infos, paths, bounds[1:], strict=True):
        # As in `unzip`, `..` and leading slashes are dropped.
        name = "/".join(part for part in path.split("/") if part not in ("", ".", ".."))
        if not name or path.endswith("/"):
            continue
        if stat.S_ISLNK(info.external_attr >> 16):
            links.append(name)
            continue
        _require_readable(info, f"{url}/{name}")
        start = info.header_offset
        if start + LOCAL_HEADER_BYTES + info.compress_size > next_start:
            raise _damaged(url)
        end = min(next_start, start + info.compress_size + _MAX_OVERHEAD_BYTES)
        compression = _COMPRESSION_BY_METHOD[info.compress_type]
        members.append(ZipMember(name, info.file_size, start, end, info.compress_size, compression, info.CRC))
    return members, links


def _require_readable(info: zipfile.ZipInfo, url: str) -> None:
    if info.flag_bits & _ENCRYPTED:
        raise ConfigError(f"{url} is encrypted; unpack the zip, or write it again without a password")
    if info.compress_type not in _COMPRESSION_BY_METHOD:
        raise ConfigError(
            f"{url} is neither stored nor deflated; unpack the zip, or write it again with `zip -r -0`"
        )


def header_length(head: bytes | memoryview) -> int:
    """Return the length of the local header at the start of `head`."""
    signature, _, name_length, extra_length = _LOCAL_HEADER.unpack_from(head)
    if signature != ZIP_SIGNATURE:
        raise NotTheMember
    return LOCAL_HEADER_BYTES + name_length + extra_length


def data_offset(member: ZipMember, head: bytes) -> int:
    """Return the offset of a member's data in `head`, which holds the bytes from `member.start` onwards."""
    offset = header_length(head)
    _, stated_crc, _, _ = _LOCAL_HEADER.unpack_from(head)
    # A writer that cannot seek leaves the header's CRC at 0.
    if stated_crc not in (member.crc, 0) or member.start + offset + member.packed_size > member.end:
        raise NotTheMember
    return offset


def content(member: ZipMember, stored: memoryview) -> bytes:
    """Return a member's verified data. `stored` holds the bytes from `member.start` to `member.end`."""
    data_start = header_length(stored)
    data_end = data_start + member.packed_size
    packed = stored[data_start:data_end]
    inflate = _inflated64 if member.compression == _DEFLATE64 else _inflated
    data = inflate(packed, member.size) if member.compression else bytes(packed)
    if len(data) == member.size and zlib.crc32(data) == member.crc:
        return data
    # If the header or the descriptor has the indexed CRC, this is the right member, but it is damaged.
    _, stated_crc, _, _ = _LOCAL_HEADER.unpack_from(stored)
    descriptor = bytes(stored[data_end : data_end + 8])
    if stated_crc != member.crc and struct.pack("<I", member.crc) not in descriptor:
        raise NotTheMember
    raise BadRecord(f"{member.name} does not have the size and checksum that its zip states")


def _inflated(packed: memoryview, size: int) -> bytes:
    """Inflate at most `size + 1` bytes, enough to detect excess data.

    Return no bytes if the data is damaged.
    """
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, size + 1)
    except zlib.error as error:
        raise_if_out_of_memory(error)
        return b""


def _inflated64(packed: memoryview, size: int) -> bytes:
    """Like `_inflated`, for Deflate64. It stops soon after `size` bytes."""
    import inflate64

    inflater = inflate64.Inflater()
    buffers = vars(_of_thread).setdefault("buffers", {})
    pieces = []
    try:
        for start in range(0, len(packed), _DEFLATE64_PIECE_BYTES):
            piece = packed[start : start + _DEFLATE64_PIECE_BYTES]
            # inflate64 never releases its input, so each thread reuses one buffer of each length.
            buffer = buffers.get(len(piece)) or buffers.setdefault(len(piece), bytearray(len(piece)))
            buffer[:] = piece
            pieces.append(inflater.inflate(buffer))
            size -= len(pieces[-1])
            if size < 0 or inflater.eof:
                break
    except ValueError as error:
        raise_if_out_of_memory(error)
        return b""
    return b"".join(pieces)
