"""A decoded frame as three planes of bytes, which are cropped, turned and resized before they become RGB.

A chroma sample lies in the middle of the pixels that it covers. Where an axis is not resized, those pixels
all take its value, as in FFmpeg's default conversion.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchserver.core.doubts import note_doubt
from batchserver.core.errors import BadRecord
from batchserver.imaging.filters import Filter, Taps, taps
from batchserver.imaging.picture import Box
from batchserver.imaging.resample import resample_plane_height, resample_plane_width, transpose_plane
from batchserver.video.colour import RGB, yuv_weights

_PLANAR = re.compile(r"(?P<kind>yuv|gbr|gray)[aj]?(?P<chroma>4\d\d)?p?(?:(?P<bits>9|1[0246])le)?")
# The pixels across and down that a chroma sample covers.
_COVERED = {"444": (1, 1), "422": (2, 1), "420": (2, 2), "440": (1, 2), "411": (4, 1), "410": (4, 4)}
# Formats whose bytes FFmpeg only has to move.
_REPACKED = {"nv12": "yuv420p", "nv21": "yuv420p", "yuyv422": "yuv422p", "uyvy422": "yuv422p"}
_PACKED_RGB = ("rgb24", "bgr24", "rgba", "bgra", "argb", "abgr", "rgb0", "bgr0", "0rgb", "0bgr", "pal8")
_LIMITED_RANGE = 1
_FULL_RANGE = 2
_HDR_CURVES = (16, 18)  # PQ and HLG
# For each EXIF orientation: whether rows become columns, and then whether rows and columns are reversed.
_TURNS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}

_Pass = tuple[Callable[[np.ndarray, Taps], np.ndarray], Taps]


class Plane(NamedTuple):
    samples: np.ndarray
    """uint8, with dense rows."""
    across: int = 1
    down: int = 1
    """The pixels that a sample covers."""

    def resized(
        self, source: Box, size: tuple[int, int], filter: Filter, box: Box, exact: bool
    ) -> np.ndarray:
        """`box` of the pixels in `source`, once those are resized to `size`."""
        if source.left % self.across or source.top % self.down:
            # The crop cuts through samples, so it needs one for each pixel.
            whole = Box(0, 0, source.left + source.width, source.top + source.height)
            pixels = self.resized(whole, (whole.width, whole.height), filter, source, exact)
            return Plane(pixels).resized(source._replace(left=0, top=0), size, filter, box, exact)

        needed, passes = _plan(self.across, self.down, source, size, filter, box, exact)
        samples = needed.cut(self.samples)
        for resample, weights in passes:
            samples = resample(samples, weights)
        return samples

    def turned(self, orientation: int, width: int, height: int) -> "Plane":
        if width % self.across or height % self.down:
            # A turn would carry the last sample, which covers fewer pixels, to the wrong edge.
            whole = Box(0, 0, width, height)
            pixels = self.resized(whole, (width, height), "box", whole, exact=False)
            return Plane(pixels).turned(orientation, width, height)
        transposes, reverses_rows, reverses_columns = _TURNS[orientation]
        plane = self
        if transposes:
            # Reversing rows is free, and they are about to be the columns.
            samples = self.samples[::-1] if reverses_columns else self.samples
            plane = Plane(transpose_plane(samples), self.down, self.across)
        elif reverses_columns:
            plane = plane._replace(samples=self.samples[:, ::-1].copy())
        if reverses_rows:
            plane = plane._replace(samples=plane.samples[::-1])
        return plane


@functools.lru_cache(maxsize=32)  # Every frame of a clip has the same.
def _plan(
    across: int, down: int, source: Box, size: tuple[int, int], filter: Filter, box: Box, exact: bool
) -> tuple[Box, list[_Pass]]:
    """The samples that `Plane.resized` needs, and what it does to them."""

    def axis(pixels: int, covered: int, wanted: int, start: int, count: int) -> Taps:
        kind = filter
        if pixels == wanted:
            kind = "box"
        elif covered > 1 and pixels <= wanted * covered and filter != "box" and not exact:
            kind = "bilinear"  # It is quicker, and chroma that is enlarged has no detail to keep.
        return taps(kind, pixels / covered, wanted, start, count, exact)

    width, height = size
    needed = box
    passes: list[_Pass] = []
    if source.width != width or across > 1:
        weights = axis(source.width, across, width, box.left, box.width)
        needed = needed._replace(left=weights.start, width=weights.length)
        passes.append((resample_plane_width, weights))
    if source.height != height or down > 1:
        weights = axis(source.height, down, height, box.top, box.height)
        needed = needed._replace(top=weights.start, height=weights.length)
        passes.append((resample_plane_height, weights))
    # The horizontal pass costs more, so it gets the fewer rows.
    if height * down < source.height:
        passes.reverse()
    left = source.left // across + needed.left
    top = source.top // down + needed.top
    return needed._replace(left=left, top=top), passes


class Planes(NamedTuple):
    planes: tuple[Plane, ...]
    weights: np.ndarray
    """What turns them into RGB."""

    @property
    def whole(self) -> Box:
        height, width = self.planes[0].samples.shape
        return Box(0, 0, width, height)

    def turned(self, orientation: int) -> "Planes":
        if orientation not in _TURNS:
            return self
        _, _, width, height = self.whole
        return self._replace(planes=tuple(plane.turned(orientation, width, height) for plane in self.planes))


def planes_of(frame: Any) -> Planes:
    """Those of a PyAV frame: views of it, if it has planes of 8 bits."""
    name = frame.format.name
    if name in _PACKED_RGB:
        pixels = frame.to_ndarray(format="rgb24")
        return Planes(tuple(Plane(pixels[:, :, channel].copy()) for channel in range(3)), RGB)
    if name in _REPACKED:
        return planes_of(frame.reformat(format=_REPACKED[name]))
    layout = _PLANAR.fullmatch(name)
    if not layout:
        raise BadRecord(f"the video's pixel format, {name}, is not supported; encode it as yuv420p")

    # Untagged, YUV has the limited range, and grey and RGB the full one.
    is_full_range = frame.color_range != _LIMITED_RANGE
    if layout["kind"] == "yuv":
        is_full_range = frame.color_range == _FULL_RANGE or name.startswith("yuvj")
    samples = [_bytes_of(plane, int(layout["bits"] or 8), is_full_range) for plane in frame.planes[:3]]
    if layout["kind"] == "gbr":
        green, blue, red = map(Plane, samples)
        return Planes((red, green, blue), RGB)
    if layout["kind"] == "gray":
        neutral = Plane(np.full_like(samples[0], 128))
        return Planes((Plane(samples[0]), neutral, neutral), yuv_weights(1, is_full_range))
    across, down = _COVERED[layout["chroma"]]
    chroma = [Plane(each, across, down) for each in samples[1:]]
    if frame.interlaced_frame and down == 2:
        chroma = [Plane(each[_chroma_rows_of_fields(frame.height)], across) for each in samples[1:]]
    return Planes((Plane(samples[0]), *chroma), yuv_weights(int(frame.colorspace), is_full_range))


def _chroma_rows_of_fields(height: int) -> np.ndarray:
    """For each row of pixels. Rows of chroma alternate between the two fields, as rows of luma do."""
    rows = np.arange(height)
    return np.minimum(rows // 4 * 2 + rows % 2, (height - 1) // 2)


def note_doubts(frame: Any) -> None:
    """Note what a viewer would show of this frame, and its planes lack."""
    if frame.color_trc in _HDR_CURVES:
        note_doubt(
            "HDR videos, which are served without tone mapping and look pale",
            "convert them to SDR, or list them in source.exclude",
        )
    if frame.interlaced_frame:
        note_doubt(
            "interlaced videos, whose two fields are served woven together",
            "deinterlace them, or list them in source.exclude",
        )
    has_alpha = any(component.is_alpha for component in frame.format.components)
    if has_alpha and frame.to_ndarray(format="rgba")[:, :, 3].min() < 255:
        note_doubt(
            "videos whose transparency is dropped, which shows whatever colour lies under it",
            "lay them over a background, or list them in source.exclude",
        )


def _bytes_of(plane: Any, bits: int, is_full_range: bool) -> np.ndarray:
    rows = np.frombuffer(plane, np.uint8 if bits == 8 else "<u2").reshape(plane.height, -1)
    samples = rows[:: 1 if plane.line_size > 0 else -1, : plane.width]
    if bits == 8:
        return samples
    if is_full_range:
        samples = samples - (samples >> 8)  # White is all ones, at any depth.
    half = 1 << (bits - 9)
    return ((np.minimum(samples, 255 << (bits - 8)) + half) >> (bits - 8)).astype(np.uint8)
