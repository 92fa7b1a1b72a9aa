"""A clip's colours and geometry, against FFmpeg, Pillow and the standards' own formulas."""

import io
import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from batchserver import BadRecord, Clip
from batchserver.imaging import operations
from support.videos import numbered_frame, numbers, plain_decode, video_bytes


def opened(data, **keywords):
    return Clip.open(io.BytesIO(data), **keywords)


def difference(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, float) - theirs)


def test_colours_of_the_public_videos_are_near_ffmpegs(shared):
    """By default it tries each file's first frame, and with EVERY_START=1 all."""
    for path in sorted((shared / "videos").iterdir()):
        video = opened(path.read_bytes(), as_stored=True)
        clip = video if os.environ.get("EVERY_START") else video.cut(1)
        with av.open(path) as container:
            frames = container.decode(container.streams.best("video"))
            for picture, frame in zip(clip.pictures(), frames, strict=False):
                ours = picture.pixels()
                theirs = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)
                is_plain = frame.format.name in ("yuv420p", "yuvj420p") and ours.shape == theirs.shape
                if is_plain and frame.height % 2 == 0:
                    assert np.abs(ours.astype(np.int16) - theirs).max() <= 3, path.name
                    continue
                # FFmpeg interpolates chroma, or we stretch the pixels, which shows at sharp edges.
                theirs = Image.fromarray(theirs).resize(ours.shape[1::-1], Image.Resampling.BICUBIC)
                assert difference(ours, np.asarray(theirs)).mean() < 4, path.name


@pytest.mark.parametrize("name", ["bigbuckbunny.mp4", "bikes.mp4", "nasa_13013.mp4"])
def test_a_resize_of_footage_is_within_half_a_level_of_pillows(shared, name):
    clip = opened((shared / "videos" / name).read_bytes()).cut(1)
    size = (clip.width * 2 // 3, clip.height * 2 // 3)
    theirs = Image.fromarray(clip.pixels()[0]).resize(size, Image.Resampling.BICUBIC)
    assert difference(clip.resized(*size, "bicubic").pixels()[0], np.asarray(theirs)).mean() < 0.5


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"),
    [(1, 0.2126, 0.0722), (2, 0.299, 0.114), (6, 0.299, 0.114), (9, 0.2627, 0.0593)],
)
def test_matrix_range_and_depth_by_the_formula(matrix, red, blue, is_full, bits):
    tags = {"colorspace": matrix, "color_range": 2 if is_full else 1}
    pix_fmt = "yuv444p" if bits == 8 else "yuv444p10le"
    data = video_bytes(
        1, codec="ffv1", container="matroska", pix_fmt=pix_fmt, tags=tags, options={"level": "3"}
    )
    with av.open(io.BytesIO(data)) as container:
        frame = next(container.decode())
    y, u, v = (
        np.frombuffer(plane, f"u{(bits + 7) // 8}").reshape(48, -1)[:, :64].astype(float)
        for plane in frame.planes
    )
    unit = 1 << (bits - 8)
    y = y / (2**bits - 1) if is_full else (y - 16 * unit) / (219 * unit)
    u, v = ((each - 128 * unit) / (2**bits - 1 if is_full else 224 * unit) for each in (u, v))
    r = y + 2 * (1 - red) * v
    b = y + 2 * (1 - blue) * u
    g = (y - red * r - blue * b) / (1 - red - blue)
    expected = (255 * np.stack([r, g, b], axis=2)).clip(0, 255)
    assert difference(opened(data).pixels()[0], expected).max() <= (0.55 if bits == 8 else 2.5)


@pytest.mark.parametrize(
    ("codec", "container", "pix_fmt"),
    [
        *(
            ("ffv1", "matroska", name)
            for name in ("yuv422p", "yuv440p", "yuv411p", "yuv410p", "gray", "bgr0")
        ),
        *(("ffv1", "matroska", name) for name in ("yuv420p12le", "yuv422p16le", "gbrp10le", "yuva420p")),
        ("mjpeg", "avi", "yuvj422p"),
        ("prores", "mov", "yuv422p10le"),
        ("rawvideo", "avi", "yuyv422"),
        *(("png", "mov", name) for name in ("rgb24", "rgb48be", "gray16be", "ya8", "ya16be")),
    ],
)
def test_other_pixel_formats(codec, container, pix_fmt):
    data = video_bytes(2, codec=codec, container=container, pix_fmt=pix_fmt)
    assert difference(opened(data).pixels(), plain_decode(data)[1]).mean() <= (4 if "410" in pix_fmt else 2.5)


def test_as_stored_each_field_of_an_interlaced_frame_has_its_own_colour():
    planes = np.full((72, 64), 128, np.uint8)
    red = planes[60:].reshape(24, 32)
    red[::2] = 200
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", 24, {"flags": "+ildct", "qp": "1"}, width=64, height=48)
        output.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode(None))
    (frame,) = Clip.open(file, as_stored=True).pixels()
    assert np.abs(frame[::2] - np.array([245, 72, 130])).max() <= 2
    assert np.abs(frame[1::2] - np.array([130, 130, 130])).max() <= 2


def test_what_cannot_be_converted_is_refused():
    with pytest.raises(BadRecord, match="pixel format, monob"):
        opened(video_bytes(1, codec="png", container="mov", pix_fmt="monob")).pixels()
    with pytest.raises(BadRecord, match="colour matrix"):
        opened(video_bytes(1, options={"colorspace": "ictcp"})).pixels()


