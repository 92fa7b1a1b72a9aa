"""Infers what a table's columns are: which name files, which hold numbers, and which fields they give.

A column's name decides where it can. Otherwise the first rows decide, so that a long table is read only once.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.formats.tables.rows import DELIMITED_SUFFIXES, Row
from batchserver.sources.columns import Kind, column_fields, listed_columns
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    ARRAY_EXTENSIONS,
    VIDEO_EXTENSIONS,
    holds_a_sample,
)

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_BOOLEANS = {"true": True, "false": False}
BY_EXTENSION = ""
"""Replaces the column in `TableLayout.fields` for `image` and `video`, if both come from `main_column`."""

# The usual names of the column that has a row's own image or video.
_MAIN_COLUMNS = ("file_name", "file_names", "filepath", "file_path", "path", "filename")
# If a table has several of these columns, the first one names the record.
_NAMING_ORDER = ("file_name", "video_path", "image_path", "video", "image", *_MAIN_COLUMNS)
_NAMED_COLUMN = re.compile(r"(?P<field>.+?)_(file_name|path)s?", re.IGNORECASE)
CAPTION_COLUMNS = ("txt", "text", "caption", "title", "prompt")
_USUAL_COLUMNS = (*_NAMING_ORDER, *CAPTION_COLUMNS, "control_path", "label", "cls", "width", "height")
# A number as a spreadsheet formats it, by its decimal mark. The other mark, or a space, separates thousands.
_FORMATTED = {
    mark: re.compile(
        rf"-?(0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([{other} \xa0\u202f][0-9]{{3}})+)"
        rf"([{mark}][0-9]+)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in ((",", "."), (".", ","))
}
_TO_PLAIN = {",": str.maketrans(",", ".", ". \xa0\u202f"), ".": str.maketrans("", "", ", \xa0\u202f")}
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LONGEST_SMALL_LIST = 64


def folded(name: str) -> str:
    """Normalise a column's name for comparison, so that `File Name` becomes `file_name`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_usual_path_column(name: str) -> bool:
    return folded(name) in _NAMING_ORDER or _NAMED_COLUMN.fullmatch(folded(name)) is not None


def spellings(columns: Sequence[str], configured: Iterable[str]) -> dict[str, str]:
    """Return the new name of each column that the config, or common usage, spells differently."""
    configured = dict.fromkeys(configured)
    taken = set(columns)
    known = {folded(name): name for name in (*_USUAL_COLUMNS, *configured)}
    respelled: dict[str, str] = {}
    for column in columns:
        spelling = known.get(folded(column), folded(column) if is_usual_path_column(column) else column)
        if column not in configured and spelling not in taken:
            respelled[column] = spelling
            taken.add(spelling)
    return respelled


class NoPathColumn(ConfigError):
    """None of the columns is known to name files, as far as the given rows show."""


