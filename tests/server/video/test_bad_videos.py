"""Files that cannot be served, and storage that fails."""

import io
import struct
import sys
from fractions import Fraction

import av
import pytest

from batchserver import BadRecord, Clip, ReadError
from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.formats.videos import probing
from batchserver.formats.videos.probing import probe_video
from batchserver.video import decode_all
from support.videos import audio_only, growing_video, numbers, video_bytes
from support.web_server import WebServer


def refused(data, reason):
    with pytest.raises(BadRecord, match=reason):
        probe_video(io.BytesIO(data))


def packets(data):
    """The number, position and size of each frame of an MP4, in the file's order."""
    with av.open(io.BytesIO(data)) as container:
        return [(packet.pts // 512, packet.pos, packet.size) for packet in container.demux() if packet.size]


def test_files_without_video():
    refused(b"", "empty")
    refused(b"\x89PNG\r\n\x1a\n" + bytes(600), "no MP4")
    refused(b"\0\0\0\x10ftypavif\0\0\0\0", "still image")
    refused(audio_only(), "no video stream")
    refused(audio_only("matroska"), "no video stream")


@pytest.mark.parametrize(
    "keywords",
    [
        *({"container": name} for name in ("mp4", "matroska", "webm", "avi", "mpegts", "flv", "gif")),
        {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    ],
    ids=str,
)
def test_truncated_files(keywords):
    data = video_bytes(24, **keywords)
    for size in (len(data) // 2 | 1, len(data) * 3 // 4 | 1):
        refused(data[:size], "truncated")
    for size in (5, 30, 201):
        refused(data[:size], "video")


def test_a_truncated_mp4_whose_media_has_no_stated_size(tmp_path):
    path = tmp_path / "a.mp4"
    with av.open(io.BytesIO(video_bytes())) as source:  # noqa: SIM117
        with av.open(path, "w", container_options={"movflags": "faststart"}) as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            for packet in list(source.demux())[:-1]:
                packet.stream = stream
                output.mux(packet)
    data = bytearray(path.read_bytes())
    at = data.index(b"mdat")
    data[at - 4 : at] = bytes(4)
    assert decode_all(io.BytesIO(data)) == 24
    refused(data[:-200], "truncated")


def test_a_size_that_changes_in_mid_stream():
    data = growing_video()
    frames = Clip.open(io.BytesIO(data)).cut(4, start=6).pixels()
    assert frames.shape == (4, 48, 64, 3) and numbers(frames[:2]) == [6, 7]
    # The later frames are 96 x 48, so they shrink to 64 x 32 and get black bars.
    assert numbers(frames[2:, 8:40]) == [0, 1]
    assert not frames[2:, :8].any() and not frames[2:, 40:].any()
    assert decode_all(io.BytesIO(data)) == 16


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_title_that_is_not_utf_8(container):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream("mpeg4", 10, width=32, height=32)
        output.metadata["title"] = stream.metadata["title"] = "cafe"
        output.mux(stream.encode(av.VideoFrame(32, 32, "yuv420p")) + stream.encode())
    assert b"cafe" in file.getvalue()
    assert decode_all(io.BytesIO(file.getvalue().replace(b"cafe", b"caf\xe9"))) == 1


def test_joined_files_whose_times_start_again():
    refused(video_bytes(12, container="mpegts") * 2, "times go backwards")


def test_files_that_name_others_open_nothing(tmp_path):
    (tmp_path / "a.ts").write_bytes(video_bytes(container="mpegts"))
    with WebServer(tmp_path) as server:
        for target in (f"{server.url}/a.ts", tmp_path / "a.ts"):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            manifest = (
                '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period><AdaptationSet>'
                f"<Representation><BaseURL>{target}</BaseURL></Representation></AdaptationSet></Period></MPD>"
            )
            for text in (playlist, manifest, f"ffconcat version 1.0\nfile {target}\n"):
                refused(text.encode(), "playlists are never followed")
                # Nor behind the first bytes of a format that is served.
                for start in (b"\0\0\0\x08free", b"\x1a\x45\xdf\xa3", b"\0\0\1\xba"):
                    refused(start + text.encode(), "video")
        assert server.authorizations == []
        # The server does notice when FFmpeg is left to itself.
        av.open(f"{server.url}/a.ts", options={"http_proxy": ""}).close()
        assert server.authorizations


def test_a_movie_whose_media_is_in_another_file(tmp_path):
    data = video_bytes(container="mov")
    (tmp_path / "media.mov").write_bytes(data)
    # QuickTime's alias record, for the file of this name in the same folder.
    path = b"disk:folder:media.mov\0"
    alias = bytes(14) + b"\4disk".ljust(40, b"\0") + b"\x09media.mov".ljust(80, b"\0")
    alias += struct.pack(">hh16x", 1, 1) + struct.pack(">hh", 2, len(path)) + path + b"\xff\xff\0\0"
    at = data.rindex(b"url ") - 4
    movie = bytearray(data[:at] + struct.pack(">I4s", 8 + len(alias), b"alis") + alias + data[at + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size = data.rindex(box, 0, at) - 4
        struct.pack_into(">I", movie, size, struct.unpack_from(">I", data, size)[0] + len(alias) - 4)
    (tmp_path / "movie.mov").write_bytes(movie)
    with av.open(tmp_path / "movie.mov", options={"enable_drefs": "1"}) as container:
        assert len(list(container.decode())) == 24
    with (tmp_path / "movie.mov").open("rb") as file, pytest.raises(BadRecord):
        probe_video(file)


def test_limits(monkeypatch):
    refused(video_bytes(1, 16_400, 2, codec="ffv1", container="matroska"), "a side over 16,384")
    refused(video_bytes(1, 1024, 64, pixel_aspect=Fraction(20)), "a side over 16,384")
    refused(video_bytes(times=[0, 24 * 3600 * 101], container="webm"), "over 100 hours")
    refused(video_bytes(1, rotation=45), "angle")
    data = video_bytes(6)
    with pytest.raises(BadRecord, match="raise max_image_pixels"):
        Clip.open(io.BytesIO(data), max_pixels=3000)
    with pytest.raises(BadRecord, match="over 16 GiB"):
        Clip.open(io.BytesIO(data)).cut(100, fps=1000).resized(9000, 9000, "box").pixels()
    monkeypatch.setattr(probing, "MAX_FRAMES", 5)
    refused(data, "cut it into parts")
    refused(video_bytes(6, container="webm"), "cut it into parts")


@pytest.mark.parametrize("open_gop", [False, True])
@pytest.mark.parametrize("harm", ["middle", "header"])
def test_damage_spoils_only_the_clips_that_rest_on_it(open_gop, harm):
    good = video_bytes(32, 128, 96, open_gop=open_gop)
    order = packets(good)
    # Frame 11 is a P-frame, which 9 and 10 refer to although they are shown before it.
    ((_, position, size),) = (packet for packet in order if packet[0] == 11)
    start = position + (size // 4 if harm == "middle" else 5)
    data = good[:start] + b"\xff" * (position + size - start) + good[position + size :]
    video = Clip.open(io.BytesIO(data))
    expected = Clip.open(io.BytesIO(good)).pixels()
    for _ in range(2):
        for first in (8, 9, 11, 12):
            with pytest.raises(BadRecord, match="damaged"):
                video.cut(2, start=first).pixels()
        for first in (0, 7, 16, 30):
            assert (video.cut(2, start=first).pixels() == expected[first : first + 2]).all()
    with pytest.raises(BadRecord, match="damaged"):
        decode_all(io.BytesIO(data))


class Failing(io.BytesIO):
    """It fails once, at the read with this number."""

    def __init__(self, data, reads, error):
        super().__init__(data)
        self.reads = reads
        self.error = error

    def read(self, size=-1):
        self.reads -= 1
        if self.reads == -1:
            raise self.error
        return super().read(min(size, 1500))


@pytest.mark.parametrize("kind", [ReadError, SourceChanged])
@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_failed_read_comes_through_as_itself(container, kind, capfd):
    data = video_bytes(16, container=container)

    def visit(file):
        return Clip.open(file).cut(5, start=9).pixels()

    counted = Failing(data, -1, None)
    assert numbers(visit(counted)) == [9, 10, 11, 12, 13]
    for read in range(-1 - counted.reads):
        error = kind("the disk is gone")
        with pytest.raises(kind) as raised:
            visit(Failing(data, read, error))
        assert raised.value is error
    assert capfd.readouterr() == ("", "")


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    data = video_bytes(1)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match="`video` extra"):
        probe_video(io.BytesIO(data))
