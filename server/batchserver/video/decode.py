"""Decodes selected frames of a video, starting from the keyframe before them.

`EncodedVideo` finds a keyframe to start from, and a `_DecoderRun` feeds packets to one decoder from there. If
a start proves unusable (`_FalseStart`), earlier ones are tried, and finally the start of the file.

Invariants:

- A seek is only a hint. Packets are skipped until the keyframe that the timeline names, and a frame is
  identified by its timestamp, not by its position in the output. Only if the timeline has no keyframes are
  frames counted, from the start of the file.
- Damage is never concealed. `BadRecord` is raised if any packet from the keyframe to the last selected frame
  fails or is flagged as corrupt, or if a selected frame is not produced.
- No later packet is decoded, and no state outlives the call. So the same frames of the same file always
  succeed or always fail. An interlaced frame also depends on the frames just before and after it.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.formats.images.headers import QUARTER_TURNS
from batchserver.formats.videos import probing, webp
from batchserver.formats.videos.demuxing import VideoFile, require_av
from batchserver.formats.videos.frame_sequence import FrameSequence
from batchserver.formats.videos.probing import is_shown, open_decoder, packets_of, probe_video
from batchserver.formats.videos.ranges import split_range
from batchserver.imaging.picture import Box
from batchserver.video.deinterlacing import deinterlaced, needs_deinterlacing, with_neighbours
from batchserver.video.display import Display, planes_of, planes_of_image, planes_of_rgba
from batchserver.video.planes import Planes

# WebM stores the alpha of VP8 and VP9 as a second encoded frame, attached to each packet after this ID.
_ATTACHMENT = "matroska_block_additional"
_ALPHA_ID = (1).to_bytes(8, "big")
_IDR_SLICE = 5  # H.264's NAL unit type for a keyframe that resets the decoder
_INTRA = 1  # FFmpeg's picture type for a frame that refers to no other


def decode_all(
    file: BinaryIO, on_frame: Callable[[], object] | None = None, probe: Mapping[str, Any] | None = None
) -> int:
    """Decode every frame of `probe`, and return their number. Raises `BadRecord` at the first damage."""
    video = EncodedVideo(file, probe or probe_video(file), Display())
    count = len(video.shown.times)
    for _ in video.decode(np.arange(count)):
        if on_frame:
            on_frame()
    return count


class _FalseStart(Exception):
    """A seek went too far, or decoding cannot start at a packet that the file marks as a keyframe."""


class _DecodedFrame(NamedTuple):
    """The arguments of `planes_of`."""

    frame: Any
    display: Display
    alpha: Any


class EncodedVideo:
    """A video file and its probe. The file is read only by `decode`."""

    def __init__(self, file: BinaryIO, probe: Mapping[str, Any], display: Display) -> None:
        self._file = file
        self._display = display
        self.probe = probe
        self.timeline, self.shown, self._first_shown = split_range(probe)
        """The timelines of the whole file, and of the frames in the probe's range."""

    @property
    def first_frame_box(self) -> Box:
        """The size of the planes that `decode` gives for the file's first frame."""
        width, height = self.probe["crop"][2:] if "crop" in self.probe else self.probe["stored"]
        return (
            Box(0, 0, height, width)
            if self.probe["orientation"] in QUARTER_TURNS
            else Box(0, 0, width, height)
        )

    def decode(self, frames: np.ndarray) -> Generator[Planes, None, None]:
        """Yield the cropped, upright planes of each of `frames`, which are numbered as in `shown`.

        Frame numbers may repeat, but not decrease. The planes may differ in size.
        """
        distinct, repeats = np.unique(frames + self._first_shown, return_counts=True)
        video = VideoFile(self._file)
        if video.demuxer == "webp":
            decoded = self._decode_webp(distinct)
        elif video.demuxer == "frames":
            decoded = self._decode_images(FrameSequence(self._file, video.size), distinct)
        else:
            decoded = self._decode_with_ffmpeg(video, distinct)
        try:
            with contextlib.closing(decoded):
                for index, planes in enumerate(decoded):
                    if "crop" in self.probe:
                        planes = planes.cropped(self._crop_of(planes.whole))
                    yield from itertools.repeat(planes.turned(self.probe["orientation"]), repeats[index])
        except BadRecord:
            probing.rule_out_lack_of_memory(*self.probe["stored"])
            raise

    def _crop_of(self, frame: Box) -> Box:
        """Return the container's crop, scaled for a frame that has another size than the first."""
        width, height = self.probe["stored"]
        crop = Box(*self.probe["crop"])
        return Box(
            crop.left * frame.width // width,
            crop.top * frame.height // height,
            max(1, crop.width * frame.width // width),
            max(1, crop.height * frame.height // height),
        )

    def _decode_images(self, sequence: FrameSequence, frames: np.ndarray) -> Generator[Planes, None, None]:
        for number in frames.tolist():
            yield planes_of_image(sequence.image(number), self._display, probing.MAX_FRAME_PIXELS)

    def _decode_webp(self, frames: np.ndarray) -> Generator[Planes, None, None]:
        for pixels in webp.decode_frames(self._file, frames.tolist(), probing.MAX_FRAME_PIXELS):
            yield planes_of_rgba(pixels, self._display)

    def _decode_with_ffmpeg(self, video: VideoFile, frames: np.ndarray) -> Generator[Planes, None, None]:
        with contextlib.closing(self._decoded(video, frames)) as decoded:
            for index, (frame, display, alpha) in enumerate(decoded):
                if needs_deinterlacing(frame) and not display.as_stored:
                    remaining = frames[index:]
                    break
                yield planes_of(frame, display, alpha)
            else:
                return
        # We learn that a frame is interlaced only by decoding it. Start again, to get its neighbours too.
        needed = with_neighbours(remaining, len(self.timeline.times))
        with contextlib.closing(self._decoded(video, needed)) as decoded:
            progressive = deinterlaced(each.frame for each in decoded)
            for frame in itertools.compress(progressive, np.isin(needed, remaining)):
                yield planes_of(frame, display)

    def _decoded(self, video: VideoFile, frames: np.ndarray) -> Generator[_DecodedFrame, None, None]:
        """Yield PyAV's frames for these increasing frame numbers, from the first attempt that can start."""
        for key, seek in self._attempts(frames[0]):
            with contextlib.suppress(_FalseStart), video.opened() as container:
                stream = container.streams[self.probe["stream"]]
                packets = packets_of(container, stream)
                keyframe = _find_keyframe(key, seek, container, stream, packets)
                display = self._display
                if video.demuxer == "avi" and stream.codec_context.name == "rawvideo":
                    # The fourth byte of raw RGB in AVI is padding, often zero, although FFmpeg treats it as
                    # alpha.
                    display = display._replace(background=None)
                run = _DecoderRun(stream, keyframe, packets, self.probe["reordering"], display.applies_alpha)
                if len(self.timeline.key_times):
                    found = run.by_time(self.timeline.times[frames].tolist())
                else:
                    found = run.by_count(frames.tolist())
                for frame in found:
                    video.raise_failure()
                    yield _DecodedFrame(frame, display, run.alpha)
                return
        raise _missing_frame()

    def _attempts(self, frame: int) -> Iterator[tuple[int | None, int | None]]:
        """Yield pairs of a keyframe's time and a time to seek to, fastest first.

        None means the file's start.
        """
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
    """Seek, and then skip packets until the keyframe with time `key` (or any keyframe if it is None)."""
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


class _DecoderRun:
    """One pass of a decoder over the packets, starting at a keyframe."""

    def __init__(
        self, stream: Any, keyframe: Any, packets: Iterator[Any], reordering: int, wants_alpha: bool
    ) -> None:
        is_h264 = stream.codec_context.name == "h264"
        # After an H.264 keyframe that is not an IDR, the stream still tells the decoder to drop earlier
        # frames, which a strict decoder treats as damage. A lenient decoder reveals damage by flagging frames
        # or losing them.
        self._is_strict = not is_h264 or _is_idr(bytes(keyframe), stream.codec_context.extradata)
        # Unwanted frames can be skipped only if no other frame refers to them. Only H.264 marks those
        # reliably: in HEVC, a higher temporal layer may still refer to a "non-reference" frame.
        self._may_skip = is_h264 and self._is_strict
        self._decoder = open_decoder(stream.codec_context, self._is_strict)
        if is_h264:
            # Otherwise the decoder loses a frame before it discovers the reordering depth.
            self._decoder.reorder_depth = max(self._decoder.reorder_depth, reordering)
        self._keyframe = keyframe
        self._start = keyframe.pts
        self._packets = itertools.chain([keyframe], packets)
        self._pending_times: set[int] = set()
        """The times of the frames that the decoder has received and must still produce."""
        self._may_have_alpha = wants_alpha and self._decoder.name in ("vp8", "vp9")
        self._alpha_decoder: Any = None
        self.alpha: Any = None
        """The latest packet's alpha frame. It matches the latest frame, as VP8 and VP9 have no delay."""

    def by_time(self, times: list[int]) -> Iterator[Any]:
        """Yield the frames with these increasing timestamps."""
        wanted = set(times)
        latest = None
        last_frame = None
        for index, frame in enumerate(self._frames(self._packets_up_to(set(times)))):
            # With periodic intra refresh, packets are marked as keyframes but are not complete pictures.
            if index == 0 and not self._is_strict and not (frame.key_frame and frame.pict_type == _INTRA):
                raise _FalseStart
            if frame.pts is None:
                continue
            if latest is None and frame.pts > times[0]:
                raise _FalseStart
            if latest is not None and frame.pts <= latest:
                raise BadRecord("the video's frames are not in the order of their times; encode it again")
            latest = frame.pts
            self._pending_times.discard(frame.pts)
            if frame.pts in wanted:
                if frame.pts != times[-len(wanted)]:
                    raise _missing_frame()
                wanted.remove(frame.pts)
                if wanted:
                    yield frame
                else:
                    # Hold the last frame back, because it may refer to a damaged frame that is output later.
                    last_frame = frame
        if latest is None:
            raise _FalseStart
        if wanted or self._pending_times:
            raise _missing_frame()
        yield last_frame

    def by_count(self, numbers: list[int]) -> Iterator[Any]:
        """Yield the frames with these increasing numbers. The run must begin at the start of the file."""
        wanted = set(numbers)
        for number, frame in enumerate(self._frames(self._packets)):
            if number in wanted:
                yield frame
            if number == numbers[-1]:
                return
        raise _missing_frame()

    def _packets_up_to(self, times: set[int]) -> Iterator[Any]:
        """Yield packets until all `times` are covered, and tell the decoder which frames it may skip."""
        latest = self._start
        for packet in self._packets:
            time = packet.pts
            if time is None:
                raise _missing_frame()
            shows_a_frame = is_shown(packet, self._decoder.name)
            is_wanted = shows_a_frame and time in times
            if time < self._start and not is_wanted and not packet.is_discard:
                continue  # This frame is displayed before the keyframe, and refers to earlier frames.
            may_skip = self._may_skip and time < latest and not is_wanted
            if self._may_skip:
                self._decoder.skip_frame = "NONREF" if may_skip else "DEFAULT"
            latest = max(latest, time)
            if packet.is_discard:
                # The decoder would drop a frame that an edit list hides, together with any corruption flag,
                # and would drop it again if VP9 displays it later. A copy of the packet has no such mark and
                # no timestamp, so its frame is output and checked.
                packet = require_av().Packet(bytes(packet))
            elif shows_a_frame and not may_skip:
                self._pending_times.add(time)
            yield packet
            if is_wanted:
                times.remove(time)
                if not times:
                    return

    def _frames(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in packets:
            if packet.is_corrupt:
                raise BadRecord("the video is damaged: a packet is incomplete")
            if self._may_have_alpha:
                self.alpha = self._alpha_of(packet)
            yield from _intact_frames(self._decoder, packet)
        yield from _intact_frames(self._decoder, None)  # Flush the frames that the decoder still holds.

    def _alpha_of(self, packet: Any) -> Any:
        attachment = bytes(packet.get_sidedata(_ATTACHMENT)) if packet.has_sidedata(_ATTACHMENT) else b""
        if not attachment.startswith(_ALPHA_ID):
            return None
        av = require_av()
        if self._alpha_decoder is None:
            self._alpha_decoder = open_decoder(av.CodecContext.create(self._decoder.name, "r"), strict=True)
        try:
            return next(_intact_frames(self._alpha_decoder, av.Packet(attachment[len(_ALPHA_ID) :])), None)
        except av.InvalidDataError:
            if packet is self._keyframe:  # The alpha stream may have different keyframes.
                raise _FalseStart from None
            raise


def _intact_frames(decoder: Any, packet: Any) -> Iterator[Any]:
    for frame in decoder.decode(packet):
        if frame.is_corrupt:
            raise BadRecord("the video is damaged: a frame could not be decoded whole")
        yield frame


def _is_idr(packet: bytes, extradata: bytes | None) -> bool:
    """Return whether an H.264 keyframe is an IDR, after which no frame refers to an earlier one."""
    if not extradata or len(extradata) < 5 or extradata[0] != 1:
        return any(unit[0] & 0x1F == _IDR_SLICE for unit in packet.split(b"\0\0\1")[1:] if unit)
    # In MP4's framing, each NAL unit is preceded by its length instead of a start code.
    width = (extradata[4] & 3) + 1
    position = 0
    while position + width < len(packet):
        if packet[position + width] & 0x1F == _IDR_SLICE:
            return True
        position += width + int.from_bytes(packet[position : position + width], "big")
    return False


def _missing_frame() -> BadRecord:
    return BadRecord("the video is damaged: a frame that its container lists is missing")