class CellTypes:
    """Which columns of a CSV or TSV file hold numbers, inferred from `rows`, a sample from its start.

    The columns in `texts` hold captions, even if these look like paths or numbers.
    """

    def __init__(self, columns: list[str], rows: list[Row], url: str, texts: Iterable[str]) -> None:
        self.columns = list(columns)
        self._url = url
        self._is_delimited = is_delimited = url.lower().endswith(DELIMITED_SUFFIXES)
        self._values: dict[str, list[Any]] = {name: [] for name in columns}
        for row in rows:
            for name, cell in row.items():
                if name in self._values:
                    self._values[name].append(cell)
        self._captions = {*CAPTION_COLUMNS, *texts}
        self.formatted = {
            name: mark for name in columns if is_delimited and (mark := self._decimal_mark(name))
        }
        """The decimal mark of each column whose numbers have a decimal comma or thousands separators."""
        self.typed = sorted(name for name in columns if is_delimited and self._is_typed(name))
        """The columns that are numbers or booleans in the `json` field."""

    def _texts(self, column: str) -> list[Any]:
        """Return a column's values, with lists flattened. Blank text in JSON or Parquet is skipped."""
        items = (
            item for value in self._values[column] for item in (value if isinstance(value, list) else [value])
        )
        return [item for item in items if self._is_delimited or not isinstance(item, str) or item.strip()]

    def _mostly(self, column: str, test: Callable[[str], object]) -> bool:
        values = self._texts(column)
        return 2 * sum(isinstance(value, str) and bool(test(value.strip())) for value in values) > len(values)

    def _decimal_mark(self, column: str) -> str | None:
        """Return the decimal mark of numbers such as 1,5 or 1,234.5. A value such as 1,234 does not tell."""
        # Cells such as #DIV/0! may stand among the numbers, but other uses of commas or points may not.
        punctuated = [text.strip() for text in self._values[column] if "," in text or "." in text]
        if column in self._captions or all(map(NUMBER.fullmatch, punctuated)):
            return None
        for mark, number in _FORMATTED.items():
            is_clear = any(mark in text and not _THOUSANDS.fullmatch(text) for text in punctuated)
            if is_clear and all(map(number.fullmatch, punctuated)) and self._mostly(column, number.fullmatch):
                return mark
        return None

    def refuse_thousands(self, columns: Iterable[str]) -> None:
        """Refuse a column of a file with semicolons in which 1.200 is as likely to mean 1200 as 1.2."""
        for column in (name for name in columns if name in self.typed and name not in self.formatted):
            values = [text.strip() for text in self._values[column]]
            pointed = [text for text in values if "." in text]
            may_be_thousands = "," in self.formatted.values() or any(map(str.isdecimal, values))
            if pointed and may_be_thousands and all(map(_THOUSANDS.fullmatch, pointed)):
                raise ConfigError(
                    f"files: in {self._url}, the point in {pointed[0]} of the column {column!r:.60} may "
                    "separate thousands; save the table without such separators, or with commas between cells"
                )

    def _is_typed(self, column: str) -> bool:
        if column in self._captions:
            return False
        if column in self.formatted:
            return True
        # If one value has a leading zero, such as 007, the column holds codes, so 120 is text too.
        if any(re.fullmatch("0[0-9]+", text) for text in self._values[column]):
            return False
        is_unseen = not self._values[column]
        return is_unseen or self._mostly(
            column, lambda text: NUMBER.fullmatch(text) or text.lower() in _BOOLEANS
        )

    def tidy(self, row: Row) -> None:
        """Write decimals with a point, and without thousands separators."""
        for column, mark in self.formatted.items():
            if _FORMATTED[mark].fullmatch(text := row.get(column, "").strip()):
                row[column] = text.translate(_TO_PLAIN[mark])


