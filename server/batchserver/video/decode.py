"""Decoding chosen frames of a video, from the keyframe before them.

A seek is only a hint: packets are passed over until the keyframe that the timeline names, and a frame is
known by its own time, never by where it came out. Nothing is concealed. If a packet from that keyframe to the
last chosen frame fails or is flagged, or a chosen frame does not come, the visit is bad. No later packet is
decoded, and nothing outlives the call, so the same frames of the same file always have the same fate.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.containers import is_shown, open_decoder, packets_of, probe_video
from batchserver.formats.demuxing import VideoFile, require_av
from batchserver.formats.timeline import Timeline
from batchserver.video.planes import Planes, note_doubts, planes_of

# H.264 and HEVC keep up to 16 frames, and a few more are on their way. Each may be of 16 bits, with motion.
_FRAMES_HELD = 20
_BYTES_PER_PIXEL = 4
_FIXED_BYTES = 8 << 20
_IDR_SLICE = 5
_INTRA = 1


def decoder_bytes(width: int, height: int) -> int:
    """An estimate, on the high side, of the memory that decoding a video of this size takes."""
    return _FIXED_BYTES + _FRAMES_HELD * _BYTES_PER_PIXEL * width * height


def decode_all(file: BinaryIO, on_frame: Callable[[], object] | None = None) -> int:
    """Decode every frame, and count them. Raises `BadRecord` at the first damage."""
    video = EncodedVideo(file, probe_video(file))
    count = len(video.timeline.times)
    for _ in video.decode(np.arange(count)):
        if on_frame:
            on_frame()
    return count


class _FalseStart(Exception):
    """A seek went too far, or decoding cannot start at what the file calls a keyframe."""


class EncodedVideo:
    """A video file, with what `probe_video` said of it. The file is read only by `decode`."""

    def __init__(self, file: BinaryIO, probe: Mapping[str, Any]) -> None:
        self._file = file
        self.probe = probe
        self.timeline = Timeline.unpacked(probe)

    def decode(self, frames: np.ndarray) -> Generator[Planes, None, None]:
        """The upright planes of each of these frames, whose numbers never fall."""
        distinct, repeats = np.unique(frames, return_counts=True)
        try:
            with contextlib.closing(self._decoded(distinct)) as decoded:
                for place, frame in enumerate(decoded):
                    if [frame.width, frame.height] != list(self.probe["stored"]):
                        raise BadRecord("the video's size changes in mid-stream; encode it again at one size")
                    if place == 0:
                        note_doubts(frame)
                    planes = planes_of(frame).turned(self.probe["orientation"])
                    yield from itertools.repeat(planes, repeats[place])
        except BadRecord:
            # Codecs report a failed allocation as damage. If that is what happened, this raises MemoryError.
            np.empty(decoder_bytes(*self.probe["stored"]), np.uint8)
            raise

    def _decoded(self, frames: np.ndarray) -> Generator[Any, None, None]:
        video = VideoFile(self._file)
        for key, seek in self._attempts(frames[0]):
            with contextlib.suppress(_FalseStart), video.opened() as container:
                stream = container.streams[self.probe["stream"]]
                packets = packets_of(container, stream)
                keyframe = _find_keyframe(key, seek, container, stream, packets)
                run = _Run(stream, keyframe, packets, self.probe["reordering"])
                if len(self.timeline.key_times):
                    found = run.by_time(self.timeline.times[frames].tolist())
                else:
                    found = run.by_count(frames.tolist())
                for frame in found:
                    video.raise_failure()
                    yield frame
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

    def __init__(self, stream: Any, keyframe: Any, packets: Iterator[Any], reordering: int) -> None:
        is_h264 = stream.codec_context.name == "h264"
        # Past any other H.264 keyframe, the stream still tells the decoder to drop earlier frames, which a
        # strict one takes for damage. A lenient one shows damage by flagging frames, or by losing them.
        self._is_strict = not is_h264 or _is_idr(bytes(keyframe), stream.codec_context.extradata)
        # Only H.264 marks the frames that nothing at all refers to. In HEVC, a higher layer still may.
        self._may_skip = is_h264 and self._is_strict
        self._decoder = open_decoder(stream, self._is_strict)
        if is_h264:
            # Otherwise it finds this out by losing a frame.
            self._decoder.reorder_depth = max(self._decoder.reorder_depth, reordering)
        self._start = keyframe.pts
        self._packets = itertools.chain([keyframe], packets)
        self._due: set[int] = set()
        """The times of frames that have gone into the decoder, and must come out."""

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
            for frame in self._decoder.decode(packet):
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