@pytest.mark.parametrize("size", [(64, 48), (45, 35)])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_every_turn_comes_upright(rotation, mirrored, size):
    keywords = {"codec": "libvpx-vp9", "options": {"lossless": "1"}, "first_number": 0b000100110111}
    clip = opened(video_bytes(1, *size, rotation=rotation, mirrored=mirrored, **keywords))
    upright = numbered_frame(keywords["first_number"], *(size[::-1] if rotation % 180 else size))
    assert difference(clip.pixels()[0], upright).mean() < 3


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_pixels_become_square_before_the_turn(container):
    rotation = 0 if container == "mpegts" else 90
    data = video_bytes(
        3, container=container, pixel_aspect=Fraction(3, 2), rotation=rotation, first_number=77
    )
    clip = opened(data)
    assert (clip.width, clip.height) == ((48, 96) if rotation else (96, 48))
    assert numbers(clip.pixels()) == numbers(clip.resized(40, 40, "bicubic").pixels()) == [77, 78, 79]
    assert np.array_equal(clip.cropped(3, 5, 40, 33).pixels(), clip.pixels()[:, 5:38, 3:43])


@pytest.fixture(scope="module")
def small():
    return video_bytes(2, 100, 76, first_number=1234)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("filter", ["bicubic", "bilinear", "lanczos", "box", "nearest"])
def test_crops_and_resizes_are_near_pillows_on_the_whole_frame(small, filter, exact):
    video = opened(small, exact=exact).cut(1)
    image = Image.fromarray(video.pixels()[0])
    for left, top, width, height in [(0, 0, 100, 76), (10, 4, 70, 60), (7, 9, 51, 33)]:
        for size in [(64, 48), (33, 17), (5, 3), (150, 131), (width, 40)]:
            clip = video.cropped(left, top, width, height).resized(*size, filter)
            theirs = image.crop((left, top, left + width, top + height))
            theirs = theirs.resize(size, Image.Resampling[filter.upper()])
            assert difference(clip.pixels()[0], np.asarray(theirs)).mean() < 1.6, (left, size)


def test_a_pixel_depends_on_neither_the_box_nor_the_layout(small):
    for clip in (opened(small), opened(small).resized(67, 53, "lanczos")):
        whole = clip.pixels()
        assert np.array_equal(clip.pixels(channels_first=True), whole.transpose(3, 0, 1, 2))
        assert np.array_equal([picture.pixels() for picture in clip.pictures()], whole)
        for left, top, width, height in [(1, 1, 33, 32), (30, 20, 37, 33), (66, 52, 1, 1), (2, 7, 31, 5)]:
            part = whole[:, top : top + height, left : left + width]
            crop = clip.cropped(left, top, width, height)
            assert np.array_equal(crop.pixels(), part)
            assert np.array_equal(crop.flipped().pixels(True), part[:, :, ::-1].transpose(3, 0, 1, 2))
        padded = clip.moved(operations.Padding((1, 2, 3, 4))).pixels()
        assert np.array_equal(padded, np.pad(whole, ((0, 0), (2, 4), (1, 3), (0, 0))))


DIGEST = """
import ctypes, hashlib, os, re, sys
import av
from batchserver import Clip
if os.environ.get("NUMBA_CPU_NAME"):
    library = re.search(r"/\\S*libavutil\\S*", open("/proc/self/maps").read())[0]
    ctypes.CDLL(library).av_force_cpu_flags(0)
    dav1d = re.search(r"/\\S*libdav1d\\S*", open("/proc/self/maps").read())
    if dav1d:
        ctypes.CDLL(dav1d[0]).dav1d_set_cpu_flags_mask(0)
for name in sys.argv[1:]:
    with open(name, "rb") as file:
        clip = Clip.open(file).cut(4)
        for pixels in (clip.pixels(), clip.resized(70, 41, "bicubic").pixels(channels_first=True)):
            print(name, hashlib.md5(pixels).hexdigest())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="finds FFmpeg's library in /proc")
def test_bytes_are_equal_with_and_without_simd(tmp_path, request):
    kinds = [{"rotation": 90}, {"codec": "libx265", "pix_fmt": "yuv420p10le"}, {"codec": "libvpx-vp9"}]
    kinds += [{"codec": "mpeg4"}, {"codec": "mpeg2video"}, {"codec": "mjpeg", "pix_fmt": "yuvj420p"}]
    kinds += [{"tags": {"color_trc": transfer}, "pix_fmt": "yuv420p10le"} for transfer in (16, 18)]
    kinds += [{"options": {"flags": "+ildct"}, "pix_fmt": name} for name in ("yuv420p", "yuv422p10le")]
    paths = [tmp_path / f"{place}.mp4" for place in range(len(kinds))]
    for path, keywords in zip(paths, kinds, strict=True):
        path.write_bytes(video_bytes(6, 96, 64, **keywords))
    if os.environ.get("EVERY_START"):
        paths += sorted((request.getfixturevalue("shared") / "videos").iterdir())

    def digests(**variables):
        command = [sys.executable, "-c", DIGEST, *paths]
        return subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()

    with_simd = digests()
    assert len(with_simd) == 2 * len(paths)
    assert digests(NUMBA_CPU_NAME="generic") == with_simd
