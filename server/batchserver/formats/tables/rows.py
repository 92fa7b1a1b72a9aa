"""Reads the rows of a table: CSV or TSV as spreadsheets export it, JSON, JSON lines, or Parquet.

Libraries do the parsing. This module detects the encoding, the separator, the header and the shape of a JSON
document, and gives every row the same form: a dict from column names to cells.

CSV and TSV have no types, so their cells remain strings. Null cells, which include the empty cells of those
two formats, are omitted from a row. A row that could be misread is reported and skipped. If the whole file
could be misread, `ConfigError` is raised.

- The separator may be a comma, semicolon, tab or bar. Up to ten lines may precede the header, and empty rows
  are skipped. If a TSV file's quotes do not follow a spreadsheet's rules, they are ordinary text.
- A `.json` file is a list of rows, an object with one such list, or an object from paths to captions, labels
  or rows. Every `orient` of pandas' `to_json` is read, and the columns of `values` are named `0`, `1` and so
  on. In COCO's files, a row is an annotation with its image's `file_name`.
- A pandas index that has no name and holds paths becomes the column `file_name`.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any, BinaryIO

import numpy as np
from pydantic_core import from_json

from batchserver.core.errors import ConfigError, raise_if_out_of_memory
from batchserver.core.records import ScanReporter
from batchserver.core.text import SNIFFED_BYTES, file_encoding
from batchserver.formats.parquet.thrift import ParquetDamage
from batchserver.formats.tables.lists import NAMES_A_FILE

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
TEXT_TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, ".parquet")
# Reasons for leaving out a row or a file. Indexes store these texts, so they must not change.
ABOVE_THE_HEADER = "it stands above the table's header"
TOO_MANY_CELLS = "it has more cells than the header, as from a separator in a caption without quotes"
NO_DATA = "the file is empty or is a web page"
CUT_SHORT = "the file ends in the middle of a line"
UNREADABLE_FILE_REASONS = frozenset({NO_DATA, CUT_SHORT})
"""The reasons that indicate an interrupted or failed download of a text file."""
MAX_LINES_ABOVE_HEADER = 10
MAX_LINE_CHARS = 64 << 20
MAX_DOCUMENT_BYTES = 1 << 30
"""The size limit for a `.json` file, which is parsed whole in memory."""

_WORKBOOKS = ("xlsx", "xlsm", "xls", "ods", "numbers")
_SEPARATORS = ",\t;| "
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|error>)", re.IGNORECASE)
_ROW_NUMBER = re.compile("0|[1-9][0-9]*")
_INDEX = "file_name"
_LONGEST_SMALL_LIST = 64
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 8 << 20

Row = dict[str, Any]


def holds_no_data(head: bytes) -> bool:
    """Return whether a file that begins with these bytes is empty, or is a web server's error page."""
    return not head or _MARKUP.match(head) is not None


