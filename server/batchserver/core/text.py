"""Decodes users' text files: configs, captions, lists and tables.

A file is UTF-8 unless it starts with a byte order mark, which may also declare UTF-16 or UTF-32. No encoding
is ever guessed, because a wrong guess would silently change captions and file names.
"""

import codecs
import json
from typing import Any

from pydantic_core import from_json

from batchserver.core.errors import ConfigError

SNIFFED_BYTES = 4096
"""How much of a file's start a reader looks at to find out what kind of file it is."""
MAX_CAPTION_BYTES = 1 << 20
"""The limit on the stored size of a caption. A list of captions counts as one."""
CAPTION_TOO_LARGE = f"its caption is over {MAX_CAPTION_BYTES >> 20} MiB"

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_MARKS = tuple(_ENCODING_BY_MARK)
_HAS_NUL = "holds a NUL, so this is not text, or is UTF-16 without a byte order mark; save the file as UTF-8"


def _declared_encoding(data: bytes) -> tuple[str, int]:
    if not data.startswith(_MARKS):
        return "utf-8", 0
    mark = next(filter(data.startswith, _MARKS))
    return _ENCODING_BY_MARK[mark], len(mark)


def file_encoding(head: bytes, name: str) -> tuple[str, int]:
    """Return the encoding of a file that starts with `head`, and the length of its byte order mark.

    This is for files that are read line by line. The encoding's name includes the byte order, so that any
    line can be decoded on its own.
    """
    encoding, start = _declared_encoding(head)
    # A file that starts with a block of zeros is damaged instead, which its reader reports.
    if not start and 0 in head[:4] and any(head[:4]):
        raise ConfigError(f"{name}: line 1 {_HAS_NUL}")
    return encoding, start


def decode_text(data: bytes) -> str:
    """Decode a whole file. The byte order mark is removed, and line ends are left as they are.

    Raises ValueError with the number of the first line that is not valid text.
    """
    encoding, start = _declared_encoding(data)
    try:
        text = data[start:].decode(encoding)
    except UnicodeDecodeError as error:
        line = data[start : start + error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not valid {encoding.upper()} (byte 0x{error.object[error.start]:02x}), "
            "and no byte order mark names another encoding; save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} {_HAS_NUL}")
    return text


def decode_caption(data: bytes) -> str:
    """Like `decode_text`, but it also raises ValueError for more than `MAX_CAPTION_BYTES`."""
    if len(data) > MAX_CAPTION_BYTES:
        raise ValueError(CAPTION_TOO_LARGE)
    return decode_text(data)


def load_json(text: str | bytes) -> Any:
    """Like `json.loads`, but about three times as fast."""
    try:
        return from_json(text, cache_strings=False)
    except (ValueError, TypeError):
        # pydantic's parser refuses lone surrogates, which Python uses for file names that are not UTF-8.
        return json.loads(text)


def unix_newlines(text: str) -> str:
    """Convert line ends to LF. Unlike `str.splitlines`, this keeps form feeds and Unicode separators."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_lines(data: bytes, name: str) -> list[str]:
    """Return the lines of a file that a config names. Blank lines are kept, so line numbers stay correct."""
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None
    # Files that were joined with `cat` have a byte order mark at the start of each part.
    return unix_newlines(text).replace("\n\ufeff", "\n").split("\n")
