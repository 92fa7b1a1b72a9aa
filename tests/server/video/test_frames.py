"""Which frames a clip has: by the numbers drawn on them, and against a plain sequential decode."""

import hashlib
import io
import json
import math
import os
from fractions import Fraction

import av
import numpy as np
import pytest

from batchserver import BadRecord, Clip, Picture
from batchserver.core.draws import Draws
from batchserver.formats.videos.probing import probe_video
from batchserver.formats.videos.timeline import frames_at
from batchserver.video import decode_all
from batchserver.video.display import Display, planes_of
from batchserver.video.frames import Frame
from support.videos import numbers, packet_like, plain_decode, remuxed, video_bytes

UNEVEN = [0, 1, 2, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23, 30, 31, 33, 34]
KINDS = {
    "b-frames": {},
    "pyramid": {"b_frames": 3, "gop": 9},
    "open": {"open_gop": True},
    "open pyramid": {"open_gop": True, "b_frames": 3, "gop": 6},
    "intra refresh": {"b_frames": 0, "frames": 30, "options": {"intra-refresh": "1"}},
    "open hevc": {"codec": "libx265", "open_gop": True},
    "uneven": {"times": UNEVEN},
    "uneven mkv": {"times": UNEVEN, "container": "matroska", "open_gop": True},
    "late": {"times": range(100, 118)},
    "edit list": {"skip": 3},
    "edit past a keyframe": {"skip": 10, "open_gop": True},
    "fragmented": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "header first": {"container": "mov"},
    "mpeg4": {"codec": "mpeg4"},
    "vp9": {"container": "webm"},
    "vp8": {"container": "webm", "codec": "libvpx"},
    "avi": {"container": "avi", "codec": "mpeg4", "b_frames": 0},
    "avi with b-frames": {"container": "avi"},
    "transport": {"container": "mpegts", "open_gop": True},
    "transport mpeg2": {"container": "mpegts", "codec": "mpeg2video"},
    "program": {"container": "mpeg"},
    "program with few times": {"container": "mpeg", "codec": "libx264"},
    "flv": {"container": "flv"},
    "gif": {"container": "gif", "rate": 25},
}


def opened(data):
    """With its probe as an index gives it back."""
    return Clip.open(io.BytesIO(data), json.loads(json.dumps(probe_video(io.BytesIO(data)))))


@pytest.mark.parametrize("kind", KINDS)
def test_every_start_gives_the_frames_of_a_plain_decode(kind):
    keywords = {"frames": 18, **KINDS[kind]}
    data = video_bytes(**keywords)
    _, expected = plain_decode(data)
    video = opened(data)
    whole = video.pixels()
    first = keywords.get("skip", 0)
    ticks = np.array(keywords.get("times", range(keywords["frames"])))
    assert numbers(whole) == list(range(first, len(ticks)))
    assert np.abs(whole.astype(int) - expected).max() <= 3
    assert video.times == pytest.approx((ticks[first:] - ticks[first]) / keywords.get("rate", 24), abs=1e-3)
    assert decode_all(io.BytesIO(data)) == len(expected)
    for start in range(video.frames):
        count = min(3, video.frames - start)
        assert np.array_equal(video.cut(count, start=start).pixels(), whole[start : start + count]), start
    for start in range(video.starts(3, fps=7)):
        clip = video.cut(3, fps=7, start=start).pixels()
        assert np.array_equal(clip, whole[[number - first for number in numbers(clip)]]), start


