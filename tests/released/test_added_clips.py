"""Pins of a clip's frames and bytes.

The values were recorded from the commit that added them. Like the release's, they are never recorded again.
"""

import hashlib
import io

import av
import numpy as np

from batchserver import Clip

MILLISECONDS = [0, 33, 67, 100, 167, 200, 233, 400, 433, 467, 500, 533]


def lossless_video():
    """Its planes are the same whichever build of FFmpeg writes it."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as output:
        stream = output.add_stream("ffv1", 1000, width=80, height=48, pix_fmt="yuv420p")
        for time in MILLISECONDS:
            planes = (np.arange(72 * 80).reshape(72, 80) ** 2 // 97 + time).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.pts = time
            for packet in stream.encode(frame):
                packet.duration = 33
                output.mux(packet)
    return file


def test_the_frames_of_a_cut():
    video = Clip.open(lossless_video())
    assert [video.fills(fps) for fps in (None, 16, 30)] == [12, 10, 17]
    assert [video.starts(5, fps) for fps in (None, 16, 30)] == [8, 7, 8]
    assert np.rint(video.cut(5, 16, "middle").times * 1000).tolist() == [100, 100, 200, 233, 233]


def test_the_bytes_of_a_clip():
    digests = []
    for exact in (False, True):
        clip = Clip.open(lossless_video(), exact=exact).cut(2)
        resized = clip.resized(53, 32, "bicubic")
        odd = clip.cropped(3, 1, 60, 40).resized(20, 64, "bilinear")
        pixels = b"".join(each.pixels().tobytes() for each in (clip, resized, odd))
        digests.append(hashlib.md5(pixels).hexdigest())
    assert digests == ["c8f4ed4b03f200d807b8a537aaf27e88", "d8dd5f98e576c3c0d98b51948ff2e956"]
