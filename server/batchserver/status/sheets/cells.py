"""Chooses what a contact sheet shows of each sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from batchproto import batch_pb2 as pb
from batchproto.decoding import decode, elements, pixels_of
from batchproto.rpc import bytes_text
from batchproto.values import Constant
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.hooks import hooks_of
from batchserver.status.sheets.columns import Columns, columns_of
from batchserver.status.sheets.pictures import Panel, guess_panels

SHEET_ENCODINGS = (pb.ENCODING_PIXELS,)
"""The encodings to request for a sheet. With them images stay 8-bit, so their scale need not be guessed."""
MAX_CELLS = 256
THUMBNAIL_SIDE = 224
_MAX_TEXT = 600
_MAX_DETAILS = 8
_LISTED_NUMBERS = 12
_CAPTION_KEY = re.compile(r"caption|text|txt|prompt", re.IGNORECASE)
_NAME_KEY = re.compile(r"(path|file|filename|key|url|\bid)s?_*$", re.IGNORECASE)
_LAST_INDEX = re.compile(r"\[\d+\]$")
# Control characters, those that reverse the direction of text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Cell:
    name: str
    pictures: list[tuple[str, Image.Image]]
    """Pairs of a label and a thumbnail."""
    caption: str | None
    details: list[str]
    warnings: list[str]


def cells_of(header: pb.Header, buffers: Sequence[np.ndarray], pipeline: Pipeline) -> list[Cell]:
    """Return the cells of an encoded batch's first `MAX_CELLS` samples. `pipeline` need not be open."""
    batch = decode(header.batch, buffers, _without_torch)
    names = [bytes_text(name) for name in header.names]
    columns, size = columns_of(hooks_of(pipeline).with_names(batch), len(names))
    if size != len(names):
        names = [f"row {row} of {size}, from {len(names)} records" for row in range(size)]
    count = min(size, MAX_CELLS)
    panels = _own_panels(pipeline, batch, count) or guess_panels(columns, count)
    caption_path = _caption_path(columns)
    shown_elsewhere = {path for path in columns if path == caption_path or _is_drawn(path, panels)}

    cells = []
    for sample, name in enumerate(names[:count]):
        values = {path: column[sample] for path, column in columns.items() if sample in column}
        pictures = [
            (_line(panel.label), _thumbnail(panel.pictures[sample]))
            for panel in panels
            if sample in panel.pictures
        ]
        caption = _line(str(values[caption_path])) if caption_path in values else None
        details = _details({path: values[path] for path in values if path not in shown_elsewhere}, name)
        warnings = _substitutions(header, name, copies=names.count(name))
        warnings += [f"{path} has NaN or infinity" for path, value in values.items() if not _is_finite(value)]
        cells.append(Cell(_line(name), pictures, caption, _first_lines(details), _first_lines(warnings)))
    return cells


def _without_torch(spec: pb.Array, buffer: np.ndarray | None) -> Any:
    """Decode a tensor as a NumPy array, so that showing a batch does not import torch."""
    if spec.HasField("pixels"):
        return pixels_of(spec, buffer)
    array = elements(spec, buffer)
    if spec.dtype == "bfloat16":
        array = np.asarray(array.astype(np.uint32) << 16, np.uint32).view(np.float32)
    return Constant(array) if spec.constant else array


def _own_panels(pipeline: Pipeline, batch: Any, count: int) -> list[Panel]:
    panels = []
    for label, pictures in (pipeline.sheet_pictures(batch, count) or {}).items():
        by_sample = {sample: each for sample, each in enumerate(pictures) if each is not None}
        panels.append(Panel(label, label, by_sample))
    return panels


def _is_drawn(path: str, panels: Sequence[Panel]) -> bool:
    """Return whether a panel shows this column or a part of it, such as `clips first` or `crops[0]`."""
    # A list of three clips, each of three channels, looks like three columns.
    whole = _LAST_INDEX.sub("", path)
    starts = (f"{path} ", f"{path}[", f"{whole} ")
    return any(f"{panel.path} ".startswith(starts) for panel in panels)


def _caption_path(columns: Columns) -> str | None:
    """Return the text column that is named like a caption, or else the first without names or numbers."""
    texts = [path for path, column in columns.items() if all(isinstance(v, str) for v in column.values())]
    for path in texts:
        if _CAPTION_KEY.search(path):
            return path
    for path in texts:
        if not _NAME_KEY.search(path) and not all(text.isdigit() for text in columns[path].values()):
            return path
    return None


def _details(values: dict[str, Any], name: str) -> list[str]:
    """Return a line for each value, small values first. Values that repeat the record's name are skipped."""
    details = []
    for path in sorted(values, key=lambda path: np.size(values[path]) > _LISTED_NUMBERS):
        value = values[path]
        repeats_name = isinstance(value, str) and value and value in name and _NAME_KEY.search(path)
        if not repeats_name:
            details.append(f"{path}: {_summary(value)}")
    return details


def _substitutions(header: pb.Header, name: str, copies: int) -> list[str]:
    # The header gives a substitute's name but not its position, and the record may be in the batch twice.
    which = "" if copies == 1 else f"one of its {copies} copies "
    return [
        f"{which}replaces {bytes_text(bad.name)}: {bad.reason}"
        for bad in header.substitutions
        if bytes_text(bad.replacement) == name
    ]


def _is_finite(value: Any) -> bool:
    is_float = isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    return not is_float or bool(np.isfinite(value).all())


def _summary(value: Any) -> str:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, float):
        return f"{value:.4g}"
    if not isinstance(value, np.ndarray):
        return str(value)
    numbers = " ".join(map(_summary, value.flat[:_LISTED_NUMBERS].tolist()))
    if value.size > _LISTED_NUMBERS:
        return f"{list(value.shape)} {numbers} …"
    if value.ndim == 1 and value.size:
        return numbers
    return f"{list(value.shape)} {numbers}"


def _first_lines(texts: list[str]) -> list[str]:
    return [_line(text) for text in texts[:_MAX_DETAILS]]


def _line(text: str) -> str:
    """Shorten users' text to one line, and escape unprintable characters."""
    text = " ".join(text[: 2 * _MAX_TEXT].split())
    text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    """Resize a picture for a cell. A small one is enlarged without smoothing, so its low resolution shows."""
    height, width, _ = pixels.shape
    scale = THUMBNAIL_SIDE / max(height, width)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    return Image.fromarray(pixels).resize(size, resample)
