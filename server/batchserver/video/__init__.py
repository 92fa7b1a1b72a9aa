"""From a seekable video file to the pixels of a clip."""

from batchserver.video.clip import Clip
from batchserver.video.decode import decode_all

__all__ = ["Clip", "decode_all"]
