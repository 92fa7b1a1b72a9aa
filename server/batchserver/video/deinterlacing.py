"""Deinterlaces with FFmpeg's `yadif` filter, which outputs one frame for each input frame.

The filter uses integer arithmetic, and its SIMD and plain code agree. A frame's result depends only on that
frame and its two neighbours, so it is the same in every clip that contains the frame.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.videos.demuxing import require_av
from batchserver.video.display import repacked

# The filter needs 3 samples on each side of a plane, and one chroma sample may cover 4 pixels.
_MIN_SIDE = 12


def needs_deinterlacing(frame: Any) -> bool:
    return frame.interlaced_frame and min(frame.width, frame.height) >= _MIN_SIDE


def with_neighbours(frames: np.ndarray, count: int) -> np.ndarray:
    """Return the frames that must be decoded to deinterlace `frames`, in a video of `count` frames."""
    return np.unique(np.add.outer(frames, (-1, 0, 1)).clip(0, count - 1))


def deinterlaced(frames: Iterator[Any]) -> Iterator[Any]:
    """Deinterlace PyAV frames. Progressive frames pass through unchanged."""
    for size, run in itertools.groupby(map(repacked, frames), lambda frame: (frame.width, frame.height)):
        yield from (_deinterlaced_at_one_size if min(size) >= _MIN_SIDE else iter)(run)


def _deinterlaced_at_one_size(frames: Iterator[Any]) -> Iterator[Any]:
    first = next(frames)
    graph = require_av().filter.Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add_buffer(width=first.width, height=first.height, format=first.format, time_base=Fraction(1)),
        graph.add("yadif", "mode=send_frame:deint=interlaced"),
        graph.add("buffersink"),
    ).configure()
    graph.push(first)
    for following in itertools.chain(frames, [None]):
        if following is not None and following.format.name != first.format.name:
            raise BadRecord("the video's pixel format changes in mid-stream; encode it again")
        graph.push(following)
        yield graph.pull()
