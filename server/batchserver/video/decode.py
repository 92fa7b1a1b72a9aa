"""Decoding chosen frames of a video, from the keyframe before them.

A seek is only a hint: packets are passed over until the keyframe that the timeline names, and a frame is
known by its own time, never by where it came out. Nothing is concealed. If a packet from that keyframe to the
last chosen frame fails or is flagged, or a chosen frame does not come, the visit is bad. No later packet is
decoded, and nothing outlives the call, so the same frames of the same file always have the same fate.
An interlaced frame also rests on the frames before and after it.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.videos import webp
from batchserver.formats.videos.demuxing import VideoFile, require_av
from batchserver.formats.videos.probing import (
    MAX_FRAME_PIXELS,
    is_shown,
    open_decoder,
    packets_of,
    probe_video,
    rule_out_lack_of_memory,
)
from batchserver.formats.videos.timeline import Timeline
from batchserver.imaging.picture import Box
from batchserver.video.deinterlacing import deinterlaced, needs_deinterlacing, with_neighbours
from batchserver.video.display import Display, planes_of, planes_of_rgba
from batchserver.video.planes import Planes

# WebM attaches the alpha of VP8 and VP9 to each packet, as a packet of a second stream, after this ID.
_ATTACHMENT = "matroska_block_additional"
_ALPHA_ID = (1).to_bytes(8, "big")
_IDR_SLICE = 5
_INTRA = 1


def decode_all(file: BinaryIO, on_frame: Callable[[], object] | None = None) -> int:
    """Decode every frame, and count them. Raises `BadRecord` at the first damage."""
    video = EncodedVideo(file, probe_video(file), Display())
    count = len(video.timeline.times)
    for _ in video.decode(np.arange(count)):
        if on_frame:
            on_frame()
    return count


class _FalseStart(Exception):
    """A seek went too far, or decoding cannot start at what the file calls a keyframe."""


class _Decoded(NamedTuple):
    """The arguments of `planes_of`."""

    frame: Any
    display: Display
    alpha: Any


class EncodedVideo:
    """A video file, with what `probe_video` said of it. The file is read only by `decode`."""

    def __init__(self, file: BinaryIO, probe: Mapping[str, Any], display: Display) -> None:
        self._file = file
        self._display = display
        self.probe = probe
        self.timeline = Timeline.unpacked(probe)

    def decode(self, frames: np.ndarray) -> Generator[Planes, None, None]:
        """The upright planes of each of these frames, whose numbers never fall."""
        distinct, repeats = np.unique(frames, return_counts=True)
        video = VideoFile(self._file)
        decode = self._of_webp if video.demuxer == "webp" else self._of_ffmpeg
        try:
            with contextlib.closing(decode(video, distinct)) as decoded:
                for place, planes in enumerate(decoded):
                    if crop := self.probe.get("crop"):
                        planes = planes.cropped(Box(*crop))
                    yield from itertools.repeat(planes.turned(self.probe["orientation"]), repeats[place])
        except BadRecord:
            rule_out_lack_of_memory(*self.probe["stored"])
            raise

    def _of_webp(self, video: VideoFile, frames: np.ndarray) -> Generator[Planes, None, None]:
        for pixels in webp.decode_frames(self._file, frames.tolist(), MAX_FRAME_PIXELS):
            self._check_size(pixels.shape[1], pixels.shape[0])
            yield planes_of_rgba(pixels, self._display)

    def _of_ffmpeg(self, video: VideoFile, frames: np.ndarray) -> Generator[Planes, None, None]:
        with contextlib.closing(self._decoded(video, frames)) as decoded:
            for place, (frame, display, alpha) in enumerate(decoded):
                if needs_deinterlacing(frame) and not display.as_stored:
                    remaining = frames[place:]
                    break
                yield planes_of(frame, display, alpha)
            else:
                return
        # Only a decoded frame tells whether it is interlaced. Decoding restarts, to get its neighbours.
        needed = with_neighbours(remaining, len(self.timeline.times))
        with contextlib.closing(self._decoded(video, needed)) as decoded:
            progressive = deinterlaced(each.frame for each in decoded)
            for frame in itertools.compress(progressive, np.isin(needed, remaining)):
                yield planes_of(frame, display)

    def _check_size(self, width: int, height: int) -> None:
        if [width, height] != list(self.probe["stored"]):
            raise BadRecord("the video's size changes in mid-stream; encode it again at one size")

    def _decoded(self, video: VideoFile, frames: np.ndarray) -> Generator[_Decoded, None, None]:
        for key, seek in self._attempts(frames[0]):
            with contextlib.suppress(_FalseStart), video.opened() as container:
                stream = container.streams[self.probe["stream"]]
                packets = packets_of(container, stream)
                keyframe = _find_keyframe(key, seek, container, stream, packets)
                display = self._display
                if video.demuxer == "avi" and stream.codec_context.name == "rawvideo":
                    # The fourth byte of its RGB is padding, often zero, although FFmpeg calls it alpha.
                    display = display._replace(background=None)
                run = _Run(stream, keyframe, packets, self.probe["reordering"], display.applies_alpha)
                if len(self.timeline.key_times):
                    found = run.by_time(self.timeline.times[frames].tolist())
                else:
                    found = run.by_count(frames.tolist())
                for frame in found:
                    video.raise_failure()
                    self._check_size(frame.width, frame.height)
                    yield _Decoded(frame, display, run.alpha)
                return
        raise _missing()

    def _attempts(self, frame: int) -> Iterator[tuple[int | None, int | None]]:
        """The time of a keyframe to decode from, and a time to seek to. None is the start of the file."""
        times = self.timeline.key_times.tolist()
        key = self.timeline.keyframe_of(frame)
        if key >= 0 and times[key] > self.timeline.times[0]:
            yield times[key], times[key]
            yield times[key], times[key - 1]
            yield times[key - 1], times[max(key - 2, 0)]
            yield times[key], None
        yield None, None


def _find_keyframe(
    key: int | None, seek: int | None, container: Any, stream: Any, packets: Iterator[Any]
) -> Any:
    """Take from `packets` up to the keyframe with the time `key`, or without one, up to the first."""
    if seek is not None:
        try:
            container.seek(seek, stream=stream)
        except require_av().FFmpegError:
            raise _FalseStart from None
    for packet in packets:
        if packet.is_keyframe and key in (None, packet.pts):
            return packet
        if key is not None and packet.dts is not None and packet.dts > key and not packet.is_discard:
            break
    raise _FalseStart


class _Run:
    """One decoder's way through the packets, from a keyframe."""

    def __init__(
        self, stream: Any, keyframe: Any, packets: Iterator[Any], reordering: int, wants_alpha: bool
    ) -> None:
        is_h264 = stream.codec_context.name == "h264"
        # Past any other H.264 keyframe, the stream still tells the decoder to drop earlier frames, which a
        # strict one takes for damage. A lenient one shows damage by flagging frames, or by losing them.
        self._is_strict = not is_h264 or _is_idr(bytes(keyframe), stream.codec_context.extradata)
        # Only H.264 marks the frames that nothing at all refers to. In HEVC, a higher layer still may.
        self._may_skip = is_h264 and self._is_strict
        self._decoder = open_decoder(stream.codec_context, self._is_strict)
        if is_h264:
            # Otherwise it finds this out by losing a frame.
            self._decoder.reorder_depth = max(self._decoder.reorder_depth, reordering)
        self._keyframe = keyframe
        self._start = keyframe.pts
        self._packets = itertools.chain([keyframe], packets)
        self._due: set[int] = set()
        """The times of frames that have gone into the decoder, and must come out."""
        self._may_have_alpha = wants_alpha and self._decoder.name in ("vp8", "vp9")
        self._alpha_decoder: Any = None
        self.alpha: Any = None
        """The frame that holds the latest packet's alpha. VP8 and VP9 give each frame without delay."""

    def by_time(self, times: list[int]) -> Iterator[Any]:
        """The frames with these times, which rise."""
        wanted = set(times)
        latest = None
        last_frame = None
        for place, frame in enumerate(self._frames(self._up_to(set(times)))):
            # A stream that is refreshed strip by strip has keyframes in name only.
            if place == 0 and not self._is_strict and not (frame.key_frame and frame.pict_type == _INTRA):
                raise _FalseStart
            if frame.pts is None:
                continue
            if latest is None and frame.pts > times[0]:
                raise _FalseStart
            if latest is not None and frame.pts <= latest:
                raise BadRecord("the video's frames are not in the order of their times; encode it again")
            latest = frame.pts
            self._due.discard(frame.pts)
            if frame.pts in wanted:
                if frame.pts != times[-len(wanted)]:
                    raise _missing()
                wanted.remove(frame.pts)
                if wanted:
                    yield frame
                else:
                    last_frame = frame  # It waits, since it may rest on a damaged frame that is shown later.
        if latest is None:
            raise _FalseStart
        if wanted or self._due:
            raise _missing()
        yield last_frame

    def by_count(self, numbers: list[int]) -> Iterator[Any]:
        """The frames with these numbers, which rise. The run must begin with the file."""
        wanted = set(numbers)
        for number, frame in enumerate(self._frames(self._packets)):
            if number in wanted:
                yield frame
            if number == numbers[-1]:
                return
        raise _missing()

    def _up_to(self, times: set[int]) -> Iterator[Any]:
        """The packets up to the last with one of these times. The decoder is told which it may skip."""
        latest = self._start
        for packet in self._packets:
            time = packet.pts
            if time is None:
                raise _missing()
            shows_a_frame = is_shown(packet, self._decoder.name)
            is_wanted = shows_a_frame and time in times
            if time < self._start and not is_wanted and not packet.is_discard:
                continue  # It is shown before the keyframe, and needs the frames before that.
            may_skip = self._may_skip and time < latest and not is_wanted
            if self._may_skip:
                self._decoder.skip_frame = "NONREF" if may_skip else "DEFAULT"
            latest = max(latest, time)
            if packet.is_discard:
                # The decoder would drop a frame that an edit list hides, with its flags of damage, and again
                # when VP9 shows it later. It keeps a copy's frame, which has no time.
                packet = require_av().Packet(bytes(packet))
            elif shows_a_frame and not may_skip:
                self._due.add(time)
            yield packet
            if is_wanted:
                times.remove(time)
                if not times:
                    return

    def _frames(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in itertools.chain(packets, [None]):
            if packet is not None and packet.is_corrupt:
                raise BadRecord("the video is damaged: a packet is incomplete")
            if packet is not None and self._may_have_alpha:
                self.alpha = self._alpha_of(packet)
            yield from _whole_frames(self._decoder, packet)

    def _alpha_of(self, packet: Any) -> Any:
        attachment = bytes(packet.get_sidedata(_ATTACHMENT)) if packet.has_sidedata(_ATTACHMENT) else b""
        if not attachment.startswith(_ALPHA_ID):
            return None
        av = require_av()
        if self._alpha_decoder is None:
            self._alpha_decoder = open_decoder(av.CodecContext.create(self._decoder.name, "r"), strict=True)
        try:
            return next(_whole_frames(self._alpha_decoder, av.Packet(attachment[len(_ALPHA_ID) :])), None)
        except av.InvalidDataError:
            if packet is self._keyframe:  # The alpha's keyframes need not be those of the colour.
                raise _FalseStart from None
            raise


def _whole_frames(decoder: Any, packet: Any) -> Iterator[Any]:
    for frame in decoder.decode(packet):
        if frame.is_corrupt:
            raise BadRecord("the video is damaged: a frame could not be decoded whole")
        yield frame


def _is_idr(packet: bytes, extradata: bytes | None) -> bool:
    """Whether an H.264 keyframe ends all references to the frames before it."""
    if not extradata or len(extradata) < 5 or extradata[0] != 1:
        return any(unit[0] & 0x1F == _IDR_SLICE for unit in packet.split(b"\0\0\1")[1:] if unit)
    # In place of a start code, each unit has its length before it.
    width = (extradata[4] & 3) + 1
    position = 0
    while position + width < len(packet):
        if packet[position + width] & 0x1F == _IDR_SLICE:
            return True
        position += width + int.from_bytes(packet[position : position + width], "big")
    return False


def _missing() -> BadRecord:
    return BadRecord("the video is damaged: a frame that its container lists is missing")
