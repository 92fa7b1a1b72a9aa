"""What is shown of each sample."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from batchproto.rpc import bytes_text
from batchserver.datasets.building import Built
from batchserver.pipelines.base import Pipeline
from batchserver.status.sheets.columns import Columns, columns_of
from batchserver.status.sheets.pictures import panels_of
from batchserver.status.sheets.pyramid import pyramid_panels

MAX_CELLS = 256
THUMBNAIL_SIDE = 224
_MAX_TEXT = 600
_MAX_DETAILS = 8
_LISTED_NUMBERS = 12
_CAPTION_KEY = re.compile(r"caption|text|txt|prompt", re.IGNORECASE)
_NAME_KEY = re.compile(r"(path|file|filename|key|url|\bid)s?_*$", re.IGNORECASE)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Cell:
    name: str
    pictures: list[tuple[str, Image.Image]]
    """Each with its label."""
    caption: str | None
    details: list[str]
    warnings: list[str]


def cells_of(built: Built, pipeline: Pipeline) -> list[Cell]:
    """The first `MAX_CELLS` samples, in the batch's order."""
    names = [bytes_text(name) for name in built.header.names]
    columns, size = columns_of(built.batch, len(names))
    if size != len(names):
        names = [f"row {i} of {size}, from {len(names)} records" for i in range(size)]
    shown = min(size, MAX_CELLS)
    panels = pyramid_panels(pipeline, built.batch, shown) or panels_of(columns, shown)
    caption_path = _caption_path(columns)
    elsewhere = {caption_path, *(panel.path for panel in panels)}
    cells = []
    for i, name in enumerate(names[:shown]):
        values = {path: column[i] for path, column in columns.items() if i in column}
        # The header names a substitute, not its place, and the same record may also be here in its own right.
        which = "" if (copies := names.count(name)) == 1 else f"one of its {copies} copies "
        warnings = [
            f"{which}replaces {bytes_text(bad.name)}: {bad.reason}"
            for bad in built.header.substitutions
            if bytes_text(bad.replacement) == name
        ]
        warnings += [f"{path} has NaN or infinity" for path, value in values.items() if not _is_finite(value)]
        details = [
            f"{path}: {_summary(value)}"
            for path, value in sorted(values.items(), key=lambda entry: np.size(entry[1]) > _LISTED_NUMBERS)
            if path not in elsewhere
            and not (isinstance(value, str) and value and value in name and _NAME_KEY.search(path))
        ]
        cells.append(
            Cell(
                _line(name),
                [(_line(p.label), _thumbnail(p.pictures[i])) for p in panels if i in p.pictures],
                _line(str(values[caption_path])) if caption_path in values else None,
                list(map(_line, details[:_MAX_DETAILS])),
                list(map(_line, warnings[:_MAX_DETAILS])),
            )
        )
    return cells


def _caption_path(columns: Columns) -> str | None:
    texts = [path for path, column in columns.items() if all(isinstance(v, str) for v in column.values())]
    named = [path for path in texts if _CAPTION_KEY.search(path)]
    # A class's "name" that is only its number says nothing by itself.
    others = [p for p in texts if not _NAME_KEY.search(p) and not all(map(str.isdigit, columns[p].values()))]
    return next(iter(named + others), None)


def _is_finite(value: Any) -> bool:
    is_float = isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    return not is_float or bool(np.isfinite(value).all())


def _summary(value: Any) -> str:
    if isinstance(value, np.ndarray):
        numbers = " ".join(map(_summary, value.flat[:_LISTED_NUMBERS].tolist()))
        is_whole = value.ndim == 1 and 0 < value.size <= _LISTED_NUMBERS
        return (
            numbers if is_whole else f"{list(value.shape)} {numbers}{' …' * (value.size > _LISTED_NUMBERS)}"
        )
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _line(text: str) -> str:
    text = " ".join(text[: 2 * _MAX_TEXT].split())
    text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    """A small picture keeps its square pixels, so that its size can be seen."""
    height, width, _ = pixels.shape
    scale = THUMBNAIL_SIDE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    return Image.fromarray(pixels).resize(size, resample)