class TableFile:
    """One table file, whose format is chosen by the suffix of `url`.

    `report` receives each skipped row under `name`, and errors mention `url`. `is_path_column` recognizes the
    name of a column of file paths, which is how the header is told from the lines around it.

    A table that `is_joined` may be keyed by ids rather than paths. Its rows also keep Parquet's binary cells,
    and have NumPy arrays in place of long lists of numbers.
    """

    def __init__(
        self,
        file: BinaryIO,
        name: str,
        url: str,
        report: ScanReporter,
        is_path_column: Callable[[str], bool],
        *,
        is_joined: bool = False,
    ) -> None:
        self.index_column: str | None = None
        """The name given to a column that has none in the file, such as the index of a pandas frame."""
        self.separator: str | None = None
        """The character between the cells of a delimited file. It is None until the first row is read."""
        self._is_joined = is_joined
        self.columns: dict[str, None] = {}
        """The names of the columns seen so far, as an ordered set."""
        self._file = file
        self._bytes_parsed = 0
        self._name = name
        self._url = url
        self._report = report
        self._is_path_column = is_path_column

    def chunks(self) -> Iterator[list[tuple[int, Row]]]:
        """Yield the `rows` in lists of a few thousand, or fewer if they are large."""
        chunk = []
        end = _CHUNK_BYTES
        for row in self.rows():
            chunk.append(row)
            if len(chunk) == _CHUNK_ROWS or self._bytes_parsed >= end:
                yield chunk
                chunk = []
                end = self._bytes_parsed + _CHUNK_BYTES
        if chunk:
            yield chunk

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each non-empty row, with its line number or its position in the file."""
        suffix = self._url.lower().rpartition(".")[2]
        if suffix in _WORKBOOKS:
            raise ConfigError(f'{self._url} is a workbook; export it as "CSV UTF-8", and name that file')
        try:
            if holds_no_data(self._file.read(SNIFFED_BYTES)):
                self._report(NO_DATA, self._name)
            elif f".{suffix}" in DELIMITED_SUFFIXES:
                yield from self._delimited_rows()
            elif suffix == "parquet":
                yield from self._object_rows(self._parquet_values())
            elif suffix == "json" or next(self._lines(), "").lstrip().startswith("["):
                yield from self._object_rows(self._document_values())
            else:
                yield from self._object_rows(self._line_values())
        except UnicodeDecodeError as error:
            raise ConfigError(
                f"{self._url} is not valid {error.encoding.upper()} "
                f"(byte 0x{error.object[error.start]:02x}), "
                "and no byte order mark names another encoding; save it as UTF-8"
            ) from None

    def _lines(self) -> Iterator[str]:
        """Yield the decoded lines from the start of the file, with every line ending converted to `\\n`."""
        self._file.seek(0)
        encoding, start = file_encoding(self._file.read(SNIFFED_BYTES), self._url)
        self._file.seek(start)
        text = io.TextIOWrapper(self._file, encoding)
        try:
            while line := text.readline(MAX_LINE_CHARS):
                if len(line) == MAX_LINE_CHARS:
                    raise ConfigError(f"{self._url}: a line may have {MAX_LINE_CHARS:,} characters; split it")
                # Files joined with `cat` keep the byte order mark of each.
                yield line.removeprefix("\ufeff")
        finally:
            if not self._file.closed:
                text.detach()

    # CSV and TSV

    def _delimited_rows(self) -> Iterator[tuple[int, Row]]:
        above, dialect = self._find_header()
        self.separator = dialect["delimiter"]
        if dialect["delimiter"] == "\t" and not self._quotes_are_syntax(above, dialect):
            dialect["quoting"] = csv.QUOTE_NONE
        reader = csv.reader(islice(self._lines(), above, None), strict=True, **dialect)
        line = above + 1
        try:
            header = [_column_name(name) for name in next(reader, [])]
            self._add_columns(header)
            line = above + reader.line_num + 1
            has_unnamed_index = header[:1] == [""]
            for cells in reader:
                if has_unnamed_index and cells and cells[0]:
                    has_unnamed_index = False
                    header[0] = self._name_index(cells[0], header) or ""
                if len(cells) > len(header) and any(cell.strip() for cell in cells[len(header) :]):
                    self._report(TOO_MANY_CELLS, f"{self._name}:{line}")
                elif text := "".join(cells).strip():
                    self._bytes_parsed += len(text)
                    row = dict(zip(header, cells, strict=False))
                    if "" in cells or "" in row:
                        row = {name: cell for name, cell in row.items() if name and cell}
                    yield line, row
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise ConfigError(
                f"{self._url}:{line}: {error}; put a cell that has a quote in quotes, and double that quote"
            ) from None

    def _find_header(self) -> tuple[int, dict[str, Any]]:
        """Return the number of lines above the header, and the options for `csv.reader`.

        Each of the first lines is split with each separator. The best candidate has a column of paths, names
        no file, has several cells and comes early, in that order of importance.
        """
        lines = list(islice(self._lines(), MAX_LINES_ABOVE_HEADER + 1))
        candidates = []
        for number, line in enumerate(lines):
            for separator in _SEPARATORS:
                is_padded = f"{separator} " in line
                dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": is_padded}
                try:
                    cells = next(csv.reader([line], **dialect), [])
                except csv.Error:
                    continue
                has_index = self._is_joined and len(cells) == 2 and not cells[0] and bool(cells[1])
                cells = [_column_name(cell) for cell in cells if cell.strip()]
                # A caption such as "garden path" can look like a column's name, but its line also names a
                # file.
                may_be_header = bool(cells) and not NAMES_A_FILE.search(line)
                has_paths = may_be_header and any(map(self._is_path_column, cells))
                # A title contains spaces too, so accept a space only between a few words that include a known
                # column name.
                if separator == " " and (not has_paths or len(cells) > 3 or re.search("[,\t;|]", line)):
                    continue
                rank = (has_paths, may_be_header, min(len(cells) + has_index, 2), -number, len(cells))
                candidates.append((rank, number, dialect))
        if not candidates:
            return 0, {"delimiter": ","}
        _, above, dialect = max(candidates, key=lambda candidate: candidate[0])
        for number, line in enumerate(lines[:above], 1):
            if line.strip(f'{_SEPARATORS}"\n'):
                self._report(ABOVE_THE_HEADER, f"{self._name}:{number}")
        return above, dialect

    def _name_index(self, first_label: str, columns: Collection[str]) -> str | None:
        """Add a column for the unnamed labels of the rows and return its name, unless they are of no use."""
        is_useful = NAMES_A_FILE.search(first_label) or (
            self._is_joined and not _ROW_NUMBER.fullmatch(first_label)
        )
        if is_useful and _INDEX not in columns and not any(map(self._is_path_column, columns)):
            self.index_column = _INDEX
            self.columns[_INDEX] = None
        return self.index_column

    def _add_columns(self, header: list[str]) -> None:
        while header and not header[-1]:
            header.pop()
        for name in filter(None, header):
            if name in self.columns:
                raise ConfigError(f"{self._url} has two columns named {name!r:.60}; rename one")
            self.columns[name] = None

    def _quotes_are_syntax(self, above: int, dialect: dict[str, Any]) -> bool:
        """Return whether a TSV quotes its cells, as spreadsheets do.

        Most scripts write quotes as plain text.
        """
        reader = csv.reader(islice(self._lines(), above, None), strict=True, **dialect)
        try:
            # A cell with both a newline and a tab has swallowed the rows between two stray quotes.
            return not any("\n" in cell and "\t" in cell for cells in reader for cell in cells)
        except csv.Error:
            return False

    # JSON and Parquet

    def _object_rows(self, values: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Row]]:
        for number, value in values:
            if not isinstance(value, dict):
                self._report("it is not a JSON object", f"{self._name}:{number}")
                continue
            if not value.keys() <= self.columns.keys():
                self.columns.update(dict.fromkeys(value))
            # Pandas writes NaN, the only float that differs from itself, for a missing value of any type.
            row = {
                name: cell
                for name, cell in value.items()
                if cell is not None and (type(cell) is not float or cell == cell)
            }
            if row:
                yield number, row

    def _line_values(self) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(self._lines(), 1):
            self._bytes_parsed += len(line)
            if text := line.strip().removesuffix(","):
                try:
                    value = from_json(text)
                except ValueError:
                    if not line.endswith("\n"):
                        self._report(CUT_SHORT, self._name)
                        return
                    value = None
                yield number, value

    def _document_values(self) -> Iterator[tuple[int, Any]]:
        if self._file.seek(0, io.SEEK_END) > MAX_DOCUMENT_BYTES:
            raise ConfigError(
                f"{self._url} is over {MAX_DOCUMENT_BYTES >> 30} GiB; write it as JSON lines, named .jsonl"
            )
        self._file.seek(0)
        try:
            document = json.loads(_decoded(self._file.read()))
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":  # `Dataset.to_json` writes JSON lines under any name.
                return self._line_values()
            raise ConfigError(f"{self._url} is not valid JSON: {error}; correct it") from None
        except RecursionError:
            raise ConfigError(f"{self._url} is nested too deeply; write a list of flat objects") from None
        return enumerate(self._rows_of_document(document), 1)

    def _rows_of_document(self, document: Any) -> list[Any]:
        """Find the rows in a JSON document, which may have any `orient` of pandas' `to_json`."""
        if isinstance(document, list):
            if _all_are(list, document):  # `values` has no names, so the columns are numbered.
                return [{str(column): cell for column, cell in enumerate(row)} for row in document]
            return document
        if isinstance(document, dict) and (rows := self._rows_of_object(document)) is not None:
            return rows
        raise ConfigError(f'{self._url} is not a list of rows; write it as [{{"file_name": "a.png"}}, ...]')

    def _rows_of_object(self, document: dict[str, Any]) -> list[Any] | None:
        values = list(document.values())
        if _all_are(list, [document.get("columns"), document.get("data")]) and _all_are(
            list, document["data"]
        ):
            columns = list(map(str, document["columns"]))  # This is `split`.
            rows = [dict(zip(columns, row, strict=False)) for row in document["data"]]
            return self._labelled(rows, document.get("index") or [])
        if _all_are(list, [document.get("images"), document.get("annotations")]):
            return _coco_rows(document["images"], document["annotations"])
        if _all_are(dict, values) and self._is_by_column(document):
            labels = list(dict.fromkeys(label for cells in values for label in cells))
            rows = [{column: cells.get(label) for column, cells in document.items()} for label in labels]
            return self._labelled(rows, labels)
        if any(map(self._is_path_column, document)):
            # It is a single row, or else what `DataFrame.to_dict("list")` gives.
            if len(values) > 1 and _all_are(list, values) and len(set(map(len, values))) == 1:
                return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
            return [document]
        lists = [value for value in values if isinstance(value, list)]
        if len(lists) == 1 and not NAMES_A_FILE.search(next(iter(document))):
            return lists[0]
        # Otherwise each key labels a row, whose value is an object of cells, captions or a label.
        if _all_are(dict, values):
            if all(map(_ROW_NUMBER.fullmatch, document)) and self._has_own_paths(values[0]):
                return values
            rows = values
        elif all(isinstance(value, str | list | None) for value in values):
            rows = [{"text": value} for value in values]
        elif all(isinstance(value, int | float | None) for value in values):
            rows = [{"label": value} for value in values]
        else:
            return None
        if not any(map(self._is_path_column, rows[0] if rows else ())):
            self.index_column = _INDEX
        return [{_INDEX: label, **row} for label, row in zip(document, rows, strict=True)]

    def _has_own_paths(self, row: Row) -> bool:
        return any(self._is_path_column(name) or NAMES_A_FILE.search(str(cell)) for name, cell in row.items())

    def _is_by_column(self, document: dict[str, dict[str, Any]]) -> bool:
        """Return whether an object of objects has columns as its outer keys, which is pandas' default."""
        outer, cells = next(iter(document.items()))
        if any(map(self._is_path_column, document)):
            return True
        if NAMES_A_FILE.search(outer) or any(map(self._is_path_column, cells)):
            return False
        inner = next(iter(cells), "")
        return bool(NAMES_A_FILE.search(inner)) or (inner.isdecimal() and not outer.isdecimal())

    def _labelled(self, rows: list[Row], labels: list[Any]) -> list[Row]:
        if labels and len(labels) == len(rows) and (column := self._name_index(str(labels[0]), rows[0])):
            return [{column: label, **row} for label, row in zip(labels, rows, strict=True)]
        return rows

    def _parquet_values(self) -> Iterator[tuple[int, Any]]:
        # Imported late, so that workers, which read rows from the index, never load it.
        import pyarrow as pa

        from batchserver.formats.tables.arrow import ParquetReader, TensorLayout

        try:
            reader = ParquetReader(self._file)
            schema = reader.parquet.schema_arrow
            fields = [field for field in schema if self._is_joined or "binary" not in str(field.type)]
            is_flat = all(_is_scalar_type(field.type) for field in fields)
            tensors = {field.name: layout for field in fields if (layout := TensorLayout.of(field.type))}
            for name, layout in tensors.items():
                layout.require_one_meaning(self._url, name)
            numbers = count()
            for group in range(reader.parquet.num_row_groups):
                for batch in reader.batches(group, [field.name for field in fields], _CHUNK_ROWS):
                    large = _large_cells(batch, tensors) if self._is_joined else {}
                    rows = batch.drop_columns(list(large)).to_pylist() or [{} for _ in range(len(batch))]
                    for at, row in enumerate(rows):
                        for name in tensors.keys() & row.keys() if tensors else ():
                            row[name] = tensors[name].shaped(row[name])
                        if is_flat or _has_only_scalars(row):
                            self._bytes_parsed += sum(
                                [len(cell) for cell in row.values() if type(cell) is str]
                            )
                        else:
                            text = json.dumps(row, default=str)  # Dates and decimals become text.
                            self._bytes_parsed += len(text)
                            row = json.loads(text)
                        if large:
                            row |= {name: cells[at] for name, cells in large.items()}
                            self._bytes_parsed += batch.nbytes // len(batch)
                        yield next(numbers), row
        except (pa.ArrowException, ParquetDamage, OSError) as error:
            raise_if_out_of_memory(error)
            raise ConfigError(f"{self._url} cannot be read as Parquet: {error}; write it again") from None


