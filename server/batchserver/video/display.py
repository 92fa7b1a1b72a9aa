"""Turns a decoded frame into the planes that a player would show.

An opaque SDR frame keeps the decoder's YUV planes, which become RGB only after they are resized. A frame that
needs tone mapping or a background becomes RGB here, at its full size.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.imaging.picture import Colour
from batchserver.video import colour, tone_mapping
from batchserver.video.planes import Plane, Planes

WHITE = (255, 255, 255)

_PLANAR = re.compile(r"(?P<kind>yuv|gbr|gray)[aj]?(?P<chroma>4\d\d)?p?(?:(?P<bits>9|1[0246])le)?")
# The pixels across and down that a chroma sample covers.
_COVERED = {"444": (1, 1), "422": (2, 1), "420": (2, 2), "440": (1, 2), "411": (4, 1), "410": (4, 4)}
# Formats whose bytes FFmpeg only has to move.
_REPACKED = {"nv12": "yuv420p", "nv21": "yuv420p", "yuyv422": "yuv422p", "uyvy422": "yuv422p"}
_PACKED_RGB = ("rgb24", "bgr24", "rgb0", "bgr0", "0rgb", "0bgr")
_PACKED_RGBA = ("rgba", "bgra", "argb", "abgr", "pal8")
# PNG's other formats: the type of a sample, and the samples of a pixel.
_INTERLEAVED = {
    "ya8": ("u1", 2),
    "gray16be": (">u2", 1),
    "ya16be": (">u2", 2),
    "rgb48be": (">u2", 3),
    "rgba64be": (">u2", 4),
}
_LIMITED_RANGE = 1
_FULL_RANGE = 2


class Display(NamedTuple):
    """How frames are shown."""

    background: Colour | None = WHITE
    """What transparent frames are laid over. With None, alpha is dropped."""
    as_stored: bool = False
    """Do not tone-map, deinterlace or apply alpha, and take untagged frames of any size for BT.601."""

    @property
    def applies_alpha(self) -> bool:
        return self.background is not None and not self.as_stored


class _Samples(NamedTuple):
    planes: list[np.ndarray]
    """Y, U and V; R, G and B; or grey alone."""
    alpha: np.ndarray | None
    bits: int = 8
    is_yuv: bool = False
    covered: tuple[int, int] = (1, 1)


def repacked(frame: Any) -> Any:
    """The PyAV frame, with planar samples if it is YUV."""
    name = frame.format.name
    return frame.reformat(format=_REPACKED[name]) if name in _REPACKED else frame


def planes_of(frame: Any, display: Display, alpha_frame: Any = None) -> Planes:
    """The planes of a PyAV frame. WebM keeps its alpha as the luma of a second frame, `alpha_frame`."""
    frame = repacked(frame)
    samples = _samples_of(frame)
    if not display.as_stored and tone_mapping.needs_mapping(frame.color_trc, frame.color_primaries):
        planes = _tone_mapped(frame, samples)
    else:
        planes = _in_8_bits(frame, samples, display)
    if alpha_frame is not None:
        luma = _samples_of(alpha_frame)
        samples = samples._replace(alpha=luma.planes[0], bits=luma.bits)
    if samples.alpha is None or not display.applies_alpha:
        return planes
    return _flattened(planes, _bytes_of(samples.alpha, samples.bits, is_full_range=True), display)


def planes_of_rgba(pixels: np.ndarray, display: Display) -> Planes:
    """The planes of uint8 `[H, W, 4]`."""
    *channels, alpha = _split(pixels)
    planes = Planes.of_rgb(channels)
    return _flattened(planes, alpha, display) if display.applies_alpha else planes


def _samples_of(frame: Any) -> _Samples:
    name = frame.format.name
    if layout := _PLANAR.fullmatch(name):
        bits = int(layout["bits"] or 8)
        planes = [_rows_of(plane, "u1" if bits == 8 else "<u2", 1) for plane in frame.planes]
        alpha = planes.pop() if len(planes) == 4 else None
        if layout["kind"] == "yuv":
            return _Samples(planes, alpha, bits, True, _COVERED[layout["chroma"]])
        if layout["kind"] == "gbr":
            planes.insert(0, planes.pop())
        return _Samples(planes, alpha, bits)
    if name in _INTERLEAVED:
        dtype, channels = _INTERLEAVED[name]
        pixels = _rows_of(frame.planes[0], dtype, channels).reshape(frame.height, frame.width, channels)
    elif name in (*_PACKED_RGB, *_PACKED_RGBA):
        pixels = frame.to_ndarray(format="rgba" if name in _PACKED_RGBA else "rgb24")
    else:
        raise BadRecord(f"the video's pixel format, {name}, is not supported; encode it as yuv420p")
    planes = _split(pixels)
    alpha = planes.pop() if len(planes) in (2, 4) else None
    return _Samples(planes, alpha, 8 * pixels.itemsize)


def _rows_of(plane: Any, dtype: str, channels: int) -> np.ndarray:
    """A view of a PyAV plane, without the padding of its rows."""
    rows = np.frombuffer(plane, dtype).reshape(plane.height, -1)
    return rows[:: 1 if plane.line_size > 0 else -1, : plane.width * channels]


def _split(pixels: np.ndarray) -> list[np.ndarray]:
    return [pixels[:, :, channel].copy() for channel in range(pixels.shape[2])]


def _is_full_range(frame: Any, samples: _Samples) -> bool:
    """Untagged, YUV has the limited range, and grey and RGB have the full one."""
    if samples.is_yuv:
        return frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    return frame.color_range != _LIMITED_RANGE


def _matrix(frame: Any, as_stored: bool) -> int:
    """The stated colour matrix of a YUV frame, or else the one that players assume."""
    matrix = int(frame.colorspace)
    if matrix not in colour.UNTAGGED:
        return matrix
    if as_stored:
        return colour.BT601
    if frame.color_trc in tone_mapping.HDR_TRANSFERS or frame.color_primaries == colour.BT2020:
        return colour.BT2020
    return colour.BT709 if frame.width >= 1280 or frame.height > 576 else colour.BT601


def _in_8_bits(frame: Any, samples: _Samples, display: Display) -> Planes:
    """Views of the frame, if its samples have 8 bits."""
    is_full_range = _is_full_range(frame, samples)
    first, *others = (_bytes_of(plane, samples.bits, is_full_range) for plane in samples.planes)
    if not others:
        neutral = Plane(np.full_like(first, 128))
        return Planes((Plane(first), neutral, neutral), colour.yuv_weights(colour.BT709, is_full_range))
    if not samples.is_yuv:
        return Planes.of_rgb([first, *others])
    across, down = samples.covered
    chroma = [Plane(each, across, down) for each in others]
    if frame.interlaced_frame and down == 2:
        chroma = [Plane(each[_chroma_rows_of_fields(frame.height)], across) for each in others]
    weights = colour.yuv_weights(_matrix(frame, display.as_stored), is_full_range)
    return Planes((Plane(first), *chroma), weights)


def _chroma_rows_of_fields(height: int) -> np.ndarray:
    """For each row of pixels. Rows of chroma alternate between the two fields, as rows of luma do."""
    rows = np.arange(height)
    return np.minimum(rows // 4 * 2 + rows % 2, (height - 1) // 2)


def _bytes_of(samples: np.ndarray, bits: int, is_full_range: bool) -> np.ndarray:
    if bits == 8:
        return samples
    if is_full_range:
        samples = samples - (samples >> 8)  # White is all ones, at any depth.
    half = 1 << (bits - 9)
    return ((np.minimum(samples, 255 << (bits - 8)) + half) >> (bits - 8)).astype(np.uint8)


def _tone_mapped(frame: Any, samples: _Samples) -> Planes:
    matrix = _matrix(frame, as_stored=False) if samples.is_yuv else None
    to_rgb = colour.signal_weights(matrix, _is_full_range(frame, samples), samples.bits)
    planes = samples.planes * (3 // len(samples.planes))
    return Planes.of_rgb(
        tone_mapping.mapped(planes, samples.covered, to_rgb, frame.color_trc, frame.color_primaries)
    )


def _flattened(planes: Planes, alpha: np.ndarray, display: Display) -> Planes:
    if alpha.min() == 255:
        return planes
    whole = planes.whole
    if alpha.shape != (whole.height, whole.width):
        raise BadRecord("the video is damaged: its alpha has another size than its frames")
    rgb = np.empty((3, *alpha.shape), np.uint8)
    colour.convert([plane.expanded(whole) for plane in planes.planes], planes.weights, rgb)
    colour.lay_over(rgb, alpha, np.array(display.background, np.uint8))
    return Planes.of_rgb(rgb)
