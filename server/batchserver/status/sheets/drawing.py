"""Draws a contact sheet's cells as one PNG file."""

import functools
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from batchserver.core.errors import ConfigError
from batchserver.status.sheets.cells import THUMBNAIL_SIDE, Cell

_PAGE_COLOUR = "#f1f2f5"
_CARD_COLOUR = "#ffffff"
_FRAME_COLOUR = "#e4e6eb"
_TEXT_COLOUR = "#1a1d24"
_FAINT_COLOUR = "#626a7a"
_WARNING_COLOUR = "#b3261e"

# In pixels.
_GAP = 12
_PADDING = 8
_LINE_HEIGHT = 17
_HEADING_HEIGHT = 48
_HEADING_FONT = 15
_TEXT_FONT = 12
_MAX_HEADING_WIDTH = 1600
_TEXT_ONLY_WIDTH = 360

_PICTURES_ACROSS = 8


class _Line(NamedTuple):
    text: str
    colour: str


class _CardSize(NamedTuple):
    """The dimensions that all cells of a sheet share, in pixels."""

    width: int
    height: int
    picture_height: int
    text_top: int


def write_sheet(cells: list[Cell], title: str, path: Path) -> None:
    """Write the sheet. Its text is also stored as PNG metadata, because the font may lack some characters."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("Title", title)
    rows = ([cell.name, cell.caption, *cell.warnings, *cell.details] for cell in cells)
    metadata.add_itxt("Description", "\n".join("\t".join(filter(None, row)) for row in rows), zip=True)
    sheet = _draw(cells, title)
    try:
        with open(path, "wb") as file:
            sheet.save(file, "PNG", pnginfo=metadata, compress_level=3)
    except OSError as error:
        raise ConfigError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def _draw(cells: list[Cell], title: str) -> Image.Image:
    panels = max((len(cell.pictures) for cell in cells), default=0)
    picture_height = max((picture.height for cell in cells for _, picture in cell.pictures), default=0)
    if panels:
        text_width = panels * (THUMBNAIL_SIDE + _PADDING) - _PADDING
        text_top = picture_height + 2 * _PADDING
        caption_lines = 4
    else:
        text_width = _TEXT_ONLY_WIDTH
        text_top = _PADDING
        caption_lines = 10
    texts = [_lines(cell, text_width, caption_lines) for cell in cells]
    text_height = _LINE_HEIGHT * max(map(len, texts), default=0)
    card = _CardSize(text_width + 2 * _PADDING, text_top + text_height + _PADDING, picture_height, text_top)

    labels = dict.fromkeys(label for cell in cells for label, _ in cell.pictures)
    heading = f"{title}. Shown: {' | '.join(labels)}" if labels else title
    heading_width = min(_MAX_HEADING_WIDTH, int(_font(_HEADING_FONT).getlength(heading)) + 2 * _GAP)

    across = _cards_across(len(cells), panels)
    width = max(_GAP + across * (card.width + _GAP), heading_width)
    height = _HEADING_HEIGHT + math.ceil(len(cells) / across) * (card.height + _GAP)
    sheet = Image.new("RGB", (width, height), _PAGE_COLOUR)
    ImageDraw.Draw(sheet).text((_GAP, 15), heading, _TEXT_COLOUR, _font(_HEADING_FONT))
    for number, (cell, lines) in enumerate(zip(cells, texts, strict=True)):
        row, column = divmod(number, across)
        x = _GAP + column * (card.width + _GAP)
        y = _HEADING_HEIGHT + row * (card.height + _GAP)
        _draw_card(sheet, x, y, card, cell, lines)
    return sheet


def _cards_across(cards: int, panels: int) -> int:
    """Choose the number of columns for a sheet about twice as wide as tall, preferring a full last row."""
    card_width = panels or 2  # in pictures
    most = min(_PICTURES_ACROSS // card_width, math.ceil(math.sqrt(cards * 2 / card_width)))
    most = max(1, most)
    return next((across for across in range(most, most // 2, -1) if cards % across == 0), most)


def _draw_card(sheet: Image.Image, x: int, y: int, card: _CardSize, cell: Cell, lines: list[_Line]) -> None:
    pen = ImageDraw.Draw(sheet)
    outline = _WARNING_COLOUR if cell.warnings else _FRAME_COLOUR
    pen.rounded_rectangle(
        (x, y, x + card.width, y + card.height), radius=6, fill=_CARD_COLOUR, outline=outline
    )
    top = y + _PADDING
    for column, (_, picture) in enumerate(cell.pictures):
        left = x + _PADDING + column * (THUMBNAIL_SIDE + _PADDING)
        sheet.paste(_FRAME_COLOUR, (left, top, left + THUMBNAIL_SIDE, top + card.picture_height))
        side_margin = (THUMBNAIL_SIDE - picture.width) // 2
        top_margin = (card.picture_height - picture.height) // 2
        sheet.paste(picture, (left + side_margin, top + top_margin))
    for number, line in enumerate(lines):
        corner = (x + _PADDING, y + card.text_top + number * _LINE_HEIGHT)
        pen.text(corner, line.text, line.colour, _font(_TEXT_FONT))


def _lines(cell: Cell, width: int, caption_lines: int) -> list[_Line]:
    lines: list[_Line] = []

    def add(text: str, colour: str, max_lines: int) -> None:
        lines.extend(_Line(piece, colour) for piece in _wrapped(text, width, max_lines))

    for warning in cell.warnings:
        add(warning, _WARNING_COLOUR, max_lines=3)
    if cell.caption:
        add(cell.caption, _TEXT_COLOUR, max_lines=caption_lines)
    elif cell.caption is not None:
        add("(empty)", _FAINT_COLOUR, max_lines=1)
    add(cell.name, _FAINT_COLOUR if cell.caption else _TEXT_COLOUR, max_lines=2)
    for detail in cell.details:
        add(detail, _FAINT_COLOUR, max_lines=1)
    return lines


def _wrapped(text: str, width: int, max_lines: int) -> list[str]:
    """Wrap text, after a space or a slash if possible. Text that does not fit ends in an ellipsis."""
    lines: list[str] = []
    while text:
        length = _characters_that_fit(text, width)
        if length < len(text):
            if len(lines) + 1 == max_lines:
                length = _characters_that_fit(text, width - _character_width("…"))
                return [*lines, f"{text[:length]}…"]
            last_break = max(text.rfind(" ", 0, length + 1), text.rfind("/", 0, length))
            if last_break >= 0:
                length = last_break + 1
        lines.append(text[:length])
        text = text[length:]
    return lines


def _characters_that_fit(text: str, width: float) -> int:
    """Return how many characters fit in `width`, but at least one, so that wrapping terminates."""
    for count, character in enumerate(text):
        width -= _character_width(character)
        if width < 0:
            return max(1, count)
    return len(text)


@functools.lru_cache(4096)
def _character_width(character: str) -> float:
    return float(_font(_TEXT_FONT).getlength(character))


@functools.cache
def _font(size: int) -> Any:
    """Prefer a system font, because Pillow's default font covers little more than ASCII."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
