"""Text as people and their editors save it."""

import codecs
import json
from typing import Any

from pydantic_core import from_json

from batchserver.core.errors import ConfigError

SNIFFED_BYTES = 4096
"""As many as `detect_encoding` looks at."""
MAX_CAPTION_BYTES = 1 << 20
"""Of a caption as it is stored. A list of captions counts as one."""
CAPTION_TOO_LARGE = f"its caption is over {MAX_CAPTION_BYTES >> 20} MiB"


def detect_encoding(data: bytes) -> tuple[str, int]:
    """The encoding of a file that begins with `data`, and the length of its byte order mark.

    The name includes the byte order, so that any line of the file can be decoded on its own.
    """
    encoding: str = json.detect_encoding(data)
    mark_length = len("".encode(encoding))
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data.startswith(codecs.BOM_UTF16_LE) else "-be"
    elif encoding.startswith("utf-16") and not _has_zero_high_bytes(data[:SNIFFED_BYTES], encoding):
        encoding = "utf-8"  # Its NULs then get it refused.
    return encoding.removesuffix("-sig"), mark_length


def _has_zero_high_bytes(head: bytes, encoding: str) -> bool:
    """Whether half of the characters confirm the byte order, which the library takes from the first alone.

    A first character such as U+4E00 looks like a letter in the other order.
    """
    high_bytes = head[1::2] if encoding == "utf-16-le" else head[0::2]
    return 2 * high_bytes.count(0) >= len(head) // 2


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, without its mark and with line ends untouched. Never guesses a code page."""
    encoding, start = detect_encoding(data)
    try:
        text = data[start:].decode(encoding)
    except UnicodeDecodeError as error:
        line = data[start : start + error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not valid {encoding.upper()} (byte 0x{error.object[error.start]:02x}), "
            "and its encoding cannot be told from the bytes; save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"line {line} holds a NUL, so this is not text, or is UTF-16 without a byte order mark; "
            "save the file as UTF-8"
        )
    return text


def decode_caption(data: bytes) -> str:
    """Like `decode_text`, but it also raises ValueError for more than `MAX_CAPTION_BYTES`."""
    if len(data) > MAX_CAPTION_BYTES:
        raise ValueError(CAPTION_TOO_LARGE)
    return decode_text(data)


def load_json(text: str | bytes) -> Any:
    """`json.loads`, in a third of the time."""
    try:
        return from_json(text, cache_strings=False)
    except (ValueError, TypeError):
        # The faster parser refuses the surrogates that spell a file name which is not UTF-8, escaped or not.
        return json.loads(text)


def unix_newlines(text: str) -> str:
    """`str.splitlines` would also split at form feeds and Unicode separators, which captions may hold."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_lines(data: bytes, name: str) -> list[str]:
    """The lines of a file that a config names, blank ones included, so that line numbers hold."""
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None
    # Files joined with `cat` keep the mark of each.
    return unix_newlines(text).replace("\n\ufeff", "\n").split("\n")