def _all_are(kind: type, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _coco_rows(images: list[Any], annotations: list[Any]) -> list[Any]:
    """Return a row for each of COCO's annotations, with the `file_name` of its image."""
    names = {str(image.get("id")): image.get("file_name") for image in images if isinstance(image, dict)}
    return [
        {"file_name": names.get(str(row.get("image_id"))), **row} if isinstance(row, dict) else row
        for row in annotations
    ]


def _is_scalar_type(data_type: Any) -> bool:
    return str(data_type).startswith(("string", "large_string", "int", "uint", "float", "double", "bool"))


def _large_cells(batch: Any, tensors: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the cells of an Arrow batch's binary columns, and of those that hold arrays, by column."""
    large: dict[str, list[Any]] = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        item_type = getattr(field.type, "storage_type", field.type)
        if "binary" in str(item_type):
            # Hugging Face stores a file as {bytes, path}.
            cells = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in column.to_pylist())
            large[field.name] = [cell if isinstance(cell, bytes) else None for cell in cells]
        elif "list" in str(item_type):
            while hasattr(item_type, "value_type"):
                item_type = item_type.value_type
            if str(item_type).startswith(("int", "uint", "float", "double", "halffloat")):
                dtype, layout = item_type.to_pandas_dtype(), tensors.get(field.name)
                lists = column.to_pylist()
                large[field.name] = [_array(layout.shaped(cell) if layout else cell, dtype) for cell in lists]
    return large


def _array(cell: list[Any] | None, dtype: Any) -> Any:
    """Return a long list as an array of its stored type. A short, ragged or incomplete one stays a list."""
    try:
        array = np.array(cell, dtype)
    except (ValueError, TypeError):
        return cell
    return array if array.size > _LONGEST_SMALL_LIST else cell


def _decoded(data: bytes) -> str:
    """Decode as `json.loads` would. Doing it separately frees the bytes before the text is parsed."""
    return data.decode(json.detect_encoding(data), "surrogatepass")


def _column_name(name: str) -> str:
    """Return a header cell without its padding, or the `# ` that marks a header as a comment."""
    return name.strip().removeprefix("# ")


def _has_only_scalars(row: Row) -> bool:
    return all(cell is None or type(cell) in (str, int, float, bool) for cell in row.values())
