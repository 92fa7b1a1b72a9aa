"""Frames are what a player shows: tone-mapped, deinterlaced, cropped and laid over the background."""

import hashlib
import io
import re
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from batchserver import Clip, LocalLoader
from batchserver.formats.videos.probing import probe_video
from support.ffmpeg import ffmpeg_rgb
from support.toys import config_of
from support.videos import numbered_frame, video_bytes

PAGE = (Path(__file__).parents[3] / "docs/reference/video.md").read_text()
(TONE_MAPPING,) = re.findall(r"^zscale=t=linear.*", PAGE, re.MULTILINE)
PQ = {"color_trc": 16, "color_primaries": 9, "colorspace": 9}
HLG = PQ | {"color_trc": 18}


def opened(data, **keywords):
    return Clip.open(io.BytesIO(data), **keywords)


def difference(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, float) - theirs)


def lossless(frames, pix_fmt, codec="ffv1", container="matroska", options=None, **tags):
    """A video of exactly these samples. Each frame is a list of planes."""
    height, width = frames[0][0].shape
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 10, options or {}, width=width, height=height, pix_fmt=pix_fmt)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for planes in frames:
            frame = av.VideoFrame(width, height, pix_fmt)
            for plane, samples in zip(frame.planes, planes, strict=True):
                rows = np.frombuffer(plane, samples.dtype).reshape(plane.height, -1)
                rows[:, : plane.width] = samples[: plane.height, : plane.width]
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def plain(levels, width=32, height=32, dtype=np.uint8):
    return [np.full((height, width), level, dtype) for level in levels]


def colour_cube(bits, is_full_range):
    """BT.2020's Y, U and V for a grid over all values of R, G and B."""
    red, green, blue = (axis.reshape(256, 128) for axis in np.indices((32, 32, 32)) / 31)
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    chroma = [(blue - luma) / 1.8814, (red - luma) / 1.4746]
    unit = 1 << (bits - 8)
    black, luma_span, chroma_span = (
        (0, 2**bits - 1, 2**bits - 2) if is_full_range else (16 * unit, 219 * unit, 224 * unit)
    )
    planes = [black + luma_span * luma, *(128 * unit + chroma_span * each for each in chroma)]
    return [np.rint(plane).astype(f"u{(bits + 7) // 8}") for plane in planes]


@pytest.mark.parametrize(
    ("tags", "bits", "is_full_range"),
    [
        (PQ, 10, False),
        (PQ, 12, True),
        (PQ | {"color_primaries": 12}, 10, False),
        (HLG, 10, False),
        (HLG, 8, False),
        *((PQ | {"color_trc": 1, "color_primaries": primaries}, 10, False) for primaries in (9, 11, 12)),
        (PQ | {"color_trc": 13, "color_primaries": 12}, 8, True),
        (PQ | {"color_trc": 8, "color_primaries": 1}, 10, False),
    ],
    ids=str,
)
def test_every_colour_is_mapped_as_ffmpeg_maps_it(tmp_path, tags, bits, is_full_range):
    pix_fmt = "yuv444p" if bits == 8 else f"yuv444p{bits}le"
    data = lossless([colour_cube(bits, is_full_range)], pix_fmt, color_range=1 + is_full_range, **tags)
    (tmp_path / "a.mkv").write_bytes(data)
    filters = TONE_MAPPING
    if tags["color_trc"] not in (16, 18):
        transfer = "iec61966-2-1" if tags["color_trc"] == 13 else "bt709"
        filters = f"zscale=p=bt709:t={transfer}:agamma=0,format=gbrp"
    error = difference(opened(data).pixels(), ffmpeg_rgb("zscale", tmp_path / "a.mkv", filters, 128, 256))
    assert error.mean() < 0.1 and error.max() <= 3


def test_hdr_footage_is_mapped_as_ffmpeg_maps_it(shared):
    path = shared / "videos/nasa_13013_hdr.mp4"
    theirs = ffmpeg_rgb("zscale", path, f"trim=end_frame=20,{TONE_MAPPING}", 320, 180)
    error = difference(opened(path.read_bytes()).cut(20).pixels(), theirs)
    assert error.mean() < 1


