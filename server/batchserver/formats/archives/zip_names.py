"""Decodes the names of a zip's members.

A name is UTF-8 if a flag says so, or if Info-ZIP's Unicode path field repeats it. macOS and Linux write UTF-8
without either. Any other name outside ASCII is a *legacy name*, in the code page of the machine that wrote
the zip. Only the config's `zip_encoding` can say which that was, and the default is the format's own, 437.

A name is decoded before it is split into folders, because in Japanese and Chinese code pages the second byte
of a character may be that of a backslash.
"""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Sequence

from batchserver.core.errors import ConfigError
from batchserver.formats.archives.code_pages import DOS, guess_code_page

_NAME_IS_UTF8 = 0x800
_EXTRA_FIELD = struct.Struct("<HH")  # An extra field's kind and length.
_UNICODE_PATH = 0x7075


def member_names(infos: Sequence[zipfile.ZipInfo], encoding: str | None, url: str) -> list[str]:
    """Return each member's name with `/` between its folders. A folder's own name ends with one."""
    names = [_stored_name(info) for info in infos]
    legacy = _legacy_names(names)
    if encoding is None:
        _refuse_misread_folders(legacy, url)
    # A short legacy name may be valid UTF-8 by chance, so a stated code page applies to all names or none.
    tries_utf8 = encoding in (None, DOS) or not legacy

    def decoded(name: bytes) -> str:
        if tries_utf8 and _is_utf8(name):
            return name.decode()
        try:
            return name.decode(encoding or DOS)
        except UnicodeError:
            raise ConfigError(
                f"{url} has the name {name!r:.100}, which is not {encoding}; "
                f"its names look like `zip_encoding: {guess_code_page(legacy)}`"
            ) from None

    return [(name if isinstance(name, str) else decoded(name)).replace("\\", "/") for name in names]


def guess_encoding(infos: Sequence[zipfile.ZipInfo]) -> tuple[str, str] | None:
    """Return the likely code page and one name that is decoded with it, or None if no name is legacy."""
    legacy = _legacy_names([_stored_name(info) for info in infos])
    if not legacy:
        return None
    encoding = guess_code_page(legacy)
    return encoding, legacy[0].decode(encoding, "replace")


def _stored_name(info: zipfile.ZipInfo) -> str | bytes:
    """Return the name as text if the zip states its encoding, or else its bytes.

    `info.filename` is not used, because it follows the Unicode path field only since Python 3.12.
    """
    name = info.orig_filename.partition("\0")[0]
    if info.flag_bits & _NAME_IS_UTF8:
        return name
    if info.extra and (stated := _unicode_path(info)):
        return stated
    return name if name.isascii() else name.encode(DOS)


def _unicode_path(info: zipfile.ZipInfo) -> str | None:
    """The field holds a version, the CRC of the ordinary name, and the name in UTF-8.

    It is out of date if the CRC differs, since a tool that does not know the field has renamed the member.
    """
    extra = info.extra
    while len(extra) >= _EXTRA_FIELD.size:
        kind, length = _EXTRA_FIELD.unpack_from(extra)
        end = _EXTRA_FIELD.size + length
        if kind == _UNICODE_PATH:
            content = extra[_EXTRA_FIELD.size : end]
            if content[:5] == struct.pack("<BI", 1, zlib.crc32(info.orig_filename.encode(DOS))):
                with contextlib.suppress(UnicodeError):
                    return content[5:].decode().partition("\0")[0]
        extra = extra[end:]
    return None


def _legacy_names(names: Sequence[str | bytes]) -> list[bytes]:
    return [name for name in names if isinstance(name, bytes) and not _is_utf8(name)]


def _is_utf8(name: bytes) -> bool:
    try:
        name.decode()
    except UnicodeError:
        return False
    return True


def _refuse_misread_folders(legacy: Sequence[bytes], url: str) -> None:
    """Refuse to assume code page 437 if that would garble the folders, which give labels and captions."""
    in_folders = [name for name in legacy if not name[: max(map(name.rfind, b"/\\")) + 1].isascii()]
    if not in_folders:
        return
    encoding = guess_code_page(legacy)
    for name in in_folders:
        likely = name.decode(encoding, "replace")
        if likely != name.decode(DOS):
            raise ConfigError(
                f"{url} does not state the encoding of its names. If one of them is {likely!r:.100}, add "
                f"`zip_encoding: {encoding}` to the source. Otherwise name the code page of the machine that "
                f"wrote it. Earlier releases read it as `zip_encoding: {DOS}`"
            )