@pytest.mark.parametrize("fps", [5, 16, 24, 29.97, 60])
@pytest.mark.parametrize("times", [range(18), UNEVEN], ids=["even", "uneven"])
def test_each_frame_is_the_one_on_show_at_its_time(times, fps):
    data = video_bytes(times=times, b_frames=0)
    video = opened(data)
    seconds = [Fraction(time, 24) for time in times]
    end = seconds[-1] + Fraction(1, 24)
    step = 1 / Fraction(str(fps))
    assert video.fills(fps) == frames_at(probe_video(io.BytesIO(data)), fps) == math.ceil(end / step)
    assert video.starts(video.fills(fps), fps) >= 1
    assert video.starts(video.fills(fps) + 1, fps) == 0
    possible = [start for start in seconds if start + 3 * step < end]
    assert video.starts(4, fps) == len(possible)
    for start in (0, len(possible) // 2, len(possible) - 1):
        moments = [seconds[start] + place * step for place in range(4)]
        clip = video.cut(4, fps, start)
        assert numbers(clip.pixels()) == [sum(time <= moment for time in seconds) - 1 for moment in moments]
        assert (clip.start_time, clip.rate) == pytest.approx((seconds[start], fps))
    with pytest.raises(BadRecord, match="too short"):
        video.cut(4, fps, len(possible))


@pytest.mark.parametrize("rate", [24, 30, Fraction(30000, 1001)])
def test_times_that_matroska_has_rounded_neither_repeat_nor_add_a_frame(rate):
    video = opened(video_bytes(frames=14, rate=rate, container="matroska"))
    assert video.fills(float(rate)) == 14
    for start in range(video.starts(8, float(rate))):
        assert numbers(video.cut(8, float(rate), start).pixels()) == list(range(start, start + 8))


def test_first_middle_and_random_starts():
    video = opened(video_bytes(frames=13))
    assert numbers(video.cut(3, start="first").pixels()) == [0, 1, 2]
    assert numbers(video.cut(3, start="middle").pixels()) == [5, 6, 7]
    starts = {round(video.randomly_cut(10, Draws(seed)).start_time * 24) for seed in range(60)}
    assert starts == {0, 1, 2, 3}
    with pytest.raises(BadRecord, match="too short for 14 frames"):
        video.randomly_cut(14, Draws(0))
    with pytest.raises(ValueError, match="cut already"):
        video.cut(3).cut(2)


def test_a_second_video_at_the_times_of_the_first():
    control = opened(video_bytes(frames=30, rate=48, first_number=100))
    for container in ("mp4", "matroska"):
        video = opened(video_bytes(frames=20, container=container))
        assert numbers(control.at_times_of(video.cut(4, 12, start=2)).pixels()) == [104, 108, 112, 116]
        with pytest.raises(BadRecord, match="ends before"):
            control.at_times_of(video.cut(4, start=14))


def test_frames_with_one_time_are_all_served():
    def in_pairs(packets):
        for place, packet in enumerate(packets):
            packet.pts = packet.dts = place // 2 * 80
        return packets

    data = remuxed(video_bytes(frames=10, container="webm", gop=4), "webm", in_pairs)
    assert numbers(opened(data).cut(5, start=4).pixels()) == [4, 5, 6, 7, 8]


def each_frame_alone(video):
    return [numbers(video.cut(1, start=start).pixels())[0] for start in range(video.frames)]


def test_a_hidden_vp8_frame_with_the_time_of_a_shown_one():
    def hide_the_third(packets):
        content = bytes(packets[2])
        packets[2] = packet_like(packets[3], bytes([content[0] & ~0x10]) + content[1:])
        return packets

    data = remuxed(video_bytes(frames=6, container="webm", codec="libvpx"), "webm", hide_the_third)
    assert each_frame_alone(opened(data)) == numbers(plain_decode(data)[1]) == [0, 1, 3, 4, 5]


def test_a_vp9_frame_that_an_edit_hides_and_a_later_packet_shows():
    def show_the_third_again(packets):
        earlier = [packet_like(packet, later=-3 * 512) for packet in packets[:3]]
        return [*earlier, packet_like(packets[2], b"\x88", later=-2 * 512)] + [
            packet_like(packet, later=-2 * 512) for packet in packets[3:]
        ]

    data = remuxed(video_bytes(frames=6, codec="libvpx-vp9"), "mp4", show_the_third_again)
    assert each_frame_alone(opened(data)) == [2, 3, 4, 5]


@pytest.mark.parametrize("container", ["mpeg", "avi"])
def test_a_cut_in_an_open_group_of_a_file_without_times(container):
    def from_the_second_keyframe(packets):
        return packets[[packet.is_keyframe for packet in packets].index(True, 1) :]

    data = remuxed(video_bytes(18, container="mpegts", open_gop=True), container, from_the_second_keyframe)
    assert each_frame_alone(opened(data)) == numbers(plain_decode(data)[1]) == list(range(8, 18))


def test_sound_that_begins_late_in_the_file():
    data = video_bytes(frames=60, rate=1, container="flv")
    sound = b"\x08\0\0\x02" + (59_000).to_bytes(3, "big") + bytes(4) + b"\x32\0" + (13).to_bytes(4, "big")
    # What PyAV does depends on the content of freed memory, so once is not enough.
    for _ in range(10):
        assert numbers(opened(data + sound).cut(1, start=59).pixels()) == [59]


def test_two_edits_of_one_track():
    data = video_bytes(frames=24, container_options={"movie_timescale": "24"})
    at = data.rindex(b"elst") - 4
    delay = int.from_bytes(data[at + 20 : at + 24], "big")
    edits = [(4, delay + 2 * 512), (6, delay + 13 * 512)]
    entries = b"".join(b"%s%s\0\1\0\0" % (a.to_bytes(4, "big"), b.to_bytes(4, "big")) for a, b in edits)
    edited = bytearray(data[: at + 12] + (2).to_bytes(4, "big") + entries + data[at + 28 :])
    for box in (b"moov", b"trak", b"edts", b"elst"):
        size = data.rindex(box) - 4
        edited[size : size + 4] = (int.from_bytes(data[size : size + 4], "big") + 12).to_bytes(4, "big")
    expected = [2, 3, 4, 5, 13, 14, 15, 16, 17, 18]
    assert numbers(plain_decode(bytes(edited))[1]) == expected
    video = opened(bytes(edited))
    for start in range(8):
        assert numbers(video.cut(3, start=start).pixels()) == expected[start : start + 3]


class Counting(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_short_clip_reads_little_of_a_long_file(container):
    def repeated(group):
        return (packet_like(packet, later=repeat * 8 * 512) for repeat in range(600) for packet in group)

    data = remuxed(video_bytes(frames=8, width=128, height=96, options={"crf": "1"}), container, repeated)
    indexed = Counting(data)
    probe = probe_video(indexed)
    assert probe["frames"] == 4800
    assert len(json.dumps(probe)) < 500
    assert indexed.bytes_read < 0.05 * len(data) or container == "matroska"
    visited = Counting(data)
    clip = Clip.open(visited, probe).cut(10, start=3003)
    assert numbers(clip.pixels()) == [3, 4, 5, 6, 7, 0, 1, 2, 3, 4]
    assert visited.bytes_read < 0.05 * len(data)


def test_arrays_and_pictures_as_clips():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)
    assert np.array_equal(Clip.of(pixels, rate=10).cut(3, fps=5).flipped().pixels(), pixels[::2, :, ::-1])
    still = Clip.still(Picture.of(pixels[0]))
    assert (still.frames, still.fills(16), still.rate, still.start_time) == (1, 1, 0, 0)
    assert np.array_equal(still.cut(1, 16).pixels(channels_first=True)[:, 0], pixels[0].transpose(2, 0, 1))


# The frames, and the upright width and height with square pixels.
PUBLIC = {
    "av1_video.mkv": (125, 640, 360),
    "bigbuckbunny.mp4": (132, 1280, 720),
    "bikes.mp4": (250, 640, 272),
    "bt601_limited_range.mp4": (60, 320, 240),
    "bt709_full_range.mp4": (30, 1280, 720),
    "discard_first_keyframe.mp4": (25, 64, 64),
    "h265_video.mp4": (10, 128, 128),
    "nasa_13013.mp4": (390, 480, 270),
    "nasa_13013_hdr.mp4": (325, 320, 180),
    "nasa_13013_rotated.mp4": (17, 270, 480),
    "no_duration.webm": (74, 1280, 720),
    "test_non_zero_start.mp4": (12, 199, 112),
    "testsrc2_odd_height_and_width_vp9.mp4": (25, 321, 241),
    "testsrc2_vp8.webm": (30, 1280, 720),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_videos(shared, name):
    """By default it tries the first starts and those around keyframes. EVERY_START=1 takes two minutes."""
    data = (shared / "videos" / name).read_bytes()
    probe = probe_video(io.BytesIO(data))
    video = Clip.open(io.BytesIO(data), probe)
    assert (video.frames, video.width, video.height) == PUBLIC[name]
    is_exhaustive = bool(os.environ.get("EVERY_START"))
    reach = video.frames if is_exhaustive else 30_000_000 // (video.width * video.height * 3)

    # The decoder's planes are turned into RGB by our code here. test_pixels.py holds that to FFmpeg's.
    digests = []
    keyframes = [0]
    with av.open(io.BytesIO(data)) as container:
        for place, frame in zip(
            range(reach), container.decode(container.streams.best("video")), strict=False
        ):
            planes = planes_of(frame, Display()).turned(probe["orientation"])
            picture = Frame.of_planes(planes, video.width, video.height, False, 1 << 30)
            digests.append(hashlib.md5(picture.pixels()).digest())
            keyframes += [place] * frame.key_frame
    starts = range(len(digests))
    if not is_exhaustive:
        starts = sorted({key + offset for key in keyframes for offset in (-1, 0, 2)} & set(starts))
    for start in starts:
        expected = digests[start : start + 2]
        clip = video.cut(len(expected), start=start).pixels()
        assert [hashlib.md5(frame).digest() for frame in clip] == expected, start