def test_tone_mapped_bytes_are_pinned():
    """They must be the same on every CPU and with every libm."""
    planes = list((np.arange(3 * 64 * 64, dtype=np.int64) ** 2 // 7 % 1024).astype("u2").reshape(3, 64, 64))
    kinds = [PQ, HLG, PQ | {"color_trc": 1}, PQ | {"color_trc": 13, "color_primaries": 12}]
    pixels = [opened(lossless([planes], "yuv420p10le", **tags)).pixels() for tags in kinds]
    assert hashlib.md5(np.stack(pixels)).hexdigest() == "fa536880142f528a7231bd3c5696e35f"


def test_hdr_without_other_tags_is_bt2020():
    planes = [colour_cube(10, False)]
    expected = opened(lossless(planes, "yuv444p10le", **HLG)).pixels()
    assert np.array_equal(opened(lossless(planes, "yuv444p10le", color_trc=18)).pixels(), expected)


@pytest.mark.parametrize(
    ("size", "stated", "shown"),
    [
        ((1280, 720), 2, 1),
        ((1280, 536), 2, 1),
        ((720, 1280), 2, 1),
        ((1024, 576), 2, 6),
        ((1280, 720), 6, 6),
        ((1280, 720), 0, 1),
        ((64, 48), 0, 6),
    ],
)
def test_the_matrix_of_untagged_frames_follows_their_size(size, stated, shown):
    def pixel(size, matrix, **keywords):
        x264 = {"x264-params": "colormatrix=GBR"} if matrix == 0 else {}
        frames = [plain((136, 81, 72), *size)]
        data = lossless(
            frames, "yuv420p", "libx264", "mp4", {"qp": "0", "preset": "ultrafast"} | x264, colorspace=matrix
        )
        return opened(data, **keywords).cropped(0, 0, 1, 1).pixels().ravel()

    by_formula = {1: [39, 180, 40], 6: [50, 204, 45]}
    assert difference(pixel(size, stated), by_formula[shown]).max() <= 1
    assert difference(pixel(size, stated, as_stored=True), by_formula[6]).max() <= 1


def test_ycgco():
    data = lossless([plain((100, 148, 158))], "yuv444p", colorspace=8, color_range=2)
    assert opened(data).pixels()[0, 0, 0].tolist() == [110, 120, 50]


def rgba_frames(count=12):
    frames = [np.dstack([numbered_frame(n, 64, 48), np.zeros((48, 64), np.uint8)]) for n in range(count)]
    for number, frame in enumerate(frames):
        frame[:, :, 3] = (np.arange(64) * 8 - 16 * number).clip(0, 255)
    return frames


def with_alpha(codec, container, pix_fmt, **options):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 10, options, width=64, height=48, pix_fmt=pix_fmt)
        for pixels in rgba_frames():
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        output.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("codec", "container", "pix_fmt", "options", "bound"),
    [
        ("png", "mov", "rgba", {}, 0),
        ("qtrle", "mov", "argb", {}, 0),
        ("png", "mov", "rgba64be", {}, 0.5),
        ("ffv1", "matroska", "yuva420p", {}, 2),
        ("prores_ks", "mov", "yuva444p10le", {}, 2),
        ("libvpx-vp9", "webm", "yuva420p", {"g": "4", "lossless": "1"}, 2),
        ("libvpx", "webm", "yuva420p", {"g": "4", "auto-alt-ref": "0", "crf": "4", "b": "10M"}, 2),
    ],
)
def test_transparent_frames_lie_on_the_background(codec, container, pix_fmt, options, bound):
    data = with_alpha(codec, container, pix_fmt, **options)
    for keywords in ({}, {"background": (0, 0, 255)}):
        behind = Image.new("RGBA", (64, 48), keywords.get("background", "white"))
        expected = [
            Image.alpha_composite(behind, Image.fromarray(each)).convert("RGB") for each in rgba_frames()
        ]
        video = opened(data, **keywords)
        assert difference(video.pixels(), np.stack(expected)).mean() <= bound
        assert np.array_equal(video.cut(3, start=6).pixels(), video.pixels()[6:9])
    for keywords in ({"background": None}, {"as_stored": True}):
        assert difference(opened(data, **keywords).pixels(), np.stack(rgba_frames())[..., :3]).mean() < 3


def test_the_fourth_byte_of_an_uncompressed_avi_is_padding():
    ours = opened(with_alpha("rawvideo", "avi", "bgra")).pixels()
    assert np.array_equal(ours, np.stack(rgba_frames())[..., :3])


