"""Text as people and their editors save it."""

import codecs

from batchserver.core.errors import ConfigError

# UTF-32 LE comes before UTF-16 LE, whose mark begins its own.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
SNIFFED_BYTES = 4096


def detect_encoding(data: bytes) -> tuple[str, int]:
    """The encoding of a file that begins with `data`, and the length of its byte order mark."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding, len(mark)
    head = data[:SNIFFED_BYTES]
    if 0 in head:
        if len(head) % 4 == 0 and any(head):
            # In UTF-32 the highest byte is always zero, and the next is a plane, nearly always the first.
            for encoding, highest, plane in (("utf-32-le", 3, 2), ("utf-32-be", 0, 1)):
                if not any(head[highest::4]) and 8 * head[plane::4].count(0) >= len(head):
                    return encoding, 0
        # Without a mark, UTF-16 is certain only if most of its high bytes are zero and hardly a low one.
        even, odd, units = head[0::2].count(0), head[1::2].count(0), len(head) // 2
        if 2 * max(even, odd) >= units and 8 * min(even, odd) < max(even, odd):
            return ("utf-16-le" if odd > even else "utf-16-be"), 0
    return "utf-8", 0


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


def unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_lines(data: bytes, name: str) -> list[str]:
    """The lines of a file that a config names, blank ones included, so that line numbers hold."""
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None
    # Files joined with `cat` keep the mark of each.
    return unix_newlines(text).replace("\n\ufeff", "\n").split("\n")
