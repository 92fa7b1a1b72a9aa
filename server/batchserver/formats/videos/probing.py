"""What a video file says about its frames. The index keeps the answer, and the decoder is held to it.

Headers miscount frames, so packets are counted: an MP4's from its sample table, and others' by reading the
file. The first frame is decoded, since the shape of the pixels and the turn may be stated nowhere else.
A video starts at its first keyframe. Reasons for a `BadRecord` are counted, so they hold no figures.
"""

import array
import contextlib
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.images.pillow import open_image, using_pillow
from batchserver.formats.videos import webp
from batchserver.formats.videos.crops import container_crop
from batchserver.formats.videos.demuxing import TRUNCATED, VideoFile, require_av
from batchserver.formats.videos.timeline import MICROSECONDS, Timeline

MAX_FRAMES = 1_000_000
MAX_HOURS = 100
MAX_FRAME_PIXELS = 8192 * 4608
MAX_FRAME_SIDE = 16_384

# H.264 and HEVC keep up to 16 frames, and a few more are on their way. Each may be of 16 bits, with motion.
_FRAMES_HELD = 20
_BYTES_PER_PIXEL = 4
_FIXED_BYTES = 8 << 20
_USUAL_SIZE = (1280, 720)
_MAX_REORDERING = 16
_VP8_SHOWN = 0x10
_MAX_PACKETS_TO_FIRST_FRAME = 1000
_USUAL_FRAME_SECONDS = Fraction(1, 25)
_TOO_LONG = f"the video has over {MAX_FRAMES:,} frames, or lasts over {MAX_HOURS} hours; cut it into parts"
_TOO_LARGE = f"the video's frames have over {MAX_FRAME_PIXELS:,} pixels, or a side over {MAX_FRAME_SIDE:,}"
_NO_FRAMES = "the video has no frame that can be decoded"

# EXIF's number for each turn, by the signs of the display matrix's a, b, c and d.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def probe_video(file: BinaryIO) -> dict[str, Any]:
    """What an index keeps of a video: integers and one short text.

    `width` and `height` are upright, with square pixels. `frames` and `microseconds` are its length.
    `crop` is there only if the container has one, since the result is part of an index's fingerprint.
    """
    video = VideoFile(file)
    video.require_whole()
    if video.demuxer == "webp":
        return _probe_webp(video)
    try:
        with video.opened() as container:
            if len(container.streams.video) <= 1:
                return _probe(video, container)
        # FFmpeg chooses among streams by what it has decoded of each.
        with video.opened(thorough=True) as container:
            return _probe(video, container)
    except BadRecord:
        rule_out_lack_of_memory(*_USUAL_SIZE)  # FFmpeg may have failed before it knew the size.
        raise


def is_animation(file: BinaryIO) -> bool:
    """Whether the file is a GIF, PNG, WebP or AVIF that has several frames."""
    try:
        video = VideoFile(file)
        if video.demuxer == "gif":
            with using_pillow(MAX_FRAME_PIXELS):
                return getattr(open_image(file), "is_animated", False)
    except BadRecord:
        return False
    return video.demuxer in ("apng", "webp") or video.read_at(4, 8) == b"ftypavis"


def decoder_bytes(width: int, height: int) -> int:
    """An estimate, on the high side, of the memory that decoding a video of this size takes."""
    return _FIXED_BYTES + _FRAMES_HELD * _BYTES_PER_PIXEL * width * height


def rule_out_lack_of_memory(width: int, height: int) -> None:
    """Raise `MemoryError` if a decoder for this size would not fit. Codecs report that as damage."""
    np.empty(decoder_bytes(min(width * height, MAX_FRAME_PIXELS), 1), np.uint8)


