"""Cells as one PNG file."""

import functools
import math
import os
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from batchserver.core.errors import ConfigError
from batchserver.status.sheets.cells import THUMBNAIL_SIDE, Cell

_PAPER, _CARD, _MAT = "#f1f2f5", "#ffffff", "#e4e6eb"
_INK, _FAINT_INK, _WARNING_INK = "#1a1d24", "#626a7a", "#b3261e"
_GAP, _PADDING, _LINE, _TITLE = 12, 8, 17, 48
_PICTURES_ACROSS = 8
_TEXT_ONLY_WIDTH = 360
_Line = tuple[str, str]


def write_sheet(cells: list[Cell], title: str, path: Path) -> None:
    """The words are also in the file's text entries, for scripts that no font here can draw."""
    words = PngImagePlugin.PngInfo()
    words.add_itxt("Title", title)
    rows = ([cell.name, cell.caption, *cell.warnings, *cell.details] for cell in cells)
    words.add_itxt("Description", "\n".join("\t".join(filter(None, row)) for row in rows), zip=True)
    sheet = _draw(cells, title)
    try:
        with open(path, "wb") as file:
            sheet.save(file, "PNG", pnginfo=words, compress_level=3)
    except OSError as error:
        raise ConfigError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def _draw(cells: list[Cell], title: str) -> Image.Image:
    panels = max((len(cell.pictures) for cell in cells), default=0)
    inner = panels * (THUMBNAIL_SIDE + _PADDING) - _PADDING if panels else _TEXT_ONLY_WIDTH
    tallest = max((picture.height for cell in cells for _, picture in cell.pictures), default=0)
    across = max(
        1, min(_PICTURES_ACROSS // (panels or 2), math.ceil(math.sqrt(len(cells) * 2 / (panels or 2))))
    )
    across = next((n for n in range(across, across // 2, -1) if not len(cells) % n), across)
    texts = [_lines(cell, inner, 4 if panels else 10) for cell in cells]
    text_top = _PADDING + (tallest + _PADDING if panels else 0)
    width, height = inner + 2 * _PADDING, text_top + _LINE * max(map(len, texts), default=0) + _PADDING
    labels = dict.fromkeys(label for cell in cells for label, _ in cell.pictures)
    heading = f"{title}. Shown: {' | '.join(labels)}" if labels else title
    sheet_width = max(_GAP + across * (width + _GAP), min(1600, int(_font(15).getlength(heading)) + 2 * _GAP))
    sheet = Image.new("RGB", (sheet_width, _TITLE + -(-len(cells) // across) * (height + _GAP)), _PAPER)
    pen = ImageDraw.Draw(sheet)
    pen.text((_GAP, 15), heading, _INK, _font(15))
    for i, (cell, lines) in enumerate(zip(cells, texts, strict=True)):
        x, y = _GAP + i % across * (width + _GAP), _TITLE + i // across * (height + _GAP)
        pen.rounded_rectangle(
            (x, y, x + width, y + height), 6, _CARD, _WARNING_INK if cell.warnings else _MAT
        )
        for place, (_, picture) in enumerate(cell.pictures):
            left, top = x + _PADDING + place * (THUMBNAIL_SIDE + _PADDING), y + _PADDING
            sheet.paste(_MAT, (left, top, left + THUMBNAIL_SIDE, top + tallest))
            corner = left + (THUMBNAIL_SIDE - picture.width) // 2, top + (tallest - picture.height) // 2
            sheet.paste(picture, corner)
        for number, (text, colour) in enumerate(lines):
            pen.text((x + _PADDING, y + text_top + number * _LINE), text, colour, _font(12))
    return sheet


def _lines(cell: Cell, width: int, caption_lines: int) -> list[_Line]:
    paragraphs = [(warning, _WARNING_INK, 3) for warning in cell.warnings]
    if cell.caption is not None:
        paragraphs.append((cell.caption, _INK, caption_lines) if cell.caption else ("(empty)", _FAINT_INK, 1))
    paragraphs.append((cell.name, _FAINT_INK if cell.caption else _INK, 2))
    paragraphs += [(detail, _FAINT_INK, 1) for detail in cell.details]
    return [(line, colour) for text, colour, most in paragraphs for line in _wrapped(text, width, most)]


def _wrapped(text: str, width: int, most: int) -> list[str]:
    lines: list[str] = []
    while text:
        is_last = len(lines) + 1 == most
        fits = _fitting(text, width)
        if fits < len(text) and is_last:
            return [*lines, f"{text[: _fitting(text, width - 12)]}…"]
        if fits < len(text):
            fits = max(text.rfind(" ", 0, fits + 1), text.rfind("/", 0, fits)) + 1 or fits
        lines.append(text[:fits])
        text = text[fits:]
    return lines


def _fitting(text: str, width: float) -> int:
    for count, character in enumerate(text):
        width -= _advance(character)
        if width < 0:
            return max(1, count)
    return len(text)


@functools.lru_cache(4096)
def _advance(character: str) -> float:
    return float(_font(12).getlength(character))


@functools.cache
def _font(size: int) -> Any:
    """Pillow's own font has little beyond ASCII."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
