"""Computes a video's *probe*: its size, its orientation, and the time of every frame.

The index stores the probe, and the decoder must later produce exactly the frames that it lists. The helpers
that set up a decoder are here too, so that probing and decoding treat a file in the same way.

Headers often miscount frames, so we count packets: from the sample table of an MP4, and by reading the whole
file otherwise. The first frame is decoded, because the pixel aspect ratio and the orientation may be stated
nowhere else. A video starts at its first keyframe.

Scans count bad records by the message of their `BadRecord`, so messages hold no numbers that vary by file.
"""

import array
import contextlib
import io
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.images.headers import probe_image
from batchserver.formats.images.pillow import open_image, using_pillow
from batchserver.formats.videos import webp
from batchserver.formats.videos.crops import container_crop
from batchserver.formats.videos.demuxing import TRUNCATED, VideoFile, require_av
from batchserver.formats.videos.frame_sequence import FrameSequence
from batchserver.formats.videos.timeline import MICROSECONDS, Timeline

MAX_FRAMES = 1_000_000
MAX_HOURS = 100
MAX_FRAME_PIXELS = 8192 * 4608
MAX_FRAME_SIDE = 16_384

# H.264 and HEVC keep up to 16 reference frames, and a few more are being decoded. A pixel may have 16-bit
# samples and motion vectors.
_DECODER_FRAMES = 20
_BYTES_PER_PIXEL = 4
_FIXED_BYTES = 8 << 20
_TYPICAL_SIZE = (1280, 720)
_MAX_REORDERING = 16
_VP8_SHOWN = 0x10
_MAX_PACKETS_TO_FIRST_FRAME = 1000
_DEFAULT_FRAME_SECONDS = Fraction(1, 25)
_TOO_LONG = f"the video has over {MAX_FRAMES:,} frames, or lasts over {MAX_HOURS} hours; cut it into parts"
_TOO_LARGE = f"the video's frames have over {MAX_FRAME_PIXELS:,} pixels, or a side over {MAX_FRAME_SIDE:,}"
_NO_FRAMES = "the video has no frame that can be decoded"

# The EXIF orientation for the signs of the display matrix's entries a, b, c and d.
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
    """Return what an index stores about a video, or raise `BadRecord`.

    - `width` and `height`: the size as displayed, upright and with square pixels.
    - `stored`: the size of a decoded frame. `crop` and then `orientation` (an EXIF number) apply to that
      frame.
    - `frames`, `microseconds`, `tick` and `times`: the packed `Timeline`.
    - `stream` and `reordering`: the video stream's index and its reordering depth, if FFmpeg decodes it.

    The probe is part of the index's fingerprint, so `crop` is present only if the container has one.
    """
    video = VideoFile(file)
    video.require_whole()
    if video.demuxer == "webp":
        return _probe_webp(video)
    if video.demuxer == "frames":
        return _probe_frames(FrameSequence(file, video.size))
    try:
        with video.opened() as container:
            if len(container.streams.video) <= 1:
                return _probe(video, container)
        # FFmpeg needs to decode the start of each stream to choose the best one.
        with video.opened(thorough=True) as container:
            return _probe(video, container)
    except BadRecord:
        rule_out_lack_of_memory(*_TYPICAL_SIZE)  # FFmpeg may have failed before it knew the size.
        raise


def is_animation(file: BinaryIO) -> bool:
    """Return whether the file is a GIF, PNG, WebP or AVIF with several frames."""
    try:
        video = VideoFile(file)
        if video.demuxer == "gif":
            with using_pillow(MAX_FRAME_PIXELS):
                return getattr(open_image(file), "is_animated", False)
    except BadRecord:
        return False
    return video.demuxer in ("apng", "webp") or video.read_at(4, 8) == b"ftypavis"


def decoder_bytes(width: int, height: int) -> int:
    """Return a high estimate of the memory needed to decode a video of this size."""
    return _FIXED_BYTES + _DECODER_FRAMES * _BYTES_PER_PIXEL * width * height


def rule_out_lack_of_memory(width: int, height: int) -> None:
    """Raise `MemoryError` if a decoder for this size does not fit. Codecs would report that as damage."""
    np.empty(decoder_bytes(min(width * height, MAX_FRAME_PIXELS), 1), np.uint8)


