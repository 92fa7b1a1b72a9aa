"""Moved to `scanning/videos.py`."""

from batchserver.index.scanning.videos import with_videos as with_videos
