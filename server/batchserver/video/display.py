"""Turns a decoded frame into the planes that a player would show.

An opaque SDR frame keeps the decoder's YUV planes, which become RGB only after they are resized. A frame that
needs tone mapping or blending with a background is converted to RGB here, at its full size.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.imaging.decode import Decoding, EncodedImage
from batchserver.imaging.picture import Colour
from batchserver.video import colour, tone_mapping
from batchserver.video.planes import Plane, Planes

WHITE = (255, 255, 255)

_PLANAR = re.compile(r"(?P<kind>yuv|gbr|gray)[aj]?(?P<chroma>4\d\d)?p?(?:(?P<bits>9|1[0246])le)?")
# How many pixels one chroma sample covers, horizontally and vertically.
_SUBSAMPLING = {"444": (1, 1), "422": (2, 1), "420": (2, 2), "440": (1, 2), "411": (4, 1), "410": (4, 4)}
# FFmpeg converts these formats to planar ones just by moving bytes, so the result is exact.
_REPACKED = {"nv12": "yuv420p", "nv21": "yuv420p", "yuyv422": "yuv422p", "uyvy422": "yuv422p"}
_PACKED_RGB = ("rgb24", "bgr24", "rgb0", "bgr0", "0rgb", "0bgr")
_PACKED_RGBA = ("rgba", "bgra", "argb", "abgr", "pal8")
# The other formats of APNG, with their sample type and number of channels.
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
    """The settings that determine how frames look."""

    background: Colour | None = WHITE
    """The colour that transparent pixels are blended over. With None, alpha is ignored."""
    as_stored: bool = False
    """Whether to skip tone mapping, deinterlacing and blending, and treat all untagged frames as BT.601."""

    @property
    def applies_alpha(self) -> bool:
        return self.background is not None and not self.as_stored


class _Samples(NamedTuple):
    planes: list[np.ndarray]
    """The planes Y, U and V, or R, G and B, or a single grey plane."""
    alpha: np.ndarray | None
    bits: int = 8
    is_yuv: bool = False
    subsampling: tuple[int, int] = (1, 1)


def repacked(frame: Any) -> Any:
    """Convert a PyAV frame from packed or semi-planar YUV to planar YUV. Other frames are unchanged."""
    name = frame.format.name
    return frame.reformat(format=_REPACKED[name]) if name in _REPACKED else frame


def planes_of(frame: Any, display: Display, alpha_frame: Any = None) -> Planes:
    """Return the planes of a PyAV frame. WebM stores alpha as the luma of a second frame, `alpha_frame`."""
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
    return _flattened(planes, _to_uint8(samples.alpha, samples.bits, is_full_range=True), display)


def planes_of_rgba(pixels: np.ndarray, display: Display) -> Planes:
    """Return the planes of uint8 `[H, W, 4]` pixels."""
    *channels, alpha = _split_channels(pixels)
    planes = Planes.of_rgb(channels)
    return _flattened(planes, alpha, display) if display.applies_alpha else planes


def planes_of_image(data: bytes, display: Display, max_pixels: int) -> Planes:
    """Return the upright planes of an image file. The stored samples of a palette image are its indices."""
    background = display.background if display.applies_alpha else None
    decoding = Decoding(True, max_pixels, background, to_srgb=not display.as_stored)
    image = EncodedImage(data, decoding)
    if display.as_stored and image.has_palette:
        image = image.with_decoding(decoding._replace(content="indices"))
    return Planes.of_rgb(_split_channels(image.decode()[0]))


def _samples_of(frame: Any) -> _Samples:
    name = frame.format.name
    if layout := _PLANAR.fullmatch(name):
        bits = int(layout["bits"] or 8)
        planes = [_rows_of(plane, "u1" if bits == 8 else "<u2", 1) for plane in frame.planes]
        alpha = planes.pop() if len(planes) == 4 else None
        if layout["kind"] == "yuv":
            return _Samples(planes, alpha, bits, True, _SUBSAMPLING[layout["chroma"]])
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
    planes = _split_channels(pixels)
    alpha = planes.pop() if len(planes) in (2, 4) else None
    return _Samples(planes, alpha, 8 * pixels.itemsize)


def _rows_of(plane: Any, dtype: str, channels: int) -> np.ndarray:
    """Return a view of a PyAV plane, without the padding at the end of each row."""
    rows = np.frombuffer(plane, dtype).reshape(plane.height, -1)
    return rows[:: 1 if plane.line_size > 0 else -1, : plane.width * channels]


def _split_channels(pixels: np.ndarray) -> list[np.ndarray]:
    return [pixels[:, :, channel].copy() for channel in range(pixels.shape[2])]


def _is_full_range(frame: Any, samples: _Samples) -> bool:
    """Without a tag, YUV has limited range, and grey and RGB have full range."""
    if samples.is_yuv:
        return frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    return frame.color_range != _LIMITED_RANGE


def _matrix(frame: Any, as_stored: bool) -> int:
    """Return the tagged colour matrix of a YUV frame, or else the one that players assume."""
    matrix = int(frame.colorspace)
    if matrix not in colour.UNTAGGED:
        return matrix
    if as_stored:
        return colour.BT601
    if frame.color_trc in tone_mapping.HDR_TRANSFERS or frame.color_primaries == colour.BT2020:
        return colour.BT2020
    return colour.BT709 if frame.width >= 1280 or frame.height > 576 else colour.BT601


def _in_8_bits(frame: Any, samples: _Samples, display: Display) -> Planes:
    """Return an SDR frame's 8-bit planes. They are views of the frame if it already has 8 bits."""
    is_full_range = _is_full_range(frame, samples)
    first, *others = (_to_uint8(plane, samples.bits, is_full_range) for plane in samples.planes)
    if not others:
        neutral = Plane(np.full_like(first, 128))
        return Planes((Plane(first), neutral, neutral), colour.yuv_weights(colour.BT709, is_full_range))
    if not samples.is_yuv:
        return Planes.of_rgb([first, *others])
    across, down = samples.subsampling
    chroma = [Plane(each, across, down) for each in others]
    if frame.interlaced_frame and down == 2:
        chroma = [Plane(each[_chroma_rows_of_fields(frame.height)], across) for each in others]
    weights = colour.yuv_weights(_matrix(frame, display.as_stored), is_full_range)
    return Planes((Plane(first), *chroma), weights)


