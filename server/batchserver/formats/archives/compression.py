"""Reads tar files compressed with gzip, bzip2 or xz. The compression is detected from the content."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from batchserver.core.errors import raise_if_out_of_memory
from batchserver.formats.archives.tar import BLOCK, is_header

_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_PIECE_BYTES = 1 << 18


class Unpacked:
    """The decompressed content of a file, which can only be read forward.

    Damaged data does not raise an error. It ends the content early and sets `damaged`, so that the members
    before the damage can still be used.
    """

    def __init__(self, decompressing: Any) -> None:
        self._decompressing = decompressing
        self._piece = b""
        self._piece_start = 0
        self._position = 0
        self.damaged = False

    def _next_piece(self) -> bool:
        self._piece_start += len(self._piece)
        self._piece = b""
        if not self.damaged:
            try:
                self._piece = self._decompressing.read1(_PIECE_BYTES)
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                raise_if_out_of_memory(error)
                # gzip and bz2 also report bad data as an OSError, but only a real I/O error has an errno.
                if getattr(error, "errno", None):
                    raise
                self.damaged = True
        return bool(self._piece)

    def read(self, size: int) -> bytes:
        pieces = []
        while size:
            offset = self._position - self._piece_start
            if offset < len(self._piece):
                piece = self._piece[offset : offset + size]
                pieces.append(piece)
                self._position += len(piece)
                size -= len(piece)
            elif not self._next_piece():
                break
        return b"".join(pieces)

    def seek(self, position: int) -> int:
        if position < self._position:
            raise ValueError("a compressed file cannot be read backwards")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


def unpacked(file: BinaryIO) -> Unpacked | None:
    """Return the decompressed content of `file`, or None if it is not compressed.

    `file` must be positioned at its start, and is left there.
    """
    head = file.read(BLOCK)
    file.seek(0)
    if not is_header(head):  # A plain tar starts with a member's name, which could be "BZh...".
        for magic, opener in _OPENERS.items():
            if head.startswith(magic):
                return Unpacked(opener(file))
    return None