def interlaced(codec, container, pix_fmt, field_order):
    """Its two fields show a pattern at different times."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(
            codec, 25, {"flags": "+ildct", "g": "6", "bf": "2"}, width=64, height=48, pix_fmt=pix_fmt
        )
        graph = av.filter.Graph()
        source = graph.add("testsrc2", "size=64x24:rate=50:duration=0.56")
        filters = [("format", pix_fmt), ("scroll", "h=0.03"), ("weave", field_order)]
        graph.link_nodes(source, *(graph.add(*each) for each in filters), graph.add("buffersink")).configure()
        for number in range(14):
            frame = graph.pull()
            frame.pts = number
            frame.time_base = Fraction(1, 25)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    "kind",
    [
        ("libx264", "mp4", "yuv420p", "top"),
        ("libx264", "mpegts", "yuv420p", "bottom"),
        ("mpeg2video", "mpeg", "yuv422p", "bottom"),
    ],
    ids=str,
)
def test_interlaced_frames_are_those_of_ffmpegs_yadif_in_every_clip(tmp_path, kind):
    data = interlaced(*kind)
    video = opened(data)
    whole = video.pixels()
    for start in range(video.frames):
        assert np.array_equal(video.cut(1, start=start).pixels()[0], whole[start])
    assert np.array_equal(video.cut(3, fps=6.25, start=1).pixels(), whole[[1, 5, 9]])
    assert difference(opened(data, as_stored=True).pixels(), whole).mean() > 3

    (tmp_path / "video").write_bytes(data)
    error = difference(whole, ffmpeg_rgb("yadif", tmp_path / "video", "yadif", 64, 48))
    assert error.max() <= 3


def with_clean_aperture(data, width, height, across, down):
    """The offsets of its centre are in half pixels."""
    movie = bytearray(data)
    at = movie.rindex(b"avcC") - 4
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        box = movie.rindex(kind, 0, at) - 4
        struct.pack_into(">I", movie, box, struct.unpack_from(">I", movie, box)[0] + 40)
    movie[at:at] = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, across, 2, down, 2)
    return bytes(movie)


def with_pixel_crop(left, top, right, bottom, stated_height=48):
    """Matroska whose title has given way to a crop, so that no offset moves."""
    file = io.BytesIO()
    crop = b"".join(
        struct.pack(">HBB", kind, 0x81, margin)
        for kind, margin in {0x54CC: left, 0x54BB: top, 0x54DD: right, 0x54AA: bottom}.items()
    )
    with (
        av.open(io.BytesIO(video_bytes(3))) as source,
        av.open(file, "w", "matroska", container_options={"write_crc32": "0"}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        stream.metadata["title"] = "x" * (len(crop) - 3)
        for packet in list(source.demux())[:-1]:
            packet.stream = stream
            output.mux(packet)
    data = file.getvalue()
    title = re.search(rb"\x53\x6e\x8dx{13}", data)
    settings = re.search(rb"\xe0(.)\xb0\x81\x40\xba\x81\x30", data, re.DOTALL)
    header = (
        bytes([0xE0, settings[1][0] + len(crop)]) + crop + b"\xb0\x81\x40\xba\x81" + bytes([stated_height])
    )
    return data[: title.start()] + data[title.end() : settings.start()] + header + data[settings.end() :]


CROPS = {
    "centred": (lambda: with_clean_aperture(video_bytes(3), 48, 32, 0, 0), (8, 8, 48, 32)),
    "shifted": (lambda: with_clean_aperture(video_bytes(3), 40, 36, -16, 4), (4, 8, 40, 36)),
    "odd": (lambda: with_clean_aperture(video_bytes(3), 41, 35, 3, -3), (12, 4, 40, 34)),
    "between pixels": (lambda: with_clean_aperture(video_bytes(3), 43, 31, 0, 0), (10, 8, 42, 30)),
    "too large": (lambda: with_clean_aperture(video_bytes(3), 80, 32, 0, 0), (0, 0, 64, 48)),
    "matroska": (lambda: with_pixel_crop(2, 4, 6, 10), (2, 4, 56, 34)),
}


@pytest.mark.parametrize("name", CROPS)
def test_a_container_crop_is_ffmpegs(tmp_path, name):
    make, (left, top, width, height) = CROPS[name]
    data = make()
    ours = opened(data).pixels()
    assert np.array_equal(ours, opened(video_bytes(3)).pixels()[:, top : top + height, left : left + width])
    (tmp_path / "video").write_bytes(data)
    error = difference(
        ours, ffmpeg_rgb("select the cropping to apply", tmp_path / "video", "null", width, height)
    )
    assert error.max() <= 3


def test_a_crop_comes_before_the_stretch_and_the_turn():
    data = video_bytes(3, rotation=90)
    whole = np.rot90(opened(data).pixels(), -1, (1, 2))
    cropped = opened(with_clean_aperture(data, 40, 36, -16, 4))
    assert np.array_equal(cropped.pixels(), np.rot90(whole[:, 8:44, 4:44], 1, (1, 2)))
    stretched = opened(with_clean_aperture(video_bytes(3, pixel_aspect=Fraction(3, 2)), 40, 36, 0, 0))
    assert stretched.pixels().shape == (3, 36, 60, 3)


def test_a_crop_that_the_codec_has_made_is_not_made_twice():
    assert "crop" not in probe_video(io.BytesIO(with_pixel_crop(0, 0, 0, 8, stated_height=56)))


def test_a_recipe_has_its_background_and_no_cache_of_other_colours(tmp_path, caplog):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/clear.mkv").write_bytes(lossless([plain((81, 90, 240, 0))], "yuva420p"))
    (tmp_path / "data/white.mkv").write_bytes(lossless([plain((143, 128, 128))], "yuv420p", **PQ))

    def colours(**keys):
        entry = {"video": "video", "frames": 1, "steps": [{"center_crop": 1}], "dtype": "uint8", **keys}
        dataset = {
            "source": {"type": "folder", "root": str(tmp_path / "data")},
            "pipeline": {"type": "recipe", "background": "black", "batch": {"x": entry}},
            "cache": {"size": "1MB", "dir": str(tmp_path / "cache")},
        }
        with LocalLoader(config_of(dataset), batch_size=2, shuffle=False) as loader:
            (batch,) = loader
        return batch["x"].reshape(2, 3).tolist()

    assert colours(as_stored=True) == [[254, 0, 0], [148, 148, 148]]
    assert colours() == [[0, 0, 0], [217, 217, 217]]
    assert not caplog.text
