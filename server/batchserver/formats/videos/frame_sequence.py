"""Presents a sequence of image files as one video file, so that it is probed and read like any other.

This container exists only in memory: a source makes it up from a folder of frames while it reads them. It has
a header with the frame rate and the number of frames, then the offset at which each frame ends, and then the
image files, unchanged.
"""

import struct
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.videos.timeline import exact_rate

SIGNATURE = b"\0frames\0"
_HEADER = struct.Struct("<8sdQ")
_OFFSET = np.dtype("<i8")
_DAMAGED = "the video is damaged: its list of frames is incomplete"


def header_of(fps: float, sizes: Sequence[int]) -> tuple[bytes, list[int]]:
    """Return the bytes before the first frame, and the offsets of the frames followed by the total size."""
    offsets = list(accumulate(sizes, initial=_HEADER.size + _OFFSET.itemsize * len(sizes)))
    return _HEADER.pack(SIGNATURE, fps, len(sizes)) + np.array(offsets[1:], _OFFSET).tobytes(), offsets


class FrameSequence:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        file.seek(0)
        try:
            _, fps, self.count = _HEADER.unpack(file.read(_HEADER.size))
            self.rate: Fraction = exact_rate(fps)
            ends = np.frombuffer(file.read(min(_OFFSET.itemsize * self.count, size)), _OFFSET, self.count)
        except (struct.error, ValueError, OverflowError):
            raise BadRecord(_DAMAGED) from None
        self._offsets = np.append(file.tell(), ends)
        if not self.count or ends[-1] != size or (np.diff(self._offsets) < 0).any():
            raise BadRecord(_DAMAGED)

    def image(self, number: int) -> bytes:
        """Return the image file of a frame."""
        start, end = self._offsets[number : number + 2].tolist()
        self._file.seek(start)
        return bytes(self._file.read(end - start))
