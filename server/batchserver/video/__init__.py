"""Turns a seekable video file into the pixels of a clip.

A `Clip` (`clip.py`) records which frames are wanted and how to transform them. When its pixels are requested,
each frame passes through these modules:

1. `decode.py` seeks to a keyframe and decodes, with `deinterlacing.py` if the video is interlaced.
2. `display.py` turns the decoded frame into 8-bit planes, with `tone_mapping.py` if it is HDR or wide-gamut.
3. `frames.py` presents the planes as a `Picture`, and `planes.py` crops and resizes them.
4. `colour.py` converts what remains to RGB, in an array from `memory.py`.

Every stage gives the same bytes on every CPU.
"""

from batchserver.video.clip import Clip
from batchserver.video.decode import decode_all

__all__ = ["Clip", "decode_all"]
