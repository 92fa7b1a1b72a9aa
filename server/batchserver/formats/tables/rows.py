"""Reads the rows of a table: CSV or TSV as spreadsheets export it, JSON, JSON lines, or Parquet.

Libraries do the parsing. This module detects the encoding, the separator, the header and the shape of a JSON
document, and gives every row the same form: a dict from column names to cells.

CSV and TSV have no types, so their cells remain strings. Null cells, which include the empty cells of those
two formats, are omitted from a row. A row that could be misread is reported and skipped. If the whole file
could be misread, `ConfigError` is raised.
"""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any, BinaryIO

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

_SEPARATORS = ",\t;| "
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|error>)", re.IGNORECASE)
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
    """

    def __init__(
        self, file: BinaryIO, name: str, url: str, report: ScanReporter, is_path_column: Callable[[str], bool]
    ) -> None:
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
        if dialect["delimiter"] == "\t" and not self._quotes_are_syntax(above, dialect):
            dialect["quoting"] = csv.QUOTE_NONE
        reader = csv.reader(islice(self._lines(), above, None), strict=True, **dialect)
        line = above + 1
        try:
            header = [_column_name(name) for name in next(reader, [])]
            self._add_columns(header)
            line = above + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    self._report(TOO_MANY_CELLS, f"{self._name}:{line}")
                elif text := "".join(cells).strip():
                    self._bytes_parsed += len(text)
                    row = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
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
                cells = [_column_name(cell) for cell in cells if cell.strip()]
                # A caption such as "garden path" can look like a column's name, but its line also names a
                # file.
                may_be_header = bool(cells) and not NAMES_A_FILE.search(line)
                has_paths = may_be_header and any(map(self._is_path_column, cells))
                # A title contains spaces too, so accept a space only between a few words that include a known
                # column name.
                if separator == " " and (not has_paths or len(cells) > 3 or re.search("[,\t;|]", line)):
                    continue
                rank = (has_paths, may_be_header, min(len(cells), 2), -number, len(cells))
                candidates.append((rank, number, dialect))
        if not candidates:
            return 0, {"delimiter": ","}
        _, above, dialect = max(candidates, key=lambda candidate: candidate[0])
        for number, line in enumerate(lines[:above], 1):
            if line.strip(f'{_SEPARATORS}"\n'):
                self._report(ABOVE_THE_HEADER, f"{self._name}:{number}")
        return above, dialect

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
            if row := {name: cell for name, cell in value.items() if not _is_null(cell)}:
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
        """Find the rows in a JSON list, a single row, an object with one list, or an object by path."""
        if isinstance(document, list):
            return document
        if isinstance(document, dict):
            if any(map(self._is_path_column, document)):
                return [document]
            lists = [value for value in document.values() if isinstance(value, list)]
            if len(lists) == 1:
                return lists[0]
            # Otherwise the keys may be paths, and each value is a caption or an object of cells.
            if all(isinstance(value, str) for value in document.values()):
                return [{"file_name": path, "text": text} for path, text in document.items()]
            if all(isinstance(value, dict) for value in document.values()):
                return [{"file_name": path, **cells} for path, cells in document.items()]
        raise ConfigError(f'{self._url} is not a list of rows; write it as [{{"file_name": "a.png"}}, ...]')

    def _parquet_values(self) -> Iterator[tuple[int, Any]]:
        # Imported late, so that workers, which read rows from the index, never load it.
        import pyarrow as pa

        from batchserver.formats.tables.arrow import ParquetReader, TensorLayout

        try:
            reader = ParquetReader(self._file)
            fields = [field for field in reader.parquet.schema_arrow if "binary" not in str(field.type)]
            tensors = {field.name: layout for field in fields if (layout := TensorLayout.of(field.type))}
            for name, layout in tensors.items():
                layout.require_one_meaning(self._url, name)
            numbers = count()
            for group in range(reader.parquet.num_row_groups):
                for batch in reader.batches(group, [field.name for field in fields], _CHUNK_ROWS):
                    for row in batch.to_pylist():
                        for name, layout in tensors.items():
                            row[name] = layout.shaped(row[name])
                        if _has_only_scalars(row):
                            self._bytes_parsed += sum(len(cell) for cell in row.values() if type(cell) is str)
                        else:
                            text = json.dumps(row, default=str)  # Dates and decimals become text.
                            self._bytes_parsed += len(text)
                            row = json.loads(text)
                        yield next(numbers), row
        except (pa.ArrowException, ParquetDamage, OSError) as error:
            raise_if_out_of_memory(error)
            raise ConfigError(f"{self._url} cannot be read as Parquet: {error}; write it again") from None


def _decoded(data: bytes) -> str:
    """Decode as `json.loads` would. Doing it separately frees the bytes before the text is parsed."""
    return data.decode(json.detect_encoding(data), "surrogatepass")


def _column_name(name: str) -> str:
    """Return a header cell without its padding, or the `# ` that marks a header as a comment."""
    return name.strip().removeprefix("# ")


def _is_null(cell: Any) -> bool:
    """Return whether a cell is missing. Pandas writes NaN for a missing value of any type."""
    return cell is None or (type(cell) is float and math.isnan(cell))


def _has_only_scalars(row: Row) -> bool:
    return all(cell is None or type(cell) in (str, int, float, bool) for cell in row.values())
