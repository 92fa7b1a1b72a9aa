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
from batchserver.formats.containers import open_decoder, packets_of, probe_video
from batchserver.formats.demuxing import VideoFile
from batchserver.formats.timeline import Timeline
from batchserver.video.planes import Planes, note_doubts, planes_of

# H.264 and HEVC keep up to 16 frames, and a few more are on their way. Each may be of 16 bits, with motion.
_FRAMES_HELD = 20
_BYTES_PER_PIXEL = 4
_FIXED_BYTES = 8 << 20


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
        with contextlib.closing(self._decoded(distinct)) as decoded:
            for place, frame in enumerate(decoded):
                if [frame.width, frame.height] != list(self.probe["stored"]):
                    raise BadRecord("the video's size changes in mid-stream; encode it again at one size")
                if place == 0:
                    note_doubts(frame)
                planes = planes_of(frame).turned(self.probe["orientation"])
                yield from itertools.repeat(planes, repeats[place])

    def _decoded(self, frames: np.ndarray) -> Generator[Any, None, None]:
        video = VideoFile(self._file)
        for key, seek in self._attempts(frames[0]):
            with contextlib.suppress(_FalseStart), video.opened() as container:
                stream = container.streams[self.probe["stream"]]
                decoder = open_decoder(stream, strict=True)
                if decoder.name == "h264":
                    # Otherwise it finds this out by losing a frame.
                    decoder.reorder_depth = max(decoder.reorder_depth, self.probe["reordering"])
                packets = self._packets_from(key, seek, container, stream)
                if len(self.timeline.key_times):
                    found = _by_time(decoder, packets, self.timeline.times[frames].tolist())
                else:
                    found = _by_count(decoder, packets, frames.tolist())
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

    def _packets_from(self, key: int | None, seek: int | None, container: Any, stream: Any) -> Iterator[Any]:
        packets = packets_of(container, stream)
        if seek is not None:
            container.seek(seek, stream=stream)
        for packet in packets:
            if packet.is_keyframe and key in (None, packet.pts):
                return itertools.chain([packet], packets)
            if key is not None and packet.dts is not None and packet.dts > key and not packet.is_discard:
                break
        raise _FalseStart


def _by_time(decoder: Any, packets: Iterator[Any], times: list[int]) -> Iterator[Any]:
    """The frames with these times, which rise."""
    found = 0
    latest = None
    for frame in _frames(decoder, _needed(decoder, packets, set(times))):
        if frame.pts is None or (latest is not None and frame.pts <= latest):
            raise BadRecord("the video's frames are not in the order of their times; encode it again")
        latest = frame.pts
        if frame.pts > times[found]:
            break
        if frame.pts == times[found]:
            yield frame
            found += 1
            if found == len(times):
                return
    raise _missing() if found else _FalseStart


def _needed(decoder: Any, packets: Iterator[Any], times: set[int]) -> Iterator[Any]:
    """The packets up to the last with one of these times. The decoder is told which it may skip."""
    # Only H.264 marks a frame that nothing at all refers to. In HEVC, a higher layer still may.
    may_skip = decoder.name == "h264"
    first = None
    latest = 0
    for packet in packets:
        if packet.pts is None:
            raise _missing()
        if first is None:
            first = latest = packet.pts
        is_wanted = packet.pts in times and not packet.is_discard
        if packet.pts < first and not (is_wanted or packet.is_discard):
            continue  # It is shown before the keyframe, and needs the frames before that.
        if may_skip:
            decoder.skip_frame = "NONREF" if packet.pts < latest and not is_wanted else "DEFAULT"
        latest = max(latest, packet.pts)
        yield packet
        if is_wanted:
            times.remove(packet.pts)
            if not times:
                return


def _by_count(decoder: Any, packets: Iterator[Any], numbers: list[int]) -> Iterator[Any]:
    """The frames with these numbers, which rise, from packets that begin with the file."""
    wanted = set(numbers)
    for number, frame in enumerate(_frames(decoder, packets)):
        if number in wanted:
            yield frame
        if number == numbers[-1]:
            return
    raise _missing()


def _frames(decoder: Any, packets: Iterator[Any]) -> Iterator[Any]:
    for packet in itertools.chain(packets, [None]):
        if packet is not None and packet.is_corrupt:
            raise BadRecord("the video is damaged: a packet is incomplete")
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                raise BadRecord("the video is damaged: a frame could not be decoded whole")
            yield frame


def _missing() -> BadRecord:
    return BadRecord("the video is damaged: a frame that its container lists is missing")