def open_decoder(decoder: Any, strict: bool) -> Any:
    """Configure a codec context to use one thread, and to give the same results on every CPU.

    With `strict`, the decoder raises an error for damage instead of concealing it.
    """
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
    """Yield the stream's packets from the current position. The demuxer skips other streams if it can."""
    for other in container.streams:
        if other.index != stream.index:
            other.discard = require_av().stream.Discard.all
    # PyAV frees its read buffer only if the generator is finished or closed, not if it is dropped.
    with contextlib.closing(container.demux(stream)) as packets:
        for packet in packets:
            if packet.size:
                yield packet
            elif packet.dts is None and packet.pos is None:
                # This is PyAV's end marker. If we read on, PyAV may fail on a stream that starts late in the
                # file.
                return


def is_shown(packet: Any, codec: str) -> bool:
    """Return whether the packet's frame is displayed.

    Edit lists hide frames, and VP8 has hidden references.
    """
    return not packet.is_discard and (codec != "vp8" or bool(memoryview(packet)[0] & _VP8_SHOWN))


def _probe(video: VideoFile, container: Any) -> dict[str, Any]:
    stream = container.streams.best("video")
    if stream is None or stream.disposition & require_av().stream.Disposition.attached_pic:
        raise BadRecord("the file has no video stream; audio is not served")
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
    shape = _geometry([frame.width, frame.height], crop, pixel_aspect, _orientation(frame))
    video.blank_media()
    for packet in packets:
        table.add(packet)
    if table.is_truncated:
        raise BadRecord(TRUNCATED)
    if video.demuxer == "matroska" and stream.average_rate:
        table.round_durations_down(1 / (stream.average_rate * stream.time_base))

    # Seeking needs a reliable time for each frame. AVI and ASF store no presentation times, which matters if
    # frames are reordered, and MPEG program streams store them for only some frames. An APNG frame may be
    # drawn over earlier ones even if it is marked as a keyframe. In these cases, frames are found by
    # counting.
    lacks_times = video.demuxer in ("avi", "asf") and decoder.has_b_frames
    is_timed = video.demuxer not in ("mpeg", "apng") and not lacks_times
    timeline = table.timeline(stream.time_base, is_timed)
    if not len(timeline.key_times) and video.demuxer not in ("mov", "apng"):
        table.hide_undecodable(decoder)
        timeline = table.timeline(stream.time_base, is_timed=False)
    return {**shape, **timeline.packed(), "stream": stream.index, "reordering": table.reordering()}


def _probe_webp(video: VideoFile) -> dict[str, Any]:
    shape = _geometry(list(webp.canvas_size(video)), None, None, 1)
    ends = np.cumsum(list(itertools.islice(webp.frame_milliseconds(video), MAX_FRAMES + 1)))
    if not len(ends):
        raise BadRecord(_NO_FRAMES)
    if len(ends) > MAX_FRAMES or ends[-1] > MAX_HOURS * 3600 * 1000:
        raise BadRecord(_TOO_LONG)
    timeline = Timeline(Fraction(1, 1000), np.append(0, ends[:-1]), int(ends[-1]) * 1000)
    return shape | timeline.packed()


def _probe_frames(sequence: FrameSequence) -> dict[str, Any]:
    image = probe_image(io.BytesIO(sequence.image(0)))
    if image is None:
        raise BadRecord(_NO_FRAMES)
    seconds = sequence.count / sequence.rate
    if sequence.count > MAX_FRAMES or seconds > MAX_HOURS * 3600:
        raise BadRecord(_TOO_LONG)
    size = [image["height"], image["width"]] if image["turned"] else [image["width"], image["height"]]
    timeline = Timeline(1 / sequence.rate, np.arange(sequence.count), round(seconds * MICROSECONDS))
    return _geometry(size, None, None, 1) | timeline.packed()


def _first_frame(decoder: Any, packets: Iterator[Any]) -> Any:
    av = require_av()
    for packet in itertools.islice(packets, _MAX_PACKETS_TO_FIRST_FRAME):
        # Decode a copy, which lacks the flag with which an edit list could hide this frame.
        frames = decoder.decode(av.Packet(bytes(packet))) or decoder.decode(None)
        if frames:
            return frames[0]
        decoder.flush_buffers()
    raise BadRecord(_NO_FRAMES)


def _geometry(
    stored: list[int], crop: list[int] | None, pixel_aspect: Fraction | None, orientation: int
) -> dict[str, Any]:
    """Return the entries of a probe that describe the frames' size, crop and orientation."""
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
    # Writers round their sines and cosines, so treat entries below 1% of the largest as zero.
    corner[abs(corner) * 100 < abs(corner).max()] = 0
    signs: Any = tuple(np.sign(corner).tolist())
    if not any(signs):
        return 1
    if signs not in _ORIENTATIONS:
        raise BadRecord("the video is to be shown at an angle that is no multiple of 90 degrees")
    return _ORIENTATIONS[signs]