def _chroma_rows_of_fields(height: int) -> np.ndarray:
    """Return the chroma row for each pixel row of an interlaced frame, in which the two fields alternate."""
    rows = np.arange(height)
    return np.minimum(rows // 4 * 2 + rows % 2, (height - 1) // 2)


def _to_uint8(samples: np.ndarray, bits: int, is_full_range: bool) -> np.ndarray:
    if bits == 8:
        return samples
    if is_full_range:
        samples = samples - (samples >> 8)  # Rescale, because full-range white is all ones at every depth.
    half = 1 << (bits - 9)
    return ((np.minimum(samples, 255 << (bits - 8)) + half) >> (bits - 8)).astype(np.uint8)


def _tone_mapped(frame: Any, samples: _Samples) -> Planes:
    matrix = _matrix(frame, as_stored=False) if samples.is_yuv else None
    to_rgb = colour.signal_weights(matrix, _is_full_range(frame, samples), samples.bits)
    planes = samples.planes * (3 // len(samples.planes))
    rgb = tone_mapping.mapped(planes, samples.subsampling, to_rgb, frame.color_trc, frame.color_primaries)
    return Planes.of_rgb(rgb)


def _flattened(planes: Planes, alpha: np.ndarray, display: Display) -> Planes:
    """Blend the planes over the background colour, unless every pixel is opaque."""
    if alpha.min() == 255:
        return planes
    whole = planes.whole
    if alpha.shape != (whole.height, whole.width):
        raise BadRecord("the video is damaged: its alpha and its frames differ in size")
    rgb = np.empty((3, *alpha.shape), np.uint8)
    colour.convert([plane.expanded(whole) for plane in planes.planes], planes.weights, rgb)
    colour.lay_over(rgb, alpha, np.array(display.background, np.uint8))
    return Planes.of_rgb(rgb)