def open_decoder(decoder: Any, strict: bool) -> Any:
    """Set up a stream's codec context: on one thread, and with the same results on every CPU."""
    if decoder is None:
        raise BadRecord("the video's codec is not one that PyAV decodes")
    decoder.thread_count = 1
    # Decoders allocate a margin around a frame.
    options = {"flags": "+bitexact", "idct": "simple", "max_pixels": str(MAX_FRAME_PIXELS * 9 // 8)}
    if strict:
        options["err_detect"] = "crccheck+explode"
    decoder.options = options
    return decoder


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    """The stream's packets from here on. Where it can be helped, other streams are not read."""
    for other in container.streams:
        if other.index != stream.index:
            other.discard = require_av().stream.Discard.all
    # PyAV frees its read buffer only if the generator is finished or closed, not if it is dropped.
    with contextlib.closing(container.demux(stream)) as packets:
        for packet in packets:
            if packet.size:
                yield packet
            elif packet.dts is None and packet.pos is None:
                # PyAV's mark of the end. Past it, PyAV may fail over a stream that began late in the file.
                return


def is_shown(packet: Any, codec: str) -> bool:
    """An edit list hides frames, and VP8 has some that are only there for later ones to refer to."""
    return not packet.is_discard and (codec != "vp8" or bool(memoryview(packet)[0] & _VP8_SHOWN))


def _probe(video: VideoFile, container: Any) -> dict[str, Any]:
    stream = _best_stream(container)
    decoder = open_decoder(stream.codec_context, strict=False)
    _check_size(decoder.width, decoder.height)
    try:
        return _probe_stream(video, container, stream, decoder)
    except (BadRecord, require_av().FFmpegError):
        rule_out_lack_of_memory(decoder.width, decoder.height)
        raise


def _probe_stream(video: VideoFile, container: Any, stream: Any, decoder: Any) -> dict[str, Any]:
    if stream.frames > MAX_FRAMES and video.demuxer == "mov":
        raise BadRecord(_TOO_LONG)
    if len(stream.index_entries) and video.demuxer == "mov":
        last = stream.index_entries[-1]
        if last.pos + last.size > video.size:
            raise BadRecord(TRUNCATED)

    table = _PacketTable(decoder.name)
    packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets_of(container, stream))
    frame = _first_frame(decoder, map(table.add, packets))
    crop = container_crop(video, container, stream, frame)
    pixel_aspect = stream.sample_aspect_ratio or decoder.sample_aspect_ratio
    shape = _shape([frame.width, frame.height], crop, pixel_aspect, _orientation(frame))
    video.blank_media()
    for packet in packets:
        table.add(packet)
    if table.ends_short:
        raise BadRecord(TRUNCATED)

    # AVI has no times of showing, and MPEG's program streams have them for some frames only.
    # A frame of an APNG may be drawn on earlier ones, even if it is marked as a keyframe.
    is_timed = video.demuxer not in ("mpeg", "apng") and not (video.demuxer == "avi" and decoder.has_b_frames)
    timeline = table.timeline(stream.time_base, is_timed)
    if not len(timeline.key_times) and video.demuxer not in ("mov", "apng"):
        table.hide_undecodable(decoder)
        timeline = table.timeline(stream.time_base, is_timed=False)
    return {**shape, **timeline.packed(), "stream": stream.index, "reordering": table.reordering()}


def _probe_webp(video: VideoFile) -> dict[str, Any]:
    shape = _shape(list(webp.canvas_size(video)), None, None, 1)
    ends = np.cumsum(list(itertools.islice(webp.frame_milliseconds(video), MAX_FRAMES + 1)))
    if not len(ends):
        raise BadRecord(_NO_FRAMES)
    if len(ends) > MAX_FRAMES or ends[-1] > MAX_HOURS * 3600 * 1000:
        raise BadRecord(_TOO_LONG)
    no_keys = np.empty((2, 0), np.int64)
    timeline = Timeline(Fraction(1, 1000), np.append(0, ends[:-1]), int(ends[-1]) * 1000, *no_keys)
    return shape | timeline.packed()


def _best_stream(container: Any) -> Any:
    stream = container.streams.best("video")
    if stream is None or stream.disposition & require_av().stream.Disposition.attached_pic:
        raise BadRecord("the file has no video stream; audio is not served")
    return stream


def _first_frame(decoder: Any, packets: Iterator[Any]) -> Any:
    av = require_av()
    for packet in itertools.islice(packets, _MAX_PACKETS_TO_FIRST_FRAME):
        # A copy has no flag by which an edit list would hide its frame.
        frames = decoder.decode(av.Packet(bytes(packet))) or decoder.decode(None)
        if frames:
            return frames[0]
        decoder.flush_buffers()
    raise BadRecord(_NO_FRAMES)


def _shape(
    stored: list[int], crop: list[int] | None, pixel_aspect: Fraction | None, orientation: int
) -> dict[str, Any]:
    _check_size(*stored)
    width, height = crop[2:] if crop else stored
    size = [max(1, round(width * (pixel_aspect or 1))), height]
    _check_size(*size)
    if orientation >= 5:
        size.reverse()
    shape = {"width": size[0], "height": size[1], "stored": stored, "orientation": orientation}
    return shape | {"crop": crop} if crop else shape


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS or max(width, height) > MAX_FRAME_SIDE:
        raise BadRecord(_TOO_LARGE)


def _orientation(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(np.int64)
    # Writers round their sines.
    corner[abs(corner) * 100 < abs(corner).max()] = 0
    signs: Any = tuple(np.sign(corner).tolist())
    if not any(signs):
        return 1
    if signs not in _ORIENTATIONS:
        raise BadRecord("the video is to be shown at an angle that is no multiple of 90 degrees")
    return _ORIENTATIONS[signs]


class _PacketTable:
    """The times of a stream's packets, in the file's order."""

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._times = array.array("q")
        self._durations = array.array("q")
        self._is_shown = array.array("b")
        self._keyframes: list[int] = []
        self._has_time = array.array("b")
        self._first_packets: list[Any] = []
        """The first keyframe, and those after it that could be shown before it."""
        self.ends_short = False
        """Whether the last packet is incomplete."""

    def add(self, packet: Any) -> Any:
        if len(self._times) == MAX_FRAMES:
            raise BadRecord(_TOO_LONG)
        time = packet.pts
        if time is None:
            time = max(self._times[-_MAX_REORDERING:], default=0) + sum(self._durations[-1:])
        if packet.is_keyframe:
            self._keyframes.append(len(self._times))
        if len(self._keyframes) == 1 and len(self._times) <= _MAX_REORDERING:
            self._first_packets.append(packet)
        self.ends_short = packet.is_corrupt
        self._times.append(time)
        self._has_time.append(packet.pts is not None)
        self._durations.append(packet.duration or 0)
        self._is_shown.append(is_shown(packet, self._codec))
        return packet

    def hide_undecodable(self, decoder: Any) -> None:
        """A cut in an open group leaves packets that give no frame. Without times, only decoding tells."""
        decoder.flush_buffers()
        frames = sum(len(decoder.decode(packet)) for packet in [*self._first_packets, None])
        lost = sum(self._is_shown[: len(self._first_packets)]) - frames
        for place in range(1, min(1 + lost, len(self._first_packets))):
            self._is_shown[place] = False

    def reordering(self) -> int:
        """The most frames that are decoded before a frame and shown after it."""
        times = np.asarray(self._times)
        overtaken = np.zeros(len(times), np.int8)
        for distance in range(1, _MAX_REORDERING + 1):
            overtaken[distance:] += times[:-distance] > times[distance:]
        return int(overtaken.max())

    def timeline(self, tick: Fraction, is_timed: bool) -> Timeline:
        stamps = np.asarray(self._times)
        shown = np.asarray(self._is_shown, bool)
        keyframes = np.array(self._keyframes)
        if (np.diff(stamps[keyframes[shown[keyframes]]]) < 0).any():
            raise BadRecord("the video's times go backwards, as if files were joined; encode it again")
        # What is shown before the first keyframe needs frames that the file lacks.
        shown &= stamps >= stamps[0]
        has_time = np.asarray(self._has_time, bool)
        if not has_time[shown].all():
            # Nothing says which frames the stated times belong to, so each begins as the one before ends.
            usual = math.ceil(_USUAL_FRAME_SECONDS / tick)
            durations = np.where(self._durations, self._durations, usual) * shown
            stamps = stamps[0] + np.cumsum(durations) - durations
        times = np.sort(stamps[shown])
        if not len(times):
            raise BadRecord(_NO_FRAMES)
        last = np.flatnonzero(shown & (stamps == times[-1]))[-1]
        seconds = (int(times[-1]) - int(times[0])) * tick + self._last_duration(last, times, tick)
        if seconds > MAX_HOURS * 3600:
            raise BadRecord(_TOO_LONG)
        keys = np.empty((2, 0), np.int64)
        are_distinct = has_time.all() and np.diff(times).all()
        if is_timed and are_distinct and not _has_several_edits(stamps, shown, keyframes):
            keys = _useful_keyframes(stamps[keyframes], times)
        return Timeline(tick, times, round(seconds * MICROSECONDS), *keys)

    def _last_duration(self, last: int, times: np.ndarray, tick: Fraction) -> Fraction:
        if self._durations[last] > 0:
            return self._durations[last] * tick
        if len(times) > 1:
            return int(times[-1] - times[-2]) * tick
        return _USUAL_FRAME_SECONDS


def _has_several_edits(stamps: np.ndarray, shown: np.ndarray, keyframes: np.ndarray) -> bool:
    """Whether a hidden keyframe in mid-stream leads to shown frames. Times then repeat, and mislead."""
    hidden = keyframes[~shown[keyframes] & (keyframes > shown.argmax())]
    latest_from_here = np.maximum.accumulate(np.where(shown, stamps, stamps.min() - 1)[::-1])[::-1]
    return bool((latest_from_here[hidden] >= stamps[hidden]).any())


def _useful_keyframes(key_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The time of each keyframe that leads to a shown frame, and the first such frame."""
    # In an open group, frames that follow a keyframe in the file but are shown before it need the one before.
    firsts = np.maximum.accumulate(np.searchsorted(times, key_times))
    is_useful = np.diff(firsts, append=len(times)) > 0
    return np.stack([key_times, firsts])[:, is_useful]