class _PacketTable:
    """Collects the times and flags of a stream's packets in file order, and builds a `Timeline` from them."""

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._times = array.array("q")
        self._durations = array.array("q")
        self._is_shown = array.array("b")
        self._keyframes: list[int] = []
        self._has_time = array.array("b")
        self._first_packets: list[Any] = []
        """The first keyframe, and the packets after it whose frames could be displayed before it."""
        self.is_truncated = False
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
        self.is_truncated = packet.is_corrupt
        self._times.append(time)
        self._has_time.append(packet.pts is not None)
        self._durations.append(packet.duration or 0)
        self._is_shown.append(is_shown(packet, self._codec))
        return packet

    def round_durations_down(self, exact_ticks: Fraction) -> None:
        """Round the track's default frame duration down, if FFmpeg has rounded it up.

        The FFmpeg of PyAV 18 rounds it down, and that of PyAV 19.2 rounds it to the nearest tick. The last
        frame's duration is part of the index's fingerprint, which must not change with an upgrade of PyAV.
        """
        if exact_ticks > 1 and set(self._durations) == {math.ceil(exact_ticks)}:
            self._durations = array.array("q", [math.floor(exact_ticks)]) * len(self._durations)

    def hide_undecodable(self, decoder: Any) -> None:
        """Mark the packets after the first keyframe that produce no frame as hidden.

        If a video was cut in an open group of pictures, those packets refer to frames that are gone. Without
        reliable times, the only way to count them is to decode them.
        """
        decoder.flush_buffers()
        frames = sum(len(decoder.decode(packet)) for packet in [*self._first_packets, None])
        lost = sum(self._is_shown[: len(self._first_packets)]) - frames
        for index in range(1, min(1 + lost, len(self._first_packets))):
            self._is_shown[index] = False

    def reordering(self) -> int:
        """Return the largest number of frames that are decoded before some frame but displayed after it."""
        times = np.asarray(self._times)
        overtaken = np.zeros(len(times), np.int8)
        for distance in range(1, _MAX_REORDERING + 1):
            overtaken[distance:] += times[:-distance] > times[distance:]
        return int(overtaken.max())

    def timeline(self, tick: Fraction, is_timed: bool) -> Timeline:
        """Build the timeline.

        It lists keyframes only if `is_timed` and each frame has its own distinct time.
        """
        stamps = np.asarray(self._times)
        shown = np.asarray(self._is_shown, bool)
        keyframes = np.array(self._keyframes)
        if (np.diff(stamps[keyframes[shown[keyframes]]]) < 0).any():
            raise BadRecord("the video's times go backwards, as if files were joined; encode it again")
        # Frames that are displayed before the first keyframe depend on frames that the file does not have.
        shown &= stamps >= stamps[0]
        has_time = np.asarray(self._has_time, bool)
        if not has_time[shown].all():
            # We cannot tell which frames the stated times belong to, so let each frame start when the
            # previous one ends.
            default = math.ceil(_DEFAULT_FRAME_SECONDS / tick)
            durations = np.where(self._durations, self._durations, default) * shown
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
        return _DEFAULT_FRAME_SECONDS


def _has_several_edits(stamps: np.ndarray, shown: np.ndarray, keyframes: np.ndarray) -> bool:
    """Return whether a hidden keyframe in mid-stream precedes displayed frames.

    An edit list with several edits causes that. Times then repeat, so they cannot identify frames.
    """
    hidden = keyframes[~shown[keyframes] & (keyframes > shown.argmax())]
    latest_from_here = np.maximum.accumulate(np.where(shown, stamps, stamps.min() - 1)[::-1])[::-1]
    return bool((latest_from_here[hidden] >= stamps[hidden]).any())


def _useful_keyframes(key_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return two rows: the time of each keyframe that displayed frames need, and the first such frame."""
    # In an open group of pictures, frames that follow a keyframe in the file but are displayed before it must
    # be decoded from the previous keyframe.
    first_frames = np.maximum.accumulate(np.searchsorted(times, key_times))
    is_useful = np.diff(first_frames, append=len(times)) > 0
    return np.stack([key_times, first_frames])[:, is_useful]
