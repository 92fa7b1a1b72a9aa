"""Tiny videos whose frames show their own numbers, and a plain way to decode them."""

import io
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

_ROWS = 3
_COLUMNS = 4
_CONTAINERS = {"mkv": "matroska", "ts": "mpegts", "mpg": "mpeg", "m4v": "mp4"}
_CODECS = {"webm": "libvpx-vp9", "gif": "gif", "mpeg": "mpeg2video"}


def numbered_frame(number: int, width: int, height: int) -> np.ndarray:
    """Twelve cells, light or dark for the bits of `number`, under a colour and a texture that move."""
    rows, columns = np.indices((height, width))
    bits = number >> (rows * _ROWS // height * _COLUMNS + columns * _COLUMNS // width) & 1
    waves = [np.sin((columns + 2 * number) / 9 + rows / 7 + 2 * channel) for channel in range(3)]
    return (60 + 130 * bits[:, :, None] + 30 * np.stack(waves, axis=2)).astype(np.uint8)


def number_of(frame: np.ndarray) -> int:
    """The number in uint8 `[H, W, 3]`, which may have been resized, but not cropped or flipped."""
    height, width, _ = frame.shape
    number = 0
    for cell in range(_ROWS * _COLUMNS):
        row, column = divmod(cell, _COLUMNS)
        centre = frame[int((row + 0.5) * height / _ROWS), int((column + 0.5) * width / _COLUMNS)]
        number |= int(np.mean(centre) > 125) << cell
    return number


def numbers(frames: Sequence[np.ndarray] | np.ndarray) -> list[int]:
    return [number_of(np.asarray(frame)) for frame in frames]


def video_bytes(
    frames: int = 24,
    width: int = 64,
    height: int = 48,
    rate: int | Fraction = 24,
    codec: str | None = None,
    container: str = "mp4",
    gop: int = 8,
    b_frames: int = 2,
    open_gop: bool = False,
    times: Sequence[int] | None = None,
    skip: int = 0,
    rotation: int = 0,
    mirrored: bool = False,
    pixel_aspect: Fraction | None = None,
    first_number: int = 0,
    pix_fmt: str = "yuv420p",
    tags: dict[str, int] | None = None,
    options: dict[str, str] | None = None,
    container_options: dict[str, str] | None = None,
) -> bytes:
    """A video, by default H.264, whose numbers read rightly once it is upright.

    `width` and `height` are as stored. `times` are in units of `1 / rate`, in place of `frames`. An edit list
    hides the first `skip` frames of an MP4. `rotation` is counter-clockwise. `tags` are set on the encoder,
    such as `colorspace`.
    """
    codec = codec or _CODECS.get(container, "libx264")
    times = range(frames) if times is None else times
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=container_options or {}) as output:
        stream = output.add_stream(
            codec, rate, _encoder_options(codec, gop, b_frames, open_gop) | (options or {})
        )
        encoder = stream.codec_context
        encoder.width = width
        encoder.height = height
        encoder.pix_fmt = "rgb8" if codec == "gif" else pix_fmt
        encoder.thread_count = 1
        encoder.gop_size = gop
        if codec in ("libx264", "mpeg4", "mpeg2video"):
            encoder.max_b_frames = b_frames
        if pixel_aspect:
            encoder.sample_aspect_ratio = pixel_aspect
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for name, value in (tags or {}).items():
            setattr(encoder, name, value)

        size = (height, width) if rotation % 180 else (width, height)
        for place, time in enumerate(times):
            pixels = numbered_frame(first_number + place, *size)
            pixels = np.rot90(pixels[:, ::-1] if mirrored else pixels, -(rotation // 90))
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = time - times[skip] if skip else time
            frame.time_base = 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def _encoder_options(codec: str, gop: int, b_frames: int, open_gop: bool) -> dict[str, str]:
    shared = f"keyint={gop}:min-keyint={gop}:scenecut=0:bframes={b_frames}:b-adapt=0:open-gop={int(open_gop)}"
    if codec == "libx264":
        return {"preset": "veryfast", "crf": "18", "x264-params": shared}
    if codec == "libx265":
        return {"preset": "ultrafast", "x265-params": f"{shared}:log-level=none:pools=none:frame-threads=1"}
    if codec.startswith("libvpx"):
        return {"deadline": "realtime", "cpu-used": "8"}
    return {"qmax": "4", "sc_threshold": "1000000000"}


def write_video(path: Path, **keywords) -> Path:
    """`video_bytes`, in the container that the name's ending says."""
    ending = path.suffix[1:]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(video_bytes(**{"container": _CONTAINERS.get(ending, ending), **keywords}))
    return path


def remuxed(data: bytes, container: str, change: Callable[[list], Iterable] = list) -> bytes:
    """With the packets that `change` makes of the video's own."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in change(list(source.demux())[:-1]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def packet_like(packet: av.Packet, content: bytes | None = None, later: int = 0) -> av.Packet:
    """A copy, with other bytes or so many ticks later."""
    copy = av.Packet(content or bytes(packet))
    copy.pts = packet.pts + later
    copy.dts = packet.dts + later
    copy.duration = packet.duration
    copy.time_base = packet.time_base
    copy.is_keyframe = packet.is_keyframe
    return copy


def growing_video() -> bytes:
    """Eight frames that are 64 pixels wide, and then eight of 96."""
    file = io.BytesIO()
    with av.open(file, "w", "mpegts") as output:
        for start, width in ((10, 64), (18, 96)):
            part = video_bytes(width=width, container="mpegts", times=range(start, start + 8))
            with av.open(io.BytesIO(part)) as source:
                if not output.streams:
                    output.add_stream_from_template(source.streams.video[0])
                for packet in list(source.demux())[:-1]:
                    packet.stream = output.streams[0]
                    output.mux(packet)
    return file.getvalue()


def audio_only(container: str = "mp4") -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def plain_decode(data: bytes) -> tuple[list[Fraction], list[np.ndarray]]:
    """Each frame's seconds from the first, and its RGB by FFmpeg: rotated, but with the pixels as stored."""
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.best("video")
        stream.codec_context.thread_count = 1
        times = []
        frames = []
        for frame in container.decode(stream):
            times.append((frame.pts or 0) * stream.time_base)
            frames.append(np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90))
    return [time - times[0] for time in times], frames