class TableLayout(CellTypes):
    """The roles of a table's columns. The config's `path_columns` replaces the inference of those columns.

    The cells of `texts`, which the pipeline reads as text, keep their commas.
    """

    def __init__(
        self,
        columns: list[str],
        rows: list[Row],
        url: str,
        path_columns: Sequence[str],
        txt: str | None,
        texts: Sequence[str] = (),
    ) -> None:
        super().__init__(columns, rows, url, [txt] if txt else [])
        self.path_columns = self._checked(path_columns) or self._found_path_columns()
        """The columns that name files. The one that names the record comes first."""
        path_names = set(self.path_columns)
        others = [name for name in columns if name not in path_names]
        self.arrays = {name for name in others if any(map(is_long_list, self._values[name]))}
        """The columns of long lists, such as embeddings."""
        for name in (*path_names, *texts):
            self.formatted.pop(name, None)
        self.typed = [name for name in self.typed if name not in path_names]
        self.kinds = {name: Kind.ARRAY if name in self.arrays else Kind.SMALL for name in others}
        self.file_fields: dict[str, tuple[str, int | None]] = {}
        """Maps each field that is a file to its column, and to its position if the cells are lists."""
        self.main_column = next((name for name in self.path_columns if name in _MAIN_COLUMNS), None)
        """The column whose file is a row's `image` or its `video`, depending on the extension."""
        for column in self.path_columns:
            self._add_file_fields(column)

    def _checked(self, path_columns: Sequence[str]) -> list[str]:
        for name in path_columns:
            if name not in self._values:
                raise NoPathColumn(
                    f"{self._url} has no column {name!r:.60}; correct `path_columns`. "
                    f"The columns are {listed_columns(self.columns)}"
                )
        return list(path_columns)

    def _found_path_columns(self) -> list[str]:
        found = sorted(name for name in self.columns if self._holds_paths(name))
        if found:
            order = {name: position for position, name in reversed(list(enumerate(_NAMING_ORDER)))}
            return sorted(found, key=lambda name: order.get(name, len(order)))
        for name in self.columns:
            if self._mostly(name, lambda text: text.startswith(("http://", "https://"))):
                raise ConfigError(f"{self._url}: {urls_refused(name)}")
        raise NoPathColumn(
            f"{self._url}: no column is known to name files; name one in `path_columns`, or give the table a "
            f"header such as `file_name,text`. The columns are {listed_columns(self.columns)}"
        )

    def _holds_paths(self, column: str) -> bool:
        if column in self._captions or self._mostly(
            column, lambda text: text.startswith(("http:", "https:"))
        ):
            return False
        if holds_a_sample(column):  # The table has no header, and this is its first row.
            return False
        if column in _MAIN_COLUMNS or _NAMED_COLUMN.fullmatch(column):
            return True
        return self._mostly(column, holds_a_sample)

    def tidy(self, row: Row) -> None:
        """Drop paths that are blank, and write decimals with a point."""
        for column in self.path_columns:
            if isinstance(row.get(column), str) and not row[column].strip():
                del row[column]
        if self.formatted:
            super().tidy(row)

    def _kind(self, column: str) -> Kind:
        if self._mostly(column, lambda text: text.lower().endswith(VIDEO_EXTENSIONS)):
            return Kind.VIDEO
        if self._mostly(column, lambda text: text.lower().endswith((*ARRAY_EXTENSIONS, ".txt", ".json"))):
            return Kind.BYTES
        is_image = self._mostly(column, lambda text: text.lower().endswith(ANY_IMAGE_EXTENSIONS))
        return Kind.IMAGE if is_image or column == self.path_columns[0] else Kind.BYTES

    def _add_file_fields(self, column: str) -> None:
        """Offer a column's files as fields.

        `mask_path` is also offered as `mask`, and a column of lists gives `name.0`, `name.1` and so on.
        """
        kind = self._kind(column)
        short_name = match["field"] if (match := _NAMED_COLUMN.fullmatch(column)) else None
        if column == "file_names":
            short_name = "videos" if kind is Kind.VIDEO else "images"
        elif column in _MAIN_COLUMNS:
            short_name = None
        lengths = [len(value) for value in self._values[column] if value and isinstance(value, list)]
        for position in range(max(lengths)) if lengths else [None]:
            ending = "" if position is None else f".{position}"
            self.kinds[column + ending] = kind
            self.file_fields[column + ending] = (column, position)
            if short_name and short_name not in self._values:
                # The alias counts as bytes, so that the column does not look like two candidate images.
                self.kinds.setdefault(short_name + ending, Kind.BYTES)
                self.file_fields.setdefault(short_name + ending, (column, position))
        if lengths and column == self.main_column:
            self.main_column = None

    def fields(self, needs: Needs, renamed: Mapping[str, str] | None = None) -> dict[str, str]:
        """Map each field to its key in `kinds`. A needed field must exist and must be unambiguous."""
        kinds = dict(self.kinds)
        by_extension = []
        if self.main_column and kinds[self.main_column] is not Kind.BYTES:
            by_extension = [field for field in ("image", "video") if field not in self.file_fields]
            kinds |= dict.fromkeys(by_extension, Kind.BYTES)
        if "title" in kinds and kinds.keys().isdisjoint(("txt", "text", "caption")):
            kinds["txt"] = Kind.SMALL
        fields = column_fields(kinds, needs, self._url, renamed=renamed)
        if "txt" in kinds and "txt" not in self.kinds:
            fields["txt"] = "title"
        return fields | dict.fromkeys(by_extension, BY_EXTENSION)


def urls_refused(column: str) -> str:
    """Return the text of an error, which indexes also store as the reason for leaving out a row."""
    return (
        f"the column {column!r:.60} holds URLs, which are not fetched; "
        "download the files first, as img2dataset does, and list their paths"
    )


def is_long_list(value: Any) -> bool:
    if not isinstance(value, list) or not value or isinstance(value[0], str | dict):
        return False
    return len(value) > _LONGEST_SMALL_LIST or is_long_list(value[0])


def typed_value(text: str) -> Any:
    """Convert a cell of a column in `TableLayout.typed` to a number or a boolean, if it is one."""
    text = text.strip()
    if number := NUMBER.fullmatch(text):
        return float(text) if number[2] or number[3] else int(text)
    return _BOOLEANS.get(text.lower(), text)
